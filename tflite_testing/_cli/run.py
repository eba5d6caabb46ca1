"""Runs every case in op test archives, as written by `generate` or by TensorFlow's generate_examples.

usage: tflite-testing run [ARCHIVE or DIR ...] [FLAGS]
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._core.bazel_protocol import requested_junit_path, write_junit
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._optests.failures import describe
from tflite_testing._optests.run.runner import FORMS, CaseFilter
from tflite_testing._options.conversion import BUILTIN, XNNPACK
from tflite_testing._options.table import DeviceOptions
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._workers.pool import Workers, jobs_for_a_test

if TYPE_CHECKING:
    from tflite_testing._devices.protocol import Device
    from tflite_testing._optests.run.verdicts import CaseVerdict


def define_flags(flags: FlagValues) -> None:
    flag_tools.repeated(flags, "zip_file_path", "An archive to run, or a folder of them.")
    flag_tools.boolean(
        flags, "use_xnnpack", "Run under XNNPACK. Default: only the archives named *_xnnpack.zip.", default=None
    )
    flag_tools.boolean(
        flags,
        "ignore_known_bugs",
        "Accept known failures as long as they still fail. --noignore_known_bugs reports each one.",
        True,
    )
    flag_tools.string(
        flags, "filter", "Run only cases whose label contains this text (* is a wildcard) or matches this regex."
    )
    flag_tools.string(flags, "forms", f"Run only the cases of these forms: any of {', '.join(FORMS)}.")
    flag_tools.integer(flags, "jobs", "The number of worker processes. Default: one per core, or 1 in a Bazel test.")
    flag_tools.boolean(
        flags, "all_failures", "List every failed or unsupported case. Default: the first few of each kind."
    )
    option_flags.define(flags, DeviceOptions)
    flag_tools.accept_without_effect(flags, values=("unzip_binary_path",))


def run(flags: FlagValues, arguments: list[str]) -> int:
    paths = _find_archives([*flag_tools.paths(flags, "zip_file_path"), *map(caller_path, arguments)])
    selection = CaseFilter.from_environment(flags.filter, flags.forms)
    options = option_flags.read(flags, DeviceOptions)
    if options.delegate is not None and flags.use_xnnpack is not None:
        raise RequestError("--use_xnnpack and --delegate both say where to run. Keep one.")

    from tflite_testing._optests.run.runner import ArchiveRunner
    from tflite_testing._optests.run.verdicts import Totals

    device_runs = _device_runs(flags, options, paths)
    junit_path = requested_junit_path()
    cases, summaries, is_failing = [], [], False
    jobs = jobs_for_a_test(flags.jobs)
    for device_name, archives in device_runs:
        runner, totals = ArchiveRunner(archives, selection, flags.ignore_known_bugs), Totals(device_name)
        with Workers(echo_logs=flags.verbose) as workers:
            pool = workers.pool(jobs, None if device_name else options.runtime_python)
            for verdict in runner.verdicts(pool):
                totals.add(verdict)
                if junit_path:
                    cases.append(_junit_case(verdict))
            if totals.is_vacuous and selection.shard_count > 1:
                totals.ran_in_another_shard = runner.runs_in_any_shard(pool)
        subject = next(iter(archives)).name if len(archives) == 1 else f"{len(archives)} archives"
        print(describe(totals.failures, flags.all_failures), end="")
        summaries.append(totals.summary(subject, runner.unconverted, flags.all_failures))
        if totals.is_vacuous:
            cases.append(JunitCase(f"any case runs on {device_name}", failure="vacuous: Every case is unsupported."))
        is_failing |= totals.is_failing
    if junit_path:
        write_junit(junit_path, junit_xml(paths[0].stem if len(paths) == 1 else "op tests", cases))
    print("\n".join(summaries))
    return int(is_failing)


def _device_runs(
    flags: FlagValues, options: DeviceOptions, paths: list[Path]
) -> list[tuple[str, dict[Path, "Device"]]]:
    """Returns pairs of a device name and the device for each archive. The host comes first, with the name ""."""
    from tflite_testing._devices.table import find_devices

    if flags.use_xnnpack is not None:
        options = replace(options, delegate=XNNPACK if flags.use_xnnpack else BUILTIN)
    found = {path: find_devices(options, [XNNPACK if _is_for_xnnpack(path) else BUILTIN]) for path in paths}
    on_host = {path: device for path in paths for device in found[path] if device.on_host}
    device_runs = [("", on_host)] if on_host else []
    for device in found[paths[0]]:
        if not device.on_host:
            device.set_up()
            device_runs.append((device.name, dict.fromkeys(_without_xnnpack_duplicates(paths), device)))
    return device_runs


def _find_archives(given: list[Path]) -> list[Path]:
    """Returns the archives at the given paths, each once. A folder stands for the .zip files in it."""
    if not given:
        raise RequestError("Name an archive: --zip_file_path=add.zip. `tflite-testing generate` writes them.")
    paths = []
    for path in given:
        found = sorted(path.glob("*.zip")) if path.is_dir() else [path]
        if not found:
            raise RequestError(f"The folder {path} holds no .zip archive. `tflite-testing generate` writes them.")
        paths += found
    return list(dict.fromkeys(paths))


def _without_xnnpack_duplicates(paths: list[Path]) -> list[Path]:
    """Drops each XNNPACK archive whose plain archive is listed too, since both have the same cases."""
    given = set(paths)
    return [path for path in paths if not _is_for_xnnpack(path) or _plain_archive(path) not in given]


def _is_for_xnnpack(path: Path) -> bool:
    return path.stem.endswith(f"_{XNNPACK}")


def _plain_archive(path: Path) -> Path:
    return path.with_name(path.stem.removesuffix(f"_{XNNPACK}") + path.suffix)


def _junit_case(verdict: "CaseVerdict") -> JunitCase:
    failure = f"{verdict.symptom}: {verdict.text}" if verdict.symptom else None
    output = f"Known failure: {verdict.known}\n{verdict.text}" if verdict.known else ""
    group = verdict.archive.stem + ("" if verdict.device.on_host else f".{verdict.device.name}")
    return JunitCase(verdict.entry.label, group, failure=failure, skipped=verdict.refusal, output=output)
