"""Generates small nnU-Net models and their reference outputs: python tests/data/make_nnunet.py

Each model directory also contains input `images` and the `expected` labels, which nnU-Net
predicts. The weights are random.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from make import DATA_DIRECTORY, generate_smooth_noise
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.postprocessing import remove_connected_components as components
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import (
    nnUNetTrainer,
    nnUNetTrainerBN,
)
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image

LABELS = {"background": 0, "liver": 1, "tumour": 3, "spleen": 2}
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4}
TORCH_RESAMPLER_ARGUMENTS = {
    "is_seg": False,
    "force_separate_z": None,
    "memefficient_seg_resampling": False,
}
# The direction matrix of a volume with PIR orientation.
PIR_DIRECTION = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])

# The settings of each model that differ from the defaults in the functions below.
VARIANTS = {
    "plain": {"transpose": [2, 0, 1], "folds": 2, "labels": LABELS | {"ignore": 4}},
    "residual": {
        "network": "ResidualEncoderUNet",
        "schemes": ["ZScoreNormalization", "RescaleTo01Normalization"],
        "masked": True,
        "mirror": (0, 1),
        "reader": "NibabelIO",
    },
    "old-plans": {
        "old_format": True,
        "image_spacing": (0.9, 0.8, 4),
        "spacing": [3, 1.1, 0.7],
        "mirror": None,
    },
    "coronal": {"image_spacing": (1, 4.5, 1.2), "spacing": [3, 0.9, 1.3], "transpose": [1, 0, 2]},
    "slices": {
        "spacing": [1.3, 0.8],
        "transpose": [1, 0, 2],
        "schemes": ["ZScoreNormalization"],
        "mirror": (0, 1),
    },
    "pictures": {
        "spacing": [1, 1],
        "schemes": ["RGBTo01Normalization"] * 3,
        "reader": "NaturalImage2DIO",
        "mirror": (1,),
    },
    "torch-resampler": {"torch": True, "image_spacing": (0.9, 0.8, 4), "spacing": [2.5, 1.1, 0.7]},
    "regions": {
        "labels": REGIONS,
        "regions_class_order": [2, 1, 3],
        "schemes": ["NoNormalization"],
    },
    "reorient-nibabel": {
        "reader": "NibabelIOWithReorient",
        "direction": PIR_DIRECTION,
        "image_spacing": (1, 4, 1.2),
    },
    "reorient-itk": {
        "reader": "SimpleITKIOWithReorient",
        "direction": PIR_DIRECTION,
        "qform": True,
    },
    "cascade": {"previous": "plain", "schemes": ["ZScoreNormalization"], "masked": True},
    "flat": {"spacing": [1.3, 0.8], "single_slice": True, "mirror": (0, 1)},
    "batch-norm": {"trainer": nnUNetTrainerBN, "spacing": [2.5, 2.5, 1], "mirror": None},
}


def define_architecture(variant, rank):
    first_kernel = [1, 3, 3][-rank:] if variant.get("old_format") else [3] * rank
    kernels = [first_kernel] + [[3] * rank] * 2
    strides = [[1] * rank, [2] * rank, [1, 2, 2][-rank:]]
    if variant.get("old_format"):
        return {
            "UNet_class_name": "PlainConvUNet",
            "UNet_base_num_features": 4,
            "unet_max_num_features": 6,
            "n_conv_per_stage_encoder": [2, 1, 2],
            "n_conv_per_stage_decoder": [1, 2],
            "num_pool_per_axis": [1, 2, 2],
            "pool_op_kernel_sizes": strides,
            "conv_kernel_sizes": kernels,
        }
    network = variant.get("network", "PlainConvUNet")
    arguments = {
        "n_stages": 3,
        "features_per_stage": [4, 6, 6],
        "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
        "kernel_sizes": kernels,
        "strides": strides,
        "n_conv_per_stage" if network == "PlainConvUNet" else "n_blocks_per_stage": [1, 2, 1],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        }
    }


def create_plans(variant):
    spacing = variant.get("spacing", [1.1, 0.8, 1.3])
    schemes = variant["schemes"]
    base = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [12, 16, 20][-len(spacing) :],
        "spacing": [9] * len(spacing),
        "normalization_schemes": schemes,
        "use_mask_for_norm": [variant.get("masked", False)] * len(schemes),
        **define_architecture(variant, len(spacing)),
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        arguments = {"order": order, "order_z": 0, "force_separate_z": None}
        name = "resample_data_or_seg_to_shape"
        if variant.get("torch"):
            name = "resample_torch_fornnunet"
            arguments = TORCH_RESAMPLER_ARGUMENTS
        base[f"resampling_fn_{kind}"] = name
        base[f"resampling_fn_{kind}_kwargs"] = arguments | {"is_seg": kind == "seg"}
    configuration = {"inherits_from": "base", "spacing": spacing}
    if "previous" in variant:
        configuration["previous_stage"] = "base"
    transpose = variant.get("transpose", [0, 1, 2])
    intensities = {"mean": 20, "std": 150, "percentile_00_5": -175, "percentile_99_5": 250}
    key_suffix = "by_modality" if variant.get("old_format") else "per_channel"
    return {
        "dataset_name": "Dataset007_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": variant.get("reader", "SimpleITKIO"),
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "label_manager": "LabelManager",
        f"foreground_intensity_properties_{key_suffix}": {"0": intensities, "1": {}, "2": {}},
        "configurations": {"base": base, "own": configuration},
    }


def write_images(variant, directory):
    """Writes the input images and returns their extension.

    A border of zeros tests cropping. A zero corner and an enclosed hole test the nonzero mask.
    """
    if variant.get("reader") == "NaturalImage2DIO":
        pixels = (generate_smooth_noise((3, 45, 61), 2) * 50 + 128).clip(0, 255).astype(np.uint8)
        pixels[:, :3] = 0
        Image.fromarray(pixels.transpose(1, 2, 0)).save(directory / "case_0000.png")
        return ".png"
    affine = variant.get("direction", np.eye(4)) @ np.diag(
        [*variant.get("image_spacing", (1, 0.9, 1.4)), 1]
    )
    for channel in range(len(variant["schemes"])):
        scan = np.pad(generate_smooth_noise((27, 22, 15), channel) * 20, [(2, 0), (1, 3), (0, 2)])
        scan[:9, :9] = 0
        scan[14:19, 9:15, 4:9] = 0
        scan = scan[..., 7] if variant.get("single_slice") else scan
        image = nibabel.Nifti1Image(scan.astype(np.int16) * 8, affine)
        if variant.get("qform"):
            # The two transforms differ: ITK reads the qform, and nibabel reads the sform.
            image.set_qform(affine, 1)
            image.set_sform(PIR_DIRECTION @ affine, 2)
        nibabel.save(image, directory / f"case_{channel:04}.nii.gz")
    return ".nii.gz"


def write_fold(variant, plans, dataset, path):
    manager = PlansManager(plans)
    configuration = manager.get_configuration("own")
    trainer = variant.get("trainer", nnUNetTrainer)
    input_channel_count = determine_num_input_channels(manager, configuration, dataset)
    output_channel_count = manager.get_label_manager(dataset).num_segmentation_heads
    network = trainer.build_network_architecture(
        manager, configuration, input_channel_count, output_channel_count, True
    ).eval()
    for name, values in network.state_dict().items():
        if values.dim() == 1 and not name.startswith("decoder.encoder"):
            values += 0.1 * torch.rand_like(values)
    # Center the logits so that every class is predicted somewhere.
    head = network.decoder.seg_layers[-1]
    window = generate_smooth_noise((1, input_channel_count, *configuration.patch_size), 5)
    if variant["schemes"][0] == "NoNormalization":
        window *= 160
    logits = network(torch.from_numpy(window).float())[0].flatten(2)
    head.bias.data -= logits.mean(2)[0]
    path.parent.mkdir()
    checkpoint = {
        "network_weights": network.state_dict(),
        "logging": {"losses": [np.float32(0.5)]},
        "init_args": {"configuration": "own", "device": torch.device("cpu")},
        "trainer_name": trainer.__name__,
        "inference_allowed_mirroring_axes": variant.get("mirror", (0, 1, 2)),
    }
    torch.save(checkpoint, path)


def write_model(name, variant):
    directory = DATA_DIRECTORY / "nnunet" / name
    variant = {"schemes": ["CTNormalization"]} | variant
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "images").mkdir(parents=True)
    extension = write_images(variant, directory / "images")
    channels = range(len(variant["schemes"]))
    dataset = {
        "modality" if variant.get("old_format") else "channel_names": {
            str(channel): "any" for channel in channels
        },
        "labels": variant.get("labels", LABELS),
        "regions_class_order": variant.get("regions_class_order"),
        "file_ending": extension,
    }
    (directory / "dataset.json").write_text(json.dumps(dataset))
    (directory / "plans.json").write_text(json.dumps(create_plans(variant)))
    torch.manual_seed(0)
    for fold in range(variant.get("folds", 1)):
        write_fold(
            variant, create_plans(variant), dataset, directory / f"fold_{fold}/checkpoint_final.pth"
        )

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), None)
    previous = "previous" in variant and str(directory.with_name(variant["previous"]) / "expected")
    (directory / "expected").mkdir()
    with tempfile.TemporaryDirectory() as output_directory:
        images = str(directory / "images")
        predictor.predict_from_files_sequential(
            images, output_directory, True, True, previous or None
        )
        shutil.copy(Path(output_directory, f"case{extension}"), directory / "expected")
        if name == "plain":
            probabilities = np.load(Path(output_directory, "case.npz"))["probabilities"]
            (probabilities * 255).round().astype(np.uint8).tofile(directory / "probabilities.u8")


def write_postprocessing(directory):
    keep_largest = components.remove_all_but_largest_component_from_segmentation
    steps = [keep_largest] * 3, [{"labels_or_regions": labels} for labels in ([1, 2, 3], 2, (1, 3))]
    (directory / "postprocessing.pkl").write_bytes(pickle.dumps(steps))
    image = nibabel.load(directory / "expected/case.nii.gz")
    labels = components.apply_postprocessing(np.asarray(image.dataobj), *steps)
    nibabel.save(nibabel.Nifti1Image(labels, image.affine), directory / "postprocessed.nii.gz")


def write_determined_postprocessing(model_directory, prediction, file_name):
    """Runs determine_postprocessing against a ground truth with one component per label."""
    image = nibabel.load(prediction)
    keep_largest = components.remove_all_but_largest_component_from_segmentation
    steps = [keep_largest] * 3, [{"labels_or_regions": label} for label in (1, 2, 3)]
    ground_truth = components.apply_postprocessing(np.asarray(image.dataobj), *steps)
    (model_directory / "determined").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as prediction_directory,
        tempfile.TemporaryDirectory() as ground_truth_directory,
    ):
        shutil.copy(prediction, Path(prediction_directory, "case.nii.gz"))
        nibabel.save(
            nibabel.Nifti1Image(ground_truth, image.affine),
            Path(ground_truth_directory, "case.nii.gz"),
        )
        files = str(model_directory / "plans.json"), str(model_directory / "dataset.json")
        functions, _ = components.determine_postprocessing(
            prediction_directory, ground_truth_directory, *files, 1
        )
        assert functions
        for name in (file_name, "postprocessed/case.nii.gz"):
            shutil.copy(Path(prediction_directory, name), model_directory / "determined")


if __name__ == "__main__":
    for name, variant in VARIANTS.items():
        write_model(name, variant)
    plain_directory = DATA_DIRECTORY / "nnunet/plain"
    write_postprocessing(plain_directory)
    write_determined_postprocessing(
        plain_directory, plain_directory / "expected/case.nii.gz", "postprocessing.pkl"
    )
