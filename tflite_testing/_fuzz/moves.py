"""The ops that move values, where their operands take more than a line to draw."""

from collections.abc import Callable

from tflite_testing._fuzz.builder import Operand
from tflite_testing._fuzz.drawing import Draw


def slice_(g: Draw, op: str, x: Operand) -> Operand:
    begin = [g.pick(0, *range(size)) for size in x.sizes]
    sizes = [g.pick(-1, size - start, *range(1, size - start)) for size, start in zip(x.sizes, begin, strict=True)]
    return g.op(op, x, begin, sizes)


def strided_slice(g: Draw, op: str, x: Operand) -> Operand:
    """Any that Python's indexing can spell."""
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
            begin[at] -= size * (begin[at] < size and g.chance(0.3))
            set_masks = [name for name in ("begin", "end") if g.chance(0.3)]
        for name in set_masks:
            masks[name] |= 1 << at
    return g.op(op, x, begin, end, strides, **{f"{name}_mask": mask for name, mask in masks.items()})


def gather(g: Draw, op: str, x: Operand) -> Operand:
    axis = g.axis(x.rank)
    if g.chance(0.2):  # In order, so that the converter may drop it or make it a slice.
        return g.op(op, x, list(range(g.pick(0, 0, 1), x.sizes[axis])), axis)
    batch_dims = int(axis % x.rank > 0 and g.chance(0.25))
    shape = [*x.sizes[:batch_dims], *g.pick([], [g.size()], [g.size()], [g.size(), g.size()])]
    return g.op(op, x, g.indices(shape, x.sizes[axis]), axis, batch_dims=batch_dims)


def concatenate(g: Draw, op: str, x: Operand) -> Operand:
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.pick(1, 1, 2)):
        shape = list(x.shape)
        shape[axis] = g.size()
        makers: tuple[Callable[..., Operand], ...] = g.constant, g.fed
        parts.append(g.twin(x) if g.chance(0.6) else g.pick(*makers)(shape, x.dtype))
    return g.op(op, g.shuffled(parts), axis)


def paddings(g: Draw, x: Operand) -> list[list[int]]:
    """Of an image, mostly as a convolution would pad it."""
    if x.rank == 4 and g.chance(0.7):
        pair = g.pick([1, 1], [0, 1], [1, 0], [2, 2])
        return [[0, 0], pair, g.pick(pair, pair, [0, 0]), [0, 0]]
    return [[g.pick(0, 0, 1, 2), g.pick(0, 0, 1)] for _ in x.shape]
