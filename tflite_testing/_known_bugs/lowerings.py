"""Known bugs in how the converter lowers a single source op, and one bug in TensorFlow itself."""

from tflite_testing._known_bugs.known_bug import CONVERTER, KnownBug, ObservedFailure, TensorNode

_FAKE_QUANT = "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel"


def _ends_past_its_axis(node: TensorNode) -> bool:
    sizes = node[0].shape
    ends = (end for axis, end in enumerate(node[2].numbers) if not node.option("end_mask") >> axis & 1)
    return set(node[3].numbers) == {1} and (None in sizes or max(ends, default=0) > min(size or 0 for size in sizes))


def _has_negative_padding(node: TensorNode) -> bool:
    steps = zip(node.option("strides")[1:4], node[1].shape, strict=False)
    return node.option("padding") == "SAME" and any(stride > (window or 0) + 1 for stride, window in steps)


def _is_symmetric(node: TensorNode) -> bool:
    if node.op == "FakeQuantWithMinMaxArgs":
        return node.option("min") == -node.option("max")
    return node[1].numbers == [-bound for bound in node[2].numbers]


KNOWN_BUGS = [
    KnownBug(
        "division-by-constant-zero",
        "Dividing by a constant 0 returns a finite number instead of inf",
        "The converter replaces division by a constant with multiplication by its reciprocal, and uses 3.4e38 instead "
        "of inf as the reciprocal of 0.",
        "Replace the zeros in the divisor with another value, and put inf in those elements of the result with "
        "tf.where.",
        "RealDiv Div",
        lambda node: 0 in node[1].numbers,
        release=CONVERTER,
    ),
    KnownBug(
        "expm1-loses-digits",
        "`expm1` loses precision for small inputs",
        "The converter rewrites `expm1(x)` as `exp(x) - 1`, which loses precision for a small x: 1e-8 returns 0.",
        "Use tf.where to return x instead of expm1(x) where x is close to 0.",
        "Expm1",
        release=CONVERTER,
        values=ObservedFailure.is_tiny_error,
        loses_precision=True,
    ),
    KnownBug(
        "log1p-loses-digits",
        "`log1p` loses precision for small inputs",
        "The converter rewrites `log1p(x)` as `log(1 + x)`, which loses precision for a small x: 1e-8 returns 0.",
        "Use tf.where to return x instead of log1p(x) where x is close to 0.",
        "Log1p",
        release=CONVERTER,
        values=ObservedFailure.is_tiny_error,
        loses_precision=True,
    ),
    KnownBug(
        "softplus-out-of-range",
        "`softplus` is wrong above 88 and below -10",
        "The converter rewrites `softplus(x)` as `log(exp(x) + 1)`, which overflows above 88.7. Far below zero the "
        "addition loses precision, and from -16.7 down the result is 0.",
        "Use tf.where to return x instead of softplus(x) above 20, and exp(x) below -10.",
        "Softplus",
        release=CONVERTER,
        values=lambda failure: failure.is_tiny_error() or failure.got("inf", "88.72"),
        loses_precision=True,
    ),
    KnownBug(
        "atan2-does-not-broadcast",
        "`atan2` fails to convert if its inputs have different shapes",
        "The converter emits ATAN2 for any shapes, then rejects the op unless both inputs have the same shape. It also "
        "removes a tf.tile that would have made the shapes equal.",
        "Broadcast both inputs to the same shape with tf.broadcast_to.",
        "Atan2",
        release=CONVERTER,
        symptoms="convert",
        error="atan2' op requires the same type|unresolved materialization",
    ),
    KnownBug(
        "add-n-of-dynamic-and-single-row",
        "`add_n` of int64 tensors fails to convert if an axis is dynamic in one input and 1 in another",
        "The converter rewrites such an add_n as additions of pairs, which may broadcast. The axis therefore becomes "
        "dynamic in their result, whose type no longer matches that of the add_n.",
        "Add the tensors with the + operator instead of tf.add_n.",
        "AddN",
        release=CONVERTER,
        symptoms="convert",
        error="unresolved materialization",
    ),
    KnownBug(
        "slice-past-the-end",
        "A slice fails if its end is past the end of the axis",
        "The converter rewrites a strided slice of stride 1 as SLICE, without clamping its end. So `x[2:5]` on four "
        "elements fails to convert, or fails to run if the size is dynamic.",
        "Clamp the slice's end to the size of the axis, or omit the end, as in `x[2:]`.",
        "StridedSlice",
        _ends_past_its_axis,
        release=CONVERTER,
        symptoms="convert|run",
        error="(?i)begin.*size",
    ),
    KnownBug(
        "conv3d-negative-padding",
        "TensorFlow's own Conv3D is off by one element with SAME padding and a large stride",
        "If a stride exceeds the filter size by two, TensorFlow's CPU Conv3D computes a negative SAME padding, and so "
        "starts one element late. LiteRT follows the documented rule, as TensorFlow's Conv2D does.",
        "The converted model is correct. To make it testable, pad with tf.pad and use VALID padding.",
        "Conv3D",
        _has_negative_padding,
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-narrow-range",
        "The converter drops the `narrow_range` of a FakeQuant",
        "A converted FakeQuant ignores narrow_range, so values below the range come out one quantization step below "
        "its minimum.",
        "Clamp the input to the FakeQuant's range first.",
        _FAKE_QUANT,
        lambda node: node.option("narrow_range") and not node[0].is_constant,
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-zero-point",
        "A FakeQuant with a symmetric range is shifted down by one quantization step",
        "For a FakeQuant from -1 to 1, the converter rounds the zero point in the opposite direction from TensorFlow, "
        "so the minimum and the maximum are both one quantization step lower.",
        "Use a range in which zero is exactly representable, such as -1 to 127/128.",
        _FAKE_QUANT,
        lambda node: _is_symmetric(node) and not node.option("narrow_range"),
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-weights-rounded-twice",
        "Weights that are fake-quantized to 5, 6 or 7 bits are rounded twice",
        "After a FakeQuant has rounded weights to 5 bits, the converter rounds them again, to 8-bit levels.",
        "Use 4 or 8 bits in quantization-aware training.",
        _FAKE_QUANT,
        lambda node: node[0].is_constant and 4 < node.option("num_bits") < 8,
        release=CONVERTER,
    ),
]
