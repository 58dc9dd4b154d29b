"""Trains retina-vessels: python weights/training/retina_vessels.py HRF

HRF is a directory with images/ and labels/ (PNG, 0 and 1) of the High-Resolution Fundus database.
Images 01 to 03 of each group are the training set; image 04 is held out for scoring.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from unet import Batch, UNet, export_onnx, soft_dice_loss, train_network

CROP_SIZE = 96
BATCH_SIZE = 12
TRAINING_MINUTES = 22
# The recipe's scale is 0.4. The smaller scales simulate lower-resolution cameras.
SCALES = [0.4, 0.4, 0.4, 0.3, 0.22, 0.17]


def compute_loss(logits: Tensor, ground_truth: Tensor) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, ground_truth)
    return cross_entropy + soft_dice_loss(logits.sigmoid(), ground_truth)


def load_samples(dataset_directory: Path) -> list[Tensor]:
    """Returns each training image at each scale, as red, green, blue and vessel channels."""
    samples = []
    for path in sorted((dataset_directory / "images").glob("0[123]_*")):
        image = np.asarray(Image.open(path), np.float32) / 255
        mask = np.asarray(Image.open(dataset_directory / "labels" / f"{path.stem}.png")) > 0
        image_and_mask = torch.tensor(np.dstack([image, mask])).permute(2, 0, 1)[None]
        samples += [
            functional.interpolate(image_and_mask, scale_factor=scale, mode="bilinear")[0]
            for scale in SCALES
        ]
    return samples


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    samples = load_samples(Path(sys.argv[1]))

    def sample_crop() -> Tensor:
        image_and_mask = samples[rng.integers(len(samples))]
        y, x = (rng.integers(length - CROP_SIZE) for length in image_and_mask.shape[1:])
        image_and_mask = image_and_mask[:, y : y + CROP_SIZE, x : x + CROP_SIZE].rot90(
            int(rng.integers(4)), (1, 2)
        )
        return image_and_mask.flip(2) if rng.random() < 0.5 else image_and_mask

    def sample_batch() -> Batch:
        image_and_mask = torch.stack([sample_crop() for _ in range(BATCH_SIZE)])
        gamma = torch.empty(BATCH_SIZE, 1, 1, 1).uniform_(0.7, 1.3)
        gain = torch.empty(BATCH_SIZE, 3, 1, 1).uniform_(0.75, 1.35)
        return Batch((image_and_mask[:, :3] ** gamma * gain).clamp(0, 1), image_and_mask[:, 3:])

    network = UNet(2, 3, [16, 32, 48, 64], 1)
    train_network(network, sample_batch, compute_loss, TRAINING_MINUTES)
    export_onnx(network, Path(__file__).parents[1] / "retina-vessels.onnx")


if __name__ == "__main__":
    main()
