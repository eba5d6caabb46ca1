"""Writes a model test's result to files."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from tflite_testing._base.files import not_saved, write_bytes, write_text
from tflite_testing._base.results import Result
from tflite_testing._base.strict_json import dumps, plain
from tflite_testing._report.html_page import report_html
from tflite_testing._report.junit import junit_xml
from tflite_testing._report.junit_cases import model_test_cases

FORMAT = "tflite-testing report"
VERSION = 1
_JSON, _HTML = "report.json", "report.html"


def report_json(result: Result) -> str:
    """Its fields are those of the result, so a change there is a change of format: see docs/reports.md."""
    report = {
        "format": FORMAT,
        "version": VERSION,
        "passed": result.passed,
        **dataclasses.asdict(result, dict_factory=_without_pictures),
    }
    return dumps(plain(report)) + "\n"


def _without_pictures(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "picture"}


def withdraw_reports(report_dir: Path | None) -> None:
    """Before a run, which may end without a verdict. An earlier one would then be taken for it."""
    if report_dir is not None and report_dir.is_dir():
        for name in (_JSON, _HTML):
            (report_dir / name).unlink(missing_ok=True)


def write_reports(result: Result, report_dir: Path | None, junit_path: Path | None) -> None:
    """A red verdict stands even if they cannot be written."""
    try:
        if junit_path is not None:
            write_bytes(junit_path, junit_xml(result.name, model_test_cases(result)))
        if report_dir is not None:
            write_text(report_dir / _HTML, report_html(result))
            write_text(report_dir / _JSON, report_json(result))
    except OSError as error:
        if result.passed:
            raise
        print(f"error: {not_saved('The report', error)}", file=sys.stderr)
