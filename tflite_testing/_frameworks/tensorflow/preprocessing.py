"""Reads an input's range from what a source does to it first: rescale, normalize or quantize it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import LEAST_SHRINKING
from tflite_testing._core.runner import ExpectedRange
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.graph_walk import (
    CALL_OPS,
    FAKE_QUANT_PREFIXES,
    SHAPE_OPS,
    needed_nodes,
    node_name,
)
from tflite_testing._inputs.patterns import is_image

_AFFINE_OPS = ("Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "Sub")
_PASSING_OPS = ("Cast", "Identity")
_WIDEST = 2**16
_PIXELS = (64, 256)  # An image's front brings a value between these to 1.


def may_have_front(graph_def: Any, tensor: str) -> bool:
    """Without inlining anything, which takes long."""
    return any(
        op in _AFFINE_OPS or op.startswith(FAKE_QUANT_PREFIXES) for op in _first_ops(graph_def, graph_def.node, tensor)
    )


def read_front(flat: Any, key: str, name: str, zeros: Tensors) -> ExpectedRange | None:
    """The range that the front brings to -1 to 1. `flat` has its calls inlined."""
    endpoint, nodes, tensor = flat.endpoints[key], flat.nodes(key), flat.endpoints[key].inputs[name]
    inputs, outputs = (set(map(node_name, side.values())) for side in (endpoint.inputs, endpoint.outputs))
    rounds = False
    while not rounds and len(readers := _readers(nodes, tensor)) == 1:
        (node,) = readers
        operands = [one for one in node.input if not one.startswith("^")]
        others = [one for one in operands if node_name(one) != node_name(tensor)]
        rounds = node.op.startswith(FAKE_QUANT_PREFIXES)
        is_affine = node.op in _AFFINE_OPS and others and not (node.op == "RealDiv" and others == operands[:1])
        if not (rounds or is_affine or node.op in _PASSING_OPS) or _depends_on(flat.graph_def, others, inputs):
            break
        tensor = f"{node.name}:0"
    if node_name(tensor) in outputs or tensor == endpoint.inputs[name]:
        return None

    def at(value: float) -> np.ndarray:
        return flat.fetch(key, zeros | {name: np.full_like(zeros[name], value)}, {"": tensor})[""].astype(np.float64)

    offset, shape = at(0), zeros[name].shape
    if offset.shape != shape or not offset.size:
        return None
    if rounds:
        return _clipping_range(at)
    with np.errstate(all="ignore"):
        slope = (at(_WIDEST / 2**6) - offset) / (_WIDEST / 2**6)
        low, high = -offset / slope - 1 / np.abs(slope), -offset / slope + 1 / np.abs(slope)
    if not np.abs([low, high]).max() <= _WIDEST or not ((high - low).max() >= 2 * LEAST_SHRINKING or low.max() >= 0):
        return None
    if is_image(shape) and _PIXELS[0] <= high.min() and high.max() <= _PIXELS[1]:
        return ExpectedRange([0.0], [255.0], "the model rescales it as pixels")
    low, high = (bound.reshape(-1, shape[-1] if shape else 1).astype(np.float32) for bound in (low, high))
    axis = 0 if np.ptp(low) or np.ptp(high) else None
    return ExpectedRange(
        np.ravel(low.min(axis)).tolist(), np.ravel(high.max(axis)).tolist(), "the model rescales it from there"
    )


def _clipping_range(at: Callable[[float], np.ndarray]) -> ExpectedRange | None:
    """Of a FakeQuant node, if that comes first."""
    low, high = float(at(-_WIDEST).min()), float(at(_WIDEST).max())
    is_first = low < high and np.allclose(at(high).max(), high) and np.allclose(at(low).min(), low)
    return ExpectedRange([low], [high], "the model quantizes it to that range") if is_first else None


def _readers(nodes: Any, tensor: str) -> list[Any]:
    """Those that read its values."""
    name = node_name(tensor)
    reading = (node for node in nodes if any(node_name(one) == name and one[0] != "^" for one in node.input))
    return [node for node in reading if node.op not in SHAPE_OPS]


def _depends_on(graph_def: Any, tensors: list[str], inputs: set[str]) -> bool:
    """By their values: an inlined constant may wait for an input."""
    nodes = {node.name: node for node in needed_nodes(graph_def, tensors)}
    pending, seen = list(map(node_name, tensors)), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += [node_name(one) for one in nodes[name].input if one[0] != "^"] if name in nodes else []
    return not inputs.isdisjoint(seen)


def _first_ops(graph_def: Any, nodes: Any, tensor: str) -> Iterator[str]:
    for node in _readers(nodes, tensor):
        if node.op in CALL_OPS:
            (called,) = (one for one in graph_def.library.function if one.signature.name == node.attr["f"].func.name)
            for edge, argument in zip(node.input, called.signature.input_arg, strict=False):
                if node_name(edge) == node_name(tensor):
                    yield from _first_ops(graph_def, called.node_def, argument.name)
        elif node.op in _PASSING_OPS:
            yield from _first_ops(graph_def, nodes, node.name)
        else:
            yield node.op
