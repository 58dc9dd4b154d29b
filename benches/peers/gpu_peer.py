"""The PyTorch peer of gpu.py. It depends on neither MONAI nor nnU-Net.

As a script, it runs the validate job: python benches/peers/gpu_peer.py DIRECTORY WINDOW DEVICE
ACCUMULATOR_DEVICE
"""

import sys
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import scans
import torch
from torch import Tensor, nn


class NnUNet(nn.Module):
    """nnU-Net's 3D PlainConvUNet, at full size."""

    def __init__(self, classes: int) -> None:
        super().__init__()

        def create_stage(in_channels: int, channels: int, stride: int) -> nn.Module:
            layers: list[nn.Module] = []
            for conv in (
                nn.Conv3d(in_channels, channels, 3, stride, 1),
                nn.Conv3d(channels, channels, 3, 1, 1),
            ):
                layers += [
                    conv,
                    nn.InstanceNorm3d(channels, affine=True),
                    nn.LeakyReLU(inplace=True),
                ]
            return nn.Sequential(*layers)

        channel_pairs = list(pairwise([32, 64, 128, 256, 320, 320]))
        self.down = nn.ModuleList(
            [create_stage(1, 32, 1), *(create_stage(a, b, 2) for a, b in channel_pairs)]
        )
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(channel_pairs))
        self.merge = nn.ModuleList(create_stage(2 * a, a, 1) for a, _ in reversed(channel_pairs))
        self.head = nn.Conv3d(32, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := down(x) for down in self.down][:-1]
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def add_norm_and_activation(conv: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm3d(channels), nn.PReLU())


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class UNet(nn.Module):
    """One level of MONAI's UNet (two residual units, batch norm) and all deeper levels."""

    def __init__(
        self, in_channels: int, level_channels: list[int], out_channels: int, is_top: bool = True
    ) -> None:
        super().__init__()

        def create_block(a: int, b: int, stride: int) -> nn.Module:
            convs = nn.Conv3d(a, b, 3, stride, 1), nn.Conv3d(b, b, 3, 1, 1)
            shortcut = nn.Conv3d(a, b, 3, 2, 1) if stride == 2 else nn.Conv3d(a, b, 1)
            return Residual(
                nn.Sequential(*(add_norm_and_activation(conv, b) for conv in convs)), shortcut
            )

        channels, is_deepest = level_channels[0], len(level_channels) == 2
        self.down = create_block(in_channels, channels, 2)
        self.deeper = (
            create_block(channels, level_channels[1], 1)
            if is_deepest
            else UNet(channels, level_channels[1:], channels, False)
        )
        up = nn.ConvTranspose3d(
            channels + (level_channels[1] if is_deepest else channels), out_channels, 3, 2, 1, 1
        )
        final_conv = nn.Conv3d(out_channels, out_channels, 3, 1, 1)
        final_unit = Residual(
            final_conv if is_top else add_norm_and_activation(final_conv, out_channels),
            nn.Identity(),
        )
        self.up = nn.Sequential(add_norm_and_activation(up, out_channels), final_unit)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.deeper(x)], 1))


def build_network(name: str) -> nn.Module:
    """Builds a seeded network. `name` is `unet`, or `nnunet-N` for N classes."""
    torch.manual_seed(0)
    net = UNet(1, [16, 32, 64, 128, 256], 14) if name == "unet" else NnUNet(int(name[7:]))
    return net.eval().requires_grad_(False)


def autocast(device: str, enabled: bool = True) -> torch.autocast:
    return torch.autocast(device, torch.float16, enabled and device == "cuda")


def segment(
    name: str, scan: Path, window: int, device: str, accumulator_device: str, use_f16: bool
) -> Tensor:
    """Segments `scan` with MONAI's windows and Gaussian weights, in batches of four.

    The weighted logits are accumulated on `accumulator_device`.
    """
    net = build_network(name).to(device)
    image = (
        torch.tensor(scans.read_nifti(scan)).to(accumulator_device).clamp(-175, 250).contiguous()
        / 250
    )
    stride = int(window * 0.75)
    starts = [[*range(0, size - window, stride), size - window] for size in image.shape]
    regions = [
        tuple(slice(start, start + window) for start in corner) for corner in product(*starts)
    ]
    gaussian = torch.exp(-0.5 * ((torch.arange(window) - (window - 1) / 2) / (window / 8)) ** 2)
    weights = (gaussian[:, None, None] * gaussian[:, None] * gaussian).clamp(min=1e-3).to(device)
    accumulator = torch.zeros(14, *image.shape, device=accumulator_device)
    for first in range(0, len(regions), 4):
        batch = regions[first : first + 4]
        with autocast(device, use_f16):
            logits = net(torch.stack([image[region] for region in batch])[:, None].to(device))
        for region, weighted in zip(batch, (logits * weights).to(accumulator_device)):
            accumulator[:, *region] += weighted
    # Dividing by the sum of the weights would not change the argmax. On the host, max() is several
    # times faster than argmax().
    return accumulator.max(0).indices


def run_validate_job(directory: Path, window: int, device: str, accumulator_device: str) -> None:
    labels = segment("unet", directory / "ct.nii.gz", window, device, accumulator_device, True)
    ground_truth = torch.tensor(scans.read_nifti(directory / "truth.nii.gz")).to(accumulator_device)
    confusion = (
        torch.bincount((14 * labels + ground_truth).flatten(), minlength=196).view(14, 14).cpu()
    )
    np.savetxt(
        directory / "dice.txt", (2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1)))[1:]
    )


if __name__ == "__main__":
    run_validate_job(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
