"""Which output feeds which input in a rollout."""

from collections.abc import Mapping

from tflite_testing._core.calls import Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import check_names, matches
from tflite_testing._core.tensors import Signature


def resolve_feedback(pairs: Mapping[str, str], signatures: Mapping[str, Signature]) -> dict[Slot, Slot]:
    """From the user's {output: input} to {input: output}. An output of the input's own signature is preferred."""
    check_names(pairs, signatures.values(), "outputs", "feedback (written output=input)")
    check_names(pairs.values(), signatures.values(), "inputs", "feedback (written output=input)")
    feedback: dict[Slot, Slot] = {}
    for output_name, input_name in pairs.items():
        outputs = dict(matches(output_name, signatures.values(), "outputs"))
        for key, fed in matches(input_name, signatures.values(), "inputs"):
            if key not in outputs and len(outputs) > 1:
                raise RequestError(f"feedback: several signatures have an output {output_name}. Write signature/name.")
            source_key = key if key in outputs else next(iter(outputs))
            source = outputs[source_key]
            if source.dtype != fed.dtype:
                raise RequestError(
                    f"feedback: the output {source.name} is {source.dtype}, and the input {fed.name} is {fed.dtype}. "
                    "Feed an output to an input of its own type."
                )
            if feedback.setdefault((key, fed.name), (source_key, source.name)) != (source_key, source.name):
                raise RequestError(f"feedback: two outputs feed the input {fed.name}. Keep one.")
    return feedback
