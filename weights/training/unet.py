"""The small U-Net and the training loop that both built-in models use."""

import math
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Batch(NamedTuple):
    images: Tensor
    ground_truth: Tensor


class UNet(nn.Module):
    """A U-Net with batch norm, so that its output does not depend on window statistics."""

    def __init__(
        self, rank: int, input_channels: int, stage_channels: list[int], output_channels: int
    ) -> None:
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        norm = getattr(nn, f"BatchNorm{rank}d")
        up = getattr(nn, f"ConvTranspose{rank}d")

        def conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(
                conv(in_channels, out_channels, 3, stride, 1, bias=False),
                norm(out_channels),
                nn.ReLU(),
            )

        channel_pairs = list(pairwise(stage_channels))
        self.rank = rank
        self.input_channels = input_channels
        self.stem = conv_block(input_channels, stage_channels[0])
        self.down = nn.ModuleList(
            nn.Sequential(conv_block(shallow, deep, 2), conv_block(deep, deep))
            for shallow, deep in channel_pairs
        )
        self.up = nn.ModuleList(
            up(deep, shallow, 2, 2) for shallow, deep in reversed(channel_pairs)
        )
        self.merge = nn.ModuleList(
            conv_block(2 * shallow, shallow) for shallow, _ in reversed(channel_pairs)
        )
        self.head = conv(stage_channels[0], output_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def soft_dice_loss(probabilities: Tensor, ground_truth: Tensor) -> Tensor:
    """Returns 1 minus the soft Dice of the batch, averaged over channels."""
    axes = [0, *range(2, ground_truth.dim())]
    intersection = (probabilities * ground_truth).sum(axes)
    return (
        1 - ((2 * intersection + 1) / (probabilities.sum(axes) + ground_truth.sum(axes) + 1)).mean()
    )


def train_network(
    network: UNet,
    sample_batch: Callable[[], Batch],
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    minutes: float,
) -> None:
    """Runs AdamW for `minutes`, with a cosine learning rate schedule over that time."""
    memory_format = torch.channels_last_3d if network.rank == 3 else torch.channels_last
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=1e-2)
    start, step, mean_loss = time.monotonic(), 0, 0.0
    while (progress := (time.monotonic() - start) / (60 * minutes)) < 1:
        learning_rate = 5e-3 * min(1, (step + 1) / 30) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = learning_rate
        images, ground_truth = sample_batch()
        loss = compute_loss(network(images.contiguous(memory_format=memory_format)), ground_truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        mean_loss += loss.item() / 100
        if step % 100 == 0:
            print(f"step {step}, {progress:.0%}: loss {mean_loss:.3f}", flush=True)
            mean_loss = 0.0


def export_onnx(network: UNet, path: Path) -> None:
    """Writes `network` to `path` as ONNX, with dynamic spatial axes."""
    axes = {axis + 2: f"size{axis}" for axis in range(network.rank)}
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, network.input_channels, *[32] * network.rank),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": axes, "logits": axes},
        opset_version=17,
        dynamo=False,
    )
