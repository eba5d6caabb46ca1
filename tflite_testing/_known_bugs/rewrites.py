"""Faults of the converter that come of rewriting several ops as fewer."""

from tflite_testing._known_bugs.known_bug import (
    ACTIVATIONS,
    ADDS,
    ARITHMETIC,
    CONVERTER,
    CONVOLUTIONS,
    PRODUCTS,
    Condition,
    KnownBug,
    behind,
    constant,
    has_constant,
    is_widened,
    varying,
)

_OF_SHAPES = "(?i)shape|dim|rank|broadcast|elements|inferred type"


def _puts_a_constant_before_a_transpose(term: Condition) -> bool:
    """-x + c becomes c - x. A constant of some other rank stays where it is."""
    fixed = constant(term)
    is_first = fixed and (term.operand("Neg") if term.is_a(ADDS) else fixed is term[0]) and fixed.rank in (0, term.rank)
    before = behind(varying(term), f"Neg Reshape Squeeze ExpandDims {ARITHMETIC}")
    has_transpose = before.is_a("Transpose Einsum") or (before.is_a(PRODUCTS) and before[0].is_constant)
    return has_transpose and bool(is_first or term.is_a("Reciprocal Inv"))


def _activated(term: Condition) -> Condition:
    """What comes before the clamps that the converter can fuse."""
    while term.is_a("Relu Relu6") or (
        term.is_a(ACTIVATIONS) and has_constant(term, 0, 6, 1, -1) and not term.is_constant
    ):
        term = term[0] if len(term.operands) == 1 else varying(term)
    return term


def _without_no_ops(term: Condition) -> Condition:
    while not term.is_constant and term.operands and varying(term).shape == term.shape:
        is_neutral = has_constant(term, 0 if term.is_a(f"{ADDS} Sub") else 1) and term.is_a(ARITHMETIC)
        if not is_neutral and not term.is_a("Reshape BroadcastTo Tile"):
            break
        term = varying(term)
    return term


def _activates_computed_matrices(term: Condition) -> bool:
    product = _without_no_ops(behind(_activated(term), "Reshape"))
    if _activated(term) is term or not product.is_a(PRODUCTS) or product[1].is_constant:
        return False
    return product.rank == 2 and (product[1].rank == 2 or product.op == "Einsum")


def _has_another_padding(term: Condition) -> bool:
    layer = behind(term[0], f"{ADDS} Squeeze")
    if not layer.is_a(CONVOLUTIONS) or (spread := behind(layer[0], "ExpandDims")).op != "SpaceToBatchND":
        return False
    rates, windows = spread[1].numbers, layer[1].shape[:2]
    spans = [rate * ((window or 1) - 1) for rate, window in zip(rates, windows[-len(rates) :], strict=False)]
    padding = [padded - cropped for padded, cropped in zip(spread[2].numbers, term[2].numbers, strict=False)]
    return any(padding) and padding != [side for span in spans for side in (span // 2, span - span // 2)]


def _l2_sum(term: Condition) -> Condition | None:
    """The sum of squares by whose root a tensor is divided."""
    root = term.operand("Rsqrt" if term.op == "Mul" else "Sqrt")
    total = behind(root[0], f"Maximum {ADDS}") if root else None
    return total if total and total.op == "Sum" and total[0].op == "Square" else None


def _l2_epsilon(term: Condition) -> Condition | None:
    root = term.operand("Rsqrt Sqrt")
    return constant(root[0]) if root and _l2_sum(term) and root[0].op != "Sum" else None


def _sums_two_axes(term: Condition) -> bool:
    operands, _, result = term.option("equation").partition("->")
    left, _, right = operands.partition(",")
    has_no_free_axis = not set(left) - set(right) or not set(right) - set(left)
    return len(set(left) & set(right) - set(result)) > 1 and has_no_free_axis


def _needs_a_transpose(term: Condition) -> bool:
    operands, _, result = term.option("equation").partition("->")
    left, _, right = operands.partition(",")
    summed = left[-1:] if term[0].op == "Transpose" else left[-2:-1]
    return len(set(left) & set(right)) == 1 and summed in set(right) - set(result) and len(right) > 2


def _is_times_zero(term: Condition) -> bool:
    """Of a batch normalization, the scale counts, and of x * log(y), a y of 1 too."""
    is_zero = term[1].is_all(0) if term.op.startswith("FusedBatchNorm") else has_constant(term, 0)
    is_zero = is_zero or (term.op == "Xlogy" and term[1].is_all(1))
    return is_zero and varying(term).is_dynamic


def _tiles_an_open_axis(term: Condition) -> bool:
    return any(size is None and times > 1 for size, times in zip(term[0].shape, term[1].numbers, strict=False))


def _is_widening_clamp(term: Condition) -> bool:
    is_wider = is_widened(term) or varying(term).op == "BroadcastTo"
    return term.is_a(ACTIVATIONS) and is_wider and has_constant(term, 0, 6, 1, -1)


def _is_uniform(term: Condition) -> bool:
    return behind(term, "Reshape").is_a("BroadcastTo Fill") or len(set(term.numbers)) == 1


KNOWN_BUGS = [
    KnownBug(
        "constant-minus-transpose",
        "`c - transpose(x)` becomes `transpose(x) - c`",
        "The converter moves a transpose behind a subtraction or a division, and puts the constant second wherever it "
        "stood. So 1 - transpose(x) changes its sign, and 1 / transpose(x) gives transpose(x).",
        "Subtract or divide first, and transpose the result.",
        "Sub RealDiv Div Xdivy Reciprocal Inv AddV2 Add",
        _puts_a_constant_before_a_transpose,
        release=CONVERTER,
    ),
    KnownBug(
        "activation-after-product-lost",
        "A ReLU after a product of two computed matrices is lost",
        "The converter fuses the activation into a FULLY_CONNECTED, and then makes that a BATCH_MATMUL, which has "
        "none. So relu(x @ y) gives x @ y, if neither is a constant and no bias follows.",
        "Give both matrices a leading axis of 1, and drop it after the activation.",
        ACTIVATIONS,
        _activates_computed_matrices,
        release=CONVERTER,
    ),
    KnownBug(
        "activation-after-zeros-lost",
        "A ReLU after adding `ZerosLike` is lost",
        "The converter fuses the activation into the addition, learns later that it adds zeros, and then drops both.",
        "Add a constant of zeros, or leave the addition out.",
        ACTIVATIONS,
        lambda t: (p := _activated(t)).is_a(f"{ADDS} Sub") and p is not t and p.operand("ZerosLike"),
        release=CONVERTER,
    ),
    KnownBug(
        "dynamic-times-zero",
        "`x * 0` of a dynamic shape has no values",
        "The converter replaces a product with zeros by a constant, which cannot have a dynamic axis. That axis gets "
        "the size 0 or 1, or the conversion fails. So it is with 0 / x and divide_no_nan.",
        "Write tf.zeros_like(x).",
        "Mul MulNoNan DivNoNan Xlogy Xdivy RealDiv FusedBatchNormV3",
        _is_times_zero,
        release=CONVERTER,
        symptoms="mismatch|convert|run|crash",
        error=f"{_OF_SHAPES}|SmallVector",
    ),
    KnownBug(
        "dynamic-tile-dropped",
        "A tile along a dynamic axis is dropped before arithmetic",
        "The converter takes the tile for a broadcast, since both sizes are unknown and so look alike. tile(x, [2, "
        "1]) + 1 of a dynamic batch then has the rows of x only once.",
        "Do the arithmetic first and tile its result, or write the tile as tf.concat.",
        f"{ARITHMETIC} DivNoNan MulNoNan TensorScatterUpdate",
        lambda t: any(
            p.op == "Tile" and _tiles_an_open_axis(p) for p in (behind(one, "Transpose") for one in t.operands)
        ),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "sum-before-broadcast",
        "A sum over a broadcast is taken along the wrong axis",
        "The converter moves a sum before a broadcast that adds axes, and leaves the number of the sum's axis as it "
        "was. So the sum of broadcast_to(x[3], [4, 3]) along axis 0 adds up the three values of x.",
        "Reshape x to the rank of the broadcast first.",
        "Sum",
        lambda t: (b := behind(t[0], "Squeeze")).op == "BroadcastTo" and b[0].rank < b.rank,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "row-select-becomes-column-select",
        "A `Select` by rows picks by columns",
        "With a vector of conditions, Select chooses whole rows. If one side is uniform or broadcast, the converter "
        "makes it a SELECT_V2, which broadcasts the vector along the last axis.",
        "Use tf.where, with a condition of the shape [rows, 1].",
        "Select",
        lambda t: t[0].rank == 1 < t.rank and (_is_uniform(t[1]) or _is_uniform(t[2])),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "dilated-convolution-padding",
        "A dilated convolution gets SAME or VALID padding, whatever it had",
        "The converter merges space_to_batch, a convolution and batch_to_space into one dilated convolution. It does "
        "not check that their paddings and crops are those of SAME or VALID, so a causal or explicit padding gives "
        "another shape or other values.",
        "Pad with tf.pad, and give `dilations` to tf.nn.conv2d with VALID padding.",
        "BatchToSpaceND",
        _has_another_padding,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "transposed-convolution-scalar-bias",
        "A scalar added to a transposed convolution becomes a bias of one value",
        "The converter does not repeat the scalar for each channel. The builtin kernel refuses such a bias, and "
        "XNNPACK reads past its end.",
        "Add a vector with one value for each channel.",
        f"{ADDS} Sub",
        lambda t: (
            (p := behind(varying(t), "Mul RealDiv")).op == "Conv2DBackpropInput"
            and (c := constant(t))
            and c.size == 1
            and p.shape[-1:] != (1,)
        ),
        release=CONVERTER,
        symptoms="mismatch|run",
        error="bias",
    ),
    KnownBug(
        "cast-bool-compared-with-zero",
        "`cast(flags) < 0` and `cast(flags) >= 0` do not convert",
        "The converter sees that the result is the same for any flags, and writes a ZEROS_LIKE of booleans, which it "
        "then refuses.",
        "Compare with 0.5 or -0.5, or use the flags themselves.",
        "Less GreaterEqual Greater LessEqual",
        lambda t: varying(t).op == "Cast" and varying(t)[0].dtype == "bool",
        release=CONVERTER,
        symptoms="convert",
        error="zeros_like",
    ),
    KnownBug(
        "relu-drops-broadcast",
        "`maximum(x, zeros)` loses the shape of the zeros",
        "The converter makes a RELU of maximum(x, zeros), and drops the broadcast to the zeros' shape. So it is with "
        "the other clamps that become one op. With a fixed shape after it, the conversion fails.",
        "Broadcast x first, or compare with a scalar.",
        "Maximum Minimum",
        lambda t: any(_is_widening_clamp(one) for one in (t, varying(t))),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "function-drops-broadcast",
        "A GELU, hard swish or leaky ReLU whose constant has more axes than x does not convert",
        "The converter makes one op of the expression without looking at the shapes of its constants, and then "
        "refuses that op, whose result is larger than its input.",
        "Use scalars for the constants.",
        f"{ARITHMETIC} Pow",
        is_widened,
        release=CONVERTER,
        symptoms="convert",
        error="tfl?.(gelu|hard_swish|leaky_relu|LeakyRelu)' op requires the same shape",
    ),
    KnownBug(
        "convolution-drops-axis",
        "A constant of five axes after a convolution loses an axis",
        "The converter folds a constant of five axes into the convolution before it, whose result has four: the model "
        "fails to convert, or its output lacks an axis.",
        "Reshape the convolution's result to five axes first.",
        ARITHMETIC,
        lambda t: (
            t.rank > varying(t).rank and constant(t) and behind(t, f"{ARITHMETIC} {ACTIVATIONS}").is_a(CONVOLUTIONS)
        ),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "mean-drops-axes",
        "A sum divided by a count with more axes loses those axes",
        "The converter makes a MEAN of sum(x) / n, and drops the broadcast to the shape of n.",
        "Divide by a scalar, and reshape afterwards.",
        "RealDiv Div Mul",
        lambda t: is_widened(t) and varying(t).op == "Sum",
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "product-drops-axes",
        "A factor with more axes loses them in the matrix product after it",
        "The converter folds a constant factor or term into the product that follows, and drops the broadcast to the "
        "constant's shape.",
        "Reshape x to the larger rank before you multiply it.",
        PRODUCTS,
        lambda t: (p := t.operand(ARITHMETIC)) and p.rank > varying(p).rank and constant(p) and constant(t),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "five-axes-refused",
        "An op of five axes that the converter makes itself does not convert",
        "The converter makes a PRELU of its formula, or moves a comparison before the reshapes of its operands, and "
        "then refuses the new op for having more than four axes.",
        "Reshape the tensors to four axes before those ops.",
        "",
        lambda t: t.rank > 4 or any(one.rank > 4 for one in t.operands),
        release=CONVERTER,
        symptoms="convert",
        error="broadcastable shapes within the rank",
    ),
    KnownBug(
        "l2-norm-of-whole-tensor",
        "The L2 norm of a whole tensor is taken row by row",
        "The converter turns the L2 norm of a whole tensor into an L2_NORMALIZATION, which normalizes each row by "
        "itself.",
        "Reshape the tensor to one row before you normalize it.",
        "Mul RealDiv",
        lambda t: (s := _l2_sum(t)) and s[1].size > 1,
        release=CONVERTER,
    ),
    KnownBug(
        "l2-norm-without-keepdims",
        "An L2 norm without `keepdims` gets the shape and values of one with it",
        "The converter makes an L2_NORMALIZATION of x / sqrt(sum(x²)) even without keepdims, where the sums broadcast "
        "along other axes than they were taken over.",
        "Keep the dimensions, and reshape the sums to where they are meant to broadcast.",
        "Mul RealDiv",
        lambda t: (s := _l2_sum(t)) and (not s.option("keep_dims") or t.shape != s[0].shape),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "l2-norm-epsilon-dropped",
        "The epsilon of an L2 norm is dropped",
        "The converter drops a small epsilon of l2_normalize, and L2_NORMALIZATION uses its own of 1e-12: a vector "
        "that is to stay short comes out with length 1.",
        "Divide by maximum(norm(x), sqrt(epsilon)).",
        "Mul RealDiv",
        lambda t: (e := _l2_epsilon(t)) and not e.is_all(1e-12) and max(e.numbers, default=1) < 1e-2,
        release=CONVERTER,
    ),
    KnownBug(
        "einsum-drops-transpose",
        "An einsum with two free axes in its second operand loses a transpose",
        "If the axis that is summed is the last but one of x, and y has two free axes, the converter drops the "
        "transpose of x. With square matrices the values are wrong, and with others the model fails to run.",
        "Transpose x yourself, and use tf.tensordot.",
        "Einsum",
        _needs_a_transpose,
        release=CONVERTER,
        symptoms="mismatch|run",
        error="FULLY_CONNECTED",
    ),
    KnownBug(
        "uniform-bias-widens-product",
        "A uniform constant that widens a matrix product does not convert",
        "The converter takes a constant whose values are all alike for a scalar, and makes it the bias of the "
        "product, though it has more columns than the product does.",
        "Add a scalar, and tile the result.",
        f"{ADDS} Sub",
        lambda t: is_widened(t) and behind(varying(t), "Reshape").is_a(PRODUCTS),
        release=CONVERTER,
        symptoms="convert",
        error="number of elements",
    ),
    KnownBug(
        "bias-drops-axes",
        "A constant with more axes loses them when added to a matrix product that is read twice",
        "The converter flattens the constant, to make it the bias of the product. If another op reads the product, "
        "the addition stays, with the flattened constant.",
        "Add a vector, and reshape the sum.",
        f"{ADDS} Sub",
        lambda t: constant(t) and t.rank > varying(t).rank and varying(t).is_a(PRODUCTS),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "no-nan-product-loses-shape",
        "`multiply_no_nan(x, zeros)` has the shape of the zeros",
        "The converter replaces the product by its constant of zeros, and drops the broadcast to the shape of x. So "
        "it is with divide_no_nan.",
        "Write tf.zeros_like(x).",
        "MulNoNan DivNoNan Xlogy Xdivy",
        lambda t: has_constant(t, 0) and (c := constant(t)) and c.shape != t.shape,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_OF_SHAPES,
    ),
    KnownBug(
        "transpose-of-unknown-rank",
        "A transpose that moves no axis of a tensor of unknown rank does not convert",
        "The converter drops the transpose, and with it the rank of its result. If that is an output, the types "
        "disagree.",
        "Leave the transpose out, or name the axes that tf.squeeze is to drop.",
        "Transpose",
        lambda t: t[1].numbers == sorted(t[1].numbers),
        release=CONVERTER,
        symptoms="convert",
        error="doesn't match function result type",
    ),
    KnownBug(
        "squeeze-of-dynamic-transpose",
        "The converter crashes on squeezing a transpose of a dynamic shape",
        "A squeeze that names no axes has a result of unknown rank if an axis is dynamic. The converter tries to move "
        "the transpose behind it, and crashes or fails for the want of that rank.",
        "Name the axes that tf.squeeze is to drop.",
        "Squeeze",
        lambda t: not t.option("squeeze_dims") and t[0].op == "Transpose" and t[0].is_dynamic,
        release=CONVERTER,
        symptoms="convert",
        error="^SIG|SmallVector|doesn't match function result type",
    ),
    KnownBug(
        "constant-select-drops-broadcast",
        "`where(True, x, y)` of dynamic shapes loses the shape of y",
        "The converter replaces a choice by a constant condition with the side that is chosen. If both sides have a "
        "dynamic axis, it takes them for alike, though one may have to be broadcast to the other.",
        "Broadcast the chosen side first, with tf.broadcast_to.",
        "SelectV2",
        lambda t: len(set(t[0].numbers)) == 1 and t.is_dynamic,
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "concat-of-scaled-column",
        "The converter crashes on `concat([x * 2, y, y])` of single columns",
        "The converter tries to move a product with a scalar out of a concatenation of three or more slices of size "
        "1. It crashes if the first is such a product, and another comes twice.",
        "Concatenate two at a time.",
        "ConcatV2",
        lambda t: t[0].is_a("Mul RealDiv") and len(set(t.operands)) < len(t.operands),
        release=CONVERTER,
        symptoms="convert",
        error="^SIG",
    ),
    KnownBug(
        "einsum-over-two-axes",
        "An einsum that sums over two axes does not convert",
        "The converter fails on an einsum that sums over two axes and leaves an operand no free axis.",
        "Multiply the operands, and sum with tf.reduce_sum.",
        "Einsum",
        _sums_two_axes,
        release=CONVERTER,
        symptoms="convert|run|mismatch",
        error=_OF_SHAPES,
    ),
]
