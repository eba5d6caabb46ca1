"""Shapes and operands that the sets of numeric ops share.

The parameter `form` says how a case reaches the converter: "resized" calls it again with a longer first axis,
"saved_model" goes through a SavedModel, and "constant_x" or "constant_y" puts that operand into the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tflite_testing.op_test import Input, Parameters, grid, op_test

Grid = list[dict[str, Any]]

NUMBERS = [tf.float32, tf.int32, tf.int64]
QUANTIZED = ["int8", "int16x8"]
# 67 elements fill any vector register several times and leave a remainder.
SHAPES: list[list[int]] = [[], [1], [67], [3, 11], [2, 3, 5], [1, 4, 3, 5], [2, 1, 3, 2, 3], [2, 1, 2, 3, 1, 2], [2, 0]]
BROADCASTS: list[tuple[list[int], list[int]]] = [
    ([], []),
    ([67], [67]),
    ([], [3, 7]),
    ([3, 7], []),
    ([2, 3, 5], [5]),
    ([4, 1], [1, 6]),
    ([1, 3, 4, 5], [1, 3, 4, 5]),
    ([2, 1, 3, 1], [4, 1, 5]),
    ([2, 1, 3, 1, 2], [1, 3, 1, 4, 2]),
    ([2, 1, 2, 3, 1, 2], [2, 1, 2, 3, 1, 2]),
    ([0, 3], [3]),
]


def given(p: Parameters, name: str, default: Any = None) -> Any:
    """Returns the parameter `name`, or `default` if the case does not have it."""
    value = getattr(p, name, None)
    return default if value is None else value


def through_saved_model(p: Parameters) -> bool:
    return given(p, "form") == "saved_model"


def operand(p: Parameters, shape: Sequence[int] | None = None, **draw: Any) -> Input:
    """Returns the first operand, from the parameters `shape`, `dtype`, `range` and `form`.

    `draw` holds the set's default arguments for the Input.
    """
    shape = p.shape if shape is None else shape
    if given(p, "form") == "resized":
        draw["resized"] = [shape[0] + 2, *shape[1:]]
    elif 0 in shape:
        # The converter folds an op whose result it knows to be empty.
        draw["dynamic"] = True
    if given(p, "range"):
        draw["range"] = p.range
    return Input(shape, given(p, "dtype", tf.float32), constant=given(p, "form") == "constant_x", **draw)


def operand_pair(p: Parameters, x: dict[str, Any], y: dict[str, Any]) -> list[Input]:
    """Returns the two operands of a broadcasting op, from the parameter `shapes`. `x` and `y` are Input arguments."""
    second = Input(p.shapes[1], given(p, "dtype", tf.float32), constant=given(p, "form") == "constant_y", **y)
    return [operand(p, p.shapes[0], **x), second]


def one_of(pool: Sequence[Any]) -> dict[str, Any]:
    """Returns the arguments for an Input whose elements are sampled from `pool`."""
    return {"values": lambda rng, shape: rng.choice(pool, shape)}


def weights(shape: Sequence[int], constant: bool = True) -> Input:
    return Input(shape, range=(-1, 1), constant=constant)


def exact_weights(shape: Sequence[int]) -> Input:
    """Returns constant weights that int8 represents exactly.

    Before a narrow clamp, rounded weights would cause an error of many quantization steps in the output.
    """

    def draw(rng: Any, _: Any) -> Any:
        levels = rng.randint(-127, 128, (math.prod(shape[:-1]), shape[-1]))
        # Each output channel reaches the bound from which its scale is taken.
        levels[0] = rng.choice([-127, 127], shape[-1])
        return levels / 127

    return Input(shape, values=draw, constant=True)


def binary_grids(dtypes: Sequence[Any], quantize: Sequence[str] = ()) -> list[Grid]:
    """Returns grids with every kind of broadcast in the first dtype, and the main kinds in other dtypes and forms."""
    main = [BROADCASTS[index] for index in (1, 3, 5, 7)]
    grids = [
        grid(shapes=BROADCASTS, dtype=dtypes[:1]),
        grid(shapes=[([3, 7], [7]), ([4, 1], [1, 6])], dtype=dtypes[:2], form=["constant_x", "constant_y"]),
        grid(shapes=[([3, 7], [7])], dtype=dtypes[:1], form=["resized", "saved_model"]),
    ]
    if dtypes[1:]:
        grids.append(grid(shapes=main, dtype=dtypes[1:]))
    if quantize:
        grids.append(grid(shapes=main, quantize=quantize))
        grids.append(grid(shapes=[([2, 3, 5], [5])], quantize=quantize, form=["constant_y"]))
    return grids


def unary_set(
    name: str,
    function: Callable[[Any], Any],
    kernels: Any,
    *more: Grid,
    dtypes: Sequence[Any] = (),
    quantize: Sequence[str] = (),
    draw: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Registers a set for an elementwise function, over every rank. A grid in `more` may have `values` for `shape`."""
    grids = [grid(shape=SHAPES), grid(shape=[[3, 7]], form=["resized", "saved_model"]), *more]
    if dtypes:
        grids.append(grid(shape=[[], [67], [2, 3, 2, 4]], dtype=dtypes))
    if quantize:
        grids.append(grid(shape=[[67], [5, 9], [2, 3, 4, 5]], quantize=quantize))

    def inputs(p: Parameters) -> list[Input]:
        if given(p, "values"):
            return [Input(dtype=given(p, "dtype", tf.float32), values=p.values)]
        return [operand(p, **(draw or {}))]

    register = op_test(
        name, *grids, inputs=inputs, kernels=kernels, elementwise=True, saved_model=through_saved_model, **options
    )
    register(lambda p, x: function(x))


ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "relu1": lambda x: tf.minimum(tf.maximum(x, -1.0), 1.0),
}
# What is left in the model when one of those activations is not fused into the op before it.
UNFUSED = ["RELU", "RELU6", "RELU_N1_TO_1", "MAXIMUM", "MINIMUM"]


def activate(p: Parameters, x: Any) -> Any:
    return ACTIVATIONS[given(p, "activation")](x)
