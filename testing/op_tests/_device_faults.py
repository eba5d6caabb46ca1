"""What the GPU and TFLite Micro get wrong. Each makes a known failure from a pattern."""

import functools
from collections.abc import Callable

from tflite_testing.op_test import KnownFailure


def _on(device: str, runtime: str, symptom: str, reason: str) -> Callable[[str], KnownFailure]:
    return functools.partial(KnownFailure, symptom=symptom, reason=reason, device=device, runtime=runtime)


_gpu = functools.partial(_on, "gpu", "ai-edge-litert 2.4.*")
_micro = functools.partial(_on, "micro", "tflite-micro 0.dev20261023*")

GPU_ATAN2 = _gpu("mismatch", "ATAN2 of 0 and 0 gives 2.36 instead of 0.")
GPU_BITCAST = _gpu("mismatch", "BITCAST from float32 to int8 gives zeros.")
GPU_CAST = _gpu("mismatch", "A CAST to float16 and back does not round.")
GPU_CONSTANT = _gpu(
    "mismatch",
    "A binary op may read only the first slice of a constant operand that varies along the result's first axis, which "
    "the accelerator takes for the batch. So x[5] + constant[5] adds constant[0] to every value.",
)
GPU_CUMSUM = _gpu(
    "mismatch", "CUMSUM is right only in some layouts. In others it sums along another axis, or not at all."
)
GPU_DEPTHWISE_FED = _gpu(
    "crash", "DEPTHWISE_CONV_2D crashes the process if it has a depth multiplier and its filter is computed or sparse."
)
GPU_DEPTHWISE_POINT = _gpu(
    "mismatch", "DEPTHWISE_CONV_2D with a 1x1 filter and a depth multiplier pairs weights with the wrong channels."
)
GPU_EMBEDDING = _gpu("crash", "EMBEDDING_LOOKUP ends the process with a failed check if its table has over two axes.")
GPU_EMPTY = _gpu(
    "crash|run|mismatch",
    "The accelerator takes ops on tensors with no values, or with none at their stored shapes. It then divides by "
    "zero, fails to build its shader, or gives zeros.",
)
GPU_GATHER = _gpu("mismatch", "GATHER ignores batch_dims, and takes every value from the first row.")
GPU_LEAKY_RELU = _gpu("mismatch", "LEAKY_RELU keeps its slope within 0 and 1.")
GPU_ONE_HOT = _gpu(
    "mismatch|crash", "ONE_HOT is wrong for a scalar, and for any axis but the last, where it may crash."
)
GPU_PAD_3D = _gpu(
    "mismatch", "PAD, PADV2 and MIRROR_PAD put the values of a tensor with three axes in the wrong places."
)
GPU_PAD_POOL = _gpu(
    "mismatch",
    "A PAD with zeros is merged into the pooling after it, which then leaves the zeros out of its maximum or mean.",
)
GPU_POW = _gpu("mismatch", "POW gives NaN for a negative base with a whole exponent, and 0 for 0 to the power of 0.")
GPU_PRELU = _gpu(
    "run", "PRELU with a slope for each position and channel fails to build its shader at a batch above 1."
)
GPU_RESIZE = _gpu(
    "run", "After a resize, the accelerator cannot be applied again to a BATCH_MATMUL that it had left to the CPU."
)
GPU_REVERSE = _gpu("mismatch", "REVERSE_V2 along a last axis of 5 reverses it as if it were padded with zeros to 8.")
GPU_SAME_INPUT = _gpu(
    "crash", "A product of a tensor with itself ends the process with a failed check, for some shapes."
)
GPU_SECOND_READER = _gpu(
    "mismatch",
    "A layer's result that is both an output and the input of an ADD or MUL with a constant comes out as zeros.",
)
GPU_SELECT = _gpu(
    "mismatch|crash",
    "SELECT_V2 broadcasts a vector of conditions along the first axis instead of the last. With dynamic sizes it may "
    "crash.",
)
GPU_SOFTMAX = _gpu("mismatch", "SOFTMAX of a vector takes each value for a batch of its own, and gives ones.")
GPU_SPARSE = _gpu("mismatch", "FULLY_CONNECTED reads sparse weights as if they were dense.")
GPU_TOP_K = _gpu("mismatch", "TOPK_V2 gives values from other rows if the length of a row is no multiple of 4.")
GPU_TRANSPOSE = _gpu("crash", "TRANSPOSE with a negative axis crashes the process.")
GPU_TRANSPOSE_CONV = _gpu(
    "mismatch",
    "TRANSPOSE_CONV with SAME padding and a stride above 1 shifts its result by a row or column, at some sizes.",
)
GPU_UPDATE = _gpu(
    "mismatch", "DYNAMIC_UPDATE_SLICE ignores the start on the first axis, and so writes to the wrong place."
)

MICRO_DIV = _micro("mismatch", "DIV clamps its result to the finite floats, as the builtin kernel does.")
MICRO_PADDING = _micro("mismatch", "SPACE_TO_BATCH_ND pads an int8 tensor with the code 0 instead of its zero point.")
MICRO_RELU6 = _micro(
    "mismatch", "RELU6 in int8 does not rescale, and so is wrong if its output has another scale than its input."
)
MICRO_SHRINK = _micro(
    "mismatch",
    "STRIDED_SLICE takes element 0 of an axis in both begin_mask and shrink_axis_mask, as the builtin kernel does.",
)
MICRO_SIZE = _micro(
    "mismatch|crash",
    "Memory is planned from the shapes in the file, where a size that is known only at run time stands as 1. Such a "
    "tensor is cut short or overruns its place, with no error, and a loop that holds one may never end.",
)
MICRO_SPARSE = _micro(
    "mismatch|crash", "FULLY_CONNECTED reads sparse weights as if they were dense, and past their end."
)
MICRO_SVDF = _micro("crash", "SVDF without a bias crashes the process.")
