"""Faults of LiteRT's builtin kernels and of XNNPACK, on floats and plain integers."""

import itertools

from tflite_testing._known_bugs.known_bug import RUNTIME, FileCondition, KnownBug
from tflite_testing._options.conversion import XNNPACK

_VIEWS = "RESHAPE SQUEEZE EXPAND_DIMS BITCAST"
_IN_PLACE = f"ADD SUB MUL DIV TANH SOFTMAX DYNAMIC_UPDATE_SLICE {_VIEWS}"


def _is_overwritten(term: FileCondition) -> bool:
    """It lies in the memory of an operand of its own, and an op works in place on a view of it."""
    is_in_place = term.is_a(_IN_PLACE) and any(one.op for one in term.operands)
    views = (one for one in term.readers if one.is_a(_VIEWS))
    return is_in_place and len(term.readers) > 1 and any(one.is_a(_IN_PLACE) for view in views for one in view.readers)


def _skips_an_id(term: FileCondition) -> bool:
    steps = itertools.pairwise([-1, *term[1].numbers])
    return not term[1].is_constant or any(after - before > 1 for before, after in steps)


KNOWN_BUGS = [
    KnownBug(
        "overwritten-through-reshape",
        "A tensor is overwritten while another op still needs it",
        "Arithmetic may work in place, and a RESHAPE shares its input's memory. If a result that was computed in "
        "place is reshaped and worked on in place again, the runtime overlooks its other readers, and they get the "
        "new values.",
        "Make that tensor an output of the model too, or do the second arithmetic before the reshape.",
        "",
        lambda t: any(isinstance(one, FileCondition) and _is_overwritten(one) for one in t.operands),
        release=RUNTIME,
    ),
    KnownBug(
        "lrn-after-large-channel",
        "LOCAL_RESPONSE_NORMALIZATION is wrong in the channels after a large one",
        "The kernel keeps a running sum of squares, and subtracts each as it leaves the window. A square that is "
        "millions of times the others takes their digits with it, so after a channel of 5,000, one of 1 is 40% off.",
        "Sum the squares by a product with a band matrix, and multiply by the power of that.",
        "LOCAL_RESPONSE_NORMALIZATION",
        release=RUNTIME,
    ),
    KnownBug(
        "segment-sum-skipped-id",
        "SEGMENT_SUM fails if a segment is empty",
        "TensorFlow gives zeros for an id that no row has. SEGMENT_SUM wants ids that start at 0 and rise by at most "
        "1.",
        "Use tf.math.unsorted_segment_sum.",
        "SEGMENT_SUM",
        _skips_an_id,
        release=RUNTIME,
        symptoms="run",
        error="segment_sum",
    ),
    KnownBug(
        "reverse-separate-axes",
        "REVERSE_V2 fails on axes that are not neighbours",
        "The converter passes any list of axes on, and the kernel takes only a run of neighbours.",
        "Reverse one axis after the other.",
        "REVERSE_V2",
        lambda t: t[1].size > 1,
        release=RUNTIME,
        symptoms="run",
        error="Non-contiguous",
    ),
    KnownBug(
        "reverse-no-axes",
        "REVERSE_V2 along no axis crashes",
        "With an empty list of axes, TensorFlow gives its input. The kernel reads the first axis of the list.",
        "Leave the op out.",
        "REVERSE_V2",
        lambda t: t[1].size == 0,
        release=RUNTIME,
        symptoms="crash|run|mismatch",
    ),
    KnownBug(
        "division-by-zero-clamped",
        "DIV by 0 gives a finite number",
        "The builtin DIV clamps its result to the finite floats, so 1 / 0 gives 3.4e38 instead of inf.",
        "Run under XNNPACK, or keep zeros out of the divisor.",
        "DIV",
        release=RUNTIME,
        values=lambda seen: seen.expected("inf", "-inf"),
    ),
    KnownBug(
        "floor-division-by-zero",
        "FLOOR_DIV of floats fails on a divisor of 0",
        "The kernel ends the whole call with an error, where TensorFlow gives inf. In a quantized model, a small "
        "divisor that has been rounded to 0 is enough.",
        "Keep the divisor a step away from zero.",
        "FLOOR_DIV",
        lambda t: t.dtype == "float32",
        release=RUNTIME,
        symptoms="run",
        error="Division by 0",
    ),
    KnownBug(
        "equal-uint8",
        "EQUAL on plain uint8 aborts",
        "EQUAL takes every uint8 tensor for a quantized one, and aborts the process on plain integers.",
        "Cast to int32 first.",
        "EQUAL",
        lambda t: t[0].dtype == "uint8" and not t[0].scale,
        release=RUNTIME,
        symptoms="crash",
    ),
    KnownBug(
        "mean-uint8",
        "MEAN of plain uint8 gives zeros",
        "MEAN takes every uint8 tensor for a quantized one, and gives zeros for plain integers.",
        "Cast to int32 first.",
        "MEAN",
        lambda t: t.dtype == "uint8" and not t.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "suppression-at-the-threshold",
        "Non-maximum suppression drops a box at the threshold",
        "LiteRT's non-maximum suppression drops a box whose overlap equals the threshold, and TensorFlow keeps it. At "
        "a threshold of 0, LiteRT keeps only one box of any number that do not touch.",
        "Raise the threshold by a little, such as 1e-6.",
        "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
        lambda t: t[3].is_all(0),
        release=RUNTIME,
    ),
    KnownBug(
        "soft-suppression-threshold",
        "Soft non-maximum suppression still applies its threshold",
        "With soft_nms_sigma above 0, TensorFlow ignores iou_threshold and only lowers scores. NON_MAX_SUPPRESSION_V5 "
        "still drops the boxes that overlap by more.",
        "Set iou_threshold to 1.",
        "NON_MAX_SUPPRESSION_V5",
        lambda t: not t[5].is_all(0) and not t[3].is_all(1),
        release=RUNTIME,
    ),
    KnownBug(
        "slice-masked-index",
        "STRIDED_SLICE takes element 0 of an axis that is masked and shrunk",
        "On an axis that is both in begin_mask and in shrink_axis_mask, STRIDED_SLICE takes element 0. TensorFlow "
        "takes element `begin`.",
        "Clear that axis's bit in begin_mask.",
        "STRIDED_SLICE",
        lambda t: t.option("begin_mask") & t.option("shrink_axis_mask"),
        release=RUNTIME,
    ),
    KnownBug(
        "lstm-merged-outputs",
        "A bidirectional LSTM with merged outputs mixes up its batch",
        "With merged outputs and batch-major input, BIDIRECTIONAL_SEQUENCE_LSTM steps through its state by the width "
        "of the merged output. Later sequences of a batch then use the wrong state, or memory past its end.",
        "Use time-major input, or a batch of one.",
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        lambda t: t.option("merge_outputs") and not t.option("time_major"),
        release=RUNTIME,
    ),
    KnownBug(
        "loop-swaps-arguments",
        "A loop that swaps its variables gives one of them twice",
        "When a loop's body returns one of its arguments in a later position, WHILE has already overwritten that "
        "argument with its next value: `a, b = b, a` gives b twice.",
        "Compute something from the variable before you return it in another place.",
        "WHILE",
        lambda t: t.returns_moved_arguments(),
        release=RUNTIME,
    ),
    KnownBug(
        "loop-moves-string",
        "A loop that moves a string to another variable fails",
        "When a loop's body returns a string argument in another position, WHILE leaves that result without data.",
        "Keep each string in its own place.",
        "WHILE",
        lambda t: t.returns_moved_arguments() and any(one.dtype == "string" for one in t.operands),
        release=RUNTIME,
        symptoms="run",
    ),
    KnownBug(
        "xnnpack-product-with-itself",
        "XNNPACK gets the product of a transposed tensor with itself wrong",
        "XNNPACK gives wrong values for a BATCH_MATMUL whose two operands are the result of one TRANSPOSE.",
        "Transpose one of the operands with the product's own `transpose_b`, or run on builtin kernels.",
        "BATCH_MATMUL",
        lambda t: t[0] is t[1] and t[0].op == "TRANSPOSE",
        release=RUNTIME,
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-empty-slice",
        "XNNPACK gives all of x for `x[:0]`",
        "XNNPACK reads a strided slice's end of 0 as the end of the axis, so x[:0] of a dynamic size gives all of x.",
        "Use tf.slice with a size of 0, or fix the size of that axis.",
        "STRIDED_SLICE",
        lambda t: (
            t[0].is_dynamic
            and any(end == 0 and not t.option("end_mask") >> at & 1 for at, end in enumerate(t[2].numbers))
        ),
        release=RUNTIME,
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-exp-of-nan",
        "XNNPACK's EXP of NaN is 0",
        "XNNPACK's EXP turns NaN into 0.",
        "Test for NaN before the EXP.",
        "EXP",
        release=RUNTIME,
        only_on=XNNPACK,
        values=lambda seen: seen.expected("nan"),
    ),
    KnownBug(
        "xnnpack-exp-overflows-early",
        "XNNPACK's EXP gives inf from 88.4",
        "XNNPACK's EXP overflows from 88.38, where float32 holds the result up to 88.72.",
        "Clamp its operand to 88.",
        "EXP Softplus",
        release=RUNTIME,
        values=lambda seen: seen.got("inf"),
        only_on=XNNPACK,
    ),
    KnownBug(
        "xnnpack-log-of-infinity",
        "XNNPACK's LOG of infinity is finite",
        "Without AVX-512, XNNPACK's LOG gives 88.376 for inf.",
        "Keep infinities from the LOG, with tf.where.",
        "LOG",
        release=RUNTIME,
        only_on=XNNPACK,
        values=lambda seen: seen.expected("inf"),
    ),
]
