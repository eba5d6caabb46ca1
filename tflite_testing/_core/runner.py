"""The interface of any reference that computes its outputs: a source model, a TFLite model or a Python function."""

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
    """What a signature does besides computing outputs from inputs. Ops are named by type."""

    stateful: bool = False
    random_ops: tuple[str, ...] = ()
    file_ops: tuple[str, ...] = ()
    lookup_ops: tuple[str, ...] = ()
    rounds: bool = False  # It quantizes some of its weights or results.


class ExpectedRange(NamedTuple):
    """The values that a model expects in an input. Each bound is one number, or one for each channel."""

    low: list[float]
    high: list[float]
    why: str


class Runner(abc.ABC):
    """Runs a reference, inside a worker. Tensors hold real values, never quantized ones.

    Only `signatures` and `run` are required. The defaults describe a stateless model whose insides are hidden.
    """

    title = "The reference"  # For messages. A source gives its framework's name.

    @abc.abstractmethod
    def signatures(self) -> dict[str, Signature]:
        """Returns the signatures to test, by key."""

    @abc.abstractmethod
    def run(self, key: str, inputs: Tensors) -> Tensors:
        """Makes one call. Raises InputsRejected if other inputs might work, and else RequestError."""

    def reset(self) -> None:  # noqa: B027
        """Returns to the state after loading."""

    def traits(self, key: str) -> Traits:
        return Traits()

    def versions(self) -> dict[str, str]:
        """Returns the release of each framework that computes the outputs, for the report."""
        return {}

    def may_be_random(self, key: str) -> bool:
        """Says whether every sample must be run twice to rule out randomness."""
        return bool(self.traits(key).random_ops)

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        """Describes the random ops behind each output."""
        return {}

    def expected_ranges(self, key: str, sample: Tensors) -> dict[str, ExpectedRange]:
        """Returns the ranges that the model itself implies for its float inputs, as by its preprocessing."""
        return {}

    def missed_lookups(self, key: str, samples: Iterable[Tensors]) -> tuple[str, ...]:
        """Names the table lookups that found no key of any sample."""
        return ()

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        """Returns `run` for a freshly reset model, in which `perturb` has changed the float weights within reach."""
        self.reset()
        return self.run
