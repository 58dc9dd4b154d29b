"""Tests that spacing, units and georeferences are converted, compared and preserved.

A value that a file does not specify is treated as unknown, not as a default.
"""

from pathlib import Path

import nrrd
import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
import slabwise
import tifffile
import zarr
from PIL import Image
from rasterio.transform import from_origin
from support import generate_labels, read_nifti, run_command, write_nifti, write_rounding_model

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("ignore")]

LABELS = generate_labels()


@pytest.mark.parametrize(("unit", "factor"), [("meter", 1e-3), ("micron", 1e3)])
def test_scan_in_other_units_is_resampled_in_millimeters(unit, factor):
    model = slabwise.Model(write_rounding_model(), spacing=3)
    write_nifti("in/expected.nii", LABELS, 2)
    write_nifti("in/nifti.nii", LABELS, 2 * factor, unit)
    header = {
        "space": "RAS",
        "space directions": 2 * factor * np.eye(3),
        "space origin": np.zeros(3),
        "space units": [{"meter": "m", "micron": "um"}[unit]] * 3,
    }
    nrrd.write("in/nrrd.nrrd", LABELS, header)
    slabwise.predict("in", "out", model)
    expected = read_nifti("out/expected.nii")
    assert 0.5 < (expected == LABELS).mean() < 1
    labels, written_header = nrrd.read("out/nrrd.nrrd")
    for actual in (read_nifti("out/nifti.nii"), labels):
        assert (actual == expected).mean() > 0.99
    assert np.allclose(written_header["space directions"], header["space directions"])


def write_shifted_boxes():
    """Writes a prediction and a ground truth whose Hausdorff distance is 2 voxels."""
    predicted = np.zeros((12, 12, 12), np.uint8)
    predicted[2:6, 2:6, 2:6] = 1
    for name, labels, spacing in [
        ("predicted", predicted, 3),
        ("truth", np.roll(predicted, 2, 0), 0.5),
    ]:
        write_nifti(f"{name}.nii", labels, 3)
        np.save(f"{name}.npy", labels)
        metadata = {"axes": "ZYX", "spacing": spacing, "unit": "mm"}
        tifffile.imwrite(
            f"{name}.tif", labels, imagej=True, resolution=(1 / spacing,) * 2, metadata=metadata
        )


def test_distances_use_the_spacing_from_either_file():
    write_shifted_boxes()
    for pair in [("predicted.npy", "truth.nii"), ("predicted.nii", "truth.npy")]:
        assert slabwise.score(*pair, metrics="hd").mean("hd") == 6
    voxel_scores = slabwise.score("predicted.npy", "truth.npy", metrics="hd")
    assert (
        voxel_scores.mean("hd") == 2
        and "voxels" in str(voxel_scores)
        and "mm" not in str(voxel_scores)
    )
    millimeter_scores = slabwise.score(
        "predicted.npy", "truth.npy", metrics="hd", assume_spacing=(5, 1, 1)
    )
    assert millimeter_scores.mean("hd") == 10 and "mm" in str(millimeter_scores)
    with pytest.raises(slabwise.CasesFailed, match="not on the grid"):
        slabwise.score("predicted.tif", "truth.tif")


@pytest.mark.parametrize("extension", ["nrrd", "mha"])
def test_missing_spacing_does_not_default_to_one_millimeter(extension):
    path = Path(f"scan.{extension}")
    if extension == "nrrd":
        nrrd.write(str(path), LABELS)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(LABELS), path)
        path.write_bytes(path.read_bytes().replace(b"ElementSpacing = 1 1 1\n", b""))
    model = slabwise.Model(write_rounding_model(), spacing=2)
    with pytest.raises(slabwise.CasesFailed, match="`assume_spacing="):
        slabwise.predict(path, "out", model)
    (output,) = slabwise.predict(path, "out", model, assume_spacing=2)
    actual, expected = sitk.ReadImage(output), sitk.ReadImage(path)
    assert actual.GetSpacing() == (2, 2, 2)
    assert np.array_equal(sitk.GetArrayViewFromImage(actual), sitk.GetArrayViewFromImage(expected))


@pytest.mark.parametrize("centering", ["cell", "node"])
def test_origin_from_nrrd_axis_mins_matches_itk(centering):
    header = {"spacings": [1, 2, 3], "axis mins": [10, 20, -30], "centerings": [centering] * 3}
    nrrd.write("scan.nrrd", LABELS, header)
    slabwise.predict("scan.nrrd", "labels.mha", write_rounding_model())
    assert sitk.ReadImage("labels.mha").GetOrigin() == sitk.ReadImage("scan.nrrd").GetOrigin()


def write_ome_zarr(version):
    """Writes an image with the metadata layout of OME-Zarr 0.6, and the channel axis last."""
    group = zarr.open_group("scan.ome.zarr", mode="w", zarr_format=3)
    group.create_array("0", data=LABELS[..., None], dimension_names=["z", "y", "x", "c"])
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    scale = {
        "type": "scale",
        "scale": [3, 2, 1, 1],
        "input": {"path": "0"},
        "output": {"name": "physical"},
    }
    multiscale = {
        "coordinateSystems": [
            {"name": "physical", "axes": [*axes, {"name": "c", "type": "channel"}]}
        ],
        "datasets": [{"path": "0", "coordinateTransformations": [scale]}],
    }
    group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}


def test_ome_zarr_0_6_is_read_and_an_unknown_version_is_an_error():
    write_ome_zarr("0.6")
    slabwise.predict("scan.ome.zarr", "labels.mha", write_rounding_model())
    labels = sitk.ReadImage("labels.mha")
    assert labels.GetSpacing() == (1, 2, 3) and np.array_equal(
        sitk.GetArrayFromImage(labels), LABELS
    )
    write_ome_zarr("0.9")
    with pytest.raises(slabwise.CasesFailed, match=r"0\.9"):
        slabwise.predict("scan.ome.zarr", "other.mha", "model.onnx")


def test_2d_ome_tiff_output_preserves_the_pixel_size():
    metadata = {"axes": "YX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
    tifffile.imwrite("slide.ome.tif", LABELS[0], metadata=metadata)
    (output,) = slabwise.predict("slide.ome.tif", "out", write_rounding_model(rank=2))
    with tifffile.TiffFile(output) as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeY"]) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("name", "world_file"), [("scene.tif", "scene.tfw"), ("scene.png", "scene.pgw")]
)
def test_world_file_is_propagated_to_the_output(name, world_file):
    Image.fromarray(LABELS[0]).save(name)
    Path(world_file).write_text("10\n0\n0\n-10\n500005\n4000005\n")
    model = write_rounding_model(rank=2)
    (output,) = slabwise.predict(name, "out", model)
    Path("out", world_file).unlink()
    slabwise.predict(name, "out", model)
    with rasterio.open(name) as source, rasterio.open(output) as labels:
        assert labels.transform == source.transform != rasterio.Affine.identity()


def test_stale_world_file_is_removed_on_overwrite():
    for name in ("scene.png", "photo.png"):
        Image.fromarray(LABELS[0]).save(name)
    Path("scene.pgw").write_text("10\n0\n0\n-10\n500005\n4000005\n")
    for name in ("scene.png", "photo.png"):
        slabwise.predict(name, "labels.png", write_rounding_model(rank=2), overwrite=True)
        assert Path("labels.pgw").exists() == (name == "scene.png")


def write_geotiff(path, easting, crs="EPSG:32633"):
    options = {"width": 16, "height": 16, "count": 1, "dtype": "uint8", "crs": crs}
    with rasterio.open(path, "w", transform=from_origin(easting, 4e6, 10, 10), **options) as file:
        file.write(LABELS[:1])
    return path


def test_ground_truth_with_a_different_georeference_is_a_grid_mismatch():
    image, model = write_geotiff("image.tif", 5e5), write_rounding_model(rank=2)
    assert slabwise.validate(image, write_geotiff("truth.tif", 5e5), model).mean() == 1
    for easting, crs in [(5.1e5, "EPSG:32633"), (5e5, "EPSG:32634")]:
        with pytest.raises(slabwise.CasesFailed, match="not on the grid"):
            slabwise.validate(image, write_geotiff("truth.tif", easting, crs), model)


def test_ome_tiff_whose_planes_are_in_another_file_is_rejected():
    planes = "".join(
        f'<TiffData FirstZ="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(2)
    )
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8" SizeX="16"'
        f' SizeY="16" SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
    )
    for index in range(2):
        tifffile.imwrite(
            f"{index}.ome.tif", LABELS[4 * index], description=description, metadata=None
        )
    assert "files" in run_command("inspect 0.ome.tif", 2).stderr


def test_tiff_of_three_slices_is_a_volume_for_a_3d_model():
    tifffile.imwrite("stack.tif", LABELS[3:6], photometric="minisblack", metadata=None)
    tifffile.imwrite("default.tif", LABELS[3:6])
    for name in ("stack.tif", "default.tif"):
        (output,) = slabwise.predict(name, "out", write_rounding_model())
        assert np.array_equal(tifffile.imread(output), LABELS[3:6])
