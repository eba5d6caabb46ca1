"""Matrix products. `sizes` is (rows, depth, columns)."""

from typing import Any

import tensorflow as tf
from _device_faults import GPU_EMPTY, GPU_RESIZE, GPU_SPARSE, MICRO_SPARSE
from _faults import known
from _operands import (
    QUANTIZED,
    UNFUSED,
    activate,
    exact_weights,
    given,
    operand,
    through_saved_model,
    weights,
)

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

BOTH = [False, True]


def matrices(p: Parameters) -> list[Input]:
    rows, depth, columns = p.sizes
    left_batch, right_batch = given(p, "batches", ([], []))
    left = [depth, rows] if given(p, "transpose_a") else [rows, depth]
    right = [columns, depth] if given(p, "transpose_b") else [depth, columns]
    if given(p, "activation") and p.quantize:
        return [operand(p, left), exact_weights(right)]
    return [operand(p, left_batch + left), weights(right_batch + right, constant=not p.variable_weights)]


def multiply(p: Parameters, x: Any, y: Any) -> Any:
    return tf.matmul(x, y, transpose_a=bool(p.transpose_a), transpose_b=bool(p.transpose_b))


@op_test(
    "fully_connected",
    grid(
        sizes=[(1, 7, 5), (4, 4, 4), (3, 17, 9), (5, 1, 3)], transpose_a=BOTH, transpose_b=BOTH, variable_weights=BOTH
    ),
    grid(
        sizes=[(1, 16, 12), (5, 11, 7)],
        bias=BOTH,
        activation=[None, "relu", "relu6", "relu1"],
        quantize=[None, *QUANTIZED],
    ),
    grid(sizes=[(1, 64, 16), (5, 33, 35)], bias=BOTH, activation=[None, "relu"], quantize=["dynamic", "float16"]),
    grid(sizes=[(3, 6, 5)], batches=[([2], []), ([2, 3], [])], bias=BOTH, quantize=[None, "int8"]),
    grid(sizes=[(3, 6, 5)], bias=BOTH, form=["resized", "saved_model"]),
    grid(sizes=[(0, 6, 5), (4, 6, 1)], bias=BOTH),
    inputs=lambda p: [*matrices(p), weights([p.sizes[2]])],
    kernels=lambda p: "FULLY_CONNECTED|BATCH_MATMUL" if p.variable_weights else "FULLY_CONNECTED",
    absent=[*UNFUSED, "ADD"],
    saved_model=through_saved_model,
)
def fully_connected(p: Parameters, x: Any, y: Any, offsets: Any) -> Any:
    product = multiply(p, x, y)
    return activate(p, product + offsets if p.bias else product)


@op_test(
    "fully_connected_4bit_hybrid",
    grid(sizes=[(1, 64, 16), (4, 32, 32), (3, 48, 24), (5, 128, 9)], bias=BOTH, quantize=["dynamic"]),
    inputs=lambda p: [Input(p.sizes[:2]), weights(p.sizes[1:]), weights(p.sizes[2:])],
    kernels="FULLY_CONNECTED",
    converter={"_experimental_low_bit_qat": True},
)
def fully_connected_4bit_hybrid(p: Parameters, x: Any, y: Any, offsets: Any) -> Any:
    product = x @ tf.quantization.fake_quant_with_min_max_vars(y, -1.0, 1.0, num_bits=4, narrow_range=True)
    return product + offsets if p.bias else product


def mostly_zero(p: Parameters) -> Input:
    """Returns sparse weights whose zeros come in runs of `block` along the depth, as block-sparse kernels need."""
    _, depth, columns = p.sizes

    def draw(rng: Any, shape: Any) -> Any:
        kept = rng.uniform(size=(depth // p.block, columns)) < 0.15
        return rng.uniform(-1, 1, shape) * kept.repeat(p.block, axis=0)

    return Input([depth, columns], values=draw, constant=True)


@op_test(
    "fully_connected_sparse",
    grid(sizes=[(1, 32, 12), (5, 16, 24)], block=[1, 4]),
    inputs=lambda p: [Input(p.sizes[:2]), mostly_zero(p)],
    kernels="FULLY_CONNECTED",
    converter={"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]},
)
def fully_connected_sparse(p: Parameters, x: Any, y: Any) -> Any:
    return x @ y


BATCHES: list[tuple[list[int], list[int]]] = [([3], [3]), ([1], [3]), ([], [2]), ([2, 3], [3]), ([2, 1], [1, 3])]


@op_test(
    "batchmatmul",
    grid(sizes=[(3, 5, 4)], batches=BATCHES, transpose_a=BOTH, transpose_b=BOTH, variable_weights=BOTH),
    grid(
        sizes=[(1, 9, 1), (4, 4, 4), (2, 1, 3)], batches=[([2], [2]), ([2, 1, 2], [1, 3, 2])], variable_weights=[True]
    ),
    pairwise(
        sizes=[(3, 8, 4), (5, 5, 5)],
        batches=BATCHES,
        transpose_a=BOTH,
        transpose_b=BOTH,
        variable_weights=BOTH,
        quantize=QUANTIZED,
    ),
    grid(sizes=[(3, 32, 16)], batches=[([2], [2])], transpose_b=BOTH, quantize=["dynamic", "float16"]),
    grid(sizes=[(3, 5, 4)], batches=[([2, 3], [3])], variable_weights=BOTH, form=["resized", "saved_model"]),
    inputs=matrices,
    kernels="BATCH_MATMUL",
    saved_model=through_saved_model,
)
def batchmatmul(p: Parameters, x: Any, y: Any) -> Any:
    return multiply(p, x, y)


@op_test(
    "unroll_batch_matmul",
    pairwise(sizes=[(3, 5, 4), (4, 4, 4)], batches=BATCHES, transpose_a=BOTH, transpose_b=BOTH, variable_weights=BOTH),
    grid(sizes=[(3, 8, 4)], batches=BATCHES[:2], quantize=["int8"]),
    inputs=matrices,
    kernels="FULLY_CONNECTED",
    absent="BATCH_MATMUL",
    converter={"unfold_batchmatmul": True},
)
def unroll_batch_matmul(p: Parameters, x: Any, y: Any) -> Any:
    return multiply(p, x, y)


EQUATIONS = [
    "ij,jk->ik",
    "ij,kj->ki",
    "ji,jk->ik",
    "bij,bjk->bik",
    "bij,jk->bki",
    "ibj,jbk->bik",
    "bij,jhk->bihk",
    "bihj,hjk->bik",
    "bihj,bkhj->bhik",
    "bhik,bkhj->bihj",
    "bij,bij->b",
    "ij,j->i",
    "...ij,...jk->...ik",
]


def einsum_operands(p: Parameters) -> list[Input]:
    # With equal sizes a wrong permutation still gives the right shape, and only the values can show it.
    sizes = dict.fromkeys("bhijk", 3) if p.equal_sizes else {"b": 2, "h": 3, "i": 4, "j": 5, "k": 6}
    terms = p.equation.replace("...", "bh").split("->")[0].split(",")
    left, right = ([sizes[letter] for letter in term] for term in terms)
    return [operand(p, left), weights(right, constant=not p.variable_weights)]


@op_test(
    "einsum",
    grid(equation=EQUATIONS, variable_weights=BOTH, equal_sizes=BOTH),
    grid(equation=["bij,jhk->bihk", "bihj,hjk->bik", "bij,jk->bki"], form=["resized"]),
    grid(equation=["bij,jhk->bihk", "bihj,bkhj->bhik", "ij,jk->ik"], quantize=["int8"]),
    inputs=einsum_operands,
    kernels="BATCH_MATMUL|FULLY_CONNECTED",
)
def einsum(p: Parameters, x: Any, y: Any) -> Any:
    return tf.einsum(p.equation, x, y)


KNOWN_FAILURES = [
    known("einsum-over-two-axes", "einsum equation=bij,bij->b", "convert"),
    GPU_EMPTY("fully_connected sizes=(0,6,5)"),
    GPU_RESIZE("batchmatmul form=resized"),
    GPU_SPARSE("fully_connected_sparse block=4"),
    MICRO_SPARSE("fully_connected_sparse block=4"),
]
