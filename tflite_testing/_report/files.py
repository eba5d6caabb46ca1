"""Writes a model test's result to files."""

from pathlib import Path

from tflite_testing._base.files import write_bytes, write_text
from tflite_testing._base.results import Result
from tflite_testing._report.html_page import report_html
from tflite_testing._report.json_report import report_json
from tflite_testing._report.junit import junit_xml
from tflite_testing._report.junit_cases import model_test_cases


def write_reports(result: Result, report_dir: Path | None, junit_path: Path | None) -> None:
    if report_dir is not None:
        write_text(report_dir / "report.json", report_json(result))
        write_text(report_dir / "report.html", report_html(result))
    if junit_path is not None:
        write_bytes(junit_path, junit_xml(result.name, model_test_cases(result)))
