"""Known bugs in TFLite Micro."""

from typing import Any

from tflite_testing._known_bugs.known_bug import MICRO, KnownBug, ModelNode

_MICRO: Any = {"release": MICRO, "only_on": "micro"}


KNOWN_BUGS = [
    KnownBug(
        "micro-size-at-run-time",
        "On TFLite Micro, a tensor whose size is known only at run time is truncated",
        "TFLite Micro plans memory from the shapes stored in the model, where a dynamic size is 1. Such a tensor is "
        "silently truncated or overruns its buffer, and a loop that contains one may never end.",
        "Give every tensor a fixed size, and mask the unused elements.",
        "",
        lambda node: (
            isinstance(node, ModelNode) and node.is_dynamic and not any(operand.is_dynamic for operand in node.operands)
        ),
        symptoms="mismatch|crash",
        **_MICRO,
    ),
    KnownBug(
        "micro-dequantize-channels",
        "On TFLite Micro, DEQUANTIZE uses the first channel's scale for every channel",
        "DEQUANTIZE applies the first channel's scale to all weights, even if they are quantized per channel. A layer "
        "that is kept in float can have such weights.",
        "Quantize the whole model to int8, or do not quantize it at all.",
        "DEQUANTIZE",
        lambda node: node[0].scale_count > 1,
        **_MICRO,
    ),
    KnownBug(
        "micro-int8-space-to-batch",
        "On TFLite Micro, int8 SPACE_TO_BATCH_ND pads with the integer 0 instead of the zero point",
        "SPACE_TO_BATCH_ND pads an int8 tensor with the integer 0. The real value 0 is the zero point, so the padding "
        "is wrong.",
        "Pad with tf.pad first, so that SPACE_TO_BATCH_ND needs no padding.",
        "SPACE_TO_BATCH_ND",
        lambda node: node.zero_point and any(node[2].numbers),
        **_MICRO,
    ),
    KnownBug(
        "micro-int8-relu6",
        "On TFLite Micro, int8 RELU6 does not rescale",
        "The int8 RELU6 kernel does not rescale its values, so it is wrong if its input and output have different "
        "scales.",
        "Put the ReLU6 directly after a layer that the converter can fuse it into.",
        "RELU6",
        lambda node: node.scale != node[0].scale,
        **_MICRO,
    ),
    KnownBug(
        "micro-sparse-weights",
        "On TFLite Micro, sparse weights are read as if they were dense",
        "FULLY_CONNECTED reads sparse weights as if they were dense, and so reads past their end.",
        "Convert the model without the sparsity optimization.",
        "FULLY_CONNECTED",
        lambda node: node[1].is_sparse,
        symptoms="mismatch|crash",
        **_MICRO,
    ),
    KnownBug(
        "micro-svdf-without-bias",
        "On TFLite Micro, SVDF without a bias crashes",
        "SVDF crashes the process if it has no bias.",
        "Give the SVDF a bias of zeros.",
        "SVDF",
        lambda node: len(node.operands) < 5,
        symptoms="crash",
        **_MICRO,
    ),
]
