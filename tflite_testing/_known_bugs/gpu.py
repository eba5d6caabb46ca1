"""Known bugs in LiteRT's GPU accelerator."""

from typing import Any

from tflite_testing._known_bugs.known_bug import (
    BINARY_KERNELS,
    RUNTIME,
    KnownBug,
    ModelNode,
    TensorNode,
    constant_operand,
    skip_back,
    variable_operand,
)

_GPU: Any = {"release": RUNTIME, "only_on": "gpu|gpu_fp16"}
_PADS = "PAD PADV2 MIRROR_PAD"


def _varies_along_the_batch(node: TensorNode) -> bool:
    constant = constant_operand(node)
    return bool(constant and constant.rank == node.rank > 0 and constant.shape[0] != 1)


def _has_an_operand_twice(node: TensorNode) -> bool:
    computed = [operand for operand in node.operands if not operand.is_constant]
    return len(set(computed)) < len(computed)


def _has_non_finite_padding(node: TensorNode, depth: int = 4) -> bool:
    """Returns whether the node, or one at most `depth` ops before it, turns padded channels into inf or NaN."""
    channels = (node.shape or (1,))[-1]
    if node.is_a("DIV RSQRT LOG POW FLOOR_DIV FLOOR_MOD") and channels not in range(0, 2**20, 4):
        return True
    return depth > 0 and any(_has_non_finite_padding(operand, depth - 1) for operand in node.operands)


def _is_shared_add_before_convolution(node: TensorNode) -> bool:
    if not isinstance(node, ModelNode) or not node.is_a("ADD") or not constant_operand(node):
        return False
    consumers = []
    for consumer in node.consumers:
        consumers += consumer.consumers if consumer.is_a("RESHAPE") else [consumer]
    return len(consumers) + node.is_output > 1 and any(consumer.is_a("CONV_2D") for consumer in consumers)


def _broadcasts_integer_constant(node: TensorNode) -> bool:
    constant = constant_operand(node)
    if constant is None or "float" in constant.dtype or constant.scale:
        return False
    return constant.size > 1 and constant.shape != node.shape


def _is_scalar_or_inner_one_hot(node: TensorNode) -> bool:
    one_hot = skip_back(node, "ADD MUL")
    return one_hot.op == "ONE_HOT" and (one_hot.rank == 1 or one_hot.option("axis") not in (-1, one_hot.rank - 1))


KNOWN_BUGS = [
    KnownBug(
        "gpu-same-operand-twice",
        "On the GPU, an op crashes if the same tensor is two of its inputs",
        "For some shapes, a product of a tensor with itself aborts the process with a failed check. So do PACK, "
        "CONCATENATION and SELECT with a repeated input.",
        "Pass one of the two inputs through an extra op that the converter does not optimize away.",
        "",
        lambda node: isinstance(node, ModelNode) and _has_an_operand_twice(node),
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-empty-tensor",
        "On the GPU, an op on an empty tensor crashes or fails",
        "The GPU accelerator accepts ops on tensors that are empty, either always or at the shapes stored in the "
        "model. It then divides by zero, fails to build its shader, or returns zeros.",
        "Convert the model with shapes at which no tensor is empty.",
        "",
        lambda node: any(0 in tensor.shape for tensor in (node, *node.operands)),
        symptoms="crash|run|mismatch",
        **_GPU,
    ),
    KnownBug(
        "gpu-input-as-output",
        "On the GPU, an input that is returned as an output comes out as zeros",
        "If a model returns one of its inputs unchanged, and any op is delegated to the GPU, that output is never "
        "written.",
        "Remove that output, or pass it through an op that the converter does not optimize away.",
        "",
        lambda node: isinstance(node, ModelNode) and node.graph_returns_an_input(),
        **_GPU,
    ),
    KnownBug(
        "gpu-second-reader",
        "On the GPU, an output that also feeds an ADD or MUL comes out as zeros",
        "A layer's result comes out as zeros if it is both a model output and the input of an ADD or MUL with a "
        "constant.",
        "Do not return that intermediate tensor as a model output.",
        "",
        lambda node: (
            isinstance(node, ModelNode)
            and node.is_output
            and any(consumer.is_a("ADD MUL") and constant_operand(consumer) for consumer in node.consumers)
        ),
        **_GPU,
    ),
    KnownBug(
        "gpu-integer-constant",
        "On the GPU, an integer or boolean constant is broadcast incorrectly",
        "A binary op returns wrong values if an integer or boolean constant has several elements and a lower rank than "
        "the output. The result is usually zeros, and a subtraction may swap its operands.",
        "Give the constant the full shape of the output, or compute in float.",
        BINARY_KERNELS,
        _broadcasts_integer_constant,
        **_GPU,
    ),
    KnownBug(
        "gpu-constant-along-batch",
        "On the GPU, only the first slice is read of a constant that varies along the first axis",
        "The GPU accelerator treats the first axis as the batch, and a binary op may read only the first slice of a "
        "constant that varies along it. So if x and a constant c both have shape [5], `x + c` adds `c[0]` to every "
        "element.",
        "Add a leading axis of size 1 to both operands.",
        BINARY_KERNELS,
        _varies_along_the_batch,
        **_GPU,
    ),
    KnownBug(
        "gpu-constant-adds-axes",
        "On the GPU, a binary op is wrong if its constant has a higher rank than its other input",
        "If a constant raises the rank of a binary op's output, the GPU accelerator still treats the first axis of the "
        "other input as the batch. So adding a constant of shape [1, 1, 3] to a tensor of shape [2, 3] reads the "
        "tensor's first row twice.",
        "Give the constant no more axes than the other input has, then reshape the result.",
        BINARY_KERNELS,
        lambda node: constant_operand(node) and variable_operand(node).rank < node.rank,
        **_GPU,
    ),
    KnownBug(
        "gpu-padding-turns-to-nan",
        "On the GPU, a matmul or a reduction after a division returns NaN",
        "The GPU accelerator pads the channels with zeros to a multiple of 4, and divides by the padding too. The "
        "resulting infinities reach the next op that sums over the channels.",
        "Make the number of channels (the last axis) a multiple of 4.",
        "FULLY_CONNECTED BATCH_MATMUL CONV_2D TRANSPOSE_CONV SUM MEAN REDUCE_PROD SOFTMAX",
        lambda node: any(map(_has_non_finite_padding, node.operands)),
        values=lambda failure: failure.got("nan", "inf", "-inf"),
        **_GPU,
    ),
    KnownBug(
        "gpu-computed-grouped-filter",
        "On the GPU, a grouped convolution with a non-constant filter ignores its groups",
        "If the filter is not constant, CONV_2D returns wrong values for every group but the first.",
        "Split the channels, and convolve each group separately.",
        "CONV_2D",
        lambda node: not node[1].is_constant and node[1].shape[-1] != node[0].shape[-1],
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-value-before-convolution",
        "On the GPU, a convolution ignores the padding value of the PADV2 before it",
        "The GPU accelerator fuses PADV2 into the following convolution, and pads with zeros instead of the given "
        "value.",
        "Subtract the padding value from the input, pad with zeros, then add the value back.",
        "CONV_2D DEPTHWISE_CONV_2D",
        lambda node: node[0].op == "PADV2" and not node[0][2].is_all(0),
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-first-axis",
        "On the GPU, padding the first axis repeats values",
        "If PAD extends the first axis of a 4-D tensor together with another axis, the new elements get copies of the "
        "input's values instead of padding.",
        "Pad the first axis with tf.concat instead of tf.pad.",
        "PAD PADV2",
        lambda node: node.rank == 4 and any(node[1].numbers[:2]),
        **_GPU,
    ),
    KnownBug(
        "gpu-sum-with-two-readers",
        "On the GPU, the result of an ADD before a convolution is lost if it is also used outside the GPU",
        "The GPU accelerator fuses an ADD of a constant into the following convolution, even if the ADD's result is "
        "also a model output or the input of an op on the CPU.",
        "Apply the convolution to the tensor and to the constant separately, then add the two results.",
        "",
        lambda node: any(map(_is_shared_add_before_convolution, [node, *node.operands])),
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-integers",
        "On the GPU, PAD of integers returns zeros",
        "PAD of an int32 tensor returns zeros in place of the tensor's values.",
        "Cast the tensor to float32, pad it, and cast it back.",
        "PAD PADV2",
        lambda node: node.dtype == "int32",
        **_GPU,
    ),
    KnownBug(
        "gpu-cast-to-unsigned",
        "On the GPU, casting a negative integer to uint8 returns 255",
        "TensorFlow keeps the low 8 bits, so -2 becomes 254. The GPU accelerator returns 255 for every negative "
        "number.",
        "Compute `x % 256` before the cast.",
        "CAST",
        lambda node: node.dtype == "uint8" and node[0].dtype.startswith("int"),
        **_GPU,
    ),
    KnownBug(
        "gpu-split-dynamic-batch",
        "On the GPU, a split along a dynamic first axis fails to build its shader",
        "The model stores a dynamic axis with size 1. The shader for a split along that axis then has no batch "
        "coordinate.",
        "Convert the model with the fixed input shapes that you deploy.",
        "SPLIT SPLIT_V",
        lambda node: any(None in operand.shape[:1] for operand in node.operands),
        symptoms="run",
        error="BATCH axis",
        **_GPU,
    ),
    KnownBug(
        "gpu-computed-weights-lose-bias",
        "On the GPU, FULLY_CONNECTED with non-constant weights loses its bias",
        "The GPU accelerator rewrites such a FULLY_CONNECTED as a convolution, and leaves out the bias.",
        "Add a leading axis of size 1 to both matrices, so that the bias stays a separate ADD.",
        "FULLY_CONNECTED",
        lambda node: not node[1].is_constant and len(node.operands) > 2,
        **_GPU,
    ),
    KnownBug(
        "gpu-arg-max",
        "On the GPU, ARG_MAX may return an index that is out of range",
        "The GPU accelerator pads the channels with zeros to a multiple of 4. If all real values are negative, ARG_MAX "
        "picks one of those zeros.",
        "Make the number of channels (the last axis) a multiple of 4, if necessary by padding with a very low value.",
        "ARG_MAX",
        lambda node: (node[0].shape[-1] or 1) % 4,
        **_GPU,
    ),
    KnownBug(
        "gpu-atan2",
        "On the GPU, `atan2(0, 0)` is wrong",
        "ATAN2 returns 2.36 instead of 0 if both inputs are 0.",
        "Use tf.where to return 0 where both inputs are 0.",
        "ATAN2",
        **_GPU,
    ),
    KnownBug(
        "gpu-bitcast",
        "On the GPU, BITCAST to int8 returns zeros",
        "BITCAST from float32 to int8 returns zeros instead of the input's bytes.",
        "Do the bitcast outside the model.",
        "BITCAST",
        lambda node: node.dtype == "int8",
        **_GPU,
    ),
    KnownBug(
        "gpu-cast-to-half",
        "On the GPU, a cast to float16 does not round",
        "A CAST to float16 and back returns the original values, without rounding them to float16.",
        "Do not rely on a cast to round values to float16.",
        "CAST",
        lambda node: "float16" in (node.dtype, node[0].dtype),
        **_GPU,
    ),
    KnownBug(
        "gpu-cumsum",
        "On the GPU, CUMSUM sums along the wrong axis",
        "CUMSUM is correct only for some layouts. For others it sums along a different axis, or not at all. It also "
        "ignores `exclusive` and `reverse`, and may crash on a negative axis.",
        "Compute the cumulative sum as a matmul with a triangular matrix of ones.",
        "CUMSUM",
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-depthwise-computed-filter",
        "On the GPU, a depthwise convolution with a non-constant filter crashes",
        "DEPTHWISE_CONV_2D crashes the process if its depth multiplier is above 1 and its filter is non-constant or "
        "sparse.",
        "Make the filter a constant, or repeat the input channels and use a depth multiplier of 1.",
        "DEPTHWISE_CONV_2D",
        lambda node: node.option("depth_multiplier") > 1 and not node[1].is_constant,
        symptoms="crash|mismatch|run",
        **_GPU,
    ),
    KnownBug(
        "gpu-depthwise-point",
        "On the GPU, a 1x1 depthwise convolution with a depth multiplier mixes up its channels",
        "With a 1x1 filter and a depth multiplier above 1, DEPTHWISE_CONV_2D applies weights to the wrong channels.",
        "Use a regular 1x1 convolution instead.",
        "DEPTHWISE_CONV_2D",
        lambda node: node.option("depth_multiplier") > 1 and node[1].shape[1:3] == (1, 1),
        **_GPU,
    ),
    KnownBug(
        "gpu-embedding-table",
        "On the GPU, an embedding table with more than two dimensions crashes",
        "EMBEDDING_LOOKUP aborts the process with a failed check if its table has more than two dimensions.",
        "Flatten each row of the table, and reshape the result of the lookup.",
        "EMBEDDING_LOOKUP",
        lambda node: node[1].rank > 2,
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-gather-batch-dims",
        "On the GPU, GATHER ignores `batch_dims`",
        "GATHER ignores batch_dims, and reads every value from the first row.",
        "Avoid batch_dims: flatten the batch axis of the data, and add each row's offset to the indices.",
        "GATHER",
        lambda node: node.option("batch_dims"),
        **_GPU,
    ),
    KnownBug(
        "gpu-int8-stride",
        "On the GPU, a 1x1 int8 convolution ignores its stride",
        "The GPU accelerator reads the first values of each row and column, as if the stride were 1. The shortcut "
        "connections of a ResNet have such convolutions.",
        "Keep those convolutions in float, with --float_layers.",
        "CONV_2D",
        lambda node: (
            node.scale and node[1].shape[1:3] == (1, 1) and node.option("stride_h") * node.option("stride_w") > 1
        ),
        **_GPU,
    ),
    KnownBug(
        "gpu-leaky-relu-slope",
        "On the GPU, LEAKY_RELU clamps its slope",
        "LEAKY_RELU clamps its slope (alpha) to between 0 and 1.",
        "Write the leaky ReLU with tf.where instead.",
        "LEAKY_RELU",
        lambda node: not 0 <= node.option("alpha") <= 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-one-hot",
        "On the GPU, ONE_HOT is correct only along the last axis",
        "ONE_HOT is wrong for a scalar index. Along any axis but the last, it is wrong or crashes.",
        "Give the indices at least one axis, apply ONE_HOT along the last axis, then transpose the result.",
        "",
        _is_scalar_or_inner_one_hot,
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-three-axes",
        "On the GPU, padding a 3-D tensor misplaces its values",
        "PAD, PADV2 and MIRROR_PAD write the values of a 3-D tensor to the wrong positions.",
        "Add a fourth axis before padding, and remove it afterwards.",
        _PADS,
        lambda node: node.rank == 3,
        **_GPU,
    ),
    KnownBug(
        "gpu-pad-before-pooling",
        "On the GPU, pooling ignores the zeros of a PAD before it",
        "The GPU accelerator fuses zero padding into the following pooling op, which then leaves the zeros out of its "
        "maximum or mean.",
        "Pad with tf.concat instead of tf.pad.",
        "MAX_POOL_2D AVERAGE_POOL_2D",
        lambda node: node[0].is_a(_PADS),
        **_GPU,
    ),
    KnownBug(
        "gpu-pow",
        "On the GPU, POW of a negative base returns NaN",
        "POW returns NaN for a negative base with an integer exponent. It also returns 0 for 0 to the power of 0.",
        "Write an integer power as repeated multiplication.",
        "POW",
        **_GPU,
    ),
    KnownBug(
        "gpu-prelu-batch",
        "On the GPU, PRELU with a slope per position fails for a batch size above 1",
        "If PRELU has a separate slope for each position and channel, its shader fails to build for a batch size above "
        "1.",
        "Share the slope across positions, or use a batch size of 1.",
        "PRELU",
        lambda node: node[1].size != node.shape[-1],
        symptoms="run",
        **_GPU,
    ),
    KnownBug(
        "gpu-resized-product",
        "On the GPU, a model cannot be resized if a BATCH_MATMUL falls back to the CPU",
        "After an input is resized, the GPU accelerator cannot be reapplied to a model in which it had left a "
        "BATCH_MATMUL on the CPU.",
        "Convert the model with the fixed input shapes that you deploy.",
        "BATCH_MATMUL",
        lambda node: node.is_dynamic,
        symptoms="run",
        **_GPU,
    ),
    KnownBug(
        "gpu-reverse-channels",
        "On the GPU, REVERSE_V2 along the last axis shifts its values",
        "REVERSE_V2 reverses a last axis of size 5 as if it were padded with zeros to size 8.",
        "Transpose the tensor, so that the axis to reverse is not the last.",
        "REVERSE_V2",
        lambda node: {-1, node.rank - 1} & set(node[1].numbers),
        **_GPU,
    ),
    KnownBug(
        "gpu-select-broadcast",
        "On the GPU, SELECT_V2 broadcasts its condition along the wrong axis",
        "SELECT_V2 applies a vector condition along the first axis instead of the last. With other shapes it may "
        "crash, or fail to build its shader. The converter also emits such a SELECT_V2 for divide_no_nan and similar "
        "ops.",
        "Broadcast the condition and both branches to the same shape first.",
        "SELECT_V2",
        lambda node: any(operand.shape != node.shape or operand.is_dynamic for operand in node.operands),
        symptoms="mismatch|crash|run",
        **_GPU,
    ),
    KnownBug(
        "gpu-softmax-of-vector",
        "On the GPU, SOFTMAX of a vector returns ones",
        "SOFTMAX treats each element of a vector as a separate batch item, and so returns all ones.",
        "Add a leading axis of size 1 to the vector.",
        "SOFTMAX",
        lambda node: node.rank == 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-sparse-weights",
        "On the GPU, sparse weights are read as if they were dense",
        "FULLY_CONNECTED reads sparse weights as if they were dense.",
        "Convert the model without the sparsity optimization.",
        "FULLY_CONNECTED",
        lambda node: node[1].is_sparse,
        **_GPU,
    ),
    KnownBug(
        "gpu-top-k",
        "On the GPU, TOPK_V2 returns values from other rows",
        "TOPK_V2 returns values from other rows if the row length is not a multiple of 4. It may crash on a short row.",
        "Pad the rows to a multiple of 4, with a very low value.",
        "TOPK_V2",
        symptoms="mismatch|crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-transpose-negative-axis",
        "On the GPU, TRANSPOSE with a negative axis crashes",
        "TRANSPOSE crashes the process if its permutation has a negative axis.",
        "Use non-negative axis numbers in the permutation.",
        "TRANSPOSE",
        lambda node: min(node[1].numbers, default=0) < 0,
        symptoms="crash",
        **_GPU,
    ),
    KnownBug(
        "gpu-transposed-convolution-shift",
        "On the GPU, a transposed convolution with SAME padding is shifted",
        "At some sizes, TRANSPOSE_CONV with SAME padding and a stride above 1 shifts its output by one row or column.",
        "Use VALID padding, then crop the result.",
        "TRANSPOSE_CONV",
        lambda node: node.option("padding") == 0 and node.option("stride_h") * node.option("stride_w") > 1,
        **_GPU,
    ),
    KnownBug(
        "gpu-update-slice",
        "On the GPU, DYNAMIC_UPDATE_SLICE ignores the start index of the first axis",
        "DYNAMIC_UPDATE_SLICE ignores the start index of the first axis, and so writes the update at the wrong "
        "position.",
        "Add a leading axis of size 1 to the tensor and the update.",
        "DYNAMIC_UPDATE_SLICE",
        **_GPU,
    ),
]
