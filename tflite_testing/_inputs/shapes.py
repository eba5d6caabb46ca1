"""The sizes at which a signature's dynamic dimensions are tried."""

import math
from collections.abc import Callable

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import look_up
from tflite_testing._core.tensors import Signature, TensorSpec, format_shape, numpy_dtype, shapes_conflict
from tflite_testing._options.table import MAX_TENSOR_BYTES, InputOptions

Shapes = dict[str, tuple[int, ...]]

# Each size is (first axis, later axes in turn). Inputs get the same size on the same axis, since they mostly share it.
# A model does not say which sizes it can take, so each list is what one kind of model needs, and the first that
# TensorFlow accepts is used: any size; one size for all axes; multiples of 32 for strides; a batch of one.
_SIZES = (
    ((2, (7, 5)), (1, (16, 12)), (3, (9, 11)), (1, (1, 1))),
    ((7, (7,)), (16, (16,)), (3, (3,))),
    ((2, (64, 32)), (1, (96, 128)), (1, (32, 32))),
    ((1, (7, 5)), (1, (3, 3)), (1, (256, 256))),
    ((1024, (1024,)), (1600, (1600,))),
)
_ENOUGH_SIZES = 3
_MOST_GUESSED_ELEMENTS = 1 << 22


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    return spec.shape is None or not shapes_conflict(spec.shape, shape)


def choose_shapes(
    signature: Signature, options: InputOptions, accepts: Callable[[Shapes], bool] | None = None
) -> list[Shapes]:
    """The shapes of each variant. `accepts` asks the reference, and is used only where sizes are guessed."""
    given = _given_shapes(signature, options)
    open_inputs = [spec for name, spec in signature.inputs.items() if name not in given and _is_dynamic(spec)]
    if given or not open_inputs:
        count = max(map(len, given.values()), default=1)
        return [_checked(signature, _following(signature, given, index)) for index in range(count)]
    lists = [[_guessed(signature, first, later) for first, later in sizes] for sizes in _SIZES]
    _checked(signature, lists[0][0])
    accepted: list[Shapes] = []
    for position, candidates in enumerate(lists):
        for shapes in candidates:
            affordable = position == 0 or max(map(math.prod, shapes.values())) <= _MOST_GUESSED_ELEMENTS
            if shapes not in accepted and affordable and (accepts is None or accepts(shapes)):
                accepted.append(shapes)
        if len(accepted) >= _ENOUGH_SIZES:
            break
    # If none is accepted, running the first gives TensorFlow's own reason.
    return [_checked(signature, shapes) for shapes in accepted or lists[0][:1]]


def _is_dynamic(spec: TensorSpec) -> bool:
    return spec.shape is None or None in spec.shape


def _given_shapes(signature: Signature, options: InputOptions) -> dict[str, tuple[tuple[int, ...], ...]]:
    given = {}
    for name, spec in signature.inputs.items():
        shapes = look_up(options.dim_sizes, signature.key, spec)
        if shapes is None and spec.shape is None:
            raise RequestError(
                f"The model does not say the rank of its input {name}. Give input_layer_shape or dim_sizes."
            )
        for shape in shapes or ():
            if not fits(shape, spec):
                raise RequestError(
                    f"dim_sizes: {format_shape(shape)} does not fit the input {name}, which is {spec.describe()}. "
                    "Give whole shapes, with a colon between them."
                )
        if shapes:
            given[name] = shapes
    counts = {name: len(shapes) for name, shapes in given.items() if len(shapes) > 1}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise RequestError(
            f"dim_sizes gives {listed}. The n-th shapes are taken together, so give as many for each, or one."
        )
    return given


def _following(signature: Signature, given: dict[str, tuple[tuple[int, ...], ...]], index: int) -> Shapes:
    """An input that dim_sizes leaves out takes, axis by axis, the size of a dynamic dimension that it names."""
    shapes = {name: listed[index % len(listed)] for name, listed in given.items()}
    by_axis: dict[int, int] = {}
    for name, shape in shapes.items():
        declared = signature.inputs[name].shape or (None,) * len(shape)
        by_axis = {axis: size for axis, size in enumerate(shape) if declared[axis] is None} | by_axis
    guessed = _guessed(signature, *_SIZES[0][index % len(_SIZES[0])], by_axis)
    return {name: shapes.get(name, guessed[name]) for name in signature.inputs}


def _guessed(signature: Signature, first: int, later: tuple[int, ...], known: dict[int, int] | None = None) -> Shapes:
    def size(axis: int) -> int:
        return (known or {}).get(axis, later[(axis - 1) % len(later)] if axis else first)

    return {
        name: tuple(size(axis) if fixed is None else fixed for axis, fixed in enumerate(spec.shape or ()))
        for name, spec in signature.inputs.items()
    }


def _checked(signature: Signature, shapes: Shapes) -> Shapes:
    for name, shape in shapes.items():
        check_size(shape, numpy_dtype(signature.inputs[name].dtype).itemsize, f"The input {name}")
    return shapes


def check_size(shape: tuple[int, ...], item_bytes: int, what: str) -> None:
    size = math.prod(shape) * item_bytes
    if size > MAX_TENSOR_BYTES:
        raise RequestError(
            f"{what} would take {size / 2**30:,.1f} GiB at shape {format_shape(shape)}, "
            f"and the limit for one tensor is {MAX_TENSOR_BYTES / 2**30:.0f} GiB. Use a smaller shape."
        )
