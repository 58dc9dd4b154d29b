"""Generates small MONAI bundles and MONAI's reference outputs: python tests/data/make_bundles.py

Each bundle directory contains an input image and the `expected` labels. The weights are random.
"""

import json
import shutil
from typing import NamedTuple

import nibabel
import numpy as np
import torch
import yaml
from make import (
    DATA_DIRECTORY,
    build_randomized_network,
    export_with_torchscript,
    generate_smooth_noise,
)
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import NormalizeIntensity
from PIL import Image

# MONAI 1.6's Invertd also applies the inverse of NormalizeIntensity to the prediction, which
# corrupts the label values. Published bundles were written for releases without that inverse.
NormalizeIntensity.inverse = lambda self, data: (self.pop_transform(data), data)[1]


class BundleSpec(NamedTuple):
    network: dict
    preprocessing: list[dict]
    inferer_arguments: dict
    postprocessing: list[dict]


def define_transform(key, name, **arguments):
    return {"_target_": name, "keys": key, **arguments}


def define_image_transform(name, **arguments):
    return define_transform("image", name, **arguments)


def define_inversion(nearest):
    arguments = {"transform": "@preprocessing", "orig_keys": "image", "nearest_interp": nearest}
    return define_transform("pred", "Invertd", **arguments)


def define_network(name, in_channels, out_channels, rank=3, **arguments):
    sizes = {"spatial_dims": rank, "in_channels": in_channels, "out_channels": out_channels}
    return {"_target_": name, **sizes, **arguments}


RAS = define_image_transform("Orientationd", axcodes="RAS")
SPACING = define_image_transform("Spacingd", pixdim=[1.1, 1.7, 0.9], mode="bilinear")
SCALE_HOUNSFIELD = define_image_transform(
    "ScaleIntensityRanged", a_min=-125, a_max=275, b_min=0, b_max=1, clip=True
)
SOFTMAX = define_transform("pred", "Activationsd", softmax=True)
ARGMAX = define_transform("pred", "AsDiscreted", argmax=True)
UNET_ARGUMENTS = {"channels": [4, 6, 8], "strides": [2, 2]}

BUNDLES = {
    "unet": BundleSpec(
        network=define_network("UNet", 1, 3, **UNET_ARGUMENTS, num_res_units=2, norm="batch"),
        preprocessing=[
            RAS,
            SPACING,
            SCALE_HOUNSFIELD,
            define_image_transform("EnsureTyped", device="@device"),
        ],
        inferer_arguments={"roi_size": [16, 12, 20], "overlap": 0.5},
        postprocessing=[SOFTMAX, define_inversion(nearest=False), ARGMAX],
    ),
    "segresnet": BundleSpec(
        network=define_network("SegResNet", 1, 6, init_filters=4, blocks_down=[1, 2], blocks_up=[1])
        | {"norm": ["group", {"num_groups": 2}]},
        preprocessing=[
            RAS,
            define_image_transform(
                "Spacingd", pixdim="$[1.3, 1.7, 2.1] if @options#fine else [3, 3, 3]"
            ),
            define_image_transform("NormalizeIntensityd", nonzero=True),
            define_image_transform("ScaleIntensityd", minv=-1, maxv=1),
        ],
        inferer_arguments={
            "roi_size": [32, 12, 24],
            "mode": "gaussian",
            "padding_mode": "replicate",
        },
        postprocessing=[SOFTMAX, ARGMAX, define_inversion(nearest=True)],
    ),
    "dynunet": BundleSpec(
        network=define_network(
            "DynUNet", 2, 2, kernel_size=[3, [3, 3, 1], 3], strides=[1, [2, 2, 1], 2]
        )
        | {"upsample_kernel_size": [[2, 2, 1], 2], "filters": [4, 5, 6], "res_block": True}
        | {"deep_supervision": True},
        preprocessing=[
            define_image_transform(
                "CropForegroundd", source_key="image", margin=[1, 2, 3], k_divisible=4
            ),
            RAS,
            SPACING,
            define_image_transform("NormalizeIntensityd", nonzero=False, channel_wise=True),
        ],
        inferer_arguments={
            "roi_size": [16, 12, 36],
            "overlap": [0.25, 0.5, 0.3],
            "padding_mode": "reflect",
        },
        postprocessing=[
            define_transform("pred", "Activationsd", sigmoid=True),
            define_inversion(nearest=False),
            define_transform("pred", "AsDiscreted", threshold=0.45),
        ],
    ),
    # Uses the transform order of 3D UX-Net, and an ONNX file instead of a checkpoint.
    "onnx": BundleSpec(
        network=define_network("AttentionUnet", 1, 3, **UNET_ARGUMENTS),
        preprocessing=[
            SPACING,
            RAS,
            SCALE_HOUNSFIELD,
            define_image_transform("CropForegroundd", source_key="image", k_divisible=5),
        ],
        inferer_arguments={"roi_size": [16, 12, 20], "overlap": 0.5},
        postprocessing=[SOFTMAX, define_inversion(nearest=False), ARGMAX],
    ),
    "picture": BundleSpec(
        network=define_network(
            "UNet", 3, 3, 2, **UNET_ARGUMENTS, act="leakyrelu", adn_ordering="AN"
        ),
        preprocessing=[
            define_image_transform(
                "NormalizeIntensityd",
                subtrahend=[120, 128, 9],
                divisor=[50, 45, 55],
                channel_wise=True,
            )
        ],
        inferer_arguments={"roi_size": [24, 32], "mode": "gaussian"},
        postprocessing=[
            ARGMAX,
            define_transform("pred", "KeepLargestConnectedComponentd", applied_labels=[2]),
        ],
    ),
}


def create_config(spec):
    loader = {"load_path": "$@bundle_root + '/models/' + @name", "load_dict": {"model": "@network"}}
    return {
        "imports": ["$import os"],
        "bundle_root": "/somewhere/else",
        "options": {"fine": True},
        "name": "$'fine.pt' if @options#fine else 'coarse.pt'",
        "device": "$torch.device('cpu')",
        "network_def": spec.network,
        "network": "$@network_def.to(@device)",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [
                define_image_transform("LoadImaged"),
                define_image_transform("EnsureChannelFirstd"),
                *spec.preprocessing,
            ],
        },
        "inferer": {
            "_target_": "SlidingWindowInferer",
            "sw_batch_size": 4,
            **spec.inferer_arguments,
        },
        "postprocessing": {"_target_": "Compose", "transforms": spec.postprocessing},
        "handlers": [{"_target_": "CheckpointLoader", **loader}],
    }


def write_image(directory, network_definition):
    """Writes the input image and returns its path.

    A volume has PSL orientation, and a border of air for CropForegroundd to remove.
    """
    if network_definition["spatial_dims"] == 2:
        pixels = (generate_smooth_noise((3, 45, 61), 2) * 50 + 128).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(directory / "image.png")
        return directory / "image.png"
    scan = generate_smooth_noise((network_definition["in_channels"], 25, 18, 14), 1) * 20
    scan[:, 5:9, 5:9] = 0
    scan = np.pad(scan, [(0, 0), (4, 1), (0, 5), (3, 3)], constant_values=-125)
    affine = np.array([[0, 0, -1.4, 20], [-1.25, 0, 0, -7], [0, 1.5, 0, 3], [0, 0, 0, 1]])
    values = np.moveaxis(scan, 0, -1).squeeze().astype(np.int16) * 8
    nibabel.save(nibabel.Nifti1Image(values, affine), directory / "image.nii.gz")
    return directory / "image.nii.gz"


def write_bundle(name, spec):
    directory = DATA_DIRECTORY / "bundles" / name
    config = create_config(spec)
    shutil.rmtree(directory, ignore_errors=True)
    for subdirectory in ("configs", "models"):
        (directory / subdirectory).mkdir(parents=True)
    config_path = directory / f"configs/inference.{'yaml' if name == 'segresnet' else 'json'}"
    config_path.write_text(yaml.safe_dump(config) if name == "segresnet" else json.dumps(config))
    if name == "unet":
        outputs = {"pred": {"channel_def": {"0": "background", "1": "spleen", "2": "liver"}}}
        metadata = {"network_data_format": {"outputs": outputs}}
        (directory / "configs/metadata.json").write_text(json.dumps(metadata))

    parser = ConfigParser(ConfigParser.load_config_file(config_path))
    image_path = write_image(directory, spec.network)
    network = build_randomized_network(lambda: parser.get_parsed_content("network_def"))
    case = parser.get_parsed_content("preprocessing")({"image": image_path})
    inputs = case["image"].as_tensor()[None]
    inferer = parser.get_parsed_content("inferer")
    # Center the logits so that every class is predicted somewhere, and scale them into the
    # nonlinear range of the softmax.
    convolutions = [
        layer
        for layer in network.modules()
        if "Conv" in type(layer).__name__ and hasattr(layer, "bias")
    ]
    head = convolutions[-1] if name != "dynunet" else network.output_block.conv.conv
    head.weight *= 1 if name == "unet" else 8
    head.bias -= inferer(inputs, network).flatten(2).mean(2)[0]
    if name == "onnx":
        export_with_torchscript(network, (1, 16, 12, 20), directory / "models/fine.onnx")
    else:
        memory_format = torch.channels_last if name == "picture" else None
        weights = network.to(memory_format=memory_format).state_dict()
        torch.save({"model": weights} if name == "unet" else weights, directory / "models/fine.pt")

    case["pred"] = MetaTensor(inferer(inputs, network)[0]).copy_meta_from(case["image"])
    labels = np.asarray(parser.get_parsed_content("postprocessing")(case)["pred"], np.uint8)
    labels = (labels * np.arange(1, 1 + len(labels)).reshape(-1, *[1] * (labels.ndim - 1))).max(0)
    assert (np.bincount(labels.ravel()) > 30).sum() > 2, name
    if image_path.suffix == ".png":
        Image.fromarray(labels.T.astype(np.uint8)).save(directory / "expected.png")
    else:
        expected = nibabel.Nifti1Image(labels.astype(np.uint8), nibabel.load(image_path).affine)
        nibabel.save(expected, directory / "expected.nii.gz")


if __name__ == "__main__":
    for name, spec in BUNDLES.items():
        write_bundle(name, spec)
