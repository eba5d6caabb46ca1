"""Finds what may be left of the user's weights in a specimen, besides the constants that were not made up."""

import re
from collections.abc import Iterable

# The operands that are shapes, axes or the like, by the name of a TensorFlow or TFLite op without case or underscores.
_SETTING_OPERANDS = {
    "reshape|transpose|(mirror)?pad|(strided)?slice|tile|reverse|expanddims|broadcastto|cumsum|topk|splitv": (1, 2, 3),
    "mean|sum|(reduce)?(max|min|prod|any|all)|arg(max|min)|resize.*|spacetobatchnd|batchtospacend": (1, 2),
    "padv2|reversev2|topkv2|onehot": (1,),
    "split|fill|transposeconv|conv2dbackpropinput": (0,),
    "gatherv2": (2,),
    "concatv2": (-1,),
}
_TRAINED_ATTRIBUTES = re.compile(r"fakequant.*|quantizeanddequantize|bucketize")


def data_operands(ops: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """Returns the tensors that some op computes with, given each op's name and operands."""
    found = set()
    for name, operands in ops:
        keys = list(operands)
        rows = (places for pattern, places in _SETTING_OPERANDS.items() if re.fullmatch(pattern, _plain(name)))
        settings = {place if place >= 0 else len(keys) + place for place in next(rows, ())}
        found |= {key for place, key in enumerate(keys) if place not in settings}
    return found


def has_trained_attributes(op_name: str) -> bool:
    """Says whether the op's attributes may come from training or from data, as the range of a fake quantizer does."""
    return bool(_TRAINED_ATTRIBUTES.fullmatch(_plain(op_name))) and "Vars" not in op_name


def _plain(op_name: str) -> str:
    return op_name.lower().replace("_", "")
