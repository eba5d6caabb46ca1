"""Chooses the sizes at which a signature's dynamic dimensions are tested.

Several sizes are used, since a size of 1 hides many bugs.
"""

import math
from collections.abc import Callable, Iterable

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import look_up
from tflite_testing._core.tensors import Signature, TensorSpec, format_shape, numpy_dtype, shapes_conflict
from tflite_testing._options.table import MAX_TENSOR_BYTES, InputOptions

Shapes = dict[str, tuple[int, ...]]

# Each entry is (size of the first axis, sizes that the later axes cycle through). All inputs get the same size on the
# same axis, since they usually share it. A model does not state which sizes it accepts, so each row suits one kind of
# model: any size, one size for all axes, multiples of 32 for strides, a batch of one, and long axes. Rows are tried in
# order until the reference has accepted _ENOUGH_SIZES entries.
_SIZES = (
    ((2, (7, 5)), (1, (16, 12)), (3, (9, 11)), (1, (1, 1))),
    ((7, (7,)), (16, (16,)), (3, (3,))),
    ((2, (64, 32)), (1, (96, 128)), (1, (32, 32))),
    ((1, (7, 5)), (1, (3, 3)), (1, (256, 256))),
    ((1024, (1024,)), (1600, (1600,))),
    ((1, (4096,)), (1, (16000,)), (1, (48000,)), (16000, (1,))),
)
_ENOUGH_SIZES = 3
_MAX_GUESSED_ELEMENTS = 1 << 22


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    """Checks whether a tensor can have this shape, given its fixed dimensions and its rank."""
    return spec.shape is None or not shapes_conflict(spec.shape, shape)


def choose_shapes(
    signature: Signature,
    options: InputOptions,
    accepts: Callable[[Shapes], bool] | None = None,
    valid: Iterable[Shapes] = (),
) -> list[Shapes]:
    """Returns the sets of input shapes to test a signature with, from dim_sizes or else by guessing.

    `accepts` says whether the reference can run a set of shapes. It is called only for guessed shapes. The `valid`
    shapes, which the model states, are tried first.
    """
    given = _given_shapes(signature, options)
    dynamic_inputs = [spec for name, spec in signature.inputs.items() if name not in given and _is_dynamic(spec)]
    if given or not dynamic_inputs:
        count = max(map(len, given.values()), default=1)
        return [_check_sizes(signature, _complete_shapes(signature, given, index)) for index in range(count)]
    groups = [[_fill_dynamic_sizes(signature, first, later) for first, later in sizes] for sizes in _SIZES]
    _check_sizes(signature, groups[0][0])
    stated = [shapes for shapes in valid if all(fits(shapes[name], spec) for name, spec in signature.inputs.items())]
    accepted: list[Shapes] = []
    for candidates in (stated, *groups):
        for shapes in candidates:
            is_usual = candidates is groups[0] or shapes in stated[:1]
            affordable = is_usual or max(map(math.prod, shapes.values())) <= _MAX_GUESSED_ELEMENTS
            if shapes not in accepted and affordable and (accepts is None or accepts(shapes)):
                accepted.append(shapes)
        if len(accepted) >= _ENOUGH_SIZES:
            break
    # If the reference accepts none, keep the first, so that running it reports the reference's own error.
    return [_check_sizes(signature, shapes) for shapes in accepted or stated[:1] or groups[0][:1]]


def _is_dynamic(spec: TensorSpec) -> bool:
    return spec.shape is None or None in spec.shape


def _given_shapes(signature: Signature, options: InputOptions) -> dict[str, tuple[tuple[int, ...], ...]]:
    """Returns the shapes that dim_sizes gives for each input, after checking that they fit."""
    given = {}
    for name, spec in signature.inputs.items():
        shapes = look_up(options.dim_sizes, signature.key, spec)
        if shapes is None and spec.shape is None:
            raise RequestError(f"The input {name} has unknown rank. Give input_layer_shape or dim_sizes.")
        for shape in shapes or ():
            if not fits(shape, spec):
                raise RequestError(
                    f"dim_sizes: {format_shape(shape)} does not fit the input {name}, which is {spec.describe()}. "
                    "Give complete shapes, separated by colons."
                )
        if shapes:
            given[name] = shapes
    counts = {name: len(shapes) for name, shapes in given.items() if len(shapes) > 1}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise RequestError(
            f"dim_sizes gives different numbers of shapes: {listed}. The n-th shapes of all inputs are used together, "
            "so give each input the same number of shapes, or a single shape."
        )
    return given


def _complete_shapes(signature: Signature, given: dict[str, tuple[tuple[int, ...], ...]], index: int) -> Shapes:
    """Returns the `index`-th set of shapes from dim_sizes, with shapes added for the inputs that it omits.

    An omitted input's dynamic dimension takes the size that a listed input has for a dynamic dimension on that axis.
    """
    shapes = {name: listed[index % len(listed)] for name, listed in given.items()}
    by_axis: dict[int, int] = {}
    for name, shape in shapes.items():
        declared = signature.inputs[name].shape or (None,) * len(shape)
        by_axis = {axis: size for axis, size in enumerate(shape) if declared[axis] is None} | by_axis
    guessed = _fill_dynamic_sizes(signature, *_SIZES[0][index % len(_SIZES[0])], by_axis)
    return {name: shapes.get(name, guessed[name]) for name in signature.inputs}


def _fill_dynamic_sizes(
    signature: Signature, first: int, later: tuple[int, ...], known: dict[int, int] | None = None
) -> Shapes:
    """Returns each input's shape, with dynamic dimensions set from `known` (by axis), or else `first` and `later`."""

    def size(axis: int) -> int:
        return (known or {}).get(axis, later[(axis - 1) % len(later)] if axis else first)

    return {
        name: tuple(size(axis) if fixed is None else fixed for axis, fixed in enumerate(spec.shape or ()))
        for name, spec in signature.inputs.items()
    }


def _check_sizes(signature: Signature, shapes: Shapes) -> Shapes:
    """Returns `shapes` unchanged, or raises RequestError if an input would be too large."""
    for name, shape in shapes.items():
        check_size(shape, numpy_dtype(signature.inputs[name].dtype).itemsize, f"The input {name}")
    return shapes


def check_size(shape: tuple[int, ...], item_bytes: int, what: str) -> None:
    """Raises RequestError if a tensor of this shape would exceed the size limit. `what` names the tensor."""
    size = math.prod(shape) * item_bytes
    if size > MAX_TENSOR_BYTES:
        raise RequestError(
            f"{what} would take {size / 2**30:,.1f} GiB at shape {format_shape(shape)}, "
            f"and the limit for one tensor is {MAX_TENSOR_BYTES / 2**30:.0f} GiB. Use a smaller shape."
        )
