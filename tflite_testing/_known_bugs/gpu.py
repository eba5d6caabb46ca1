"""Faults of LiteRT's GPU accelerator."""

from typing import Any

from tflite_testing._known_bugs.known_bug import (
    BINARY_KERNELS,
    RUNTIME,
    Condition,
    FileCondition,
    KnownBug,
    behind,
    constant,
    varying,
)

_GPU: Any = {"release": RUNTIME, "only_on": "gpu|gpu_fp16"}
_PADS = "PAD PADV2 MIRROR_PAD"


def _varies_along_the_batch(term: Condition) -> bool:
    fixed = constant(term)
    return bool(fixed and fixed.rank == term.rank > 0 and fixed.shape[0] != 1)


def _has_an_operand_twice(term: Condition) -> bool:
    computed = [one for one in term.operands if not one.is_constant]
    return len(set(computed)) < len(computed)


def _is_a_quotient(term: Condition, depth: int = 4) -> bool:
    is_one = term.is_a("DIV RSQRT LOG POW FLOOR_DIV FLOOR_MOD") and (term.shape or (1,))[-1] not in range(0, 2**20, 4)
    return is_one or (depth > 0 and any(_is_a_quotient(one, depth - 1) for one in term.operands))


def _is_a_sum_before_a_convolution(term: Condition) -> bool:
    if not isinstance(term, FileCondition) or not term.is_a("ADD") or not constant(term):
        return False
    readers = [later for one in term.readers for later in (one.readers if one.is_a("RESHAPE") else [one])]
    return len(readers) + term.is_output > 1 and any(one.is_a("CONV_2D") for one in readers)


KNOWN_BUGS = [
    KnownBug(
        "gpu-same-operand-twice",
        "On the GPU, an op that takes one tensor twice crashes",
        "A product of a tensor with itself ends the process with a failed check, for some shapes. So do PACK, "
        "CONCATENATION and SELECT.",
        "Pass one of the two through an op that the converter keeps.",
        "",
        lambda t: isinstance(t, FileCondition) and _has_an_operand_twice(t),
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-empty-tensor",
        "On the GPU, an op on a tensor with no values crashes or fails",
        "The accelerator takes ops on tensors with no values, or with none at their stored shapes. It then divides by "
        "zero, fails to build its shader, or gives zeros.",
        "Convert the model at shapes at which every tensor has values.",
        "",
        lambda t: any(0 in one.shape for one in (t, *t.operands)),
        symptoms="crash|run|mismatch",
        **_GPU,
    ),
    KnownBug(
        "gpu-input-as-output",
        "On the GPU, an output that is an input comes out as zeros",
        "If a model returns one of its inputs unchanged, and the accelerator takes any op, nothing writes that output.",
        "Leave that output out, or compute it with an op that the converter keeps.",
        "",
        lambda t: isinstance(t, FileCondition) and t.graph_returns_an_input(),
        **_GPU,
    ),
    KnownBug(
        "gpu-second-reader",
        "On the GPU, an output that is also read by an ADD or MUL comes out as zeros",
        "A layer's result that is both an output and the input of an ADD or MUL with a constant comes out as zeros.",
        "Leave the inner tensor out of the outputs.",
        "",
        lambda t: (
            isinstance(t, FileCondition)
            and t.is_output
            and any(one.is_a("ADD MUL") and constant(one) for one in t.readers)
        ),
        **_GPU,
    ),
    KnownBug(
        "gpu-integer-constant",
        "On the GPU, a constant of integers or booleans is misread where it is broadcast",
        "A binary op gives wrong values if a constant of several integers or booleans has fewer axes than the result. "
        "Mostly it gives zeros, and a subtraction may swap its operands.",
        "Give the constant the shape of the result, or compute in floats.",
        BINARY_KERNELS,
        lambda t: (c := constant(t)) and "float" not in c.dtype and not c.scale and c.size > 1 and c.shape != t.shape,
        **_GPU,
    ),
    KnownBug(
        "gpu-constant-along-batch",
        "On the GPU, a constant that varies along the first axis is read at its first place",
        "A binary op may read only the first slice of a constant operand that varies along the result's first axis, "
        "which the accelerator takes for the batch. So x[5] + constant[5] adds constant[0] to every value.",
        "Give the tensors a leading axis of 1.",
        BINARY_KERNELS,
        _varies_along_the_batch,
        **_GPU,
    ),
    KnownBug(
        "gpu-constant-adds-axes",
        "On the GPU, a constant with more axes than the other operand shifts that operand's axes",
        "If a constant gives the result of a binary op more axes than its computed operand has, the accelerator still "
        "takes that operand's first axis for the batch. So x[2, 3] + constant[1, 1, 3] reads the first row twice.",
        "Give the constant no more axes than x, and reshape the result.",
        BINARY_KERNELS,
        lambda t: constant(t) and varying(t).rank < t.rank,
        **_GPU,
    ),
    KnownBug(
        "gpu-padding-turns-to-nan",
        "On the GPU, a quotient gives NaN in the product or sum after it",
        "The accelerator pads channels with zeros to a multiple of 4, and divides by those too. The infinities then "
        "reach the next op that sums over channels.",
        "Use a multiple of 4 channels.",
        "FULLY_CONNECTED BATCH_MATMUL CONV_2D TRANSPOSE_CONV SUM MEAN REDUCE_PROD SOFTMAX",
        lambda t: any(map(_is_a_quotient, t.operands)),
        values=lambda seen: seen.got("nan", "inf", "-inf"),
        **_GPU,
    ),
    KnownBug(
        "gpu-computed-grouped-filter",
        "On the GPU, a grouped convolution with a computed filter ignores its groups",
        "CONV_2D gives wrong values for all groups but the first if its filter is no constant.",
        "Split the channels, and convolve each group by itself.",
        "CONV_2D",
        lambda t: not t[1].is_constant and t[1].shape[-1] != t[0].shape[-1],
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-value-before-convolution",
        "On the GPU, a convolution pads with zeros, whatever the PADV2 before it says",
        "The accelerator merges a PADV2 into the convolution after it, and does not look at its value.",
        "Subtract the value, pad with zeros, and add it again.",
        "CONV_2D DEPTHWISE_CONV_2D",
        lambda t: t[0].op == "PADV2" and not t[0][2].is_all(0),
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-first-axis",
        "On the GPU, padding the first axis repeats values",
        "Where PAD lengthens the first of four axes together with another, the new places get the old values.",
        "Pad that axis with tf.concat.",
        "PAD PADV2",
        lambda t: t.rank == 4 and any(t[1].numbers[:2]),
        **_GPU,
    ),
    KnownBug(
        "gpu-sum-with-two-readers",
        "On the GPU, a sum that a convolution reads is lost to the app and the CPU",
        "An ADD of a constant is merged into the convolution after it, even if its result also leaves the GPU, as an "
        "output or for an op on the CPU.",
        "Convolve the tensor without the constant, and add the constant's share afterwards.",
        "",
        lambda t: any(map(_is_a_sum_before_a_convolution, [t, *t.operands])),
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-integers",
        "On the GPU, PAD of integers gives zeros",
        "PAD of an int32 tensor loses its values.",
        "Cast to float32 while you pad.",
        "PAD PADV2",
        lambda t: t.dtype == "int32",
        **_GPU,
    ),
    KnownBug(
        "gpu-cast-to-unsigned",
        "On the GPU, a cast of a negative integer to uint8 gives 255",
        "TensorFlow keeps the low 8 bits, so that -2 becomes 254. The accelerator gives 255 for any negative number.",
        "Take x % 256 first.",
        "CAST",
        lambda t: t.dtype == "uint8" and t[0].dtype.startswith("int"),
        **_GPU,
    ),
    KnownBug(
        "gpu-split-dynamic-batch",
        "On the GPU, a split of a dynamic first axis fails to build its shader",
        "A dynamic axis is stored with the size 1. The shader for a split along it then has no coordinate for the "
        "batch.",
        "Convert the model at the shape that ships.",
        "SPLIT SPLIT_V",
        lambda t: any(None in one.shape[:1] for one in t.operands),
        symptoms="run",
        error="BATCH axis",
        **_GPU,
    ),
    KnownBug(
        "gpu-computed-weights-lose-bias",
        "On the GPU, FULLY_CONNECTED with computed weights loses its bias",
        "The accelerator makes a convolution of it, and leaves the bias out.",
        "Give both matrices a leading axis of 1, which keeps the addition an op of its own.",
        "FULLY_CONNECTED",
        lambda t: not t[1].is_constant and len(t.operands) > 2,
        **_GPU,
    ),
    KnownBug(
        "gpu-arg-max",
        "On the GPU, ARG_MAX may give an index past the end",
        "The accelerator pads channels with zeros to a multiple of 4, and one of those wins if all values are "
        "negative.",
        "Use a multiple of 4 channels, or pad to one with a low value.",
        "ARG_MAX",
        lambda t: (t[0].shape[-1] or 1) % 4,
        **_GPU,
    ),
    KnownBug(
        "gpu-atan2",
        "On the GPU, ATAN2 of 0 and 0 is wrong",
        "ATAN2 of 0 and 0 gives 2.36 instead of 0.",
        "Treat that point apart, with tf.where.",
        "ATAN2",
        **_GPU,
    ),
    KnownBug(
        "gpu-bitcast",
        "On the GPU, BITCAST to int8 gives zeros",
        "BITCAST from float32 to int8 gives zeros.",
        "Do it outside the model.",
        "BITCAST",
        lambda t: t.dtype == "int8",
        **_GPU,
    ),
    KnownBug(
        "gpu-cast-to-half",
        "On the GPU, a cast to float16 does not round",
        "A CAST to float16 and back does not round.",
        "Do not rely on that rounding.",
        "CAST",
        lambda t: "float16" in (t.dtype, t[0].dtype),
        **_GPU,
    ),
    KnownBug(
        "gpu-cumsum",
        "On the GPU, CUMSUM sums along the wrong axis",
        "CUMSUM is right only in some layouts. In others it sums along another axis, or not at all. It ignores "
        "`exclusive` and `reverse`, and may crash on a negative axis.",
        "Multiply by a triangular matrix of ones.",
        "CUMSUM",
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-depthwise-computed-filter",
        "On the GPU, a depthwise convolution with a computed filter crashes",
        "DEPTHWISE_CONV_2D crashes the process if it has a depth multiplier and its filter is computed or sparse.",
        "Make the filter a constant, or repeat the channels and use a multiplier of 1.",
        "DEPTHWISE_CONV_2D",
        lambda t: t.option("depth_multiplier") > 1 and not t[1].is_constant,
        symptoms="crash|mismatch|run",
        **_GPU,
    ),
    KnownBug(
        "gpu-depthwise-point",
        "On the GPU, a 1x1 depthwise convolution with a multiplier mixes up its channels",
        "DEPTHWISE_CONV_2D with a 1x1 filter and a depth multiplier pairs weights with the wrong channels.",
        "Write it as an ordinary 1x1 convolution.",
        "DEPTHWISE_CONV_2D",
        lambda t: t.option("depth_multiplier") > 1 and t[1].shape[1:3] == (1, 1),
        **_GPU,
    ),
    KnownBug(
        "gpu-embedding-table",
        "On the GPU, an embedding table of three axes crashes",
        "EMBEDDING_LOOKUP ends the process with a failed check if its table has over two axes.",
        "Flatten the table's rows, and reshape what is looked up.",
        "EMBEDDING_LOOKUP",
        lambda t: t[1].rank > 2,
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-gather-batch-dims",
        "On the GPU, GATHER ignores `batch_dims`",
        "GATHER ignores batch_dims, and takes every value from the first row.",
        "Flatten the batch into the indices.",
        "GATHER",
        lambda t: t.option("batch_dims"),
        **_GPU,
    ),
    KnownBug(
        "gpu-int8-stride",
        "On the GPU, an int8 convolution of 1x1 ignores its stride",
        "The accelerator takes the values at the start of each row and column, as for a stride of 1. A ResNet's "
        "shortcuts have such convolutions.",
        "Leave those layers in float, with --float_layers.",
        "CONV_2D",
        lambda t: t.scale and t[1].shape[1:3] == (1, 1) and t.option("stride_h") * t.option("stride_w") > 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-leaky-relu-slope",
        "On the GPU, LEAKY_RELU clamps its slope",
        "LEAKY_RELU keeps its slope within 0 and 1.",
        "Write it with tf.where.",
        "LEAKY_RELU",
        lambda t: not 0 <= t.option("alpha") <= 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-one-hot",
        "On the GPU, ONE_HOT is right only along the last axis",
        "ONE_HOT is wrong for a scalar, and for any axis but the last, where it may crash.",
        "Use the last axis of indices that are no scalar, and transpose.",
        "",
        lambda t: (
            (p := behind(t, "ADD MUL")).op == "ONE_HOT" and (p.rank == 1 or p.option("axis") not in (-1, p.rank - 1))
        ),
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-three-axes",
        "On the GPU, padding a tensor of three axes misplaces its values",
        "PAD, PADV2 and MIRROR_PAD put the values of a tensor with three axes in the wrong places.",
        "Give the tensor a fourth axis while it is padded.",
        _PADS,
        lambda t: t.rank == 3,
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-before-pooling",
        "On the GPU, pooling ignores the zeros of a PAD before it",
        "A PAD with zeros is merged into the pooling after it, which then leaves the zeros out of its maximum or mean.",
        "Pad with tf.concat.",
        "MAX_POOL_2D AVERAGE_POOL_2D",
        lambda t: t[0].is_a(_PADS),
        **_GPU,
    ),
    KnownBug(
        "gpu-pow",
        "On the GPU, POW of a negative base gives NaN",
        "POW gives NaN for a negative base with a whole exponent, and 0 for 0 to the power of 0.",
        "Write a whole power as a product.",
        "POW",
        **_GPU,
    ),
    KnownBug(
        "gpu-prelu-batch",
        "On the GPU, PRELU with a slope for each position fails in a batch",
        "PRELU with a slope for each position and channel fails to build its shader at a batch above 1.",
        "Share the slope between positions, or use a batch of one.",
        "PRELU",
        lambda t: t[1].size != t.shape[-1],
        symptoms="run",
        **_GPU,
    ),
    KnownBug(
        "gpu-resized-product",
        "On the GPU, a model with a BATCH_MATMUL on the CPU cannot be resized",
        "After a resize, the accelerator cannot be applied again to a BATCH_MATMUL that it had left to the CPU.",
        "Convert the model at the shape that ships.",
        "BATCH_MATMUL",
        lambda t: t.is_dynamic,
        symptoms="run",
        **_GPU,
    ),
    KnownBug(
        "gpu-reverse-channels",
        "On the GPU, REVERSE_V2 along the last axis shifts its values",
        "REVERSE_V2 along a last axis of 5 reverses it as if it were padded with zeros to 8.",
        "Transpose, and reverse another axis.",
        "REVERSE_V2",
        lambda t: {-1, t.rank - 1} & set(t[1].numbers),
        **_GPU,
    ),
    KnownBug(
        "gpu-select-broadcast",
        "On the GPU, SELECT_V2 broadcasts its condition along the wrong axis",
        "SELECT_V2 broadcasts a vector of conditions along the first axis instead of the last. With other shapes it "
        "may crash, or fail to build its shader. The converter makes such an op of divide_no_nan and its like.",
        "Broadcast all three operands to one shape first.",
        "SELECT_V2",
        lambda t: any(one.shape != t.shape or one.is_dynamic for one in t.operands),
        symptoms="mismatch|crash|run",
        **_GPU,
    ),
    KnownBug(
        "gpu-softmax-of-vector",
        "On the GPU, SOFTMAX of a vector gives ones",
        "SOFTMAX of a vector takes each value for a batch of its own, and gives ones.",
        "Give the vector a leading axis of 1.",
        "SOFTMAX",
        lambda t: t.rank == 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-sparse-weights",
        "On the GPU, sparse weights are read as dense ones",
        "FULLY_CONNECTED reads sparse weights as if they were dense.",
        "Convert without sparsity.",
        "FULLY_CONNECTED",
        lambda t: t[1].is_sparse,
        **_GPU,
    ),
    KnownBug(
        "gpu-top-k",
        "On the GPU, TOPK_V2 takes values from other rows",
        "TOPK_V2 gives values from other rows if the length of a row is no multiple of 4. It may crash on a short row.",
        "Pad the rows to a multiple of 4, with a low value.",
        "TOPK_V2",
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-transpose-negative-axis",
        "On the GPU, TRANSPOSE with a negative axis crashes",
        "TRANSPOSE with a negative axis crashes the process.",
        "Count the axes from the start.",
        "TRANSPOSE",
        lambda t: min(t[1].numbers, default=0) < 0,
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-transposed-convolution-shift",
        "On the GPU, a transposed convolution with SAME padding is shifted",
        "TRANSPOSE_CONV with SAME padding and a stride above 1 shifts its result by a row or column, at some sizes.",
        "Use VALID padding, and crop the result.",
        "TRANSPOSE_CONV",
        lambda t: t.option("padding") == 0 and t.option("stride_h") * t.option("stride_w") > 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-update-slice",
        "On the GPU, DYNAMIC_UPDATE_SLICE ignores its first start",
        "DYNAMIC_UPDATE_SLICE ignores the start on the first axis, and so writes to the wrong place.",
        "Give the tensors a leading axis of 1.",
        "DYNAMIC_UPDATE_SLICE",
        **_GPU,
    ),
]
