"""The interfaces that a framework implements: Framework, Source and Graph.

Conversion, the reference, the audit, diagnosis and tuning use a framework only through these.
"""

import abc
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers, layers_in_name, main_layers

if TYPE_CHECKING:
    from tflite_testing._known_bugs.known_bug import ObservedFailure

VARIABLE = "variable "
"""The prefix of a variable's name among the inputs and outputs of a graph with explicit state."""


class NoGraph(RequestError):
    """The model cannot be run node by node. The message is a lower-case clause that says why."""


class Edge(NamedTuple):
    """One output of one node. Edges sort in the order in which they are computed."""

    node: int
    output: int


@dataclass(frozen=True)
class ControlFlow:
    """The graphs that a node calls, whose inputs and outputs are named by their positions, from "0".

    `graph` builds one by its number. A loop has its condition and then its body. A conditional's first operand is the
    number of the branch that gets the other operands, so 0 is "else". `operands` takes the values of the node's inputs,
    and returns all its operands in order, including constants.
    """

    kind: Literal["loop", "conditional", "call"]
    graph: Callable[[int], "Graph"]
    operands: Callable[[list[Any]], list[Any]] = list


@dataclass
class Node:
    """One op of a graph.

    `run` computes the outputs from the inputs, and raises InputsRejected if it cannot. A node without `run` stands for
    a value from outside the graph.
    """

    name: str
    op: str
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    run: Callable[[list[Any]], list[Any]] | None = None
    reads_only_shapes: bool = False  # Its outputs do not depend on its inputs' values.
    flow: ControlFlow | None = None
    origin: str = ""  # Where the user can find it, such as a line of code.


class Graph:
    """One signature of a reference, as nodes in execution order that diagnosis can run one at a time.

    The nodes take and return the framework's own tensors. The default methods suit nodes that work on NumPy arrays.
    `given` holds the values that come from outside the graph, other than the inputs.
    """

    title: str  # What messages call the graph, in the middle of a sentence.
    has_own_names = True  # The node names come from the user's model, not from a converter.
    has_other_layouts = False  # A converted model may hold one of its tensors with the axes in another order.
    nodes: list[Node]
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    given: dict[Edge, Any]
    state: dict[str, np.ndarray]  # Only with explicit state: each variable's first value, by its name as an input.

    def in_form_of(self, link: Link) -> "Graph":
        """Returns this graph with the types and layouts that a converted model has for its inputs and outputs."""
        return self

    def with_explicit_state(self) -> "Graph":
        """Returns this graph with each variable that the model changes as an input and an output, or raises NoGraph."""
        raise NoGraph("the source does not expose its variables")

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        """Guesses which edges of this graph each op output in a converted subgraph corresponds to, without running it.

        `inputs` maps each input of this graph to its tensor index in the subgraph. The result maps tensor indices to
        edges, with the last computed edge first. The default implementation matches names.
        """
        by_name = {node.name: node.outputs for node in self.nodes}
        results = (tensor for op in model.ops(subgraph) for tensor in model.tensors_of(op, op.outputs))
        return {
            tensor.index: sorted(itertools.chain(*layers_in_name(tensor.name, by_name)), reverse=True)
            for tensor in results
        }

    def tensor(self, value: Any, like: Any = None) -> Any:
        """Converts an array to the framework's tensor, with the dtype of the tensor `like` if that is given."""
        return value

    def array(self, tensor: Any) -> np.ndarray | None:
        """Converts the framework's tensor to an array. Returns None for a handle, which has no values."""
        return tensor


class Source(Runner):
    """A loaded source model. A subclass must implement `convert` and the abstract methods of Runner."""

    @abc.abstractmethod
    def convert(self, options: ConversionOptions) -> bytes:
        """Converts the model to TFLite without quantization, with an interface that `bind` pairs with its signatures.

        Raises ConversionFailed if the converter fails.
        """

    def convert_quantized(
        self, options: ConversionOptions, data: CalibrationData, calibrated: dict[bytes, bytes]
    ) -> bytes:
        """Converts the model to TFLite and quantizes it with the converter's own quantizer.

        It is called only if `Framework.has_quantizer` is set. The caller keeps `calibrated` between calls, so this
        method may cache the calibrated float model there. The audit then reuses that model.
        """
        raise NotImplementedError

    def calibration_data(self, inputs: InputOptions) -> CalibrationData:
        """Returns the representative dataset for each signature of the converted model."""
        return CalibrationData(self.signatures(), inputs, self)

    def without_rounding(self) -> "Source | None":
        """Returns a copy that does not round its activations, as FakeQuant nodes do, or None if there can be none."""
        return None

    def graph_of(self, key: str) -> Graph:
        """Returns the signature `key` as a graph in which diagnosis can find the first wrong op, or raises NoGraph."""
        raise NoGraph("the source does not expose its intermediate tensors")

    def fused_layers(self, model: Flatbuffer) -> FusedLayers:
        """Maps each op of a converted model to the source layers that it computes.

        An op may be left out. It is then named after its output tensor.
        """
        return {}

    def layers(self, model: Flatbuffer) -> dict[Op, str]:
        """Maps each op of a converted model to the one source layer that messages should name for it."""
        return main_layers(self.fused_layers(model))

    def origins(self, model: Flatbuffer) -> dict[Op, str]:
        """Maps ops of a converted model to where the user can find their layers, such as a line of code."""
        return {}

    def known_bugs(
        self,
        failure: "ObservedFailure",
        model: Flatbuffer | None = None,
        ops: Collection[Op] = (),
        layers: Collection[str] = (),
    ) -> list[str]:
        """Returns the names of the known converter bugs whose pattern occurs in the source near a failure.

        `ops` are the failing ops of `model`, and `layers` their layers. Without them, the whole source is searched.
        """
        return []

    def extract(self, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]) -> Any:
        """Returns what computes `outputs` as a ShrinkCandidate, or None if the TFLite file must be shrunk instead."""
        return None


class Framework(abc.ABC):
    """Recognizes and loads the models of one framework.

    An instance is sent to workers. Only `load` and `register_ops`, which run there, may import the framework.
    """

    has_quantizer = False  # Its converter handles --quantization and stated ranges. If not, `_quantize` quantizes.

    @abc.abstractmethod
    def recognizes(self, model: Path | bytes) -> bool:
        """Says whether a model belongs to this framework, going by its content. A path may be a folder."""

    def converter(self) -> str:
        """Returns the package whose known bugs a model of this framework may have, besides those of the runtimes."""
        return "tensorflow"

    def check(self, options: SourceOptions) -> None:  # noqa: B027
        """Raises RequestError for an unusable model file, and installs any package that loading the file needs.

        It runs in the main process, so that the user sees a download.
        """

    @abc.abstractmethod
    def load(self, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
        """Loads the model, in a worker. `conversion` is passed only if `needs_reload_for` is true for it."""

    def needs_reload_for(self, options: SourceOptions, conversion: ConversionOptions) -> bool:
        """Says whether a conversion needs its own copy of the source, loaded separately from the reference."""
        return False

    def register_ops(self, definitions: tuple[str, ...]) -> None:  # noqa: B027
        """Declares the ops of --custom_opdefs in the worker, before the model is loaded."""

    def conversion_notes(self, options: SourceOptions, conversion: ConversionOptions) -> Iterator[str]:
        """Yields a note for each conversion option that has no effect on this source."""
        if conversion.mode.forward_compatible:
            yield "forward-compat changed nothing: it applies to TensorFlow sources only."
        tensorflow_flags = {
            "--custom_opdefs": conversion.custom_opdefs,
            "--experimental_select_user_tf_ops": conversion.select_user_tf_ops,
            "--experimental_new_quantizer=false": not conversion.mlir_quantizer,
        }
        for flag, is_set in tensorflow_flags.items():
            if is_set:
                yield f"{flag} has no effect: it applies to TensorFlow sources only."

    def summarize(self, log: str) -> str:
        """Shortens the converter's log to a few lines that describe its errors."""
        return first_errors(log)
