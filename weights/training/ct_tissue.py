"""Trains ct-tissue on generated phantoms: python weights/training/ct_tissue.py"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from phantom import LUNG, Phantom
from torch import Tensor
from torch.nn import functional
from unet import Batch, UNet, export_onnx, soft_dice_loss, train_network

PHANTOM_COUNT = 200
CROP_SIZE = 40
BATCH_SIZE = 4
TRAINING_MINUTES = 9


class TrainingCase(NamedTuple):
    values: NDArray[np.floating]
    labels: NDArray[np.uint8]


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    ground_truth = functional.one_hot(labels, 5).movedim(-1, 1)
    return functional.cross_entropy(logits, labels) + soft_dice_loss(
        logits.softmax(1), ground_truth
    )


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    # The clip range and the divisor must match ct-tissue.toml.
    cases = [
        TrainingCase(phantom.values.clip(-1000, 1000) / 250, phantom.labels)
        for phantom in map(Phantom, range(PHANTOM_COUNT))
    ]

    def sample_batch() -> Batch:
        images, labels = [], []
        for index in rng.integers(PHANTOM_COUNT, size=BATCH_SIZE):
            values, ground_truth = cases[index]
            max_corner = np.array(ground_truth.shape) - CROP_SIZE
            corner = rng.integers(-10, max_corner + 10).clip(0, max_corner)
            # Oversample the lower edge of the lungs, where abdominal scans end.
            if rng.random() < 0.3 and len(lung_voxels := np.argwhere(ground_truth == LUNG)):
                lowest = min(rng.choice(lung_voxels, 4), key=lambda voxel: voxel[2])
                corner = (lowest - rng.integers(6, CROP_SIZE, size=3)).clip(0, max_corner)
            crop = tuple(slice(start, start + CROP_SIZE) for start in corner)
            flip_axes = tuple(axis for axis in (0, 2) if rng.random() < 0.5)
            images.append(np.flip(values[crop], flip_axes))
            labels.append(np.flip(ground_truth[crop], flip_axes))
        return Batch(
            torch.tensor(np.stack(images))[:, None].float(), torch.tensor(np.stack(labels)).long()
        )

    network = UNet(3, 1, [8, 16, 32, 48], 5)
    train_network(network, sample_batch, compute_loss, TRAINING_MINUTES)
    export_onnx(network, Path(__file__).parents[1] / "ct-tissue.onnx")


if __name__ == "__main__":
    main()
