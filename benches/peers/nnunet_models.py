"""Writes the model directories of the nnunet jobs, with seeded random weights."""

import json
from pathlib import Path
from typing import NamedTuple

import networks
import scans
import torch
from torch import Tensor, nn


class ModelConfig(NamedTuple):
    features: list[int]
    window: list[int]
    spacing: float
    class_count: int
    fold_count: int


FEATURES = [32, 64, 128, 256, 320, 320]
MODELS = {
    "nnunet": ModelConfig(FEATURES, [128] * 3, 1.5, 14, 1),
    "nnunet-118": ModelConfig(FEATURES, [128] * 3, 1.5, 118, 1),
    "nnunet-118-random": ModelConfig(FEATURES, [128] * 3, 1.5, 118, 1),
    "ensemble": ModelConfig([24, 48, 96, 192], [40, 56, 72], 5.4, 14, 2),
}
INTENSITIES = {"mean": 60, "std": 120, "percentile_00_5": -175, "percentile_99_5": 330}


def create_plans(features: list[int], window: list[int], spacing: float) -> dict[str, object]:
    stage_count = len(features)
    arguments = {
        "n_stages": stage_count,
        "features_per_stage": features,
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3] * 3] * stage_count,
        "strides": [[1] * 3] + [[2] * 3] * (stage_count - 1),
        "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration: dict[str, object] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": window,
        "spacing": [spacing] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
        },
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        orders = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = orders
    return {
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": INTENSITIES},
        "configurations": {"3d_fullres": configuration},
    }


def read_central_window(path: Path) -> Tensor:
    """Reads the central 128³ voxels at about 1.5 mm spacing, in z, y, x order."""
    return torch.tensor(scans.read_nifti(path).T[128:384:2, 128:384:2, 128:384:2].copy())


def fit_head(net: nn.Module, directory: Path, class_count: int) -> None:
    """Fits the output layer to the organ labels by least squares.

    If `class_count` exceeds 14, each organ is split into bands with separate labels.
    """
    low, high = INTENSITIES["percentile_00_5"], INTENSITIES["percentile_99_5"]
    window = read_central_window(directory / "ct.nii.gz").clamp(low, high) - INTENSITIES["mean"]
    ground_truth = read_central_window(directory / "truth.nii.gz").long()
    if class_count > 14:
        ground_truth += (ground_truth > 0) * 13 * (torch.arange(128) // 4 % 9)
    head, head_inputs = net.decoder.seg_layers[-1], []
    hook = head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0]))
    net((window / INTENSITIES["std"])[None, None])
    hook.remove()
    features = nn.functional.pad(head_inputs[0][0].flatten(1).T[::7].double(), (0, 1), value=1)
    targets = nn.functional.one_hot(ground_truth.flatten()[::7], class_count).double()
    solution = torch.linalg.lstsq(features, targets).solution
    head.weight[:], head.bias[:] = solution[:-1].T[..., None, None, None], solution[-1]


def write_fold(net: nn.Module, directory: Path, window: list[int]) -> None:
    """Writes the checkpoint of one fold, and an ONNX export for the OpenVINO peer."""
    directory.mkdir(parents=True, exist_ok=True)
    checkpoint = {
        "network_weights": net.state_dict(),
        "init_args": {"configuration": "3d_fullres"},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(checkpoint, directory / "checkpoint_final.pth")
    example = (torch.zeros(1, 1, *window),)
    torch.onnx.export(net, example, directory / "network.onnx", opset_version=17, dynamo=False)


@torch.no_grad()
def write_models(directory: Path) -> None:
    for name, (features, window, spacing, class_count, fold_count) in MODELS.items():
        model_directory = directory / name
        if (model_directory / "plans.json").exists():
            continue
        for fold in range(fold_count):
            torch.manual_seed(fold)
            net = networks.create_nnunet(3, 1, features, class_count).eval()
            if not name.endswith("random"):
                fit_head(net, directory, class_count)
            write_fold(net, model_directory / f"fold_{fold}", window)
        labels = {
            f"organ {label}" if label else "background": label for label in range(class_count)
        }
        dataset = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
        (model_directory / "dataset.json").write_text(json.dumps(dataset))
        (model_directory / "plans.json").write_text(
            json.dumps(create_plans(features, window, spacing))
        )
