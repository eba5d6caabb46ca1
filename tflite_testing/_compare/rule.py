"""What every rule of the verdict offers."""

import abc

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.results import OutputResult


class Rule(abc.ABC):
    """Judges one output over a stream of calls. Both arrays of a call have one shape and dtype."""

    name: str

    @abc.abstractmethod
    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        """Takes a call, and says how bad it is: above 1, it would fail by itself."""

    @abc.abstractmethod
    def conclude(self, blank: OutputResult) -> OutputResult:
        """The same output with its verdict, its summary and its figures."""

    def tolerance(self, call: Call, expected: np.ndarray) -> np.ndarray | None:
        """Each element's allowed error, if the rule has such a thing."""
        return None

    def places(self, expected: np.ndarray) -> np.ndarray | None:
        """Where a mismatch lies, if that is not everywhere. Ask after `conclude`."""
        return None

    def wrong(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
        """The places that fail, if the rule lets the reference's own noise excuse them."""
        return None
