"""Writes a model test's report files, and marks the report folder of a run that has no verdict."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.bazel_protocol import write_junit
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import not_saved, write_text
from tflite_testing._core.results import Result
from tflite_testing._core.strict_json import dumps
from tflite_testing._modeltest.replay import CONVERSION_LOG, sample_paths
from tflite_testing._report.html_page import report_html
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._report.junit_cases import model_test_cases
from tflite_testing._report.private_samples import path_hider, without_samples
from tflite_testing._report.report_json import FORMAT, VERSION, report_json

NO_VERDICT_FORMAT = "tflite-testing run without a verdict"
REPORT_JSON, REPORT_HTML, NO_VERDICT = "report.json", "report.html", "no_verdict.json"
_UNFINISHED = "The test failed before it wrote a report, was killed, or is still running. See its output."
# How each of our files begins, in every release. This tells our files from those of other tools.
_BEGINNINGS = {
    REPORT_JSON: rf'\{{\s*"format": ?"{FORMAT}"',
    NO_VERDICT: rf'\{{\s*"format": ?"{NO_VERDICT_FORMAT}"',
    REPORT_HTML: r'<!DOCTYPE html>\s<html lang="en"><head><meta charset="utf-8"><meta http-equiv="Content-Security-'
    r'Policy" [^>]*><meta [^>]*><title>(Pass|Fail|Expected failure|Unexpected pass): ',
}


def withdraw_reports(report_dir: Path | None) -> None:
    """Deletes an earlier run's reports and writes `no_verdict.json`, which stays until `write_reports` removes it.

    Raises RequestError if a report would overwrite a file that this package did not write.
    """
    if report_dir is None:
        return
    with contextlib.suppress(OSError):  # A full disk must not keep the test from giving its verdict.
        _mark_no_verdict(report_dir, _UNFINISHED)
    if not _is_foreign(report_dir / REPORT_JSON):
        _remove_conversion_log(report_dir)
    for path in (report_dir / REPORT_JSON, report_dir / REPORT_HTML):
        if path.is_file() and not _is_foreign(path):
            path.unlink()
    _refuse_foreign(report_dir, REPORT_JSON, REPORT_HTML)


@contextlib.contextmanager
def awaiting_verdict(report_dir: Path | None, junit_path: Path | None, samples: Iterable[Path]) -> Iterator[None]:
    """Deletes an earlier run's reports, and records any error in the `with` block as the reason for having no verdict.

    The error goes to `no_verdict.json` and the JUnit file, with the paths of the `samples` hidden, and is raised again.
    """
    try:
        withdraw_reports(report_dir)
        yield
    except BaseException as error:
        reason = str(error) if isinstance(error, RequestError) else f"{type(error).__name__}: {error}".rstrip(": ")
        with contextlib.suppress(OSError, RequestError):  # The first error is the one to show.
            reason = path_hider(samples, reason)(reason)
            if report_dir is not None:
                _mark_no_verdict(report_dir, reason)
            if junit_path is not None:  # Otherwise Bazel builds this file from the log, which names samples.
                write_junit(junit_path, junit_xml("diff", [JunitCase("verdict", error=reason)]))
        raise


def write_reports(
    result: Result, report_dir: Path | None, junit_path: Path | None, request: ModelTestRequest | None = None
) -> None:
    """Writes the JSON, HTML and JUnit reports. They show real samples only if the request sets report_samples.

    If a file cannot be written, a passing test raises OSError. A failing test prints the error and keeps its verdict.
    """
    if report_dir is None and junit_path is None:
        return
    if request is None or not request.results.report_samples:
        result = without_samples(result, sample_paths(request) if request else ())
    try:
        if junit_path is not None:
            write_junit(junit_path, junit_xml(result.name, model_test_cases(result)))
        if report_dir is not None:
            _refuse_foreign(report_dir, REPORT_JSON, REPORT_HTML, NO_VERDICT)
            write_text(report_dir / REPORT_HTML, report_html(result))
            write_text(report_dir / REPORT_JSON, report_json(result))
            (report_dir / NO_VERDICT).unlink(missing_ok=True)
    except OSError as error:
        if result.passed:
            raise
        print(f"error: {not_saved('The report', error)}", file=sys.stderr)


def _mark_no_verdict(report_dir: Path, reason: str) -> None:
    _refuse_foreign(report_dir, NO_VERDICT)
    mark = {"format": NO_VERDICT_FORMAT, "version": VERSION, "error": reason}
    write_text(report_dir / NO_VERDICT, dumps(mark) + "\n")


def _refuse_foreign(report_dir: Path, *names: str) -> None:
    if foreign := [name for name in names if _is_foreign(report_dir / name)]:
        raise RequestError(
            f"--report_dir is {report_dir}, where the report would overwrite {' and '.join(foreign)}, which "
            "tflite-testing did not write. Choose another folder."
        )


def _is_foreign(path: Path) -> bool:
    """Returns whether the path is a non-empty file that this package did not write."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(1000)
    return bool(head) and not re.match(_BEGINNINGS[path.name], head)


def _remove_conversion_log(report_dir: Path) -> None:
    """Deletes the converter's log if the earlier report names it. Nothing in the log itself shows that we saved it."""
    log, report = report_dir / CONVERSION_LOG, report_dir / REPORT_JSON
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if log.stat().st_mtime <= report.stat().st_mtime:
            findings = json.loads(report.read_bytes())["findings"]
            if any(finding["kind"] == "convert" and log.name in finding["message"] for finding in findings):
                log.unlink()
