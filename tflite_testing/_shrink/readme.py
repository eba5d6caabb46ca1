"""A reproducer's README, which is meant to be pasted into a bug report."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator

from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import dtype_name, format_shape
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.device import AgentDevice
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._report.wording import describe
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.trial import FailingCandidate, FailureSignature

_TITLES = {
    "convert": "does not convert",
    "run": "fails to run",
    "state": "keeps state between calls",
    "constant": "has a wrong constant",
    "kernel": "computes wrongly",
}
_PACKAGES = ("tensorflow", "tensorflow-cpu", "ai-edge-litert", "numpy")
_MOST_LISTED = 12


def readme_text(outcome: FailingCandidate, device: Device, is_final: bool) -> str:
    return "\n\n".join(_paragraphs(outcome, device, is_final)) + "\n"


def op_names(outcome: FailingCandidate) -> list[str]:
    """The converted model's, or the source's if it does not convert."""
    if outcome.model:
        return [op.code.name for op in outcome.model.ops(0)]
    assert isinstance(outcome.candidate, GraphCandidate)
    return [node.op for node in outcome.candidate.nodes]


def _paragraphs(outcome: FailingCandidate, device: Device, is_final: bool) -> Iterator[str]:
    candidate, names = outcome.candidate, op_names(outcome)
    subject = " then ".join(names) if 0 < len(names) <= 3 else f"A model of {len(names)} ops"
    quantization = outcome.conversion and outcome.conversion.quantization
    where = f" on {device.phrase}" * (outcome.model is not None)
    how = _TITLES.get(outcome.symptom.kind, "gives a wrong result")
    if isinstance(candidate, FileCandidate) and candidate.reference:  # The file is at fault, and no kernel.
        how, where = _TITLES.get(outcome.symptom.kind, "differs from its reference file"), ""
    yield f"# {subject} {how}{f' in {quantization}' * bool(quantization)}{where}"
    if not is_final:
        yield "Shrinking was stopped early, so a smaller model may fail too."
    yield "\n".join(f"    {line}" for line in _without_advice(outcome.symptom))
    yield "## To reproduce it\n\n    python reproduce.py"
    machine = f"{platform.machine()} {platform.system()}"
    yield f"It exits 1 while the fault stands. It was seen on {machine}, with {_versions(outcome)}."
    if isinstance(device, AgentDevice):
        yield (
            f"The device was {device.hardware}. To run the model there, the script gives `on_device.py` to another "
            f"Python, which needs {device.needs}. Set `DEVICE_PYTHON` to a command that starts one. The script holds "
            "the command that was used here; check that you may publish it."
        )
    elif outcome.model and outcome.model.flex_ops():
        yield "The model has Flex ops, so the script needs a LiteRT that has the Flex delegate."
    yield "\n".join(["| File | What it is |", "|---|---|", *_files(outcome)])
    yield "## Whose values these are"
    if own := candidate.own_weights():
        shapes = listed_names([f"{values.dtype}{format_shape(values.shape)}" for values in own.values()])
        yield f"**Weights of the original model remain**, in these constants: {shapes}. Check before you publish it."
    if places := candidate.possible_weights():
        where = "; and in ".join(places)
        yield f"**Weights of the original model may remain** in {where}. Check that you may publish them."
    elif not own:
        yield "No weight of the original model remains. Any that it has are made up, and at most of a like size."
    if candidate.inputs.keys() - candidate.synthetic:
        yield "Some inputs are the original samples, or were computed from them by the original model."
    else:
        yield "The inputs are made up."
    if isinstance(candidate, FileCandidate) and any(tensor.is_quantized for tensor in candidate.model.all_tensors()):
        yield "The scales and zero points are the original model's."


def _files(outcome: FailingCandidate) -> Iterator[str]:
    candidate = outcome.candidate
    if isinstance(candidate, GraphCandidate):
        ops = listed_names([node.op for node in candidate.nodes])
        yield f"| `model.pb` | A GraphDef of {ops}. TensorFlow's result is the right one |"
    if outcome.model:
        what = "Its conversion" if outcome.graph else "The model"
        yield f"| `model.tflite` | {what}: {listed_names(op_names(outcome))} |"
    if outcome.reference:
        ops = listed_names([op.code.name for op in outcome.reference.ops(0)])
        yield f"| `reference.tflite` | {ops}. Its result on builtin kernels is the right one |"
    inputs = [
        f"{name} {dtype_name(value)}{format_shape(value.shape)}"
        for name, value in candidate.samples()[len(candidate.calls) - 1].items()
    ]
    earlier = f", after {len(candidate.calls) - 1} earlier calls" * (len(candidate.calls) > 1)
    yield f"| `inputs.npz` | {listed_names(inputs)}{earlier} |"
    if outcome.conversion and outcome.conversion.calibrates:
        yield "| `calibration.npz` | The samples that the quantizer calibrates on |"


def _without_advice(symptom: FailureSignature) -> list[str]:
    """Returns its message for someone without this package: no tolerance, and no sentence that names a flag."""
    message = describe(symptom.findings[0].without_tolerance()) if symptom.findings else symptom.message
    return re.sub(r"(?<=\.)\s[^.\n]*--\w.*", "", message).splitlines()


def listed_names(items: list[str]) -> str:
    return first_few(items, _MOST_LISTED)


def _versions(outcome: FailingCandidate) -> str:
    found = {one.name: one.version for name in _PACKAGES for one in importlib.metadata.distributions(name=name)}
    runtime = outcome.check.device_run.facts.runtime if outcome.check else ""
    found |= dict([runtime.split(" ", 1)]) if runtime else {}
    return ", ".join(f"{name} {version}" for name, version in found.items())
