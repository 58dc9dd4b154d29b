"""Writes PaddleSeg's scores for the 2D label images. make_scores.py runs this script."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddleseg.utils import metrics
from PIL import Image

SCORES_DIRECTORY = Path(__file__).parent / "scores"


def compute_areas(name):
    images = (
        Image.open(SCORES_DIRECTORY / "pictures" / subdirectory / f"{name}.png")
        for subdirectory in ("predicted", "void")
    )
    return metrics.calculate_area(*(paddle.to_tensor(np.int64(image)[None]) for image in images), 5)


def compute_scores(areas):
    _, precision, recall = metrics.class_measurement(*areas)
    dice, iou = (metric(*areas)[0] for metric in (metrics.dice, metrics.mean_iou))
    return {"dice": dice, "iou": iou, "precision": precision, "recall": recall}


# PaddleSeg 2.8 concatenates sums that were vectors before Paddle 2.5 and are scalars since.
paddle.concat = paddle.stack
case_areas = [compute_areas(name) for name in "abc"]
total_areas = [sum(areas) for areas in zip(*case_areas)]
expected = {
    key: {
        "labels": list(range(5)),
        "values": [compute_scores(areas)[key] for areas in case_areas],
        "classes": class_scores,
        "mean": class_scores.mean(),
    }
    for key, class_scores in compute_scores(total_areas).items()
}
expected["pooled"] = {
    "miou": metrics.mean_iou(*total_areas)[1],
    "accuracy": metrics.class_measurement(*total_areas)[0],
    "kappa": metrics.kappa(*total_areas),
}
text = json.dumps(expected, default=lambda array: array.tolist())
(SCORES_DIRECTORY / "pictures-paddle.json").write_text(text + "\n")
