"""The list of all known bugs, and the search for those that explain a failure."""

from collections.abc import Collection, Sequence

from tflite_testing._known_bugs import gpu, kernels, litert_torch, lowerings, micro, onnx2tf, quantized, rewrites
from tflite_testing._known_bugs.known_bug import KnownBug, ObservedFailure, TensorNode

# The order matters: if two bugs fit the same failure, the earlier one is reported.
SECTIONS: dict[str, list[KnownBug]] = {
    "Converter: graph rewrites": rewrites.KNOWN_BUGS,
    "Converter: single ops": lowerings.KNOWN_BUGS,
    "litert-torch": litert_torch.KNOWN_BUGS,
    "onnx2tf": onnx2tf.KNOWN_BUGS,
    "Builtin kernels and XNNPACK": [*kernels.KNOWN_BUGS, *litert_torch.IN_KERNELS],
    "Quantized models": quantized.KNOWN_BUGS,
    "GPU": gpu.KNOWN_BUGS,
    "TFLite Micro": micro.KNOWN_BUGS,
}
KNOWN_BUGS = {bug.name: bug for bugs in SECTIONS.values() for bug in bugs}


def bugs_in(failure: ObservedFailure, nodes: Sequence[TensorNode]) -> list[str]:
    """Returns the names of the known bugs that could cause `failure` and whose pattern matches one of `nodes`."""
    return [name for name, bug in KNOWN_BUGS.items() if bug.could_cause(failure) and bug.matches_any(nodes)]


def precision_loss_bugs_of(ops: Collection[str]) -> list[str]:
    """Returns the names of the known bugs that make one of these source ops lose a little precision."""
    return [name for name, bug in KNOWN_BUGS.items() if bug.loses_precision and set(bug.ops.split()) & set(ops)]
