"""Draws small random modules for `fuzz`, and runs and converts them. This runs in the framework's Python.

The ops are the idioms that litert-torch rewrites: changes of layout around image ops, views, in-place ops, attention
and norms. In each function that adds one, `g` is the ModuleBuilder and `x` the tensor to apply it to. A seed and a
number always give the same module, until a function or a weight changes.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tflite_testing._core.errors import ConversionFailed, InputsRejected
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.external.piece import Piece, run_piece
from tflite_testing._frameworks.external.saved_node import SavedNode
from tflite_testing._frameworks.torch import batches, editor
from tflite_testing._frameworks.torch.interface import to_tensor
from tflite_testing._frameworks.torch.module_builder import Misfit, ModuleBuilder, ModuleTensor
from tflite_testing._frameworks.torch.saved_nodes import saved_nodes

_MAX_ATTEMPTS = 60
_ACTIVATIONS = (
    *(f"F.{name}($)" for name in ["relu", "relu6", "gelu", "silu", "elu", "leaky_relu", "softplus"]),
    *("F.hardswish($)", "F.hardsigmoid($)"),
    *(f"torch.{name}($)" for name in ["tanh", "sigmoid", "abs", "neg", "square", "sin"]),
    *("F.gelu($, approximate='tanh')", "torch.clamp($, -1, 1)", "torch.clamp($, min=0.5)", "F.hardtanh($, 0.0, 1.0)"),
)
_CHANGE_A_VIEW = """def change_view(x, view, change):
    result = x * 2
    change(view(result))
    return result


"""


def activation(g: ModuleBuilder, x: ModuleTensor) -> None:
    g.add(g.pick(*_ACTIVATIONS), x)


def arithmetic(g: ModuleBuilder, x: ModuleTensor) -> None:
    name = g.pick("add", "sub", "mul", "add", "mul", "maximum", "minimum")
    g.add(f"torch.{name}($, $)", *g.random.sample([x, g.partner(x)], 2))


def scaling(g: ModuleBuilder, x: ModuleTensor) -> None:
    g.add(f"torch.{g.pick('add', 'sub', 'mul', 'div', 'rsub')}($, {g.pick(0.5, -1, 2, 3.0, 6, -0.25)})", x)


def selection(g: ModuleBuilder, x: ModuleTensor) -> None:
    other = g.partner(x)
    if g.pick(True, False):
        g.add("torch.where($ > 0, $, $)", x, x, other)
    else:
        g.add(f"$.masked_fill($ < 0, {g.pick(0.0, -1.0, 2.5)})", x, other)


def reduction(g: ModuleBuilder, x: ModuleTensor) -> None:
    axes = g.pick(g.axis(x), g.axis(x), (-2, -1), (1, -1))
    g.add(f"$.{g.pick('mean', 'mean', 'sum', 'amax', 'amin', 'logsumexp')}({axes}, keepdim={g.pick(True, False)})", x)


def along_axis(g: ModuleBuilder, x: ModuleTensor) -> None:
    g.add(f"$.{g.pick('softmax', 'softmax', 'log_softmax', 'cumsum', 'flip')}({g.axis(x)})", x)


def layout(g: ModuleBuilder, x: ModuleTensor) -> None:
    order = tuple(g.random.sample(range(x.rank), x.rank))
    usual = [f"$.permute({order})", f"$.transpose({g.axis(x)}, {g.axis(x)})"]
    of_images = [
        *("$.permute(0, 2, 3, 1)", "$.permute(0, 3, 1, 2)", "$.contiguous(memory_format=torch.channels_last)"),
        *("F.pixel_shuffle($, 2)", "F.pixel_unshuffle($, 2)", "F.channel_shuffle($, 2)"),
    ]
    g.add(g.pick(*usual, *(of_images if x.rank == 4 else ())), x)


def view(g: ModuleBuilder, x: ModuleTensor) -> None:
    axis = g.axis(x)
    code = g.pick(
        *(f"$.flatten({axis})", "$.flatten(0, 1)", f"$.unflatten({axis}, (2, -1))", f"$.unflatten({axis}, (-1, 2))"),
        *(f"$.unsqueeze({axis})", f"$.squeeze({axis})", f"$.select({axis}, {g.pick(0, 1, -1)})"),
        *(f"$.chunk(2, {axis})[{g.pick(0, -1)}]", f"$.unfold({axis}, 2, {g.pick(1, 2)})", "$.diagonal(0, -2, -1)"),
    )
    g.add(code, x)


def slicing(g: ModuleBuilder, x: ModuleTensor) -> None:
    g.add(f"$[{_index(g, x)}]", x, name="slice")


def joining(g: ModuleBuilder, x: ModuleTensor) -> None:
    other = g.pick(*(other for other in g.results if other.shape == x.shape), g.weight(*x.shape))
    g.add(f"torch.{g.pick('cat', 'cat', 'stack')}([$, $], {g.axis(x)})", *g.random.sample([x, other], 2))


def moving(g: ModuleBuilder, x: ModuleTensor) -> None:
    axis = g.axis(x)
    g.add(g.pick(f"$.roll({g.pick(1, -2)}, {axis})", f"$.repeat_interleave(2, {axis})", "$.tile(2, 1)", "$.tril()"), x)


def padding(g: ModuleBuilder, x: ModuleTensor) -> None:
    sizes = [g.pick(0, 1, 1, 2) for _ in range(g.pick(2, 4, 4, 6))]
    option = g.pick("", "", "", ", value=-1.5", ", mode='reflect'", ", mode='replicate'")
    g.add(f"F.pad($, {sizes}{option})", x)


def in_place(g: ModuleBuilder, x: ModuleTensor) -> None:
    """Changes a tensor that other ops may have read or viewed, or may read later."""
    if g.pick(True, False):
        g.add(g.pick("$.relu_()", "$.mul_(0.5)", "$.clamp_(-1, 1)", "$.sigmoid_()"), x)
    else:
        g.add(f"$.{g.pick('add_', 'mul_', 'sub_')}($)", x, g.weight(*x.shape[-1:]))


def assignment(g: ModuleBuilder, x: ModuleTensor) -> None:
    part = g.pick(f"t[{_index(g, x)}]", f"t[{_index(g, x)}]", f"t.select({g.axis(x)}, 0)", "t.transpose(0, -1)[1:]")
    change = g.pick("zero_()", "fill_(1.5)", "add_(1)", "neg_()", "relu_()", "copy_(t.flip(0))")
    g.add(f"change_view($, lambda t: {part}, lambda t: t.{change})", x, functions=_CHANGE_A_VIEW)


def convolution(g: ModuleBuilder, x: ModuleTensor) -> None:
    x = _with_rank(g, x, g.pick(4, 4, 4, 3))
    axes, channels, size = x.rank - 2, x.shape[1], g.pick(1, 2, 3, 3)
    groups = g.pick(1, 1, channels, 2 - channels % 2)
    outputs = groups * g.pick(1, 2) if groups > 1 else g.pick(1, 3, 4)
    options = f"stride={g.pick(1, 1, 2)}, padding={g.pick(0, size // 2)}"
    if g.pick(False, False, False, True):
        name, weight = f"conv_transpose{axes}d", g.weight(channels, outputs, *[size] * axes)
    else:
        name, weight = f"conv{axes}d", g.weight(outputs, channels // groups, *[size] * axes)
        options = g.pick(options, options, "padding='same'") + f", dilation={g.pick(1, 1, 2)}, groups={groups}"
    if g.pick(True, False):
        g.add(f"F.{name}($, $, $, {options})", x, weight, g.weight(outputs))
    else:
        g.add(f"F.{name}($, $, {options})", x, weight)


def pooling(g: ModuleBuilder, x: ModuleTensor) -> None:
    size = g.pick(2, 3)
    window = f"{size}, {g.pick(1, 2)}, {g.pick(0, size // 2)}, ceil_mode={g.pick(False, False, True)}"
    code = g.pick(
        f"F.max_pool2d($, {window})",
        f"F.avg_pool2d($, {window}, count_include_pad={g.pick(True, False)})",
        f"F.adaptive_avg_pool2d($, {g.pick(1, 1, 2)})",
    )
    g.add(code, _with_rank(g, x, 4))


def resizing(g: ModuleBuilder, x: ModuleTensor) -> None:
    size = g.pick("scale_factor=2", "scale_factor=2", "scale_factor=1.5", "size=(4, 6)")
    mode = g.pick("", ", mode='bilinear'", ", mode='bilinear', align_corners=True")
    g.add(f"F.interpolate($, {size}{mode})", _with_rank(g, x, 4))


def product(g: ModuleBuilder, x: ModuleTensor) -> None:
    x, width = x if x.rank else _with_rank(g, x, 2), g.pick(1, 3, 4, 8)
    kind = g.pick("linear", "linear", "with bias", "with bias", "matmul", "einsum")
    if kind == "with bias":
        g.add("F.linear($, $, $)", x, g.weight(width, x.shape[-1]), g.weight(width))
    elif kind == "linear":
        g.add("F.linear($, $)", x, g.weight(width, x.shape[-1]))
    elif kind == "matmul":
        g.add("torch.matmul($, $)", x, g.pick(g.weight, g.input)(*x.shape[g.pick(0, -2) : -2], x.shape[-1], width))
    else:
        g.add(f"torch.einsum('...ij,...kj->...{g.pick('ik', 'ki')}', $, $)", x, g.input(*x.shape))


def attention(g: ModuleBuilder, x: ModuleTensor) -> None:
    query = _with_rank(g, x, g.pick(3, 4, 4))
    key, value = (g.pick(query, g.input(*query.shape)) for _ in range(2))
    length = query.shape[-2]
    mask = g.pick(g.constant(np.tri(length, dtype=bool)), g.weight(length, length))
    kind = g.pick("plain", "masked", "written out")
    if kind == "plain":
        option = g.pick("", ", is_causal=True", ", scale=0.25")
        g.add(f"F.scaled_dot_product_attention($, $, ${option})", query, key, value)
    elif kind == "masked":
        g.add("F.scaled_dot_product_attention($, $, $, $)", query, key, value, mask)
    else:
        scores = g.add("torch.div($, 2.0)", g.add("torch.matmul($, $.mT)", query, key))
        hidden = "$.masked_fill(~$, -torch.inf)" if mask.value.dtype == torch.bool else "($ + $)"
        g.add("torch.matmul($, $)", g.add(f"{hidden}.softmax(-1)", scores, mask, name="softmax"), value)


def norm(g: ModuleBuilder, x: ModuleTensor) -> None:
    x = x if x.rank > 2 else _with_rank(g, x, 3)
    channels, kind = x.shape[1], g.pick("layer", "group", "batch", "batch", "instance", "rms", "written out", "unit")
    if kind == "layer":
        shape = x.shape[-g.pick(1, 1, 2) :]
        g.add("F.layer_norm($, $.shape, $, $)", x, *[g.weight(*shape)] * 2, g.weight(*shape))
    elif kind == "group":
        g.add(f"F.group_norm($, {g.pick(1, 2)}, $, $)", x, g.weight(channels), g.weight(channels))
    elif kind == "batch":
        mean, variance = g.weight(channels), g.weight(channels, is_positive=True)
        g.add("F.batch_norm($, $, $, $, $)", x, mean, variance, g.weight(channels), g.weight(channels))
    elif kind == "instance":
        g.add("F.instance_norm($)", x)
    elif kind == "rms":
        g.add("F.rms_norm($, $.shape, $, eps=1e-5)", x, *[g.weight(x.shape[-1])] * 2)
    elif kind == "written out":
        mean_square = g.add(f"$.mean({g.axis(x)}, keepdim=True)", g.add("$.pow(2)", x))
        g.add("torch.mul($, $)", x, g.add("torch.rsqrt($ + 1e-3)", mean_square))
    else:
        g.add(f"F.normalize($, dim={g.axis(x)})", x)


_WEIGHTS: dict[Callable[[ModuleBuilder, ModuleTensor], None], int] = {
    **{activation: 4, arithmetic: 4, scaling: 3, selection: 1, reduction: 3, along_axis: 2},
    **{layout: 5, view: 4, slicing: 2, joining: 2, moving: 1, padding: 3, in_place: 2, assignment: 2},
    **{convolution: 5, pooling: 3, resizing: 1, product: 3, attention: 2, norm: 3},
}


def _index(g: ModuleBuilder, x: ModuleTensor) -> str:
    slices = [g.pick(":", ":", "1:", ":-1", "::2", "1::2", ":1") for _ in range(g.random.randint(1, x.rank or 1))]
    return ", ".join(["...", *slices] if g.pick(True, False) else slices)


def _with_rank(g: ModuleBuilder, x: ModuleTensor, rank: int) -> ModuleTensor:
    while x.rank != rank:
        x = g.add("$.unsqueeze(0)" if x.rank < rank else "$.flatten(0, 1)", x)
    return x


def draw(seed: int, numbers: Sequence[int]) -> list[tuple[Piece, dict[str, list[np.ndarray]]]]:
    """Returns the modules with these numbers, each with the samples of its inputs. They may have unused ops."""
    batches.prepare_process()
    return [_module(ModuleBuilder(seed, number)) for number in numbers]


def _module(g: ModuleBuilder) -> tuple[Piece, dict[str, list[np.ndarray]]]:
    sizes = [g.pick(1, 1, 2), g.pick(1, 2, 3, 4, 4, 8), g.pick(2, 4, 4, 5, 6), g.pick(2, 4, 4, 6, 7)]
    g.results.append(g.input(*sizes[-g.pick(4, 4, 4, 3, 2) :]))
    op_count = g.random.randint(2, 6)
    for _ in range(_MAX_ATTEMPTS):
        if len(g.ops) < op_count:
            (add_op,) = g.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
            with contextlib.suppress(Misfit):
                add_op(g, g.pick(*[g.results[-1]] * 5, g.pick(*g.results)))
    # A second output keeps the converter from fusing away a tensor that it must still return.
    return g.piece([g.results[-1], *g.random.sample(g.results[1:-1], g.pick(0, 0, 1) if len(g.results) > 2 else 0)])


def prepared(
    modules: Sequence[tuple[Piece, list[Tensors]]],
) -> list[tuple[list[Tensors], bytes | ConversionFailed] | None]:
    """Returns each module's outputs for its samples, and its conversion, or None if PyTorch rejects or overflows it."""
    batches.prepare_process()
    answers = {index: rows for index, module in enumerate(modules) if _are_usable(rows := run_piece(*module)) and rows}
    models = dict(zip(answers, batches.convert_each([_function(*modules[index]) for index in answers]), strict=True))
    return [
        None if (model := models.get(index)) is None or isinstance(model, InputsRejected) else (answers[index], model)
        for index in range(len(modules))
    ]


def nodes_of(piece: Piece, samples: list[Tensors]) -> list[SavedNode]:
    """Returns what the patterns of known bugs see of a module."""
    return saved_nodes(torch.export.export(*batches.as_module([_function(piece, samples)])))


def _are_usable(rows: list[Tensors] | None) -> bool:
    return all(value.size and np.isfinite(value).all() for row in rows or () for value in row.values())


def _function(piece: Piece, samples: list[Tensors]) -> batches.Function:
    forward = editor.module_of(piece).forward

    def call(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = forward(*inputs)
        return outputs if isinstance(outputs, tuple) else [outputs]

    return batches.Function(call, tuple(map(to_tensor, samples[0].values())), len(piece.outputs))
