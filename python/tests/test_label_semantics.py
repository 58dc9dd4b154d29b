"""Tests overlapping channels, nodata and named segments. Expected values hold by construction."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import nrrd
import numpy as np
import pytest
import rasterio
import slabwise
import torch
from onnx import helper
from PIL import Image
from support import (
    generate_labels,
    read_nifti,
    write_linear_model,
    write_nifti,
    write_onnx,
    write_rounding_model,
)

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.filterwarnings("ignore")]

# 1 is edema, 2 is the non-enhancing tumor core, and 3 is enhancing tumor.
SEVERITY = generate_labels(class_count=4)
# In MONAI's channel order: tumor core, whole tumor, enhancing tumor.
THRESHOLDS = np.float32([1.5, 0.5, 2.5])
MASKS = SEVERITY > THRESHOLDS[:, None, None, None]
EXPECTED_LABELS = np.uint8([0, 2, 1, 3])[SEVERITY]
REGIONS = {"tc": [1, 3], "wt": [1, 2, 3], "et": [3]}


@pytest.fixture
def brats_model():
    write_nifti("scan.nii.gz", SEVERITY)
    write_nifti("masks.nii.gz", np.moveaxis(MASKS, 0, -1).astype(np.uint8))
    return slabwise.Model(write_linear_model("model.onnx", [9] * 3, -9 * THRESHOLDS, sigmoid=True))


def compute_brats_logits(windows):
    return windows - THRESHOLDS[:, None, None, None]


def test_overlapping_regions_are_preserved_in_labels_and_masks(brats_model):
    slabwise.predict("scan.nii.gz", "out", brats_model, masks=True)
    assert np.array_equal(read_nifti("out/scan.nii.gz"), EXPECTED_LABELS)
    assert np.array_equal(np.moveaxis(read_nifti("out/scan_masks.nii.gz"), -1, 0), MASKS)
    for model, options in [
        (brats_model, {}),
        (compute_brats_logits, {"window": 8, "decide": "threshold"}),
    ]:
        assert np.array_equal(slabwise.segment(SEVERITY[None], model, **options), EXPECTED_LABELS)
        assert np.array_equal(slabwise.segment(SEVERITY[None], model, masks=True, **options), MASKS)
        reordered_labels = slabwise.segment(SEVERITY[None], model, paint_order=[2, 3, 1], **options)
        assert np.array_equal(reordered_labels, np.uint8([0, 2, 1, 1])[SEVERITY])


def test_exact_model_with_overlapping_channels_scores_dice_1(brats_model):
    write_nifti("painted.nii.gz", EXPECTED_LABELS)
    write_nifti("severity.nii.gz", SEVERITY)
    Path("model.toml").write_text('classes = ["background", "tc", "wt", "et"]')
    severity_regions = {"tc": [2, 3], "wt": [1, 2, 3], "et": [3]}
    slabwise.predict("scan.nii.gz", "out", brats_model, masks=True)
    for scores in [
        slabwise.validate("scan.nii.gz", "masks.nii.gz", brats_model),
        slabwise.validate("scan.nii.gz", "painted.nii.gz", brats_model, regions=REGIONS),
        slabwise.validate("scan.nii.gz", "severity.nii.gz", "model.onnx", regions=severity_regions),
        slabwise.score("out/scan_masks.nii.gz", "masks.nii.gz"),
        slabwise.score("out/scan.nii.gz", "masks.nii.gz", regions=REGIONS),
    ]:
        assert scores.values().tolist() == [[1, 1, 1]]
    with pytest.raises(slabwise.CasesFailed, match="`regions="):
        slabwise.score("out/scan.nii.gz", "masks.nii.gz")


def test_masks_are_scored_per_channel():
    predicted = np.roll(MASKS, 1, 1)
    expected = [
        2 * (predicted_mask & expected_mask).sum() / (predicted_mask.sum() + expected_mask.sum())
        for predicted_mask, expected_mask in zip(predicted, MASKS)
    ]
    scores = slabwise.Scores(4, ["dice", "hd"])
    scores.add(predicted, MASKS)
    scores.add(torch.tensor(predicted)[None].float(), torch.tensor(MASKS)[None].float())
    scores.add(predicted.astype(np.uint8), MASKS.astype(np.uint8), (1, 1, 1), masks=True)
    np.testing.assert_allclose(scores.values(), [expected] * 3)
    channel_scores = slabwise.Scores(2, "hd")
    channel_scores.add(predicted, MASKS, spatial_dims=3)
    assert scores.values("hd")[0].tolist() == channel_scores.values("hd")[:, 0].tolist()
    with pytest.raises(slabwise.SlabwiseError, match="masks=True"):
        scores.add(predicted.astype(np.uint8), MASKS.astype(np.uint8))


def test_masks_of_many_overlapping_channels_are_preserved():
    masks = np.random.default_rng(0).random((12, 16, 16)) < 0.3
    model = write_onnx("model.onnx", [helper.make_node("Sigmoid", ["x"], ["y"])], {}, [1, 12, 8, 8])
    assert np.array_equal(slabwise.segment(masks - 0.5, model, masks=True), masks)


def test_nan_voxels_get_no_class_and_are_not_scored():
    labels = generate_labels()
    scan = labels.astype(np.float32)
    scan[2:9, 3:7] = np.nan
    expected = np.where(np.isnan(scan), 255, labels)
    model = write_rounding_model()
    write_nifti("scan.nii.gz", scan)
    write_nifti("truth.nii.gz", labels)
    assert (
        slabwise.validate("scan.nii.gz", "truth.nii.gz", model, "out", save_labels=True).mean() == 1
    )
    assert np.array_equal(read_nifti("out/scan.nii.gz"), expected)
    assert slabwise.score("out/scan.nii.gz", "truth.nii.gz").values().tolist() == [[1, 1]]
    classes = np.arange(3).reshape(-1, 1, 1, 1)
    for predictor in (model, lambda windows: -abs(windows - classes)):
        assert np.array_equal(slabwise.segment(scan[None], predictor, 8), expected)
    scores = slabwise.Scores(3)
    scores.add(expected, labels, nodata=255)
    assert scores.mean() == 1


@pytest.mark.parametrize("kind", ["nodata", "mask", "alpha"])
def test_gdal_reads_nodata_pixels_as_masked(kind):
    labels = generate_labels((16, 16))
    is_valid = np.ones((16, 16), bool)
    is_valid[:5, 4:] = False
    values = np.where(is_valid, labels, 9).astype(np.uint8)
    if kind == "alpha":
        path = "scene.png"
        Image.fromarray(np.stack([values, np.uint8(255) * is_valid], -1)).save(path)
    else:
        path = "scene.tif"
        options = {"width": 16, "height": 16, "count": 1, "dtype": "uint8"}
        with rasterio.open(path, "w", nodata=9 if kind == "nodata" else None, **options) as file:
            file.write(values, 1)
            if kind == "mask":
                file.write_mask(is_valid)
    Image.fromarray(labels).save("truth.png")
    scores = slabwise.validate(
        path, "truth.png", write_rounding_model(rank=2), "out", save_labels=True
    )
    assert scores.mean() == slabwise.score(f"out/{path}", "truth.png").mean() == 1
    if kind != "alpha":
        assert slabwise.score("truth.png", path, classes=3).mean() == 1
    with rasterio.open(f"out/{path}") as file:
        assert np.array_equal(file.read_masks(1) > 0, is_valid)
        assert np.array_equal(file.read(1)[is_valid], labels[is_valid])


class SlicerSegment(NamedTuple):
    name: str
    layer: int
    label_value: int


@pytest.mark.parametrize("layout", ["renumbered", "cropped", "layers"])
def test_slicer_segments_are_matched_by_name_on_the_image_grid(layout):
    labels = np.pad(generate_labels((8, 8, 8)), 4)
    write_nifti("scan.nii.gz", labels)
    values, origin, directions = np.uint8([0, 2, 1])[labels], np.zeros(3), np.eye(3)
    segments = [
        SlicerSegment("Tumour", layer=0, label_value=1),
        SlicerSegment("Liver", layer=0, label_value=2),
    ]
    if layout == "cropped":
        values, origin = values[4:12, 3:13, 2:14], np.array([4, 3, 2])
    if layout == "layers":
        values = np.stack([labels == 2, labels == 1]).astype(np.uint8)
        directions = np.vstack([np.full(3, np.nan), directions])
        segments = [
            SlicerSegment("Tumour", layer=0, label_value=1),
            SlicerSegment("Liver", layer=1, label_value=1),
        ]
    header = {"space": "RAS", "space directions": directions, "space origin": origin}
    header["kinds"] = ["list"] * (values.ndim - 3) + ["domain"] * 3
    for index, segment in enumerate(segments):
        header |= {
            f"Segment{index}_Name": segment.name,
            f"Segment{index}_Layer": str(segment.layer),
            f"Segment{index}_LabelValue": str(segment.label_value),
        }
    nrrd.write("truth.seg.nrrd", values, header)
    Path("model.toml").write_text('classes = ["background", "liver", "tumour"]')
    model = write_rounding_model()
    assert slabwise.validate("scan.nii.gz", "truth.seg.nrrd", model).values().tolist() == [[1, 1]]
    slabwise.predict("scan.nii.gz", "labels.seg.nrrd", model)
    for pair in [("labels.seg.nrrd", "truth.seg.nrrd"), ("truth.seg.nrrd", "labels.seg.nrrd")]:
        assert slabwise.score(*pair).values().tolist() == [[1, 1]]


def test_nrrd_output_is_not_treated_as_a_cropped_segmentation():
    labels = generate_labels()
    slabwise.predict(write_nifti("part.nii", labels[:, :, :8]), "part.nrrd", write_rounding_model())
    with pytest.raises(slabwise.CasesFailed, match="not on the grid"):
        slabwise.score("part.nrrd", write_nifti("truth.nii", labels))


@pytest.mark.parametrize("ignored_label", [-1, -100])
def test_negative_label_can_be_ignored(ignored_label):
    labels = generate_labels()
    ground_truth = labels.astype(np.int16)
    ground_truth[:4] = ignored_label
    scores = slabwise.Scores(3, ignore=ignored_label)
    scores.add(labels, ground_truth)
    paths = write_nifti("labels.nii", labels), write_nifti("truth.nii", ground_truth)
    assert scores.mean() == slabwise.score(*paths, ignore=ignored_label).mean() == 1


def test_gif_mask_values_match_pillow():
    Image.fromarray(255 * generate_labels((16, 16), class_count=2)).save(
        "truth.gif", optimize=False
    )
    Image.fromarray(np.asarray(Image.open("truth.gif").convert("L"))).save("labels.png")
    assert slabwise.score("labels.png", "truth.gif").mean() == 1


def test_report_error_colors_differ_from_class_colors_and_panels_have_titles():
    labels = generate_labels(class_count=40)
    paths = write_nifti("labels.nii", labels), write_nifti("truth.nii", np.roll(labels, 1, 0))
    slabwise.score(*paths, "report.html", classes=200)
    html = Path("report.html").read_text()
    report_data = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])
    differences = np.array(report_data["faults"])[:, None] - np.array(report_data["colours"])
    assert np.linalg.norm(differences, axis=-1).min() > 80
    assert '["Ground truth", "Prediction", "Errors"]' in html
