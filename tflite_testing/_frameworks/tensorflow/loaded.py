"""Makes a runnable TensorFlow graph a Source, by adding conversion, diagnosis and shrinking.

The modules that only a failing test needs are imported on first use.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.runner import SpecialValues, as_rows
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks import protocol
from tflite_testing._frameworks.protocol import Graph
from tflite_testing._frameworks.tensorflow import conversion
from tflite_testing._frameworks.tensorflow.graph_walk import all_nodes, source_layers
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import Endpoint, RunnableGraph, Setup
from tflite_testing._frameworks.tensorflow.special_values import special_values
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers

if TYPE_CHECKING:
    from tflite_testing._known_bugs.known_bug import ObservedFailure


class LoadedSource(RunnableGraph, protocol.Source):
    """The base class of the sources in each TensorFlow format. `options` are those that it was loaded with."""

    def __init__(self, graph_def: Any, endpoints: dict[str, Endpoint], setup: Setup, options: SourceOptions) -> None:
        super().__init__(graph_def, endpoints, setup)
        self._options = options

    def convert(self, options: ConversionOptions) -> bytes:
        return conversion.convert(self, self._options, options)

    def convert_quantized(
        self, options: ConversionOptions, data: CalibrationData, calibrated: dict[bytes, bytes]
    ) -> bytes:
        steps = conversion.CalibratedQuantization(self, options, data, calibrated) if options.calibrates else None
        return conversion.convert(self, self._options, options, steps)

    def calibration_data(self, inputs: InputOptions) -> CalibrationData:
        # A graph with ops that TensorFlow lacks can be converted, but it cannot be run.
        signatures = {key: endpoint.signature for key, endpoint in self.endpoints.items()}
        return CalibrationData(signatures, inputs, None if self.unknown_ops() else self)

    def without_rounding(self) -> protocol.Source | None:
        from tflite_testing._frameworks.tensorflow.fake_quant import with_exact_activations

        graph_def = with_exact_activations(self.flat)
        return None if graph_def is None else LoadedSource(graph_def, self.endpoints, self.setup, self._options)

    def fused_layers(self, model: Flatbuffer) -> FusedLayers:
        return source_layers(self, model)

    def special_values(self, key: str) -> SpecialValues:
        return special_values(self, key)

    def weights_with_rows(self, rows: int, row_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        def fitted(shape: Any) -> tuple[int, ...] | None:
            return as_rows(tuple(dimension.size for dimension in shape.dim), rows, row_shape)

        for node in all_nodes(self.graph_def):
            if node.op == "Const" and (shape := fitted(node.attr["value"].tensor.tensor_shape)):
                yield tf.make_ndarray(node.attr["value"].tensor).reshape(shape)
        for node in self.graph_def.node:
            if node.op in ("VarHandleOp", "VariableV2") and (shape := fitted(node.attr["shape"].shape)):
                variable = self.graph.get_tensor_by_name(f"{node.name}:0")
                if node.op == "VarHandleOp":
                    with self.graph.as_default():
                        variable = tf.raw_ops.ReadVariableOp(resource=variable, dtype=node.attr["dtype"].type)
                with contextlib.suppress(tf.errors.OpError):  # A variable that no signature uses may have no value.
                    yield self.session().run(variable).reshape(shape)

    def graph_of(self, key: str) -> Graph:
        from tflite_testing._frameworks.tensorflow.source_graph import SourceGraph

        return SourceGraph(self, key)

    def known_bugs(
        self,
        failure: "ObservedFailure",
        model: Flatbuffer | None = None,
        ops: Collection[Op] = (),
        layers: Collection[str] = (),
    ) -> list[str]:
        from tflite_testing._frameworks.tensorflow.bug_patterns import known_bugs_near

        return known_bugs_near(self, failure, model, ops, layers)

    def extract(self, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]) -> Any:
        from tflite_testing._frameworks.tensorflow.shrinking.extract import extract_candidate

        return extract_candidate(self, key, calls, samples, outputs)
