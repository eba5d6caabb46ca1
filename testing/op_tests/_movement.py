"""Grids and inputs shared by the families of ops that move data."""

from collections.abc import Sequence
from typing import Any

from tflite_testing.op_test import Input, Parameters, grid

Cases = list[dict[str, Any]]
QUANTIZED = ["int8", "int16x8"]

# For known failures: the modes in which int8 is the old quantizer's work.
OLD_QUANTIZER = "default|with-flex|forward-compat"


def table(columns: str, *rows: Sequence[Any]) -> Cases:
    """One case a row, for parameters that must fit each other. `columns` names them, between spaces."""
    return [dict(zip(columns.split(), row, strict=True)) for row in rows]


def crossed(cases: Cases, **axes: Sequence[Any]) -> Cases:
    """Each case with every combination of the axes."""
    return [case | point for case in cases for point in grid(None, **axes)]


def varied(cases: Cases, **axes: Sequence[Any]) -> Cases:
    """Each case with each value of one axis at a time."""
    return [case | {name: value} for case in cases for name, values in axes.items() for value in values]


def operand(p: Parameters, shape: Sequence[int] | None = None, **options: Any) -> Input:
    """The data of a case, by those of the parameters shape, dtype, dynamic and resized that its set has."""
    options.setdefault("dynamic", getattr(p, "dynamic", None) or False)
    options.setdefault("resized", getattr(p, "resized", None))
    return Input(p.shape if shape is None else shape, getattr(p, "dtype", None), **options)


def setting(p: Parameters, values: Any) -> Input:
    """Integers that steer the op: a constant unless the case is `fed`, and of its `index_type` or int32."""
    return Input(dtype=getattr(p, "index_type", None) or "int32", values=values, constant=not getattr(p, "fed", None))


def is_exported(p: Parameters) -> bool:
    return bool(p.saved_model)
