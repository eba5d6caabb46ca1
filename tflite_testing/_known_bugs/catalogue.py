"""All known faults, and which of them a model has."""

from collections.abc import Collection, Sequence

from tflite_testing._known_bugs import gpu, kernels, lowerings, micro, quantized, rewrites
from tflite_testing._known_bugs.known_bug import Condition, KnownBug, Sighting

# Of two that fit one failure, the earlier is taken.
SECTIONS: dict[str, list[KnownBug]] = {
    "The converter's rewrites": rewrites.KNOWN_BUGS,
    "The converter's formulas for single ops": lowerings.KNOWN_BUGS,
    "Builtin kernels and XNNPACK": kernels.KNOWN_BUGS,
    "Quantized models": quantized.KNOWN_BUGS,
    "The GPU": gpu.KNOWN_BUGS,
    "TFLite Micro": micro.KNOWN_BUGS,
}
KNOWN_BUGS = {fault.name: fault for faults in SECTIONS.values() for fault in faults}


def bugs_in(sighting: Sighting, at: Sequence[Condition]) -> list[str]:
    """The names of those that explain a failure that shows at some terms."""
    return [name for name, fault in KNOWN_BUGS.items() if fault.could_cause(sighting) and fault.is_in(at)]


def slight_bugs_of(ops: Collection[str]) -> list[str]:
    """Those by which one of these ops of the source loses digits, which a later op may magnify."""
    return [name for name, fault in KNOWN_BUGS.items() if fault.is_slight and set(fault.ops.split()) & set(ops)]
