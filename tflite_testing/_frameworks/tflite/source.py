"""A float TFLite model as a Source. It is its own float conversion, and its own reference."""

from dataclasses import replace

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import matches
from tflite_testing._frameworks.graph import Graph
from tflite_testing._frameworks.protocol import Source
from tflite_testing._frameworks.tflite.graph import TfliteGraph
from tflite_testing._frameworks.tflite.runner import TfliteRunner
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer


class TfliteSource(TfliteRunner, Source):
    title = "LiteRT"

    def __init__(self, model: Flatbuffer, options: SourceOptions) -> None:
        super().__init__(model, options)
        self._options = options
        signatures = list(self.signatures().values())
        for wanted in (one for one in options.inputs() if one.dtype):
            every_input = [(one.key, spec) for one in signatures for spec in one.inputs.values()]
            for _, spec in matches(wanted.name, signatures, "inputs") if wanted.name else every_input:
                wanted.check_dtype(spec.name, spec.dtype)

    def convert(self, options: ConversionOptions) -> bytes:
        return bytes(self.model.content)

    def calibration_data(self, inputs: InputOptions) -> CalibrationData:
        # The quantizer needs ranges for the signatures that are not tested, too.
        whole = TfliteSource(self.model, replace(self._options, signatures=(), output_layer=()))
        return CalibrationData(whole.signatures(), inputs, whole)

    def graph_of(self, key: str) -> Graph:
        return TfliteGraph(self.model, self.model.entries[key], self.device)

    def unrunnable(self, reason: str) -> RequestError:
        return RequestError(
            f"The source, {self._options.name}, cannot be run on builtin kernels: {reason}\n"
            "A TFLite source runs without host_custom_ops and delegates. If it needs those, give another reference "
            "as well: reference_tflite_model or expected_outputs."
        )
