"""Segments one image in memory."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import _native
from ._arrays import Array, get_affine, is_bf16, is_tensor, to_label_map, to_numpy
from ._keywords import StrPath, format_keywords
from ._model import Model
from ._native import SlabwiseError
from ._output_check import OutputCheck

# Starts the model on a batch of windows, and returns a function that waits for its output.
LaunchFn = Callable[[Array], Callable[[], Any]]
# One batch computes and one is transferred while the host blends a third.
_GPU_PREFETCH_DEPTH = 2


def segment(
    image: Any,
    model: Callable[..., Any] | Model | StrPath,
    window: int | Sequence[int | None] | None = None,
    overlap: float | Sequence[float] | None = None,
    *,
    stride: int | Sequence[int] | None = None,
    blend: Literal["gaussian", "constant"] | None = None,
    padding: Literal["zero", "replicate", "reflect", "circular"] | None = None,
    preset: Literal["monai", "nnunet", "mmseg"] | None = None,
    mirror: bool | None = None,
    decide: Literal["argmax", "threshold"] | None = None,
    threshold: float | None = None,
    paint_order: Sequence[int] | None = None,
    masks: bool = False,
    sigmoid: bool | None = None,
    batch_size: int | None = None,
    device: Any = None,
    spacing: Sequence[float] | None = None,
    affine: Any = None,
    previous: Any = None,
    threads: int | None = None,
) -> Any:
    """Segments an image without allocating logits for the whole image.

    Args:
        image: An array or a tensor of (channels, *spatial), with two or three spatial axes.
        model: A torch module, a callable from (batch, channels, *window) to (batch, classes,
            *window), or a `Model`. A callable gets tensors if the image is one or `device` is
            given, and otherwise arrays. Of several outputs, the first of full size is used.
        window: The window size, per axis or for all axes. -1 or None is the full length of the
            axis. A `Model` has a default if its recipe or graph fixes one.
        overlap: The fraction of a window that overlaps the next window. Default: 0.25.
        stride, blend, padding, preset, mirror, decide, threshold, paint_order: The same as the
            command-line flags of these names.
        masks: Whether to return a boolean mask for each class, in which classes may overlap.
        sigmoid: Whether a callable returns sigmoid probabilities instead of logits. Default:
            whether it is a `Sequential` that ends in one. Other outputs that do not look like
            logits are then an error.
        batch_size: The number of windows per call of a callable. Default: for a torch module on a
            GPU, about four million voxels, or fewer if the module fails on them or mixes them;
            otherwise 1.
        device: The device of a callable's input. Default: that of its weights, or else the image's.
        spacing, affine: For a `Model` that resamples or reorients a volume, which has the axes
            x, y, z, as nibabel and MONAI load it. Default: a MetaTensor's affine.
        previous: For a `Model` that is a cascade, the first stage's labels.
        threads: The number of worker threads. Default: one per available core.

    Returns:
        Labels of shape (*spatial) on the host: uint8, or uint16 if one is above 255. They are a
        tensor if the image is one, and otherwise an array. Voxels that are NaN get the type's
        largest value. Masks have the shape (classes after the background, *spatial).
    """
    array = to_numpy(image, bf16_as_bits=True)
    if array.ndim not in (3, 4):
        raise SlabwiseError(
            f"the image has the shape {array.shape}; expected (channels, *spatial) with two or"
            " three spatial axes, and no batch axis"
        )
    rank = array.ndim - 1
    voxels = array[:, None] if rank == 2 else array
    if isinstance(window, Sequence) and not isinstance(window, str) and len(window) == rank:
        window = [
            length if size in (None, -1) else size for size, length in zip(window, array.shape[1:])
        ]
    recipe: dict[str, Any] = {
        "window": window,
        "overlap": overlap,
        "stride": stride,
        "blend": blend,
        "padding": padding,
        "preset": preset,
        "decide": decide,
        "threshold": threshold,
        "paint_order": paint_order,
    }
    if isinstance(model, str | os.PathLike):
        model = Model(model, device=device, mirror=mirror, **recipe)
    elif isinstance(model, Model) and device is not None:
        raise SlabwiseError(
            "`device=` cannot change a loaded model; pass it to slabwise.Model instead"
        )

    if isinstance(model, Model):
        # Rust expects a file's axis order (z, y, x), and a volume from Python has (x, y, z).
        axes = (0, 1, 2) if rank == 2 else (2, 1, 0)
        labels = model._native_model.segment(
            (voxels.transpose(0, *(axis + 1 for axis in axes)), is_bf16(image)),
            _resolve_geometry(image, spacing, affine) if rank == 3 else None,
            None if previous is None else to_label_map(previous, rank, "previous").transpose(axes),
            {
                "keywords": format_keywords(recipe | {"mirror": mirror}),
                "returns_masks": masks,
                "threads": threads or 0,
            },
        )
        labels = (
            labels.transpose(0, *(axis + 1 for axis in axes)) if masks else labels.transpose(axes)
        )
    elif spacing is not None or affine is not None or previous is not None:
        raise SlabwiseError(
            "`spacing=`, `affine=` and `previous=` require a slabwise.Model, since a callable gets"
            " the image unchanged; resample or stack the image beforehand"
        )
    else:
        launcher = _make_launcher(model, image, device, batch_size)
        overlaps = recipe.pop("overlap") if np.ndim(overlap) else None  # type: ignore[arg-type]
        call_options = {
            "rank": rank,
            "overlaps": overlaps,
            "mirror": bool(mirror),
            "returns_logits": not (launcher.ends_in_sigmoid if sigmoid is None else sigmoid),
            "returns_masks": masks,
            "may_have_nan": array.dtype.kind == "f" or is_bf16(image),
            "batch_size": launcher.batch_size,
            "prefetch_depth": _GPU_PREFETCH_DEPTH if launcher.is_asynchronous else 0,
            "threads": threads or 0,
        }
        submit = _wrap_for_native(launcher.launch, rank)
        if sigmoid is None and not launcher.ends_in_sigmoid:
            submit = OutputCheck(submit, decide, threshold is not None)
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                from ._torch import use_evaluation_mode

                stack.enter_context(use_evaluation_mode(model))
            labels = _native.segment(
                (voxels, is_bf16(image)), submit, format_keywords(recipe), call_options
            )
    labels = labels[..., 0, :, :] if rank == 2 else labels
    return sys.modules["torch"].from_numpy(labels) if is_tensor(image) else labels


def _resolve_geometry(image: Any, spacing: Sequence[float] | None, affine: Any) -> dict[str, Any]:
    if spacing is not None and affine is not None:
        raise SlabwiseError("pass either `spacing=` or `affine=`, not both")
    if spacing is None and affine is None:
        affine = get_affine(image)
    voxel_sizes = (1, 1, 1) if spacing is None else to_numpy(spacing)
    matrix = np.diag([*voxel_sizes, 1]) if affine is None else to_numpy(affine)
    if matrix.shape != (4, 4):
        raise SlabwiseError(
            f"expected three values for `spacing=` or a 4×4 `affine=`; the resulting matrix has the"
            f" shape {matrix.shape}"
        )
    return {
        "affine": matrix[:3].tolist(),
        "has_spacing": spacing is not None or affine is not None,
        "has_orientation": affine is not None,
    }


def _select_full_size_output(output: Any, windows: Any) -> Any:
    """Returns the first output with the size of the window. Deep supervision returns several."""
    if isinstance(output, Mapping):
        output = list(output.values())
    outputs = output if isinstance(output, list | tuple) else [output]
    shapes = [tuple(getattr(candidate, "shape", ())) for candidate in outputs]
    window = tuple(windows.shape[2:])
    for candidate, shape in zip(outputs, shapes):
        if shape[2:] == window:
            return candidate
    raise SlabwiseError(
        f"the model returned {', '.join(map(str, shapes))} for windows of {tuple(windows.shape)};"
        " expected logits of shape (batch, classes, *window). Resize smaller outputs inside the"
        " model, and apply no argmax. Pass sigmoid=True if the outputs are probabilities"
    )


@dataclass
class _Launcher:
    launch: LaunchFn
    # None lets the engine choose from the window size.
    batch_size: int | None
    # Whether `launch` returns before the model has finished, as on a GPU.
    is_asynchronous: bool = False
    ends_in_sigmoid: bool = False


def _make_launcher(
    model: Callable[..., Any], image: Any, device: Any, batch_size: int | None
) -> _Launcher:
    """Decides whether `model` gets arrays or tensors, on which device, and how many at a time."""
    array_batch_size = 1 if batch_size is None else batch_size

    def launch_on_arrays(windows: Array) -> Callable[[], Any]:
        output = _select_full_size_output(model(windows), windows)
        if is_tensor(output):
            from ._torch import download

            return download(output)
        return lambda: output

    if device is None and "torch" not in sys.modules:
        return _Launcher(launch_on_arrays, array_batch_size)
    import torch

    from . import _torch

    weight = _torch.get_first_weight(model)
    if device is None and (weight is not None or is_tensor(image)):
        device = (image if weight is None else weight).device
    if device is None and _torch.get_module(model) is None:
        return _Launcher(torch.no_grad()(launch_on_arrays), array_batch_size)
    device = torch.device("cpu" if device is None else device)
    dtype = torch.float32 if weight is None else weight.dtype

    if batch_size is None and not _torch.supports_automatic_batches(model, device):
        batch_size = 1

    def predict(windows: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(_select_full_size_output(model(windows), windows))

    predict_batch = _torch.BatchSplitter(predict) if batch_size is None else predict

    @torch.no_grad()
    def launch_on_tensors(windows: Array) -> Callable[[], Any]:
        return _torch.download(
            predict_batch(_torch.upload(torch.from_numpy(windows), device).to(dtype))
        )

    return _Launcher(
        launch_on_tensors, batch_size, device.type != "cpu", _torch.ends_in_sigmoid(model)
    )


def _wrap_for_native(launch: LaunchFn, rank: int) -> LaunchFn:
    """Adapts `launch` to Rust, which uses three spatial axes and f32, f16 or the bits of bf16."""

    def submit(windows: Array) -> Callable[[], Array]:
        wait = launch(windows[:, :, 0] if rank == 2 else windows)

        def wait_for_logits() -> Array:
            output = wait()
            array = to_numpy(output, bf16_as_bits=True)
            if not is_bf16(output) and array.dtype != np.float16:
                array = array.astype(np.float32, copy=False)
            return array[:, :, None] if rank == 2 else array

        return wait_for_logits

    return submit
