"""Presents a float TFLite model as a Source, and any TFLite model's signature as a Graph for diagnosis."""

import functools
from dataclasses import replace
from typing import Literal

import numpy as np

from tflite_testing._core.errors import InputsRejected, ModelError, RequestError
from tflite_testing._core.names import matches
from tflite_testing._core.tensors import as_real, as_stored, numpy_dtype
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._frameworks.protocol import VARIABLE, ControlFlow, Edge, Graph, Node, NoGraph, Source
from tflite_testing._frameworks.tflite.runner import TfliteRunner
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.alignment import counterparts
from tflite_testing._tflite.cutting import PART, Cutter, called_subgraphs, can_pass
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op, listed
from tflite_testing._tflite.layer_names import layer_of_op
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._tflite.variables import ExplicitState

CONTROL_FLOW: dict[str, Literal["loop", "conditional", "call"]] = {
    "WHILE": "loop",
    "STABLEHLO_WHILE": "loop",
    "IF": "conditional",
    "STABLEHLO_COMPOSITE": "call",
}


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
    """One subgraph of a TFLite model, in which each op runs as a separate one-op model.

    Its tensors are arrays of real values, never quantized ones. `entry` gives the names of the inputs and outputs, and
    `edges` maps tensor indices to edges.
    """

    title, has_own_names = "the reference", False

    def __init__(self, model: Flatbuffer, entry: EntryPoint, device: Device) -> None:
        self.model, self.entry, self._device = model, entry, device
        cutter = Cutter(model, entry.subgraph)
        self.edges: dict[int, Edge] = {}
        self.nodes, self.given = [], {}
        for name, index in entry.inputs.items():
            self._add(name, "Placeholder", [], [index])
        for op in (op for op in model.ops(entry.subgraph) if cutter.results(op)):
            node = self._add(layer_of_op(model, op), op.code.name, cutter.inputs([op]), cutter.results(op))
            node.run, node.flow = _Kernel(cutter, op, device), control_flow_of(cutter, op, device)
        for name, index in entry.outputs.items():
            if index in cutter.weights and index not in self.edges:
                self.given[self._add(name, "Const", [], [index]).outputs[0]] = constant_value(cutter, index, device)
        self.inputs = {name: self.edges[index] for name, index in entry.inputs.items()}
        self.outputs = {name: self.edges[index] for name, index in entry.outputs.items() if index in self.edges}

    def with_explicit_state(self) -> "TfliteGraph":
        model, entry = ExplicitState(self.model, self.entry.subgraph), self.entry
        inputs, outputs = (
            named | {VARIABLE + name: index for name, index in variables.items()}
            for named, variables in ((entry.inputs, model.state.inputs), (entry.outputs, model.state.outputs))
        )
        graph = TfliteGraph(model, EntryPoint(entry.subgraph, inputs, outputs), self._device)
        cutter_of, graph.state = functools.cache(functools.partial(Cutter, self.model)), {}
        for name, index in model.state.inputs.items():
            if op := model.initializers.get(name):
                graph.state[VARIABLE + name] = constant_value(cutter_of(op.subgraph), op.inputs[1], self._device)
            else:  # A call assigns it before it reads it.
                tensor = model.tensor(entry.subgraph, index)
                graph.state[VARIABLE + name] = np.zeros(tensor.stored_shape, numpy_dtype(tensor.dtype))
        return graph

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        pairs = {index: self.entry.inputs[name] for name, index in inputs.items() if name in self.entry.inputs}
        found = counterparts((model, self.model), (subgraph, self.entry.subgraph), pairs)
        return {tensor: [self.edges[other]] for tensor, other in found.items() if other in self.edges}

    def _add(self, name: str, op: str, inputs: list[int], outputs: list[int]) -> Node:
        edges = tuple(Edge(len(self.nodes), position) for position in range(len(outputs)))
        operands = tuple(self.edges[index] for index in inputs)
        self.nodes.append(Node(name, op, operands, edges, reads_only_shapes=op in ("SHAPE", "RANK")))
        self.edges.update(zip(outputs, edges, strict=True))
        return self.nodes[-1]


def control_flow_of(cutter: Cutter, op: Op, device: Device) -> ControlFlow | None:
    """Returns the subgraphs that an op calls as graphs, or None if it is no control flow op."""
    if op.code.name not in CONTROL_FLOW:
        return None

    @functools.cache
    def graph(number: int) -> Graph:
        subgraph = called_subgraphs(cutter.tables.subgraphs[op.subgraph].operators[op.index])[number]
        table = cutter.tables.subgraphs[subgraph]
        inputs, outputs = (
            {str(position): index for position, index in enumerate(listed(side))}
            for side in (table.inputs, table.outputs)
        )
        return TfliteGraph(cutter.model, EntryPoint(subgraph, inputs, outputs), device)

    def operands(values: list[np.ndarray]) -> list[np.ndarray]:
        known = dict(zip(cutter.inputs([op]), values, strict=True))
        return [known[index] if index in known else constant_value(cutter, index, device) for index in op.inputs]

    return ControlFlow(CONTROL_FLOW[op.code.name], graph, operands)


def constant_value(cutter: Cutter, index: int, device: Device) -> np.ndarray:
    """Returns the real values of a tensor that depends on no input. Raises NoGraph if its type has no values."""
    tensor = cutter.model.tensor(cutter.subgraph, index)
    if not can_pass(tensor):
        raise NoGraph(f"a subgraph takes a tensor of the type {tensor.dtype}")
    loaded = device.load(cutter.cut(cutter.between([], [index]), [index]))
    return as_real(loaded.invoke(PART, {})[str(index)], tensor.spec())


class _Kernel:
    """Runs one op as a model of its own. The loaded model is reused, unless it has state or has just failed."""

    def __init__(self, cutter: Cutter, op: Op, device: Device) -> None:
        self._inputs, self._outputs = (
            [cutter.model.tensor(op.subgraph, index).spec(str(index)) for index in side]
            for side in (cutter.inputs([op]), cutter.results(op))
        )
        self._device, self._cutter, self._op = device, cutter, op
        self._loaded: LoadedModel | None = None

    @functools.cached_property
    def _part(self) -> Flatbuffer:
        return self._cutter.cut([self._op], self._cutter.results(self._op))

    @functools.cached_property
    def _keeps_state(self) -> bool:
        return bool(state_ops(self._part))

    def __call__(self, values: list[np.ndarray]) -> list[np.ndarray]:
        inputs = {spec.name: as_stored(value, spec) for spec, value in zip(self._inputs, values, strict=True)}
        try:
            loaded, self._loaded = self._loaded or self._device.load(self._part), None
            outputs = loaded.invoke(PART, inputs)
        except ModelError as error:
            raise InputsRejected(error.message) from None
        self._loaded = None if self._keeps_state else loaded
        if self._op.code.name == "RESHAPE" and self._inputs[0].name == str(self._op.inputs[0]):
            (name,) = outputs  # The result shares its operand's memory, which counts towards a search's limit.
            outputs = {name: inputs[self._inputs[0].name].reshape(outputs[name].shape)}
        return [as_real(outputs[spec.name], spec) for spec in self._outputs]
