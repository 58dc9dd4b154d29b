"""Compares `Model` on arrays, and the commands on paths, with reference labels."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import slabwise
from monai.transforms import LoadImage
from support import read_nifti

RECIPE = {"clip": (-175, 250), "mean": 20, "std": 150, "window": (16, 12, 16), "device": "cpu"}


def assert_labels_agree(labels, expected):
    labels = np.asarray(labels)
    assert (labels == expected)[(labels > 0) | (expected > 0)].mean() >= 0.999


@pytest.fixture
def model(data_directory):
    return slabwise.Model(data_directory / "parity/volume.onnx", **RECIPE)


def test_model_accepts_an_array_in_nibabel_axis_order(data_directory, model):
    image = nibabel.load(data_directory / "parity/scan.nii.gz").get_fdata()[None]
    for _ in range(2):
        assert_labels_agree(
            slabwise.segment(image, model), read_nifti(data_directory / "parity/as-stored.nii.gz")
        )
        mirrored = slabwise.segment(image, model, (12, 12, 8), 0.3, mirror=True)
        assert_labels_agree(mirrored, read_nifti(data_directory / "parity/mirrored.nii.gz"))
        model = pickle.loads(pickle.dumps(model))


def test_resampling_recipe_requires_geometry_and_matches_the_file_output(data_directory, tmp_path):
    scan = data_directory / "parity/scan.nii.gz"
    model = slabwise.Model(
        data_directory / "parity/volume.onnx", orientation="LIP", spacing=2, **RECIPE
    )
    (output_path,) = slabwise.predict(scan, tmp_path, model)
    nifti_image, tensor = nibabel.load(scan), LoadImage(ensure_channel_first=True)(scan)
    image = nifti_image.get_fdata()[None]
    assert_labels_agree(
        slabwise.segment(image, model, affine=nifti_image.affine), read_nifti(output_path)
    )
    assert_labels_agree(slabwise.segment(tensor, model), read_nifti(output_path))
    with pytest.raises(slabwise.SlabwiseError, match="affine="):
        slabwise.segment(image, model, spacing=(1, 1, 1))


def test_commands_return_their_results_and_print_nothing(data_directory, model, tmp_path, capfd):
    scan, ground_truth = (
        data_directory / "parity/scan.nii.gz",
        data_directory / "parity/mirrored.nii.gz",
    )
    expected = np.loadtxt(data_directory / "parity/scores.txt").reshape(-1, 2)
    validation_scores = slabwise.validate(
        scan, ground_truth, model, tmp_path / "v", save_labels=True
    )
    output_paths = slabwise.predict(
        [scan], tmp_path / "-p", data_directory / "parity/volume.onnx", **RECIPE
    )
    assert output_paths == [tmp_path / "-p/scan.nii.gz"]
    for scores in (validation_scores, slabwise.score(output_paths[0], ground_truth, model=model)):
        actual = np.transpose([scores.values(metric)[0] for metric in ("dice", "iou")])
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert scores.classes == model.classes[1:] == slabwise.Scores(model).classes
    assert (tmp_path / "v/report.html").exists() and capfd.readouterr() == ("", "")


def test_failed_case_raises_after_the_other_cases_complete(data_directory, model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.nii.gz").write_bytes(b"not an image")
    shutil.copy(data_directory / "parity/scan.nii.gz", tmp_path / "in/b.nii.gz")
    with pytest.raises(slabwise.CasesFailed, match=r"a\.nii\.gz") as exception_info:
        slabwise.predict(tmp_path / "in", tmp_path / "out", model)
    assert pickle.loads(pickle.dumps(exception_info.value)).written == [tmp_path / "out/b.nii.gz"]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        slabwise.predict(tmp_path / "nowhere", tmp_path / "out", model)
    with pytest.raises(TypeError, match="did you mean 'overlap'"):
        slabwise.predict(tmp_path / "in", tmp_path / "out", model, overlapp=0.5)
    with pytest.raises(TypeError, match="unexpected keyword argument 'tta'"):
        slabwise.Model("ct-tissue", tta=False)
    with pytest.raises(FileNotFoundError, match="ct-tissue"):
        slabwise.Model("no-such-model")


def test_wheel_installs_the_command(repository_root):
    command = [Path(sys.executable).with_name("slabwise"), "score", "phantom_labels.nii.gz"]
    process = subprocess.run(
        [*command, command[-1]], cwd=repository_root / "samples", check=False, capture_output=True
    )
    assert process.returncode == 0 and process.stdout.endswith(b"1.0000  1.0000\n")
    assert subprocess.run([*command, "nowhere"], check=False, capture_output=True).returncode == 2
