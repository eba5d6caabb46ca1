"""`report.json`. Its fields are those of the result, so a change there is a change of format: see docs/reports.md."""

import dataclasses

from tflite_testing._base.results import Result
from tflite_testing._base.strict_json import dumps, plain

FORMAT = "tflite-testing report"
VERSION = 1


def report_json(result: Result) -> str:
    report = {"format": FORMAT, "version": VERSION, "passed": result.passed, **dataclasses.asdict(result)}
    return dumps(plain(report)) + "\n"
