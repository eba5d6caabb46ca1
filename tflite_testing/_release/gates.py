"""Runs the tests and contracts of a release, and returns their reports if they all pass on the file that ships."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.prose import counted
from tflite_testing._report.contract_report import CONTRACT_JSON
from tflite_testing._report.files import REPORT_JSON
from tflite_testing._report.stored_reports import read_reports

Report = dict[str, Any]


@dataclass(frozen=True)
class PassedGates:
    """The `report.json` of each test, and the `contract.json` of each contract."""

    tests: list[Report]
    contracts: list[Report]


def run_gates(tests: Sequence[str], contracts: Sequence[str], model: Path, sha256: str) -> PassedGates:
    """Runs each gate's program, and prints the output of those that fail.

    Raises ModelError if one fails, and RequestError if one has no verdict or checked another file.
    """
    passed = PassedGates(
        [_run([program], REPORT_JSON) for program in tests],
        [_run([program, str(model.absolute())], CONTRACT_JSON) for program in contracts],
    )
    reports = [*passed.tests, *passed.contracts]
    if failed := [report["name"] for report in reports if not report["passed"]]:
        raise ModelError(
            "mismatch",
            f"Nothing was released, because {len(failed)} of {counted(len(reports), 'gate')} failed. "
            f"For the reports, run: bazel test {' '.join(failed)}",
        )
    if not any(run["outputs"] for report in passed.tests for run in report["runs"]):
        raise ModelError("vacuous", "Nothing was released, because no test compared an output of the model.")
    if other := next((report["name"] for report in reports if report["model_sha256"] != sha256), None):
        raise RequestError(f"{other} checked another file than the one to release. Remove that file from its args.")
    return passed


def _run(command: list[str], report_name: str) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run(
            [*command, f"--report_dir={folder}"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        path = Path(folder, report_name)
        report = read_reports(path)[report_name] if path.is_file() else None
    if process.returncode:
        print(process.stdout, file=sys.stderr)
    if report is None or process.returncode != (0 if report["passed"] else ModelError.exit_status):
        test = Path(command[0]).name.removesuffix("_gate")
        raise RequestError(f"Nothing was released, because {test} ended without a verdict, for the reason above.")
    return report
