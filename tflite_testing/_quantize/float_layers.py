"""Finds the ops that `--float_layers` names, and checks that a quantizer has left them in float.

Keeps ops in float by showing them to TensorFlow's quantizer as custom ops.

Its own list of ops to leave out is not enough. It misses a fused op whose name it has rewritten, as with a batch norm
folded in, and it quantizes a listed pooling op and the weights of a listed transposed convolution.
"""

import copy
import fnmatch
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._options.parsing import tensor_name
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, decode, schema
from tflite_testing._tflite.layer_names import FusedLayers, layer_name, layer_of_tensor, main_layers, original_names
from tflite_testing._tflite.writing import add_op_code, editable, pack


def quantize_without(calibrated: bytes, ops: Iterable[Op], quantize: Callable[[bytes], bytes]) -> bytes:
    """Runs `quantize` with `ops` hidden, and puts them back into its result."""
    before = editable(Flatbuffer.read(calibrated))
    hidden = {}
    for number, op in enumerate(ops):
        operators, name = before.subgraphs[op.subgraph].operators, f"rules_tflite_float_{number}"
        original = hidden[name] = operators[op.index]
        if _can_hide(original, before.subgraphs[op.subgraph].tensors):
            operators[op.index] = custom = schema.OperatorT()
            custom.inputs, custom.outputs = original.inputs, original.outputs
            custom.opcodeIndex = add_op_code(before, "CUSTOM")
            before.operatorCodes[custom.opcodeIndex].customCode = name
    after = editable(Flatbuffer.read(bytes(quantize(pack(before)))))
    for graph in after.subgraphs:
        for index, custom in enumerate(graph.operators or ()):
            if original := hidden.get(decode(after.operatorCodes[custom.opcodeIndex].customCode)):
                graph.operators[index] = restored = copy.copy(original)
                restored.inputs, restored.outputs = custom.inputs, custom.outputs
                restored.opcodeIndex = _code_index(after, before.operatorCodes[original.opcodeIndex])
    keep_used_op_codes(after)
    # The quantizer did not see which runtime the hidden ops need.
    needed, recorded = _runtime_version(before), _runtime_version(after)
    if needed and recorded:
        recorded.data = max(needed.data, recorded.data, key=_release)
    return pack(after)


def keep_used_op_codes(tables: Any) -> None:
    """Drops the other entries of the operator table. A runtime must have a kernel for each, used or not."""
    codes: dict[tuple[Any, ...], tuple[int, Any]] = {}
    for operator in (operator for graph in tables.subgraphs for operator in graph.operators or ()):
        code = tables.operatorCodes[operator.opcodeIndex]
        operator.opcodeIndex = codes.setdefault(tuple(vars(code).values()), (len(codes), code))[0]
    tables.operatorCodes = [code for _, code in codes.values()]


def _can_hide(operator: Any, tensors: list[Any]) -> bool:
    """Tells whether the op is free of state and subgraphs, which a custom op would lose."""
    options = [*vars(operator.builtinOptions or operator), *vars(operator.builtinOptions2 or operator)]
    has_state = any(tensors[index].isVariable for index in operator.inputs if index >= 0)
    return not has_state and not any("subgraph" in field.lower() for field in options)


def _code_index(tables: Any, code: Any) -> int:
    """Returns the entry for that kernel in the operator table, which has one for each, with the highest version."""
    for index, known in enumerate(tables.operatorCodes):
        if (known.builtinCode, known.customCode) == (code.builtinCode, code.customCode):
            known.version = max(known.version, code.version)
            return index
    tables.operatorCodes.append(code)
    return len(tables.operatorCodes) - 1


def _runtime_version(tables: Any) -> Any:
    """Returns the buffer of the metadata `min_runtime_version`, if there is one."""
    entries = (entry for entry in tables.metadata or () if decode(entry.name) == "min_runtime_version")
    return next((tables.buffers[entry.buffer] for entry in entries), None)


def _release(padded: np.ndarray) -> list[int]:
    return [int(part) for part in bytes(padded).rstrip(b"\0").split(b".") if part.isdigit()]


class FloatLayers:
    """The ops of a float model that the entries name. Raises RequestError for an entry that names none."""

    def __init__(self, model: Flatbuffer, entries: tuple[str, ...], fused: FusedLayers) -> None:
        self._model = model
        self._tensors = {op: self._result_names(op)[0] for op in model.all_ops() if entries and op.outputs}
        # The source says more than a tensor's name, which also lists the layers that only share a constant with it.
        self._nodes = {op: layer_name(name).split(";") for op, name in self._tensors.items()}
        self._main = {op: layer_of_tensor(name, op.code.name) for op, name in self._tensors.items()}
        self._nodes |= {op: list(nodes) for op, nodes in fused.items()}
        self._main |= main_layers(fused)
        self._ops = {entry: self._find(entry) for entry in entries}

    def tensor_names(self) -> list[str]:
        """Returns the names of the ops' results, by which a quantizer knows the ops."""
        return sorted({name for ops in self._ops.values() for op in ops for name in self._result_names(op)})

    def quantize_others(self, calibrated: bytes, quantize: Callable[[bytes, list[str]], bytes]) -> bytes:
        """Runs a converter's own quantizer on all other ops. `quantize` also takes the tensors to leave in float."""
        model = bytes(quantize(calibrated, self.tensor_names()))
        if missed := self._quantized_ops(model):
            model = quantize_without(calibrated, missed, lambda hidden: quantize(hidden, self.tensor_names()))
        self.require_in_float(model)
        return model

    def require_in_float(self, quantized: bytes) -> None:
        """Raises RequestError for an entry of which the quantized model computes no op in float."""
        missed = self._quantized_ops(quantized)
        for entry, ops in self._ops.items():
            if not any(computes_in_float(self._model, op) and op not in missed for op in ops):
                has_floats = any(op in missed for op in ops)
                why = "the quantizer quantizes it regardless" if has_floats else "it does not compute on floats"
                raise RequestError(
                    f"--float_layers: {entry!r} leaves nothing in float. It names {ops[0].code.name} "
                    f"(layer {self._main[ops[0]]}), and {why}. Remove the entry, or name a layer next to it."
                )

    def _quantized_ops(self, quantized: bytes) -> list[Op]:
        """Returns the named float ops that a quantizer's result does not compute in float."""
        named = dict.fromkeys(op for ops in self._ops.values() for op in ops if computes_in_float(self._model, op))
        if not named:
            return []
        model = Flatbuffer.read(quantized)
        in_float = [op for op in model.all_ops() if op.outputs and computes_in_float(model, op)]

        def is_kept(op: Op) -> bool:
            # A quantizer rewrites the later parts of a fused name, so only the first, `layer`, is compared.
            alike = (other for other in in_float if other.code.name == op.code.name)
            return any(op.layer in original_names(other.layer) for other in alike)

        return [op for op in named if not is_kept(op)]

    def _result_names(self, op: Op) -> list[str]:
        return [tensor.name for tensor in self._model.tensors_of(op, op.outputs)]

    def _find(self, entry: str) -> list[Op]:
        if ";" in entry and (found := [op for op in self._tensors if entry in self._result_names(op)]):
            return found
        by_tensor = {op: ";".join(self._result_names(op)).split(";") for op in self._tensors}
        for is_named in _readings(entry):
            for nodes in (self._nodes, by_tensor):
                named = {op: list(filter(is_named, map(tensor_name, nodes[op]))) for op in nodes}
                if any(named.values()):
                    return self._holders(named)
        layers = sorted({tensor_name(name) for op in self._nodes for name in (self._nodes[op][0], self._main[op])})
        raise RequestError(f"--float_layers: the converted model has no layer {entry!r}. {nearest(entry, layers)}")

    def _holders(self, named: dict[Op, list[str]]) -> list[Op]:
        """Returns the ops that hold the named nodes, less those that only took over the bias of the layer before."""
        own = {op: {self._nodes[op][0], self._main[op]}.intersection(nodes) for op, nodes in named.items()}
        with_own_op = tuple(f"{posixpath.dirname(node)}/" for op in own for node in own[op] if node == self._main[op])
        return [op for op, nodes in named.items() if own[op] or any(not node.startswith(with_own_op) for node in nodes)]


def computes_in_float(model: Flatbuffer, op: Op) -> bool:
    tensors = model.tensors_of(op, op.inputs + op.outputs)
    has_floats = op.code.name != "SHAPE" and any(tensor.dtype == "float32" for tensor in tensors)
    return has_floats and not any(tensor.is_quantized for tensor in tensors)


def _readings(entry: str) -> Iterator[Callable[[str], bool]]:
    """Yields tests of a node's name, from the narrowest to the widest. The first that fits any node counts."""
    layer, scope = tensor_name(entry.partition(";")[0]), f"/{entry.strip('/')}/"
    yield lambda node: node == layer
    yield lambda node: fnmatch.fnmatchcase(node, entry)
    yield lambda node: scope in f"/{node}/"
    # Keras traces the layer `dense` in the scope `dense_1`.
    yield lambda node: f"{scope[:-1]}_1/" in f"/{node}/"
    # Quantizing adds a digit to a name that it needs for two tensors.
    yield lambda node: node in map(tensor_name, itertools.islice(original_names(layer), 2))
