"""Writes a model of one builtin op, for the ops that the converter never emits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors, dtype_name, pack_strings
from tflite_testing._optests.archive.cases import ExampleCall
from tflite_testing._optests.define.declaration import Builtin, Input
from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import one_code_model, signature_def, table

_LEFT_OUT = -1


def one_op_model(builtin: Builtin, operands: Mapping[str, Input | None], held: Tensors, call: ExampleCall) -> bytes:
    """`held` has the values of the constants and states. `call` gives the other tensors their types and shapes."""
    arrays = {**call.inputs, **held, **call.outputs}
    indices = {name: index for index, name in enumerate(arrays)}
    buffers, tensors = [], []
    for name, array in arrays.items():
        spec = operands.get(name)
        tensor = table("Tensor", name=name, shape=list(array.shape), hasRank=True, isVariable=bool(spec and spec.state))
        tensor.type = getattr(schema.TensorType, dtype_name(array).upper())
        if spec and spec.constant:
            content = pack_strings(array) if dtype_name(array) == "string" else array.tobytes()
            buffers.append(np.frombuffer(content, np.uint8))
            tensor.buffer = len(buffers)
        tensors.append(tensor)

    inputs, outputs = ([indices[name] for name in side] for side in (call.inputs, call.outputs))
    operator = table("Operator", inputs=[indices.get(name, _LEFT_OUT) for name in operands], outputs=outputs)
    _set_options(operator, builtin)
    number = _member(schema.BuiltinOperator, builtin.name, "builtin op")
    fed, given = ({name: indices[name] for name in side} for side in (call.inputs, call.outputs))
    graph: Any = {"name": "main", "tensors": tensors, "inputs": inputs, "outputs": outputs, "operators": [operator]}
    return one_code_model(
        number, builtin.version, buffers=buffers, signature=signature_def(DEFAULT_SIGNATURE, fed, given), **graph
    )


def _set_options(operator: Any, builtin: Builtin) -> None:
    if builtin.options_table is None:
        return
    # The schema's first union of options is full, and newer ops are in a second.
    union = "2" if hasattr(schema.BuiltinOptions2, builtin.options_table) else ""
    kind = _member(getattr(schema, f"BuiltinOptions{union}"), builtin.options_table, "table of options")
    for name in builtin.fields:
        _member(table(builtin.options_table), name, f"field of {builtin.options_table}")
    setattr(operator, f"builtinOptions{union}Type", kind)
    setattr(operator, f"builtinOptions{union}", table(builtin.options_table, **builtin.fields))


def _member(owner: Any, name: str, role: str) -> Any:
    if name not in vars(owner):
        raise RequestError(f"Builtin: {name!r} is not a {role}. {nearest(name, vars(owner))}")
    return vars(owner)[name]
