"""Scores of label maps in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._batches import split_cases
from ._keywords import StrPath, format_keywords
from ._model import Model

Convention = Literal["slabwise", "monai", "deepmind", "nnunet", "flare", "mmseg", "paddle"]


class Scores:
    """The scores of any number of cases. `print` shows the same table as the commands.

    Args:
        classes: The class count including the background, the class names from label 0, or a
            `Model`. Default: the labels that occur in the cases.
        metrics: Any of dice, iou, precision, recall, volume, hd, hd95, assd and nsd.
        convention: The library whose formulas, empty-class rules and averaging to reproduce.
        nsd_tolerance: One distance, one per foreground class, or a mapping from class names.
        ignore: The ground truth labels whose voxels are excluded.
        map, map_predicted: Mappings that are applied to ground truth and predicted labels.
        regions: Named unions of labels, which are scored instead of the classes.

    An undefined score is NaN.
    """

    def __init__(
        self,
        classes: int | Sequence[str] | Model | None = None,
        metrics: str | Sequence[str] | None = None,
        *,
        convention: Convention = "slabwise",
        nsd_tolerance: float | Sequence[float] | Mapping[str | int, float] | None = None,
        ignore: int | Sequence[int] | None = None,
        map: Mapping[int, int] | None = None,
        map_predicted: Mapping[int, int] | None = None,
        regions: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        options = {
            "metrics": metrics,
            "convention": convention,
            "nsd_tolerance": nsd_tolerance,
            "ignore": ignore,
            "map": map,
            "map_predicted": map_predicted,
            "regions": regions,
        }
        if isinstance(classes, str | Mapping) or (
            isinstance(classes, Sequence) and not all(isinstance(name, str) for name in classes)
        ):
            raise TypeError(
                "classes must be the class count, a list of class names from label 0, or a Model;"
                f" got {classes!r}"
            )
        native_classes = classes._native_model if isinstance(classes, Model) else classes
        self._native_scores = _native.Scores(native_classes, format_keywords(options))

    @classmethod
    def _from_native(cls, native_scores: _native.Scores) -> "Scores":
        scores = cls.__new__(cls)
        scores._native_scores = native_scores
        return scores

    @classmethod
    def open(cls, path: StrPath) -> "Scores":
        """Reads a scores.json of this release or any earlier one."""
        return cls._from_native(_native.Scores.open(path))

    def add(
        self,
        labels: Any,
        truth: Any,
        spacing: Sequence[float] | None = None,
        name: str | Sequence[str] | None = None,
        *,
        spatial_dims: Literal[2, 3] | None = None,
        masks: bool | None = None,
        nodata: int | None = None,
    ) -> None:
        """Scores one case, or each case of a batch.

        Args:
            labels, truth: Arrays or tensors on any device, of shape (*spatial), (batch, *spatial)
                or (batch, channels, *spatial). One channel is a label map. Several are a binary
                mask for each class or region, and may overlap.
            spacing: The voxel size along each axis, in millimeters. Default: the spacing of
                `labels` or `truth` if one is a MetaTensor; otherwise distances are in voxels.
            name: The name of the case, or one name per case. Default: the index of the case.
            spatial_dims: 2 or 3. Default: the length of `spacing`, or else inferred from the shape.
            masks: Whether a single leading axis has the channels of one case, rather than a batch.
                It is required only where both are possible.
            nodata: The predicted label of voxels that are not scored, such as the 255 that
                `segment` gives to NaN.
        """
        foreground_count = self._native_scores.get_foreground_count()
        cases = split_cases(labels, truth, spacing, spatial_dims, masks, foreground_count)
        names: list[str | None] = [None] * len(cases)
        if isinstance(name, str):
            names = (
                [name] if len(cases) == 1 else [f"{name}_{index}" for index in range(len(cases))]
            )
        elif name is not None:
            names = list(name)
        if len(names) != len(cases):
            raise _native.SlabwiseError(
                f"name has {len(names)} items; expected {len(cases)}, one per case"
            )
        for case_name, case in zip(names, cases):
            self._native_scores.add(
                case_name, case.predicted, case.ground_truth, case.spacing, case.is_2d, nodata
            )

    def extend(self, other: "Scores") -> None:
        """Adds the cases of `other`, such as another rank's scores. The options must be equal.

        A duplicate case counts once, since a distributed sampler repeats cases. It is
        recognized by its name and ground truth or, if it was given no name, by its voxels.
        """
        self._native_scores.extend(other._native_scores)

    def reset(self) -> None:
        """Removes all cases, for example between epochs."""
        self._native_scores.clear()

    def mean(self, metric: str = "dice") -> float:
        """Returns the mean over cases and classes, as the convention defines it."""
        mean = self._native_scores.mean(metric)
        return float("nan") if mean is None else mean

    def class_means(self, metric: str = "dice") -> NDArray[np.float64]:
        """Returns the mean over cases for each item of `classes`."""
        return np.array(self._native_scores.class_means(metric), np.float64)

    def values(self, metric: str = "dice") -> NDArray[np.float64]:
        """Returns an array of shape (len(cases), len(classes))."""
        return np.array(self._native_scores.values(metric), np.float64).reshape(
            len(self), len(self.classes)
        )

    def pooled(self) -> dict[str, float]:
        """Returns miou, accuracy and kappa over the voxels of all cases; NaN for regions."""
        return dict(
            zip(("miou", "accuracy", "kappa"), self._native_scores.pooled() or [float("nan")] * 3)
        )

    def write(self, path: StrPath) -> None:
        """Writes or replaces a .csv, .json or .html file, or all three in a directory."""
        self._native_scores.write(path)

    @property
    def cases(self) -> list[str]:
        """The names of the cases, in the order in which they were added."""
        return self._native_scores.cases()

    @property
    def classes(self) -> list[str]:
        """The names of the scored classes. The convention decides if the background is one."""
        return self._native_scores.classes()

    @property
    def metrics(self) -> list[str]:
        """The names of the computed metrics."""
        return self._native_scores.metrics()

    @property
    def convention(self) -> str:
        """The name of the convention."""
        return self._native_scores.convention()

    def __len__(self) -> int:
        return len(self.cases)

    def __repr__(self) -> str:
        return self._native_scores.table().rstrip()

    def __getstate__(self) -> str:
        return self._native_scores.to_json()

    def __setstate__(self, state: str) -> None:
        self._native_scores = _native.Scores.from_json(state)
