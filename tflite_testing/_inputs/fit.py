"""Brings a user's array to the dtype that the model takes, where no value is harmed by it."""

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import dtype_name, is_inexact, numpy_dtype, string_array


def fit_dtype(array: np.ndarray, dtype: str, where: str) -> np.ndarray:
    """Floats may round, as float64 does to float32. Nothing may overflow, or lose a fraction or an imaginary part."""
    given, target = dtype_name(array), numpy_dtype(dtype)
    if given == dtype == "string":
        return string_array(array.flat, array.shape)
    if array.dtype == target:
        return array
    if given == "bfloat16":
        array = array.astype(np.float32)
    if dtype == "string" or array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and target.kind != "c"):
        raise RequestError(f"{where}: the values are {given}, and the model has {dtype}. Save them as {dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        fitted = array.astype(target)
        if is_inexact(dtype):
            harmed = np.isfinite(array) & ~np.isfinite(fitted)
        else:
            harmed = (fitted.astype(array.dtype) != array) | ((fitted < 0) != (array < 0))
    if harmed.any():
        raise RequestError(f"{where}: {array[harmed].flat[0]} does not fit {dtype}. Give values that do.")
    return fitted
