"""Reduces a failing model to the fewest ops and smallest shapes that fail in the same way.

usage: tflite-testing shrink [THE FLAGS OF A FAILING diff] --output_dir=FOLDER

It writes a reproducer: the reduced model with synthetic weights, a README for a bug report, and a script that needs
only the source's framework, its converter and LiteRT. If interrupted, it leaves the smallest reproducer so far.
Exit status: 0 a reproducer is written, 1 the source was saved without its weights, 2 usage error or nothing fails.
"""

import os
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._cli import diff
from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError

_NEXT_TEST = 3  # The exit status that tells `<name>.shrink` to try the macro's next test.


def define_flags(flags: FlagValues) -> None:
    diff.define_flags(flags)
    flag_tools.string(
        flags,
        "output_dir",
        "Where to write the reproducer: a new folder, or that of an earlier reproducer.",
        "reproducer",
    )
    flag_tools.string(
        flags, "test", "For <name>.shrink: the suffix of the test to shrink. Default: the first that fails."
    )


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._frameworks.table import framework_of
    from tflite_testing._frameworks.tensorflow.framework import TensorFlow
    from tflite_testing._run.session import Session
    from tflite_testing._shrink.command import shrink_test

    flag_tools.refuse_arguments(arguments)
    request = diff.read_request(flags)
    if flags.test and flags.test.strip() != request.build.test_suffix:
        if request.build.test_suffix is None:
            raise RequestError("--test is for `bazel run <name>.shrink`. Here, give the flags of the failing test.")
        return _NEXT_TEST
    folder = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), flags.output_dir.strip())
    _check_folder(folder, request)
    # A converter crash kills its worker, and the replacement should not have to import TensorFlow again.
    source = request.reference.source.model
    is_tensorflow = source is not None and isinstance(framework_of(source), TensorFlow)
    with Session(share_tensorflow=is_tensorflow, echo_logs=flags.verbose) as session:
        if shrink_test(request, session, folder):
            return 0
    if request.build.test_suffix:
        return _NEXT_TEST
    raise RequestError(
        "There is nothing to shrink: the model converts and runs, and no output has wrong values. "
        "Run diff for the full test, which also checks the model's interface and its baseline."
    )


def _check_folder(folder: Path, request: ModelTestRequest) -> None:
    """Raises RequestError if writing a reproducer to `folder` would overwrite the user's files or this run's inputs."""
    from tflite_testing._modeltest.replay import is_test_input
    from tflite_testing._shrink.reproducer import check_replaceable, own_files

    check_replaceable(folder)
    earlier = own_files(folder)
    if folder.exists() and not earlier and any(folder.iterdir()):
        raise RequestError(f"--output_dir is {folder}, which holds files of yours. Name a new folder.")
    if read := sorted(name for name in earlier if is_test_input(request, folder / name)):
        raise RequestError(f"--output_dir is {folder}, whose {read[0]} is an input of this command. Name a new folder.")
