"""Runs native code in a child process, so that a crash or a hang becomes an exception in the parent."""

import contextlib
import dataclasses
import importlib.util
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from tflite_testing._core.errors import Crash, RequestError, describe_exit
from tflite_testing._workers import messages
from tflite_testing._workers.child import INTERRUPTS, LOG_NAME, SETUPS, WorkerObject, shared_folder, start

T = TypeVar("T")

DEFAULT_TIMEOUT = 3600.0
_LONGEST_SOCKET_FOLDER = 70  # A socket's full path is limited to 104 bytes.
# Another runtime's environment may lack these, or have a schema too old to know a new op. All are pure Python.
_LENT_MODULES = {
    "tflite_testing": "tflite_testing",
    "flatbuffers": "flatbuffers",
    "ai_edge_litert.schema_py_generated": "_lent_tflite_schema.py",
}


class Worker(contextlib.AbstractContextManager["Worker"]):
    """A child process that runs functions for this process. It starts at first use, and restarts after a crash.

    Functions, arguments and results must be picklable. RequestError, ModelError, Crash, OSError and MemoryError are
    raised again in the parent, and any other exception becomes a WorkerError.
    """

    def __init__(self, *, python: Path | None = None, share_tensorflow: bool = False, echo_logs: bool = False) -> None:
        """Creates a worker without starting its process.

        `python` is the interpreter of another environment. With `share_tensorflow`, workers come from the fork server,
        so that they share one import of TensorFlow. `echo_logs` copies the worker's output to standard error.
        """
        self._python = python
        self._share_tensorflow = share_tensorflow
        self._echo_logs = echo_logs
        self._process: Any = None
        self._connection: Any = None
        self._folder: Path | None = None
        self._log_start = 0
        self._held_tokens: list[str] = []
        self._answers_due = 0

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        """Whether the child process has started and not stopped. A crash loses all of its WorkerObjects."""
        return self._process is not None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float = DEFAULT_TIMEOUT) -> T:
        """Runs `function(*arguments)` in the child, and returns the result. Raises Crash if the child dies or hangs."""
        self.submit(function, *arguments)
        return self.result(timeout)

    def submit(self, function: Callable[..., Any], *arguments: Any, answers: int = 1) -> None:
        """Starts `function(*arguments)` in the child without waiting for it.

        Call `result` before the next `submit`. For a generator, `answers` is the number of values that it yields, and
        each takes one call of `result`.
        """
        # Restart if an interrupted call still has a result pending, or if the child was killed while idle.
        if self._process is not None and (self._answers_due or self._connection.poll()):
            self._stop()
        if self._process is None:
            self._start()
        assert self._folder is not None
        self._log_start, self._answers_due = (self._folder / LOG_NAME).stat().st_size, answers
        request = function, [self._without_held_arguments(argument) for argument in arguments]
        with contextlib.suppress(ConnectionError):  # `result` reports how the child died.
            messages.send(self._connection, os.getcwd(), request)

    def result(self, timeout: float, waited: float = 0) -> Any:
        """Returns the next result of the submitted call, waiting at most `timeout - waited` seconds for it."""
        try:
            if not self._connection.poll(max(timeout - waited, 0)):
                self._stop()
                raise Crash(f"gave no answer in {timeout:g} seconds", timed_out=True)
            succeeded, value, self._held_tokens = messages.receive(self._connection)()
            self._answers_due = self._answers_due - 1 if succeeded else 0
        except (EOFError, ConnectionError):
            raise describe_exit(self._stop(grace_seconds=5)) from None
        finally:
            if self._echo_logs and not (self.alive and self._answers_due):
                sys.stderr.write(self.log())
        if not succeeded:
            raise value
        return value

    def log(self) -> str:
        """Returns what the child has printed since the last call began, including output from native code."""
        if self._folder is None:
            return ""
        with (self._folder / LOG_NAME).open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def fileno(self) -> int:
        """Returns the connection's descriptor, so that `multiprocessing.connection.wait` can watch several workers."""
        return self._connection.fileno()

    def close(self) -> None:
        if self._process is not None:
            self._stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _without_held_arguments(self, argument: Any) -> Any:
        """Drops the arguments of a WorkerObject that the child has already built, since they may be a whole model."""
        if not isinstance(argument, WorkerObject):
            return argument
        arguments = (
            () if argument.token in self._held_tokens else tuple(map(self._without_held_arguments, argument.arguments))
        )
        return dataclasses.replace(argument, arguments=arguments)

    def _start(self) -> None:
        if self._python is not None and not os.access(self._python, os.X_OK):
            raise RequestError(f"Cannot start the Python interpreter {self._python}: it is not an executable file.")
        if self._folder is None:
            # The child's log and temporary files, which a killed child cannot remove itself.
            self._folder = Path(tempfile.mkdtemp(prefix="tflite_testing_"))
            (self._folder / LOG_NAME).touch()
            if self._python is not None:
                _lend_modules(self._folder)
        self._connection, child_end = multiprocessing.Pipe()
        with child_end:
            # A fork is the fastest start, but hangs once TensorFlow has run anything in this process.
            context: Any = multiprocessing.get_context("fork")
            may_hang = self._share_tensorflow or "tensorflow" in sys.modules or sys.platform == "darwin"
            if may_hang and self._python is None:
                context = _fork_server()
            arguments = child_end, str(self._folder), shared_folder(), self._python, SETUPS
            process = context.Process(target=start, args=arguments, daemon=True)
            # An interrupt in the middle of a fork would leave a child that nobody stops.
            blocked = INTERRUPTS if context.get_start_method() == "fork" else ()
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
            # A fork server's child would run the caller's script again.
            script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            # multiprocessing forbids a daemon to have children, to avoid orphans. Our workers end with their parent.
            parent = multiprocessing.current_process()
            was_daemon, parent.daemon = parent.daemon, False
            try:
                process.start()
                self._process = process
            finally:
                parent.daemon = was_daemon
                sys.modules["__main__"] = script
                signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def _stop(self, grace_seconds: float = 0) -> int:
        """Kills the child, after giving it `grace_seconds` to exit by itself, and returns its exit code."""
        process, self._process, self._held_tokens = self._process, None, []
        if grace_seconds:
            process.join(grace_seconds)
        process.kill()
        process.join()
        self._connection.close()
        return process.exitcode


def _fork_server() -> Any:
    """Returns multiprocessing's fork server context, set up to preload the frameworks and this library.

    It is worth the workarounds here and in `_start`. In CPU time, a worker from it is ready for LiteRT in 0.01 s and
    for TensorFlow in 0.07 s. A new Python takes 0.7 s and 4 s, for every job of a pool and after every crash.
    """
    original = tempfile.gettempdir()
    tempfile.tempdir = original if len(os.fsencode(original)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    try:
        multiprocessing.util.get_temp_dir()  # Made once, for the server's socket.
    finally:
        tempfile.tempdir = original
    # Each worker would otherwise import these again, which takes 0.12 s.
    in_use = [name for name in sys.modules if name.startswith("tflite_testing._")]
    multiprocessing.set_forkserver_preload([*(setup.preload for setup in SETUPS), *in_use])
    return multiprocessing.get_context("forkserver")


def _lend_modules(folder: Path) -> None:
    """Links the modules in _LENT_MODULES into `folder`, so that another environment's Python can import them."""
    for module, link_name in _LENT_MODULES.items():
        spec: Any = importlib.util.find_spec(module)
        origin = Path(spec.origin).absolute()
        (folder / link_name).symlink_to(origin.parent if origin.stem == "__init__" else origin)
