"""Runs a TFLite model and its source model on the same samples, and checks that their outputs match.

usage: tflite-testing diff --model=SOURCE [--tflite_model=MODEL] [FLAGS]

Exit status: 0 the test passes, 1 the test fails, 2 usage error.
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
from tflite_testing._core.bazel_protocol import requested_junit_path
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._core.user_code import find_attribute
from tflite_testing._options.table import Limits, ModelOptions, SourceOptions


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, ModelTestRequest, Limits)
    conversion_flags.define(flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report.files import awaiting_verdict, write_reports

    report_dir = flag_tools.path(flags, "report_dir") or _environment_path("TEST_UNDECLARED_OUTPUTS_DIR")
    junit_path = requested_junit_path()
    with awaiting_verdict(report_dir, junit_path, [*_private_sample_paths(flags), *map(caller_path, arguments)]):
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


def on_usage_error(error: RequestError, given: dict[str, str]) -> int:
    """Raises a flag error, after withdrawing any earlier run's report from --report_dir."""
    if (folder := given.get("--report_dir")) and not folder.startswith("--"):
        from tflite_testing._report.files import awaiting_verdict

        with awaiting_verdict(caller_path(folder), None, ()):
            raise error
    raise error


def _private_sample_paths(flags: FlagValues) -> list[Path]:
    """Returns the paths of the user's samples, which the reports must not show without --report_samples."""
    from tflite_testing._report.private_samples import SAMPLE_FLAGS

    return [] if flags.report_samples else [path for name in SAMPLE_FLAGS for path in flag_tools.paths(flags, name)]


def read_request(flags: FlagValues, **overrides: Any) -> ModelTestRequest:
    """Returns the model test that the parsed flags describe. `overrides` sets request fields directly, by name."""
    conversion = conversion_flags.read(flags)
    overrides.setdefault("replay_line", functools.partial(_replay_command, flags))
    overrides.setdefault("shrink_line", functools.partial(_shrink_command, flags))
    if flags.compare:
        overrides["compare_function"] = find_attribute(flags.compare, flag_tools.paths(flags, "py_srcs"), "compare")
    if ":" in flags.metric:
        overrides["metric_function"] = find_attribute(flags.metric, flag_tools.paths(flags, "py_srcs"), "metric")
    overrides["quantized_by_mode"] = conversion.is_quantized_by_mode
    limits = option_flags.given_values(flags, Limits)
    models = option_flags.read(flags, ModelOptions, **overrides)
    source = overrides.get("source") or option_flags.read(flags, SourceOptions)
    if not models.references() and source.model is None:
        overrides["reference_tflite_model"] = models.tflite_model
    return option_flags.read(flags, ModelTestRequest, conversion=conversion, limits=limits, **overrides)


def _replay_command(flags: FlagValues, device: str, sample: Path | None) -> str:
    words = [*_command_prefix("diff", "diff_test"), *_flags_for_device(flags, device, without=("replay", "report_dir"))]
    return shlex.join([*words, *([f"--replay={sample}"] if sample else [])])


def _shrink_command(flags: FlagValues, device: str | None) -> str:
    words = [*_command_prefix("shrink", "shrink"), *_flags_for_device(flags, device, without=("report_dir",))]
    return shlex.join([*words, "--output_dir=reproducer"])


def _flags_for_device(flags: FlagValues, device: str | None, without: tuple[str, ...]) -> list[str]:
    """Returns the user's flags except `without`, changed to run only on `device` if one is named."""
    from tflite_testing._devices.table import flag_for

    if device is None:
        return flag_tools.as_given(flags, without)
    flag, without = flag_for(device), (*without, "delegate", "device", "devices")
    if flag:
        without += ("device_command", "device_precision")
    if flag != "delegate":
        without += ("delegate_options",)
    return [*flag_tools.as_given(flags, without), *([f"--{flag}={device}"] if flag else [])]


def _environment_path(variable: str) -> Path | None:
    return Path(os.environ[variable]) if os.environ.get(variable) else None


def _command_prefix(subcommand: str, tool: str) -> list[str]:
    """Returns the command that starts a subcommand in the way that this process was started: Bazel, script or -m."""
    if "BUILD_WORKING_DIRECTORY" in os.environ:
        return ["bazel", "run", f"@rules_tflite//tools:{tool}", "--"]
    if Path(sys.argv[0]).name == "tflite-testing":
        return ["tflite-testing" if shutil.which("tflite-testing") == sys.argv[0] else sys.argv[0], subcommand]
    return [sys.executable, "-m", "tflite_testing", subcommand]
