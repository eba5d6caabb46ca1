"""Recent TensorFlow releases have lost their GPU check, but still print its pass. We do not repeat that pass."""

import re

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._model.flatbuffer import schema
from tflite_testing._model.writing import one_code_model, table

_CLAIM = re.compile(r"^Your model looks compatible with GPU delegate.*\n(?:This does not guarantee.*\n)?", re.MULTILINE)
_NOT_CHECKED = (
    'GPU compatibility was NOT checked: this TensorFlow says "Your model looks compatible with GPU delegate"\n'
    "of every model. TensorFlow 2.17 still has the check. To be sure, run the model on the device.\n"
)


def claims_compatibility(text: str) -> bool:
    return bool(_CLAIM.search(text))


def without_claim(text: str, model: InspectedModel) -> str:
    flex = ", ".join(model.flatbuffer.flex_ops())
    warning = f"GPU COMPATIBILITY WARNING: Flex ops never run on the GPU: {flex}\n" if flex else ""
    return _CLAIM.sub(lambda _: warning + _NOT_CHECKED, text)


def incompatible_model() -> bytes:
    """One op that no delegate has, so that any real check must object to it."""
    tensors = [table("Tensor", shape=[1], name=name) for name in ("x", "y")]
    edges = {"inputs": [0], "outputs": [1]}
    operators = [table("Operator", **edges)]
    return one_code_model(schema.BuiltinOperator.CUSTOM, 1, "NoSuchOp", tensors=tensors, operators=operators, **edges)
