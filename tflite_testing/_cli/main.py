"""Picks the subcommand, parses its flags, and turns its errors into exit statuses."""

import contextlib
import gc
import importlib
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tflite_testing import __version__
from tflite_testing._core import user_code
from tflite_testing._core.errors import MORE_MEMORY, DeviceUnavailable, Killed, ModelError, RequestError, exited
from tflite_testing._core.prose import hanging
from tflite_testing._core.test_environment import requested_junit_path, withdraw_junit
from tflite_testing._options.parsing import parse_choice

SUBCOMMANDS = {
    "diff": "Compare a TFLite model with its TensorFlow source.",
    "shrink": "Turn a red diff into a tiny reproducer, for a bug report.",
    "tune": "Find the smallest quantized model that meets your limits.",
    "fuzz": "Find faults of the converter, a runtime or a delegate with random graphs.",
    "summary": "Put many model tests' reports in one table, for a pull request.",
    "convert": "Convert a TensorFlow model to TFLite.",
    "analyze": "Show what is inside a TFLite model.",
    "contract": "Hold a TFLite model to limits on its ops, size and signatures.",
    "generate": "Write archives of op tests.",
    "run": "Run an archive of op tests.",
}
_PRIVATE_SUBCOMMANDS = ("reference",)
_WRITE_JUNIT = ("diff", "fuzz", "contract", "run")
_HELP_WORDS = ("-h", "--help", "-help", "--helpfull")
_INTERRUPTED = 130


def main(argv: Sequence[str]) -> int:
    """Runs `tflite-testing ARGV` and gives its exit status."""
    try:
        try:
            status = _dispatch(list(argv))
        except ModelError as finding:
            print(hanging(f"FAIL ({finding.kind}): {finding}"))
            status = finding.exit_status
        sys.stdout.flush()
        return status
    except (RequestError, DeviceUnavailable) as error:
        return _refuse(str(error))
    except SystemExit as exit:
        return _refuse(str(exited(exit)))
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _refuse(f"{where}{error.strerror or error}. Check the path, its permissions and the free space.")
    except MemoryError as error:
        return _refuse(str(error) if isinstance(error, Killed) else f"Out of memory. {MORE_MEMORY}")
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return _INTERRUPTED
    except Exception:
        # Python's own status for this is 1, which would blame the model.
        sys.excepthook(*sys.exc_info())
        _complain("This is a fault in rules_tflite, and says nothing about the model.")
        return os.EX_SOFTWARE


def run_program(*subcommand: str) -> NoReturn:
    """The entry point of a process. A Bazel tool names its subcommand; the console script reads it."""
    # Bazel ends an action with SIGTERM. As an interrupt, it still removes partial files and stops the workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if scratch := os.environ.get("TEST_TMPDIR"):
        os.environ["TMPDIR"] = scratch
    # Nothing here multiplies matrices in NumPy, and starting its threads is a good part of a short test.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would get its descriptor.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Bazel fails a test that leaves this file behind, as one does whose native or Python code ends the process.
    unfinished = os.environ.pop("TEST_PREMATURE_EXIT_FILE", None)
    if unfinished:
        open(unfinished, "wb").close()
    status = main([*subcommand, *sys.argv[1:]])
    if unfinished:
        os.remove(unfinished)
    for stream in (sys.stdout, sys.stderr):  # Python would try to flush a broken one again, and exit 120.
        with contextlib.suppress(OSError):
            stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # The collection at exit is a seventh of a short test. Only users' code may need it, to write a file left open.
    if not user_code.imported:
        gc.freeze()
    sys.exit(status)


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def _refuse(message: str) -> int:
    _complain(hanging(f"error: {message}"))
    return RequestError.exit_status


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise RequestError(f"Name a subcommand.\n\n{_usage()}")
    name, *rest = argv
    if name in _WRITE_JUNIT:  # An earlier run's file must not stand for this one.
        withdraw_junit(requested_junit_path())
    if name in (*_HELP_WORDS, "help", "--version"):
        print(f"tflite-testing {__version__}" if name == "--version" else _usage())
        return 0
    if name not in _PRIVATE_SUBCOMMANDS:
        parse_choice(name, SUBCOMMANDS, "There is no subcommand")

    from tflite_testing._cli import flags as flag_tools

    command = importlib.import_module(f"tflite_testing._cli.{name}")
    flags = flag_tools.new_flags()
    command.define_flags(flags)
    if any(word in _HELP_WORDS for word in rest):
        print(f"{command.__doc__.strip()}\n\n{flag_tools.describe(flags)}")  # type: ignore[union-attr]
        return 0
    try:
        arguments = flag_tools.parse(flags, rest)
    except RequestError as error:
        # A build action records a wrong flag for its tests to report, and a test withdraws its last report.
        if hasattr(command, "on_wrong_flags"):
            return command.on_wrong_flags(error, _loosely(rest))
        raise
    return command.run(flags, arguments)


def _loosely(words: list[str]) -> dict[str, str]:
    """By flag, what follows its equals sign, or else the next word."""
    return dict(itertools.pairwise(words)) | dict(word.split("=", 1) for word in words if "=" in word)


def _usage() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in SUBCOMMANDS.items())
    return (
        f"usage: tflite-testing SUBCOMMAND [FLAGS]\n\n{rows}\n\n"
        "`tflite-testing SUBCOMMAND --help` lists a subcommand's flags.\n"
        "Exit status: 0 it holds, 1 a finding about the model, 2 the request is wrong."
    )
