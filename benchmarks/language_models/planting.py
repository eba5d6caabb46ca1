"""Plants bugs in a float or quantized bundle of a Llama-like model, by editing its graph or its settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._llm.chat_settings import settings_for
from tflite_testing._llm.checkpoint import Checkpoint
from tflite_testing._tflite.bundle import DECODER, Bundle
from tflite_testing._tflite.constants import block_scales, stored_values
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema
from tflite_testing._tflite.writing import add_op_code, editable, pack, table

Edit = Callable[[Flatbuffer, Any], None]


def _decode_ops(model: Flatbuffer) -> list[Op]:
    return model.ops(model.entries["decode"].subgraph)


def _change_constant(model: Flatbuffer, tables: Any, tensor: Any, change: Callable[[np.ndarray], np.ndarray]) -> None:
    values = stored_values(model, tensor)
    tables.buffers[tensor.buffer].data = change(values).astype(values.dtype).ravel().view(np.uint8)


def scaled_weight(layer: str) -> Edit:
    def edit(model: Flatbuffer, tables: Any) -> None:
        op = next(op for op in _decode_ops(model) if op.code.name == "FULLY_CONNECTED" and op.layer.endswith(layer))
        weights = model.tensor(op.subgraph, op.inputs[1])
        if not weights.scales:
            scaled = block_scales(model, op.subgraph, weights) or weights
            return _change_constant(model, tables, scaled, lambda values: values * 1.01)
        for tensor in (tensor for graph in tables.subgraphs for tensor in graph.tensors):
            if tensor.buffer == weights.buffer:
                tensor.quantization.scale = tensor.quantization.scale * np.float32(1.01)
        return None

    return edit


def other_rotary_base(model: Flatbuffer, tables: Any) -> None:
    """Doubles the base, of which the frequencies are powers."""
    for entry in model.entries.values():
        op = next(op for op in model.ops(entry.subgraph) if op.code.name == "MUL" and "rotary" in op.layer)
        (tensor,) = (
            model.constants(op.subgraph)[index] for index in op.inputs if index in model.constants(op.subgraph)
        )
        _change_constant(model, tables, tensor, lambda values: values * 2 ** -(np.arange(values.size) / values.size))


def changed_input(signature: str, name: str, kernel: str, number: float, only_for: str = "") -> Edit:
    """Applies an op with a constant to an input, for all its readers or for those in the layer `only_for`."""

    def edit(model: Flatbuffer, tables: Any) -> None:
        entry = next(entry for key, entry in model.entries.items() if key.startswith(signature))
        graph, index = tables.subgraphs[entry.subgraph], entry.inputs[name]
        given, constant = graph.tensors[index], len(graph.tensors)
        value = np.array([number], model.tensor(entry.subgraph, index).dtype)
        tables.buffers.append(table("Buffer", data=value.view(np.uint8)))
        graph.tensors.append(table("Tensor", name="number", type=given.type, shape=[1], buffer=len(tables.buffers) - 1))
        graph.tensors.append(table("Tensor", name="changed", type=given.type, shape=given.shape))
        for op, operator in zip(model.ops(entry.subgraph), graph.operators, strict=True):
            if only_for in op.layer:
                operator.inputs = [constant + 1 if operand == index else operand for operand in op.inputs]
        options = "MaximumMinimumOptions" if kernel == "MINIMUM" else f"{kernel.title()}Options"
        added = table("Operator", opcodeIndex=add_op_code(tables, kernel), inputs=[index, constant])
        added.outputs, added.builtinOptions = [constant + 1], table(options)
        added.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        graph.operators.insert(0, added)

    return edit


def swapped_caches(side: str) -> Edit:
    """Swaps the keys of the first two layers, among the inputs or the outputs of decode."""

    def edit(_: Flatbuffer, tables: Any) -> None:
        (signature,) = (signature for signature in tables.signatureDefs if signature.signatureKey == b"decode")
        first, second = (item for item in getattr(signature, side) if item.name in (b"kv_cache_k_0", b"kv_cache_k_1"))
        first.tensorIndex, second.tensorIndex = second.tensorIndex, first.tensorIndex

    return edit


# Each bug in the graph, with the layer that a failure must name.
GRAPH_BUGS: dict[str, tuple[Edit, str]] = {
    "weight": (scaled_weight(".1.mlp.up_proj"), "model.layers.1.mlp.up_proj"),
    "rotary base": (other_rotary_base, "model.layers.0.self_attn"),
    "position": (changed_input("decode", "input_pos", "ADD", 1, "rotary"), "model.layers.0.self_attn"),
    "mask": (changed_input("decode", "mask", "MUL", 0), "model.layers.0.self_attn"),
    "swapped caches": (swapped_caches("outputs"), "model.layers.0.self_attn"),
}


def plant(edit: Edit, source: Path, output: Path) -> Path:
    """Writes a copy of a bundle with an edited graph."""
    whole, model = Bundle(source), Flatbuffer.read(source)
    edit(model, tables := editable(model))
    whole.write(output, {whole.models[DECODER]: pack(tables)})
    return output


def with_settings(checkpoint: Checkpoint, source: Path, output: Path, **changes: Any) -> Path:
    """Writes a copy of a bundle with another `template`, `start` token or list of `stops`."""
    whole = Bundle(source)
    assert whole.settings
    settings = dict(zip(("template", "start", "stops"), settings_for(checkpoint), strict=True)) | changes
    whole.write(
        output, {whole.settings: checkpoint.call("edit_settings", bytes(whole.read(whole.settings)), **settings)}
    )
    return output
