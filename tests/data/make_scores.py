"""Generates label maps and each library's scores for them: python tests/data/make_scores.py PYTHON

Requires benches/peers/requirements.txt, mmsegmentation 1.2.2 and mmcv-lite 2.1.0. PYTHON is the
interpreter of make_paddle.py's environment. FLARE22's evaluation script is not a package, so its
rules are reimplemented here on top of surface-distance. The real CT pair is scored if
../shared/data/ct contains it.
"""

import json
import re
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import surface_distance as deepmind
import torch
from mmseg.evaluation import IoUMetric
from monai import metrics
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from PIL import Image
from scipy import ndimage

OUTPUT_DIRECTORY = Path(__file__).parent / "scores"
# The subdirectories of the predictions and of the ground truth.
SUBDIRECTORIES = ("predicted", "truth")
FLARE_TOLERANCES = (5, 3, 3, 5, 2, 2, 2, 2, 2, 3, 5, 7, 3)
COLORS = np.array([[128, 64, 128], [70, 70, 70], [220, 20, 60], [0, 0, 142], [9, 9, 9], [0, 0, 0]])
np.Inf, np.NaN = np.inf, np.nan  # surface-distance was written for NumPy 1.


class Case(NamedTuple):
    predicted: np.ndarray
    ground_truth: np.ndarray
    spacing: list[float]


class Dataset(NamedTuple):
    cases: list[Case]
    labels: list[int]


def generate_label_maps(rng, shape, class_count):
    """Returns a prediction and its ground truth, which differ at borders and at random voxels."""

    def generate_smooth_noise(sigma):
        noise = rng.standard_normal((class_count, *shape))
        return ndimage.gaussian_filter(noise, (0, *[sigma] * len(shape)), mode="wrap")

    logits = generate_smooth_noise(4)
    logits[0] += 1.3 * logits.std()
    predicted = (logits + 0.12 * generate_smooth_noise(2)).argmax(0)
    predicted.flat[rng.integers(predicted.size, size=12)] = rng.integers(class_count, size=12)
    return predicted.astype(np.uint8), logits.argmax(0).astype(np.uint8)


def prepare_output_path(relative_path):
    """Returns the path under OUTPUT_DIRECTORY, after creating its parent directory."""
    path = OUTPUT_DIRECTORY / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_volumes(rng):
    """Writes and returns three 3D cases, none of which contains class 12.

    In case b, class 2 is missed, 3 is spurious, 4 is absent and 5 is predicted exactly.
    """
    cases = []
    for name, spacing in zip("abc", [(0.7, 1.3, 2.9), (1.5, 1.5, 3), (0.6, 0.6, 1)]):
        predicted, ground_truth = label_maps = generate_label_maps(rng, (40, 27, 17), 14)
        for labels in label_maps:
            labels[labels == 12] = 0
        if name == "b":
            predicted[np.isin(predicted, (2, 4, 5))] = 0
            ground_truth[np.isin(ground_truth, (3, 4))] = 0
            predicted[ground_truth == 5] = 5
        for subdirectory, labels in zip(SUBDIRECTORIES, label_maps):
            image = nibabel.Nifti1Image(labels, np.diag([*spacing, 1]))
            nibabel.save(image, prepare_output_path(f"volumes/{subdirectory}/{name}.nii.gz"))
        stored_spacing = [float(size) for size in image.header.get_zooms()]
        cases.append(Case(predicted, ground_truth, stored_spacing))
    return cases


def write_2d_images(rng):
    """Writes three 2D cases with five classes, of which the last never occurs.

    Returns the cases, and the same cases with the ground truth under `void`, which contains 255.
    """
    cases = []
    void_cases = []
    for name in "abc":
        predicted, ground_truth = generate_label_maps(rng, (45, 70), 3 if name == "b" else 4)
        with_void = ground_truth.copy()
        with_void[5:12, 20:] = 255
        label_maps = (predicted, ground_truth, with_void)
        for subdirectory, labels in zip((*SUBDIRECTORIES, "void"), label_maps):
            Image.fromarray(labels).save(prepare_output_path(f"pictures/{subdirectory}/{name}.png"))
        color_mask = Image.fromarray(COLORS[with_void.clip(max=5)].astype(np.uint8))
        # Case c is saved as a PNG optimizer would save it: palette indices are not the labels.
        color_mask = color_mask.quantize(8) if name == "c" else color_mask
        color_mask.save(prepare_output_path(f"pictures/coloured/{name}.png"))
        cases.append(Case(predicted, ground_truth, [1.0, 1.0]))
        void_cases.append(Case(predicted, with_void, [1.0, 1.0]))
    rows = zip((0, 1, 2, 3, 4, 255), ("road", "wall", "person", "car", "train", "void"), COLORS)
    lines = [f"{label},{name},{r},{g},{b}\n" for label, name, (r, g, b) in rows]
    prepare_output_path("pictures/colours.csv").write_text("".join(["label,name,r,g,b\n", *lines]))
    return cases, void_cases


def build_metric_entry(labels, values, class_means, mean):
    return {"labels": list(labels), "values": values, "classes": class_means, "mean": mean}


def score_with_monai(cases, labels):
    def encode_one_hot(label_map):
        return torch.from_numpy(np.stack([label_map == label for label in labels])[None]).float()

    def run_metric(metric, uses_spacing=False):
        for case in cases:
            options = {"spacing": case.spacing} if uses_spacing else {}
            metric(encode_one_hot(case.predicted), encode_one_hot(case.ground_truth), **options)
        results = [metric.aggregate(reduction=name) for name in ("none", "mean_batch", "mean")]
        values, class_means, mean = (
            result[0] if isinstance(result, list) else result for result in results
        )
        return build_metric_entry(labels[-len(class_means) :], values, class_means, mean.item())

    return {
        "dice": run_metric(metrics.DiceMetric()),
        "iou": run_metric(metrics.MeanIoU()),
        "precision": run_metric(metrics.ConfusionMatrixMetric(metric_name="precision")),
        "recall": run_metric(metrics.ConfusionMatrixMetric(metric_name="recall")),
        "hd": run_metric(metrics.HausdorffDistanceMetric(), uses_spacing=True),
        "hd95": run_metric(metrics.HausdorffDistanceMetric(percentile=95), uses_spacing=True),
        "assd": run_metric(metrics.SurfaceDistanceMetric(symmetric=True), uses_spacing=True),
        "nsd": run_metric(metrics.SurfaceDiceMetric([3.0] * (len(labels) - 1)), uses_spacing=True),
    }


def score_each_class(cases, labels, score_masks):
    """Scores each case and label with `score_masks`, which returns a dictionary of metrics.

    Scores are averaged over the cases, then over the classes.
    """
    rows = [
        [
            score_masks(case.predicted == label, case.ground_truth == label, case.spacing, label)
            for label in labels
        ]
        for case in cases
    ]
    tables = {
        key: np.array([[scores[key] for scores in row] for row in rows]) for key in rows[0][0]
    }
    return {
        key: build_metric_entry(
            labels, table, np.nanmean(table, 0), np.nanmean(np.nanmean(table, 0))
        )
        for key, table in tables.items()
    }


def score_with_deepmind(predicted, ground_truth, spacing, _label):
    distances = deepmind.compute_surface_distances(ground_truth, predicted, spacing)
    return {
        "dice": deepmind.compute_dice_coefficient(ground_truth, predicted),
        "hd": deepmind.compute_robust_hausdorff(distances, 100),
        "hd95": deepmind.compute_robust_hausdorff(distances, 95),
        "assd": np.nanmean(deepmind.compute_average_surface_distance(distances)),
        "nsd": deepmind.compute_surface_dice_at_tolerance(distances, 3),
    }


def score_with_flare(predicted, ground_truth, spacing, label):
    if not ground_truth.any():
        return dict.fromkeys(("dice", "nsd"), float(not predicted.any()))
    if label in (5, 6, 10):
        labeled_slices = np.flatnonzero(ground_truth.any((0, 1)))
        predicted = predicted[..., labeled_slices[0] : labeled_slices[-1]]
        ground_truth = ground_truth[..., labeled_slices[0] : labeled_slices[-1]]
    distances = deepmind.compute_surface_distances(ground_truth, predicted, spacing)
    nsd = deepmind.compute_surface_dice_at_tolerance(distances, FLARE_TOLERANCES[label - 1])
    dice = deepmind.compute_dice_coefficient(ground_truth, predicted)
    return {"dice": round(dice, 4), "nsd": round(nsd, 4)}


def score_with_mmseg(cases):
    def compute_scores(areas):
        return IoUMetric.total_area_to_metrics(*areas, ["mIoU", "mDice", "mFscore"])

    case_areas = [
        IoUMetric.intersect_and_union(
            torch.from_numpy(case.predicted), torch.from_numpy(case.ground_truth), 5, 255
        )
        for case in cases
    ]
    pooled = compute_scores(map(sum, zip(*case_areas)))
    return {
        key.lower(): build_metric_entry(
            range(5),
            [compute_scores(areas)[key] for areas in case_areas],
            pooled[key],
            np.nanmean(pooled[key]),
        )
        for key in ("Dice", "IoU", "Precision", "Recall")
    } | {"pooled": {"accuracy": pooled["aAcc"], "miou": np.nanmean(pooled["IoU"])}}


def write_nnunet_summary(name, labels, region_order=None):
    dataset = {"labels": labels} | ({"regions_class_order": region_order} if region_order else {})
    prepare_output_path(f"{name}-dataset.json").write_text(json.dumps(dataset) + "\n")
    manager = LabelManager(labels, region_order)
    classes = manager.foreground_regions if manager.has_regions else manager.foreground_labels
    directories = [str(OUTPUT_DIRECTORY / "volumes" / child) for child in SUBDIRECTORIES[::-1]]
    summary_path = prepare_output_path(f"{name}-summary.json")
    compute_metrics_on_folder(
        *directories, str(summary_path), NibabelIO(), ".nii.gz", classes, manager.ignore_label, 1
    )
    text = summary_path.read_text().replace(f"{OUTPUT_DIRECTORY}/", "")
    summary_path.write_text(re.sub(r"\n *", "", text) + "\n")


def write_json(name, scores):
    """Writes NaN and infinity as strings, because JSON has no literals for them."""
    text = json.dumps(scores, default=lambda array: array.tolist())
    text = text.replace("NaN", '"NaN"').replace("Infinity", '"inf"')
    prepare_output_path(name).write_text(text + "\n")


def main():
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(3)
    tables = deepmind.metrics.lookup_tables
    create_areas = tables.create_table_neighbour_code_to_surface_area
    create_lengths = tables.create_table_neighbour_code_to_contour_length
    area_tables = [(spacing, create_areas(spacing)) for spacing in [(1, 1, 1), (0.7, 1.3, 2.9)]]
    write_json("areas.json", [*area_tables, ((0.4, 1.7), create_lengths((0.4, 1.7)))])

    datasets = {"volumes": Dataset(write_volumes(rng), list(range(14)))}
    cases_2d, void_cases = write_2d_images(rng)
    datasets["pictures"] = Dataset(cases_2d, list(range(5)))
    ct_paths = [Path(__file__).parents[3] / f"shared/data/ct/pair_{side}.nii.gz" for side in "ab"]
    if ct_paths[0].exists():
        images = [nibabel.load(path) for path in ct_paths]
        label_maps = [np.asarray(image.dataobj) for image in images]
        spacing = [float(size) for size in images[1].header.get_zooms()]
        datasets["pair"] = Dataset([Case(*label_maps, spacing)], np.unique(label_maps).tolist())
    for name, (cases, labels) in datasets.items():
        write_json(f"{name}-monai.json", score_with_monai(cases, labels))
        deepmind_scores = score_each_class(cases, labels[1:], score_with_deepmind)
        write_json(f"{name}-deepmind.json", deepmind_scores)
    flare_scores = score_each_class(datasets["volumes"].cases, range(1, 14), score_with_flare)
    write_json("volumes-flare.json", flare_scores)
    write_json("pictures-mmseg.json", score_with_mmseg(void_cases))
    subprocess.run([sys.argv[1], Path(__file__).with_name("make_paddle_scores.py")], check=True)

    classes = {"background": 0} | {f"c{label}": label for label in range(1, 13)} | {"ignore": 13}
    write_nnunet_summary("plain", classes)
    regions = {"background": 0, "all": list(range(1, 14)), "some": [3, 2], "one": [3], "lone": 10}
    write_nnunet_summary("regions", regions, [1, 2, 3, 10])


if __name__ == "__main__":
    main()
