"""A MONAI validation loop, before and after: python examples/validation_loop.py"""

from collections.abc import Iterable

import slabwise
import torch
from monai.data import create_test_image_3d, decollate_batch
from monai.inferers import sliding_window_inference
from monai.metrics import DiceMetric
from monai.transforms import AsDiscrete
from monai.utils import set_determinism

CLASS_COUNT, WINDOW = 3, (32, 32, 32)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Loader = Iterable[dict[str, torch.Tensor]]


def validate_with_monai(model: torch.nn.Module, loader: Loader) -> float:
    """The device holds the image, and three arrays of classes × image."""
    metric = DiceMetric(include_background=False)
    to_prediction = AsDiscrete(argmax=True, to_onehot=CLASS_COUNT)
    one_hot = AsDiscrete(to_onehot=CLASS_COUNT)
    with torch.no_grad():
        for batch in loader:
            image, ground_truth = batch["image"].to(DEVICE), batch["label"].to(DEVICE)
            logits = sliding_window_inference(image, WINDOW, 4, model, 0.5, "gaussian")
            metric(
                [to_prediction(item) for item in decollate_batch(logits)],
                [one_hot(item) for item in decollate_batch(ground_truth)],
            )
    return float(metric.aggregate())


def validate_with_slabwise(model: torch.nn.Module, loader: Loader) -> float:
    """The device holds four windows."""
    scores = slabwise.Scores(CLASS_COUNT)
    for batch in loader:
        labels = slabwise.segment(batch["image"][0], model, WINDOW, overlap=0.5, batch_size=4)
        scores.add(labels, batch["label"])
    return scores.mean("dice")


def create_case() -> dict[str, torch.Tensor]:
    image, ground_truth = create_test_image_3d(
        48, 48, 40, 12, 12, 6, 0.6, CLASS_COUNT - 1, channel_dim=0
    )
    return {
        "image": torch.tensor(image)[None].float(),
        "label": torch.tensor(ground_truth)[None].long(),
    }


def train_model(batch: dict[str, torch.Tensor]) -> torch.nn.Module:
    model = torch.nn.Sequential(
        torch.nn.Conv3d(1, 8, 3, padding=1),
        torch.nn.BatchNorm3d(8),
        torch.nn.ReLU(),
        torch.nn.Conv3d(8, CLASS_COUNT, 1),
    ).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    image, ground_truth = batch["image"].to(DEVICE), batch["label"][:, 0].to(DEVICE)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(image), ground_truth).backward()
        optimizer.step()
    return model.eval()


if __name__ == "__main__":
    set_determinism(0)
    model, loader = train_model(create_case()), [create_case() for _ in range(3)]
    print(f"Dice with MONAI    {validate_with_monai(model, loader):.5f}")
    print(f"Dice with slabwise {validate_with_slabwise(model, loader):.5f}")
