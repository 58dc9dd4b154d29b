"""Each argument in a MONAI bundle either reproduces MONAI's labels or is rejected by name."""

import copy
import inspect
import json
from pathlib import Path

import monai
import numpy as np
import pytest
import slabwise
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from PIL import Image
from support import (
    compute_agreement,
    generate_smooth_noise,
    read_nifti,
    write_linear_model,
    write_nifti,
)

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("ignore")]

LAYER_SIZES = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}
NETWORKS = {
    "UNet": {"channels": [4, 6], "strides": [2]},
    "SegResNet": {"blocks_down": [1, 1], "blocks_up": [1]},
    "DynUNet": {
        "kernel_size": [3, 3, 3],
        "strides": [1, 2, 2],
        "upsample_kernel_size": [2, 2],
        "filters": [4, 4, 4],
    },
}
PREPROCESSING = {
    "LoadImaged": {},
    "EnsureChannelFirstd": {},
    "EnsureTyped": {},
    "Orientationd": {"axcodes": "RAS"},
    "Spacingd": {"pixdim": [1.2, 1.4, 1.1]},
    "CropForegroundd": {"source_key": "image", "margin": 2},
    "ScaleIntensityRanged": {"a_min": -100, "a_max": 200, "b_min": -1, "b_max": 2},
}
POSTPROCESSING = {
    "Activationsd": {"softmax": True},
    "Invertd": {"transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False},
    "AsDiscreted": {"argmax": True},
}
# The transforms that are added only to test their own arguments.
OPTIONAL_PREPROCESSING = {
    "ToTensord": {},
    "ToDeviced": {"device": "cpu"},
    "CastToTyped": {},
    "Identityd": {},
    "ScaleIntensityd": {},
    "NormalizeIntensityd": {},
}
OPTIONAL_POSTPROCESSING = {
    "KeepLargestConnectedComponentd": {},
    "SqueezeDimd": {},
    "ToNumpyd": {},
    "FromMetaTensord": {},
}
FLOAT_DTYPE = "$torch.float64"
INTEGER_DTYPE = "$torch.int16"
TENSOR_ARGUMENTS = {
    "dtype": [FLOAT_DTYPE, INTEGER_DTYPE, "@integer_type"],
    "wrap_sequence": [False],
}

# For each class, values that differ from the default of each of its arguments. An empty list marks
# an argument that the configurations above already set, and that has no other valid value there.
ARGUMENT_VALUES = {
    "Compose": {
        "transforms": [],
        "map_items": [False],
        "unpack_items": [True],
        "log_stats": [True],
        "lazy": [True, None],
        "overrides": [{"image": {"mode": "nearest"}}],
    },
    "LoadImaged": {
        "reader": ["NibabelReader", "PydicomReader"],
        "dtype": ["$numpy.float64", "$numpy.uint8"],
        "meta_keys": ["metadata"],
        "meta_key_postfix": ["metadata"],
        "overwriting": [True],
        "image_only": [False],
        "ensure_channel_first": [True],
        "simple_keys": [True],
        "prune_meta_pattern": ["^descrip"],
        "prune_meta_sep": ["/"],
        "expanduser": [False],
        "as_closest_canonical": [True],
    },
    "EnsureChannelFirstd": {"strict_check": [False], "channel_dim": ["no_channel", 1]},
    "EnsureTyped": TENSOR_ARGUMENTS
    | {"data_type": ["tensor", "numpy"], "device": ["cpu"], "track_meta": [True, False]},
    "ToTensord": TENSOR_ARGUMENTS | {"device": ["cpu"], "track_meta": [False]},
    "ToDeviced": {"device": [], "non_blocking": [True]},
    "CastToTyped": {"dtype": [FLOAT_DTYPE, INTEGER_DTYPE]},
    "Identityd": {},
    "Orientationd": {
        "axcodes": ["LIP"],
        "as_closest_canonical": [True],
        "labels": [[["R", "L"], ["A", "P"], ["I", "S"]]],
        "lazy": [True],
    },
    "Spacingd": {
        "pixdim": [[2, -1, 1]],
        "diagonal": [True],
        "mode": ["nearest", 3],
        "padding_mode": ["zeros"],
        "align_corners": [True],
        "dtype": ["$numpy.float32"],
        "scale_extent": [True],
        "recompute_affine": [True],
        "min_pixdim": [[0.5] * 3],
        "max_pixdim": [[3] * 3],
        "ensure_same_shape": [False],
        "lazy": [True],
    },
    "CropForegroundd": {
        "source_key": [],
        "select_fn": ["$lambda x: x > 50"],
        "channel_indices": [0],
        "margin": [[0, 5, 1]],
        "allow_smaller": [True],
        "k_divisible": [8],
        "mode": ["edge"],
        "start_coord_key": ["start"],
        "end_coord_key": ["end"],
        "lazy": [True],
        "value": [100],
    },
    "ScaleIntensityRanged": {
        "a_min": [0],
        "a_max": [100],
        "b_min": [None],
        "b_max": [None],
        "clip": [True, "False"],
        "dtype": ["$numpy.uint8"],
    },
    "ScaleIntensityd": {
        "minv": [-3, None],
        "maxv": [4],
        "factor": [2],
        "channel_wise": [True],
        "dtype": ["$numpy.uint8"],
    },
    "NormalizeIntensityd": {
        "subtrahend": [1],
        "divisor": [2],
        "nonzero": [True],
        "channel_wise": [True],
        "dtype": ["$numpy.int16"],
    },
    "Activationsd": {"sigmoid": [True], "softmax": [False], "other": ["$torch.neg"], "dim": [1]},
    "Invertd": {
        "transform": ["@preprocessing#transforms#4"],
        "orig_keys": ["label"],
        "meta_keys": ["pred_metadata"],
        "orig_meta_keys": ["image_metadata"],
        "meta_key_postfix": ["metadata"],
        "nearest_interp": [True],
        "to_tensor": [False],
        "device": ["cpu"],
        "post_func": ["$torch.neg"],
    },
    "AsDiscreted": {
        "argmax": [False],
        "to_onehot": [3],
        "threshold": [1.5],
        "rounding": ["torchrounding"],
        "dim": [1],
    },
    "KeepLargestConnectedComponentd": {
        "applied_labels": [[2]],
        "is_onehot": [False, True],
        "independent": [False],
        "connectivity": [1],
        "num_components": [2],
    },
    "SqueezeDimd": {"dim": [None], "update_meta": [False]},
    "ToNumpyd": {"dtype": ["$numpy.uint8"], "wrap_sequence": [False]},
    "FromMetaTensord": {"data_type": ["numpy"]},
    "SlidingWindowInferer": {
        "roi_size": [[8, 16, 12]],
        "sw_batch_size": [3],
        "overlap": [0.5],
        "mode": ["gaussian"],
        "sigma_scale": [0.3],
        "padding_mode": ["replicate"],
        "cval": [2],
        "sw_device": ["cpu"],
        "device": ["cpu"],
        "progress": [True],
        "cache_roi_weight_map": [True],
        "cpu_thresh": [10],
        "buffer_steps": [1],
        "buffer_dim": [0],
        "with_coord": [True],
    },
    "UNet": {
        "channels": [[3, 5]],
        "strides": [[[2, 1, 2]]],
        "kernel_size": [5],
        "up_kernel_size": [5],
        "num_res_units": [2],
        "act": ["relu", None, ["leakyrelu", {"negative_slope": 0.3}], "tanh"],
        "norm": ["batch", None, ["instance", {"eps": 0.5}], ["instance", {"affine": True}]],
        "dropout": [0.5],
        "bias": [False],
        "adn_ordering": ["AN", "A"],
    },
    "SegResNet": {
        "init_filters": [16],
        "dropout_prob": [0.5],
        "act": ["gelu"],
        "norm": ["instance", "batch"],
        "norm_name": ["group"],
        "num_groups": [2],
        "use_conv_final": [False],
        "blocks_down": [[2, 1]],
        "blocks_up": [[2]],
        "upsample_mode": ["deconv", "pixelshuffle"],
    },
    "DynUNet": {
        "kernel_size": [[5, 1, 3]],
        "strides": [],
        "upsample_kernel_size": [],
        "filters": [[3, 5, 6]],
        "dropout": [0.5],
        "norm_name": ["batch", ["instance", {"track_running_stats": True}]],
        "act_name": ["relu"],
        "deep_supervision": [True],
        "deep_supr_num": [2],
        "deep_supr_output": ["list"],
        "res_block": [True],
        "trans_bias": [True],
    },
}
COMMON_ARGUMENTS = {
    "self",
    "args",
    "kwargs",
    "pad_kwargs",
    "keys",
    "allow_missing_keys",
    *LAYER_SIZES,
}


def create_compose_config(key, transforms):
    components = [
        {"_target_": name, "keys": key, **options} for name, options in transforms.items()
    ]
    return {"_target_": "Compose", "transforms": components}


def create_config(class_name=None):
    """Returns a bundle configuration, which includes a `class_name` component if one is given."""
    preprocessing, postprocessing = dict(PREPROCESSING), dict(POSTPROCESSING)
    for transforms, optional in [
        (preprocessing, OPTIONAL_PREPROCESSING),
        (postprocessing, OPTIONAL_POSTPROCESSING),
    ]:
        transforms.update({name: optional[name] for name in optional if name == class_name})
    if class_name == "ToTensord":
        # Its inverse returns an array, which the spatial transforms cannot invert.
        preprocessing = {
            "LoadImaged": {},
            "EnsureChannelFirstd": {},
            class_name: {},
        } | preprocessing
    network = class_name if class_name in NETWORKS else "UNet"
    config = {
        "imports": ["$import numpy"],
        "integer_type": INTEGER_DTYPE,
        "network_def": {"_target_": network, **LAYER_SIZES, **NETWORKS[network]},
        "preprocessing": create_compose_config("image", preprocessing),
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [12, 12, 20]},
        "postprocessing": create_compose_config("pred", postprocessing),
    }
    return copy.deepcopy(config)


def find_component(config, class_name):
    pipelines = [config["preprocessing"], config["postprocessing"]]
    components = [*pipelines, config["inferer"], config["network_def"]]
    components += [transform for pipeline in pipelines for transform in pipeline["transforms"]]
    return next(component for component in components if component["_target_"] == class_name)


def write_bundle(config, weights_config=None):
    """Writes a bundle, and returns the network whose weights are saved in models/model.pt."""
    for directory in ("configs", "models"):
        Path("bundle", directory).mkdir(parents=True, exist_ok=True)
    Path("bundle/configs/inference.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    parser = ConfigParser(copy.deepcopy(weights_config or config))
    network = parser.get_parsed_content("network_def").eval()
    for values in network.state_dict().values():
        if values.dim() == 1:
            values += 0.1 * torch.rand_like(values)
    torch.save(network.state_dict(), "bundle/models/model.pt")
    return network


@pytest.fixture(autouse=True)
def disable_normalization_inverse(monkeypatch):
    """MONAI 1.6's Invertd also inverts NormalizeIntensity on the prediction; slabwise does not."""

    def pop_transform(transform, data):
        transform.pop_transform(data)
        return data

    monkeypatch.setattr(monai.transforms.NormalizeIntensity, "inverse", pop_transform)


@torch.no_grad()
def run_monai(config, network, path):
    parser = ConfigParser(copy.deepcopy(config))
    case = parser.get_parsed_content("preprocessing")({"image": path})
    logits = parser.get_parsed_content("inferer")(case["image"].as_tensor()[None].float(), network)
    case["pred"] = MetaTensor(logits[0]).copy_meta_from(case["image"])
    for transform in parser.get_parsed_content("postprocessing").transforms:
        case = transform(case)
        if isinstance(transform, monai.transforms.Invertd):
            # Outside the crop, the only nonzero values are rounding errors.
            case["pred"][abs(case["pred"]) < 1e-5] = 0
    labels = np.asarray(case["pred"]).squeeze()
    return labels.argmax(0) if labels.ndim == 4 else labels


def write_scan():
    scan = np.pad(100 * generate_smooth_noise((14, 12, 10)), [(1, 3)] * 3, constant_values=-90)
    affine = np.array([[0, 0, -1.4, 20], [-1.25, 0, 0, -7], [0, 1.5, 0, 3], [0, 0, 0, 1]])
    return write_nifti("scan.nii.gz", scan, affine=affine)


def assert_matches_monai(config, network):
    slabwise.predict(write_scan(), "labels.nii.gz", "bundle")
    expected = run_monai(config, network, "scan.nii.gz")
    assert compute_agreement(read_nifti("labels.nii.gz"), expected) >= 0.999


@pytest.mark.parametrize("class_name", ARGUMENT_VALUES)
def test_every_constructor_argument_has_a_test_value(class_name):
    modules = (monai.transforms, monai.inferers, monai.networks.nets)
    constructor = next(
        getattr(module, class_name) for module in modules if hasattr(module, class_name)
    )
    parameters = set(inspect.signature(constructor.__init__).parameters)
    assert parameters
    assert parameters - COMMON_ARGUMENTS <= set(ARGUMENT_VALUES[class_name])


@pytest.mark.parametrize("class_name", ARGUMENT_VALUES)
def test_each_class_matches_monai_and_rejects_an_unknown_argument(class_name):
    config = create_config(class_name)
    assert_matches_monai(config, write_bundle(config))
    find_component(config, class_name)["future_argument"] = 1
    write_bundle(config, create_config(class_name))
    with pytest.raises(slabwise.SlabwiseError, match="future_argument"):
        slabwise.Model("bundle")


@pytest.mark.parametrize(
    ("class_name", "argument", "value"),
    [
        (class_name, argument, value)
        for class_name, arguments in ARGUMENT_VALUES.items()
        for argument, values in arguments.items()
        for value in values
    ],
    ids=str,
)
def test_each_argument_is_applied_or_rejected_by_name(class_name, argument, value):
    config = create_config(class_name)
    find_component(config, class_name)[argument] = value
    if argument == "ensure_channel_first":
        config["preprocessing"]["transforms"].remove(find_component(config, "EnsureChannelFirstd"))
    network = write_bundle(config)
    try:
        slabwise.Model("bundle")
    except slabwise.SlabwiseError as error:
        assert any(name in str(error) for name in (class_name, argument, str(value)))
    else:
        assert_matches_monai(config, network)


@pytest.mark.parametrize("class_name", ["UNet", "Spacingd", "SlidingWindowInferer", "AsDiscreted"])
def test_custom_class_with_a_built_in_name_is_rejected(class_name):
    config = create_config()
    find_component(config, class_name)["_target_"] = f"scripts.custom.{class_name}"
    write_bundle(config, create_config())
    with pytest.raises(slabwise.SlabwiseError, match=f"scripts.custom.{class_name}"):
        slabwise.Model("bundle")


def test_repeated_transform_is_rejected():
    config = create_config()
    config["preprocessing"]["transforms"].append(find_component(config, "Spacingd"))
    write_bundle(config)
    with pytest.raises(slabwise.SlabwiseError, match="Spacingd after another"):
        slabwise.Model("bundle")


def test_label_loader_before_the_image_loader_is_ignored():
    config = create_config()
    loader = {"_target_": "LoadImaged", "keys": "label", "allow_missing_keys": True}
    config["preprocessing"]["transforms"].insert(0, loader)
    assert_matches_monai(config, write_bundle(config))


def test_disabled_checkpoint_loader_is_not_used():
    config = create_config()
    loader = {"_target_": "CheckpointLoader", "load_dict": {"model": "@network_def"}}
    config["handlers"] = [
        loader | {"load_path": "models/other.pt", "_disabled_": True},
        loader | {"load_path": "models/model.pt"},
    ]
    network = write_bundle(config)
    torch.save(
        {key: -value for key, value in network.state_dict().items()}, "bundle/models/other.pt"
    )
    assert_matches_monai(config, network)
    assert set(inspect.signature(monai.handlers.CheckpointLoader).parameters) == {
        *("load_path", "load_dict", "name", "map_location", "strict", "strict_shape")
    }


def test_invalid_metadata_is_an_error():
    write_bundle(create_config())
    Path("bundle/configs/metadata.json").write_text('{"network_data_format": ')
    with pytest.raises(slabwise.SlabwiseError, match="metadata.json: the file is not valid JSON"):
        slabwise.Model("bundle")


def test_floats_and_nan_in_json_are_accepted():
    config = create_config()
    network = write_bundle(config)
    modified_config = config | {"unused": float("nan")}
    modified_config["inferer"] = config["inferer"] | {"roi_size": [12.0, 12.0, 20.0]}
    write_bundle(modified_config)
    assert_matches_monai(config, network)


def create_minimal_config(rank, postprocessing):
    return create_config() | {
        "network_def": {
            "_target_": "UNet",
            **LAYER_SIZES,
            **NETWORKS["UNet"],
            "spatial_dims": rank,
        },
        "preprocessing": create_compose_config(
            "image", {"LoadImaged": {}, "EnsureChannelFirstd": {}}
        ),
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8] * rank},
        "postprocessing": create_compose_config("pred", postprocessing),
    }


def test_threshold_applies_to_the_output_of_a_network_that_ends_in_a_sigmoid():
    write_bundle(create_minimal_config(3, {"AsDiscreted": {"threshold": 0.5}}))
    Path("bundle/models/model.pt").unlink()
    write_linear_model("bundle/models/model.onnx", [1], [0], sigmoid=True)
    scan = generate_smooth_noise((8, 8, 8))
    slabwise.predict(write_nifti("scan.nii.gz", scan), "labels.nii.gz", "bundle")
    assert np.array_equal(read_nifti("labels.nii.gz"), scan >= 0)


@pytest.mark.parametrize("kind", ["npy", "palette", "one_bit"])
def test_2d_image_axes_and_values_match_the_monai_reader(kind):
    config = create_minimal_config(2, {"AsDiscreted": {"argmax": True}})
    network = write_bundle(config)
    values = (generate_smooth_noise((20, 28)) + 3).clip(0, 6).astype(np.uint8)
    path = "image.npy" if kind == "npy" else "image.png"
    if kind == "npy":
        np.save(path, values.astype(np.float32))
    elif kind == "one_bit":
        Image.fromarray(values > 2).save(path)
    else:
        image = Image.fromarray(values)
        image.putpalette(np.random.default_rng(0).integers(0, 255, 768).tolist())
        image.save(path)
    (output,) = slabwise.predict(path, "labels", "bundle")
    actual = np.load(output) if kind == "npy" else np.asarray(Image.open(output)).T
    assert compute_agreement(actual, run_monai(config, network, path)) >= 0.999
