"""Sliding-window inference for segmentation, without a classes × image array.

labels = slabwise.segment(image, model, window=(96, 96, 96), overlap=0.5)
scores = slabwise.Scores(classes=14, metrics=["dice", "nsd"], nsd_tolerance=2.0)
scores.add(labels, ground_truth, spacing=(1.0, 1.0, 1.2))
scores.mean("dice")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._native import SlabwiseError, __version__

if TYPE_CHECKING:
    from ._commands import CasesFailed, predict, score, validate
    from ._inferer import SlidingWindowInferer, sliding_window_inference
    from ._model import Model
    from ._scores import Scores
    from ._segment import segment

__all__ = [
    "CasesFailed",
    "Model",
    "Scores",
    "SlabwiseError",
    "SlidingWindowInferer",
    "__version__",
    "predict",
    "score",
    "segment",
    "sliding_window_inference",
    "validate",
]


def __getattr__(name: str) -> Any:
    """Imports public names on first use, so that the command line starts without NumPy."""
    if name in __all__:
        for module_name in ("_model", "_scores", "_segment", "_inferer", "_commands"):
            if hasattr(module := import_module(f".{module_name}", __name__), name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'slabwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
