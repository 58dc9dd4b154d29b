"""Splits the arrays that `Scores.add` takes into cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import Array, is_tensor, to_numpy
from ._native import SlabwiseError

# A first axis that is this many times shorter than the others may be a batch.
_MIN_BATCH_RATIO = 4


@dataclass
class ScoredCase:
    # Each is a label map of (depth, height, width), or masks with a leading channel axis.
    predicted: Array
    ground_truth: Array
    spacing: list[float] | None
    is_2d: bool


def _get_affines(values: Sequence[Any]) -> Array | None:
    """Returns one affine per case. Prefers one that is not the identity, MetaTensor's default."""
    affines = [
        to_numpy(value.affine) for value in values if is_tensor(value) and hasattr(value, "affine")
    ]
    stacks = [affine.reshape(-1, *affine.shape[-2:]) for affine in affines]
    return min(stacks, key=_is_identity, default=None)


def _is_identity(affines: Array) -> bool:
    return bool((affines == np.eye(affines.shape[-1])).all())


def _infer_rank(arrays: list[Array], affines: Array | None) -> int:
    shape = min(arrays, key=np.ndim).shape
    if len(shape) < 3 or shape[-3] == 1:
        return 2
    is_single_metatensor = affines is not None and len(affines) == 1 and not _is_identity(affines)
    is_short = _MIN_BATCH_RATIO * shape[-3] <= min(shape[-2:])
    if is_short and max(map(np.ndim, arrays)) < 5 and not is_single_metatensor:
        raise SlabwiseError(
            f"the shape {shape} could be a volume with {shape[-3]} slices, or a batch or the"
            " channels of 2D images; pass spatial_dims=3 or spatial_dims=2, or a spacing"
        )
    return 3


def _is_boolean(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) in ("bool", "torch.bool")


def _is_one_hot(array: Array) -> bool:
    """Checks the first row before the rest, since that rejects nearly every label map."""
    return len(array) > 1 and all((part.sum(0) == 1).all() for part in (array[:, :1], array))


def _is_one_hot_image(array: Array) -> bool:
    """Whether the only volume in `array` is one-hot along its first axis."""
    is_one_volume = array.ndim >= 3 and array.size == np.prod(array.shape[-3:])
    return bool(is_one_volume) and _is_one_hot(array.reshape(array.shape[-3:]))


def _has_channel_axis(
    arrays: list[Array], rank: int, foreground_count: int | None, is_boolean: bool
) -> bool:
    """Whether the only leading axis of some of `arrays` has channels, rather than a batch."""
    candidates = [array for array in arrays if array.ndim == rank + 1 and len(array) > 1]
    if not candidates:
        return False
    length = len(candidates[0])
    # If the case counts would differ, the axis cannot be a batch.
    if any(array.ndim == rank or len(array) != length for array in arrays):
        return True
    if len(candidates) == 1:
        return False
    matches_classes = length == foreground_count or _is_one_hot(arrays[1])
    # Without classes, or with a channel for the background, boolean masks could be channels too.
    may_match_classes = is_boolean and (
        foreground_count is None or 2 < length == foreground_count + 1
    )
    if not (matches_classes or may_match_classes) or any(array.max() > 1 for array in arrays):
        return False
    if not (is_boolean and matches_classes):
        raise SlabwiseError(
            f"the first axis of the shape {candidates[0].shape} could be the channels of binary"
            " or one-hot masks, or a batch; pass masks=True or masks=False"
        )
    return True


def _to_batch(array: Array, rank: int, has_channel_axis: bool, name: str) -> Array:
    """Returns the axes (batch, channel, depth, height, width)."""
    leading_shape = array.shape[: max(0, array.ndim - rank)]
    if array.ndim < rank or any(length != 1 for length in leading_shape[2:]):
        raise SlabwiseError(
            f"{name} has the shape {array.shape}; expected (*spatial), (batch, *spatial) or"
            f" (batch, channels, *spatial), with {rank} spatial axes"
        )
    leading_shape = (
        (1, *leading_shape) if len(leading_shape) == 1 and has_channel_axis else leading_shape
    )
    return array.reshape((*leading_shape, 1, 1)[:2] + (1,) * (3 - rank) + array.shape[-rank:])


def split_cases(
    labels: Any,
    ground_truth: Any,
    spacing: Sequence[float] | None,
    spatial_dims: int | None,
    masks: bool | None,
    foreground_count: int | None,
) -> list[ScoredCase]:
    arrays = [to_numpy(labels), to_numpy(ground_truth)]
    case_spacing = None if spacing is None else to_numpy(spacing).ravel().tolist()
    affines = _get_affines([ground_truth, labels]) if case_spacing is None else None
    if spatial_dims not in (None, 2, 3):
        raise SlabwiseError(f"spatial_dims is {spatial_dims}; expected 2 or 3")
    if spatial_dims is not None:
        rank = spatial_dims
    elif case_spacing is not None:
        rank = 2 if len(case_spacing) == 2 else 3
    elif masks and all(array.ndim < 4 for array in arrays):
        rank = 2
    elif masks and all(array.ndim == 4 for array in arrays):
        raise SlabwiseError(
            f"masks of shape {arrays[0].shape} could be one volume or a batch of 2D images; pass"
            " spatial_dims=3 or spatial_dims=2, or a spacing"
        )
    else:
        rank = _infer_rank(arrays, affines)
    if spatial_dims is None and rank == 3 and _is_one_hot_image(arrays[1]):
        raise SlabwiseError(
            "truth could be a one-hot 2D image; pass spatial_dims=2 and masks=True if it is, or"
            " spatial_dims=3 if it is a volume"
        )
    if masks is None:
        is_boolean = _is_boolean(labels) or _is_boolean(ground_truth)
        masks = _has_channel_axis(arrays, rank, foreground_count, is_boolean)
    predicted = _to_batch(arrays[0], rank, masks, "labels")
    ground_truth_batch = _to_batch(arrays[1], rank, masks, "truth")
    if len(predicted) != len(ground_truth_batch):
        raise SlabwiseError(
            f"labels has {len(predicted)} cases, and truth has {len(ground_truth_batch)}"
        )

    cases = []
    for index, pair in enumerate(zip(predicted, ground_truth_batch)):
        if affines is not None:
            affine = affines[index if len(affines) == len(predicted) else 0]
            case_spacing = np.linalg.norm(affine[:-1, :rank], axis=0).tolist()
        predicted_case, ground_truth_case = (
            array[0] if len(array) == 1 else array for array in pair
        )
        cases.append(ScoredCase(predicted_case, ground_truth_case, case_spacing, rank == 2))
    return cases
