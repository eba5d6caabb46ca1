"""Calls a model of which nothing is known but its signatures."""

import itertools
from collections.abc import Iterator

import numpy as np

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.tensors import Tensors, TensorSpec, numpy_dtype
from tflite_testing._devices.protocol import LoadedModel

_LARGER_SIZE = 64  # Of a dynamic dimension, where 1 is smaller than a filter.
_MOST_MIXED = 3  # Inputs. Each doubles the calls.


def call_somehow(loaded: LoadedModel, key: str) -> None:
    """With one set of inputs after another, until a call succeeds. Raises the first failure if none does."""
    failures: list[Exception] = []
    for inputs in _made_up(loaded.signatures[key].inputs, loaded.device.resizes):
        try:
            if failures:
                loaded.reset()
            loaded.invoke(key, inputs)
            return
        except (ModelError, Crash) as failure:
            failures.append(failure)
            if isinstance(failure, Crash) and failure.timed_out:
                break
    raise failures[0]


def _made_up(specs: dict[str, TensorSpec], may_resize: bool) -> Iterator[Tensors]:
    """Ones are valid as sizes and divisors, and zeros as indices, so integer inputs get each mix of the two.

    A dynamic batch is always 1.
    """
    is_open = any(None in (spec.shape or ())[1:] or spec.shape == (None,) for spec in specs.values())
    integers = [name for name, spec in specs.items() if spec.dtype in ("int32", "int64")][:_MOST_MIXED]
    mixes = [mix for count in range(1, len(integers) + 1) for mix in itertools.combinations(integers, count)]
    for size in (1, _LARGER_SIZE) if may_resize and is_open else (1,):
        for zeros in dict.fromkeys(((), tuple(specs), *mixes)):
            yield {name: _filled(spec, size, int(name not in zeros)) for name, spec in specs.items()}


def _filled(spec: TensorSpec, size: int, value: int) -> np.ndarray:
    axes = spec.shape or ()
    shape = [(size if axis or len(axes) == 1 else 1) if one is None else one for axis, one in enumerate(axes)]
    if spec.dtype == "string":
        return np.full(shape, b"%d" % value, object)
    try:
        return np.full(shape, value, numpy_dtype(spec.dtype))
    except (TypeError, ValueError, AttributeError):
        raise ModelError("run", f"No value can be made for the input {spec.name}, {spec.describe()}.") from None
