"""Rewrites a GATHER of a table's rows as EMBEDDING_LOOKUP, the only form in which a table gets a scale for each row."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tflite_testing._quantize.hidden_ops import keep_used_op_codes
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema
from tflite_testing._tflite.macs import op_options
from tflite_testing._tflite.writing import add_op_code, editable, pack, table


def with_embedding_lookups(model: Flatbuffer, is_wanted: Callable[[str], bool]) -> Flatbuffer:
    """`is_wanted` is asked with the name of a GATHER's result."""
    gathers = [op for op in model.all_ops() if _takes_rows(model, op)]
    gathers = [op for op in gathers if is_wanted(model.tensor(op.subgraph, op.outputs[0]).name)]
    if not gathers:
        return model
    tables = editable(model)
    for op in reversed(gathers):
        tables.subgraphs[op.subgraph].operators[op.index : op.index + 1] = list(_lookup(model, tables, op))
    keep_used_op_codes(tables)
    return Flatbuffer.read(pack(tables))


def _takes_rows(model: Flatbuffer, op: Op) -> bool:
    if op.code.name != "GATHER":
        return False
    (rows, indices), options = model.tensors_of(op, op.inputs), op_options(model, op)
    is_table = rows.dtype == "float32" and len(rows.stored_shape) == 2 and len(model.data(rows.buffer)) > 0
    return is_table and indices.dtype == "int32" and options.axis == options.batchDims == 0


def _lookup(model: Flatbuffer, tables: Any, op: Op) -> Iterator[Any]:
    """That op takes a flat list of indices."""
    tensors, int32 = tables.subgraphs[op.subgraph].tensors, schema.TensorType.INT32
    rows, indices, result = model.tensors_of(op, op.inputs + op.outputs)
    width, count = rows.stored_shape[1], indices.stored_size

    def tensor(role: str, shape: list[int], **fields: Any) -> int:
        tensors.append(table("Tensor", name=f"{result.name};{role}", shape=shape, **{"type": int32, **fields}))
        return len(tensors) - 1

    def constant(role: str, values: list[int]) -> int:
        tables.buffers.append(table("Buffer", data=np.array(values, "<i4").view(np.uint8)))
        return tensor(role, [len(values)], buffer=len(tables.buffers) - 1)

    def operator(name: str, inputs: list[int], output: int, options: str = "", **fields: Any) -> Any:
        made = table("Operator", opcodeIndex=add_op_code(tables, name), inputs=inputs, outputs=[output])
        if options:
            made.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            made.builtinOptions = table(options, **fields)
        return made

    sizes = [-1 if size is None else size for size in indices.shape]
    length = -1 if -1 in sizes else count
    flat = tensor("indices", [count], shapeSignature=[length])
    found = tensor("rows", [count, width], shapeSignature=[length, width], type=schema.TensorType.FLOAT32)
    yield operator("RESHAPE", [indices.index, constant("flat", [-1])], flat)
    yield operator("EMBEDDING_LOOKUP", [flat, rows.index], found)
    if sizes and sizes.count(-1) <= 1:  # An unknown rank is stored as no axis.
        shape = constant("shape", [*sizes, width])
    else:
        outer, shape = tensor("outer", [len(sizes)]), tensor("shape", [len(sizes) + 1])
        yield operator("SHAPE", [indices.index], outer, "ShapeOptions", outType=int32)
        yield operator("CONCATENATION", [outer, constant("width", [width])], shape, "ConcatenationOptions")
    yield operator("RESHAPE", [found, shape], result.index)
