"""Formats keyword arguments as text, which Rust parses exactly as it parses flag values."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._native import SlabwiseError

StrPath = str | os.PathLike[str]


def _format_value(value: Any, separator: str = ",") -> str:
    """A list inside a list or a mapping is a union of labels, and is joined with "+"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        value = [f"{key}={_format_value(item, '+')}" for key, item in value.items()]
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = [_format_value(item, "+") for item in value]
        if invalid_item := next((item for item in items if "," in item), None):
            raise SlabwiseError(
                f"the list item {invalid_item!r} contains a comma; "
                "use another name, or the label of the class"
            )
        return separator.join(items)
    return str(value)


def format_keywords(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns (name, text) pairs. An option that is None or empty keeps its default."""
    return [
        (name, text)
        for name, value in options.items()
        if value is not None and (text := _format_value(value))
    ]
