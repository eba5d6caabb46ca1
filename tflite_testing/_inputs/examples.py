"""Infers what each input takes from the example that a model was exported with.

An example is often a dummy, such as `torch.randn` or `torch.zeros`. So it ranks below the model's tables and its
calibration, and a constant one says nothing, unless it is a mask that hides nothing.
"""

import numpy as np

from tflite_testing._core.tensors import Tensors, dtype_name, is_integer
from tflite_testing._inputs.ranges import Guess

_REASON = "like the model's example"
_MIN_VALUES = 4  # Fewer do not show a range.
_HIDDEN = -1e4  # An additive mask hides a position with this or less.


def guesses_from_example(example: Tensors) -> dict[str, Guess]:
    """Returns a range for each input whose example shows one."""
    guesses = {name: _guess(name, value) for name, value in example.items() if value.size}
    return {name: guess for name, guess in guesses.items() if guess}


def _guess(name: str, value: np.ndarray) -> Guess | None:
    dtype = dtype_name(value)
    if not is_integer(dtype) and "float" not in dtype:
        return None
    values = value.astype(np.float64)
    distinct = set(np.unique(values)[:3].tolist())
    is_full_mask = distinct == {1} and "mask" in name.lower()  # Ones are also the usual dummy for ids.
    if value.size >= _MIN_VALUES and (distinct == {0, 1} or is_full_mask):
        return Guess([0], [1], _REASON, pattern="mask")
    if is_integer(dtype):
        low, high = values.min(), values.max()
        return Guess([min(low, 1)], [max(high, 0)], _REASON, pattern="whole") if low < high else None
    if len(distinct) == 2 and min(distinct) <= _HIDDEN and max(distinct) == 0:
        return Guess([0], [0], _REASON, values=[0, 0, 0, min(distinct)])
    values = values[np.isfinite(values)]
    if values.size < _MIN_VALUES or not values.std():
        return None
    # Uniform values on this range have the example's mean and variance. Its own extremes would give far more.
    mean, reach = values.mean(), np.sqrt(3) * values.std()
    low, high = max(mean - reach, values.min()), min(mean + reach, values.max())
    digits = 2 - int(np.floor(np.log10(high - low)))
    return Guess([round(float(low), digits) + 0.0], [round(float(high), digits)], _REASON)
