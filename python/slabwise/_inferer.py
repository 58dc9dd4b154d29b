"""MONAI's `sliding_window_inference` and `SlidingWindowInferer`, with its arguments."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._arrays import Array, strip_metadata, to_numpy
from ._native import SlabwiseError


def _broadcast_to_axes(value: Any, rank: int, name: str) -> list[Any]:
    values = list(value) if np.ndim(value) else [value] * rank
    if len(values) != rank:
        raise SlabwiseError(
            f"{name} has {len(values)} values; expected {rank}, one per spatial axis"
        )
    return values


def _validate_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    """Returns `value` as a string. MONAI's enums are converted to their values."""
    name_value: str = getattr(value, "value", value)
    if name_value not in choices:
        raise SlabwiseError(f"{name} is {name_value!r}; expected one of {', '.join(choices)}")
    return name_value


def _warn_about_gradients() -> None:
    warnings.warn(
        "slabwise is for inference: MONAI would have tracked gradients here, and this result has"
        " none. Call it under torch.no_grad(), or train with MONAI's function.",
        stacklevel=3,
    )


class _Blender:
    """Holds one accumulator per output of the predictor."""

    def __init__(self, layout: _native.WindowLayout, image_count: int, dtype: type) -> None:
        self.layout = layout
        self.image_count = image_count
        self.dtype = dtype
        self.accumulators: list[_native.LogitAccumulator] = []

    def add(self, first_index: int, outputs: Sequence[Callable[[], Any]], weights: Any) -> None:
        batches: list[Array] = [to_numpy(wait()).astype(self.dtype, copy=False) for wait in outputs]
        self.accumulators = self.accumulators or [
            _native.LogitAccumulator(self.layout, self.image_count, batch) for batch in batches
        ]
        full_weights: Array = to_numpy(weights).astype(self.dtype, copy=False)
        resized = full_weights = full_weights.reshape(
            full_weights.shape[-len(self.layout.window) :]
        )
        for accumulator, batch in zip(self.accumulators, batches, strict=True):
            # As in MONAI, the weights of a smaller output are resized from the previous output's.
            resized = (
                full_weights
                if batch.shape[2:] == full_weights.shape
                else accumulator.resize_weights(resized)
            )
            accumulator.add(first_index, batch, resized)

    def finish(self) -> Iterable[Array]:
        for means, unpadded_ranges in (accumulator.finish() for accumulator in self.accumulators):
            yield means[tuple([slice(None)] * 2 + [slice(*bounds) for bounds in unpadded_ranges])]


def sliding_window_inference(
    inputs: Any,
    roi_size: Sequence[int | None] | int,
    sw_batch_size: int,
    predictor: Callable[..., Any],
    overlap: Sequence[float] | float = 0.25,
    mode: str = "constant",
    sigma_scale: Sequence[float] | float = 0.125,
    padding_mode: str = "constant",
    cval: float = 0.0,
    sw_device: Any = None,
    device: Any = None,
    progress: bool = False,
    roi_weight_map: Any = None,
    process_fn: Callable[..., Any] | None = None,
    buffer_steps: int | None = None,
    buffer_dim: int = -1,
    with_coord: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Returns the blended logits that MONAI's function does, without gradients.

    The result takes four bytes per class and voxel, which `segment` avoids. It is summed on the
    host and then moved to `device`, so `buffer_steps` and `buffer_dim` have no effect.
    """
    import torch

    from . import _torch

    source, images = inputs, strip_metadata(torch.as_tensor(inputs))
    rank = images.ndim - 2
    if np.ndim(roi_size) and len(np.asarray(roi_size)) != rank:  # type: ignore[arg-type]
        raise SlabwiseError(
            f"Inputs must have {len(np.asarray(roi_size)) + 2} dimensions for that roi_size: the"
            f" batch, the channels and each spatial axis; got {tuple(images.shape)}"
        )
    if sw_batch_size < 1:
        raise SlabwiseError(f"sw_batch_size must be at least 1, got {sw_batch_size}")
    window = [size or 0 for size in _broadcast_to_axes(roi_size, rank, "roi_size")]
    layout = _native.WindowLayout(
        images.shape[2:], window, _broadcast_to_axes(overlap, rank, "overlap")
    )
    sw_device = torch.device(images.device if sw_device is None else sw_device)
    if roi_weight_map is not None:
        weights = roi_weight_map
    elif _validate_choice(mode, "mode", ("constant", "gaussian")) == "gaussian":
        weights = layout.compute_gaussian_weights(
            _broadcast_to_axes(sigma_scale, rank, "sigma_scale")
        )
    else:
        weights = np.ones(layout.window, np.float32)
    pad_mode = _validate_choice(
        padding_mode, "padding_mode", ("constant", "reflect", "replicate", "circular")
    )
    margins = [side for sides in reversed(layout.padding) for side in sides]

    def make_window_reader(tensor: torch.Tensor) -> Callable[[list[list[slice]]], torch.Tensor]:
        padded = (
            torch.nn.functional.pad(tensor, margins, pad_mode, cval) if any(margins) else tensor
        )
        return lambda window_slices: _torch.upload(
            torch.cat([padded[tuple(slices)] for slices in window_slices]), sw_device
        )

    def get_window_slices(window_index: int) -> list[slice]:
        image, start = window_index // len(starts), starts[window_index % len(starts)]
        spatial = (slice(offset, offset + size) for offset, size in zip(start, layout.window))
        return [slice(image, image + 1), slice(None), *spatial]

    condition = kwargs.pop("condition", None)
    starts = layout.starts
    read_windows = make_window_reader(images)
    read_condition_windows = (
        None if condition is None else make_window_reader(strip_metadata(condition))
    )
    module = _torch.get_module(predictor)
    leaf_tensors = [source, *(() if module is None else module.parameters())]
    # For a function that is not a module, only its first output shows whether it tracks gradients.
    may_track_gradients = torch.is_grad_enabled()
    if may_track_gradients and any(getattr(item, "requires_grad", False) for item in leaf_tensors):
        may_track_gradients = False
        _warn_about_gradients()

    sum_dtype = np.float64 if images.dtype == torch.float64 else np.float32
    blender = _Blender(layout, len(images), sum_dtype)
    window_count = len(images) * len(starts)
    pending: deque[tuple[int, list[Callable[[], Any]], Any]] = deque()
    batch_starts: Iterable[int] = range(0, window_count, sw_batch_size)
    if progress:
        from tqdm.auto import tqdm

        batch_starts = tqdm(batch_starts)
    keys = None
    for first_index in batch_starts:
        window_slices = [
            get_window_slices(window_index)
            for window_index in range(first_index, min(first_index + sw_batch_size, window_count))
        ]
        windows = read_windows(window_slices)
        batch_weights = weights
        if read_condition_windows is not None:
            kwargs["condition"] = read_condition_windows(window_slices)
        with torch.set_grad_enabled(may_track_gradients and first_index == 0):
            result = predictor(windows, *([window_slices] if with_coord else []), *args, **kwargs)
            keys = sorted(result) if isinstance(result, Mapping) else None
            values = [result[key] for key in keys] if keys is not None else result
            outputs = (values,) if isinstance(values, torch.Tensor) else tuple(values)
            if process_fn is not None:
                weight_tensor = torch.as_tensor(weights, dtype=windows.dtype, device=sw_device)
                outputs, batch_weights = process_fn(outputs, windows, weight_tensor)
        if any(len(item) != len(window_slices) for item in outputs):
            raise SlabwiseError(
                f"the predictor returned batches of {[len(item) for item in outputs]} results for"
                f" a batch of {len(window_slices)} windows; expected one result per window"
            )
        if may_track_gradients and first_index == 0 and any(item.requires_grad for item in outputs):
            _warn_about_gradients()
        pending.append((first_index, [_torch.download(item) for item in outputs], batch_weights))
        # On a GPU, the next batch is queued before the previous one is blended.
        if len(pending) > (sw_device.type == "cuda"):
            blender.add(*pending.popleft())
    while pending:
        blender.add(*pending.popleft())

    def to_result(means: Array) -> Any:
        dtype = images.dtype if images.is_floating_point() else torch.float32
        result = torch.from_numpy(means).to(images.device if device is None else device, dtype)
        has_meta = hasattr(source, "copy_meta_from")
        return type(source)(result).copy_meta_from(source) if has_meta else result

    results = tuple(to_result(means) for means in blender.finish())
    if keys is not None:
        return dict(zip(keys, results))
    return results[0] if len(results) == 1 else results


@dataclass(eq=False)
class SlidingWindowInferer:
    """Stores the arguments of `sliding_window_inference`, like MONAI's class of this name."""

    roi_size: Sequence[int | None] | int
    sw_batch_size: int = 1
    overlap: Sequence[float] | float = 0.25
    mode: str = "constant"
    sigma_scale: Sequence[float] | float = 0.125
    padding_mode: str = "constant"
    cval: float = 0.0
    sw_device: Any = None
    device: Any = None
    progress: bool = False
    # Has no effect: computing the weights costs less than blending one window.
    cache_roi_weight_map: bool = False
    cpu_thresh: int | None = None
    buffer_steps: int | None = None
    buffer_dim: int = -1
    with_coord: bool = False

    def __call__(self, inputs: Any, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        condition = kwargs.get("condition")
        if condition is not None and condition.shape != inputs.shape:
            raise SlabwiseError(
                f"condition has the shape {condition.shape}; expected {inputs.shape}"
            )
        device = kwargs.pop("device", self.device)
        is_large = self.cpu_thresh is not None and np.prod(inputs.shape[2:]) > self.cpu_thresh
        return sliding_window_inference(
            inputs,
            self.roi_size,
            self.sw_batch_size,
            network,
            self.overlap,
            self.mode,
            self.sigma_scale,
            self.padding_mode,
            self.cval,
            self.sw_device,
            "cpu" if device is None and is_large else device,
            self.progress,
            None,
            None,
            kwargs.pop("buffer_steps", self.buffer_steps),
            kwargs.pop("buffer_dim", self.buffer_dim),
            self.with_coord,
            *args,
            **kwargs,
        )
