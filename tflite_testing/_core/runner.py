"""The interface of any reference that computes outputs: a source model, a TFLite model or a Python function."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflite_testing._core.tensors import Signature, Tensors

Run = Callable[[str, Tensors], Tensors]
"""Takes a signature's key and its inputs, and returns its outputs."""

Perturbation = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Traits:
    """What a signature does besides computing outputs from inputs. The tuples list op types."""

    stateful: bool = False
    random_ops: tuple[str, ...] = ()
    file_ops: tuple[str, ...] = ()
    lookup_ops: tuple[str, ...] = ()
    rounds: bool = False  # It quantizes some of its weights or results.
    variables: tuple[str, ...] = ()  # The names of what a call updates and an output depends on, if they are known.


MAX_THRESHOLD_SIZE = 256  # A larger constant is a weight, and not a threshold or a scale for each feature.


@dataclass(frozen=True)
class SpecialValues:
    """The constants at which a signature changes its behaviour. A test tries those that its conversion has lost.

    `thresholds` are the numbers that it compares anything with, or clamps it to: ints if that is an integer, and floats
    otherwise. `vocabulary` has the key and the value of each entry of its hash tables, and each word that it compares
    a string with, with the value None.
    """

    thresholds: tuple[float, ...] = ()
    vocabulary: tuple[tuple[bytes | int, object], ...] = ()


class ExpectedRange(NamedTuple):
    """The range of values that a model expects in an input. Each bound has one number, or one for each channel."""

    low: list[float]
    high: list[float]
    why: str


def as_rows(shape: tuple[int, ...], rows: int, row_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns a shape without any leading 1 if that has at least `rows` rows of `row_shape`, or else None."""
    shape = shape[1:] if shape[:1] == (1,) and len(shape) > len(row_shape) + 1 else shape
    return shape if shape[:1] >= (rows,) and shape[1:] == row_shape else None


class Runner(abc.ABC):
    """Runs a reference inside a worker. Its tensors contain real values, never quantized ones.

    Only `signatures` and `run` are required. The defaults describe a stateless model that cannot be inspected.
    """

    title = "The reference"  # For messages. A source gives its framework's name.

    @abc.abstractmethod
    def signatures(self) -> dict[str, Signature]:
        """Returns the signatures to test, by key."""

    @abc.abstractmethod
    def run(self, key: str, inputs: Tensors) -> Tensors:
        """Runs the signature `key` once, and returns its outputs.

        Raises InputsRejected if other inputs might work, and RequestError for any other failure.
        """

    def reset(self) -> None:  # noqa: B027
        """Restores the state that the model had right after loading."""

    def traits(self, key: str) -> Traits:
        """Returns whether the signature `key` has state, or uses random numbers, files, lookups or quantization."""
        return Traits()

    def versions(self) -> dict[str, str]:
        """Returns the version of each framework that computes the outputs, for the report."""
        return {}

    def may_be_random(self, key: str) -> bool:
        """Returns whether every sample must be run twice to rule out random outputs."""
        return bool(self.traits(key).random_ops)

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        """Returns, by output name, descriptions of the random ops that the output depends on."""
        return {}

    def expected_ranges(self, key: str, sample: Tensors) -> dict[str, ExpectedRange]:
        """Returns the ranges that the model implies for its float inputs, for example through its preprocessing."""
        return {}

    def example(self, key: str) -> Tensors | None:
        """Returns a valid sample that was saved with the model, if there is one."""
        return None

    def valid_shapes(self, key: str) -> Iterable[dict[str, tuple[int, ...]]]:
        """Yields input shapes that keep the bounds and ties of the dynamic sizes, if the model states any."""
        return ()

    def special_values(self, key: str) -> SpecialValues:
        """Returns the thresholds and words of the signature `key`, as far as the runner can read them."""
        return SpecialValues()

    def weights_with_rows(self, rows: int, row_shape: tuple[int, ...]) -> Iterable[np.ndarray]:
        """Yields the weights that have at least that many rows of that shape, as far as the runner can read them.

        A leading axis of size 1 is dropped, as `as_rows` does.
        """
        return ()

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        """Returns a `run` function for a freshly reset model whose float weights `perturb` has changed.

        Weights that the runner cannot access stay as they are.
        """
        self.reset()
        return self.run
