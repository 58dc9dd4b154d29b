"""Detects a callable that returns probabilities or labels where logits are expected."""

from collections.abc import Callable
from enum import Enum

import numpy as np

from ._arrays import Array
from ._native import SlabwiseError

# Starts the model on a batch of windows, and returns a function that waits for its output.
Submit = Callable[[Array], Callable[[], Array]]


class OutputKind(Enum):
    # Also any other values for which the decision is right, such as a softmax's under an argmax.
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    LABELS = "labels"
    # The labels are the same whether these values are logits or not.
    UNKNOWN = "unknown"


def _to_float32(output: Array) -> Array:
    """uint16 holds the bits of bf16."""
    if output.dtype == np.uint16:
        return (output.astype(np.uint32) << 16).view(np.float32)
    return output.astype(np.float32, copy=False)


def classify_output(output: Array, decide: str | None, has_threshold: bool) -> OutputKind:
    """`output` has the axes (batch, channel, depth, height, width)."""
    values = _to_float32(output)
    if values.size == 0 or not (minimum := values.min()) >= 0:
        return OutputKind.LOGITS
    maximum, has_one_channel = values.max(), values.shape[1] == 1
    if has_one_channel and np.array_equal(values, np.rint(values)):
        # As logits, 0 and 1 give the same labels at the default threshold.
        return OutputKind.LABELS if maximum > (0 if has_threshold else 1) else OutputKind.UNKNOWN
    if maximum > 1 or decide == "argmax":
        return OutputKind.LOGITS
    if not has_one_channel and decide is None and np.allclose(values.sum(1), 1, atol=0.02):
        is_one_hot = np.array_equal(values, np.rint(values))
        return OutputKind.UNKNOWN if is_one_hot else OutputKind.LOGITS
    return OutputKind.UNKNOWN if minimum == maximum == 0 else OutputKind.PROBABILITIES


class OutputCheck:
    """Wraps `submit`, and inspects its outputs until one shows what they are."""

    def __init__(self, submit: Submit, decide: str | None, has_threshold: bool) -> None:
        self.submit = submit
        self.decide = decide
        self.has_threshold = has_threshold
        self.is_finished = False

    def __call__(self, windows: Array) -> Callable[[], Array]:
        if self.is_finished:
            return self.submit(windows)
        output = self.submit(windows)()
        kind = classify_output(output, self.decide, self.has_threshold)
        self.is_finished = kind is not OutputKind.UNKNOWN
        if kind in (OutputKind.PROBABILITIES, OutputKind.LABELS):
            # The next call may reuse the memory of this output.
            output = output.copy()
            if self._is_confirmed(kind, windows):
                raise SlabwiseError(
                    "the model returns values between 0 and 1; pass sigmoid=True if they are"
                    " probabilities, or sigmoid=False if they are logits"
                    if kind is OutputKind.PROBABILITIES
                    else "the model returns integers, which look like labels; return its logits,"
                    " or pass sigmoid=False if these are logits"
                )
        return lambda: output

    def _is_confirmed(self, kind: OutputKind, windows: Array) -> bool:
        """Logits may look like `kind` by chance, but do not for an input of strong noise."""
        scale = 8 * max(1.0, float(np.abs(windows).max()))
        noise = np.random.default_rng(0).standard_normal(windows.shape, np.float32) * scale
        with np.errstate(all="ignore"):
            values = _to_float32(self.submit(noise)())
        values = values[np.isfinite(values)]
        if kind is OutputKind.LABELS:
            return np.array_equal(values, np.rint(values))
        return bool(((values >= 0) & (values <= 1)).all())
