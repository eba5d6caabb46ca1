"""Adds the ops whose random operands take more than a line to choose: products, convolutions, slices and so on."""

from collections.abc import Callable
from typing import Any

from tflite_testing._frameworks.tensorflow.random_graphs.builder import Operand, RandomBuilder

_PADDINGS = ("SAME", "VALID")


def matrix_product(g: RandomBuilder, op: str, x: Operand) -> Operand:
    """Adds a matrix product with x on either side. The other operand is a weight or any tensor, even x itself."""
    is_left, transpose_left, transpose_right = g.chance(0.8), g.chance(0.15), g.chance(0.35)
    width = g.width()
    if is_left:
        inner = x.shape[-2 if transpose_left else -1]
        matrix = [width, inner] if transpose_right else [inner, width]
    else:
        inner = x.shape[-1 if transpose_right else -2]
        matrix = [inner, width] if transpose_left else [width, inner]
    broadcast_batch, new_batch = [g.pick(size, 1) for size in x.shape[:-2]], [g.size()]
    batch: list[Any] = g.pick([], [], list(x.shape[:-2]), broadcast_batch, [] if op == "MatMul" else new_batch)
    other = g.pick(x, *g.tensors[-3:]) if g.chance(0.3) else g.weights(*batch, *matrix)
    left, right = (x, other) if is_left else (other, x)
    if op == "MatMul":
        return g.op(op, left, right, transpose_a=transpose_left, transpose_b=transpose_right)
    return g.op(op, left, right, adj_x=transpose_left, adj_y=transpose_right)


def einsum(g: RandomBuilder, op: str, x: Operand) -> Operand:
    x_axes = "abcd"[: x.rank]
    sizes = dict(zip(x_axes, x.shape, strict=True)) | {"y": g.size(), "z": g.size()}
    shared = g.shuffled(x_axes)[: g.pick(1, 1, 2, 2, 3)]
    weight_axes = g.shuffled([*shared, *"yz"[: g.pick(0, 1, 1, 1, 2)]])
    kept = [letter for letter in dict.fromkeys([*x_axes, *weight_axes]) if letter not in shared[: g.pick(1, 1, 2)]]
    equation = f"{x_axes},{''.join(weight_axes)}->{''.join(g.shuffled(kept) if g.chance(0.3) else kept)}"
    return g.op(op, [x, g.weights(*map(sizes.__getitem__, weight_axes))], equation=equation)


def convolution(g: RandomBuilder, op: str, x: Operand) -> Operand:
    window = [g.pick(1, 1, 2, 3, 3) for _ in x.shape[2:]]
    channels = x.sizes[-1] // (2 if op == "Conv2D" and x.sizes[-1] % 2 == 0 and g.chance(0.1) else 1)
    weights = g.weights(*window, channels, g.pick(1, 1, 2) if op.startswith("Depthwise") else g.width())
    stride = g.pick(1, 1, 2)
    # TensorFlow's CPU kernels do not support dilation in the other cases, and some silently ignore it.
    dilation = g.pick(1, 1, 1, 2) if op == "Conv2D" and stride == 1 else 1
    spacing = {name: [1, *[step] * len(window), 1] for name, step in (("strides", stride), ("dilations", dilation))}
    if op != "Conv3D" and g.chance(0.1):
        explicit = [0, 0, *(g.pick(0, 1) for _ in range(4)), 0, 0]
        return g.op(op, x, weights, padding="EXPLICIT", explicit_paddings=explicit, **spacing)
    return g.op(op, x, weights, padding=g.pick(*_PADDINGS), **spacing)


def transposed_convolution(g: RandomBuilder, op: str, x: Operand) -> Operand:
    window, stride, channels, padding = g.pick(1, 2, 3), g.pick(1, 2), g.size(), g.pick(*_PADDINGS)
    sizes = [size * stride if padding == "SAME" else (size - 1) * stride + window for size in x.sizes[1:3]]
    weights = g.weights(window, window, channels, x.sizes[3])
    return g.op(op, [x.sizes[0], *sizes, channels], weights, x, strides=[1, stride, stride, 1], padding=padding)


def dilated_convolution(g: RandomBuilder, _: str, x: Operand) -> Operand:
    """Adds a dilated convolution as TensorFlow writes it: SpaceToBatchND, a convolution, and BatchToSpaceND.

    The paddings and crops do not always correspond to SAME or VALID.
    """
    window = g.pick(2, 3)
    before, after = g.pick((window - 1,) * 2, (window - 1,) * 2, (0, 0), (2, 0))
    extra = [(size + before + after) % 2 for size in x.sizes[1:3]]
    y = g.op("SpaceToBatchND", x, [2, 2], [[before, after + amount] for amount in extra])
    op = g.pick("Conv2D", "DepthwiseConv2dNative")
    y = g.op(op, y, g.weights(window, window, x.sizes[3], g.pick(1, 2)), strides=[1] * 4, padding="VALID")
    return g.op("BatchToSpaceND", y, [2, 2], [[g.chance(0.1), amount] for amount in extra])


def convolution_1d(g: RandomBuilder, _: str, x: Operand) -> Operand:
    weights = g.weights(1, g.pick(1, 2, 3), x.sizes[-1], g.width())
    y = g.op("Conv2D", g.op("ExpandDims", x, -3), weights, strides=[1, 1, g.pick(1, 2), 1], padding=g.pick(*_PADDINGS))
    return g.op("Squeeze", y, squeeze_dims=[-3])


def pool(g: RandomBuilder, op: str, x: Operand) -> Operand:
    window, strides = ([1, g.pick(*choices), g.pick(*choices), 1] for choices in ((1, 2, 2, 3), (1, 1, 2)))
    return g.op(op, x, ksize=window, strides=strides, padding=g.pick(*_PADDINGS))


def resize(g: RandomBuilder, op: str, x: Operand) -> Operand:
    sizes = [g.pick(size, 2 * size, g.size(), 1) for size in x.sizes[1:3]]
    return g.op(op, x, sizes, **g.pick({}, {"align_corners": True}, {"half_pixel_centers": True}))


def batch_norm(g: RandomBuilder, op: str, x: Operand) -> Operand:
    scale, offset, mean = (g.constant(x.shape[-1:], special=0.2) for _ in range(3))
    variance = g.constant_of([g.pick(0.5, 1, 4) for _ in range(x.sizes[-1])], x.dtype)
    return g.op(op, x, scale, offset, mean, variance, is_training=False)


def broadcast_to(g: RandomBuilder, op: str, x: Operand) -> Operand:
    new_axis = g.size()
    leading = [new_axis] if g.chance() else []
    return g.op(op, x, leading + [g.size() if size == 1 else size for size in x.sizes])


def slice_(g: RandomBuilder, op: str, x: Operand) -> Operand:
    begin = [g.pick(0, *range(size)) for size in x.sizes]
    sizes = [g.pick(-1, size - start, *range(1, size - start)) for size, start in zip(x.sizes, begin, strict=True)]
    return g.op(op, x, begin, sizes)


def strided_slice(g: RandomBuilder, op: str, x: Operand) -> Operand:
    """Adds a StridedSlice with any mix of the ranges, indices, ellipsis and new axes that Python indexing allows."""
    forms = [g.pick("all", "range", "range", "index") for _ in x.shape[: g.pick(*range(1, x.rank + 1))]]
    sizes = list(x.sizes[: len(forms)])
    if g.chance(0.15):
        forms, sizes = ["ellipsis", *forms], [1, *x.sizes[-len(forms) :]]
    if g.chance(0.15):
        forms.insert(at := g.pick(*range(len(forms) + 1)), "new_axis")
        sizes.insert(at, 1)
    begin, end, strides = [0] * len(forms), [0] * len(forms), [1] * len(forms)
    masks = dict.fromkeys(["begin", "end", "ellipsis", "new_axis", "shrink_axis"], 0)
    for at, (form, size) in enumerate(zip(forms, sizes, strict=True)):
        set_masks = {"all": ["begin", "end"], "index": ["shrink_axis"]}.get(form, [form])
        if form == "index":
            begin[at] = g.pick(*range(-size, size))
            end[at] = begin[at] + 1
        elif form == "range":
            low = g.pick(*range(size))
            high, strides[at] = g.pick(*range(low + 1, size + 1), size + 2), g.pick(1, 1, 1, 2, -1, -2)
            begin[at], end[at] = (low, high) if strides[at] > 0 else (high - 1, low - 1 - size)
            if begin[at] < size and g.chance(0.3):
                begin[at] -= size
            set_masks = [name for name in ("begin", "end") if g.chance(0.3)]
        for name in set_masks:
            masks[name] |= 1 << at
    return g.op(op, x, begin, end, strides, **{f"{name}_mask": mask for name, mask in masks.items()})


def gather(g: RandomBuilder, op: str, x: Operand) -> Operand:
    axis = g.axis(x.rank)
    if g.chance(0.2):  # With consecutive indices, the converter may drop the op or make it a slice.
        return g.op(op, x, list(range(g.pick(0, 0, 1), x.sizes[axis])), axis)
    batch_dims = int(axis % x.rank > 0 and g.chance(0.25))
    shape = [*x.sizes[:batch_dims], *g.pick([], [g.size()], [g.size()], [g.size(), g.size()])]
    return g.op(op, x, g.indices(shape, x.sizes[axis]), axis, batch_dims=batch_dims)


def concatenate(g: RandomBuilder, op: str, x: Operand) -> Operand:
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.pick(1, 1, 2)):
        shape = list(x.shape)
        shape[axis] = g.size()
        makers: tuple[Callable[..., Operand], ...] = g.constant, g.fed
        parts.append(g.twin(x) if g.chance(0.6) else g.pick(*makers)(shape, x.dtype))
    return g.op(op, g.shuffled(parts), axis)


def paddings(g: RandomBuilder, x: Operand) -> list[list[int]]:
    """Picks the paddings for each axis of x. An image is usually padded as a convolution would pad it."""
    if x.rank == 4 and g.chance(0.7):
        pair = g.pick([1, 1], [0, 1], [1, 0], [2, 2])
        return [[0, 0], pair, g.pick(pair, pair, [0, 0]), [0, 0]]
    return [[g.pick(0, 0, 1, 2), g.pick(0, 0, 1)] for _ in x.shape]
