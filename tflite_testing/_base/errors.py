"""The ways in which a command ends badly."""

import difflib
import traceback
from collections.abc import Iterable

from tflite_testing._base.prose import first_few

FINDING_KINDS = ("convert", "run", "mismatch", "vacuous")


class RequestError(Exception):
    """The request is wrong (a flag, a name, an unreadable file). The message says how to fix it."""

    exit_status = 2


class InputsRejected(RequestError):
    """TensorFlow refused the values or the shapes of a sample."""


class ModelError(Exception):
    """Something is wrong with the model. `kind` is one of FINDING_KINDS."""

    exit_status = 1

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


class Unrunnable(ModelError):
    """A failure to run that no other input would avoid."""


class Killed(MemoryError):
    """Something outside ended a worker. That is no finding, and must be neither cached nor expected."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a wrong one, or the first few if none is close."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if close:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in close)}?"
    if not names:
        return "There are none."
    return f"Choose from {first_few(names, 12)}."


def exited(exit: SystemExit) -> RequestError:
    """Nothing of ours exits in the middle of its work."""
    place = traceback.extract_tb(exit.__traceback__)[-1]
    return RequestError(
        f"{place.filename}, line {place.lineno}, called sys.exit({exit.code!r}), which would end the test without a "
        'verdict. Remove the call, or put it under `if __name__ == "__main__"`.'
    )
