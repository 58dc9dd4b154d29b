"""A model that runs on the backends of slabwise."""

import os
from typing import Any

from . import _native
from ._keywords import StrPath, format_keywords


class Model:
    """An ONNX file, an nnU-Net model directory, a MONAI bundle or a built-in name, loaded once.

    `options` are the recipe and device options, as in ``window=96, device="cpu"``. A call that
    overrides the recipe recompiles the loaded weights, unless the previous call had the same
    overrides.
    """

    def __init__(self, path: StrPath, **options: Any) -> None:
        self._path = os.path.abspath(path) if os.path.exists(path) else os.fspath(path)
        self._options = options
        self._native_model = _native.Model(self._path, format_keywords(options))

    @property
    def classes(self) -> list[str]:
        """The name of each label, starting with the background."""
        return self._native_model.classes

    @property
    def device(self) -> str:
        """The device and backend that run the network."""
        return self._native_model.device

    def __repr__(self) -> str:
        return f"slabwise.Model({self._path!r}) on {self.device}"

    def __getstate__(self) -> tuple[str, dict[str, Any], str]:
        return self._path, self._options, self._native_model.fingerprint

    def __setstate__(self, state: tuple[str, dict[str, Any], str]) -> None:
        Model.__init__(self, state[0], **state[1])
        self._check_fingerprint(*state[2:])

    def _check_fingerprint(self, expected: str | None = None) -> None:
        """A copy in another process reads the files again, and must get the same model."""
        if expected not in (None, self._native_model.fingerprint):
            raise _native.SlabwiseError(
                f"{self._path} has changed since the Model was loaded; create a new Model"
            )
