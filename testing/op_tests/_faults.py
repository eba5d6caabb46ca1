"""Makes known failures from the library's catalogue of known bugs (docs/generated/known_bugs.md)."""

import functools
from collections.abc import Callable

from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._known_bugs.known_bug import MICRO
from tflite_testing.op_test import KnownFailure


def known(name: str, pattern: str, symptom: str = "mismatch", **where: str) -> KnownFailure:
    """Returns a known failure that the named bug causes in the cases that match `pattern`."""
    return KnownFailure(pattern, symptom, KNOWN_BUGS[name].cause, runtime=KNOWN_BUGS[name].release, **where)


def also_on_micro(name: str, pattern: str, symptom: str = "mismatch") -> KnownFailure:
    """Returns a known failure on TFLite Micro, which has a copy of the builtin kernel with the named bug."""
    return KnownFailure(pattern, symptom, KNOWN_BUGS[name].cause, runtime=MICRO, device="micro")


def on_device(name: str, symptom: str = "mismatch") -> Callable[[str], KnownFailure]:
    """Returns a function from a pattern to a known failure, on the device that the bug's name starts with."""
    return functools.partial(known, name, symptom=symptom, device=name.partition("-")[0])
