"""What a framework provides. Conversion, the reference, the audit, diagnosis and tuning know nothing more of it.

A reference as a list of nodes, each of which can run by itself. Diagnosis sees every framework in this form.
"""

import abc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._core.runner import Runner
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers, layers_in_name, main_layers


class NoGraph(RequestError):
    """The model cannot be run node by node. The message finishes the sentence "The first wrong op is unknown: ..."."""


class Edge(NamedTuple):
    """One output of one node. Edges sort in the order in which they are computed."""

    node: int
    output: int


@dataclass
class Node:
    """`run` raises InputsRejected. Without it, a node stands for a value from outside the graph."""

    name: str
    op: str
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    run: Callable[[list[Any]], list[Any]] | None = None
    reads_only_shapes: bool = False  # No change of its inputs' values reaches its outputs.


class Graph:
    """Nodes in running order, which take and return the framework's own tensors.

    `given` holds the values from outside the graph, other than the inputs. The defaults suit nodes on NumPy arrays.
    """

    title: str  # In the middle of a sentence.
    has_own_names = True  # The nodes' names are the user's, and not a converter's.
    nodes: list[Node]
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    given: dict[Edge, Any]

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        """Guesses, without values, which edges each result in a converted subgraph stands for. The latest is first.

        `inputs` gives the subgraph's tensor for each input of this graph. The default goes by the tensors' names.
        """
        by_name = {node.name: node.outputs for node in self.nodes}
        results = (tensor for op in model.ops(subgraph) for tensor in model.tensors_of(op, op.outputs))
        return {
            tensor.index: sorted(itertools.chain(*layers_in_name(tensor.name, by_name)), reverse=True)
            for tensor in results
        }

    def tensor(self, value: Any, like: Any = None) -> Any:
        """Turns an array into a tensor of the graph, with the type of the tensor `like`."""
        return value

    def array(self, tensor: Any) -> np.ndarray | None:
        """Turns a tensor of the graph into an array, or into None if it is a handle."""
        return tensor


class Source(Runner):
    """A loaded source model. Besides what a Runner needs, only `convert` is required."""

    @abc.abstractmethod
    def convert(self, options: ConversionOptions) -> bytes:
        """Converts to TFLite without quantization, keeping the signatures' names. Raises ConversionFailed."""

    def convert_quantized(
        self, options: ConversionOptions, data: CalibrationData, calibrated: dict[bytes, bytes]
    ) -> bytes:
        """Converts with the converter's own quantizer. It is called only if the framework `has_quantizer`.

        `calibrated` outlives the call. It may cache the calibrated float model, which the audit then reuses.
        """
        raise NotImplementedError

    def calibration_data(self, inputs: InputOptions) -> CalibrationData:
        """Returns the samples for each signature of the converted model."""
        return CalibrationData(self.signatures(), inputs, self)

    def graph_of(self, key: str) -> Graph:
        """Returns a signature as nodes, in which diagnosis finds the first wrong op."""
        raise NoGraph("the source does not show its inner tensors")

    def fused_layers(self, model: Flatbuffer) -> FusedLayers:
        """Maps the ops of a converted model to the source's layers. An op that is left out goes by its tensor."""
        return {}

    def layers(self, model: Flatbuffer) -> dict[Op, str]:
        """Returns the layer to name for each op of a converted model."""
        return main_layers(self.fused_layers(model))

    def known_bugs(self, *where: Any) -> list[str]:
        """Names the known converter bugs whose pattern the source holds at that place."""
        return []

    def extract(self, *what: Any) -> Any:
        """Returns a signature in a form that can be shrunk. With None, the converted file is shrunk instead."""
        return None


class Framework(abc.ABC):
    """A row of the table. It is sent to workers, and only `load` and `register_ops` may import the framework."""

    has_quantizer = False  # Its converter serves --quantization and stated ranges. Else `_quantize` does.

    @abc.abstractmethod
    def recognizes(self, model: Path | bytes) -> bool:
        """Says whether the model is this framework's, by its content. A path may be a folder."""

    def check(self, options: SourceOptions) -> None:  # noqa: B027
        """Refuses a wrong file early and installs what it needs, in the main process, where the user sees that."""

    @abc.abstractmethod
    def load(self, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
        """Loads the model in a worker. `conversion` is given only if `loads_anew_for` asks for it."""

    def loads_anew_for(self, options: SourceOptions, conversion: ConversionOptions) -> bool:
        """Says whether a conversion needs a copy of the source of its own, apart from the reference."""
        return False

    def register_ops(self, definitions: tuple[str, ...]) -> None:  # noqa: B027
        """Declares the ops of --custom_opdefs in the worker, before the model is loaded."""

    def conversion_notes(self, options: SourceOptions, conversion: ConversionOptions) -> Iterator[str]:
        """Yields a note for each part of the request that has no effect on this source."""
        if conversion.mode.forward_compatible:
            yield "forward-compat changed nothing: it applies to TensorFlow sources only."
        given = {
            "--custom_opdefs": conversion.custom_opdefs,
            "--experimental_select_user_tf_ops": conversion.select_user_tf_ops,
            "--experimental_new_quantizer=false": not conversion.mlir_quantizer,
        }
        yield from (f"{flag} has no effect: it applies to TensorFlow sources only." for flag in given if given[flag])

    def summarize(self, log: str) -> str:
        """Shortens the converter's errors to a few lines."""
        return first_errors(log)
