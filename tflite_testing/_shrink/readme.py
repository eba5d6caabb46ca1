"""Writes a reproducer's README, which is meant to be pasted into a bug report."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator

from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import dtype_name, format_shape
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.device import AgentDevice
from tflite_testing._frameworks.candidate import ShrinkCandidate, SourceCandidate
from tflite_testing._frameworks.external.candidate import ProgramCandidate
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._shrink.file_candidate import FileCandidate
from tflite_testing._shrink.trial import FailingCandidate, FailureSignature
from tflite_testing._tflite.numerics import state_ops

_WHERE_TO_REPORT = (
    "Bugs in the converter or in LiteRT go to https://github.com/google-ai-edge/LiteRT/issues, with the reproducer "
    "attached. Bugs in another runtime or in a third-party delegate go to its maintainers."
)
_TRACKERS = {  # By the converter's module.
    "litert_torch": "https://github.com/google-ai-edge/litert-torch/issues",
    "onnx2tf": "https://github.com/PINTO0309/onnx2tf/issues",
}
NOT_A_BUG = (
    "The audit found no bug in the converted model, so this is ordinary quantization loss, and there is nothing to "
    "report. The small model shows which ops lose the signal. To keep such ops in float, run `tflite-testing tune`."
)
_TITLES = {
    "convert": "does not convert",
    "run": "fails to run",
    "state": "keeps state between calls",
    "constant": "has a wrong constant",
    "kernel": "computes a wrong result",
}
_SOURCE_FILES = {
    "model.onnx": "The model above. Its result in ONNX Runtime is the expected one",
    "constants.npz": "The larger constants of the model above",
}
_PACKAGES = ("tensorflow", "tensorflow-cpu", "ai-edge-litert", "numpy")
_MAX_LISTED_NAMES = 12


def readme_text(outcome: FailingCandidate, device: Device, is_final: bool, is_bug: bool) -> str:
    """Returns a reproducer's README in Markdown.

    Unless `is_final`, it says that shrinking was stopped early. Unless `is_bug`, it says that this is no bug report.
    """
    paragraphs = [f"# {_title(outcome, device)}"] if is_bug else ["# Quantization loss", NOT_A_BUG]
    if not is_final:
        paragraphs.append("Shrinking was stopped early, so a smaller model may fail too.")
    paragraphs.append("\n".join(f"    {line}" for line in _message_without_advice(outcome.failure)))
    if outcome.written:
        paragraphs += ["## The model", f"```\n{outcome.written.listing.strip()}\n```"]
    paragraphs += [*_how_to_reproduce(outcome, device), *_private_data(outcome.candidate)]
    if is_bug:
        paragraphs += ["## Where to report this", where_to_report(outcome)]
    return "\n\n".join(paragraphs) + "\n"


def where_to_report(outcome: FailingCandidate) -> str:
    """Returns the sentences that name the tracker for a bug."""
    if not isinstance(outcome.candidate, ProgramCandidate):
        return _WHERE_TO_REPORT
    converter = outcome.candidate.tools.modules[-1]
    return f"Bugs in {converter.replace('_', '-')} go to {_TRACKERS[converter]}, with the reproducer attached."


def op_names(outcome: FailingCandidate) -> list[str]:
    """Returns the names of the converted model's ops, or the source's if it is PyTorch or ONNX or does not convert."""
    if outcome.model and not outcome.written:
        return [op.code.name for op in outcome.model.ops(0)]
    assert isinstance(outcome.candidate, SourceCandidate)
    return [node.op for node in outcome.candidate.nodes]


def listed_names(names: list[str]) -> str:
    """Joins the names with commas. A long list is cut short, and ends as in "and 3 more"."""
    return first_few(names, _MAX_LISTED_NAMES)


def _title(outcome: FailingCandidate, device: Device) -> str:
    names = op_names(outcome)
    has_state = isinstance(outcome.candidate, ProgramCandidate) and outcome.candidate.has_state
    if has_state and outcome.failure.kind == "outputs" and outcome.model and not state_ops(outcome.model):
        return "The update of a buffer is lost"
    # If the model differs from a reference file, the file is wrong and not a kernel, so the device does not matter.
    is_wrong_file = isinstance(outcome.candidate, FileCandidate) and outcome.candidate.reference
    words = [
        " then ".join(names) if 0 < len(names) <= 3 else f"A model of {len(names)} ops",
        _TITLES.get(
            outcome.failure.kind, "differs from its reference file" if is_wrong_file else "gives a wrong result"
        ),
    ]
    if outcome.conversion and outcome.conversion.quantization:
        words.append(f"in {outcome.conversion.quantization}")
    if outcome.written and outcome.model:
        words.append("after conversion")
    elif outcome.model is not None and not is_wrong_file:
        words.append(f"on {device.phrase}")
    return " ".join(words)


def _message_without_advice(failure: FailureSignature) -> list[str]:
    """Returns the failure's message as lines, without the flags that only this package's users need."""
    return re.sub(r"(?<=\.)\s[^.\n]*--\w.*", "", failure.message).splitlines()


def _how_to_reproduce(outcome: FailingCandidate, device: Device) -> Iterator[str]:
    yield "## To reproduce\n\n    python reproduce.py"
    yield (
        "The script exits with 1 if the failure reproduces, 0 if it does not, and 2 if the script cannot run the test. "
        f"The failure was seen on {platform.machine()} {platform.system()}, with {_versions(outcome)}."
    )
    if isinstance(device, AgentDevice):
        yield (
            f"The device was {device.hardware}. To run the model there, the script passes `on_device.py` to a second "
            f"Python, which needs {device.needs}. Set `DEVICE_PYTHON` to a command that starts such a Python. The "
            "script contains the command that was used originally, so check that you may publish it."
        )
    elif outcome.model and outcome.model.flex_ops():
        yield "The model has Flex ops, so the script needs a build of LiteRT that includes the Flex delegate."
    yield "\n".join(["| File | Contents |", "|---|---|", *_file_rows(outcome)])


def _file_rows(outcome: FailingCandidate) -> Iterator[str]:
    candidate = outcome.candidate
    if isinstance(candidate, GraphCandidate):
        ops = listed_names([node.op for node in candidate.nodes])
        yield f"| `model.pb` | A GraphDef of {ops}. Its result in TensorFlow is the expected one |"
    for name in outcome.written.files if outcome.written else ():
        yield f"| `{name}` | {_SOURCE_FILES[name]} |"
    if outcome.model:
        what = "The converted model" if isinstance(candidate, SourceCandidate) else "The model"
        yield f"| `model.tflite` | {what}: {listed_names([op.code.name for op in outcome.model.ops(0)]) or 'no ops'} |"
    if outcome.reference:
        ops = listed_names([op.code.name for op in outcome.reference.ops(0)])
        yield f"| `reference.tflite` | The reference model: {ops}. Its result on builtin kernels is the expected one |"
    earlier_calls = len(candidate.calls) - 1
    inputs = [
        f"{name} {dtype_name(value)}{format_shape(value.shape)}"
        for name, value in candidate.samples()[earlier_calls].items()
    ]
    earlier = f", after {counted(earlier_calls, 'earlier call')}" if earlier_calls else ""
    yield f"| `inputs.npz` | The inputs: {listed_names(inputs)}{earlier} |"
    if outcome.conversion and outcome.conversion.calibrates:
        yield "| `calibration.npz` | The representative dataset for post-training quantization |"


def _private_data(candidate: ShrinkCandidate) -> Iterator[str]:
    """Yields the paragraphs that say which of the user's weights and samples may remain in the reproducer."""
    yield "## What remains of the original model and data"
    if weights := candidate.user_weights():
        shapes = listed_names([f"{values.dtype}{format_shape(values.shape)}" for values in weights.values()])
        yield f"**Weights of the original model remain** in these constants: {shapes}. Check that you may publish them."
    if places := candidate.possible_weights():
        where = "; and in ".join(places)
        yield f"**Weights of the original model may remain** in {where}. Check that you may publish them."
    elif not weights:
        # The ops, their settings, and which elements of a constant are wrong still show.
        yield (
            "No weight of the original model remains. Any weights here are synthetic, and share at most their order "
            "of magnitude with the original ones."
        )
    if candidate.inputs.keys() - candidate.synthetic:
        yield "Some inputs are the original samples, or were computed from them by the original model."
    else:
        yield "The inputs are synthetic."
    if isinstance(candidate, FileCandidate) and any(tensor.is_quantized for tensor in candidate.model.all_tensors()):
        yield "The scales and zero points are the original model's."


def _versions(outcome: FailingCandidate) -> str:
    """Returns the installed versions of the relevant packages, and that of the runtime that ran the model."""
    versions = {
        package.name: package.version for name in _PACKAGES for package in importlib.metadata.distributions(name=name)
    }
    if outcome.written:
        versions = dict(outcome.written.versions)
    if outcome.check and (runtime := outcome.check.device_run.facts.runtime):
        name, version = runtime.split(" ", 1)
        versions[name] = version
    return ", ".join(f"{name} {version}" for name, version in versions.items())
