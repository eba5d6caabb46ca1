"""Plants a bug in a PyTorch program, and converts it with plain litert-torch.

So the bug's module is known without any pairing, and the file is a real converter's output.
"""

import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tflite_testing._frameworks.torch.effects import op_name

Edit = Callable[[], None]

aten = torch.ops.aten
_OTHER_FUNCTIONS = {
    **dict.fromkeys(("relu", "relu_", "hardswish", "silu"), aten.leaky_relu.default),
    "sigmoid": aten.hardsigmoid.default,
    "tanh": aten.hardtanh.default,
}
_WEIGHTED = ("conv1d", "conv2d", "conv_transpose2d", "linear")
_FOLDED = ("batch_norm",)  # A converter folds these into the weights before them.


def convert(path: Path, kind: str | None = None, seed: int = 0) -> tuple[bytes, list[str]] | None:
    """Returns the conversion of a model with a bug of this kind, and the modules that are the right answer.

    Returns None if the model has no place where such a bug changes the outputs on its example.
    """
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
    import litert_torch
    import transformers.modeling_outputs  # noqa: F401  # It registers the classes of outputs.

    for attempt in range(10):
        program = torch.export.load(path)
        module, (arguments, keywords), right = program.module(), program.example_inputs, []
        if kind:
            with torch.no_grad():
                before = pytree.tree_leaves(module(*arguments, **keywords))
                places = [(node, edit) for node in module.graph.nodes for edit in _edits(module, node, kind)]
                if not places:
                    return None
                node, edit = random.Random(f"{path.name} {kind} {seed} {attempt}").choice(places)
                right = _right_answers(node)
                edit()
                module.recompile()
                after = pytree.tree_leaves(module(*arguments, **keywords))
            if all(
                torch.allclose(old, new, 0, 1e-3 * float(old.abs().max()))
                for old, new in zip(before, after, strict=True)
            ):
                continue
        return bytes(litert_torch.convert(module, arguments, keywords).model_content()), right
    return None


def _edits(module: fx.GraphModule, node: fx.Node, kind: str) -> Iterator[Edit]:
    name = op_name(node)
    if kind in ("weight", "bias"):
        for operand in node.all_input_nodes:
            if operand.op == "get_attr" and kind in operand.target.rpartition(".")[2]:
                yield lambda operand=operand: module.get_parameter(operand.target).mul_(1.01 if kind == "weight" else 0)  # type: ignore[misc]
    elif kind == "option":
        if name in _OTHER_FUNCTIONS:
            yield lambda: setattr(node, "target", _OTHER_FUNCTIONS[name])
        elif name == "gelu":
            yield lambda: setattr(node, "target", aten.silu.default)
        elif name == "layer_norm":
            yield lambda: setattr(node, "args", (*node.args[:4], 0.05))
        elif name == "softmax":
            yield lambda: node.update_arg(1, 0)
        elif name == "scaled_dot_product_attention":
            yield lambda: node.update_kwarg("scale", 0.5)
        elif name == "pad":
            yield lambda: node.update_arg(1, node.args[1][::-1])
        elif name == "upsample_bilinear2d":
            yield lambda: node.update_arg(2, True)
    elif name in ("sub", "scaled_dot_product_attention"):
        yield lambda: setattr(node, "args", (node.args[1], node.args[0], *node.args[2:]))
    elif name in ("cat", "stack"):
        yield lambda: node.update_arg(0, node.args[0][::-1])


def _right_answers(node: Any) -> list[str]:
    """Returns a node's module, or its name if it is in the model's own forward.

    A norm or an activation may become a part of the layer before it, which is then right too.
    """
    path = list(node.meta["nn_module_stack"].values())[-1][0]
    is_fused = op_name(node) in (*_FOLDED, "relu", "relu_") and op_name(node.args[0]) in (
        *_WEIGHTED,
        *_FOLDED,
        "add",
        "add_",
    )
    return [path or node.name, *(_right_answers(node.args[0]) if is_fused else ())]
