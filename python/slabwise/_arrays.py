"""Converts tensors and arrays to the NumPy arrays that Rust reads, without importing torch."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import SlabwiseError

Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def strip_metadata(tensor: Any) -> Any:
    """Removes MONAI's metadata, which slows every operation, and the autograd history."""
    return (tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor).detach()


def is_bf16(value: Any) -> bool:
    return is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16


def to_numpy(value: Any, *, bf16_as_bits: bool = False) -> Array:
    """Returns a host array that shares the memory of `value` if possible, in any layout."""
    if is_bf16(value):
        value = strip_metadata(value).cpu()
        if bf16_as_bits:
            return to_numpy(value.view(sys.modules["torch"].int16)).view(np.uint16)
        value = value.float()
    array: Array = strip_metadata(value).cpu().numpy() if is_tensor(value) else np.asarray(value)
    is_regular = array.flags.aligned and not any(
        stride % array.itemsize for stride in array.strides
    )
    if not (is_regular and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    return array.view(np.uint8) if array.dtype == bool else array


def to_label_map(value: Any, rank: int, argument_name: str) -> Array:
    """Returns an array with three axes. Batch and channel axes of length 1 are removed."""
    array = to_numpy(value)
    if array.ndim < rank or array.size != np.prod(array.shape[-rank:]):
        raise SlabwiseError(
            f"{argument_name} has the shape {array.shape}; expected the label map of one case with"
            f" {rank} axes, not a batch or a one-hot array"
        )
    return array.reshape((1,) * (3 - rank) + array.shape[-rank:])


def get_affine(value: Any) -> Array | None:
    """Returns the affine of a MetaTensor, or of the first item if it is a batch."""
    if not is_tensor(value) or not hasattr(value, "affine"):
        return None
    affine = to_numpy(value.affine)
    return affine[0] if affine.ndim == 3 else affine
