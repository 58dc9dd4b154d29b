"""Reads the outputs in every format with the third-party libraries that users open them with."""

import json

import nibabel
import nrrd
import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
import slabwise
import tifffile
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader


@pytest.fixture
def predict_fixture_file(data_directory, tmp_path):
    """Returns a function that segments a file in formats/, and returns the input and output paths.

    The default model assigns label 1 to values above 50.
    """

    def run_predict(name, output_name, model_name="above-100-3d"):
        input_path, output_path = data_directory / "formats" / name, tmp_path / output_name
        slabwise.predict(
            input_path,
            output_path,
            data_directory / f"probes/{model_name}.onnx",
            window=8,
            mean=-50,
        )
        return input_path, output_path

    return run_predict


def read_with_simpleitk(path):
    if path.is_dir():
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)))
    return sitk.ReadImage(path)


def assert_same_geometry(actual, expected):
    assert actual.GetSize() == expected.GetSize()
    for getter_name in "GetSpacing", "GetOrigin", "GetDirection":
        assert getattr(actual, getter_name)() == pytest.approx(
            getattr(expected, getter_name)(), abs=1e-4
        ), getter_name


@pytest.mark.parametrize("extension", ["nii.gz", "hdr", "nrrd", "nhdr", "mha", "mhd"])
@pytest.mark.parametrize(
    "name", ["pair.hdr", "ras.nrrd", "turned-nhdr.nhdr", "turned-mha.mha", "series-jpeg-2000"]
)
def test_simpleitk_reads_the_input_geometry(predict_fixture_file, name, extension):
    image, labels = map(
        read_with_simpleitk, predict_fixture_file(f"placed/{name}", f"a.{extension}")
    )
    assert_same_geometry(labels, image)
    assert np.array_equal(sitk.GetArrayFromImage(labels), sitk.GetArrayFromImage(image) > 50)


@pytest.mark.parametrize("name", ["vectors-nrrd.nrrd", "vectors-mha.mha", "tiff-rgb.tif"])
def test_simpleitk_reads_the_input_geometry_of_a_2d_image(predict_fixture_file, name):
    image, labels = map(
        read_with_simpleitk, predict_fixture_file(f"pictures/{name}", name, "identity-rgb")
    )
    assert_same_geometry(labels, image)
    assert np.array_equal(sitk.GetArrayFromImage(labels), sitk.GetArrayFromImage(image).argmax(-1))


def test_nibabel_reads_the_shear_of_a_tilted_gantry(predict_fixture_file, data_directory):
    _, labels = predict_fixture_file("dicom/tilted", "a.nii")
    expected = nibabel.load(data_directory / "formats/tilted.nii").affine
    assert nibabel.load(labels).affine == pytest.approx(expected, abs=1e-4)


def test_nifti_2_input_produces_nifti_2_output(predict_fixture_file):
    image, labels = map(
        nibabel.load, predict_fixture_file("placed/two-big-endian.nii.gz", "a.nii.gz")
    )
    assert type(labels) is nibabel.Nifti2Image and np.array_equal(labels.affine, image.affine)
    assert np.array_equal(labels.get_fdata(), image.get_fdata() > 50)


def test_pynrrd_reads_the_input_space_and_the_segments(predict_fixture_file):
    image, labels = (
        nrrd.read_header(str(path))
        for path in predict_fixture_file("placed/ras.nrrd", "a.seg.nrrd")
    )
    assert labels["space"] == image["space"] and labels["Segment0_LabelValue"] == "1"
    assert labels["space directions"] == pytest.approx(image["space directions"])


@pytest.mark.parametrize("name", ["c-order.npy", "fortran.npy"])
def test_numpy_output_has_the_index_order_of_the_input(predict_fixture_file, name):
    image, labels = map(np.load, predict_fixture_file(f"stacks/{name}", "a.npy"))
    assert np.array_equal(labels, image > 50)


@pytest.mark.parametrize("name", ["plain.tif", "spaced-imagej.tif", "spaced.ome.tif"])
def test_tifffile_reads_the_stack_and_its_spacing(predict_fixture_file, name):
    image, labels = map(tifffile.TiffFile, predict_fixture_file(f"stacks/{name}", name))
    with image, labels:
        assert np.array_equal(labels.asarray(), image.asarray() > 50)
        assert labels.series[0].axes == "ZYX"
        assert labels.pages[0].resolution == image.pages[0].resolution
        if "imagej" in name:
            assert (labels.imagej_metadata["spacing"], labels.imagej_metadata["unit"]) == (2, "mm")
        if "ome" in name:
            pixels = tifffile.xml2dict(labels.ome_metadata)["OME"]["Image"]["Pixels"]
            assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [1.25, 1.5, 2]


def test_gdal_reads_the_georeference(predict_fixture_file):
    image, labels = map(
        rasterio.open, predict_fixture_file("pictures/map.tif", "a.tif", "identity-rgb")
    )
    with image, labels:
        assert (labels.crs, labels.transform) == (image.crs, image.transform)
        assert np.array_equal(labels.read(1), image.read().argmax(0))


def open_zarr(path):
    return next(Reader(parse_url(path))())


@pytest.mark.parametrize("name", ["spaced-4.ome.zarr", "spaced-5.zarr"])
def test_ome_zarr_py_reads_the_labels_and_coordinate_transformations(predict_fixture_file, name):
    image, labels = map(open_zarr, predict_fixture_file(f"stacks/{name}", "a.zarr"))
    assert np.array_equal(np.asarray(labels.data[0]), np.squeeze(np.asarray(image.data[0])) > 50)
    assert labels.metadata["axes"] == image.metadata["axes"][-3:]
    expected_transforms = [
        {"type": kind, kind: [2, 1.5, 1.25]} for kind in ("scale", "translation")
    ]
    assert labels.metadata["coordinateTransformations"][0] == expected_transforms


def test_large_2d_image_is_written_with_tiles_and_pyramid_levels(data_directory, tmp_path):
    image = np.random.default_rng(0).integers(0, 200, (1100, 2100), "u1")
    tifffile.imwrite(tmp_path / "a.tif", image, tile=(256, 256))
    for name in "b.tif", "b.zarr":
        model = data_directory / "probes/above-100-2d.onnx"
        slabwise.predict(tmp_path / "a.tif", tmp_path / name, model, window=512, overlap=0)
    assert np.array_equal(tifffile.imread(tmp_path / "b.tif"), image > 100)
    levels = open_zarr(tmp_path / "b.zarr").data
    assert len(levels) == 3
    for level, step in zip(levels, [1, 2, 4], strict=True):
        assert np.array_equal(np.asarray(level), image[::step, ::step] > 100)
    assert json.loads((tmp_path / "b.zarr/.zattrs").read_text())["image-label"]["version"] == "0.4"
