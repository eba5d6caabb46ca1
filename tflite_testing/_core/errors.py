"""The exceptions that can end a command, and helpers that write their messages."""

import difflib
import signal
import traceback
from collections.abc import Iterable

from tflite_testing._core.prose import first_few, one_line

FINDING_KINDS = ("convert", "run", "mismatch", "vacuous")
MORE_MEMORY = "Use smaller shapes or fewer samples, or give the command more memory."
# These come from the out-of-memory killer, the user or a build system, and say nothing about the model.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class RequestError(Exception):
    """A usage error, such as a wrong flag, an unknown name or an unreadable file. The message says how to fix it."""

    exit_status = 2


class InputsRejected(RequestError):
    """The reference rejected the values or the shapes of a sample."""


class ModelError(Exception):
    """Something is wrong with the model. `kind` is one of FINDING_KINDS.

    `said` is the original error text of the converter or the runtime. `action` is "load" or "run" if a runtime failed
    at that step. Code that classifies errors reads those two fields, never the message.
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
    """The converter raised an error or crashed. `log` is its complete output."""

    def __init__(self, message: str, log: str = "", crashed: bool = False, said: str = "") -> None:
        super().__init__("convert", message, said)
        self.args = (message, log, crashed)  # Unpickling passes these to the constructor.
        self.log = log
        self.crashed = crashed


class Unrunnable(ModelError):
    """The model cannot run, whatever its inputs are."""


class Unsupported(Unrunnable):
    """A device reports that it does not support the model."""


class DeviceUnavailable(ConnectionError):
    """A device is unreachable or misconfigured. This is not a finding about the model."""


class Crash(Exception):
    """A process that runs native code died or hung. The message lacks a subject, as in "was killed by SIGSEGV"."""

    def __init__(self, message: str, *, signal_number: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.timed_out = timed_out

    @property
    def said(self) -> str:
        """The name of the signal that ended the process, or "" if there was none."""
        return _signal_name(self.signal_number) if self.signal_number else ""


class Killed(MemoryError):
    """A worker was killed from outside. This is not a finding, so it is never cached or an expected failure."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the known names closest to `name`, or lists the first few if none is close."""
    names = list(map(one_line, known))
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if close:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in close)}?"
    if not names:
        return "There are none."
    return f"Choose from {first_few(names, 12)}."


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def describe_exit(exit_code: int) -> Exception:
    """Returns the exception for a worker that ended with `exit_code`: Killed if by an outside signal, else Crash."""
    if exit_code >= 0:
        return Crash(f"ended its process with status {exit_code}")
    number = -exit_code
    killed = f"was killed by {_signal_name(number)}"
    if number == signal.SIGKILL:
        return Killed(f"A worker {killed}, most likely for lack of memory. {MORE_MEMORY}")
    if number in _SENT_FROM_OUTSIDE:
        return Killed(f"A worker {killed}, from outside. Run it again.")
    return Crash(killed, signal_number=number)


def sys_exit_error(exit: SystemExit) -> RequestError:
    """Returns a usage error that says where the user's code called `sys.exit`. This library never calls it mid-test."""
    frame = traceback.extract_tb(exit.__traceback__)[-1]
    return RequestError(
        f"{frame.filename}, line {frame.lineno}, called sys.exit({exit.code!r}), which would end the test without a "
        'verdict. Remove the call, or put it under `if __name__ == "__main__"`.'
    )
