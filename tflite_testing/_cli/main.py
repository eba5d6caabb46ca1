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
from tflite_testing._core.bazel_protocol import remove_old_junit, requested_junit_path
from tflite_testing._core.errors import MORE_MEMORY, DeviceUnavailable, Killed, ModelError, RequestError, sys_exit_error
from tflite_testing._core.prose import with_hanging_indent
from tflite_testing._options.parsing import parse_choice

SUBCOMMANDS = {
    "diff": "Compare a TFLite model with its source model.",
    "shrink": "Reduce a failing diff to a minimal reproducer for a bug report.",
    "tune": "Find the smallest or cheapest quantized model that meets your limits.",
    "llm": "Test a language model's graph, quality and bundle against its checkpoint.",
    "fuzz": "Find bugs in the converter, a runtime or a delegate with random graphs.",
    "summary": "Summarize many model tests and contracts in one table, for a pull request.",
    "convert": "Convert a TensorFlow model to TFLite.",
    "analyze": "Show what is inside a TFLite model.",
    "contract": "Check a TFLite model against limits on its ops, size, cost and signatures.",
    "generate": "Write archives of op tests.",
    "run": "Run an archive of op tests.",
}
_PRIVATE_SUBCOMMANDS = ("reference", "release")
_JUNIT_SUBCOMMANDS = ("diff", "llm", "fuzz", "contract", "run")
_HELP_WORDS = ("-h", "--help", "-help", "--helpfull")
_INTERRUPTED = 130


def main(argv: Sequence[str]) -> int:
    """Runs `tflite-testing ARGV` and returns its exit status."""
    try:
        try:
            status = _dispatch(list(argv))
        except ModelError as finding:
            print(with_hanging_indent(f"FAIL ({finding.kind}): {finding}"))
            status = finding.exit_status
        sys.stdout.flush()
        return status
    except (RequestError, DeviceUnavailable) as error:
        return _report_usage_error(str(error))
    except SystemExit as exit:
        return _report_usage_error(str(sys_exit_error(exit)))
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _report_usage_error(
            f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
        )
    except MemoryError as error:
        return _report_usage_error(str(error) if isinstance(error, Killed) else f"Out of memory. {MORE_MEMORY}")
    except KeyboardInterrupt:
        _print_to_stderr("Interrupted.")
        return _INTERRUPTED
    except Exception:
        # Python would exit with status 1, which means that the model failed.
        sys.excepthook(*sys.exc_info())
        _print_to_stderr("This is a bug in rules_tflite, and says nothing about the model.")
        return os.EX_SOFTWARE


def run_program(*subcommand: str) -> NoReturn:
    """Sets up the process, runs the command line in `sys.argv`, and exits with its status.

    A Bazel tool passes its `subcommand`. The console script passes none, so the first argument names it.
    """
    # Bazel ends an action with SIGTERM. Treating it as an interrupt removes partial files and stops the workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if scratch := os.environ.get("TEST_TMPDIR"):
        os.environ["TMPDIR"] = scratch
    # Nothing here multiplies matrices in NumPy, and starting its threads is a noticeable part of a short test.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would get its descriptor.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Bazel fails a test that leaves this file behind, which catches native or user code that exits the process early.
    premature_exit_file = os.environ.pop("TEST_PREMATURE_EXIT_FILE", None)
    if premature_exit_file:
        open(premature_exit_file, "wb").close()
    status = main([*subcommand, *sys.argv[1:]])
    if premature_exit_file:
        os.remove(premature_exit_file)
    for stream in (sys.stdout, sys.stderr):  # Python would try to flush a broken one again, and exit 120.
        with contextlib.suppress(OSError):
            stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # Garbage collection at exit takes a seventh of a short test. Only user code needs it, to flush a file left open.
    if not user_code.imported:
        gc.freeze()
    sys.exit(status)


def _print_to_stderr(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def _report_usage_error(message: str) -> int:
    _print_to_stderr(with_hanging_indent(f"error: {message}"))
    return RequestError.exit_status


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise RequestError(f"Name a subcommand.\n\n{_usage()}")
    name, *rest = argv
    if name in _JUNIT_SUBCOMMANDS:  # An earlier run's file must not be mistaken for this run's result.
        remove_old_junit(requested_junit_path())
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
        # A build action records the error for its tests to report, and a test withdraws its previous report.
        if hasattr(command, "on_usage_error"):
            return command.on_usage_error(error, _guess_flag_values(rest))
        raise
    return command.run(flags, arguments)


def _guess_flag_values(words: list[str]) -> dict[str, str]:
    """Maps each `--flag` of a command line that does not parse to the text after its `=`, or to the next word."""
    return dict(itertools.pairwise(words)) | dict(word.split("=", 1) for word in words if "=" in word)


def _usage() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in SUBCOMMANDS.items())
    return (
        f"usage: tflite-testing SUBCOMMAND [FLAGS]\n\n{rows}\n\n"
        "`tflite-testing SUBCOMMAND --help` lists a subcommand's flags.\n"
        "Exit status: 0 success, 1 the model failed, 2 usage error."
    )
