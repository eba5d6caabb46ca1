"""The code that runs inside a worker: it executes calls from its parent, and keeps objects between them."""

import faulthandler
import multiprocessing
import multiprocessing.util
import os
import pathlib
import select
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, TypeVar

from tflite_testing._core.errors import Crash, ModelError, RequestError, sys_exit_error
from tflite_testing._workers import messages

T_co = TypeVar("T_co", covariant=True)

LOG_NAME = "worker.log"
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_shared_folder: Path | None = None

# Python 3.13 pickles paths under this module name, which the Python at the other end of the pipe may lack.
sys.modules.setdefault("pathlib._local", pathlib)


class WorkerError(Exception):
    """An unexpected exception in a worker. The message is its traceback."""


@dataclass(frozen=True)
class WorkerObject(Generic[T_co]):
    """A handle to an object in a worker. As an argument of a call, it is replaced by `factory(*arguments)`.

    The worker builds the object when it is first needed, and again after a crash. It keeps one object for each factory.
    """

    factory: Callable[..., T_co]
    arguments: tuple[Any, ...] = ()
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class WorkerSetup:
    """How to prepare workers for a framework. Each framework adds one to SETUPS, so this package imports none."""

    prepare: Callable[[], None]  # Runs first in every worker, to set environment variables.
    preload: str  # A module for the fork server to import.


SETUPS: list[WorkerSetup] = []


def shared_folder() -> Path:
    """Returns the path of a temporary folder that this process shares with its workers.

    Whoever uses the folder first creates it, and the parent process removes it at exit.
    """
    global _shared_folder
    if _shared_folder is None:
        _shared_folder = Path(tempfile.gettempdir(), f"tflite_testing_shared_{uuid.uuid4().hex}").absolute()
        # Unlike atexit, this also runs in a pool's process. The low priority lets the workers end first.
        multiprocessing.util.Finalize(None, shutil.rmtree, (_shared_folder, True), exitpriority=-1)
    return _shared_folder


def start(connection: Connection, folder: str, shared: Path, python: Path | None, setups: list[WorkerSetup]) -> None:
    """Sets up a newly forked worker, and serves calls from its parent.

    If `python` is given, that interpreter replaces this process, and imports this library from links in `folder`.
    """
    global _shared_folder
    for setup in setups:
        setup.prepare()
    parent_sentinel = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    if python is None:
        _shared_folder = shared
        return serve(connection, folder, parent_sentinel)
    for descriptor in (connection.fileno(), parent_sentinel):
        os.set_inheritable(descriptor, True)
    call = f"serve(Connection({connection.fileno()}), {folder!a}, {parent_sentinel})"
    # This same Python must find what it finds here, which may include PYTHONPATH and the user's own packages.
    path = ascii([folder, *filter(None, sys.path)]) if python == Path(sys.executable) else f"[{folder!a}, *sys.path]"
    program = f"import sys; sys.path[:] = {path}; from {__name__} import Connection, serve; {call}"
    os.execv(python.absolute(), [str(python.absolute()), "-I", "-B", "-c", program])


def serve(connection: Connection, folder: str, parent_sentinel: int) -> None:
    """Executes the calls that arrive on `connection`, until the parent exits and so closes `parent_sentinel`.

    The worker's log and temporary files go in `folder`.
    """
    for from_terminal in (signal.SIGINT, signal.SIGHUP):  # The parent gets these too, and stops its workers.
        signal.signal(from_terminal, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
    faulthandler.disable()  # The parent reports a crash.
    threading.Thread(target=_exit_with_parent, args=(parent_sentinel,), daemon=True).start()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    held: dict[Any, tuple[str, Any]] = {}  # The token and the object of each WorkerObject, by factory.

    def answer(succeeded: bool, value: Any) -> None:
        messages.send(connection, (succeeded, value, [token for token, _ in held.values()]))

    with open(Path(folder, LOG_NAME), "a", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = log
        while True:
            next_part = messages.receive(connection)
            try:
                os.chdir(next_part())  # First, since unpickling a model opens its file.
                function, arguments = next_part()
                result = function(*(_resolve(argument, held) for argument in arguments))
                for value in result if isinstance(result, Generator) else [result]:
                    answer(True, value)
                result = value = None
            except (RequestError, ModelError, Crash, OSError, MemoryError) as error:
                answer(False, MemoryError(str(error)) if isinstance(error, MemoryError) else error)
            except SystemExit as exit:
                answer(False, sys_exit_error(exit))
            except Exception:
                answer(False, WorkerError(traceback.format_exc()))


def _resolve(argument: Any, held: dict[Any, tuple[str, Any]]) -> Any:
    """Returns the object behind a WorkerObject, building it unless it is in `held`. Other arguments pass through."""
    if not isinstance(argument, WorkerObject):
        return argument
    if argument.factory not in held or held[argument.factory][0] != argument.token:
        held.pop(argument.factory, None)
        arguments = [_resolve(inner, held) for inner in argument.arguments]
        held[argument.factory] = argument.token, argument.factory(*arguments)
    return held[argument.factory][1]


def _exit_with_parent(parent_sentinel: int) -> None:
    select.select([parent_sentinel], [], [])
    os._exit(1)
