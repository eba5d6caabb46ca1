"""Grids and inputs shared by the families of ops that move data."""

from collections.abc import Sequence
from typing import Any

from tflite_testing.op_test import Input, Parameters, grid

Cases = list[dict[str, Any]]
QUANTIZED = ["int8", "int16x8"]

# For known failures: the conversion modes that quantize int8 cases with the old quantizer.
OLD_QUANTIZER = "default|with-flex|forward-compat"


def table(columns: str, *rows: Sequence[Any]) -> Cases:
    """Returns one case per row, for parameters that must fit each other. `columns` has their names, space-separated."""
    return [dict(zip(columns.split(), row, strict=True)) for row in rows]


def crossed(cases: Cases, **axes: Sequence[Any]) -> Cases:
    """Returns each case combined with every combination of the axes' values."""
    return [case | point for case in cases for point in grid(None, **axes)]


def varied(cases: Cases, **axes: Sequence[Any]) -> Cases:
    """Returns each case combined with each value of each axis, one axis at a time."""
    return [case | {name: value} for case in cases for name, values in axes.items() for value in values]


def operand(p: Parameters, shape: Sequence[int] | None = None, **options: Any) -> Input:
    """Returns the case's data input, from whichever of the parameters shape, dtype, dynamic and resized its set has."""
    options.setdefault("dynamic", getattr(p, "dynamic", None) or False)
    options.setdefault("resized", getattr(p, "resized", None))
    return Input(p.shape if shape is None else shape, getattr(p, "dtype", None), **options)


def setting(p: Parameters, values: Any) -> Input:
    """Returns an integer input that configures the op, such as its axes or paddings.

    It is constant unless the case has `fed`, and its type is the case's `index_type`, or else int32.
    """
    return Input(dtype=getattr(p, "index_type", None) or "int32", values=values, constant=not getattr(p, "fed", None))


def is_exported(p: Parameters) -> bool:
    return bool(p.saved_model)
