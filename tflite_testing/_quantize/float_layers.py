"""Finds the ops that `--float_layers` names, keeps them in float, and checks that the quantizer complied."""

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
from tflite_testing._tflite.layer_names import FusedLayers, layer_name, layer_of_result, main_layers, original_names
from tflite_testing._tflite.writing import add_op_code, editable, pack


def _quantize_with_ops_hidden(calibrated: bytes, ops: Iterable[Op], quantize: Callable[[bytes], bytes]) -> bytes:
    """Runs `quantize` with `ops` disguised as custom ops, so that they stay in float, and then restores them.

    The denylist of TensorFlow's quantizer is not enough. It misses a fused op whose name it has rewritten, as with a
    folded batch norm, and it still quantizes a listed pooling op and the weights of a listed transposed convolution.
    """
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
    drop_unused_op_codes(after)
    # The quantizer could not see which runtime version the hidden ops need.
    needed, recorded = _runtime_version(before), _runtime_version(after)
    if needed and recorded:
        recorded.data = max(needed.data, recorded.data, key=_parse_version)
    return pack(after)


def drop_unused_op_codes(tables: Any) -> None:
    """Removes unused and duplicate entries from the operator table, as a runtime needs a kernel for each."""
    codes: dict[tuple[Any, ...], tuple[int, Any]] = {}
    for operator in (operator for graph in tables.subgraphs for operator in graph.operators or ()):
        code = tables.operatorCodes[operator.opcodeIndex]
        operator.opcodeIndex, _ = codes.setdefault(tuple(vars(code).values()), (len(codes), code))
    tables.operatorCodes = [code for _, code in codes.values()]


def _can_hide(operator: Any, tensors: list[Any]) -> bool:
    """Returns whether the op has no state and no subgraphs, both of which a custom op would lose."""
    options = [*vars(operator.builtinOptions or operator), *vars(operator.builtinOptions2 or operator)]
    has_state = any(tensors[index].isVariable for index in operator.inputs if index >= 0)
    return not has_state and not any("subgraph" in field.lower() for field in options)


def _code_index(tables: Any, code: Any) -> int:
    """Returns the index of an op code in the operator table, adding the code or raising its version if needed."""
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


def _parse_version(padded: np.ndarray) -> list[int]:
    return [int(part) for part in bytes(padded).rstrip(b"\0").split(b".") if part.isdigit()]


class FloatLayers:
    """The ops of a float model that the entries of --float_layers name. An unknown name raises RequestError."""

    def __init__(self, model: Flatbuffer, entries: tuple[str, ...], fused: FusedLayers) -> None:
        self._model = model
        self._first_output_names = {
            op: self._names_of_outputs(op)[0] for op in model.all_ops() if entries and op.outputs
        }
        # Prefer the source's `fused` layers: a tensor's name also lists layers that only share a constant with it.
        self._nodes = {op: layer_name(name).split(";") for op, name in self._first_output_names.items()}
        self._main_nodes = {op: layer_of_result(model, op) for op in self._first_output_names}
        if model.is_from_onnx2tf:
            self._nodes = {op: [name] for op, name in self._main_nodes.items()}
        self._nodes |= {op: list(nodes) for op, nodes in fused.items()}
        self._main_nodes |= main_layers(fused)
        self._ops = {entry: self._find(entry) for entry in entries}

    def tensor_names(self) -> list[str]:
        """Returns the output tensor names of the selected ops, which is how a quantizer identifies ops."""
        return sorted({name for ops in self._ops.values() for op in ops for name in self._names_of_outputs(op)})

    def quantize_others(self, calibrated: bytes, quantize: Callable[[bytes, list[str]], bytes]) -> bytes:
        """Quantizes all but the selected ops with a converter's built-in quantizer, and returns the model.

        `quantize` takes a calibrated model, and the names of the tensors to leave in float.
        """
        model = bytes(quantize(calibrated, self.tensor_names()))
        if missed := self._quantized_ops(model):
            model = _quantize_with_ops_hidden(calibrated, missed, lambda hidden: quantize(hidden, self.tensor_names()))
        self.require_in_float(model)
        return model

    def require_in_float(self, quantized: bytes) -> None:
        """Raises RequestError if, for any entry, none of its ops computes in float in the quantized model."""
        missed = self._quantized_ops(quantized)
        for entry, ops in self._ops.items():
            if not any(computes_in_float(self._model, op) and op not in missed for op in ops):
                has_floats = any(op in missed for op in ops)
                reason = "the quantizer quantizes it regardless" if has_floats else "it does not compute on floats"
                raise RequestError(
                    f"--float_layers: {entry!r} leaves nothing in float. It names {ops[0].code.name} "
                    f"(layer {self._main_nodes[ops[0]]}), and {reason}. Remove the entry, or name a layer next to it."
                )

    def _quantized_ops(self, quantized: bytes) -> list[Op]:
        """Returns the selected float ops that the quantizer did not leave in float."""
        named = dict.fromkeys(op for ops in self._ops.values() for op in ops if computes_in_float(self._model, op))
        if not named:
            return []
        model = Flatbuffer.read(quantized)
        in_float = [op for op in model.all_ops() if op.outputs and computes_in_float(model, op)]

        def is_kept(op: Op) -> bool:
            # A quantizer rewrites the later parts of a fused name, so only the first, `layer`, is compared.
            same_type = (other for other in in_float if other.code.name == op.code.name)
            return any(op.layer in original_names(other.layer) for other in same_type)

        return [op for op in named if not is_kept(op)]

    def _names_of_outputs(self, op: Op) -> list[str]:
        return [tensor.name for tensor in self._model.tensors_of(op, op.outputs)]

    def _find(self, entry: str) -> list[Op]:
        """Returns the ops that one entry of --float_layers names, or raises RequestError if there are none."""
        if ";" in entry and (found := [op for op in self._first_output_names if entry in self._names_of_outputs(op)]):
            return found
        by_tensor = {op: ";".join(self._names_of_outputs(op)).split(";") for op in self._first_output_names}
        for is_named in _name_matchers(entry):
            for nodes in (self._nodes, by_tensor):
                named = {op: list(filter(is_named, map(tensor_name, nodes[op]))) for op in nodes}
                if any(named.values()):
                    return self._ops_containing(named)
        layers = sorted(
            {tensor_name(name) for op in self._nodes for name in (self._nodes[op][0], self._main_nodes[op])}
        )
        raise RequestError(f"--float_layers: the converted model has no layer {entry!r}. {nearest(entry, layers)}")

    def _ops_containing(self, named: dict[Op, list[str]]) -> list[Op]:
        """Returns the ops that contain the named nodes, except those that only absorbed the previous layer's bias."""
        primary = {op: {self._nodes[op][0], self._main_nodes[op]}.intersection(nodes) for op, nodes in named.items()}
        scopes_with_op = tuple(
            f"{posixpath.dirname(node)}/" for op in primary for node in primary[op] if node == self._main_nodes[op]
        )
        return [
            op
            for op, nodes in named.items()
            if primary[op] or any(not node.startswith(scopes_with_op) for node in nodes)
        ]


def computes_in_float(model: Flatbuffer, op: Op) -> bool:
    """Returns whether an op works on float32 values, and has no quantized input or output."""
    tensors = model.tensors_of(op, op.inputs + op.outputs)
    has_floats = op.code.name != "SHAPE" and any(tensor.dtype == "float32" for tensor in tensors)
    return has_floats and not any(tensor.is_quantized for tensor in tensors)


def _name_matchers(entry: str) -> Iterator[Callable[[str], bool]]:
    """Yields predicates that match a node's name against `entry`, from the strictest to the loosest.

    The caller uses the first predicate that matches any node.
    """
    layer, scope = tensor_name(entry.partition(";")[0]), f"/{entry.strip('/')}/"
    yield lambda node: node == layer
    yield lambda node: fnmatch.fnmatchcase(node, entry)
    yield lambda node: scope in f"/{node}/"
    yield lambda node: node.startswith(f"{entry}.")  # A PyTorch module inside another.
    # Keras traces the layer `dense` in the scope `dense_1`.
    yield lambda node: f"{scope[:-1]}_1/" in f"/{node}/"
    # Quantizing adds a digit to a name that it needs for two tensors.
    yield lambda node: node in map(tensor_name, itertools.islice(original_names(layer), 2))
