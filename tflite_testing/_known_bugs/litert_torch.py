"""Known bugs of litert-torch, the converter for PyTorch, and those of LiteRT that its op tests found.

The converter's patterns are over the ATen ops of the saved program, and `node.option` gives an argument by its name in
the op's schema. Each bug has an example and its workaround in testing/torch_bugs.py.
"""

from typing import Any

import numpy as np

from tflite_testing._known_bugs.known_bug import RUNTIME, KnownBug, ObservedFailure
from tflite_testing._options.conversion import XNNPACK

RELEASE = "litert-torch 0.10.*"
LOST_STATE = "buffer-update-dropped"

# litert-torch computes these with the channels last, and so also the ops of _KEEP_LAYOUT that follow them.
_IMAGE_OPS = (
    "conv2d conv_transpose2d convolution max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d "
    "upsample_bilinear2d upsample_nearest2d pad"
)
_KEEP_LAYOUT = (
    "add sub rsub mul div neg abs exp log sqrt rsqrt reciprocal pow sin cos tanh sigmoid relu relu6 gelu silu elu "
    "prelu hardtanh hardswish hardsigmoid leaky_relu softplus clamp maximum minimum where masked_fill softmax "
    "log_softmax batch_norm group_norm mean sum amax cumsum flip slice cat chunk split getitem clone "
    "contiguous dropout to"
)
_TRANSPOSES = "permute transpose swapaxes movedim t mT numpy_T"
_REPEATS = "expand expand_as broadcast_to repeat tile"
_SMALL = 0.01


def _comes_from(node: Any, ops: str, or_a_constant: bool = False) -> bool:
    """Says whether a tensor is the result of one of `ops`, or follows from one by ops that keep its layout."""
    pending = [node]
    for each in pending:  # The list grows.
        if each.is_a(ops):
            return True
        if each.is_a(_KEEP_LAYOUT):
            earlier = (operand for operand in each.operands if or_a_constant or not operand.is_constant)
            pending += [operand for operand in earlier if operand.rank == node.rank and operand not in pending]
    return False


def _has_channels_last(node: Any) -> bool:
    return node.rank == 4 and not node.is_constant and _comes_from(node, _IMAGE_OPS)


def _has_a_constant_first(node: Any) -> bool:
    """Says whether the op subtracts a transposed tensor from a constant, or divides a constant by one."""
    first, second = node.option("self"), node.option("other")
    if node.is_a("rsub reciprocal"):
        first, second = second, first
    if not getattr(first, "is_constant", True) or getattr(second, "is_constant", True):
        return False
    return _has_channels_last(second) or _comes_from(second, _TRANSPOSES)


def _repeats_images_unevenly(node: Any) -> bool:
    sizes = list(zip(node[0].shape, node.shape, strict=False))[1:]
    return node.rank == 4 and _has_channels_last(node[0]) and len({old and new and new / old for old, new in sizes}) > 1


def _transposes_a_broadcast(node: Any) -> bool:
    if node.is_a(_REPEATS):
        is_transposed = _has_channels_last(node[0]) or any(reader.is_a(_TRANSPOSES) for reader in node.consumers)
        return is_transposed and node.size > node[0].size
    return _comes_from(node[0], _REPEATS)


def _indexes_channels_with_another_axis(node: Any) -> bool:
    is_indexed = [index is not None for index in node.option("indices")]
    return node.rank == 4 and _has_channels_last(node[0]) and is_indexed[1:2] == [True] and sum(is_indexed) > 1


def _looks_like_a_resize(node: Any) -> bool:
    weight, strides, padding = node.option("weight"), node.option("stride"), node.option("padding")
    axes = zip(weight.shape[2:], strides * 3, padding * 3, strict=False)
    is_like = any(stride > 1 and size == 2 * stride - 1 and pad == stride - 1 for size, stride, pad in axes)
    return weight.is_constant and node.option("groups") == weight.shape[0] and is_like


def _has_a_rounded_size(node: Any) -> bool:
    scales = zip(node[0].shape[-2:], node.option("scale_factors") or (), strict=False)
    return not node.option("align_corners") and any((size or 1) * scale % 1 for size, scale in scales)


def _has_an_infinite_constant(node: Any) -> bool:
    pending = node.operands[:]
    for each in pending:  # The list grows, so a copy or a view is followed to its stored tensor.
        if each.is_a("stored") and each.value is not None and np.isinf(each.value).any():
            return True
        if each.is_constant or each.is_a("detach lift_fresh_copy"):
            pending += [operand for operand in each.operands if operand not in pending]
    return False


def _uses_result(node: Any, *positions: int) -> bool:
    return any(reader.is_a("getitem") and reader.option("1") in positions for reader in node.consumers)


def _is_integer(node: Any) -> bool:
    return "int" in node.dtype


def _takes_other_pixels(node: Any) -> bool:
    """Says whether rounding from the pixels' centres picks another pixel than PyTorch does, on either axis."""
    scales = node.option("scale_factors") or [None, None]
    for old, new, scale in zip(node[0].shape[-2:], node.shape[-2:], scales, strict=True):
        if old is None or new is None:
            if not scale or scale % 1:
                return True
            continue
        places, step = np.arange(new), 1 / scale if scale else old / new
        if (np.floor(places * step + 1e-6) != np.floor((places + 0.5) * old / new)).any():
            return True
    return False


def _may_mask_a_whole_row(node: Any) -> bool:
    if (mask := node.option("attn_mask")) is None:
        return node.is_a("_safe_softmax")
    if mask.value is None:
        return not mask.is_constant
    return bool((~mask.value if mask.dtype == "bool" else np.isneginf(mask.value)).all(-1).any())


def _reads_one_of_several_strided_constants(node: Any) -> bool:
    constants = [operand for operand in node.operands if operand.is_constant]
    for constant in constants:  # The list grows, so a view is followed to its stored tensor.
        constants += [operand for operand in constant.operands if operand not in constants]
    return any(
        other is not constant and other.is_strided and other.shape == constant.shape
        for constant in constants
        if constant.is_strided
        for other in node.graph.values()
    )


KNOWN_BUGS = [
    KnownBug(
        LOST_STATE,
        "The update of a buffer is dropped",
        "litert-torch turns every buffer into a constant, and removes the ops that write to it, with no warning.",
        "Make the state an argument of forward and return its new value, and test with feedback.",
        "copy",
        lambda _: False,  # The test finds this without a pattern, from the source's variables.
        release=RELEASE,
    ),
    KnownBug(
        "torch-nearest-takes-other-pixels",
        "Nearest `interpolate` of an image takes other pixels",
        "litert-torch writes RESIZE_NEAREST_NEIGHBOR with half_pixel_centers, which is PyTorch's `nearest-exact`. "
        "That agrees with `nearest` when the size grows by a whole factor, and seldom otherwise.",
        "Pick the rows and columns yourself: `x[..., ::2, ::2]` halves the size, and "
        "`x.index_select(2, torch.arange(new) * old // new)` gives any height.",
        "upsample_nearest2d",
        _takes_other_pixels,
        release=RELEASE,
    ),
    KnownBug(
        "torch-attention-masked-row",
        "Attention is not zero for a query whose keys are all masked",
        "PyTorch returns zeros for a row that the mask hides completely. litert-torch replaces that guarded softmax "
        "with a plain one, so the row is NaN or an average of the values.",
        "Let such a row see every key, and zero it afterwards: `seen = mask.any(-1, keepdim=True)`, and then "
        "`scaled_dot_product_attention(q, k, v, mask | ~seen) * seen`.",
        "scaled_dot_product_attention _safe_softmax",
        _may_mask_a_whole_row,
        release=RELEASE,
    ),
    KnownBug(
        "torch-operands-swapped-after-transpose",
        "`1 - x` becomes `x - 1`, and `1 / x` becomes `x`, after a convolution, a pooling or a `permute`",
        "The converter moves a transpose past an op with a constant operand, and always puts that constant second. "
        "litert-torch adds a transpose after image ops, so `1 - conv(x).relu()` is enough.",
        "Write `-x + c` for `c - x`, and `c * x.pow(-1)` for `c / x`.",
        "sub rsub div reciprocal",
        _has_a_constant_first,
        release=RELEASE,
    ),
    KnownBug(
        "torch-repeat-takes-other-axes",
        "`repeat` or `tile` after a convolution or a pooling repeats other axes",
        "litert-torch keeps the image with its channels last, and does not reorder the counts of `repeat` to match.",
        "Use `torch.cat([x] * count, dim)` for each axis.",
        "repeat tile",
        _repeats_images_unevenly,
        release=RELEASE,
    ),
    KnownBug(
        "torch-transpose-of-broadcast-dropped",
        "A transpose after `expand` or `repeat` is dropped",
        "The converter merges the transpose into BROADCAST_TO, as if it moved only axes that were broadcast. The "
        "transpose may be one that litert-torch added after a convolution or a pooling.",
        "Transpose first and expand afterwards, or use `torch.cat([x] * count, dim)`.",
        f"{_REPEATS} {_TRANSPOSES}",
        _transposes_a_broadcast,
        release=RELEASE,
        symptoms="mismatch|run",
        error="broadcastable from input shape",
    ),
    KnownBug(
        "torch-sum-of-broadcast-takes-other-axis",
        "A `sum` or `mean` after `expand` or `repeat` runs along another axis",
        "The converter moves the sum before BROADCAST_TO, and keeps its axes even if the broadcast adds axes in front.",
        "Add those axes first, as in `x[None].expand(...)`, or use `torch.stack` or `torch.cat`.",
        "sum mean",
        lambda node: _comes_from(node[0], _REPEATS, or_a_constant=True),
        release=RELEASE,
    ),
    KnownBug(
        "torch-topk-takes-other-axis",
        "`topk` along the last axis, after a convolution or a pooling, runs along the channels",
        "litert-torch keeps the image with its channels last. It translates `dim` only if that is not the default, -1.",
        "Give the axis as a positive number: `x.topk(k, dim=3)`.",
        "topk",
        lambda node: node.option("dim") == -1 and _has_channels_last(node[0]),
        release=RELEASE,
    ),
    KnownBug(
        "torch-index-moves-axes",
        "Indexing the channels and another axis with tensors, after a convolution or a pooling, gives other axes",
        "litert-torch keeps the image with its channels last. The two indexed axes are then no longer adjacent, which "
        "changes where their result goes.",
        "Flatten the two axes and use one index: `x.flatten(1, 2)[:, channels * x.shape[2] + rows]`.",
        "index",
        _indexes_channels_with_another_axis,
        release=RELEASE,
    ),
    KnownBug(
        "torch-cdist-takes-other-axes",
        "`cdist` of four axes, after a convolution or a pooling, measures along the channels",
        "litert-torch takes `cdist` for an elementwise op, and so gives it images with their channels last.",
        "Merge the batch axes: `torch.cdist(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2])`.",
        "cdist",
        lambda node: any(map(_has_channels_last, node.operands)),
        release=RELEASE,
    ),
    KnownBug(
        "torch-transposed-convolution-becomes-resize",
        "A depthwise transposed convolution becomes a bilinear resize, and its weights are ignored",
        "If the kernel size is 2 * stride - 1 and the padding is stride - 1, the converter takes the op for a "
        "RESIZE_BILINEAR that was written as a convolution, without looking at the weights.",
        "Use `padding=0`, and slice the padding off the result, as in `y[..., 1:-1]`.",
        "conv_transpose1d conv_transpose2d",
        _looks_like_a_resize,
        release=RELEASE,
    ),
    KnownBug(
        "torch-output-padding-is-zero",
        "The `output_padding` of a transposed convolution is filled with zeros",
        "litert-torch appends zeros, whereas PyTorch crops that much less of the `padding`, and so has real values.",
        "Use `padding=0` and `output_padding=0`, and slice the result: `y[..., p : y.shape[-1] - p + output_padding]`.",
        "conv_transpose1d conv_transpose2d",
        lambda node: any(node.option("output_padding")) and any(node.option("padding")),
        release=RELEASE,
    ),
    KnownBug(
        "torch-pool-indices-are-zero",
        "The indices that max pooling returns are all zero",
        "LiteRT has no kernel that gives them, so litert-torch writes zeros in their place.",
        "For windows that do not overlap, enlarge the maxima again with `interpolate`, and pool the positions at which "
        "they equal the input: `-F.max_pool2d(torch.where(x == enlarged, -positions, -1e9), size)`.",
        "max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
        lambda node: _uses_result(node, 1),
        release=RELEASE,
    ),
    KnownBug(
        "torch-bilinear-ignores-scale",
        "Bilinear `interpolate` samples other points if `scale_factor` does not give a whole size",
        "PyTorch places its samples by `scale_factor`. litert-torch keeps only the output's size, which is rounded.",
        "Give `size`, or `recompute_scale_factor=True`, if the model can take that change. For the same values, use "
        "`m.T @ x @ m` with the constant `m = F.interpolate(torch.eye(n)[None], scale_factor=s, mode='linear')[0]`.",
        "upsample_bilinear2d",
        _has_a_rounded_size,
        release=RELEASE,
    ),
    KnownBug(
        "torch-average-pool-edge-divisor",
        "`avg_pool3d` with `ceil_mode` divides the windows at the edges by a wrong count",
        "litert-torch corrects the count only for the corner, where a window is cut short on every such axis at once.",
        "Without padding, `count_include_pad=False` means the same, and converts correctly.",
        "avg_pool3d",
        lambda node: node.option("ceil_mode") and node.option("count_include_pad"),
        release=RELEASE,
    ),
    KnownBug(
        "torch-infinite-constant-clamped",
        "An infinity in a constant tensor becomes 3.4e38",
        "litert-torch clamps every stored tensor to the finite floats. A softmax of only such values is uniform.",
        "Write the infinity as a Python number, as in `x.masked_fill(mask, -torch.inf)`.",
        "",
        _has_an_infinite_constant,
        release=RELEASE,
        values=lambda failure: failure.expected("inf", "-inf", "nan"),
    ),
    KnownBug(
        "torch-truncation-in-float",
        "`fmod` and `div(rounding_mode='trunc')` are wrong for numbers above 2^24",
        "litert-torch computes the quotient in float32, even for integers, and `fmod` from that quotient.",
        "Use `//` and `%`, which are exact, on the absolute values, and restore the sign.",
        "fmod div",
        lambda node: node.is_a("fmod") or (node.option("rounding_mode") == "trunc" and _is_integer(node)),
        release=RELEASE,
    ),
    KnownBug(
        "torch-64-bits-narrowed",
        "int64 arithmetic overflows at 2^31, and float64 has only the precision of float32",
        "litert-torch narrows every 64-bit tensor to 32 bits. It warns only about inputs and outputs.",
        "Keep each result below 2^31, as in `(a % m) * (b % m) % m` for `a * b % m`.",
        "add sub mul pow sum prod cumsum",
        lambda node: node.dtype in ("int64", "float64") and not node.is_constant and node[0].dtype != "float32",
        release=RELEASE,
    ),
    KnownBug(
        "torch-sum-ignores-dtype",
        "`sum` with an integer `dtype` converts the total, and not the elements",
        "PyTorch converts each element before it adds them. litert-torch ignores `dtype` until the end.",
        "Convert first: `x.to(dtype).sum()`.",
        "sum",
        lambda node: _is_integer(node) and "float" in node[0].dtype,
        release=RELEASE,
    ),
    KnownBug(
        "torch-empty-dims-reduce-nothing",
        "`mean`, `var` and `std` with `dim=[]` reduce no axis",
        "To PyTorch, an empty list means every axis. litert-torch takes it for none.",
        "Leave `dim` out.",
        "mean var std var_mean std_mean",
        lambda node: node.option("dim") == [] and node[0].rank,
        release=RELEASE,
    ),
    KnownBug(
        "torch-as-strided-ignores-layout",
        "`as_strided` of a transposed tensor reads other elements",
        "PyTorch applies the strides to the memory, which a transpose leaves as it was. litert-torch applies them to a "
        "transposed copy.",
        "Call `as_strided` on the tensor before the transpose.",
        "as_strided as_strided_copy",
        lambda node: _comes_from(node[0], _TRANSPOSES),
        release=RELEASE,
    ),
    KnownBug(
        "torch-arange-rounds-its-bounds",
        "An integer `arange` with a fractional bound lacks its last element",
        "litert-torch converts the bounds to the result's type before it counts the elements.",
        "Convert afterwards: `torch.arange(start, end).int()`.",
        "arange",
        lambda node: _is_integer(node) and any((node.option(name) or 0) % 1 for name in ("start", "end", "step")),
        release=RELEASE,
    ),
    KnownBug(
        "torch-expm1-loses-small-values",
        "`expm1` and `sinh` lose the digits of a small value",
        "The converter writes `expm1(x)` as `exp(x) - 1`, which has an absolute error of about 1e-7.",
        f"Use the series near zero: `torch.where(x.abs() < {_SMALL}, x + x * x / 2, x.expm1())`.",
        "expm1 sinh",
        release=RELEASE,
        values=ObservedFailure.is_tiny_error,
    ),
    KnownBug(
        "torch-log1p-loses-small-values",
        "`log1p` and `softplus` lose the digits of a small result",
        "The converter writes `log1p(x)` as `log(1 + x)`, which has an absolute error of about 1e-7.",
        f"Use the series near zero: `torch.where(x.abs() < {_SMALL}, x - x * x / 2, x.log1p())`.",
        "log1p softplus soft_margin_loss",
        release=RELEASE,
        values=ObservedFailure.is_tiny_error,
    ),
    KnownBug(
        "torch-batch-norm-statistics-shape",
        "The statistics that `native_batch_norm` returns in evaluation mode are 0 and not empty",
        "litert-torch writes a scalar in place of each of the two empty tensors.",
        "Use only the first result, as `F.batch_norm` does.",
        "native_batch_norm _native_batch_norm_legit",
        lambda node: not node.option("training") and _uses_result(node, 1, 2),
        release=RELEASE,
    ),
    KnownBug(
        "torch-strided-constant-replaced",
        "A weight that is not contiguous gets the values of another weight",
        "litert-torch makes a contiguous copy of such a tensor, caches it by its address, and frees it. The copy of a "
        "later tensor of the same shape can get that address, and is then taken for the first. Which weights are hit "
        "can change from one conversion to the next.",
        "Before exporting, set `tensor.data = tensor.data.contiguous()` for each parameter, buffer and other tensor "
        "of the model. Transposed views and `channels_last` weights are not contiguous.",
        "",
        _reads_one_of_several_strided_constants,
        release=RELEASE,
    ),
    KnownBug(
        "torch-sort-does-not-load",
        "A model with `sort`, or with only the values of `topk`, converts and does not load",
        "litert-torch writes STABLEHLO_SORT, for which LiteRT has no kernel. It writes TOPK_V2 only for a `topk` whose "
        "indices are used.",
        "Use the indices of `topk`: `x.gather(dim, x.topk(k, dim, largest=descending).indices)`, with "
        "`k = x.shape[dim]` for a whole sort.",
        "sort msort argsort topk",
        release=RELEASE,
        symptoms="run",
        error="STABLEHLO_SORT",
    ),
    KnownBug(
        "torch-scatter-add-does-not-load",
        "A model with `scatter_add` or `index_add` converts, and does not load",
        "litert-torch writes STABLEHLO_SCATTER with a function for the sum that LiteRT's kernel does not recognize.",
        "Sum with a mask. Along the last axis, that is "
        "`x + ((index[..., None] == torch.arange(x.shape[-1])) * source[..., None]).sum(-2)`.",
        "scatter_add index_add scatter_reduce index_put",
        release=RELEASE,
        symptoms="run",
        error="supported for stablehlo.scatter",
    ),
]

# These patterns are over the ops of the converted model, from any converter.
IN_KERNELS = [
    KnownBug(
        "arithmetic-clamps-infinity",
        "ADD, SUB and MUL return a finite number instead of inf",
        "The builtin kernels clamp their results to the range of finite floats, so -inf + 1 is -3.4e38.",
        "Run the model with XNNPACK, or put the infinity back afterwards with `where`.",
        "ADD SUB MUL",
        lambda node: node.dtype == "float32",
        release=RUNTIME,
        values=lambda failure: failure.expected("inf", "-inf") and failure.got("3.4", "-3.4", "1.7", "-1.7"),
    ),
    KnownBug(
        "maximum-skips-nan",
        "A maximum or a minimum skips NaN",
        "PyTorch returns NaN, or its index, if any element is NaN. LiteRT's kernels mostly ignore that element.",
        "Put the NaN back with `torch.where(has_nan.any(dim), torch.nan, x.amax(dim))`.",
        "REDUCE_MAX REDUCE_MIN MAXIMUM MINIMUM ARG_MAX ARG_MIN",
        lambda node: node[0].dtype == "float32",
        release=RUNTIME,
        values=lambda failure: failure.expected("nan") and not failure.got("nan"),
    ),
    KnownBug(
        "xnnpack-rsqrt-of-zero",
        "XNNPACK's RSQRT of 0 is NaN",
        "XNNPACK's RSQRT returns NaN for 0, where the builtin kernel and the frameworks return inf.",
        "Add a small number before the RSQRT, or use `torch.where(x == 0, torch.inf, x.rsqrt())`.",
        "RSQRT",
        release=RUNTIME,
        only_on=XNNPACK,
        values=lambda failure: failure.got("nan"),
    ),
    KnownBug(
        "rfft-of-one-value",
        "The Fourier transform of a single value has an imaginary part",
        "For a length of 1, RFFT2D returns x - xj instead of x.",
        "That transform is the value itself, so leave it out.",
        "RFFT2D",
        lambda node: node[1].numbers == [1, 1],
        release=RUNTIME,
    ),
]
