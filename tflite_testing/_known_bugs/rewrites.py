"""Known bugs in the converter's graph rewrites, which fuse, reorder or remove ops."""

from tflite_testing._known_bugs.known_bug import (
    ACTIVATIONS,
    ADDS,
    ARITHMETIC,
    CONVERTER,
    CONVOLUTIONS,
    PRODUCTS,
    KnownBug,
    TensorNode,
    constant_operand,
    has_constant,
    is_widened,
    skip_back,
    variable_operand,
)

_SHAPE_ERRORS = "(?i)shape|dim|rank|broadcast|elements|inferred type"
_FUSABLE_BOUNDS = (0, 6, 1, -1)  # The bounds of RELU, RELU6 and RELU_N1_TO_1.


def _has_constant_left_of_transpose(node: TensorNode) -> bool:
    """Returns whether the node computes `c - t` or `c / t`, for a constant c and a transposed tensor t.

    `-t + c` counts, since the converter rewrites it as `c - t`. The constant must be a scalar or have the node's rank.
    """
    constant_is_first = False
    if (constant := constant_operand(node)) and constant.rank in (0, node.rank):
        constant_is_first = bool(node.operand("Neg")) if node.is_a(ADDS) else constant is node[0]
    before = skip_back(variable_operand(node), f"Neg Reshape Squeeze ExpandDims {ARITHMETIC}")
    has_transpose = before.is_a("Transpose Einsum") or (before.is_a(PRODUCTS) and before[0].is_constant)
    return has_transpose and (constant_is_first or node.is_a("Reciprocal Inv"))


def _skip_activations(node: TensorNode) -> TensorNode:
    """Returns the node before any ReLUs and clamps that the converter can fuse."""
    while node.is_a("Relu Relu6") or (
        node.is_a(ACTIVATIONS) and has_constant(node, *_FUSABLE_BOUNDS) and not node.is_constant
    ):
        if (before := node[0] if len(node.operands) == 1 else variable_operand(node)) is node:
            break
        node = before
    return node


def _skip_no_ops(node: TensorNode) -> TensorNode:
    while not node.is_constant and (before := variable_operand(node)) is not node and before.shape == node.shape:
        is_neutral = has_constant(node, 0 if node.is_a(f"{ADDS} Sub") else 1) and node.is_a(ARITHMETIC)
        if not is_neutral and not node.is_a("Reshape BroadcastTo Tile"):
            break
        node = before
    return node


def _activates_computed_matrices(node: TensorNode) -> bool:
    product = _skip_no_ops(skip_back(_skip_activations(node), "Reshape"))
    if _skip_activations(node) is node or not product.is_a(PRODUCTS) or product[1].is_constant:
        return False
    return product.rank == 2 and (product[1].rank == 2 or product.op == "Einsum")


def _activates_added_zeros(node: TensorNode) -> bool:
    addition = _skip_activations(node)
    return addition.is_a(f"{ADDS} Sub") and addition is not node and bool(addition.operand("ZerosLike"))


def _has_explicit_padding(node: TensorNode) -> bool:
    """Returns whether this BatchToSpaceND ends a dilated convolution whose padding is neither SAME nor VALID."""
    layer = skip_back(node[0], f"{ADDS} Squeeze")
    if not layer.is_a(CONVOLUTIONS) or (to_batch := skip_back(layer[0], "ExpandDims")).op != "SpaceToBatchND":
        return False
    rates, windows = to_batch[1].numbers, layer[1].shape[:2]
    spans = [rate * ((window or 1) - 1) for rate, window in zip(rates, windows[-len(rates) :], strict=False)]
    padding = [padded - cropped for padded, cropped in zip(to_batch[2].numbers, node[2].numbers, strict=False)]
    return any(padding) and padding != [side for span in spans for side in (span // 2, span - span // 2)]


def _adds_scalar_to_transposed_convolution(node: TensorNode) -> bool:
    layer = skip_back(variable_operand(node), "Mul RealDiv")
    if layer.op != "Conv2DBackpropInput" or not (bias := constant_operand(node)):
        return False
    return bias.size == 1 and layer.shape[-1:] != (1,)


def _constant_raises_rank(node: TensorNode) -> bool:
    return node.rank > variable_operand(node).rank and bool(constant_operand(node))


def _l2_sum(node: TensorNode) -> TensorNode | None:
    """Returns the Sum node of the L2 normalization that ends at `node`, or None if none ends there."""
    root = node.operand("Rsqrt" if node.op == "Mul" else "Sqrt")
    total = skip_back(root[0], f"Maximum {ADDS}") if root else None
    return total if total and total.op == "Sum" and total[0].op == "Square" else None


def _has_rows(node: TensorNode) -> bool:
    return any(size != 1 for size in node.shape[:-1])


def _has_small_l2_epsilon(node: TensorNode) -> bool:
    root = node.operand("Rsqrt Sqrt")
    epsilon = constant_operand(root[0]) if root and _l2_sum(node) and root[0].op != "Sum" else None
    return epsilon is not None and not epsilon.is_all(1e-12) and max(epsilon.numbers, default=1) < 1e-2


def _einsum_axes(node: TensorNode) -> tuple[str, str, str]:
    """Returns the axis letters of an einsum's left operand, right operand and result."""
    operands, _, result = node.option("equation").partition("->")
    left, _, right = operands.partition(",")
    return left, right, result


def _sums_two_axes(node: TensorNode) -> bool:
    left, right, result = _einsum_axes(node)
    has_no_free_axis = not set(left) - set(right) or not set(right) - set(left)
    return len(set(left) & set(right) - set(result)) > 1 and has_no_free_axis


def _needs_a_transpose(node: TensorNode) -> bool:
    left, right, result = _einsum_axes(node)
    summed = left[-1:] if node[0].op == "Transpose" else left[-2:-1]
    return len(set(left) & set(right)) == 1 and summed in set(right) - set(result) and len(right) > 2


def _is_dynamic_times_zero(node: TensorNode) -> bool:
    """Returns whether the node multiplies a tensor of dynamic shape by zero.

    A batch normalization with a scale of 0 counts, and so does `x * log(1)`.
    """
    is_zero = node[1].is_all(0) if node.op.startswith("FusedBatchNorm") else has_constant(node, 0)
    is_zero = is_zero or (node.op == "Xlogy" and node[1].is_all(1))
    return is_zero and variable_operand(node).is_dynamic


def _tiles_a_dynamic_axis(node: TensorNode) -> bool:
    if node.op != "Tile":
        return False
    return any(size is None and times > 1 for size, times in zip(node[0].shape, node[1].numbers, strict=False))


def _is_widening_clamp(node: TensorNode) -> bool:
    is_wider = is_widened(node) or variable_operand(node).op == "BroadcastTo"
    return node.is_a(ACTIVATIONS) and is_wider and has_constant(node, *_FUSABLE_BOUNDS)


def _is_uniform(node: TensorNode) -> bool:
    return skip_back(node, "Reshape").is_a("BroadcastTo Fill") or len(set(node.numbers)) == 1


KNOWN_BUGS = [
    KnownBug(
        "constant-minus-transpose",
        "`c - transpose(x)` is converted to `transpose(x) - c`",
        "The converter moves a transpose to after a subtraction or division, and always makes the constant the second "
        "operand. So `1 - transpose(x)` has the wrong sign, and `1 / transpose(x)` returns `transpose(x)`.",
        "Subtract or divide first, then transpose the result.",
        "Sub RealDiv Div Xdivy Reciprocal Inv AddV2 Add",
        _has_constant_left_of_transpose,
        release=CONVERTER,
    ),
    KnownBug(
        "activation-after-product-lost",
        "The converter drops a ReLU after a matmul of two non-constant matrices",
        "The converter fuses the activation into a FULLY_CONNECTED, then rewrites that op as a BATCH_MATMUL, which has "
        "no fused activation. So `relu(x @ y)` returns `x @ y` if neither matrix is constant and no bias is added.",
        "Add a leading axis of size 1 to both matrices, and remove it after the activation.",
        ACTIVATIONS,
        _activates_computed_matrices,
        release=CONVERTER,
    ),
    KnownBug(
        "activation-after-zeros-lost",
        "The converter drops a ReLU after adding `ZerosLike`",
        "The converter fuses the activation into the addition. It later finds that the addition only adds zeros, and "
        "removes the addition together with its activation.",
        "Add a constant tensor of zeros instead of ZerosLike, or remove the addition.",
        ACTIVATIONS,
        _activates_added_zeros,
        release=CONVERTER,
    ),
    KnownBug(
        "dynamic-times-zero",
        "`x * 0` has the wrong shape if x has a dynamic shape",
        "The converter replaces a multiplication by zero with a constant, which cannot have a dynamic axis. That axis "
        "gets size 0 or 1, or the conversion fails. The same happens to `0 / x` and divide_no_nan.",
        "Use tf.zeros_like(x) instead.",
        "Mul MulNoNan DivNoNan Xlogy Xdivy RealDiv FusedBatchNormV3",
        _is_dynamic_times_zero,
        release=CONVERTER,
        symptoms="mismatch|convert|run|crash",
        error=f"{_SHAPE_ERRORS}|SmallVector",
    ),
    KnownBug(
        "dynamic-tile-dropped",
        "The converter drops a tile along a dynamic axis if arithmetic follows",
        "The converter mistakes the tile for a broadcast, because the sizes before and after it are both unknown and "
        "so look equal. With a dynamic batch, `tile(x, [2, 1]) + 1` then has the rows of x only once.",
        "Do the arithmetic first and tile its result, or use tf.concat instead of tf.tile.",
        f"{ARITHMETIC} DivNoNan MulNoNan TensorScatterUpdate",
        lambda node: any(_tiles_a_dynamic_axis(skip_back(operand, "Transpose")) for operand in node.operands),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "sum-before-broadcast",
        "A sum over a broadcast tensor reduces the wrong axis",
        "The converter moves a sum to before a broadcast that adds axes, but does not renumber the axis of the sum. So "
        "if x of shape [3] is broadcast to [4, 3], a sum along axis 0 adds up the three values of x.",
        "Before broadcasting x, reshape it to the rank of the broadcast's result.",
        "Sum",
        lambda node: (summed := skip_back(node[0], "Squeeze")).op == "BroadcastTo" and summed[0].rank < summed.rank,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "row-select-becomes-column-select",
        "A `Select` with a vector condition selects columns instead of rows",
        "With a vector condition, TensorFlow's Select chooses whole rows. If one branch is a broadcast or has the same "
        "value everywhere, the converter emits SELECT_V2, which applies the vector along the last axis.",
        "Use tf.where, with a condition of shape [rows, 1].",
        "Select",
        lambda node: node[0].rank == 1 < node.rank and (_is_uniform(node[1]) or _is_uniform(node[2])),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "dilated-convolution-padding",
        "A dilated convolution's explicit padding is replaced with SAME or VALID",
        "The converter merges space_to_batch, a convolution and batch_to_space into one dilated convolution, without "
        "checking that their paddings and crops amount to SAME or VALID. With causal or explicit padding, the result "
        "has the wrong shape or wrong values.",
        "Pad with tf.pad, then call tf.nn.conv2d with `dilations` and VALID padding.",
        "BatchToSpaceND",
        _has_explicit_padding,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "transposed-convolution-scalar-bias",
        "A scalar added to a transposed convolution becomes a bias of the wrong size",
        "The converter fuses the scalar as a bias of one element, instead of repeating it for each channel. The "
        "builtin kernel rejects that bias, and XNNPACK reads past its end.",
        "Add a vector with one value per channel instead of the scalar.",
        f"{ADDS} Sub",
        _adds_scalar_to_transposed_convolution,
        release=CONVERTER,
        symptoms="mismatch|run",
        error="bias",
    ),
    KnownBug(
        "cast-bool-compared-with-zero",
        "`cast(flags) < 0` and `cast(flags) >= 0` fail to convert for boolean flags",
        "The converter sees that the result does not depend on the booleans. It emits a boolean ZEROS_LIKE, and then "
        "rejects that op.",
        "Compare with 0.5 or -0.5 instead of 0, or use the booleans directly.",
        "Less GreaterEqual Greater LessEqual",
        lambda node: variable_operand(node).op == "Cast" and variable_operand(node)[0].dtype == "bool",
        release=CONVERTER,
        symptoms="convert",
        error="zeros_like",
    ),
    KnownBug(
        "relu-drops-broadcast",
        "`maximum(x, zeros)` is not broadcast to the shape of the zeros",
        "The converter rewrites `maximum(x, zeros)` as RELU, and drops the broadcast to the shape of the zeros. The "
        "same happens to the other clamps that become a single op. If a fixed shape follows, the conversion fails.",
        "Broadcast x first, or use a scalar as the bound.",
        "Maximum Minimum",
        lambda node: _is_widening_clamp(node) or _is_widening_clamp(variable_operand(node)),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "function-drops-broadcast",
        "A GELU, hard swish or leaky ReLU fails to convert if a constant in it has a higher rank than its input",
        "The converter fuses the expression into one op without checking the shapes of its constants. It then rejects "
        "that op, because the output is larger than the input.",
        "Use scalars for the constants in the expression.",
        f"{ARITHMETIC} Pow",
        is_widened,
        release=CONVERTER,
        symptoms="convert",
        error="tfl?.(gelu|hard_swish|leaky_relu|LeakyRelu)' op requires the same shape",
    ),
    KnownBug(
        "convolution-drops-axis",
        "Arithmetic with a 5-D constant after a convolution loses an axis",
        "The converter folds the 5-D constant into the preceding convolution, whose output is 4-D. The model then "
        "fails to convert, or its output lacks an axis.",
        "Reshape the convolution's output to 5-D before the arithmetic.",
        ARITHMETIC,
        lambda node: _constant_raises_rank(node) and skip_back(node, f"{ARITHMETIC} {ACTIVATIONS}").is_a(CONVOLUTIONS),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "mean-drops-axes",
        "`sum(x) / n` loses axes if the constant n has a higher rank than the sum",
        "The converter rewrites `sum(x) / n` as MEAN, and drops the broadcast to the shape of n.",
        "Divide by a scalar, then reshape the result.",
        "RealDiv Div Mul",
        lambda node: is_widened(node) and variable_operand(node).op == "Sum",
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "product-drops-axes",
        "A matmul loses the axes that a constant adds to its input",
        "If x is multiplied by or added to a constant of a higher rank, the converter folds the constant into the "
        "following matmul, and drops the broadcast to the constant's shape.",
        "Reshape x to the rank of the constant before the arithmetic.",
        PRODUCTS,
        lambda node: (scaled := node.operand(ARITHMETIC)) and _constant_raises_rank(scaled) and constant_operand(node),
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "five-axes-refused",
        "A PReLU pattern or a comparison on 5-D tensors fails to convert",
        "The converter fuses the PReLU formula into PRELU, or moves a comparison to before the reshapes of its inputs. "
        "It then rejects the op that it created, because the op has more than four dimensions.",
        "Reshape the tensors to 4-D before the PReLU or the comparison.",
        "",
        lambda node: node.rank > 4 or any(operand.rank > 4 for operand in node.operands),
        release=CONVERTER,
        symptoms="convert",
        error="broadcastable shapes within the rank",
    ),
    KnownBug(
        "l2-norm-of-whole-tensor",
        "L2 normalization of a whole tensor is computed row by row",
        "The converter rewrites the L2 normalization of a whole tensor as L2_NORMALIZATION, which normalizes each row "
        "separately.",
        "Reshape the tensor to a single row before you normalize it.",
        "Mul RealDiv",
        lambda node: (total := _l2_sum(node)) and total[1].size > 1 and _has_rows(total[0]),
        release=CONVERTER,
    ),
    KnownBug(
        "l2-norm-without-keepdims",
        "L2 normalization without `keepdims` is converted as if it had `keepdims`",
        "The converter rewrites `x / sqrt(sum(x²))` as L2_NORMALIZATION even without keepdims. But the sums then "
        "broadcast along other axes than the summed ones, so the shape or the values are wrong.",
        "Sum with keepdims=True, then reshape the sums so that they broadcast along the axes that you intend.",
        "Mul RealDiv",
        lambda node: (
            (total := _l2_sum(node))
            and (node.shape != total[0].shape or (_has_rows(node) and not total.option("keep_dims")))
        ),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "l2-norm-epsilon-dropped",
        "The converter drops the epsilon of an L2 normalization",
        "The converter drops a small epsilon of l2_normalize, and L2_NORMALIZATION uses a fixed 1e-12 instead. A "
        "near-zero vector, which the epsilon should keep short, comes out with length 1.",
        "Divide x by `maximum(norm(x), sqrt(epsilon))` instead.",
        "Mul RealDiv",
        _has_small_l2_epsilon,
        release=CONVERTER,
        starts_in="L2_NORMALIZATION",
    ),
    KnownBug(
        "einsum-drops-transpose",
        "An einsum loses a transpose if its second operand has two free axes",
        "In an einsum of x and y, the converter drops the transpose of x if the summed axis is the second to last of "
        "x, and y has two free (not summed) axes. Square matrices give wrong values, and other shapes fail to run.",
        "Transpose x yourself, and use tf.tensordot instead of the einsum.",
        "Einsum",
        _needs_a_transpose,
        release=CONVERTER,
        symptoms="mismatch|run",
        error="FULLY_CONNECTED",
    ),
    KnownBug(
        "uniform-bias-widens-product",
        "A matmul fails to convert if a wider constant of equal values is added to it",
        "The converter treats a constant whose values are all equal as a scalar, and fuses it as the matmul's bias, "
        "although the constant has more columns than the matmul's output.",
        "Add a scalar instead of the constant, then tile the result.",
        f"{ADDS} Sub",
        lambda node: is_widened(node) and skip_back(variable_operand(node), "Reshape").is_a(PRODUCTS),
        release=CONVERTER,
        symptoms="convert",
        error="number of elements",
    ),
    KnownBug(
        "bias-drops-axes",
        "A higher-rank constant loses its axes when added to a matmul that has a second consumer",
        "The converter flattens the constant in order to fuse it as the matmul's bias. If another op also uses the "
        "matmul's output, the addition is not fused, but it still gets the flattened constant.",
        "Add the constant as a vector, then reshape the sum.",
        f"{ADDS} Sub",
        lambda node: _constant_raises_rank(node) and variable_operand(node).is_a(PRODUCTS),
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "no-nan-product-loses-shape",
        "`multiply_no_nan(x, zeros)` is not broadcast to the shape of x",
        "The converter replaces the multiplication with its constant of zeros, and drops the broadcast to the shape of "
        "x. The same happens to divide_no_nan.",
        "Use tf.zeros_like(x) instead.",
        "MulNoNan DivNoNan Xlogy Xdivy",
        lambda node: has_constant(node, 0) and (zeros := constant_operand(node)) and zeros.shape != node.shape,
        release=CONVERTER,
        symptoms="mismatch|convert|run",
        error=_SHAPE_ERRORS,
    ),
    KnownBug(
        "transpose-of-unknown-rank",
        "An identity transpose of a tensor of unknown rank fails to convert",
        "The converter removes a transpose that moves no axis, and so loses the rank of its result. If that result is "
        "a model output, its type no longer matches the declared one.",
        "Remove the transpose. If the unknown rank comes from tf.squeeze, you can instead give tf.squeeze explicit "
        "axes.",
        "Transpose",
        lambda node: node[1].numbers == sorted(node[1].numbers),
        release=CONVERTER,
        symptoms="convert",
        error="doesn't match function result type",
    ),
    KnownBug(
        "squeeze-of-dynamic-transpose",
        "The converter crashes on a squeeze after a transpose with a dynamic shape",
        "If an axis is dynamic, a squeeze without explicit axes has a result of unknown rank. The converter needs that "
        "rank to move the transpose to after the squeeze, and so crashes or fails.",
        "Give tf.squeeze explicit axes.",
        "Squeeze",
        lambda node: not node.option("squeeze_dims") and node[0].op == "Transpose" and node[0].is_dynamic,
        release=CONVERTER,
        symptoms="convert",
        error="^SIG|SmallVector|doesn't match function result type",
    ),
    KnownBug(
        "constant-select-drops-broadcast",
        "`where(True, x, y)` is not broadcast to the shape of y if the shapes are dynamic",
        "If the condition is constant, the converter replaces tf.where with the selected branch. If both branches have "
        "a dynamic axis, it assumes that their shapes are equal, and drops any broadcast between them.",
        "Broadcast the selected branch first, with tf.broadcast_to.",
        "SelectV2",
        lambda node: len(set(node[0].numbers)) == 1 and node.is_dynamic,
        release=CONVERTER,
        symptoms="mismatch|run",
    ),
    KnownBug(
        "concat-of-scaled-column",
        "The converter crashes on `concat([x * 2, y, y])` of single columns",
        "The converter tries to move a multiplication by a scalar out of a concatenation of three or more slices of "
        "size 1. It crashes if the first input is such a multiplication, and another input appears twice.",
        "Concatenate two tensors at a time.",
        "ConcatV2",
        lambda node: node[0].is_a("Mul RealDiv") and len(set(node.operands)) < len(node.operands),
        release=CONVERTER,
        symptoms="convert",
        error="^SIG",
    ),
    KnownBug(
        "einsum-over-two-axes",
        "An einsum that sums over two axes fails to convert",
        "The converter fails on an einsum that sums over two axes, if one operand is left with no free axis.",
        "Multiply the operands elementwise, then sum with tf.reduce_sum.",
        "Einsum",
        _sums_two_axes,
        release=CONVERTER,
        symptoms="convert|run|mismatch",
        error=_SHAPE_ERRORS,
    ),
]
