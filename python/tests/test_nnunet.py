"""Compares nnU-Net models with nnU-Net, and runs nnU-Net's tools on `nnunet-predict` outputs."""

import inspect
import json
import shutil
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import slabwise
import tifffile
import torch
from dicom_writer import write_series
from dynamic_network_architectures.architectures import unet
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.resampling.utils import recursive_find_resampling_fn_by_name
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image
from support import (
    DATA_DIRECTORY,
    compute_agreement,
    edit_json,
    generate_smooth_noise,
    list_outputs,
    read_nifti,
    run_command,
    write_nifti,
)

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("ignore")]

# nnU-Net accumulates in f16, and random weights produce many near-ties.
MIN_AGREEMENT = 0.99
SHARED_NETWORK_ARGUMENTS = {
    "n_stages": [],
    "features_per_stage": [[3, 5, 7]],
    "conv_op": ["custom.layers.Conv3d"],
    "kernel_sizes": [[[1, 3, 3], [3, 1, 3], [3, 3, 5]]],
    "strides": [[[1, 1, 1], [1, 2, 2], [2, 2, 2]]],
    "n_conv_per_stage_decoder": [[2, 1]],
    "conv_bias": [False],
    "norm_op": [None, "torch.nn.BatchNorm3d"],
    "norm_op_kwargs": [{"eps": 0.5, "affine": False}, {"track_running_stats": True}],
    "dropout_op": [],
    "dropout_op_kwargs": [{"p": 0.5}],
    "nonlin": ["torch.nn.ReLU", "torch.nn.SiLU"],
    "nonlin_kwargs": [{"negative_slope": 0.4}],
    "deep_supervision": [True],
}
# For each class or function, values that differ from those in the fixtures' plans.
NETWORK_ARGUMENTS = {
    "PlainConvUNet": SHARED_NETWORK_ARGUMENTS | {"n_conv_per_stage": [2], "nonlin_first": [True]},
    "ResidualEncoderUNet": dict.fromkeys(SHARED_NETWORK_ARGUMENTS, ())
    | {
        "n_blocks_per_stage": [2],
        "block": ["dynamic_network_architectures.building_blocks.residual.BottleneckD"],
        "bottleneck_channels": [[2, 2, 2]],
        "stem_channels": [3],
    },
}
SHARED_RESAMPLER_ARGUMENTS = {
    "is_seg": [True],
    "force_separate_z": [True, False],
    "separate_z_anisotropy_threshold": [1.2, 10],
}
RESAMPLER_ARGUMENTS = {
    "resample_data_or_seg_to_shape": SHARED_RESAMPLER_ARGUMENTS
    | {"order": [0, 1, 2], "order_z": [1]}
    # nnU-Net 2.9 adds these arguments.
    | {"seg_tiebreak": [], "num_threads": []},
    "resample_torch_fornnunet": SHARED_RESAMPLER_ARGUMENTS
    | {
        "num_threads": [1],
        "device": [],
        "memefficient_seg_resampling": [True],
        "mode": ["nearest-exact", "area"],
        "aniso_axis_mode": ["linear", "nearest"],
    },
}
CALL_ARGUMENTS = {
    "input_channels",
    "num_classes",
    "data",
    "new_shape",
    "current_spacing",
    "new_spacing",
}


def list_argument_cases(table):
    return [
        (name, argument, value)
        for name, arguments in table.items()
        for argument, values in arguments.items()
        for value in values
    ]


def copy_model(variant, **plans):
    shutil.copytree(DATA_DIRECTORY / "nnunet" / variant, "model")
    shutil.rmtree("model/fold_1", ignore_errors=True)
    shutil.move("model/images", "images")
    edit_json("model/plans.json", lambda content: content.update(plans))


def edit_configuration(edit):
    edit_json("model/plans.json", lambda plans: edit(plans["configurations"]["base"]))


def run_nnunet(output="expected"):
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder("model", [0])
    Path(output).mkdir(exist_ok=True)
    predictor.predict_from_files_sequential("images", output)


def assert_matches_nnunet():
    slabwise.predict("images", "labels", "model", mirror=False)
    run_nnunet()
    actual, expected = (read_nifti(f"{name}/case.nii.gz") for name in ("labels", "expected"))
    assert compute_agreement(actual, expected) >= MIN_AGREEMENT


def assert_matches_nnunet_or_is_rejected(*names):
    try:
        slabwise.Model("model")
    except slabwise.SlabwiseError as error:
        assert any(name in str(error) for name in names)
    else:
        assert_matches_nnunet()


def test_every_constructor_argument_has_a_test_value():
    for name, arguments in (NETWORK_ARGUMENTS | RESAMPLER_ARGUMENTS).items():
        function = getattr(unet, name, None) or recursive_find_resampling_fn_by_name(name)
        parameters = set(inspect.signature(function).parameters)
        assert parameters and parameters - CALL_ARGUMENTS <= set(arguments), name


def write_weights(architecture, channel_count):
    torch.manual_seed(0)
    network = get_network_from_plans(
        architecture["network_class_name"],
        dict(architecture["arch_kwargs"]),
        architecture["_kw_requires_import"],
        channel_count,
        4,
        deep_supervision=True,
    )
    for name, values in network.state_dict().items():
        if values.dim() == 1 and not name.startswith("decoder.encoder"):
            values += 0.1 * torch.rand_like(values)
    path = "model/fold_0/checkpoint_final.pth"
    torch.save(
        torch.load(path, weights_only=False) | {"network_weights": network.state_dict()}, path
    )


@pytest.mark.parametrize(
    ("name", "argument", "value"), list_argument_cases(NETWORK_ARGUMENTS), ids=str
)
def test_each_network_argument_is_applied_or_rejected_by_name(name, argument, value):
    is_plain_conv_unet = name == "PlainConvUNet"
    copy_model("plain" if is_plain_conv_unet else "residual")

    def set_argument(configuration):
        configuration["architecture"]["arch_kwargs"][argument] = value
        if argument not in ("conv_op", "block"):
            write_weights(configuration["architecture"], 1 if is_plain_conv_unet else 2)

    edit_configuration(set_argument)
    assert_matches_nnunet_or_is_rejected(
        argument, str(value).rsplit(".")[-1], "track_running_stats"
    )


@pytest.mark.parametrize(
    ("name", "argument", "value"), list_argument_cases(RESAMPLER_ARGUMENTS), ids=str
)
def test_each_resampler_argument_is_applied_or_rejected_by_name(name, argument, value):
    copy_model("torch-resampler" if "torch" in name else "old-plans")

    def set_argument(configuration):
        for target in ("data", "probabilities"):
            configuration[f"resampling_fn_{target}_kwargs"][argument] = value

    edit_configuration(set_argument)
    assert_matches_nnunet_or_is_rejected(argument)


@pytest.mark.parametrize(
    "key_path",
    [(), ("architecture",), ("architecture", "arch_kwargs"), ("resampling_fn_data_kwargs",)],
    ids=str,
)
def test_unknown_key_is_rejected_by_name(key_path):
    copy_model("plain")

    def add_key(entry):
        for key in key_path:
            entry = entry[key]
        entry["future_key"] = 1

    edit_configuration(add_key)
    with pytest.raises(slabwise.SlabwiseError, match="future_key"):
        slabwise.Model("model")


def test_custom_network_with_a_built_in_name_is_rejected():
    copy_model("plain")
    edit_configuration(
        lambda entry: entry["architecture"].update(network_class_name="my.PlainConvUNet")
    )
    with pytest.raises(slabwise.SlabwiseError, match="my.PlainConvUNet"):
        slabwise.Model("model")


@pytest.mark.parametrize("reader", ["SimpleITKIOWithReorient", "NibabelIOWithReorient"])
@pytest.mark.parametrize(
    ("qform_code", "sform_code", "offset"),
    [(0, 0, 0), (1, 1, 9), (1, 2, 9), (2, 2, 0), (0, 2, 9), (1, 0, 9)],
    ids=str,
)
def test_reorienting_reader_selects_the_same_affine_as_nnunet(
    reader, qform_code, sform_code, offset
):
    copy_model("reorient-itk", image_reader_writer=reader)
    image = nibabel.Nifti1Image(read_nifti("images/case_0000.nii.gz"), None)
    image.set_qform(np.diag([1, 0.9, 1.4, 1]), qform_code)
    image.set_sform(nibabel.affines.from_matvec(np.diag([-1, 0.9, -1.4]), [offset] * 3), sform_code)
    nibabel.save(nibabel.Nifti1Image(image.dataobj, None, image.header), "images/case_0000.nii.gz")
    assert_matches_nnunet()


def test_nan_is_read_as_simpleitk_reads_it():
    copy_model("plain")
    image = nibabel.load("images/case_0000.nii.gz")
    values = image.get_fdata(dtype=np.float32)
    values[12:15, 12:15, 2:4] = np.nan
    write_nifti("images/case_0000.nii.gz", values, affine=image.affine)
    assert_matches_nnunet()


def test_unit_that_the_reader_ignores_raises_an_error_with_both_spacings():
    copy_model("plain", image_reader_writer="NibabelIO")
    image = nibabel.load("images/case_0000.nii.gz")
    affine = np.diag([1000, 1000, 1000, 1]) @ image.affine
    write_nifti("microns.nii.gz", np.asarray(image.dataobj), unit="micron", affine=affine)
    with pytest.raises(slabwise.CasesFailed, match="1000×900×1400 .m, which is 1×0.9×1.4 mm"):
        slabwise.predict("microns.nii.gz", "labels.nii.gz", "model")
    slabwise.predict("microns.nii.gz", "labels.nii.gz", "model", spacing_unit="mm", mirror=False)
    run_nnunet()
    expected = read_nifti("expected/case.nii.gz")
    assert compute_agreement(read_nifti("labels.nii.gz"), expected) >= MIN_AGREEMENT


def test_nrrd_in_nanometers_preserves_its_header_spacing():
    copy_model("plain")
    write_input(".nrrd", "SimpleITKIO")
    values, header = nrrd.read("images/case_0000.nrrd")
    nrrd.write("images/case_0000.nrrd", values, header | {"space units": ["nm"] * 3})
    with pytest.raises(slabwise.CasesFailed, match='`spacing_unit="nm"`'):
        slabwise.predict("images", "labels", "model")
    slabwise.predict("images", "labels", "model", spacing_unit="nm", mirror=False)
    run_command("nnunet-predict -i images -o stored -m model -f 0 --disable_tta")
    run_nnunet()
    expected, _ = nrrd.read("expected/case.nrrd")
    for directory in ("labels", "stored"):
        actual, actual_header = nrrd.read(f"{directory}/case.nrrd")
        assert compute_agreement(actual, expected) >= MIN_AGREEMENT
        assert np.allclose(actual_header["space directions"], header["space directions"])


def read_as_ras(path):
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)


def test_dicom_input_requires_the_training_orientation():
    copy_model("plain")
    run_nnunet()
    scan = read_nifti("images/case_0000.nii.gz")
    write_series("series", scan[::-1, ::-1].T, spacing=(1.4, 0.9, 1))
    with pytest.raises(slabwise.CasesFailed, match="`orientation=`"):
        slabwise.predict("series", "labels.nii.gz", "model")
    for orientation in ("RAS", "images/case_0000.nii.gz"):
        options = {"orientation": orientation, "mirror": False, "overwrite": True}
        slabwise.predict("series", "labels.nii.gz", "model", **options)
        expected = read_nifti("expected/case.nii.gz")
        assert compute_agreement(read_as_ras("labels.nii.gz"), expected) >= MIN_AGREEMENT


def test_mixed_orientations_require_an_orientation_except_in_nnunet_predict():
    copy_model("plain")
    flipped = nibabel.load("images/case_0000.nii.gz").as_reoriented([[0, -1], [1, -1], [2, 1]])
    nibabel.save(flipped, "images/flipped_0000.nii.gz")
    with pytest.raises(slabwise.SlabwiseError, match="LPS .* RAS.*`orientation=`"):
        slabwise.predict("images", "labels", "model")
    slabwise.predict("images", "labels", "model", orientation="RAS", mirror=False)
    assert np.array_equal(read_as_ras("labels/flipped.nii.gz"), read_nifti("labels/case.nii.gz"))
    run_command("nnunet-predict -i images -o stored -m model -f 0 --disable_tta")
    run_nnunet()
    actual, expected = (read_nifti(f"{name}/flipped.nii.gz") for name in ("stored", "expected"))
    assert compute_agreement(actual, expected) >= MIN_AGREEMENT


def test_channel_origin_mismatch_fails_in_predict_and_warns_in_nnunet_predict():
    copy_model("residual")
    image = nibabel.load("images/case_0001.nii.gz")
    affine = image.affine.copy()
    affine[0, 3] += 30
    write_nifti("images/case_0001.nii.gz", np.asarray(image.dataobj), affine=affine)
    with pytest.raises(slabwise.CasesFailed, match="not on the grid"):
        slabwise.predict("images", "labels", "model")
    process = run_command("nnunet-predict -i images -o labels -m model -f 0 --disable_tta")
    assert "differ in origin" in process.stderr and "case.nii.gz" in list_outputs("labels")


def write_input(extension, reader):
    shutil.rmtree("images")
    Path("images").mkdir()
    edit_json("model/dataset.json", lambda dataset: dataset.update(file_ending=extension))
    path = f"images/case_0000{extension}"
    if reader == "NaturalImage2DIO":
        shutil.copy(DATA_DIRECTORY / "nnunet/pictures/images/case_0000.png", "source.png")
        Image.open("source.png").save(path)
    elif reader == "Tiff3DIO":
        tifffile.imwrite(path, (150 * generate_smooth_noise((14, 20, 22))).astype(np.int16))
        Path("images/case.json").write_text(json.dumps({"spacing": [1.4, 0.9, 1.0]}))
    else:
        sitk.WriteImage(
            sitk.ReadImage(DATA_DIRECTORY / "nnunet/reorient-nibabel/images/case_0000.nii.gz"), path
        )


@pytest.mark.parametrize(
    ("extension", "reader"),
    [
        (".png", "NaturalImage2DIO"),
        (".bmp", "NaturalImage2DIO"),
        (".tif", "NaturalImage2DIO"),
        (".tif", "Tiff3DIO"),
        (".nrrd", "SimpleITKIO"),
        (".nii.gz", "SimpleITKIOWithReorient"),
        (".nii.gz", "NibabelIOWithReorient"),
    ],
)
def test_nnunet_evaluation_and_ensembling_read_the_outputs(extension, reader):
    copy_model("pictures" if reader == "NaturalImage2DIO" else "plain", image_reader_writer=reader)
    write_input(extension, reader)
    run_command(
        "nnunet-predict -i images -o labels -m model -f 0 --disable_tta --save_probabilities"
    )
    run_nnunet()
    reader_writer = recursive_find_reader_writer_by_name(reader)()
    dataset = json.loads(Path("labels/dataset.json").read_text())
    label_manager = PlansManager("labels/plans.json").get_label_manager(dataset)
    Path("ensemble").mkdir()
    # `merge_files` loads labels/case.pkl, and writes the label map with the properties in it.
    merge_files(["labels/case.npz"] * 2, "ensemble/case", extension, reader_writer, label_manager)
    expected_path = f"expected/case{extension}"
    expected, expected_properties = reader_writer.read_seg(expected_path)
    for directory in ("labels", "ensemble"):
        path = f"{directory}/case{extension}"
        metrics = compute_metrics(expected_path, path, reader_writer, [(1, 2, 3)])["metrics"]
        assert metrics[1, 2, 3]["Dice"] >= MIN_AGREEMENT
        actual, properties = reader_writer.read_seg(path)
        assert compute_agreement(actual, expected) >= MIN_AGREEMENT
        assert properties["spacing"] == pytest.approx(expected_properties["spacing"])


def test_monochrome1_is_inverted_as_by_simpleitk():
    copy_model("flat")
    pixels = (1000 + 300 * generate_smooth_noise((1, 24, 28))).astype(np.uint16)
    options = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
    (path,) = write_series("series", pixels, RescaleIntercept=-3000, RescaleSlope=1, **options)
    sitk.WriteImage(sitk.ReadImage(path), "converted.nii.gz")
    labels = [
        read_nifti(slabwise.predict(source, f"{index}.nii.gz", "model", keep_orientation=True)[0])
        for index, source in enumerate([path, "converted.nii.gz"])
    ]
    assert compute_agreement(labels[0].squeeze(), labels[1].squeeze()) == 1
    assert len(np.unique(labels[0])) > 2
