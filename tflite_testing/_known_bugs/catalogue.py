"""All known faults, and which of them a model has."""

from collections.abc import Collection, Sequence

from tflite_testing._known_bugs import gpu, kernels, lowerings, micro, quantized, rewrites
from tflite_testing._known_bugs.fault import Fault, Sighting
from tflite_testing._known_bugs.terms import Term

# Of two that fit one failure, the earlier is taken.
SECTIONS: dict[str, list[Fault]] = {
    "The converter's rewrites": rewrites.FAULTS,
    "The converter's formulas for single ops": lowerings.FAULTS,
    "Builtin kernels and XNNPACK": kernels.FAULTS,
    "Quantized models": quantized.FAULTS,
    "The GPU": gpu.FAULTS,
    "TFLite Micro": micro.FAULTS,
}
FAULTS = {fault.name: fault for faults in SECTIONS.values() for fault in faults}


def faults_in(sighting: Sighting, at: Sequence[Term]) -> list[str]:
    """The names of those that explain a failure that shows at some terms."""
    return [name for name, fault in FAULTS.items() if fault.could_cause(sighting) and fault.is_in(at)]


def slight_faults_of(ops: Collection[str]) -> list[str]:
    """Those by which one of these ops of the source loses digits, which a later op may magnify."""
    return [name for name, fault in FAULTS.items() if fault.is_slight and set(fault.ops.split()) & set(ops)]
