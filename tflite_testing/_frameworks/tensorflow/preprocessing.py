"""Infers the range of values that an input expects, from the ops that first rescale, normalize or quantize it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import MIN_DOWNSCALING
from tflite_testing._core.runner import ExpectedRange
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.graph_walk import (
    CALL_OPS,
    FAKE_QUANT_PREFIXES,
    SHAPE_OPS,
    data_inputs,
    needed_nodes,
    node_name,
)
from tflite_testing._inputs.patterns import is_image

_AFFINE_OPS = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "Sub")
_PASS_THROUGH_OPS = ("Cast", "Identity")
_MAX_MAGNITUDE = 2**16
_PIXEL_RANGE_TOPS = (64, 256)  # Image preprocessing maps some value between these two to 1.


def may_have_preprocessing(graph_def: Any, tensor: str) -> bool:
    """Says whether an input tensor goes straight into an op that may rescale or quantize it.

    This is a cheap check to make before `infer_input_range`, since that needs the calls inlined, which is slow.
    """
    return any(
        op in _AFFINE_OPS or op.startswith(FAKE_QUANT_PREFIXES) for op in _first_ops(graph_def, graph_def.node, tensor)
    )


def infer_input_range(flat: Any, key: str, name: str, sample: Tensors) -> ExpectedRange | None:
    """Returns the range of the input `name` that the model's preprocessing maps to [-1, 1], or that it quantizes to.

    Returns None if the first ops do not look like preprocessing. `flat` is the source with its calls inlined, and
    `sample` is any sample of the signature `key`, from which the shapes are taken.
    """
    endpoint = flat.endpoints[key]
    tensor, is_quantized = _end_of_preprocessing(flat, key, name)
    if node_name(tensor) in map(node_name, endpoint.outputs.values()) or tensor == endpoint.inputs[name]:
        return None

    def preprocess(value: float) -> np.ndarray:
        return flat.fetch(key, sample | {name: np.full_like(sample[name], value)}, {"": tensor})[""].astype(np.float64)

    offset, shape = preprocess(0), sample[name].shape
    if offset.shape != shape or not offset.size:
        return None
    if is_quantized:
        return _clipping_range(preprocess)
    with np.errstate(all="ignore"):
        probe = _MAX_MAGNITUDE / 2**6
        slope = (preprocess(probe) - offset) / probe
        centre, radius = -offset / slope, 1 / np.abs(slope)
        low, high = centre - radius, centre + radius
    if not np.abs([low, high]).max() <= _MAX_MAGNITUDE:  # Also true for NaN.
        return None
    # Preprocessing scales an input down a lot, or centres a positive one. Anything else is ordinary arithmetic.
    if not ((high - low).max() >= 2 * MIN_DOWNSCALING or low.max() >= 0):
        return None
    if is_image(shape) and _PIXEL_RANGE_TOPS[0] <= high.min() and high.max() <= _PIXEL_RANGE_TOPS[1]:
        return ExpectedRange([0.0], [255.0], "the model rescales it as pixels")
    low, high = (bound.reshape(-1, shape[-1] if shape else 1).astype(np.float32) for bound in (low, high))
    axis = 0 if np.ptp(low) or np.ptp(high) else None  # One range for each channel, unless all are equal.
    return ExpectedRange(
        np.ravel(low.min(axis)).tolist(), np.ravel(high.max(axis)).tolist(), "the model rescales it from that range"
    )


def _end_of_preprocessing(flat: Any, key: str, name: str) -> tuple[str, bool]:
    """Follows an input through casts and arithmetic with constants, up to and including a FakeQuant node.

    Returns the last tensor of that chain, and whether the walk reached a FakeQuant node.
    """
    endpoint, nodes = flat.endpoints[key], flat.nodes(key)
    tensor, inputs = endpoint.inputs[name], set(map(node_name, endpoint.inputs.values()))
    is_quantized = False
    while not is_quantized and len(readers := _readers(nodes, tensor)) == 1:
        (node,) = readers
        operands = data_inputs(node)
        others = [operand for operand in operands if node_name(operand) != node_name(tensor)]
        is_quantized = node.op.startswith(FAKE_QUANT_PREFIXES)
        is_divisor = node.op == "RealDiv" and others == operands[:1]
        is_affine = node.op in _AFFINE_OPS and others and not is_divisor
        is_preprocessing = is_quantized or is_affine or node.op in _PASS_THROUGH_OPS
        if not is_preprocessing or _depends_on(flat.graph_def, others, inputs):
            break
        tensor = f"{node.name}:0"
    return tensor, is_quantized


def _clipping_range(preprocess: Callable[[float], np.ndarray]) -> ExpectedRange | None:
    """Returns the range that a FakeQuant node clips an input to, or None if the input is rescaled before that."""
    low, high = float(preprocess(-_MAX_MAGNITUDE).min()), float(preprocess(_MAX_MAGNITUDE).max())
    is_first = low < high and np.allclose(preprocess(high).max(), high) and np.allclose(preprocess(low).min(), low)
    return ExpectedRange([low], [high], "the model quantizes it to that range") if is_first else None


def _readers(nodes: Any, tensor: str) -> list[Any]:
    """Returns the nodes that read a tensor's values, rather than only its shape."""
    name = node_name(tensor)
    return [node for node in nodes if name in map(node_name, data_inputs(node)) and node.op not in SHAPE_OPS]


def _depends_on(graph_def: Any, tensors: list[str], inputs: set[str]) -> bool:
    """Says whether the values of any of the tensors depend on the nodes named in `inputs`.

    Control edges do not count, since an inlined constant may have one from an input.
    """
    nodes = {node.name: node for node in needed_nodes(graph_def, tensors)}
    pending, seen = list(map(node_name, tensors)), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name in nodes:
                pending += map(node_name, data_inputs(nodes[name]))
    return not inputs.isdisjoint(seen)


def _first_ops(graph_def: Any, nodes: Any, tensor: str) -> Iterator[str]:
    """Yields the types of the first ops that compute with a tensor, looking through calls, Cast and Identity."""
    for node in _readers(nodes, tensor):
        if node.op in CALL_OPS:
            name = node.attr["f"].func.name
            (called,) = (function for function in graph_def.library.function if function.signature.name == name)
            for edge, argument in zip(node.input, called.signature.input_arg, strict=False):
                if node_name(edge) == node_name(tensor):
                    yield from _first_ops(graph_def, called.node_def, argument.name)
        elif node.op in _PASS_THROUGH_OPS:
            yield from _first_ops(graph_def, nodes, node.name)
        else:
            yield node.op
