"""Moves windows to a torch model's device, and its outputs back."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch

from ._arrays import strip_metadata
from ._native import SlabwiseError


def get_module(model: Any) -> torch.nn.Module | None:
    """Returns `model` if it is a module, or the module of which it is a bound method."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, torch.nn.Module) else None


def find_modules(model: Any) -> list[torch.nn.Module]:
    """Returns `model` itself, or the modules that it refers to, as in `lambda x: net(x)[0]`."""
    if (module := get_module(model)) is not None:
        return [module]
    if isinstance(model, functools.partial):
        wrapped = [model.func, *model.args, *model.keywords.values()]
        return [module for value in wrapped if callable(value) for module in find_modules(value)]
    values = list(getattr(getattr(model, "__self__", model), "__dict__", {}).values())
    if inspect.isfunction(function := inspect.unwrap(getattr(model, "__func__", model))):
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
        values += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            # A cell is empty until its variable is assigned.
            with contextlib.suppress(ValueError):
                values.append(cell.cell_contents)
    for value in list(values):
        if isinstance(value, list | tuple):
            values += value
    return [value for value in values if isinstance(value, torch.nn.Module)]


# By the ID of each module in use: the number of calls that use it, and its mode before the first.
_saved_modes: dict[int, tuple[int, bool]] = {}
_mode_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_mode_lock.acquire,
        after_in_parent=_mode_lock.release,
        after_in_child=_mode_lock.release,
    )


@contextlib.contextmanager
def use_evaluation_mode(model: Any) -> Iterator[None]:
    """After the last concurrent call, each submodule has the mode that it had before the first."""
    submodules = (module for root in find_modules(model) for module in root.modules())
    # A frozen TorchScript module has no mode.
    modules = [module for module in submodules if hasattr(module, "training")]
    with _mode_lock:
        for module in modules:
            call_count, was_training = _saved_modes.get(id(module), (0, module.training))
            _saved_modes[id(module)] = call_count + 1, was_training
    try:
        for module in modules:
            if module.training:
                module.eval()
        yield
    finally:
        with _mode_lock:
            modes = []
            for module in modules:
                call_count, was_training = _saved_modes.pop(id(module))
                if call_count > 1:
                    _saved_modes[id(module)] = call_count - 1, was_training
                modes.append(was_training)
            # A parent comes before its children, whose modes its train() also sets.
            for module, was_training in zip(modules, modes):
                is_training = was_training and id(module) not in _saved_modes
                if module.training != is_training:
                    module.train(is_training)


def get_first_weight(model: Any) -> torch.Tensor | None:
    module = get_module(model)
    weights = chain(module.parameters(), module.buffers()) if module is not None else ()
    return next((weight for weight in weights if weight.is_floating_point()), None)


def ends_in_sigmoid(model: Any) -> bool:
    while isinstance(model, torch.nn.Sequential) and len(model):
        model = model[-1]
    return isinstance(model, torch.nn.Sigmoid)


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_compiled(module: torch.nn.Module) -> bool:
    """Recognizes `torch.compile(module)`, `module.compile()` and a compiled `forward`."""
    return (
        hasattr(module, "_orig_mod")
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def supports_automatic_batches(model: Any, device: torch.device) -> bool:
    """A compiled module is excluded, because it would be compiled again for each batch size."""
    module = get_module(model)
    return is_cuda(device) and module is not None and not any(map(_is_compiled, module.modules()))


class BatchSplitter:
    """Calls `predict` on the largest parts of a batch that it processes correctly."""

    # The L2 difference that another algorithm may cause in half precision, as a fraction
    # of the output's variation over the window.
    _MAX_BATCH_EFFECT = 0.01

    def __init__(self, predict: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._predict = predict
        self._max_size: int | None = None
        self._is_checked = False

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        if len(windows) > 1 and not self._is_checked:
            self._check_batching(windows)
        while True:
            size = min(len(windows), self._max_size or len(windows)) if self._is_checked else 1
            try:
                if size == len(windows):
                    return self._predict_part(windows)
                # The model's next call may reuse the memory of its output.
                return torch.cat([self._predict_part(part).clone() for part in windows.split(size)])
            except Exception as error:
                if size == 1:
                    raise
                self._max_size = size // 2 if isinstance(error, torch.cuda.OutOfMemoryError) else 1

    def _check_batching(self, windows: torch.Tensor) -> None:
        """Disables batches if a window's output depends on the others, as with batch statistics.

        The probe uses only values of the image, since a model may reject others. If every window is
        constant, it would show nothing, and a later batch is checked instead.
        """
        axes = tuple(range(2, windows.ndim))
        minima, maxima = windows.amin(axes, keepdim=True), windows.amax(axes, keepdim=True)
        ranges = (maxima - minima).flatten(1).sum(1)
        index = int(ranges.argmax())
        if not ranges[index] > 0:
            return
        self._is_checked = True
        self._max_size = 1
        window = windows[index, None]
        alone = self._predict_part(window).to(torch.float32, copy=True)
        tolerance = self._MAX_BATCH_EFFECT * (alone - alone.mean(axes, keepdim=True)).norm()
        # A model that fails on a batch keeps the size 1.
        with contextlib.suppress(Exception):
            pairs = (
                torch.cat([window, values[index].expand_as(window)]) for values in (minima, maxima)
            )
            if all((self._predict_part(pair)[:1] - alone).norm() < tolerance for pair in pairs):
                self._max_size = None

    def _predict_part(self, windows: torch.Tensor) -> torch.Tensor:
        # A model that changes its input in place must not affect a retry.
        output = self._predict(windows.clone())
        if len(output) != len(windows):
            raise SlabwiseError(
                f"the model returned {len(output)} results for a batch of {len(windows)} windows;"
                " expected one result per window along the first axis"
            )
        return output


def upload(windows: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to `device`; to a GPU asynchronously, through pinned memory."""
    if is_cuda(device) and windows.device.type == "cpu":
        return windows.pin_memory().to(device, non_blocking=True)
    return windows.to(device)


def download(output: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queues the copy to the host, and returns a function that waits for it on any thread.

    A GPU first copies `output` to the channels-last layout, which blends fastest, so the model's
    next call may reuse the memory of `output`. The transfer overlaps with that call.
    """
    output = strip_metadata(output)
    if not is_cuda(output.device):
        host = output.cpu()
        return lambda: host
    channels_last = output.movedim(1, -1).clone(memory_format=torch.contiguous_format)
    host = torch.empty_like(channels_last, device="cpu", pin_memory=True)
    copy_stream = torch.cuda.Stream(output.device)
    copy_stream.wait_stream(torch.cuda.current_stream(output.device))
    with torch.cuda.stream(copy_stream):
        host.copy_(channels_last, non_blocking=True)
    channels_last.record_stream(copy_stream)
    copy_finished = copy_stream.record_event()

    def wait() -> torch.Tensor:
        copy_finished.synchronize()
        return host.movedim(-1, 1)

    return wait
