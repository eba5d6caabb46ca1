"""Presents a float TFLite model as a Source, and any TFLite model's signature as a Graph for diagnosis."""

from dataclasses import replace

import numpy as np

from tflite_testing._core.errors import InputsRejected, ModelError, RequestError
from tflite_testing._core.names import matches
from tflite_testing._core.tensors import as_real, as_stored
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._frameworks.protocol import Edge, Graph, Node, Source
from tflite_testing._frameworks.tflite.runner import TfliteRunner
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.alignment import counterparts
from tflite_testing._tflite.cutting import PART, Cutter
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op
from tflite_testing._tflite.layer_names import layer_of_tensor
from tflite_testing._tflite.numerics import state_ops


class TfliteSource(TfliteRunner, Source):
    """A float TFLite model, which serves as both its own float conversion and its own reference.

    The user's choice of signatures, outputs and shapes limits only what is tested. The file keeps its whole interface.
    """

    title = "LiteRT"

    def __init__(self, model: Flatbuffer, options: SourceOptions) -> None:
        super().__init__(model, options)
        self._options = options
        signatures = list(self.signatures().values())
        every_input = [(signature.key, spec) for signature in signatures for spec in signature.inputs.values()]
        for wanted in (request for request in options.inputs() if request.dtype):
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


class TfliteGraph(Graph):
    """One signature of a TFLite model, in which each op runs as a separate one-op model.

    Its tensors are arrays of real values, never quantized ones. `entry` gives the names of the inputs and outputs.
    """

    title, has_own_names = "the reference", False

    def __init__(self, model: Flatbuffer, entry: EntryPoint, device: Device) -> None:
        self._model, self._subgraph = model, entry.subgraph
        cutter = Cutter(model, entry.subgraph)
        self._inputs = entry.inputs
        self._edges: dict[int, Edge] = {}
        self.nodes, self.given = [], {}
        for name, index in self._inputs.items():
            self._add(name, "Placeholder", [], [index])
        for op in (op for op in model.ops(entry.subgraph) if cutter.results(op)):
            name = layer_of_tensor(model.tensor(op.subgraph, op.outputs[0]).name, op.code.name)
            self._add(name, op.code.name, cutter.inputs([op]), cutter.results(op)).run = _Kernel(cutter, op, device)
        self.inputs = {name: self._edges[index] for name, index in self._inputs.items()}
        self.outputs = {name: self._edges[index] for name, index in entry.outputs.items() if index in self._edges}

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        pairs = {index: self._inputs[name] for name, index in inputs.items() if name in self._inputs}
        found = counterparts((model, self._model), (subgraph, self._subgraph), pairs)
        return {tensor: [self._edges[other]] for tensor, other in found.items() if other in self._edges}

    def _add(self, name: str, op: str, inputs: list[int], outputs: list[int]) -> Node:
        edges = tuple(Edge(len(self.nodes), position) for position in range(len(outputs)))
        operands = tuple(self._edges[index] for index in inputs)
        self.nodes.append(Node(name, op, operands, edges, reads_only_shapes=op in ("SHAPE", "RANK")))
        self._edges.update(zip(outputs, edges, strict=True))
        return self.nodes[-1]


class _Kernel:
    """Runs one op as a model of its own. The loaded model is reused, unless it has state or has just failed."""

    def __init__(self, cutter: Cutter, op: Op, device: Device) -> None:
        self._inputs, self._outputs = (
            [cutter.model.tensor(op.subgraph, index).spec(str(index)) for index in side]
            for side in (cutter.inputs([op]), cutter.results(op))
        )
        self._device, self._part = device, cutter.cut([op], cutter.results(op))
        self._keeps_state = bool(state_ops(self._part))
        self._loaded: LoadedModel | None = None

    def __call__(self, values: list[np.ndarray]) -> list[np.ndarray]:
        inputs = {spec.name: as_stored(value, spec) for spec, value in zip(self._inputs, values, strict=True)}
        try:
            loaded, self._loaded = self._loaded or self._device.load(self._part), None
            outputs = loaded.invoke(PART, inputs)
        except ModelError as error:
            raise InputsRejected(error.message) from None
        self._loaded = None if self._keeps_state else loaded
        return [as_real(outputs[spec.name], spec) for spec in self._outputs]
