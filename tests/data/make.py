"""Writes the network, parity and 2D image fixtures, with reference outputs from PyTorch and MONAI.

Usage: python tests/data/make.py

Requires the packages in benches/peers/requirements.txt. The make_*.py scripts in this directory
write the other fixtures.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from monai import transforms
from monai.inferers import sliding_window_inference
from monai.metrics import DiceMetric, MeanIoU
from monai.networks import nets, one_hot
from monai.networks.nets import vnet
from PIL import Image, ImageOps
from scipy import linalg, ndimage
from scipy.spatial.transform import Rotation
from torch import nn
from torch.nn import functional
from window import generate_window

DATA_DIRECTORY = Path(__file__).parent


class NarrowVNet(nn.Module):
    """A small network of VNet's blocks. VNet has fixed channel counts and 180 MB of weights."""

    def __init__(self):
        super().__init__()
        act = ("elu", {"inplace": True})
        self.first = vnet.InputTransition(3, 1, 2, act)
        self.down = vnet.DownTransition(3, 2, 1, act)
        self.up = vnet.UpTransition(3, 4, 4, 1, act)
        self.last = vnet.OutputTransition(3, 4, 2, act)

    def forward(self, x):
        skip = self.first(x)
        return self.last(self.up(self.down(skip), skip))


class SmallestFirst(nn.Module):
    """A U-Net with deep supervision whose full-resolution output is the last one."""

    def __init__(self):
        super().__init__()
        self.net = PlainConvUNet(
            *(3, 3, [4, 8, 9], nn.Conv2d, 3, [1, 2, 2], 2, 6, 2, True, nn.InstanceNorm2d),
            norm_op_kwargs={"affine": True},
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={},
            deep_supervision=True,
        )

    def forward(self, x):
        return tuple(reversed(self.net(x)))


def create_unet(rank, channel_count, class_count):
    return nets.UNet(
        rank, channel_count, class_count, (4, 6, 8), (2, 2), num_res_units=2, norm="batch"
    )


class NetworkSpec(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


NETWORKS = {
    "unet": NetworkSpec(lambda: create_unet(3, 1, 3), (1, 12, 16, 12)),
    "dynunet": NetworkSpec(
        lambda: nets.DynUNet(
            *(3, 2, 2, [3, 3, 3], [1, 2, (1, 2, 2)], [2, (1, 2, 2)], [4, 5, 6]), res_block=True
        ),
        (2, 8, 16, 12),
    ),
    # Odd input sizes make BasicUNet use replicate padding.
    "basicunet": NetworkSpec(lambda: nets.BasicUNet(2, 3, 2, (4, 4, 5, 6, 8, 4)), (3, 37, 50)),
    "segresnet": NetworkSpec(
        lambda: nets.SegResNet(
            *(3, 4, 1, 2), norm=("group", {"num_groups": 2}), blocks_down=(1, 1), blocks_up=(1,)
        ),
        (1, 8, 12, 14),
    ),
    "vnet": NetworkSpec(NarrowVNet, (1, 8, 10, 12)),
    "attentionunet": NetworkSpec(
        lambda: nets.AttentionUnet(3, 1, 2, (4, 6, 8), (2, 2)), (1, 8, 12, 16)
    ),
    "nnunet": NetworkSpec(SmallestFirst, (3, 20, 28)),
}


def build_randomized_network(build):
    """Builds a network and perturbs its 1D parameters, whose initial values would hide errors."""
    torch.manual_seed(0)
    net = build().eval().requires_grad_(False)
    for values in net.state_dict().values():
        if values.dim() == 1:
            values += 0.3 * torch.rand_like(values)
    return net


def export_with_torchscript(net, shape, path, dynamic_size=False, batch=1):
    """Exports `net` to ONNX. `dynamic_size` makes the spatial axes dynamic."""
    spatial_axes = {axis + 1: f"size{axis}" for axis in range(1, len(shape))}
    axes = {"x": spatial_axes} if dynamic_size else None
    options = {"opset_version": 17, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(net, (torch.zeros(batch, *shape),), path, dynamo=False, **options)


def export_with_dynamo(net, shape, path, batch=1):
    """Exports with the dynamo exporter, without metadata, which contains local file paths."""
    program = torch.onnx.export(net, (torch.zeros(batch, *shape),), dynamo=True, verbose=False)
    graph = program.model.graph
    outputs = [value for node in graph for value in node.outputs]
    for item in [graph, *graph, *graph.inputs, *graph.initializers.values(), *outputs]:
        item.metadata_props.clear()
    program.save(path, external_data=True)


def write_networks(output_directory):
    for name, (build, shape) in NETWORKS.items():
        net = build_randomized_network(build)
        export_with_torchscript(net, shape, output_directory / f"{name}.onnx")
        export_with_dynamo(net, shape, output_directory / f"{name}-dynamo.onnx")
        logits = net.double()(torch.from_numpy(generate_window(shape)))
        logits = logits[-1] if isinstance(logits, tuple) else logits
        logits.numpy().astype("<f4").tofile(output_directory / f"{name}.f32")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def write_probes(output_directory):
    """Writes networks with analytically known outputs, and some that must be rejected."""
    probes = {
        "above-100-3d": (lambda x: x - 100, (1, 4, 4, 4)),
        "above-100-2d": (lambda x: x - 100, (1, 4, 4)),
        "above-100-rgb": (lambda x: x - 100, (3, 4, 4)),
        "sigmoid-inside": (lambda x: ((x - 100).sigmoid() * 255).squeeze(1), (1, 4, 4)),
        "sigmoid-argmax": (
            lambda x: torch.cat([100 - x, x - 100], 1).sigmoid().argmax(1),
            (1, 4, 4),
        ),
        "unknown-operators": (lambda x: x.cumsum(2).atan(), (1, 4, 4)),
        "unpadded": (lambda x: functional.conv2d(x, torch.ones(2, 1, 3, 3)), (1, 4, 4)),
    }
    for name, (function, shape) in probes.items():
        export_with_torchscript(
            Function(function), shape, output_directory / f"{name}.onnx", dynamic_size=True
        )
    # Class c has the logit c·x − c²/2, so the argmax is the c nearest to x.
    nearest = nn.Conv2d(1, 301, 1).requires_grad_(False)
    nearest.weight[:, 0, 0, 0] = classes = torch.arange(301)
    nearest.bias[:] = -(classes**2) / 2
    export_with_torchscript(
        nearest, (1, 4, 4), output_directory / "nearest-of-301.onnx", dynamic_size=True
    )


def generate_smooth_noise(shape, seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.5)
    return field / field.std()


def center_logits(net, shape):
    """Subtracts the mean logit of each class, so that every class is the argmax somewhere."""
    logits = net(torch.from_numpy(generate_smooth_noise((1, *shape), 0)).float())
    mean = logits.mean(tuple(range(2, logits.dim())), keepdim=True)
    return nn.Sequential(net, Function(lambda x: x - mean)).eval()


def add_flip_augmentation(net):
    flips = [[axis + 2 for axis in range(3) if bits >> axis & 1] for bits in range(8)]
    return lambda x: sum(net(x.flip(axes)).flip(axes) for axes in flips) / 8


def write_volume_parity(output_directory):
    """Writes the 3D cases of parity.rs. Logits are resampled linearly, as by MONAI's Invertd."""
    net = center_logits(build_randomized_network(lambda: create_unet(3, 1, 4)), (1, 16, 16, 16))
    export_with_torchscript(
        net, (1, 16, 16, 16), output_directory / "volume.onnx", dynamic_size=True
    )
    affine = np.array([[0, -1.5, 0, 20], [0, 0, 2.5, -7], [-1.25, 0, 0, 3], [0, 0, 0, 1]])
    scan = (generate_smooth_noise((29, 24, 14), 1) * 200).astype(np.int16)
    nibabel.save(nibabel.Nifti1Image(scan, affine), output_directory / "scan.nii.gz")

    def write_expected_labels(name, steps, predictor, roi_size, overlap, mode, source="scan"):
        image = transforms.LoadImage(ensure_channel_first=True)(
            output_directory / f"{source}.nii.gz"
        )
        preprocess = transforms.Compose(steps)
        image = preprocess(image)
        values = (image.as_tensor().clamp(-175, 250) - 20) / 150
        image.array = torch.zeros(image.shape)
        logits = sliding_window_inference(values[None], roi_size, 1, predictor, overlap, mode)[0]
        restored = torch.cat([preprocess.inverse(image + channel) for channel in logits])
        labels = np.asarray(restored.argmax(0), np.uint8)
        assert np.bincount(labels.ravel(), minlength=4).min() > 100
        nibabel.save(nibabel.Nifti1Image(labels, affine), output_directory / f"{name}.nii.gz")
        return torch.from_numpy(labels)[None, None]

    def create_transforms(axis_codes, spacing):
        return [transforms.Orientation(axis_codes), transforms.Spacing(spacing, mode="bilinear")]

    prediction = write_expected_labels("as-stored", [], net, (16, 12, 16), 0.25, "gaussian")
    write_expected_labels(
        "finer", create_transforms("RAS", (1.1, 1.3, 0.9)), net, (16, 12, 20), 0.5, "gaussian"
    )
    write_expected_labels(
        "coarser", create_transforms("LPI", (2.2, 2.5, 1.7)), net, (8, 16, 12), 0.25, "constant"
    )
    ground_truth = write_expected_labels(
        "mirrored", [], add_flip_augmentation(net), (12, 12, 8), 0.3, "gaussian"
    )
    # Rounding to float32 shears a rotated grid slightly, which shifts MONAI's output grid.
    rotation = Rotation.from_euler("xyz", [11, -17, 23], degrees=True).as_matrix()
    shears = {
        "up": [[1, 0, 0], [0, 1, 0.3], [0, 0, 1]],
        "down": [[1, -0.1, 0], [0, 1, -0.3], [0, 0, 1]],
    }
    for name, matrix in {"oblique": rotation, **shears}.items():
        oblique_affine = linalg.block_diag(matrix, 1) @ affine
        nibabel.save(
            nibabel.Nifti1Image(scan, oblique_affine), output_directory / f"{name}-scan.nii.gz"
        )
        steps = create_transforms("RAS", (1.1, 1.3, 0.9))
        write_expected_labels(name, steps, net, (16, 12, 20), 0.5, "gaussian", f"{name}-scan")
    pair = one_hot(prediction, 4), one_hot(ground_truth, 4)
    scores = [metric(include_background=False)(*pair)[0] for metric in (DiceMetric, MeanIoU)]
    np.savetxt(output_directory / "scores.txt", np.stack(scores, 1), "%.8f")


def write_2d_parity(output_directory):
    net = center_logits(build_randomized_network(lambda: create_unet(2, 3, 5)), (3, 32, 32))
    export_with_torchscript(net, (3, 32, 32), output_directory / "picture.onnx", dynamic_size=True)
    pixels = (generate_smooth_noise((3, 61, 83), 2) * 50 + 128).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels.transpose(1, 2, 0)).save(output_directory / "picture.png")
    resized = functional.interpolate(torch.tensor(pixels)[None].float(), (42, 58), mode="bilinear")
    mean, std = torch.tensor([[120, 128, 135], [50, 45, 55]])[..., None, None]
    logits = sliding_window_inference((resized - mean) / std, (24, 32), 1, net, 0.25, "gaussian")
    labels = functional.interpolate(logits, (61, 83), mode="bilinear")[0].argmax(0)
    Image.fromarray(labels.numpy().astype(np.uint8)).save(output_directory / "picture-labels.png")

    # mmsegmentation's tiling: 60 rows in one window of 64, and 82 columns with a stride of 21.
    resized = functional.interpolate(torch.tensor(pixels)[None].float(), (60, 82), mode="bilinear")
    sums, counts = torch.zeros(1, 5, 60, 82), torch.zeros(82)
    for columns in (slice(first, first + 32) for first in (0, 21, 42, 50)):
        sums[..., columns] += net(((resized - mean) / std)[..., columns])
        counts[columns] += 1
    labels = functional.interpolate(sums / counts, (61, 83), mode="bilinear")[0].argmax(0)
    Image.fromarray(labels.numpy().astype(np.uint8)).save(output_directory / "picture-mmseg.png")


def write_2d_images(output_directory):
    """Writes one 40×24 image in many encodings: dark, with a bright 16×8 box at the top left."""
    box = np.zeros((24, 40), np.uint8)
    box[:8, :16] = 1
    gray = Image.fromarray(box * 200 + 20)
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        gray.convert(mode).save(output_directory / f"{mode.lower()}.png")
    Image.fromarray(box.astype(np.uint16) * 156 + 100).save(output_directory / "16-bit.png")
    gray.convert("RGB").save(output_directory / "progressive.jpg", progressive=True)
    gray.convert("CMYK").save(output_directory / "cmyk.jpg")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for stored in [gray, *map(gray.transpose, Image.Transpose)]:
            stored.save(path := output_directory / f"exif-{orientation}.jpg", exif=exif)
            displayed = np.asarray(ImageOps.exif_transpose(Image.open(path)))
            if np.array_equal(displayed > 100, box):
                break
    mask_directory = output_directory.with_name("masks")
    for name, color, bits in [("red", [255, 0, 0], 8), ("blue", [0, 0, 255], 1)]:
        mask = Image.fromarray(box).convert("P")
        mask.putpalette([9, 9, 9, *color])
        mask.save(mask_directory / f"{name}.png", bits=bits)
    exif[0x0112] = 6
    Image.fromarray(np.rot90(box)).save(mask_directory / "exif-6.png", exif=exif)
    Image.fromarray(np.dstack([box * 0, box * 255])).save(mask_directory / "alpha.png")
    Image.fromarray(box * 255).save(mask_directory / "0-and-255.png")


if __name__ == "__main__":
    for name in ("networks", "probes", "parity", "pictures", "masks"):
        (DATA_DIRECTORY / name).mkdir(exist_ok=True)
    write_networks(DATA_DIRECTORY / "networks")
    write_probes(DATA_DIRECTORY / "probes")
    write_volume_parity(DATA_DIRECTORY / "parity")
    write_2d_parity(DATA_DIRECTORY / "parity")
    write_2d_images(DATA_DIRECTORY / "pictures")
