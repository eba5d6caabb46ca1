"""Plants bugs at random places in a converted model.

Only the scales and zero points of constants are changed. An activation may have any scale, as long as its producer and
its readers agree: a change there gives another quantization of the same model, not a wrong one.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tflite_testing._tflite.flatbuffer import DTYPE_NAMES, Flatbuffer, Op, schema
from tflite_testing._tflite.writing import pack, table

Random = np.random.Generator
Edit = Callable[[Random], None]

_ACTIVATIONS = [getattr(schema.ActivationFunctionType, name) for name in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")]
_AXIS_OPERANDS = {"MEAN": 1, "SUM": 1, "REDUCE_MAX": 1, "ARG_MAX": 1, "SPLIT": 0, "TRANSPOSE": 1}
_ORDERED = ("SUB", "DIV", "CONCATENATION", "PACK", "BATCH_MATMUL")


@dataclass(frozen=True)
class PlantedBug:
    """`culprits` are the op and any others that read a changed constant, each as its subgraph and its index."""

    kind: str
    where: str
    culprits: frozenset[tuple[int, int]]
    model: bytes


class _Editor:
    """Has a method for each kind of bug, which lists the possible edits of one op."""

    def __init__(self, model: Flatbuffer) -> None:
        self.model, self.edited = model, schema.ModelT.InitFromObj(model.root)

    def culprits(self, planted: Op) -> frozenset[tuple[int, int]]:
        """Returns the ops that the edit made wrong. For a DEQUANTIZE, those include the readers of its output."""
        after, changed = Flatbuffer(pack(self.edited)), set[int]()
        for tensor in self.model.tensors_of(planted, planted.inputs):
            changed |= {tensor.index} if after.tensor(planted.subgraph, tensor.index) != tensor else set()
        changed |= set(planted.outputs) if planted.code.name == "DEQUANTIZE" else set()
        readers = [op for op in self.model.ops(planted.subgraph) if changed.intersection(op.inputs)]
        return frozenset((op.subgraph, op.index) for op in (planted, *readers))

    def _tensor(self, op: Op, index: int) -> Any:
        return self.edited.subgraphs[op.subgraph].tensors[index]

    def _operator(self, op: Op) -> Any:
        return self.edited.subgraphs[op.subgraph].operators[op.index]

    def _constants(self, op: Op) -> Iterator[Any]:
        """Yields the op's float and quantized constants."""
        for stored in self.model.tensors_of(op, op.inputs):
            data = self.edited.buffers[stored.buffer].data
            if data is not None and len(data) and (stored.is_quantized or stored.dtype.startswith("float")):
                yield self._tensor(op, stored.index)

    def _change(self, tensor: Any, change: Callable[[np.ndarray, Random], None], random: Random) -> None:
        """Changes a constant in a new buffer, since the converter lets equal constants share a buffer."""
        values = self.edited.buffers[tensor.buffer].data.view(DTYPE_NAMES[tensor.type]).copy()
        change(values, random)
        tensor.buffer = len(self.edited.buffers)
        self.edited.buffers.append(table("Buffer", data=values.view(np.uint8)))

    def weight(self, op: Op) -> list[Edit]:
        return [partial(self._change, tensor, _corrupt) for tensor in self._constants(op) if len(tensor.shape) > 1]

    def bias(self, op: Op) -> list[Edit]:
        return [partial(self._change, tensor, _corrupt) for tensor in self._constants(op) if len(tensor.shape) <= 1]

    def scale(self, op: Op) -> list[Edit]:
        def rescale(random: Random) -> None:
            factor = random.choice([0.9, 1.01, 1.1, 3])
            for tensor in constants:  # Kernels insist that the bias's scale follows that of the weights.
                tensor.quantization.scale = tensor.quantization.scale * factor

        constants = self._quantized_constants(op)
        return [rescale] if constants else []

    def zero_point(self, op: Op) -> list[Edit]:
        def shift(tensor: Any, random: Random) -> None:
            points = tensor.quantization.zeroPoint
            tensor.quantization.zeroPoint = points + random.integers(1, 6) * (-1 if points[0] > 0 else 1)

        return [
            partial(shift, tensor) for tensor in self._quantized_constants(op) if tensor.type != schema.TensorType.INT32
        ]

    def _quantized_constants(self, op: Op) -> list[Any]:
        return [
            tensor for tensor in self._constants(op) if tensor.quantization and tensor.quantization.scale is not None
        ]

    def activation(self, op: Op) -> list[Edit]:
        def replace(random: Random) -> None:
            others = [other for other in _ACTIVATIONS if other != options.fusedActivationFunction]
            options.fusedActivationFunction = int(random.choice(others))

        options = self._operator(op).builtinOptions
        return [replace] if hasattr(options, "fusedActivationFunction") else []

    def axis(self, op: Op) -> list[Edit]:
        def turn(axes: np.ndarray, random: Random) -> None:
            if op.code.name == "TRANSPOSE":
                axes[:] = random.permutation(axes)
            else:
                axes[random.integers(axes.size)] = random.integers(rank)

        def turn_operand(random: Random) -> None:
            graph, inputs, position = self.edited.subgraphs[op.subgraph], list(op.inputs), _AXIS_OPERANDS[op.code.name]
            graph.tensors.append(copy.copy(graph.tensors[inputs[position]]))
            inputs[position], operator.inputs = len(graph.tensors) - 1, inputs
            self._change(graph.tensors[-1], turn, random)

        operator = self._operator(op)
        rank = max([1, *(len(tensor.shape) for tensor in self.model.tensors_of(op, op.inputs))])
        if op.code.name in _AXIS_OPERANDS:
            return [turn_operand]
        if not hasattr(operator.builtinOptions, "axis"):
            return []
        return [lambda random: setattr(operator.builtinOptions, "axis", int(random.integers(rank)))]

    def swapped_operands(self, op: Op) -> list[Edit]:
        swapped = [*op.inputs[1::-1], *op.inputs[2:]]
        return [lambda _: setattr(self._operator(op), "inputs", swapped)] if op.code.name in _ORDERED else []

    def swapped_outputs(self, op: Op) -> list[Edit]:
        """Lists the swaps of an op's outputs, or of two signature outputs with the same shape and type."""

        def swap(first: Any, second: Any, _: Random) -> None:
            first.tensorIndex, second.tensorIndex = second.tensorIndex, first.tensorIndex

        if len(op.outputs) > 1 and op.code.name != "WHILE":
            return [lambda _: setattr(self._operator(op), "outputs", [*op.outputs[1::-1], *op.outputs[2:]])]
        named = [
            output
            for signature in self.edited.signatureDefs
            if signature.subgraphIndex == op.subgraph
            for output in signature.outputs
        ]
        spec = self.model.tensor(op.subgraph, op.outputs[0]).spec() if op.outputs else None
        alike = [output for output in named if self.model.tensor(op.subgraph, output.tensorIndex).spec() == spec]
        own = [output for output in alike if output.tensorIndex in op.outputs]
        return [partial(swap, output, other) for output in own for other in alike if other is not output]


KINDS = ("weight", "bias", "scale", "zero_point", "activation", "axis", "swapped_operands", "swapped_outputs")


def _corrupt(values: np.ndarray, random: Random) -> None:
    """Shrinks all values by 1% or 10%, or zeroes one value, negates it or swaps it with another."""
    at, other = random.integers(values.size, size=2)
    limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else np.finfo(values.dtype)
    changed = values.astype(np.float64)
    match random.integers(5):
        case 0:
            changed *= 0.99
        case 1:
            changed *= 0.9
        case 2:
            changed[at] = 0
        case 3:
            changed[at] *= -1
        case _:
            changed[[at, other]] = changed[[other, at]]
    values[:] = np.clip(np.round(changed) if values.dtype.kind in "iu" else changed, limits.min, limits.max)


def plant(content: bytes, random: Random) -> PlantedBug:
    """Plants one bug. It picks uniformly among the kinds that fit the model, and then among that kind's places."""
    editor = _Editor(Flatbuffer.read(content))
    ops = editor.model.all_ops()
    places = {kind: [(op, edit) for op in ops for edit in getattr(editor, kind)(op)] for kind in KINDS}
    kind = str(random.choice([kind for kind in KINDS if places[kind]]))
    op, edit = places[kind][random.integers(len(places[kind]))]
    edit(random)
    return PlantedBug(kind.replace("_", " "), op.label, editor.culprits(op), pack(editor.edited))
