"""Shortens an error of TensorFlow's converter to a few lines, with the workaround where one is known."""

import re
from collections.abc import Collection

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.prose import first_few

_FLEX_WORKAROUND = "Convert in the mode with-flex (or with --target_ops=TFLITE_BUILTINS,SELECT_TF_OPS)"
_MAX_LAYERS = 3
_RANDOM_OP = re.compile(r"\w*(?:Random|TruncatedNormal|Multinomial|Rng)\w*")
_CAUSES = re.compile(
    r"(?:TF Select|Custom) ops: .*|Op type not registered '\w+'|Lowering tensor list ops is failed"
    r"|Failed to functionalize Control Flow V1 ops"
)


def quote(error_text: str) -> str:
    """Extracts the converter's own words for why it failed. They are the same however many ops share the cause."""
    return "\n".join(dict.fromkeys(_CAUSES.findall(error_text))) or first_errors(error_text)


def summarize(error_text: str) -> str:
    """Returns a short explanation of a converter error: which ops did not convert, and the workaround.

    For an unrecognized error, it returns the converter's first error lines.
    """
    lines = _mixed_precision_advice(error_text)
    flex_ops = _ops_listed_under(error_text, "TF Select ops")
    lines += _training_mode_advice(error_text, flex_ops)
    if flex_ops:
        lines.append(
            f"TFLite has no builtin op for {flex_ops}, as used here. {_FLEX_WORKAROUND} to run it on TensorFlow, "
            "or pass --allow_custom_ops to supply a kernel of your own."
        )
    if custom_ops := _ops_listed_under(error_text, "Custom ops"):
        lines.append(
            f"TFLite has neither a builtin nor a Flex op for {custom_ops}. "
            "Pass --allow_custom_ops if your runtime registers a kernel for it."
        )
    if unknown := re.search(r"Op type not registered '(\w+)'", error_text):
        lines.append(
            f"TensorFlow does not know the op {unknown[1]}. Load its library in one of py_srcs, or describe it "
            "with --custom_opdefs. In both cases, also pass --allow_custom_ops."
        )
    if "Lowering tensor list ops is failed" in error_text:
        lines.append(
            "A loop's TensorList ops, as in an LSTM or GRU, have no builtin form while their shapes are dynamic. "
            f"{_FLEX_WORKAROUND}, or fix the batch size. For a Keras file, set input_layer_shape. "
            "For a SavedModel, set the batch size when you export it."
        )
    if "Failed to functionalize Control Flow V1 ops" in error_text:
        lines.append(
            "The graph has TensorFlow 1 control flow (Switch, Merge, Enter, Exit) that cannot be converted, even "
            "with Flex ops. Export it again after tf.compat.v1.enable_control_flow_v2()."
        )
    return "\n".join(lines) or first_errors(error_text)


def _mixed_precision_advice(error_text: str) -> list[str]:
    """Returns a line of advice if the ops that did not convert use float16 or bfloat16, and else no lines."""
    types = dict(re.findall(r"(?m)^\ttf\.(\w+)\(.*-> .*?[x<](b?f16)>", error_text))
    if not types:
        return []
    layers = _layers_of(error_text, types) or list(types)
    return [
        f"Layers in mixed precision compute in {'bfloat16' if 'bf16' in types.values() else 'float16'}, for which "
        f"builtin ops have no kernels: {first_few(layers, _MAX_LAYERS)}. Build the model with the float32 policy "
        "and load the same weights. To halve the file size, convert that model with --quantization=float16."
    ]


def _training_mode_advice(error_text: str, ops: str) -> list[str]:
    """Returns a line of advice if any of the `ops` that did not convert draws random numbers, and else no lines."""
    if not (random_ops := _RANDOM_OP.findall(ops)):
        return []
    layers = _layers_of(error_text, random_ops) or random_ops
    return [
        f"The model draws random numbers in {first_few(layers, _MAX_LAYERS)}. "
        "Most likely dropout, noise or augmentation is left on: call that layer with training=False, and export the "
        "model again. Use the workaround below only if the model that you ship should be random."
    ]


def _layers_of(error_text: str, ops: Collection[str]) -> list[str]:
    """Returns the layers in which the converter rejected an op of one of these types."""
    located = re.findall(r"""\["(\w+):", "([^"@]+).*op is neither a custom op nor a flex op""", error_text)
    return list(dict.fromkeys(node.rpartition("/")[0] or node for op, node in located if op in ops))


def _ops_listed_under(error_text: str, heading: str) -> str:
    """Returns the op names that follow a heading such as "Custom ops" in the error, sorted and comma-separated."""
    names = {name.strip() for line in re.findall(rf"{heading}: (.*)", error_text) for name in line.split(",")}
    return ", ".join(sorted(names))
