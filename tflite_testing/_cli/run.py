"""usage: tflite-testing run [ARCHIVE or DIR ...] [FLAGS]

Runs every case of archives of op tests, which `generate` or TensorFlow's generate_examples wrote.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import caller_path, write_bytes
from tflite_testing._base.modes import BUILTIN, XNNPACK
from tflite_testing._base.options import DeviceOptions
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._optests.archive.variants import split_stem
from tflite_testing._optests.failures import CaseFailure, describe
from tflite_testing._optests.run.case_filter import CaseFilter
from tflite_testing._process.pool import Workers, job_count
from tflite_testing._report.junit import JunitCase, junit_xml

if TYPE_CHECKING:
    from tflite_testing._optests.run.runner import CaseVerdict


def define_flags(flags: FlagValues) -> None:
    flag_tools.repeated(flags, "zip_file_path", "An archive to run, or a folder of them.")
    flag_tools.boolean(
        flags, "use_xnnpack", "Run under XNNPACK. Default: only the archives named *_xnnpack.zip.", default=None
    )
    flag_tools.boolean(
        flags, "ignore_known_bugs", "Pass a known failure while it fails. --noignore_known_bugs shows each.", True
    )
    flag_tools.string(flags, "filter", "Run the cases whose label holds this text (* is any), or regular expression.")
    flag_tools.integer(flags, "jobs", "The number of worker processes. Default: one for each core, and one in Bazel.")
    flag_tools.boolean(flags, "all_failures", "List every failed case, not the first few of a kind.")
    option_flags.define(flags, DeviceOptions)


def run(flags: FlagValues, arguments: list[str]) -> int:
    paths = _archives([*flag_tools.paths(flags, "zip_file_path"), *map(caller_path, arguments)])
    selection = CaseFilter.from_environment(flags.filter)
    options = option_flags.read(flags, DeviceOptions)
    if options.delegate is not None and flags.use_xnnpack is not None:
        raise RequestError("--use_xnnpack and --delegate both say where to run. Keep one.")

    from tflite_testing._devices.table import find_devices
    from tflite_testing._optests.run.runner import Runner

    archives = {path: find_devices(options, [_default_device(flags, path)])[0] for path in paths}
    runner = Runner(archives, selection, flags.ignore_known_bugs)
    junit_path = os.environ.get("XML_OUTPUT_FILE")
    totals, cases = _Totals(), []
    # Bazel fills the cores with other tests.
    jobs = 1 if flags.jobs is None and "TEST_SRCDIR" in os.environ else job_count(flags.jobs)
    with Workers(echo_logs=flags.verbose) as workers:
        for verdict in runner.verdicts(workers.pool(jobs, options.runtime_python), options.run_timeout):
            totals.add(verdict)
            if junit_path:
                cases.append(_junit_case(verdict))
    if junit_path:
        write_bytes(Path(junit_path), junit_xml(paths[0].stem if len(paths) == 1 else "op tests", cases))
    print(describe(totals.failures, flags.all_failures), end="")
    print(totals.summary(paths, runner.unconverted))
    return 1 if totals.failures else 0


def _archives(given: list[Path]) -> list[Path]:
    if not given:
        raise RequestError("Name an archive: --zip_file_path=add.zip. `tflite-testing generate` writes them.")
    paths = []
    for path in given:
        found = sorted(path.glob("*.zip")) if path.is_dir() else [path]
        if not found:
            raise RequestError(f"The folder {path} holds no .zip archive. `tflite-testing generate` writes them.")
        paths += found
    return list(dict.fromkeys(paths))


def _default_device(flags: FlagValues, path: Path) -> str:
    use_xnnpack = path.stem.endswith(f"_{XNNPACK}") if flags.use_xnnpack is None else flags.use_xnnpack
    return XNNPACK if use_xnnpack else BUILTIN


def _junit_case(verdict: "CaseVerdict") -> JunitCase:
    failure = f"{verdict.symptom}: {verdict.text}" if verdict.symptom else None
    output = f"Known failure: {verdict.known}\n{verdict.text}" if verdict.known else ""
    return JunitCase(verdict.entry.label, verdict.archive.stem, failure=failure, output=output)


@dataclass
class _Totals:
    """What really ran."""

    cases: int = 0
    known: int = 0
    failures: list[CaseFailure] = field(default_factory=list)
    runtime: str = ""
    builtin_ops: int | None = None
    device: str | None = None  # The title of the other one that ran, if any did.
    device_ops: int = 0
    delegated_ops: int = 0
    on_tensorflow: set[str] = field(default_factory=set)

    def add(self, verdict: "CaseVerdict") -> None:
        facts = verdict.outcome.facts
        self.cases += 1
        self.known += verdict.known is not None
        self.runtime = facts.runtime
        if verdict.device.name == BUILTIN:
            self.builtin_ops = (self.builtin_ops or 0) + facts.total_ops
        else:
            self.device, self.device_ops = verdict.device.title, self.device_ops + facts.total_ops
        self.delegated_ops += facts.delegated_ops
        self.on_tensorflow.update(facts.flex_ops, facts.host_custom_ops)
        if verdict.symptom:
            stem, label = verdict.archive.stem, verdict.entry.label
            key = label.removeprefix(f"{stem}_")
            self.failures.append(CaseFailure(split_stem(stem)[0], stem, key, verdict.symptom, verdict.text, label))

    def summary(self, paths: list[Path], unconverted: int) -> str:
        what = paths[0].name if len(paths) == 1 else f"{len(paths)} archives"
        if not self.cases:
            return f"SKIPPED {what}: every case is in another shard."
        failed = len(self.failures)
        counts = [f"{self.cases - failed - self.known} of {self.cases} cases passed"]
        counts += [
            f"{count} {words}" for count, words in ((failed, "failed"), (self.known, "failed as known")) if count
        ]
        word = "FAIL" if failed else "PASS" if self.cases > self.known else "ONLY KNOWN FAILURES in"
        lines = [f"{word} {what}: {', '.join(counts)}, on {self.runtime}."]
        if self.builtin_ops is not None:
            lines.append(f"{self.builtin_ops} ops ran without a delegate.")
        if self.device:
            lines.append(f"{self.device} took {self.delegated_ops} of {self.device_ops} ops.")
        if self.on_tensorflow:
            lines.append(f"Flex and custom ops that ran on TensorFlow: {', '.join(sorted(self.on_tensorflow))}.")
        if unconverted:
            lines.append(f"{unconverted} more cases did not convert, and so did not run. report.html has their errors.")
        return "\n  ".join(lines)
