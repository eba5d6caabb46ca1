"""usage: tflite-testing diff --model=SOURCE [--tflite_model=MODEL] [FLAGS]

Runs a TFLite model and its TensorFlow source on the same samples, and says whether they compute the same.
Exit status: 0 they do, 1 a finding about the model, 2 the request is wrong.
"""

import functools
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._cli import conversion_flags, option_flags
from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._core.test_environment import requested_junit_path
from tflite_testing._core.user_code import find_attribute
from tflite_testing._options.table import Limits, ModelOptions, SourceOptions


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, ModelTestRequest, Limits)
    conversion_flags.define(flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report.files import awaiting_verdict, write_reports

    report_dir = flag_tools.path(flags, "report_dir") or _environment_path("TEST_UNDECLARED_OUTPUTS_DIR")
    junit_path = requested_junit_path()
    with awaiting_verdict(report_dir, junit_path, [*given_samples(flags), *map(caller_path, arguments)]):
        from tflite_testing._modeltest.model_test import run_model_test
        from tflite_testing._report import terminal
        from tflite_testing._run.session import Session

        flag_tools.refuse_arguments(arguments)
        request = read_request(flags, report_dir=report_dir)
        with Session(echo_logs=flags.verbose) as session:
            result = run_model_test(request, session)
        print(terminal.render(result, request.build.test_suffix), flush=True)
        write_reports(result, report_dir, junit_path, request)
    return 0 if result.passed else ModelError.exit_status


def on_wrong_flags(error: RequestError, given: dict[str, str]) -> int:
    if (folder := given.get("--report_dir")) and not folder.startswith("--"):
        from tflite_testing._report.files import awaiting_verdict

        with awaiting_verdict(caller_path(folder), None, ()):
            raise error
    raise error


def given_samples(flags: FlagValues) -> list[Path]:
    """Returns the paths of real samples that the reports must not show."""
    from tflite_testing._report.private_samples import SAMPLE_FLAGS

    return [] if flags.report_samples else [path for name in SAMPLE_FLAGS for path in flag_tools.paths(flags, name)]


def read_request(flags: FlagValues, **others: Any) -> ModelTestRequest:
    """`others` are values that no flag gives."""
    conversion = conversion_flags.read(flags)
    others.setdefault("replay_line", functools.partial(_replay_command, flags))
    others.setdefault("shrink_line", functools.partial(_shrink_command, flags))
    if flags.compare:
        others["compare_function"] = find_attribute(flags.compare, flag_tools.paths(flags, "py_srcs"), "compare")
    if ":" in flags.metric:
        others["metric_function"] = find_attribute(flags.metric, flag_tools.paths(flags, "py_srcs"), "metric")
    others["quantized_by_mode"] = conversion.is_quantized_by_mode
    limits = option_flags.given_values(flags, Limits)
    models = option_flags.read(flags, ModelOptions, **others)
    source = others.get("source") or option_flags.read(flags, SourceOptions)
    if not models.references() and source.model is None:
        others["reference_tflite_model"] = models.tflite_model
    return option_flags.read(flags, ModelTestRequest, conversion=conversion, limits=limits, **others)


def _replay_command(flags: FlagValues, device: str, sample: Path | None) -> str:
    words = [*_program("diff", "diff_test"), *_given_for(flags, device, without=("replay", "report_dir"))]
    return shlex.join([*words, *([f"--replay={sample}"] if sample else [])])


def _shrink_command(flags: FlagValues, device: str | None) -> str:
    words = [*_program("shrink", "shrink"), *_given_for(flags, device, without=("report_dir",))]
    return shlex.join([*words, "--output_dir=reproducer"])


def _given_for(flags: FlagValues, device: str | None, without: tuple[str, ...]) -> list[str]:
    """The user's flags, for that device alone."""
    from tflite_testing._devices.table import flag_for

    if device is None:
        return flag_tools.as_given(flags, without)
    flag, without = flag_for(device), (*without, "delegate", "device", "devices")
    without += ("device_command", "device_precision") * bool(flag) + ("delegate_options",) * (flag != "delegate")
    return [*flag_tools.as_given(flags, without), *([f"--{flag}={device}"] if flag else [])]


def _environment_path(variable: str) -> Path | None:
    return Path(os.environ[variable]) if os.environ.get(variable) else None


def _program(subcommand: str, tool: str) -> list[str]:
    """The words that start a subcommand, as the user can type them."""
    if "BUILD_WORKING_DIRECTORY" in os.environ:
        return ["bazel", "run", f"@rules_tflite//tools:{tool}", "--"]
    if Path(sys.argv[0]).name == "tflite-testing":
        return ["tflite-testing" if shutil.which("tflite-testing") == sys.argv[0] else sys.argv[0], subcommand]
    return [sys.executable, "-m", "tflite_testing", subcommand]
