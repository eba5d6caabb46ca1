"""Writes standard JSON that every parser reads, with one small record on each line."""

import json
import math
from typing import Any

import numpy as np

_WIDTH = 240


def plain(value: Any) -> Any:
    """Converts a value to JSON's types, recursively. NaN and infinities become "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def dumps(value: Any, indent: str = "") -> str:
    """Formats a result of `plain` as JSON. The text is ASCII, so that any terminal can show it."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    is_flat = not any(isinstance(item, dict | list) for item in items)
    if is_flat or not any(map(_is_list_of_dicts, (value, *items))):
        line = json.dumps(value, allow_nan=False)
        if is_flat or len(line) <= _WIDTH:
            return line
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + dumps(item, inner) for item in value) + f"\n{indent}]"
    rows = (f"{inner}{json.dumps(key)}: {dumps(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
