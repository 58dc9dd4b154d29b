"""The commands, which work on paths. Each flag is a keyword argument, as in ``overlap=0.5``.

They print no progress unless ``quiet=False`` is passed.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _native
from ._keywords import StrPath, format_keywords
from ._model import Model
from ._native import SlabwiseError
from ._scores import Scores


class CasesFailed(SlabwiseError):
    """Some cases failed, or had no matching ground truth. The other cases were completed.

    Attributes:
        failures: The error message of each failure, with its file.
        written: The paths of the label maps that are up to date.
        scores: The scores of the completed cases, if any were scored.
    """

    def __init__(self, failures: list[str], written: list[Path], scores: Scores | None) -> None:
        super().__init__(failures, written, scores)
        self.failures, self.written, self.scores = failures, written, scores

    def __str__(self) -> str:
        more = [f"and {len(self.failures) - 10} more"] if len(self.failures) > 10 else []
        return "\n".join(self.failures[:10] + more)


@dataclass
class _RunSummary:
    label_paths: list[Path]
    scores: Scores | None

    def require_scores(self) -> Scores:
        if self.scores is None:
            raise SlabwiseError("no case was scored")
        return self.scores


def _run_command(
    command: str,
    inputs: StrPath | Sequence[StrPath],
    model: Model | StrPath | None,
    options: dict[str, Any],
) -> _RunSummary:
    """Raises `CasesFailed` after the run if any case failed."""
    input_paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    native_model = None
    if isinstance(model, Model):
        native_model, model = model._native_model, model._path
    keywords = format_keywords({"quiet": True, "model": model} | options)
    keywords += [("inputs", os.fspath(path)) for path in input_paths]
    label_paths, native_scores, failures = _native.run_command(command, keywords, native_model)
    scores = None if native_scores is None else Scores._from_native(native_scores)
    if failures:
        raise CasesFailed(failures, label_paths, scores)
    return _RunSummary(label_paths, scores)


def predict(
    inputs: StrPath | Sequence[StrPath], output: StrPath, model: Model | StrPath, **options: Any
) -> list[Path]:
    """Writes the label maps that are not up to date, and returns the paths of all label maps."""
    return _run_command("predict", inputs, model, {"output": output} | options).label_paths


def validate(
    inputs: StrPath | Sequence[StrPath],
    labels: StrPath,
    model: Model | StrPath,
    output: StrPath | None = None,
    **options: Any,
) -> Scores:
    """Predicts and scores in one pass. The reports are written to the directory `output`."""
    paths = {"labels": labels, "output": output}
    return _run_command("validate", inputs, model, paths | options).require_scores()


def score(
    predicted: StrPath,
    reference: StrPath,
    output: StrPath | None = None,
    model: Model | StrPath | None = None,
    **options: Any,
) -> Scores:
    """Scores existing label maps against the ground truth `reference`. `model` sets the classes."""
    paths = {"predicted": predicted, "reference": reference, "output": output}
    return _run_command("score", [], model, paths | options).require_scores()
