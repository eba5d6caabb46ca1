"""Reads the names of ONNX nodes from the tensor names that onnx2tf writes.

It names a tensor after an ONNX tensor, or after a node and a role, as in `/conv1/Conv_conv_filter`. Where it has
removed a transpose, an op's result has the name of the *next* node's input, so an op's weights tell more.
"""

import re
from collections.abc import Iterable

DESCRIPTION = b"onnx2tf"
"""How the description of a file from onnx2tf starts."""

_WEIGHTS = re.compile(r"(.+?)_(?:conv(?:3d)?|depthwise|transpose_conv|fc)_(?:filter|weights)")
_NEXT_INPUT = re.compile(r"(.+_input)_nd?hwc\d*")
# PyTorch's exporter ends a node's name with its type, and onnx2tf names a node that has no name.
_NODE = re.compile(r"(.*/[A-Z][A-Za-z\d]*(?:_\d+)?|sng_[A-Za-z\d]+_\d+)_[a-z].*|(.+?)_(?:in|out)put_nd?hwc.*")
_LAYOUT_KERNELS = ("TRANSPOSE", "RESHAPE")


def node_of_op(kernel: str, result: str, weights: Iterable[str]) -> str:
    """Returns the node of an op of the type `kernel`, from the names of its result and of its later operands.

    If only the next node is known, that is its name with `_input`. If none is, it is the name of the result.
    """
    found = next(filter(None, map(_WEIGHTS.match, weights)), None)
    found = found or (None if kernel in _LAYOUT_KERNELS else _NEXT_INPUT.fullmatch(result)) or _NODE.fullmatch(result)
    return re.sub("^wa/", "/", next(filter(None, found.groups())) if found else result)
