"""Known bugs of litert-torch, the converter for PyTorch.

The patterns are over the ATen ops of the saved program, and `node.option` gives an argument by its name in the op's
schema. Each bug has an example and its workaround in testing/torch_bugs.py.
"""

from typing import Any

import numpy as np

from tflite_testing._known_bugs.known_bug import KnownBug

RELEASE = "litert-torch 0.10.*"
LOST_STATE = "buffer-update-dropped"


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
        return False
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
        "scaled_dot_product_attention",
        _may_mask_a_whole_row,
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
