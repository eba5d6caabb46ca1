"""Known bugs in LiteRT's builtin kernels and in XNNPACK, on tensors that are not quantized."""

import itertools

from tflite_testing._known_bugs.known_bug import RUNTIME, KnownBug, ModelNode, TensorNode
from tflite_testing._options.conversion import XNNPACK

_VIEWS = "RESHAPE SQUEEZE EXPAND_DIMS BITCAST"
_IN_PLACE = f"ADD SUB MUL DIV TANH SOFTMAX DYNAMIC_UPDATE_SLICE {_VIEWS}"


def _is_overwritten(node: ModelNode) -> bool:
    """Returns whether the tensor is computed in place, has several consumers, and is modified in place via a view."""
    is_in_place = node.is_a(_IN_PLACE) and any(operand.op for operand in node.operands)
    views = (consumer for consumer in node.consumers if consumer.is_a(_VIEWS))
    is_modified = any(consumer.is_a(_IN_PLACE) for view in views for consumer in view.consumers)
    return is_in_place and len(node.consumers) > 1 and is_modified


def _skips_an_id(node: ModelNode) -> bool:
    steps = itertools.pairwise([-1, *node[1].numbers])
    return not node[1].is_constant or any(after - before > 1 for before, after in steps)


def _is_clipped(node: TensorNode) -> bool:
    if node.is_a("CONCATENATION GATHER PACK RESHAPE STRIDED_SLICE"):
        return any(map(_is_clipped, node.operands))
    return node.is_a("MAXIMUM MINIMUM RELU RELU_0_TO_1")


KNOWN_BUGS = [
    KnownBug(
        "overwritten-through-reshape",
        "An in-place op overwrites a tensor that another op still needs",
        "LiteRT may do arithmetic in place, and RESHAPE shares the memory of its input. If a tensor that was computed "
        "in place is reshaped and then modified in place again, LiteRT overlooks the tensor's other consumers, which "
        "read the modified values.",
        "Make the overwritten tensor an output of the model too, or move the second arithmetic op to before the "
        "reshape.",
        "",
        lambda node: any(isinstance(operand, ModelNode) and _is_overwritten(operand) for operand in node.operands),
        release=RUNTIME,
    ),
    KnownBug(
        "lrn-after-large-channel",
        "LOCAL_RESPONSE_NORMALIZATION is wrong in the channels after a very large value",
        "The kernel keeps a running sum of squares, and subtracts each square as it leaves the window. A square that "
        "is millions of times larger than the others destroys the precision of the sum: after a channel of 5,000, a "
        "channel of 1 is 40% off.",
        "Write the normalization yourself: sum the squares by a matmul with a band matrix, and multiply the input by "
        "the required power of that sum.",
        "LOCAL_RESPONSE_NORMALIZATION",
        release=RUNTIME,
    ),
    KnownBug(
        "segment-sum-skipped-id",
        "SEGMENT_SUM fails if a segment is empty",
        "TensorFlow returns zeros for a segment id that no row has. SEGMENT_SUM instead requires ids that start at 0 "
        "and increase by at most 1.",
        "Use tf.math.unsorted_segment_sum instead.",
        "SEGMENT_SUM",
        _skips_an_id,
        release=RUNTIME,
        symptoms="run",
        error="segment_sum",
    ),
    KnownBug(
        "reverse-separate-axes",
        "REVERSE_V2 fails on axes that are not adjacent",
        "The converter accepts any list of axes, but the kernel supports only adjacent ones.",
        "Reverse one axis at a time.",
        "REVERSE_V2",
        lambda node: node[1].size > 1,
        release=RUNTIME,
        symptoms="run",
        error="Non-contiguous",
    ),
    KnownBug(
        "reverse-no-axes",
        "REVERSE_V2 crashes on an empty list of axes",
        "With an empty list of axes, TensorFlow returns the input unchanged. The kernel reads the first element of the "
        "empty list.",
        "Remove the reverse op, which has no effect.",
        "REVERSE_V2",
        lambda node: node[1].size == 0,
        release=RUNTIME,
        symptoms="crash|run|mismatch",
    ),
    KnownBug(
        "division-by-zero-clamped",
        "DIV by 0 returns a finite number instead of inf",
        "The builtin DIV kernel clamps its result to the range of finite floats, so 1 / 0 returns 3.4e38 instead of "
        "inf.",
        "Run the model with XNNPACK, or make sure that the divisor is never 0.",
        "DIV",
        release=RUNTIME,
        values=lambda failure: failure.expected("inf", "-inf"),
    ),
    KnownBug(
        "floor-division-by-zero",
        "Float FLOOR_DIV fails if a divisor is 0",
        "The kernel fails the whole inference with an error, whereas TensorFlow returns inf. In a quantized model, "
        "this also happens when a small divisor is rounded to 0.",
        "Keep the divisor away from 0: in a quantized model, by at least one quantization step.",
        "FLOOR_DIV",
        lambda node: node.dtype == "float32",
        release=RUNTIME,
        symptoms="run",
        error="Division by 0",
    ),
    KnownBug(
        "equal-uint8",
        "EQUAL aborts on uint8 tensors that are not quantized",
        "EQUAL assumes that every uint8 tensor is quantized, and aborts the process on plain integers.",
        "Cast the inputs to int32 before comparing them.",
        "EQUAL",
        lambda node: node[0].dtype == "uint8" and not node[0].scale,
        release=RUNTIME,
        symptoms="crash",
    ),
    KnownBug(
        "mean-uint8",
        "MEAN returns zeros for uint8 tensors that are not quantized",
        "MEAN assumes that every uint8 tensor is quantized, and returns zeros for plain integers.",
        "Cast the input to int32 before taking the mean.",
        "MEAN",
        lambda node: node.dtype == "uint8" and not node.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "suppression-at-the-threshold",
        "Non-maximum suppression drops a box whose overlap equals the threshold",
        "LiteRT's non-maximum suppression drops a box whose overlap equals iou_threshold, whereas TensorFlow keeps it. "
        "With a threshold of 0, LiteRT keeps only one box, even if no boxes touch.",
        "Raise iou_threshold slightly, for example by 1e-6.",
        "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
        lambda node: node[3].is_all(0),
        release=RUNTIME,
    ),
    KnownBug(
        "soft-suppression-threshold",
        "Soft non-maximum suppression still applies `iou_threshold`",
        "If soft_nms_sigma is above 0, TensorFlow ignores iou_threshold and only lowers scores. NON_MAX_SUPPRESSION_V5 "
        "still drops the boxes whose overlap is above the threshold.",
        "Set iou_threshold to 1.",
        "NON_MAX_SUPPRESSION_V5",
        lambda node: not node[5].is_all(0) and not node[3].is_all(1),
        release=RUNTIME,
    ),
    KnownBug(
        "suppression-repeats-empty-box",
        "Non-maximum suppression picks an empty box again and again",
        "Once LiteRT has picked a box with no width or no height, it fills the rest of its result with that box. "
        "Clipping boxes to the image makes such boxes.",
        "Give the empty boxes a score below score_threshold.",
        "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
        lambda node: _is_clipped(node[0]),
        release=RUNTIME,
        values=lambda failure: failure.expected(""),  # A wrong value, and not a wrong shape.
    ),
    KnownBug(
        "slice-masked-index",
        "STRIDED_SLICE returns element 0 of an axis that is in both `begin_mask` and `shrink_axis_mask`",
        "On an axis that is in both begin_mask and shrink_axis_mask, STRIDED_SLICE returns element 0, whereas "
        "TensorFlow returns the element at `begin`.",
        "Clear the bit for that axis in begin_mask.",
        "STRIDED_SLICE",
        lambda node: node.option("begin_mask") & node.option("shrink_axis_mask"),
        release=RUNTIME,
    ),
    KnownBug(
        "lstm-merged-outputs",
        "A bidirectional LSTM with merged outputs is wrong for a batch size above 1",
        "With merged outputs and batch-major input, BIDIRECTIONAL_SEQUENCE_LSTM indexes its state by the width of the "
        "merged output. Later sequences in the batch then use the wrong state, or memory past the end of the state.",
        "Use time-major input, or a batch size of 1.",
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        lambda node: node.option("merge_outputs") and not node.option("time_major"),
        release=RUNTIME,
    ),
    KnownBug(
        "loop-swaps-arguments",
        "A loop that swaps two variables returns the same value for both",
        "If a loop's body returns one of its arguments in a later position, WHILE has already overwritten that "
        "argument with its next value. So `a, b = b, a` returns b twice.",
        "In the loop's body, apply an op to the variable before you return it in a different position.",
        "WHILE",
        lambda node: node.returns_moved_arguments(),
        release=RUNTIME,
    ),
    KnownBug(
        "loop-moves-string",
        "A loop fails if it moves a string to another loop variable",
        "If a loop's body returns a string argument in a different position, WHILE leaves that result without data.",
        "Return each string from the loop's body in the position in which it was passed.",
        "WHILE",
        lambda node: node.returns_moved_arguments() and any(operand.dtype == "string" for operand in node.operands),
        release=RUNTIME,
        symptoms="run",
    ),
    KnownBug(
        "xnnpack-product-with-itself",
        "XNNPACK computes a wrong matmul of a transposed tensor with itself",
        "XNNPACK returns wrong values for a BATCH_MATMUL whose two inputs are both the output of the same TRANSPOSE.",
        "Transpose one of the inputs with the matmul's own `transpose_b`, or run the model on the builtin kernels.",
        "BATCH_MATMUL",
        lambda node: node[0] is node[1] and node[0].op == "TRANSPOSE",
        release=RUNTIME,
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-empty-slice",
        "XNNPACK returns all of x for `x[:0]`",
        "XNNPACK treats an end of 0 in a strided slice as the end of the axis. So if the size is dynamic, `x[:0]` "
        "returns all of x.",
        "Use tf.slice with a size of 0, or give that axis a fixed size.",
        "STRIDED_SLICE",
        lambda node: (
            node[0].is_dynamic
            and any(end == 0 and not node.option("end_mask") >> axis & 1 for axis, end in enumerate(node[2].numbers))
        ),
        release=RUNTIME,
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-exp-of-nan",
        "XNNPACK's EXP returns 0 for NaN",
        "XNNPACK's EXP returns 0 for a NaN input, instead of propagating the NaN.",
        "Check for NaN before the EXP.",
        "EXP",
        release=RUNTIME,
        only_on=XNNPACK,
        values=lambda failure: failure.expected("nan"),
    ),
    KnownBug(
        "xnnpack-exp-overflows-early",
        "XNNPACK's EXP returns inf for inputs from 88.4",
        "XNNPACK's EXP overflows for inputs from 88.38, although the result fits in float32 for inputs up to 88.72.",
        "Clamp the input of the EXP to at most 88.",
        "EXP Softplus",
        release=RUNTIME,
        values=lambda failure: failure.got("inf"),
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-log-of-infinity",
        "XNNPACK's LOG of inf is finite",
        "On a CPU without AVX-512, XNNPACK's LOG returns 88.376 for inf.",
        "Use tf.where to handle infinite inputs separately from the LOG.",
        "LOG",
        release=RUNTIME,
        only_on=XNNPACK,
        values=lambda failure: failure.expected("inf"),
    ),
]
