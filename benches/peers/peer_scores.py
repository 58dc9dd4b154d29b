"""Scores one prediction: python benches/peers/peer_scores.py JOB monai|deepmind DIRECTORY

Both libraries are called with one class at a time, which minimizes their memory use.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

NSD_TOLERANCE_MM = 2.0


def score_with_monai(
    predicted: np.ndarray, ground_truth: np.ndarray, spacing: list[float]
) -> list[float]:
    import torch  # Imported lazily to keep it out of the surface-distance timings.
    from monai import metrics

    masks = [torch.from_numpy(mask)[None, None] for mask in (predicted, ground_truth)]
    return [
        metrics.compute_dice(*masks).item(),
        metrics.compute_hausdorff_distance(*masks, True, percentile=95, spacing=spacing).item(),
        metrics.compute_surface_dice(*masks, [NSD_TOLERANCE_MM], True, spacing=spacing).item(),
    ]


def score_with_deepmind(
    predicted: np.ndarray, ground_truth: np.ndarray, spacing: list[float]
) -> list[float]:
    import surface_distance

    distances = surface_distance.compute_surface_distances(ground_truth, predicted, spacing)
    return [
        surface_distance.compute_dice_coefficient(ground_truth, predicted),
        surface_distance.compute_robust_hausdorff(distances, 95),
        surface_distance.compute_surface_dice_at_tolerance(distances, NSD_TOLERANCE_MM),
    ]


if __name__ == "__main__":
    job, library, directory = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    images = [nibabel.load(directory / f"{job}-{role}.nii.gz") for role in ("predicted", "truth")]
    predicted, ground_truth = (np.asarray(image.dataobj) for image in images)
    spacing = [float(size) for size in images[1].header.get_zooms()]
    score = {"monai": score_with_monai, "deepmind": score_with_deepmind}[library]
    rows = [
        score(predicted == label, ground_truth == label, spacing)
        for label in range(1, int(ground_truth.max()) + 1)
    ]
    np.savetxt(directory / f"{job}-{library}.txt", rows)
