"""Extracts some of a model's ops as a model of their own, with only the tensors and buffers that they need."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor, listed, schema
from tflite_testing._tflite.writing import editable, pack, signature_def, table

PART = "part"
_UNPACKERS = ("DEQUANTIZE", "DENSIFY", "QUANTIZE")
_UNPASSABLE_TYPES = ("resource", "variant", "int4", "uint4", "int2")
# Only its name shows that an option refers to subgraphs.
_SUBGRAPH_FIELD = re.compile(r"SubgraphInd(ex|ices)$|^subgraph$|^calledComputations$")


def can_pass(tensor: Tensor) -> bool:
    """Returns whether Python can read the tensor from one model and feed it to another, which depends on its type."""
    return tensor.dtype not in _UNPASSABLE_TYPES


def subgraph_references(options: Any) -> dict[str, Any]:
    """Returns the fields of an op's options that refer to subgraphs. Each value is an index or a list of indices."""
    return {name: value for name, value in vars(options).items() if _SUBGRAPH_FIELD.search(name)} if options else {}


def called_subgraphs(operator: Any) -> list[int]:
    """Returns the subgraphs that an operator calls. A loop's condition is first, and so is the else branch of an IF."""
    references = subgraph_references(operator.builtinOptions or operator.builtinOptions2)
    names = sorted(references, key=lambda name: not name.startswith(("cond", "else")))
    values = (references[name] for name in names)
    return [index for value in values for index in ([value] if isinstance(value, int) else listed(value))]


def outermost_caller(model: Flatbuffer, subgraph: int, inner: Op) -> Op | None:
    """Returns the op of `subgraph` that runs the op `inner`, at any depth, or `inner` itself if it is there."""
    if inner.subgraph == subgraph:
        return inner
    graphs = editable(model).subgraphs

    def runs_it(op: Op) -> bool:
        called = called_subgraphs(graphs[op.subgraph].operators[op.index])
        return inner.subgraph in called or any(runs_it(other) for index in called for other in model.ops(index))

    return next(filter(runs_it, model.ops(subgraph)), None)


class Cutter:
    """Extracts ops of one subgraph as separate models. Changes to `tables`, the whole model, affect later cuts."""

    def __init__(self, model: Flatbuffer, subgraph: int) -> None:
        self.model, self.subgraph, self.tables = model, subgraph, editable(model)
        self._producers = {index: op for op in model.ops(subgraph) for index in op.outputs}
        self.weights = set(model.constants(subgraph))  # Constants, and the tensors that are unpacked from them.
        for op in model.ops(subgraph):
            if op.code.name in _UNPACKERS and op.inputs[0] in self.weights:
                self.weights.update(op.outputs)

    def results(self, op: Op) -> list[int]:
        """Returns the indices of the op's outputs that can be outputs of a cut."""
        return [
            tensor.index
            for tensor in self.model.tensors_of(op, op.outputs)
            if can_pass(tensor) and tensor.index not in self.weights
        ]

    def supported(self, ops: Iterable[Op]) -> list[Op]:
        """Returns `ops` together with the ops that they cannot run without, in execution order.

        Those are the ops that unpack their weights, produce tensors that cannot be fed from Python, or set their state.
        """
        found, pending = set(), list(ops)
        while pending:
            if (op := pending.pop()) not in found:
                found.add(op)
                for tensor in self.model.tensors_of(op, op.inputs):
                    if tensor.index in self._producers and (tensor.index in self.weights or not can_pass(tensor)):
                        pending.append(self._producers[tensor.index])
                    if tensor.dtype == "resource":
                        earlier = self.model.ops(self.subgraph)[: op.index]
                        pending += [
                            other for other in earlier if not other.outputs and set(other.inputs[:1]) <= {tensor.index}
                        ]
        return sorted(found, key=lambda op: op.index)

    def between(self, inputs: Iterable[int], outputs: Iterable[int]) -> list[Op]:
        """Returns the ops that are needed to compute the tensors `outputs` from the tensors `inputs`."""
        given, wanted, found = set(inputs), set(outputs), []
        for op in reversed(self.model.ops(self.subgraph)):
            if wanted.intersection(op.outputs) - given:
                ops = self.supported([op])
                found += ops
                wanted.update(index for needed in ops for index in needed.inputs)
        return self.supported(found)

    def inputs(self, ops: Iterable[Op]) -> list[int]:
        """Returns the indices of the tensors that must be fed to a cut of these ops."""
        ops = self.supported(ops)
        inside = self.weights.union(*(op.outputs for op in ops))
        read = (tensor for op in ops for tensor in self.model.tensors_of(op, op.inputs) if not tensor.is_variable)
        # A constant may be empty, and then has no buffer.
        non_constant = self._producers.keys() | set(listed(self.tables.subgraphs[self.subgraph].inputs))
        return [
            index
            for index in dict.fromkeys(tensor.index for tensor in read)
            if index in non_constant and index not in inside
        ]

    def cut(self, ops: Sequence[Op], outputs: Iterable[int]) -> Flatbuffer:
        """Returns a runnable model of `ops` and their dependencies, whose outputs are the tensors `outputs`.

        Its only signature is PART, in which each tensor is named by its index in the whole model.
        """
        named_inputs, named_outputs = ({str(index): index for index in side} for side in (self.inputs(ops), outputs))
        return Flatbuffer(pack(self.part(self.supported(ops), named_inputs, named_outputs)))

    def part(self, ops: Sequence[Op], inputs: Mapping[str, int], outputs: Mapping[str, int], key: str = PART) -> Any:
        """Returns the schema objects of a model with exactly these ops and one signature, `key`."""
        graph = copy.copy(self.tables.subgraphs[self.subgraph])
        graph.operators = [graph.operators[op.index] for op in ops]
        graph.inputs, graph.outputs = list(inputs.values()), list(dict.fromkeys(outputs.values()))
        part = _PartBuilder(self.tables)
        new_indices = part.add(graph)
        new_inputs, new_outputs = (
            {name: new_indices[index] for name, index in side.items()} for side in (inputs, outputs)
        )
        part.tables.signatureDefs = [signature_def(key, new_inputs, new_outputs)]
        return part.tables


class _PartBuilder:
    """Copies subgraphs into a new model, and renumbers the tensors, buffers and op codes that they use."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole
        self.tables = table("Model", version=whole.version, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self._codes: dict[int, int] = {}
        self._buffers: dict[int, int] = {}
        self._subgraphs: dict[int, int] = {}

    def add(self, original: Any) -> dict[int, int]:
        """Copies a subgraph into the new model, and returns a map from its old tensor indices to the new ones."""
        self.tables.subgraphs.append(graph := copy.copy(original))
        graph.tensors, new_indices = [], {-1: -1}

        def new_index(index: int) -> int:
            if index not in new_indices:
                new_indices[index] = len(graph.tensors)
                graph.tensors.append(tensor := copy.copy(original.tensors[index]))
                tensor.buffer = self._buffer(tensor.buffer)
                details_type = tensor.quantization.detailsType if tensor.quantization else 0
                if details_type > schema.QuantizationDetails.CustomQuantization:  # Its scales are another tensor.
                    tensor.quantization = copy.deepcopy(tensor.quantization)
                    details = tensor.quantization.details
                    details.scales = new_index(details.scales)
                    details.zeroPoints = new_index(details.zeroPoints) if details.zeroPoints > 0 else details.zeroPoints
            return new_indices[index]

        graph.inputs = list(map(new_index, listed(original.inputs)))
        graph.operators = [self._operator(operator) for operator in original.operators or ()]
        for operator in graph.operators:
            operator.inputs = list(map(new_index, listed(operator.inputs)))
            operator.outputs = list(map(new_index, listed(operator.outputs)))
            operator.intermediates = list(map(new_index, listed(operator.intermediates))) or None
        graph.outputs = list(map(new_index, listed(original.outputs)))
        return new_indices

    def _operator(self, original: Any) -> Any:
        operator = copy.copy(original)
        operator.builtinOptions = copy.copy(original.builtinOptions)
        operator.builtinOptions2 = copy.copy(original.builtinOptions2)
        if operator.opcodeIndex not in self._codes:
            self._codes[operator.opcodeIndex] = len(self.tables.operatorCodes)
            self.tables.operatorCodes.append(self._whole.operatorCodes[operator.opcodeIndex])
        operator.opcodeIndex = self._codes[operator.opcodeIndex]
        options = operator.builtinOptions or operator.builtinOptions2
        for name, called in subgraph_references(options).items():
            is_single = isinstance(called, int)
            setattr(options, name, self._subgraph(called) if is_single else list(map(self._subgraph, listed(called))))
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
