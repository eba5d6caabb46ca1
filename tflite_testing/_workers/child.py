"""What runs inside a worker: it takes calls from its parent, and holds objects for it.

A temporary folder that a process shares with its workers.
"""

import faulthandler
import multiprocessing
import multiprocessing.util
import os
import pathlib
import pickle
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

from tflite_testing._core.errors import Crash, ModelError, RequestError, exited

_folder: Path | None = None


def shared_folder() -> Path:
    """Returns the folder's path. Its first user creates it, and the parent process removes it at exit."""
    global _folder
    if _folder is None:
        _folder = Path(tempfile.gettempdir(), f"tflite_testing_shared_{uuid.uuid4().hex}").absolute()
        # Unlike atexit, this also runs in a pool's process. The low priority lets the workers end first.
        multiprocessing.util.Finalize(None, shutil.rmtree, (_folder, True), exitpriority=-1)
    return _folder


def use_shared_folder(folder: Path) -> None:
    """Makes a worker use its parent's folder."""
    global _folder
    _folder = folder


T_co = TypeVar("T_co", covariant=True)

LOG_NAME = "worker.log"
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Python 3.13 pickles a path by this module's name, and the other end of the pipe may be a Python that lacks it.
sys.modules.setdefault("pathlib._local", pathlib)


class WorkerError(Exception):
    """An unforeseen exception in the child. The message is its traceback."""


@dataclass(frozen=True)
class WorkerObject(Generic[T_co]):
    """An object that lives in a worker. As an argument of a call, it stands for `factory(*arguments)`.

    The worker makes it when it is first needed, and again after a crash. It holds one object for each factory.
    """

    factory: Callable[..., T_co]
    arguments: tuple[Any, ...] = ()
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class WorkerSetup:
    """What a framework asks of workers. It adds this to SETUPS, so that this package needs to know no framework."""

    prepare: Callable[[], None]  # Runs first in every worker, to set environment variables.
    preload: str  # A module for the fork server to import.


SETUPS: list[WorkerSetup] = []


def start(connection: Connection, folder: str, shared: Path, python: Path | None, setups: list[WorkerSetup]) -> None:
    """Runs in a new fork. Another environment's `python` takes its place, and finds this library in the folder."""
    for setup in setups:
        setup.prepare()
    lifeline = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    if python is None:
        use_shared_folder(shared)
        return serve(connection, folder, lifeline)
    for descriptor in (connection.fileno(), lifeline):
        os.set_inheritable(descriptor, True)
    call = f"serve(Connection({connection.fileno()}), {folder!a}, {lifeline})"
    program = f"import sys; sys.path.insert(0, {folder!a}); from {__name__} import Connection, serve; {call}"
    os.execv(python.absolute(), [str(python.absolute()), "-I", "-B", "-c", program])


def serve(connection: Connection, folder: str, lifeline: int) -> None:
    """Ends when `lifeline`, a descriptor that the parent holds open, is closed."""
    for from_terminal in (signal.SIGINT, signal.SIGHUP):  # The parent gets these too, and stops its workers.
        signal.signal(from_terminal, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
    faulthandler.disable()  # The parent reports a crash.
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    held: dict[Any, tuple[str, Any]] = {}

    def answer(succeeded: bool, value: Any) -> None:
        connection.send((succeeded, value, [token for token, _ in held.values()]))

    with open(Path(folder, LOG_NAME), "a", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = log
        while True:
            request = connection.recv_bytes()
            try:
                directory, function, arguments = pickle.loads(request)
                os.chdir(directory)
                result = function(*(_resolve(argument, held) for argument in arguments))
                for value in result if isinstance(result, Generator) else [result]:
                    answer(True, value)
                result = value = None
            except (RequestError, ModelError, Crash, OSError, MemoryError) as error:
                answer(False, MemoryError(str(error)) if isinstance(error, MemoryError) else error)
            except SystemExit as exit:
                answer(False, exited(exit))
            except Exception:
                answer(False, WorkerError(traceback.format_exc()))


def _resolve(argument: Any, held: dict[Any, tuple[str, Any]]) -> Any:
    if not isinstance(argument, WorkerObject):
        return argument
    if argument.factory not in held or held[argument.factory][0] != argument.token:
        held.pop(argument.factory, None)
        held[argument.factory] = argument.token, argument.factory(*(_resolve(one, held) for one in argument.arguments))
    return held[argument.factory][1]


def _exit_with_parent(lifeline: int) -> None:
    select.select([lifeline], [], [])
    os._exit(1)
