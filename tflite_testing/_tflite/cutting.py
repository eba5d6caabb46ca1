"""Makes a model of some of another's ops, with nothing in it that they do not need."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed, schema
from tflite_testing._tflite.writing import editable, pack, signature_def, table

PART = "part"
_UNPACKERS = ("DEQUANTIZE", "DENSIFY", "QUANTIZE")
_UNPASSABLE_TYPES = ("resource", "variant", "int4", "uint4", "int2")
# The schema marks such a field by its name alone.
_NAMES_SUBGRAPHS = re.compile(r"SubgraphInd(ex|ices)$|^subgraph$|^calledComputations$")


def can_pass(tensor: Tensor) -> bool:
    """Whether Python can take it from one model and give it to another."""
    return tensor.dtype not in _UNPASSABLE_TYPES


def subgraph_references(options: Any) -> dict[str, Any]:
    """Returns those of an op's options that name subgraphs. Each value is an index, or a list of them."""
    return {name: value for name, value in vars(options).items() if _NAMES_SUBGRAPHS.search(name)} if options else {}


class Cutter:
    """`tables` are the whole model's, and a change to them shows in later cuts."""

    def __init__(self, model: Flatbuffer, subgraph: int) -> None:
        self.model, self.subgraph, self.tables = model, subgraph, editable(model)
        self._producers = {index: op for op in model.ops(subgraph) for index in op.outputs}
        self.weights = set(model.constants(subgraph))  # With what is unpacked from them.
        for op in model.ops(subgraph):
            if op.code.name in _UNPACKERS and op.inputs[0] in self.weights:
                self.weights.update(op.outputs)

    def results(self, op: Op) -> list[int]:
        """Its outputs that a cut can give."""
        return [
            one.index
            for one in self.model.tensors_of(op, op.outputs)
            if can_pass(one) and one.index not in self.weights
        ]

    def supported(self, ops: Iterable[Op]) -> list[Op]:
        """In order, with those that unpack their weights, make what cannot be passed to them, or set its state."""
        found, pending = set(), list(ops)
        while pending:
            if (op := pending.pop()) not in found:
                found.add(op)
                for one in self.model.tensors_of(op, op.inputs):
                    if one.index in self._producers and (one.index in self.weights or not can_pass(one)):
                        pending.append(self._producers[one.index])
                    if one.dtype == "resource":
                        earlier = self.model.ops(self.subgraph)[: op.index]
                        pending += [it for it in earlier if not it.outputs and set(it.inputs[:1]) <= {one.index}]
        return sorted(found, key=lambda op: op.index)

    def between(self, inputs: Iterable[int], outputs: Iterable[int]) -> list[Op]:
        """The ops that compute the outputs from the inputs, with their support."""
        given, wanted, found = set(inputs), set(outputs), []
        for op in reversed(self.model.ops(self.subgraph)):
            if wanted.intersection(op.outputs) - given:
                found += (ops := self.supported([op]))
                wanted.update(index for one in ops for index in one.inputs)
        return self.supported(found)

    def inputs(self, ops: Iterable[Op]) -> list[int]:
        """The tensors that a cut of these ops takes."""
        ops = self.supported(ops)
        inside = self.weights.union(*(op.outputs for op in ops))
        read = (one for op in ops for one in self.model.tensors_of(op, op.inputs) if not one.is_variable)
        # A constant may be empty, and then has no buffer.
        given = self._producers.keys() | set(listed(self.tables.subgraphs[self.subgraph].inputs))
        return [index for index in dict.fromkeys(one.index for one in read) if index in given and index not in inside]

    def cut(self, ops: Sequence[Op], outputs: Iterable[int]) -> Flatbuffer:
        """Its one signature is PART, in which a tensor's name is its index in the whole model."""
        fed, given = ({str(index): index for index in side} for side in (self.inputs(ops), outputs))
        return Flatbuffer(pack(self.part(self.supported(ops), fed, given)))

    def part(self, ops: Sequence[Op], inputs: Mapping[str, int], outputs: Mapping[str, int], key: str = PART) -> Any:
        """The schema's objects for a model of just these ops."""
        graph = copy.copy(self.tables.subgraphs[self.subgraph])
        graph.operators = [graph.operators[op.index] for op in ops]
        graph.inputs, graph.outputs = list(inputs.values()), list(dict.fromkeys(outputs.values()))
        part = _Part(self.tables)
        places = part.add(graph)
        fed, given = ({name: places[index] for name, index in side.items()} for side in (inputs, outputs))
        part.tables.signatureDefs = [signature_def(key, fed, given)]
        return part.tables


class _Part:
    """Copies subgraphs into a new model, and numbers anew what they use."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole
        self.tables = table("Model", version=whole.version, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self._codes: dict[int, int] = {}
        self._buffers: dict[int, int] = {}
        self._subgraphs: dict[int, int] = {}

    def add(self, original: Any) -> dict[int, int]:
        """Gives each tensor's new index."""
        self.tables.subgraphs.append(graph := copy.copy(original))
        graph.tensors, places = [], {-1: -1}

        def place(index: int) -> int:
            if index not in places:
                places[index] = len(graph.tensors)
                graph.tensors.append(tensor := copy.copy(original.tensors[index]))
                tensor.buffer = self._buffer(tensor.buffer)
                if (
                    tensor.quantization
                    and tensor.quantization.detailsType > schema.QuantizationDetails.CustomQuantization
                ):
                    tensor.quantization = copy.deepcopy(tensor.quantization)
                    details = tensor.quantization.details
                    details.scales = place(details.scales)
                    details.zeroPoints = place(details.zeroPoints) if details.zeroPoints > 0 else details.zeroPoints
            return places[index]

        graph.inputs = list(map(place, listed(original.inputs)))
        graph.operators = [self._operator(one) for one in original.operators or ()]
        for one in graph.operators:
            one.inputs, one.outputs = (list(map(place, listed(side))) for side in (one.inputs, one.outputs))
            one.intermediates = list(map(place, listed(one.intermediates))) or None
        graph.outputs = list(map(place, listed(original.outputs)))
        return places

    def _operator(self, original: Any) -> Any:
        operator = copy.copy(original)
        operator.builtinOptions, operator.builtinOptions2 = map(
            copy.copy, (original.builtinOptions, original.builtinOptions2)
        )
        if operator.opcodeIndex not in self._codes:
            self._codes[operator.opcodeIndex] = len(self.tables.operatorCodes)
            self.tables.operatorCodes.append(self._whole.operatorCodes[operator.opcodeIndex])
        operator.opcodeIndex = self._codes[operator.opcodeIndex]
        options = operator.builtinOptions or operator.builtinOptions2
        for name, called in subgraph_references(options).items():
            is_one = isinstance(called, int)
            setattr(options, name, self._subgraph(called) if is_one else list(map(self._subgraph, listed(called))))
        return operator

    def _subgraph(self, index: int) -> int:
        if index not in self._subgraphs:
            self._subgraphs[index] = len(self.tables.subgraphs)
            self.add(self._whole.subgraphs[index])
        return self._subgraphs[index]

    def _buffer(self, index: int) -> int:
        if self._whole.buffers[index].data is None:
            return 0
        if index not in self._buffers:
            self._buffers[index] = len(self.tables.buffers)
            self.tables.buffers.append(self._whole.buffers[index])
        return self._buffers[index]
