"""Faults of TFLite Micro."""

from typing import Any

from tflite_testing._known_bugs.known_bug import MICRO, FileCondition, KnownBug

_MICRO: Any = {"release": MICRO, "only_on": "micro"}


KNOWN_BUGS = [
    KnownBug(
        "micro-size-at-run-time",
        "On TFLite Micro, a tensor whose size is known only at run time is cut short",
        "Memory is planned from the shapes in the file, where a size that is known only at run time stands as 1. Such "
        "a tensor is cut short or overruns its place, with no error, and a loop that holds one may never end.",
        "Give every tensor a fixed size, and mask the values that do not count.",
        "",
        lambda t: isinstance(t, FileCondition) and t.is_dynamic and not any(one.is_dynamic for one in t.operands),
        symptoms="mismatch|crash",
        **_MICRO,
    ),
    KnownBug(
        "micro-dequantize-channels",
        "On TFLite Micro, DEQUANTIZE uses one channel's scale for all",
        "Weights that are quantized by channel are unpacked with the first channel's scale. A layer that is left in "
        "float can have such weights.",
        "Quantize the whole model in int8, or convert it in float.",
        "DEQUANTIZE",
        lambda t: t[0].scale_count > 1,
        **_MICRO,
    ),
    KnownBug(
        "micro-int8-space-to-batch",
        "On TFLite Micro, SPACE_TO_BATCH_ND in int8 pads with the code 0",
        "SPACE_TO_BATCH_ND pads an int8 tensor with the code 0 instead of its zero point.",
        "Pad with tf.pad first.",
        "SPACE_TO_BATCH_ND",
        lambda t: t.zero_point and any(t[2].numbers),
        **_MICRO,
    ),
    KnownBug(
        "micro-int8-relu6",
        "On TFLite Micro, RELU6 in int8 does not rescale",
        "RELU6 in int8 does not rescale, and so is wrong if its output has another scale than its input.",
        "Put it straight after a layer, into which the converter fuses it.",
        "RELU6",
        lambda t: t.scale != t[0].scale,
        **_MICRO,
    ),
    KnownBug(
        "micro-sparse-weights",
        "On TFLite Micro, sparse weights are read as dense ones",
        "FULLY_CONNECTED reads sparse weights as if they were dense, and past their end.",
        "Convert without sparsity.",
        "FULLY_CONNECTED",
        lambda t: t[1].is_sparse,
        symptoms="mismatch|crash",
        **_MICRO,
    ),
    KnownBug(
        "micro-svdf-without-bias",
        "On TFLite Micro, SVDF without a bias crashes",
        "SVDF without a bias crashes the process.",
        "Give it a bias of zeros.",
        "SVDF",
        lambda t: len(t.operands) < 5,
        symptoms="crash",
        **_MICRO,
    ),
]
