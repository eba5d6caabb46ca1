"""Faults of the quantizers, and of the kernels for quantized tensors."""

from tflite_testing._known_bugs.known_bug import (
    BINARY_KERNELS,
    CONVERTER,
    RUNTIME,
    Condition,
    KnownBug,
    constant,
    varying,
)
from tflite_testing._options.conversion import BUILTIN, XNNPACK


def _has_two_grids(*terms: Condition) -> bool:
    return len({(one.scale, one.zero_point) for one in terms}) > 1


def _has_a_tiny_range(term: Condition) -> bool:
    coarsest = max((one.scale for one in term.operands), default=0)
    return 0 < term.scale * 2**12 < coarsest ** (2 if term.op == "SQUARED_DIFFERENCE" else 1)


def _gains_axes_from_one_value(term: Condition) -> bool:
    fixed = constant(term) if term.scale and term.is_a(BINARY_KERNELS) else None
    return fixed is not None and fixed.size == 1 and fixed.rank > varying(term).rank


KNOWN_BUGS = [
    KnownBug(
        "int8-scatter-fills-code-zero",
        "SCATTER_ND in int8 fills with the code 0",
        "On int8 tensors, SCATTER_ND fills the places that no index names with the integer 0, not with the zero point.",
        "Leave that layer in float, with --float_layers.",
        "SCATTER_ND",
        lambda t: t.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-diagonal-fills-code-zero",
        "MATRIX_DIAG in int8 fills with the code 0",
        "The kernel writes the integer 0 beside the diagonal, not the zero point.",
        "Multiply by an identity matrix instead, or leave that layer in float.",
        "MATRIX_DIAG",
        lambda t: t.scale,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-codes-copied-between-scales",
        "Quantized values are copied to a tensor with another scale",
        "The quantizer gives the operands and the result of MATRIX_SET_DIAG, ONE_HOT and REVERSE_V2 each a scale of "
        "its own, and the kernels copy the integers as they are.",
        "Leave that layer in float, with --float_layers.",
        "MATRIX_SET_DIAG ONE_HOT REVERSE_V2",
        lambda t: t.scale and _has_two_grids(t, *(one for one in t.operands if one.scale)),
        release=CONVERTER,
    ),
    KnownBug(
        "int8-computed-filter",
        "A convolution whose filter is computed is wrong in int8, or fails",
        "The quantizer gives such a filter a zero point, as it does any activation. CONV_2D refuses that, and "
        "DEPTHWISE_CONV_2D and TRANSPOSE_CONV ignore it.",
        "Leave that layer in float, with --float_layers.",
        "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED",
        lambda t: t[1].zero_point and not t[1].is_constant,
        release=CONVERTER,
        symptoms="mismatch|run|crash",
    ),
    KnownBug(
        "int8-division-by-small-number",
        "DIV in int8 fails when a divisor rounds to zero",
        "A divisor within half a step of zero gets the code of zero, and the kernel then ends the whole call with an "
        "error.",
        "Keep the divisor a step away from zero, or leave that layer in float.",
        "DIV",
        lambda t: t.scale,
        release=RUNTIME,
        symptoms="run",
        error="zero_point",
    ),
    KnownBug(
        "int8-division-overflows",
        "DIV in int8 is wrong when its result has a coarse scale",
        "The kernel shifts its quotient by more than its 32 bits hold, so a small quotient comes out as a large one.",
        "Leave that layer in float, with --float_layers.",
        "DIV",
        lambda t: t.scale,
        release=RUNTIME,
        symptoms="mismatch|crash",
    ),
    KnownBug(
        "int8-reverse-sequence",
        "REVERSE_SEQUENCE is quantized, and has no int8 kernel",
        "The quantizer gives the op int8 tensors, and the runtime refuses to prepare it.",
        "Leave that layer in float, with --float_layers.",
        "REVERSE_SEQUENCE",
        lambda t: t.scale,
        release=CONVERTER,
        symptoms="run",
        error="reverse_sequence",
    ),
    KnownBug(
        "int8-comparison-scale",
        "Comparisons in int8 are wrong for scales from 1 up, and coarse for small ones",
        "The kernels bring both sides to steps of 1/256, by a multiplier that must be below 1. With a range of 255 or "
        "more they may give the opposite answer, and with a range below 1 they take near values for equal.",
        "Leave that layer in float, with --float_layers.",
        "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL",
        lambda t: t[0].scale and not 1 / 256 <= max(t[0].scale, t[1].scale) < 1,
        release=RUNTIME,
        symptoms="mismatch|crash",
    ),
    KnownBug(
        "int8-product-of-one-value",
        "REDUCE_PROD in int8 copies the codes when there is nothing to multiply",
        "If each axis to reduce has the size 1, the kernel copies its input's integers to a result of another scale.",
        "Squeeze those axes instead, or leave that layer in float.",
        "REDUCE_PROD",
        lambda t: t.scale and t.size == t[0].size and _has_two_grids(t, t[0]),
        release=RUNTIME,
    ),
    KnownBug(
        "int8-product-of-many-values",
        "REDUCE_PROD in int8 collapses to zero",
        "The kernel rounds the product after each factor, so one small factor makes it 0 for good, however large "
        "the others are.",
        "Leave that layer in float, with --float_layers.",
        "REDUCE_PROD",
        lambda t: t.scale and t[0].size >= 4 * t.size,
        release=RUNTIME,
    ),
    KnownBug(
        "int8-concat-after-lrn",
        "LRN with a dynamic last axis before a concatenation does not convert to int8",
        "The MLIR quantizer leaves that operand in float and quantizes the others, and then rejects its own "
        "CONCATENATION.",
        "Fix the size of that axis, with input_layer_shape.",
        "ConcatV2",
        lambda t: t.operand("LRN") and t.is_dynamic,
        release=CONVERTER,
        symptoms="convert",
        error="same element type",
    ),
    KnownBug(
        "int8-result-without-range",
        "An op in int8 fails or overflows if its result's range is tiny beside its operands'",
        "A result that was zero throughout calibration gets a tiny scale, and the kernel's multiplier a huge one. "
        "SQUARED_DIFFERENCE then aborts, MUL and RELU6 overflow, and XNNPACK refuses a convolution.",
        "Calibrate on samples in which that result varies, or leave that layer in float.",
        "",
        _has_a_tiny_range,
        release=RUNTIME,
        symptoms="crash|run|mismatch",
        only_on=f"{BUILTIN}|{XNNPACK}",
    ),
    KnownBug(
        "xnnpack-int8-constant-adds-axes",
        "XNNPACK loses an axis that a quantized constant adds",
        "If the constant of a quantized ADD or SUB holds one value and has more axes than the other operand, and an "
        "activation or a like op stands beside it, the result keeps the other's shape.",
        "Give the constant no axes, and reshape the result.",
        "",
        lambda t: any(map(_gains_axes_from_one_value, [t, *t.operands])),
        release=RUNTIME,
        symptoms="mismatch|run",
        only_on=XNNPACK,
    ),
    KnownBug(
        "old-quantizer-padding-value",
        "The old quantizer leaves the value of PADV2 in float",
        "The old quantizer makes PADV2's data an integer tensor and leaves its padding value float32, so the model "
        "fails to prepare.",
        "Use the MLIR quantizer, which is the default for int8.",
        "PADV2",
        lambda t: t.scale and not t[2].scale,
        release=CONVERTER,
        symptoms="run",
    ),
    KnownBug(
        "old-quantizer-clips-sums",
        "The old quantizer clips a SUM to its input's range",
        "The old quantizer gives a SUM's result the scale of its input, which clips every sum beyond the input's "
        "range.",
        "Use the MLIR quantizer, or take the mean and multiply it.",
        "SUM",
        lambda t: t.scale and not _has_two_grids(t, t[0]),
        release=CONVERTER,
    ),
    KnownBug(
        "old-quantizer-select",
        "The old quantizer gives the sides of a SELECT two scales",
        "The old quantizer leaves the two sides of SELECT on different scales, and the kernel copies their integers "
        "as they are, so the values of one side come out wrong.",
        "Use the MLIR quantizer, or blend the sides by multiplying.",
        "SELECT SELECT_V2",
        lambda t: t.scale and _has_two_grids(t, t[1], t[2]),
        release=CONVERTER,
    ),
    KnownBug(
        "xnnpack-subnormal-scale",
        "XNNPACK crashes on an input that was calibrated on zeros",
        "The old quantizer gives an input that is always zero a subnormal scale, and with that model XNNPACK dies of "
        "SIGSEGV while tensors are allocated.",
        "Calibrate on samples in which that input varies.",
        "",
        lambda t: 0 < t.scale < 1e-37,
        release=RUNTIME,
        symptoms="crash",
        only_on=XNNPACK,
    ),
    KnownBug(
        "not-equal-stays-in-float",
        "NOT_EQUAL stays in float in a model of int8 ops alone",
        "Asked for int8 ops alone, the MLIR quantizer leaves NOT_EQUAL in float and reports nothing.",
        "Write logical_or(x < y, x > y).",
        "NOT_EQUAL",
        lambda t: t[0].dtype == "float32",
        release=CONVERTER,
        symptoms="kernels",
    ),
]
