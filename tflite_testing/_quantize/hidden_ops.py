"""Keeps ops in float by showing them to TensorFlow's quantizer as custom ops.

Its own list of ops to leave out is not enough. It misses a fused op whose name it has rewritten, as with a batch norm
folded in, and it quantizes a listed pooling op and the weights of a listed transposed convolution.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, decode, schema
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
