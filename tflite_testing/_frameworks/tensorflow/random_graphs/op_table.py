"""Generates a random graph from a table of ops, which are grouped by family. This runs in a worker.

A row of the table has the ops' names, the dtypes of x that they accept (f for float, i for integer, b for bool), the
ranks of x, and a function that adds one of the ops to `g`. An op that TensorFlow rejects is dropped and another is
picked, so a row does not need to rule out every invalid case.
"""

import functools
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from tflite_testing._frameworks.tensorflow.random_graphs import idioms, operands
from tflite_testing._frameworks.tensorflow.random_graphs.builder import Operand, RandomBuilder, Size
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import RandomGraph
from tflite_testing._frameworks.tensorflow.random_graphs.replay import UnusableOp

Add = Callable[[RandomBuilder, str, Operand], Operand | list[Operand]]
ANY, NO_SCALAR, MATRIX, IMAGE = range(6), range(1, 6), range(2, 6), (4,)
_TYPES = (np.float32, np.float32, np.int32, np.int32, np.int64, np.bool_)
_INDEX_TYPES = (np.int32, np.int64)

_FEWEST_OPS, _MOST_OPS, _MOST_TRIES = 3, 9, 40
_FUSION_CHANCE = 0.6  # The next op comes from a family that may fuse with the previous op.
_DYNAMIC_CHANCE = 0.2  # The first input has a dynamic axis.
_BRANCH_CHANCE = 0.15  # The next op reads any earlier tensor, instead of the latest one.
_EXTRA_OUTPUT_CHANCE = 0.15  # An intermediate tensor is also an output. This is divided among all the tensors.
_UNINFORMATIVE_CHANCE = 0.03  # An empty or unchanging tensor is kept, although it hides any bug before it.


def _unary(g: RandomBuilder, op: str, x: Operand) -> Operand:
    return g.op(op, x)


def _binary(g: RandomBuilder, op: str, x: Operand) -> Operand:
    return g.binary(op, x)


def _reduce(g: RandomBuilder, op: str, x: Operand) -> Operand:
    return g.op(op, x, g.axes(x), keep_dims=g.chance())


# fmt: off
_ROWS: dict[str, list[tuple[str, str, Container[int], Add]]] = {
    "arithmetic": [
        ("AddV2 Sub Mul AddV2 Mul", "fi", ANY, _binary),
        ("RealDiv", "f", ANY, _binary),
        ("Neg", "fi", ANY, _unary),
        ("BiasAdd", "f", MATRIX, lambda g, op, x: g.op(op, x, g.weights(x.shape[-1]))),
    ],
    "binary": [
        ("SquaredDifference FloorDiv FloorMod", "fi", ANY, _binary),
        ("Div TruncateDiv BitwiseXor", "i", ANY, _binary),
        ("DivNoNan MulNoNan", "f", ANY, _binary),
        ("Atan2", "f", ANY, lambda g, op, x: g.op(op, g.twin(x), g.positive(x))),
        ("Pow", "fi", ANY, lambda g, op, x: g.op(op, x, g.near(g.pick(0, 1, 2, 2, 3, 0.5, -1), x))),
        ("Pow Xlogy Xdivy", "f", ANY, lambda g, op, x: g.binary(op, g.positive(x))),
        ("RightShift", "i", ANY, lambda g, op, x: g.op(op, x, g.pick(0, 1, 3))),
        ("AddN", "fi", ANY, lambda g, op, x: g.op(op, g.shuffled([x, *(g.twin(x) for _ in range(g.pick(1, 2, 3)))]))),
    ],
    "activation": [
        ("Relu Relu Relu6 Tanh Sigmoid Elu", "f", ANY, _unary),
        ("Maximum Minimum", "fi", ANY, _binary),
        ("LeakyRelu", "f", ANY, lambda g, op, x: g.op(op, x, alpha=g.pick(0.2, 0.0, 1.0, -0.5, 1.5))),
        ("clamp", "fi", ANY, idioms.clamp),
    ],
    "function": [
        ("Abs Square Sign", "fi", ANY, _unary),
        ("Exp Expm1 Sin Cos Floor Ceil Round Selu Softplus Softsign Reciprocal", "f", ANY, _unary),
        ("Log Log1p Sqrt Rsqrt", "f", ANY, lambda g, op, x: g.op(op, g.positive(x))),
        ("Identity StopGradient Snapshot", "fib", ANY, _unary),
        ("ZerosLike OnesLike", "fi", ANY,
         lambda g, op, x: g.binary(g.pick("AddV2", "Mul", "Maximum"), x, g.op(op, g.operand(x)))),
    ],
    "softmax": [
        ("Softmax LogSoftmax", "f", NO_SCALAR, _unary),
        ("softmax", "f", NO_SCALAR, idioms.softmax),
    ],
    "idiom": [
        ("l2_norm", "f", NO_SCALAR, idioms.l2_norm),
        ("hard_swish", "f", ANY, idioms.hard_swish),
        ("leaky_relu", "f", ANY, idioms.leaky_relu),
        ("prelu", "f", NO_SCALAR, idioms.prelu),
        ("gelu", "f", ANY, idioms.gelu),
        ("mean", "fi", NO_SCALAR, idioms.mean),
        ("squared_difference", "fi", ANY, idioms.squared_difference),
        ("masked", "fi", ANY, idioms.masked),
        ("divided_by_root", "f", ANY, idioms.divided_by_root),
        ("by_own_shape", "fi", NO_SCALAR, idioms.by_own_shape),
    ],
    "comparison": [
        ("Less LessEqual Greater GreaterEqual", "fi", ANY, _binary),
        ("Equal NotEqual", "fib", ANY, _binary),
    ],
    "logic": [
        ("LogicalAnd LogicalOr", "b", ANY, _binary),
        ("LogicalNot LogicalNot", "b", ANY, _unary),
        ("SelectV2", "b", ANY,
         lambda g, op, x: g.op(op, x, *g.shuffled([y := g.operand(x, g.pick(*_TYPES)), g.operand(y)]))),
        ("SelectV2", "fi", ANY, lambda g, op, x: g.op(op, g.operand(x, np.bool_), *g.shuffled([x, g.operand(x)]))),
        ("Select", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, g.fed(g.pick(x.shape, x.shape[:1], ()), bool), x, g.twin(x))),
        ("Where", "b", NO_SCALAR, _unary),
    ],
    "cast": [
        ("Cast", "fib", ANY, lambda g, op, x: g.op(op, x, DstT=g.pick(*_TYPES))),
        ("cast_and_back", "i", ANY, idioms.cast_and_back),
    ],
    "reduction": [
        ("Sum Sum Mean Max Min Prod", "fi", NO_SCALAR, _reduce),
        ("Any All", "b", NO_SCALAR, _reduce),
        ("Cumsum", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, g.axis(x.rank), exclusive=g.chance(), reverse=g.chance())),
        ("SegmentSum", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, np.cumsum([g.chance(0.05), *(g.chance() for _ in range(x.sizes[0] - 1))]))),
        ("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, g.indices(x.sizes[: g.pick(1, 1, 2)], 2), 2)),
    ],
    "search": [
        ("ArgMax ArgMin", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, g.axis(x.rank), output_type=g.pick(*_INDEX_TYPES))),
        ("TopKV2", "fi", NO_SCALAR, lambda g, op, x: g.results(op, x, g.pick(*range(1, x.sizes[-1] + 1)))),
        ("Unique", "i", (1,), lambda g, op, x: g.results(op, x)),
        ("OneHot", "i", range(4),
         lambda g, op, x: g.op(op, x, g.size(), g.constant(()), g.constant(()), axis=g.pick(-1, -1, *range(x.rank)))),
    ],
    "reshape": [
        ("Reshape Reshape Reshape", "fib", ANY, lambda g, op, x: g.op(op, x, g.reshaped(x))),
        ("ExpandDims", "fib", range(5), lambda g, op, x: g.op(op, x, g.axis(x.rank + 1))),
        ("Squeeze", "fib", NO_SCALAR,
         lambda g, op, x: g.op(op, x, squeeze_dims=[n for n, size in enumerate(x.shape) if size == 1][g.pick(0, 1) :])),
    ],
    "transpose": [
        ("Transpose", "fib", MATRIX, lambda g, op, x: g.op(op, x, g.shuffled(range(x.rank)))),
        ("Transpose", "fi", MATRIX, lambda g, op, x: g.op(op, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])),
    ],
    "broadcast": [
        ("BroadcastTo", "fib", range(5), operands.broadcast_to),
        ("Tile", "fib", NO_SCALAR, lambda g, op, x: g.op(op, x, [g.pick(1, 1, 2, 3) for _ in x.shape])),
        ("Fill", "fib", (0,), lambda g, op, x: g.op(op, [g.size(), g.size()], x)),
    ],
    "slice": [
        ("Slice", "fib", NO_SCALAR, operands.slice_),
        ("StridedSlice StridedSlice", "fib", NO_SCALAR, operands.strided_slice),
        ("GatherV2", "fib", NO_SCALAR, operands.gather),
        ("GatherNd", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, g.indices([g.size(), depth := g.pick(1, x.rank)], min(x.sizes[:depth])))),
        ("Split", "fi", NO_SCALAR, lambda g, op, x: g.results(op, g.axis(x.rank), x, num_split=g.pick(1, 2, 2, 3))),
        ("SplitV", "fi", NO_SCALAR,
         lambda g, op, x: g.results(op, x, g.shuffled([1, -1]), g.axis(x.rank), num_split=2)),
        ("Unpack", "fib", NO_SCALAR,
         lambda g, op, x: g.results(op, x, axis=(axis := g.axis(x.rank)), num=min(x.sizes[axis], 4))),
    ],
    "join": [
        ("ConcatV2 ConcatV2", "fib", NO_SCALAR, operands.concatenate),
        ("Pack", "fib", range(5),
         lambda g, op, x: g.op(op, g.shuffled([x, g.twin(x), g.twin(x)][: g.pick(1, 2, 3)]), axis=g.axis(x.rank + 1))),
        ("ScatterNd", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, at := g.indices([x.sizes[0], 1], 3), x, g.constant_of([3, *x.sizes[1:]], at.dtype))),
        ("TensorScatterUpdate TensorScatterAdd", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, g.indices([1, 1], x.sizes[0]), g.fed([1, *x.shape[1:]], x.dtype))),
    ],
    "pad": [
        ("Pad Pad", "fi", NO_SCALAR, lambda g, op, x: g.op(op, x, operands.paddings(g, x))),
        ("PadV2", "fi", NO_SCALAR, lambda g, op, x: g.op(op, x, operands.paddings(g, x), g.constant((), x.dtype))),
        ("MirrorPad", "fi", NO_SCALAR,
         lambda g, op, x: g.op(op, x, operands.paddings(g, x), mode=g.pick("REFLECT", "SYMMETRIC"))),
    ],
    "reorder": [
        ("ReverseV2", "fib", NO_SCALAR,
         lambda g, op, x: g.op(op, x, np.atleast_1d(g.axes(x) if g.chance(0.3) else g.axis(x.rank)))),
        ("ReverseSequence", "fi", MATRIX,
         lambda g, op, x: g.op(op, x, g.indices(x.sizes[:1], x.sizes[-1] + 1), seq_dim=x.rank - 1)),
        ("SpaceToDepth DepthToSpace", "fi", IMAGE, lambda g, op, x: g.op(op, x, block_size=2)),
        ("SpaceToBatchND", "fi", (3, 4),
         lambda g, op, x: g.op(op, x, [2] * (x.rank - 2), [[size % 2, 0] for size in x.sizes[1:-1]])),
        ("BatchToSpaceND", "fi", (3, 4),
         lambda g, op, x: g.op(op, x, [2, 1][: x.rank - 2], [[g.pick(0, 1), 0]] * (x.rank - 2))),
        ("MatrixDiag", "fi", (1, 2, 3), _unary),
        ("MatrixSetDiag", "fi", MATRIX,
         lambda g, op, x: g.op(op, x, g.fed([*x.shape[:-2], min(x.sizes[-2:])], x.dtype))),
    ],
    "product": [
        ("MatMul MatMul", "f", (2,), operands.matrix_product),
        ("BatchMatMulV2 BatchMatMulV2", "f", MATRIX, operands.matrix_product),
        ("Einsum", "f", (2, 3, 4), operands.einsum),
    ],
    "convolution": [
        ("Conv2D Conv2D Conv2D DepthwiseConv2dNative DepthwiseConv2dNative", "f", IMAGE, operands.convolution),
        ("Conv3D", "f", (5,), operands.convolution),
        ("Conv2DBackpropInput", "f", IMAGE, operands.transposed_convolution),
        ("dilated_convolution", "f", IMAGE, operands.dilated_convolution),
        ("convolution_1d", "f", (3,), operands.convolution_1d),
    ],
    "image": [
        ("MaxPool AvgPool", "f", IMAGE, operands.pool),
        ("ResizeBilinear ResizeNearestNeighbor", "f", IMAGE, operands.resize),
        ("FusedBatchNormV3", "f", IMAGE, operands.batch_norm),
        ("LRN", "f", IMAGE, lambda g, op, x: g.op(op, x, depth_radius=g.pick(0, 1, 5), beta=g.pick(0.5, 1.0, 0.75))),
    ],
}

# For each family, the families of the ops that the converter may fuse with it or move across it.
FUSES_WITH = {name: others.split() for name, others in {
    "arithmetic": "arithmetic arithmetic activation product convolution reshape reduction comparison",
    "binary": "arithmetic activation reduction",
    "activation": "activation arithmetic reshape image",
    "function": "function arithmetic reduction binary",
    "softmax": "search function reshape",
    "idiom": "arithmetic activation",
    "comparison": "logic logic cast",
    "logic": "logic cast arithmetic",
    "cast": "cast arithmetic comparison slice",
    "reduction": "reshape arithmetic reduction broadcast",
    "search": "cast slice reshape",
    "reshape": "reshape arithmetic arithmetic transpose product activation function broadcast softmax",
    "transpose": "transpose product product reshape arithmetic reduction slice pad",
    "broadcast": "arithmetic binary comparison logic reshape product activation",
    "slice": "slice join reshape arithmetic activation",
    "join": "slice reshape activation join",
    "pad": "convolution convolution image pad slice transpose",
    "reorder": "reorder arithmetic",
    "product": "arithmetic arithmetic arithmetic activation reshape transpose",
    "convolution": "arithmetic arithmetic arithmetic activation image reshape",
    "image": "activation arithmetic convolution",
}.items()}
# fmt: on

# How often each family is picked when not aiming for a fusion. Image ops get more weight, since few ranks suit them.
_FAMILY_WEIGHTS = dict.fromkeys(_ROWS, 2) | {
    **{"convolution": 12, "image": 6, "product": 5, "arithmetic": 5, "function": 4, "idiom": 4},
    **{"reduction": 3, "slice": 3, "logic": 1, "cast": 1, "broadcast": 1, "softmax": 1},
}
_FAMILIES = [family for family, weight in _FAMILY_WEIGHTS.items() for _ in range(weight)]


@dataclass(frozen=True)
class Kind:
    """One op from the table. A lower-case name is an idiom: several ops that the converter may replace with one."""

    name: str
    family: str
    types: str
    ranks: Container[int]
    add: Add


# A name that appears twice in a row of the table is picked twice as often.
KINDS = [
    Kind(name, family, types, ranks, add)
    for family, rows in _ROWS.items()
    for names, types, ranks, add in rows
    for name in names.split()
]


def draw_graph(seed: int, number: int) -> RandomGraph | None:
    """Generates the random graph with this number for a seed. Returns None if every op that it tried was unusable."""
    g = RandomBuilder(f"{seed}/{number}")
    latest, family, results = _first_input(g), "", list[Operand]()
    target_op_count, op_count = g.random.randint(_FEWEST_OPS, _MOST_OPS), 0
    for _ in range(_MOST_TRIES):
        x = g.pick(*g.tensors) if g.chance(_BRANCH_CHANCE) else latest
        aims_to_fuse = family and x is latest and g.chance(_FUSION_CHANCE)
        nodes_before, tensors_before = len(g.nodes), list(g.tensors)
        try:
            families = FUSES_WITH[family] if aims_to_fuse else _FAMILIES
            kind = g.pick(*_kinds(g.pick(*families), x.dtype.kind, x.rank))
            added = _add_op(g, kind, x)
        except UnusableOp:
            g.tensors = tensors_before
            continue
        latest, family = g.pick(*added), kind.family
        op_count += len(g.nodes) - nodes_before
        g.tensors += added
        results += added
        if op_count >= target_op_count:
            break
    read = {key for node in g.graph(results).nodes for key in node.inputs}
    outputs = [result for result in results if result.key not in read or g.chance(_EXTRA_OUTPUT_CHANCE / len(results))]
    return g.graph(outputs) if outputs else None


@functools.cache
def _kinds(family: str, dtype: str, rank: int) -> list[Kind]:
    return [kind for kind in KINDS if kind.family == family and dtype in kind.types and rank in kind.ranks]


def _first_input(g: RandomBuilder) -> Operand:
    shape: list[Size] = [g.size() for _ in range(g.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5))]
    if len(shape) >= 4:
        shape[0] = g.pick(1, 1, 2)
    elif shape:
        shape[-1] = g.width()
    if shape and g.chance(_DYNAMIC_CHANCE):
        usual, other = g.shuffled([1, 2, 3, 4])[:2]
        shape[g.pick(0, 0, g.axis(len(shape)))] = (usual, usual, other, usual)
    return g.fed(shape, g.pick(*[np.float32] * 16, np.int32, np.int32, np.int64, np.bool_))


def _add_op(g: RandomBuilder, kind: Kind, x: Operand) -> list[Operand]:
    """Applies one kind of op to x and returns its outputs. Raises UnusableOp if they are useless for testing."""
    added = kind.add(g, kind.name, x)
    outputs = added if isinstance(added, list) else [added]
    if not all(output.varies and len({array.ndim for array in output.arrays}) == 1 for output in outputs):
        raise UnusableOp("An output does not depend on the inputs, or its rank differs between samples.")
    if not outputs or (any(map(_is_uninformative, outputs)) and not g.chance(_UNINFORMATIVE_CHANCE)):
        raise UnusableOp("An output is empty, or the same in every sample.")
    return outputs


def _is_uninformative(value: Operand) -> bool:
    return not all(array.size for array in value.arrays) or len({array.tobytes() for array in value.arrays}) == 1
