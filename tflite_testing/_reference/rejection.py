"""Explains why the reference refused a sample: which input is at fault, and which argument fixes it."""

from collections.abc import Callable

from tflite_testing._core.calls import ALL_ZERO, Call
from tflite_testing._core.tensors import Tensors, dtype_name, format_shape
from tflite_testing._inputs.plan import Plan


def explain_rejection(
    call: Call, inputs: Tensors, cause: str, plan: Plan, accepts: Callable[[str, Tensors], bool]
) -> str:
    shapes = ", ".join(f"{name} {format_shape(value.shape)}" for name, value in inputs.items())
    message = f"The reference rejects {call.describe()} of {call.signature} ({shapes}): {cause}"
    samples = plan.samples.get(call.signature)
    if samples is None or call.kind == "recorded":
        return f"{message}\nCorrect that sample in input_data."
    quiet = samples.draw(ALL_ZERO, 0, {name: value.shape for name, value in inputs.items()})
    # If all is well with zeros, the values are at fault: those of each input that zeros for the others do not excuse.
    if accepts(call.signature, quiet):
        culprits = [name for name in inputs if not accepts(call.signature, quiet | {name: inputs[name]})] or [*inputs]
        return f"{message}\n{_values_advice(culprits, inputs)}"
    dynamic = [name for name, spec in samples.signature.inputs.items() if spec.shape is None or None in spec.shape]
    if not dynamic:
        return f"{message}\n{_values_advice([*inputs], inputs)}"
    example = format_shape(inputs[dynamic[0]].shape).strip("[]")
    return (
        f"{message}\nGive shapes that it takes for {', '.join(dynamic)} with dim_sizes, in the form "
        f'dim_sizes = {{"{dynamic[0]}": ["{example}"]}}; in a rollout, step n takes the n-th. '
        "If the shapes are right, narrow the values with input_ranges."
    )


def _values_advice(names: list[str], inputs: Tensors) -> str:
    if not names:
        return "It takes no input, so the fault lies in the model itself."
    if all(dtype_name(inputs[name]) == "string" for name in names):
        return f"The values of {', '.join(names)} are at fault. Give real ones with input_values or input_data."
    return (
        f"The values of {', '.join(names)} are at fault. Give a range that it takes, in the form "
        f'input_ranges = {{"{names[0]}": (0, 9)}} or --input_ranges={names[0]}=0:9.'
    )
