"""The ways in which a command ends badly."""

import difflib
import signal
import traceback
from collections.abc import Iterable

from tflite_testing._core.prose import first_few, one_line

FINDING_KINDS = ("convert", "run", "mismatch", "vacuous")
MORE_MEMORY = "Use smaller shapes or fewer samples, or give the command more memory."
# These come from the out-of-memory killer and its like, and say nothing about the model.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class RequestError(Exception):
    """The request is wrong (a flag, a name, an unreadable file). The message says how to fix it."""

    exit_status = 2


class InputsRejected(RequestError):
    """TensorFlow refused the values or the shapes of a sample."""


class ModelError(Exception):
    """Something is wrong with the model. `kind` is one of FINDING_KINDS.

    `said` holds the converter's or the runtime's own words, and `action` is "load" or "run" if a runtime failed at
    that. Code that tells errors apart reads those, and never the message.
    """

    exit_status = 1

    def __init__(self, kind: str, message: str, said: str = "", action: str = "") -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.said = said
        self.action = action

    def __str__(self) -> str:
        return self.message


class ConversionFailed(ModelError):
    """The converter raised or crashed. `log` is all that it said."""

    def __init__(self, message: str, log: str = "", crashed: bool = False, said: str = "") -> None:
        super().__init__("convert", message, said)
        self.args = (message, log, crashed)  # What pickle hands back to this constructor.
        self.log = log
        self.crashed = crashed


class Unrunnable(ModelError):
    """A failure to run that no other input would avoid."""


class Unsupported(Unrunnable):
    """A device says that it does not support the model."""


class DeviceUnavailable(ConnectionError):
    """A device cannot be reached, or is not what it should be. That says nothing about the model."""


class Crash(Exception):
    """A process that runs native code died or hung. The message ends a sentence: "was killed by SIGSEGV"."""

    def __init__(self, message: str, *, signal_number: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.timed_out = timed_out

    @property
    def said(self) -> str:
        """The name of its signal, if it had one."""
        return signal.Signals(self.signal_number).name if self.signal_number else ""


class Killed(MemoryError):
    """Something outside ended a worker. That is no finding, and must be neither cached nor expected."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a wrong one, or the first few if none is close."""
    names = list(map(one_line, known))
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if close:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in close)}?"
    if not names:
        return "There are none."
    return f"Choose from {first_few(names, 12)}."


def describe_exit(exit_code: int) -> Exception:
    if -exit_code in _SENT_FROM_OUTSIDE:
        why = (
            f"most likely for lack of memory. {MORE_MEMORY}"
            if -exit_code == signal.SIGKILL
            else "from outside. Run it again."
        )
        return Killed(f"A worker was killed by {signal.Signals(-exit_code).name}, {why}")
    if exit_code < 0:
        return Crash(f"was killed by {signal.Signals(-exit_code).name}", signal_number=-exit_code)
    return Crash(f"ended its process with status {exit_code}")


def exited(exit: SystemExit) -> RequestError:
    """Nothing of ours exits in the middle of its work."""
    place = traceback.extract_tb(exit.__traceback__)[-1]
    return RequestError(
        f"{place.filename}, line {place.lineno}, called sys.exit({exit.code!r}), which would end the test without a "
        'verdict. Remove the call, or put it under `if __name__ == "__main__"`.'
    )
