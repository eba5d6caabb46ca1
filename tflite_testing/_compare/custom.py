"""A user's own verdict: a function that gets both sides' outputs of each call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflite_testing._compare.values import structure_difference
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.tensors import Tensors


class CustomComparator:
    """The function is `compare(expected, actual)`, on dicts of arrays. It gives a bool, or a bool and a message.

    `(None, message)` says that the call had nothing to compare.
    """

    def __init__(self, function: Callable[[Tensors, Tensors], Any], name: str) -> None:
        self._function = function
        self.name = name
        self.calls = self._failures = 0
        self._message: Statement = ""
        self.first_failure: Call | None = None

    def add(self, call: Call, expected: Tensors, actual: Tensors, only_for_nan: bool) -> None:
        """With `only_for_nan` the function is not asked, and the outputs need only be finite."""
        holds: bool | None = False
        message: Statement
        if wrong := {name: how for name in expected if (how := structure_difference(expected[name], actual[name]))}:
            name, how = next(iter(wrong.items()))
            message = Fact("compare_not_called", output=name, difference=how)
        else:
            holds, message = _stays_finite(expected, actual) if only_for_nan else self._ask(expected, actual)
        if holds is None:
            self._message = self._message or message
            return
        self.calls += 1
        self._failures += not holds
        if self.first_failure is None and (not holds or self.calls == 1):
            self._message = message
            self.first_failure = None if holds else call

    def summary(self) -> Fact:
        return Fact("compare_result", function=self.name, rejected=self._failures, calls=self.calls, said=self._message)

    def _ask(self, expected: Tensors, actual: Tensors) -> tuple[bool | None, str]:
        try:
            # Copies, so that the function may sort them in place.
            answer = self._function(
                *({name: array.copy() for name, array in side.items()} for side in (expected, actual))
            )
        except AssertionError as error:  # What numpy.testing raises.
            return False, " ".join(str(error).split())
        except Exception as error:
            raise RequestError(f"compare: {self.name} raised {type(error).__name__}: {error}") from None
        holds, message = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
        if holds is None and isinstance(answer, tuple):
            return None, str(message)
        if not isinstance(holds, bool | np.bool_):
            raise RequestError(f"compare: {self.name} returned {answer!r:.80}. Return a bool, or a bool and a message.")
        return bool(holds), str(message or "")


def _stays_finite(expected: Tensors, actual: Tensors) -> tuple[bool | None, Statement]:
    for name, values in actual.items():
        if values.dtype.kind in "fc" and np.isfinite(expected[name]).all() and not np.isfinite(values).all():
            return False, Fact("holds_nonfinite", output=name)
    return None, ""
