"""The interface of a model that is loaded in its framework's own Python. Only arrays and plain data cross it."""

import abc
import importlib
import importlib.util
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.runner import MAX_THRESHOLD_SIZE, Traits, as_rows
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._frameworks.external.saved_node import SavedNode
from tflite_testing._options.table import SourceOptions

if TYPE_CHECKING:
    from tflite_testing._frameworks.external.piece import Piece

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Toolchain:
    """The packages that run and convert the models of one framework.

    Attributes:
      title: The framework's name, for messages.
      runtime: The name of the pinned runtime that has the packages.
      suffix: The suffix by which the Bazel rules tell the framework's files.
      modules: The modules that run a model, and last the converter.
      requirements: What to give `pip install` for those.
      opener: The module whose function `load` returns a Program for the SourceOptions.
      keeps_layouts: The converter moves the channels of an input or output only when it is asked to.
    """

    title: str
    runtime: str
    suffix: str
    modules: tuple[str, ...]
    requirements: str
    opener: str
    keeps_layouts: bool = False

    @property
    def converter(self) -> str:
        """The converter's package."""
        return self.modules[-1].replace("_", "-")


@dataclass(frozen=True)
class Description:
    """What a model file says about itself.

    Attributes:
      signature: The inputs and outputs with the model's own types. Aliases are the names that its converter gives them.
      example: A valid sample, if the file has one.
      shapes: Input shapes that keep the bounds of the dynamic sizes and the ties between them, the most usual first.
      random_nodes: By output name, descriptions of the random ops that the output depends on.
    """

    signature: Signature
    versions: dict[str, str]
    traits: Traits = field(default_factory=Traits)
    example: Tensors | None = None
    shapes: tuple[Shapes, ...] = ()
    random_nodes: dict[str, list[str]] = field(default_factory=dict)


class StepOutput(NamedTuple):
    """One output of one step."""

    step: int
    output: int = 0


@dataclass(frozen=True)
class Step:
    """One op that depends on the inputs or the state. Its constant operands stay inside the program.

    Attributes:
      layer: The user's name for it: a module's path, or a node's name. Several steps may share one.
      op: The op's type, as the framework names it.
      origin: Where the user can find it, such as "modeling_bert.py:337".
      outputs: How many tensors it gives.
      only_reshapes: Its output has the elements of its first input, in the same order.
      reads_only_shapes: Its outputs do not depend on its inputs' values.
    """

    layer: str
    op: str
    inputs: tuple[StepOutput, ...] = ()
    origin: str = ""
    outputs: int = 1
    only_reshapes: bool = False
    reads_only_shapes: bool = False


@dataclass(frozen=True)
class Steps:
    """A program as steps in execution order. The steps of `inputs`, `state` and `constants` are never run.

    `state` has each variable's step and first value, and `updates` its value after a call. `constants` has the
    outputs that depend on no input.
    """

    steps: list[Step]
    inputs: dict[str, StepOutput]
    outputs: dict[str, StepOutput]
    constants: dict[StepOutput, np.ndarray] = field(default_factory=dict)
    state: dict[str, tuple[StepOutput, np.ndarray]] = field(default_factory=dict)
    updates: dict[str, StepOutput] = field(default_factory=dict)


class Program(abc.ABC):
    """A loaded model with one signature. Inputs arrive with the types of its description."""

    @abc.abstractmethod
    def describe(self) -> Description: ...

    @abc.abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Runs the model once. Raises InputsRejected if it fails."""

    def reset(self) -> None:  # noqa: B027
        """Restores the state that the model had right after loading."""

    @abc.abstractmethod
    def convert(self, wanted: Signature, channels_last: Collection[str] | None) -> bytes:
        """Converts the model to float TFLite, or raises ConversionFailed.

        `wanted` is the signature with any sizes that the user fixed, and with only the outputs to keep. Exactly the
        inputs and outputs in `channels_last` get that layout. None leaves it to a converter without `keeps_layouts`.
        """

    def without_rounding(self) -> "Program":
        """Returns a copy that rounds no activation, and converts to a float model. Raises RequestError if it cannot."""
        raise RequestError("The source cannot be run without rounding its activations.")

    @abc.abstractmethod
    def steps(self) -> Steps:
        """Returns the model as steps, for diagnosis. Raises RequestError, with a lower-case clause, if it cannot."""

    @abc.abstractmethod
    def run_step(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        """Runs one of the steps. Raises InputsRejected if it fails."""

    def saved_nodes(self) -> list[SavedNode]:
        """Returns the model's ops as its file has them, in which the patterns of known bugs are looked for."""
        return []

    def thresholds(self) -> list[np.ndarray]:
        """Returns the constants that the model compares with, or clamps to."""
        return []

    def piece(self) -> "Piece":
        """Returns the model as ops that `shrink` can edit. Raises RequestError if it cannot."""
        raise RequestError("the model cannot be split into ops")

    @abc.abstractmethod
    def weights(self) -> Tensors:
        """Returns the model's constant tensors by name, without copying them."""

    @abc.abstractmethod
    def with_weights(self, weights: Tensors) -> "Program":
        """Returns a freshly reset copy in which some of those tensors have other values. It is only run."""


# What a source calls in the framework's Python. They are here because that Python cannot import the source's module.


def missing_modules(names: Collection[str]) -> list[str]:
    return [name for name in names if not importlib.util.find_spec(name)]


def call_by_name(module: str, function: str, *arguments: Any) -> Any:
    """Calls a function of a module that imports its framework, which the caller's own process must not import."""
    return getattr(importlib.import_module(module), function)(*arguments)


def open_program(module: str, options: SourceOptions) -> Program:
    """Loads a model with the function `load` of a module, which may import its framework."""
    return importlib.import_module(module).load(options)


def run(program: Program, inputs: Tensors) -> Tensors:
    return program.run(inputs)


def run_step(program: Program, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
    return program.run_step(index, operands)


def without_rounding(program: Program) -> Program:
    return program.without_rounding()


def thresholds(program: Program) -> tuple[float, ...]:
    small = (
        values for values in program.thresholds() if values.size <= MAX_THRESHOLD_SIZE and values.dtype.kind in "fiu"
    )
    return tuple(dict.fromkeys(value for values in small for value in values.ravel().tolist()))


def float_weights(program: Program) -> Tensors:
    return {name: values for name, values in program.weights().items() if values.dtype.kind == "f"}


def with_weights(program: Program, weights: Tensors) -> Program:
    return program.with_weights(weights)


def weights_with_rows(program: Program, rows: int, row_shape: tuple[int, ...]) -> list[np.ndarray]:
    shaped = ((values, as_rows(values.shape, rows, row_shape)) for values in program.weights().values())
    return [values.reshape(shape) for values, shape in shaped if shape]
