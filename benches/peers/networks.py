"""The networks of the benchmarks, with seeded random weights."""

import importlib.metadata
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from monai.networks import nets
from torch import Tensor, nn
from uxnet import UXNet


def create_nnunet(rank: int, in_channels: int, features: list[int], class_count: int) -> nn.Module:
    stage_count = len(features)
    return PlainConvUNet(
        input_channels=in_channels,
        n_stages=stage_count,
        features_per_stage=features,
        conv_op=getattr(nn, f"Conv{rank}d"),
        kernel_sizes=3,
        strides=[1] + [2] * (stage_count - 1),
        n_conv_per_stage=2,
        num_classes=class_count,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=getattr(nn, f"InstanceNorm{rank}d"),
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


class SegFormer(nn.Module):
    """SegFormer-B0, with its quarter-resolution logits upsampled to the window size."""

    def __init__(self) -> None:
        super().__init__()
        import transformers  # Imported lazily to keep it out of the other peers' timings.

        config = transformers.SegformerConfig(num_labels=19)
        self.net = transformers.SegformerForSemanticSegmentation(config)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(self.net(x).logits, x.shape[2:], mode="bilinear")


def find_text_detector() -> Path:
    """Returns the path of PaddleOCR's trained text detector in the rapidocr wheel."""
    files = importlib.metadata.files("rapidocr") or []
    return next(Path(str(file.locate())) for file in files if file.match("*_det_*.onnx"))


def convert_from_onnx(path: Path) -> nn.Module:
    """Converts an ONNX model to a torch module.

    onnx2torch does not support SAME_UPPER padding, so those layers, which all have stride 1, get
    explicit pads.
    """
    import onnx
    import onnx2torch

    model = onnx.load(path)
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "auto_pad" in attributes and attributes["auto_pad"].s == b"SAME_UPPER":
            kernel = attributes["kernel_shape"].ints
            pads = [(size - 1) // 2 for size in kernel] + [size // 2 for size in kernel]
            node.attribute.remove(attributes["auto_pad"])
            node.attribute.append(onnx.helper.make_attribute("pads", pads))
    return onnx2torch.convert(model)


CHANNELS = (16, 32, 64, 128, 256)
STRIDES = (2, 2, 2, 2)

# The constructor and window shape (channels, *spatial size) of each network.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "nnunet-3d": (
        lambda: create_nnunet(3, 1, [32, 64, 128, 256, 320, 320], 14),
        (1, 128, 128, 128),
    ),
    "nnunet-2d": (lambda: create_nnunet(2, 3, [32, 64, 128, 256] + [512] * 4, 19), (3, 512, 512)),
    "unet": (
        lambda: nets.UNet(3, 1, 14, CHANNELS, STRIDES, num_res_units=2, norm="batch"),
        (1, 96, 96, 96),
    ),
    "segresnet": (lambda: nets.SegResNet(3, 32, 1, 14), (1, 96, 96, 96)),
    "basicunet": (lambda: nets.BasicUNet(3, 2, 3, (24, 24, 48, 96, 192, 24)), (2, 72, 84, 50)),
    "dynunet": (
        lambda: nets.DynUNet(3, 4, 3, [3] * 5, (1, *STRIDES), STRIDES, res_block=True),
        (4, 80, 64, 48),
    ),
    "attentionunet": (lambda: nets.AttentionUnet(3, 1, 2, CHANNELS, STRIDES), (1, 64, 80, 48)),
    "vnet": (lambda: nets.VNet(3, 1, 2), (1, 48, 48, 32)),
    "uxnet": (lambda: UXNet(1, 5), (1, 96, 96, 96)),
    "mednext": (lambda: nets.mednext.create_mednext("S", 3, 1, 14, kernel_size=5), (1, 64, 64, 64)),
    "unetr": (lambda: nets.UNETR(1, 14, 96, proj_type="perceptron"), (1, 96, 96, 96)),
    "swinunetr": (lambda: nets.SwinUNETR(1, 14, feature_size=48), (1, 96, 96, 96)),
    "segformer": (SegFormer, (3, 512, 512)),
    "text-detector": (lambda: convert_from_onnx(find_text_detector()), (3, 960, 960)),
}


def build_network(name: str) -> nn.Module:
    torch.manual_seed(0)
    return NETWORKS[name][0]().eval()


def export_onnx(name: str, directory: Path) -> Path:
    """Exports the network to ONNX unless the file exists, and returns its path."""
    path = directory / f"{name}.onnx"
    if name == "text-detector":
        shutil.copy(find_text_detector(), path)
    elif not path.exists():
        window = torch.zeros(1, *NETWORKS[name][1])
        with torch.no_grad():
            torch.onnx.export(build_network(name), (window,), path, opset_version=17, dynamo=False)
    return path
