"""Compares `Scores` on arrays with reference libraries and with values derived by arithmetic."""

import json
import math
import pickle
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
import slabwise
import torch
from monai.data import MetaTensor


class VolumePair(NamedTuple):
    predicted: np.ndarray
    ground_truth: np.ndarray
    # The file of `predicted`, which provides the spacing and the affine.
    image: nibabel.Nifti1Image


def iter_volume_pairs(data_directory):
    for name in "abc":
        directories = ("predicted", "truth")
        images = [
            nibabel.load(data_directory / f"scores/volumes/{directory}/{name}.nii.gz")
            for directory in directories
        ]
        yield VolumePair(*(np.asarray(image.dataobj) for image in images), image=images[0])


@pytest.mark.parametrize("convention", ["monai", "deepmind", "flare"])
def test_scores_match_the_reference_library(data_directory, convention):
    expected = json.loads((data_directory / f"scores/volumes-{convention}.json").read_text())
    assert expected
    tolerance = None if convention == "flare" else 3
    scores = slabwise.Scores(14, list(expected), convention=convention, nsd_tolerance=tolerance)
    for predicted, ground_truth, image in iter_volume_pairs(data_directory):
        scores.add(predicted, ground_truth, image.header.get_zooms())
    for metric, expected_metric in expected.items():
        label_count = len(expected_metric["labels"])
        actual_arrays = (
            scores.values(metric)[:, -label_count:],
            scores.class_means(metric)[-label_count:],
        )
        for actual, key in zip(
            (*actual_arrays, scores.mean(metric)), ("values", "classes", "mean")
        ):
            np.testing.assert_allclose(
                actual, np.array(expected_metric[key], float), rtol=1e-5, err_msg=metric
            )


def test_scores_are_independent_of_label_map_type_and_layout(data_directory):
    predicted, ground_truth, image = next(iter_volume_pairs(data_directory))
    scores, spacing = slabwise.Scores(14, "all"), image.header.get_zooms()
    scores.add(predicted, ground_truth, spacing)
    scores.add(np.ascontiguousarray(predicted), ground_truth.astype(">f8"), np.array(spacing))
    scores.add(
        torch.tensor(predicted)[None], torch.tensor(ground_truth).bfloat16()[None, None], spacing
    )
    scores.add(predicted, MetaTensor(ground_truth[None], affine=image.affine))
    scores.add(predicted.T[::-1], ground_truth.T[::-1].astype(int), spacing[::-1])
    assert scores.metrics
    for metric in scores.metrics:
        values = scores.values(metric)
        np.testing.assert_allclose(values, np.tile(values[0], (5, 1)), rtol=1e-12)


def test_2d_image_has_no_out_of_plane_surface():
    predicted, ground_truth = np.zeros((2, 1, 9, 9), bool)
    predicted[0, 1:8, 1:8] = ground_truth[0, 1:8, 1:8] = True
    ground_truth[0, 4, 4] = False
    scores = slabwise.Scores(2, ["hd", "volume"])
    scores.add(predicted, ground_truth)
    scores.add(predicted, ground_truth, (2, 2))
    scores.add(predicted, ground_truth, (10, 10, 10))
    np.testing.assert_equal(scores.values("hd")[:, 0], [2, 4, 20])
    np.testing.assert_equal(scores.values("truth_ml")[:, 0], [np.nan, np.nan, 48])


def test_case_names_regions_and_empty_scores():
    options = {"ignore": 9, "map": {7: 2}, "regions": {"both": [1, 2], "right": [2]}}
    scores = slabwise.Scores(3, ["dice", "nsd"], nsd_tolerance={"both": 0, 2: 1}, **options)
    assert math.isnan(scores.mean()) and scores.values().shape == (0, 2)
    scores.add([[1, 1, 2, 1]], [[1, 7, 2, 9]], name="first")
    assert (scores.cases, scores.classes) == (["first"], ["both", "right"])
    assert scores.class_means("dice").tolist() == [1, 2 / 3]
    assert str(scores).startswith("convention slabwise")


def test_scores_round_trip_through_pickle_and_json(data_directory, tmp_path):
    all_scores, partial_scores = slabwise.Scores(metrics="all"), []
    for predicted, ground_truth, _ in iter_volume_pairs(data_directory):
        partial_scores.append(slabwise.Scores(metrics="all"))
        for scores in (all_scores, partial_scores[-1]):
            scores.add(predicted, ground_truth)
    merged = pickle.loads(pickle.dumps(partial_scores[0]))
    for partial in partial_scores[1:]:
        merged.extend(pickle.loads(pickle.dumps(partial)))
    merged.write(tmp_path)
    for scores in (merged, slabwise.Scores.open(tmp_path / "scores.json")):
        assert str(scores) == str(all_scores) and scores.pooled() == all_scores.pooled()
        np.testing.assert_equal(scores.values("hd95"), all_scores.values("hd95"))
    with pytest.raises(slabwise.SlabwiseError, match="differ"):
        merged.extend(slabwise.Scores())
    merged.reset()
    assert len(merged) == 0


@pytest.mark.parametrize(
    ("labels", "ground_truth", "spacing", "expected_message"),
    [
        (np.zeros((3, 1, 4, 4, 4)), np.zeros((2, 1, 4, 4, 4)), None, "3 cases"),
        (np.eye(2)[:, [[0, 1, 1]]], np.eye(2)[:, [[0, 1, 1]]], None, "one-hot"),
        (np.zeros((4, 4, 4)), np.zeros((4, 4, 5)), None, "differ in size"),
        (np.zeros((4, 4)), np.full((4, 4), 0.5), None, "truth: the label map contains 0.5"),
        (np.zeros((4, 4)), np.full((4, 4), -1), None, "contains -1"),
        (np.zeros((4, 4)), np.full((4, 4), 255), None, "255=1"),
        (np.zeros((4, 4)), np.zeros((4, 4)), (1, 0), "positive"),
    ],
)
def test_invalid_input_raises_a_descriptive_error_and_adds_no_case(
    labels, ground_truth, spacing, expected_message
):
    scores = slabwise.Scores(2)
    with pytest.raises(slabwise.SlabwiseError, match=expected_message):
        scores.add(labels, ground_truth, spacing)
    with pytest.raises(slabwise.SlabwiseError, match="hd95 was not computed"):
        scores.mean("hd95")
    assert len(scores) == 0
