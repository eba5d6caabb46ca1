"""Reads the paths of PyTorch modules from the tensor names that litert-torch writes.

Such a name has a stack of classes for each fused op, as in `app.Net/app.Block_0/torch.nn.modules.conv.Conv2d_conv;`.
Each class is followed by the last part of its module's path. A ModuleList is never called, so its name is missing.
"""

import re

_STACK = re.compile(r"(?:[\w<>]+\.)+\w+(?:/(?:[\w<>]+\.)+[^/]+)*")
# A class's name may have underscores too, but a capital letter follows those.
_ATTRIBUTE = re.compile(r"(?<=[^._])_(?=[a-z\d_])|(?<=[^._])_(?!.*_[a-z\d])")
_CLASSES = {"FULLY_CONNECTED": "Linear", "CONV_2D": "Conv", "DEPTHWISE_CONV_2D": "Conv", "TRANSPOSE_CONV": "Conv"}


def module_of_tensor(name: str, kernel: str = "") -> str | None:
    """Returns the path of the module whose op of the type `kernel` gives a tensor, or None for other names."""
    stacks = [part for part in name.split(";")[:-1] if part]
    if not stacks or not re.search(r";[\d_a-z]*$", name) or not _STACK.fullmatch(stacks[0]):
        return None
    of_its_kind = (stack for stack in stacks if kernel in _CLASSES and _CLASSES[kernel] in stack.rpartition(".")[2])
    model, *modules = (part.rpartition(".")[2] for part in next(of_its_kind, stacks[0]).split("/"))
    return ".".join(_ATTRIBUTE.split(module, 1)[-1] for module in modules) or model
