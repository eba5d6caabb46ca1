"""Faults of the converter in how it writes one op of the source, and one of TensorFlow itself."""

from tflite_testing._known_bugs.known_bug import CONVERTER, Condition, KnownBug, Sighting

_FAKE_QUANT = "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel"


def _ends_past_its_axis(term: Condition) -> bool:
    sizes = term[0].shape
    ends = (end for at, end in enumerate(term[2].numbers) if not term.option("end_mask") >> at & 1)
    return set(term[3].numbers) == {1} and (None in sizes or max(ends, default=0) > min(size or 0 for size in sizes))


def _skips_values(term: Condition) -> bool:
    steps = zip(term.option("strides")[1:4], term[1].shape, strict=False)
    return term.option("padding") == "SAME" and any(stride > (window or 0) + 1 for stride, window in steps)


def _is_symmetric(term: Condition) -> bool:
    if term.op == "FakeQuantWithMinMaxArgs":
        return term.option("min") == -term.option("max")
    return term[1].numbers == [-one for one in term[2].numbers]


KNOWN_BUGS = [
    KnownBug(
        "division-by-constant-zero",
        "Dividing by a constant 0 gives a finite number",
        "The converter multiplies by a constant divisor's reciprocal, which for 0 is 3.4e38 instead of inf.",
        "Replace the zeros of the divisor, and put the infinities in with tf.where.",
        "RealDiv Div",
        lambda t: 0 in t[1].numbers,
        release=CONVERTER,
    ),
    KnownBug(
        "expm1-loses-digits",
        "`expm1` of a small number loses its digits",
        "The converter writes expm1(x) as exp(x) - 1, which loses the digits of a small x: 1e-8 gives 0.",
        "Take x itself where it is small, with tf.where.",
        "Expm1",
        release=CONVERTER,
        values=Sighting.is_in_last_digits,
        is_slight=True,
    ),
    KnownBug(
        "log1p-loses-digits",
        "`log1p` of a small number loses its digits",
        "The converter writes log1p(x) as log(1 + x), which loses the digits of a small x: 1e-8 gives 0.",
        "Take x itself where it is small, with tf.where.",
        "Log1p",
        release=CONVERTER,
        values=Sighting.is_in_last_digits,
        is_slight=True,
    ),
    KnownBug(
        "softplus-out-of-range",
        "`softplus` is wrong above 88 and below -10",
        "The converter writes softplus(x) as log(exp(x) + 1), which overflows above 88.7. Far below zero the sum "
        "loses its digits, and from -16.7 it gives 0.",
        "Above 20, take x itself, and below -10 take exp(x), with tf.where.",
        "Softplus",
        release=CONVERTER,
        values=lambda seen: seen.is_in_last_digits() or seen.got("inf", "88.72"),
        is_slight=True,
    ),
    KnownBug(
        "atan2-does-not-broadcast",
        "`atan2` of two shapes does not convert",
        "The converter writes ATAN2 whatever the shapes, and then refuses it unless both operands have one shape. It "
        "also drops a tile that would have made them alike.",
        "Bring the operands to one shape with tf.broadcast_to.",
        "Atan2",
        release=CONVERTER,
        symptoms="convert",
        error="atan2' op requires the same type|unresolved materialization",
    ),
    KnownBug(
        "add-n-of-dynamic-and-single-row",
        "`add_n` of int64 tensors does not convert if an axis is dynamic in one and 1 in another",
        "The converter writes such a sum as additions of pairs, which may broadcast. So the axis becomes dynamic in "
        "their result, whose type then disagrees with that of the sum.",
        "Add the terms with +.",
        "AddN",
        release=CONVERTER,
        symptoms="convert",
        error="unresolved materialization",
    ),
    KnownBug(
        "slice-past-the-end",
        "A slice that ends past its axis fails",
        "The converter rewrites a strided slice of stride 1 as SLICE without clamping its end, so x[2:5] of four "
        "elements fails to convert, or fails to run if the size is dynamic.",
        "Clamp the end to the size of the axis, or leave it open.",
        "StridedSlice",
        _ends_past_its_axis,
        release=CONVERTER,
        symptoms="convert|run",
        error="(?i)begin.*size",
    ),
    KnownBug(
        "conv3d-negative-padding",
        "TensorFlow's own Conv3D starts one element late",
        "TensorFlow's own CPU Conv3D pads SAME by a negative amount when a stride exceeds the window by two, and so "
        "starts one element late. LiteRT follows the documented rule, as TensorFlow's Conv2D does.",
        "The converted model is right. To test it, pad with tf.pad and use VALID padding.",
        "Conv3D",
        _skips_values,
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-narrow-range",
        "A FakeQuant loses its `narrow_range`",
        "A converted FakeQuant loses its narrow_range, so values below the range come out one step under its bound.",
        "Clamp to the range before the FakeQuant.",
        _FAKE_QUANT,
        lambda t: t.option("narrow_range") and not t[0].is_constant,
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-zero-point",
        "A FakeQuant with a symmetric range lies one step lower",
        "For a FakeQuant from -1 to 1, the converter rounds the zero point the other way than TensorFlow does, so "
        "both bounds lie one step lower.",
        "Use a range in which zero falls on a step, such as -1 to 127/128.",
        _FAKE_QUANT,
        lambda t: _is_symmetric(t) and not t.option("narrow_range"),
        release=CONVERTER,
    ),
    KnownBug(
        "fake-quant-weights-rounded-twice",
        "Weights of 5 to 7 bits are rounded twice",
        "The converter rounds weights that a FakeQuant gave 5 bits once more, onto a grid of 8 bits.",
        "Train with 4 or 8 bits.",
        _FAKE_QUANT,
        lambda t: t[0].is_constant and 4 < t.option("num_bits") < 8,
        release=CONVERTER,
    ),
]
