"""Plants a bug in one node of an ONNX model, so that the node is known without any pairing."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

Edit = Callable[[], None]

_OTHER_FUNCTIONS = {"Relu": "LeakyRelu", "Erf": "Tanh", "Sigmoid": "HardSigmoid"}
_MIN_CHANGE = 1e-3  # Of the largest output.
_ATTEMPTS = 10
_DYNAMIC_SIZE = 8


def plant(source: Path, kind: str, seed: int, target: Path) -> str | None:
    """Writes the model with a bug of this kind, and returns the name of its node.

    Returns None if the model has no place where such a bug changes the outputs, and leaves them finite.
    """
    before = _outputs(onnx.load(source))
    for attempt in range(_ATTEMPTS):
        model = onnx.load(source)
        readers = Counter(name for node in model.graph.node for name in node.input)
        own = {tensor.name: tensor for tensor in model.graph.initializer if readers[tensor.name] == 1}
        places = [(node, edit) for node in model.graph.node for edit in _edits(node, own, kind)]
        if not places:
            return None
        node, edit = random.Random(f"{source.name} {kind} {seed} {attempt}").choice(places)
        edit()
        after = _outputs(model)
        if np.isfinite(after).all() and np.abs(after - before).max() > _MIN_CHANGE * np.abs(before).max():
            onnx.save(model, target)
            return node.name
    return None


def _edits(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto], kind: str) -> Iterator[Edit]:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if kind == "weight":
        yield from (
            functools.partial(_scale, weights[name], 1.01) for name in node.input[:2] if _rank(weights, name) > 1
        )
    elif kind == "bias" and node.op_type in ("Conv", "Gemm", "Add", "LayerNormalization"):
        operands = node.input if node.op_type == "Add" else node.input[2:]
        yield from (functools.partial(_scale, weights[name], 0) for name in operands if _rank(weights, name) == 1)
    elif kind == "activation" and node.op_type in _OTHER_FUNCTIONS:
        yield lambda: setattr(node, "op_type", _OTHER_FUNCTIONS[node.op_type])
    elif kind == "padding or axis" and node.op_type == "Softmax":
        yield lambda: setattr(attributes["axis"], "i", 2)
    elif kind == "padding or axis" and "pads" in attributes and any(attributes["pads"].ints):
        yield functools.partial(_pad_one_side, attributes["pads"])
    elif kind == "swapped operands" and node.op_type in ("Sub", "Div"):
        yield node.input.reverse


def _rank(weights: dict[str, onnx.TensorProto], name: str) -> int:
    return len(weights[name].dims) if name in weights and weights[name].data_type == onnx.TensorProto.FLOAT else 0


def _scale(tensor: onnx.TensorProto, factor: float) -> None:
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))


def _pad_one_side(pads: onnx.AttributeProto) -> None:
    totals = np.reshape(pads.ints, (2, -1)).sum(axis=0).tolist()
    pads.ints[:] = totals + [0] * len(totals)


def _outputs(model: onnx.ModelProto) -> np.ndarray:
    """Returns all outputs for one random sample. Integers are 0 or 1, which suits ids and masks alike."""
    options, generator = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session, sample = onnxruntime.InferenceSession(model.SerializeToString(), options), {}
    for value in session.get_inputs():
        shape = [size if isinstance(size, int) else _DYNAMIC_SIZE for size in value.shape]
        is_float = value.type == "tensor(float)"
        sample[value.name] = (
            generator.uniform(-1, 1, shape).astype("f") if is_float else generator.integers(2, size=shape)
        )
    return np.concatenate([output.ravel() for output in session.run(None, sample)])
