"""Compares outputs with the user's own `compare` function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._compare.values import structure_difference
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.tensors import Tensors


class CustomComparator:
    """Passes each call's outputs to the user's function, and counts the calls that it rejects.

    The function is `compare(expected, actual)`, on dicts of arrays. It returns a bool, or a bool and a message. `(None,
    message)` means that the call had nothing to compare.
    """

    def __init__(self, function: Callable[[Tensors, Tensors], Any], name: str) -> None:
        self._function = function
        self.name = name
        self.calls = self._failures = 0
        self._message: Statement = ""
        self.first_failure: Call | None = None

    def add(self, call: Call, expected: Tensors, actual: Tensors, only_for_nan: bool) -> None:
        """Compares one call. With `only_for_nan`, it skips the function, and only checks for new NaN or infinities."""
        passed: bool | None = False
        message: Statement
        differences = {name: structure_difference(expected[name], actual[name]) for name in expected}
        if malformed := [name for name, difference in differences.items() if difference]:
            message = Fact("compare_not_called", output=malformed[0], difference=differences[malformed[0]])
        else:
            passed, message = _check_finite(expected, actual) if only_for_nan else self._call_function(expected, actual)
        if passed is None:
            self._message = self._message or message
            return
        self.calls += 1
        self._failures += not passed
        if self.first_failure is None and (not passed or self.calls == 1):
            self._message = message
            self.first_failure = None if passed else call

    def summary(self) -> Fact:
        return Fact("compare_result", function=self.name, rejected=self._failures, calls=self.calls, said=self._message)

    def _call_function(self, expected: Tensors, actual: Tensors) -> tuple[bool | None, str]:
        try:
            # Copies, so that the function may sort them in place.
            answer = self._function(
                *({name: array.copy() for name, array in side.items()} for side in (expected, actual))
            )
        except AssertionError as error:  # What numpy.testing raises.
            return False, " ".join(str(error).split())
        except Exception as error:
            raise RequestError(f"compare: {self.name} raised {type(error).__name__}: {error}") from None
        passed, message = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
        if passed is None and isinstance(answer, tuple):
            return None, str(message)
        if not isinstance(passed, bool | np.bool_):
            raise RequestError(f"compare: {self.name} returned {answer!r:.80}. Return a bool, or a bool and a message.")
        return bool(passed), str(message or "")


def _check_finite(expected: Tensors, actual: Tensors) -> tuple[bool | None, Statement]:
    """Rejects a call with NaN or infinity in an output whose reference is finite. Other calls compare nothing."""
    for name, values in actual.items():
        if values.dtype.kind in "fc" and np.isfinite(expected[name]).all() and not np.isfinite(values).all():
            return False, Fact("holds_nonfinite", output=name)
    return None, ""
