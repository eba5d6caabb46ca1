"""Makes a runnable TensorFlow graph a Source, by adding conversion, diagnosis and shrinking.

The modules that only a failing test needs are imported on first use.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks import protocol
from tflite_testing._frameworks.protocol import Graph
from tflite_testing._frameworks.tensorflow import conversion
from tflite_testing._frameworks.tensorflow.graph_walk import source_layers, with_output_index
from tflite_testing._frameworks.tensorflow.source import Endpoint, RunnableGraph, Setup
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.layer_names import FusedLayers, layer_name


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

    def missed_lookups(self, key: str, samples: Iterable[Tensors]) -> tuple[str, ...]:
        return lookups_all_missed(self, key, samples)

    def graph_of(self, key: str) -> Graph:
        from tflite_testing._frameworks.tensorflow.source_graph import SourceGraph

        return SourceGraph(self, key)

    def known_bugs(self, *arguments: Any) -> list[str]:
        from tflite_testing._frameworks.tensorflow.bug_patterns import known_bugs_near

        return known_bugs_near(self, *arguments)

    def extract(self, *arguments: Any) -> Any:
        from tflite_testing._frameworks.tensorflow.shrinking.extract import extract_candidate

        return extract_candidate(self, *arguments)


def lookups_all_missed(source: RunnableGraph, key: str, samples: Iterable[Tensors]) -> tuple[str, ...]:
    """Returns the names of the table lookups that gave their default value for every key in the samples.

    Such samples do not test the table's contents. Lookups inside a loop or a branch are not examined.
    """
    flat = source.flattened()
    lookups = [node for node in flat.nodes(key) if node.op.startswith("LookupTableFind")]
    # Maps each lookup's output tensor to the tensor with its default value.
    never_hit = {f"{node.name}:0": with_output_index(node.input[2]) for node in lookups}
    queried = set()
    for sample in samples:
        if not never_hit:
            break
        try:
            values = flat.fetch(key, sample, {tensor: tensor for pair in never_hit.items() for tensor in pair})
        except InputsRejected:
            continue
        queried |= {result for result in never_hit if values[result].size}
        never_hit = {
            result: default for result, default in never_hit.items() if np.all(values[result] == values[default])
        }
    return tuple(sorted(layer_name(result.removesuffix(":0")) for result in queried & never_hit.keys()))
