"""Tests DICOM input on generated PACS exports. The model's labels equal its input values."""

import csv
import shutil
from pathlib import Path

import highdicom
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import slabwise
from dicom_writer import (
    AXIAL,
    CORONAL,
    create_dataset,
    create_item,
    create_uid,
    save_dataset,
    write_series,
)
from pydicom import uid
from pydicom.sr.codedict import codes
from support import generate_labels, list_outputs, read_nifti, run_command, write_rounding_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def rounding_model(working_directory):
    return write_rounding_model()


def generate_volume(seed=0):
    """Returns a random volume in which all slices differ."""
    return np.random.default_rng(seed).integers(0, 3, (6, 8, 12)).astype(np.int16)


def run_predict(inputs="export", **options):
    return slabwise.predict(inputs, "labels", "model.onnx", **options)


def assert_outputs_equal(paths, volumes):
    actual = [read_nifti(path).T.tolist() for path in paths]
    assert sorted(actual) == sorted(volume.tolist() for volume in volumes)


def read_manifest():
    with open("labels/manifest.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_adding_a_patient_keeps_output_names_and_the_manifest_lists_each_source():
    volumes = {patient: generate_volume(seed) for seed, patient in enumerate("BCA")}
    for patient in "BC":
        write_series("export", volumes[patient], prefix=patient, patient=patient)
    original_bytes = {path: path.read_bytes() for path in run_predict()}
    write_series("export", volumes["A"], prefix="A", patient="A", SeriesDescription="=1+1")
    assert len(run_predict()) == 3 and original_bytes == {
        path: path.read_bytes() for path in original_bytes
    }
    rows = read_manifest()
    assert rows and sorted(row["source_file"] for row in rows) == list_outputs("export")
    for row in rows:
        patient = row["source_file"][0]
        assert np.array_equal(read_nifti(Path("labels", row["output"])).T, volumes[patient])
        description = "'=1+1" if patient == "A" else "Abdomen"
        assert (row["modality"], row["series_number"], row["description"]) == (
            "CT",
            "2",
            description,
        )
    output_paths = list(Path("labels").iterdir())
    assert output_paths
    assert "Doe" not in "".join(path.name + path.read_text("latin1") for path in output_paths)


def test_another_patient_in_the_same_directory_does_not_replace_the_labels():
    write_series("export", generate_volume(0))
    paths = run_predict()
    write_series("export", generate_volume(1), patient="B")
    with pytest.raises(slabwise.CasesFailed, match="another input"):
        run_predict()
    assert_outputs_equal(paths, [generate_volume(0)])


def test_series_in_two_directories_is_one_volume():
    volume = generate_volume()
    Path("export/part2").mkdir(parents=True)
    for path in write_series("export/part1", volume)[3:]:
        shutil.move(path, "export/part2")
    assert_outputs_equal(run_predict(), [volume])
    assert_outputs_equal(run_predict(["export/part1", "export/part2"], overwrite=True), [volume])


def test_patients_with_equal_identifiers_in_separate_directories_are_separate_cases():
    volumes = [generate_volume(0), generate_volume(1), generate_volume(0)]
    volumes[1][0] = volumes[0][0]
    for index, volume in enumerate(volumes):
        write_series(f"export/{index}", volume)
    paths = run_predict()
    assert [path.name for path in paths] == ["0.nii.gz", "1.nii.gz", "2.nii.gz"]
    assert all(np.array_equal(read_nifti(path).T, volume) for path, volume in zip(paths, volumes))


@pytest.mark.parametrize("byte_count", [0, 100, 140, 500, -20])
def test_truncated_last_slice_fails_only_its_case(byte_count):
    write_series("export/good", generate_volume(1), patient="B")
    last_slice_path = write_series("export/bad", generate_volume())[-1]
    last_slice_path.write_bytes(last_slice_path.read_bytes()[:byte_count])
    with pytest.raises(slabwise.CasesFailed, match=last_slice_path.name):
        run_predict()
    assert list_outputs("labels") == ["good.nii.gz", "manifest.csv"]


def test_fewer_slices_than_images_in_acquisition_is_an_error():
    volume = generate_volume()
    write_series("export", volume, ImagesInAcquisition=9)
    with pytest.raises(slabwise.CasesFailed, match="6 of the 9 slices"):
        run_predict()
    assert_outputs_equal(run_predict(partial_series=True), [volume])


def test_duplicate_slice_neither_splits_a_series_nor_masks_a_missing_slice():
    volume = generate_volume()
    paths = write_series(
        "export", volume, AcquisitionNumber=lambda index: index // 3, ImagesInAcquisition=6
    )
    shutil.copy(paths[0], "export/copy")
    assert_outputs_equal(run_predict(), [volume])
    paths[-1].unlink()
    with pytest.raises(slabwise.CasesFailed, match="5 of the 6 slices"):
        run_predict()


def test_directories_with_equal_identifiers_are_merged_only_if_slices_are_collinear():
    volumes = [generate_volume(0), generate_volume(1)]
    write_series("export/first", volumes[0])
    write_series(
        "export/second", volumes[1], ImagePositionPatient=lambda index: [7, 0, 40 + 2 * index]
    )
    assert_outputs_equal(run_predict(), volumes)
    write_series(
        "export/second", volumes[1], ImagePositionPatient=lambda index: [0, 0, 40 + 2 * index]
    )
    with pytest.raises(slabwise.CasesFailed, match="gap"):
        run_predict()


def write_segmentation(path, source_paths, masks, names=("liver", "tumour")):
    """Writes a DICOM SEG file. `masks` has the axes (slice, row, column, segment)."""
    descriptions = [
        highdicom.seg.SegmentDescription(
            index + 1, name, codes.SCT.Organ, codes.SCT.Liver, "MANUAL"
        )
        for index, name in enumerate(names)
    ]
    sources = [pydicom.dcmread(source) for source in source_paths]
    identifiers = uid.generate_uid(), 99, uid.generate_uid(), 1
    segmentation = highdicom.seg.Segmentation(
        sources, masks, "BINARY", descriptions, *identifiers, "maker", "model", "1", "1"
    )
    Path(path).parent.mkdir(exist_ok=True)
    segmentation.save_as(path)


@pytest.mark.parametrize("layout", ["flat", "nested"])
def test_only_the_stacks_of_a_pacs_export_are_segmented(layout):
    def get_directory(name):
        return "export" if layout == "flat" else f"export/patient/study/{name}"

    axial, coronal = generate_volume(0), generate_volume(1)
    sources = write_series(get_directory("axial"), axial)
    write_series(get_directory("reformat"), coronal, prefix="RF", number=3, cosines=CORONAL)
    localizer_attributes = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "cosines": CORONAL}
    write_series(get_directory("scout"), axial[:2], prefix="SC", number=1, **localizer_attributes)
    capture_attributes = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "number": 501}
    for index in range(2):
        save_dataset(
            create_dataset(**capture_attributes),
            f"{get_directory('dose')}/DS{index}",
            axial[index, None],
        )
    cine_attributes = {
        "SOPClassUID": uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
        "NumberOfFrames": 6,
    }
    save_dataset(
        create_dataset(number=503, **cine_attributes), f"{get_directory('movie')}/MV0", axial
    )
    report = create_dataset(number=502, SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR")
    save_dataset(report, f"{get_directory('report')}/SR0")
    contours = create_dataset(number=4, SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT")
    save_dataset(contours, f"{get_directory('contours')}/RS0")
    write_segmentation(
        f"{get_directory('seg')}/SEG0", sources, np.stack([axial == 1, axial == 2], -1)
    )
    shutil.copy(sources[2], f"{get_directory('axial')}/reexported")

    process = run_command("predict export -o labels -m model.onnx")
    assert_outputs_equal(Path("labels").rglob("*.nii.gz"), [axial, coronal])
    for name in ("SC0000", "DS0", "DS1", "MV0", "SR0", "RS0", "SEG0", "reexported"):
        assert name in process.stderr


def test_dicom_seg_is_read_by_segment_number_on_the_image_grid():
    volume = generate_volume()
    volume[[0, 3, 5]] = 0
    sources = write_series("series", volume)
    write_segmentation("truth.dcm", sources, np.stack([volume == 1, volume == 2], -1))
    assert slabwise.validate("series", "truth.dcm", "model.onnx").values().tolist() == [[1, 1]]
    (path,) = run_predict("series")
    for pair in [(path, "truth.dcm"), ("truth.dcm", path)]:
        assert slabwise.score(*pair).values().tolist() == [[1, 1]]
    with pytest.raises(slabwise.CasesFailed, match="is a DICOM segmentation"):
        run_predict("truth.dcm")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [(None, ["ct"]), ("PET", ["pet"]), ("4", ["mr"]), ("body", ["ct"]), ("CT,MR", ["ct", "mr"])],
)
def test_series_of_another_modality_are_skipped_unless_selected(selector, expected):
    for number, name, modality in [(2, "ct", "CT"), (3, "pet", "PT"), (4, "mr", "MR")]:
        options = {"number": number, "Modality": modality, "SeriesDescription": "Whole Body"}
        write_series(f"export/{name}", generate_volume(), **options)
    Path("model.toml").write_text('modality = "CT"')
    flags = f"--series {selector}" if selector else ""
    process = run_command(f"predict export -o labels -m model.onnx {flags}")
    assert list_outputs("labels") == sorted(
        [f"{name}.nii.gz" for name in expected] + ["manifest.csv"]
    )
    assert process.stderr.count("skipping") == 3 - len(expected)


@pytest.mark.parametrize(
    ("attribute", "values"),
    [
        ("AcquisitionNumber", (1, 2)),
        ("EchoNumbers", (1, 2)),
        ("TemporalPositionIdentifier", (1, 2)),
        ("ImageType", (["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"])),
    ],
)
def test_each_stack_of_a_series_is_a_case(attribute, values):
    volumes = [generate_volume(0), generate_volume(1)]
    for prefix, volume, value in zip("AB", volumes, values):
        write_series("export", volume, prefix=prefix, **{attribute: value})
    assert_outputs_equal(run_predict(), volumes)


@pytest.mark.parametrize(
    "attribute",
    ["SeriesInstanceUID", "StudyInstanceUID", "TemporalPositionIdentifier", "AcquisitionNumber"],
)
def test_per_slice_identifier_does_not_split_a_volume(attribute):
    volume = generate_volume()
    write_series("export", volume, **{attribute: create_uid if "UID" in attribute else int})
    assert_outputs_equal(run_predict(), [volume])


def test_each_stack_of_an_enhanced_file_is_a_case():
    volumes = [generate_volume(0), generate_volume(1)]
    frames = [
        create_item(
            PlanePositionSequence=[create_item(ImagePositionPatient=[0, 0, 2 * index])],
            MRImageFrameTypeSequence=[create_item(ComplexImageComponent=component)],
        )
        for component in ("MAGNITUDE", "PHASE")
        for index in range(6)
    ]
    shared = create_item(
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[create_item(PixelSpacing=[1, 1])],
    )
    dataset = create_dataset(
        SOPClassUID=uid.EnhancedMRImageStorage,
        NumberOfFrames=12,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )
    save_dataset(dataset, "export/scan.dcm", np.concatenate(volumes))
    assert_outputs_equal(run_predict(), volumes)


def test_orientation_is_read_from_the_first_detector_item():
    detectors = [
        create_item(ImageOrientationPatient=cosines, ImagePositionPatient=[0, 0, 0])
        for cosines in (AXIAL, CORONAL)
    ]
    dataset = create_dataset(
        SOPClassUID=uid.NuclearMedicineImageStorage,
        Modality="NM",
        NumberOfFrames=6,
        PixelSpacing=[1, 1],
        SpacingBetweenSlices=2,
        DetectorInformationSequence=detectors,
    )
    save_dataset(dataset, "export/scan.dcm", generate_volume())
    assert nibabel.aff2axcodes(nibabel.load(run_predict()[0]).affine) == ("L", "P", "S")


def test_full_size_pixel_data_marked_as_subsampled_is_read_in_full():
    labels = generate_labels((8, 12))
    luma_and_chroma = np.stack([100 * labels, *np.full((2, 8, 12), 128, np.uint8)], -1)
    options = {
        "SamplesPerPixel": 3,
        "PlanarConfiguration": 0,
        "PhotometricInterpretation": "YBR_FULL_422",
    }
    save_dataset(create_dataset(**options), "export/image.dcm", luma_and_chroma[None])
    write_rounding_model(rank=2, channel_count=3)
    assert np.array_equal(read_nifti(run_predict(std=100)[0]).squeeze().T, labels)


def test_lossless_jpeg_accepts_a_selector_for_an_unused_table():
    volume = generate_volume().astype(np.uint16)
    for path, pixels in zip(write_series("export", volume), volume):
        stream = bytearray(
            imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1, bitspersample=16)
        )
        # The low four bits of this byte of the scan header select the AC table.
        stream[stream.index(b"\xff\xda") + 6] |= 0x0F
        dataset = pydicom.dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate([bytes(stream)]))
        dataset["PixelData"].is_undefined_length = True
        dataset.save_as(path)
    assert_outputs_equal(run_predict(), [volume])
