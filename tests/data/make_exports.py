"""Writes ONNX fixtures for transformers and their operators: python tests/data/make_exports.py

Each network is built from its library's blocks, with few channels so that the files stay small.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from make import (
    DATA_DIRECTORY,
    Function,
    build_randomized_network,
    export_with_dynamo,
    export_with_torchscript,
)
from monai.networks import nets
from monai.networks.nets import swin_unetr
from torch import nn
from torch.nn import functional
from transformers import SegformerConfig, SegformerForSemanticSegmentation
from window import generate_window

sys.path.append(str(DATA_DIRECTORY.parents[1] / "benches" / "peers"))
import uxnet


class ViT(nn.Module):
    """Both of UNETR's patch embeddings, and its reshaping of tokens to a feature map."""

    def __init__(self):
        super().__init__()
        sizes = (2, (8, 12, 16), (2, 4, 4), 12, 20, 1, 3)
        embeddings = [("conv", True), ("perceptron", False)]
        self.vits = nn.ModuleList(
            nets.ViT(*sizes, projection_type, qkv_bias=bias) for projection_type, bias in embeddings
        )
        self.up = nn.ConvTranspose3d(12, 2, (2, 4, 4), (2, 4, 4))

    def forward(self, x):
        tokens = self.vits[0](x)[0] + self.vits[1](x)[0]
        return self.up(tokens.view(x.shape[0], 4, 3, 4, 12).permute(0, 4, 1, 2, 3))


def build_swin():
    """Two Swin blocks, the second with shifted windows, followed by patch merging.

    The feature map's size is not a multiple of the attention window's size.
    """
    merging = swin_unetr.PatchMerging
    stage = swin_unetr.BasicLayer(6, 2, 2, (3, 4, 3), [0, 0], 2, True, downsample=merging)
    for name, parameter in stage.named_parameters():
        if "position_bias" in name:
            nn.init.normal_(parameter)
    return nn.Sequential(nn.Conv3d(1, 6, 1), stage, nn.ConvTranspose3d(12, 2, 2, 2))


class SegFormer(nn.Module):
    """A SegFormer, whose logits have a quarter of the window's size along each axis."""

    def __init__(self):
        super().__init__()
        stages = {"depths": [1, 1], "sr_ratios": [4, 1], "hidden_sizes": [8, 12], "strides": [4, 2]}
        heads = {"num_attention_heads": [1, 3], "mlp_ratios": [2, 2], "patch_sizes": [7, 3]}
        decoder = {"num_labels": 3, "decoder_hidden_size": 8, "initializer_range": 0.3}
        config = SegformerConfig(num_encoder_blocks=2, **stages, **heads, **decoder)
        self.net = SegformerForSemanticSegmentation(config)

    def forward(self, x):
        return self.net(x).logits


def apply_pointwise_ops(x):
    activations = [functional.hardswish, functional.hardsigmoid, functional.relu6, functional.silu]
    unary_ops = [torch.tanh, torch.erf, torch.exp, torch.abs, torch.neg, *activations]
    composite_results = [
        functional.gelu(x, approximate="tanh"),
        x.clamp(max=0.5),
        x**3,
        3 / (x * x + 1),
    ]
    ratios = [x / (x.abs() + 1), (x * x + 1).rsqrt(), x.log_softmax(1), x.softmax(1)]
    return torch.cat([unary_op(x) for unary_op in unary_ops] + composite_results + ratios, 1)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.excite = nn.Linear(2, 2)

    def forward(self, x):
        pools = [
            functional.avg_pool2d(x, 3, 1, 1),
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            functional.avg_pool2d(x, 3, 3, 1, ceil_mode=True),
        ]
        gate = self.excite(functional.adaptive_avg_pool2d(x, 1).flatten(1))[..., None, None]
        axis_reductions = x.mean(2, keepdim=True) + x.sum(3, keepdim=True)
        normalized = x / x.norm(dim=1, keepdim=True) * x.mean((1, 2, 3), keepdim=True)
        resized = [functional.interpolate(pool, (11, 14), mode="bilinear") for pool in pools]
        return torch.cat([*resized, gate * x, axis_reductions, normalized], 1)


def apply_layout_ops(x):
    first, second = x.tanh().split([1, 3], 1)
    shuffled = torch.cat(
        [
            x[:, 3:],
            x.index_select(1, torch.tensor([0, 0])),
            functional.pad(first, (0, 0, 0, 0, 1, 0)),
        ],
        1,
    )
    concatenated = torch.cat([second[..., :3], second.exp()[..., 3:]], 3)
    padded = functional.pad(x, (2, 1, 1, 0), "reflect")[:, :, :6, 1:9]
    tiled = x[:, :, ::2, 1::2].repeat(1, 1, 2, 2)
    return torch.cat([shuffled, concatenated, padded, tiled, x.roll((1, -3), (2, 3)), x.flip(3)], 1)


def build_channels_last_network():
    layers = [Function(lambda x: (x / 2).permute(0, 3, 1, 2)), nn.Conv2d(3, 4, 3, padding=1)]
    return nn.Sequential(*layers, Function(lambda x: x.permute(0, 2, 3, 1).softmax(-1)))


class Fixture(NamedTuple):
    build_network: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


FIXTURES = {
    "uxnet": Fixture(
        lambda: nn.Sequential(nn.Conv3d(1, 5, 1), uxnet.ChannelNorm(5, 1e-6), uxnet.Block(5)),
        (1, 8, 10, 20),
    ),
    "mednext": Fixture(
        lambda: nets.MedNeXt(
            *(3, 4, 1, 2, 2, 2, 2, 5, False, True, (1,), 1, (1,)), global_resp_norm=True
        ),
        (1, 8, 12, 8),
    ),
    "vit": Fixture(ViT, (2, 8, 12, 16)),
    "swin": Fixture(build_swin, (1, 8, 14, 10)),
    "segformer": Fixture(SegFormer, (3, 32, 48)),
    "pointwise": Fixture(lambda: Function(apply_pointwise_ops), (3, 5, 7)),
    "pooling": Fixture(Pooling, (2, 11, 14)),
    "moving": Fixture(lambda: Function(apply_layout_ops), (4, 6, 8)),
    "channels-last": Fixture(build_channels_last_network, (3, 6, 9)),
    "batch-of-2": Fixture(build_swin, (1, 8, 14, 10)),
}


def write_fixture(name, build_network, shape):
    net = build_randomized_network(build_network)
    output_directory = DATA_DIRECTORY / "networks"
    inputs = torch.from_numpy(generate_window(shape))
    for key, weights in net.state_dict().items():
        if "grn" in key:
            weights += torch.rand_like(weights)
    if name == "channels-last":
        inputs = inputs.movedim(1, -1)
    batch_size = 2 if name == "batch-of-2" else 1
    export_with_torchscript(
        net, inputs.shape[1:], output_directory / f"{name}.onnx", batch=batch_size
    )
    export_with_dynamo(net, inputs.shape[1:], output_directory / f"{name}-dynamo.onnx", batch_size)
    logits = net.double()(inputs)
    if name == "channels-last":
        logits = logits.movedim(-1, 1)
    if name == "segformer":
        logits = functional.interpolate(logits, shape[1:], mode="bilinear")
    logits.numpy().astype("<f4").tofile(output_directory / f"{name}.f32")


if __name__ == "__main__":
    for name, fixture in FIXTURES.items():
        write_fixture(name, fixture.build_network, fixture.input_shape)
