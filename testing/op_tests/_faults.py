"""Known failures that are faults of the library's catalogue, which docs/known_faults.md shows."""

import functools
from collections.abc import Callable

from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._known_bugs.known_bug import MICRO
from tflite_testing.op_test import KnownFailure


def known(name: str, pattern: str, symptom: str = "mismatch", **where: str) -> KnownFailure:
    return KnownFailure(pattern, symptom, KNOWN_BUGS[name].cause, runtime=KNOWN_BUGS[name].release, **where)


def also_on_micro(name: str, pattern: str, symptom: str = "mismatch") -> KnownFailure:
    """TFLite Micro has a copy of the builtin kernel."""
    return KnownFailure(pattern, symptom, KNOWN_BUGS[name].cause, runtime=MICRO, device="micro")


def on_device(name: str, symptom: str = "mismatch") -> Callable[[str], KnownFailure]:
    """Makes a known failure from a pattern, on the device that starts the fault's name."""
    return functools.partial(known, name, symptom=symptom, device=name.partition("-")[0])
