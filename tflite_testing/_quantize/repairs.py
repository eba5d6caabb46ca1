"""Works around ai-edge-quantizer's bugs: tiny weights, odd widths, broadcast constants and shared outputs."""

import copy
import re
from typing import Any

import numpy as np

from tflite_testing._core.tensors import quantized_range
from tflite_testing._quantize.float_layers import drop_unused_op_codes
from tflite_testing._quantize.recipes import NO_QUANTIZE, Rules, recipe_manager
from tflite_testing._tflite.constants import BIAS_OPERANDS, block_scales, integer_bias, stored_values
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import add_op_code, editable, pack, table

_LARGEST_BIAS = 2.0**30  # The rest of int32 is for the sum of products.
_SEPARATE = ";rules_tflite_output"  # Ends the name of a tensor that `with_separate_outputs` adds.
_BLOCK_SIZES = (256, 128, 64, 32)


def rules_for_odd_widths(model: Flatbuffer, rules: Rules) -> Rules:
    """Returns rules for the layers whose width is no multiple of their block size, on which the quantizer would fail.

    Such a layer gets the largest smaller block that fits, or else 8 bits with a scale for each channel.
    """
    manager, added = recipe_manager(rules), []
    for op in (op for op in model.all_ops() if op.code.name in ("EMBEDDING_LOOKUP", "FULLY_CONNECTED")):
        name = model.tensor(op.subgraph, op.outputs[0]).name
        algorithm, config = manager.get_quantization_configs(op.code.name, f"{name};")
        if algorithm == NO_QUANTIZE or not config.weight_tensor_config:
            continue
        blocks = re.search(r"BLOCKWISE_(\d+)", str(config.weight_tensor_config.granularity))
        width = model.tensor(op.subgraph, op.inputs[1]).stored_shape[-1]
        if blocks and width % int(blocks[1]):
            size = next((size for size in _BLOCK_SIZES if size < int(blocks[1]) and width % size == 0), None)
            settings = config.to_dict()
            settings["weight_tensor_config"] |= (
                {"granularity": f"BLOCKWISE_{size}"} if size else {"granularity": "CHANNELWISE", "num_bits": 8}
            )
            regex = f"^{re.escape(name)};"
            added.append({"regex": regex, "operation": op.code.name, "algorithm_key": algorithm, "op_config": settings})
    return added


def wider_weight_ranges(float_model: Flatbuffer, quantized: Flatbuffer) -> dict[str, dict[str, Any]]:
    """Returns ranges, by the name of the weights, with which every bias of the quantized model would fit.

    A bias has the scale of the input times that of the weights. If that is tiny, the quantizer saturates the bias.
    """
    ranges = {}
    for op in quantized.all_ops():
        bias = integer_bias(quantized, op)
        if not bias or bias.dtype != "int32":
            continue
        if np.abs(stored_values(quantized, bias, op.subgraph).astype(np.float64)).max(initial=0) <= _LARGEST_BIAS:
            continue
        activation, weights, _ = (quantized.tensor(op.subgraph, op.inputs[at]) for at in BIAS_OPERANDS[op.code.name])
        originals = {tensor.name: tensor for tensor in float_model.constants(op.subgraph).values()}
        if not {weights.name, bias.name} <= originals.keys():
            continue  # The audit reports the bias.
        needed = np.abs(stored_values(float_model, originals[bias.name], op.subgraph)).ravel()
        needed = needed / (activation.scales[0] * _LARGEST_BIAS)
        scales = np.maximum(weights.scales, needed if len(weights.scales) > 1 else needed.max())
        shape = [1] * len(weights.stored_shape)
        shape[-1 if op.code.name == "DEPTHWISE_CONV_2D" else 0] = len(scales)
        bounds = (scales * quantized_range(weights.dtype)[1]).astype(np.float32).reshape(shape)
        ranges[weights.name] = {"min": -bounds, "max": bounds}
    return ranges


def with_scalar_ranges(model: Flatbuffer, ranges: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Makes a scalar of each activation's range, which an op may share with a constant of another rank."""
    constants = {tensor.name for at in range(model.subgraph_count) for tensor in model.constants(at).values()}
    return ranges | {
        name: found | {end: np.squeeze(found[end]) for end in ("min", "max") if end in found}
        for name, found in ranges.items()
        if name not in constants
    }


def with_positive_block_scales(quantized: bytes) -> bytes:
    """Gives each block of weights whose scale has underflowed to 0, which XNNPACK refuses, zeros and a usable scale."""
    model, tables = Flatbuffer.read(quantized), None
    for subgraph in range(model.root.SubgraphsLength()):
        for weights in model.constants(subgraph).values():
            if not (tensor := block_scales(model, subgraph, weights)):
                continue
            scales = stored_values(model, tensor).ravel()
            if (is_empty := scales == 0).any():
                tables = tables or editable(model)
                blocks = model.data(weights.buffer).reshape(scales.size, -1)
                tables.buffers[weights.buffer].data = np.where(is_empty[:, None], np.uint8(0), blocks).ravel()
                usable = np.where(is_empty, np.finfo(np.float16).smallest_normal, scales).astype(scales.dtype)
                tables.buffers[tensor.buffer].data = usable.view(np.uint8)
    return pack(tables) if tables else quantized


def with_separate_outputs(model: Flatbuffer) -> Flatbuffer:
    """Puts a CAST that changes nothing before each float output that an op also reads.

    To return such a tensor in float, the quantizer dequantizes it for its quantized readers too, or else not at all.
    """
    tables = editable(model)
    shared = [
        (subgraph, tensor)
        for subgraph in sorted({entry.subgraph for entry in model.entries.values()})
        for tensor in model.tensors(subgraph)
        if tensor.dtype == "float32"
        and tensor.index in tables.subgraphs[subgraph].outputs
        and any(tensor.index in op.inputs for op in model.ops(subgraph))
    ]
    for subgraph, tensor in shared:
        graph, cast = tables.subgraphs[subgraph], add_op_code(tables, "CAST")
        graph.tensors.append(output := copy.copy(graph.tensors[tensor.index]))
        output.name, output.buffer = tensor.name + _SEPARATE, 0
        graph.operators.append(
            table("Operator", opcodeIndex=cast, inputs=[tensor.index], outputs=[len(graph.tensors) - 1])
        )
        _replace_output(tables, subgraph, tensor.index, len(graph.tensors) - 1)
    return Flatbuffer.read(pack(tables)) if shared else model


def without_separators(quantized: bytes) -> bytes:
    """Removes the ops that `with_separate_outputs` added."""
    model = Flatbuffer.read(quantized)
    casts = (op for op in model.all_ops() if op.code.name == "CAST")
    if not (added := [op for op in casts if model.tensor(op.subgraph, op.outputs[0]).name.endswith(_SEPARATE)]):
        return quantized
    tables = editable(model)
    for op in reversed(added):
        _replace_output(tables, op.subgraph, op.outputs[0], op.inputs[0])
        del tables.subgraphs[op.subgraph].operators[op.index]
    drop_unused_op_codes(tables)
    return pack(tables)


def _replace_output(tables: Any, subgraph: int, old: int, new: int) -> None:
    graph = tables.subgraphs[subgraph]
    graph.outputs = [new if index == old else index for index in graph.outputs]
    for signature in (signature for signature in tables.signatureDefs if signature.subgraphIndex == subgraph):
        for output in (output for output in signature.outputs if output.tensorIndex == old):
            output.tensorIndex = new
