"""Reads stored reports for the summary, and rejects any report that is malformed or contradicts itself."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NoReturn

from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import PASSING
from tflite_testing._report.contract_report import CONTRACT_FORMAT, CONTRACT_JSON, CONTRACT_VERSION
from tflite_testing._report.files import NO_VERDICT, NO_VERDICT_FORMAT, REPORT_JSON
from tflite_testing._report.report_json import FORMAT, VERSION

LLM_JSON, LLM_FORMAT, LLM_VERSION = "llm.json", "tflite-testing llm", 1
STORED_NAMES = (REPORT_JSON, NO_VERDICT, CONTRACT_JSON, LLM_JSON)
_UNREADABLE = (ValueError, EOFError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)

# The schemas of the fields that the summary reads. A tuple lists alternatives, and a key that ends in "?" is optional.
_FIGURE = (float, "NaN", "Infinity", "-Infinity")
_FINDING = {"kind": str, "message": str}
_OUTPUT = {
    "verdict": str,
    "sqnr_db": (None, *_FIGURE),
    "unmeasured?": bool,
    "accuracy?": (None, {"metric": str, "model": _FIGURE, "reference": _FIGURE}),
}
_DIAGNOSIS = {"cause": str, "op": (None, {"index": int, "kernel": str, "layer": str}), "quantization?": (None, str)}
_RUN = {
    "delegate": str,
    "outputs": [_OUTPUT],
    "findings": [_FINDING],
    "diagnosis": (None, _DIAGNOSIS),
    "total_ops?": int,
    "delegated_ops?": int,
    "device?": (None, {"arena_bytes?": (None, int), "instructions?": (None, int)}),
}
_REPORT = {
    "format": FORMAT,
    "version": VERSION,
    "passed": bool,
    "verdict": (*PASSING, "fail", "unexpected pass"),
    "name": str,
    "mode": str,
    "model_bytes?": (None, int),
    "caveats?": [str],
    "expected_failure": (None, _FINDING),
    "findings": [_FINDING],
    "runs": [_RUN],
}
_NO_VERDICT = {"format": NO_VERDICT_FORMAT, "version": VERSION, "error": str}
_CONTRACT = {
    "format": CONTRACT_FORMAT,
    "version": CONTRACT_VERSION,
    "passed": bool,
    "name": str,
    "model_bytes": (None, int),
    "checks": [{"name": str, "passed": bool, "headline": str, "value": (None, float)}],
}
_LANGUAGE_MODEL = {
    "name": str,
    "verdict": ("pass", "fail"),
    "bytes": int,
    "quality": (None, {"perplexity": _FIGURE, "source_perplexity": _FIGURE}),
    "findings": [_FINDING],
}
_LLM = {"format": LLM_FORMAT, "version": LLM_VERSION, "verdict": ("pass", "fail"), "models": [_LANGUAGE_MODEL]}
_SCHEMAS: dict[str, Any] = {REPORT_JSON: _REPORT, NO_VERDICT: _NO_VERDICT, CONTRACT_JSON: _CONTRACT, LLM_JSON: _LLM}


def read_reports(path: Path) -> dict[str, dict[str, Any]]:
    """Reads one of the STORED_NAMES, or a zip that holds them, and returns their contents by file name.

    Files that other tools wrote are skipped. Raises RequestError if one of our files is damaged.
    """
    try:
        if path.name in STORED_NAMES:
            contents = {path.name: path.read_bytes()}
        else:
            with zipfile.ZipFile(path) as archive:
                contents = {name: archive.read(name) for name in STORED_NAMES if name in archive.namelist()}
        stored = {name: json.loads(content) for name, content in contents.items()}
        return {name: _checked(contents[name], name, path) for name, value in stored.items() if _is_ours(value)}
    except _UNREADABLE as error:
        raise RequestError(f"{path} is damaged: {error}. Run its test again.") from None


def _is_ours(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return (
        value.get("format") in (FORMAT, NO_VERDICT_FORMAT, CONTRACT_FORMAT, LLM_FORMAT)
        or {"verdict", "reference", "runs"} <= value.keys()
    )


def _checked(content: bytes, name: str, path: Path) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(content, parse_constant=_refuse_constant)
    if type(stored.get("version")) is int and stored["version"] > _SCHEMAS[name]["version"]:
        raise RequestError(f"{path} is from a later release of rules_tflite. Upgrade to read it.")
    _validate(stored, _SCHEMAS[name], "")
    if name == REPORT_JSON and not _is_consistent(stored):
        raise ValueError(f"its verdict, {stored['verdict']}, contradicts its other fields")
    if name == CONTRACT_JSON and stored["passed"] != ({check["passed"] for check in stored["checks"]} == {True}):
        raise ValueError("its verdict contradicts its checks")
    if name == LLM_JSON and not _are_models_consistent(stored):
        raise ValueError("its verdicts contradict its findings")
    return stored


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


def _validate(value: Any, schema: Any, field: str) -> None:
    """Raises ValueError if a JSON value does not match the schema. `field` is the value's path, for the message."""
    alternatives = schema if isinstance(schema, tuple) else (schema,)
    options = [option for option in alternatives if _has_type(value, option)]
    if not options:
        raise ValueError(f"its field {field.lstrip('.')} cannot be {json.dumps(value):.60}")
    if isinstance(value, list):
        for index, item in enumerate(value):
            _validate(item, options[0][0], f"{field}[{index}]")
    elif isinstance(value, dict):
        for key, inner in options[0].items():
            if (name := key.removesuffix("?")) in value:
                _validate(value[name], inner, f"{field}.{name}")
            elif name == key:
                raise ValueError(f"its field {f'{field}.{name}'.lstrip('.')} is missing")


def _has_type(value: Any, schema: Any) -> bool:
    """Returns whether a value matches the schema, without looking inside lists and dicts."""
    if schema in (int, float):
        return type(value) in (int, schema) and abs(float(value)) < float("inf")
    if isinstance(schema, type):
        return type(value) is schema
    return type(value) is type(schema) and (isinstance(schema, list | dict) or value == schema)


def _is_consistent(report: dict[str, Any]) -> bool:
    """Returns whether a report's verdict agrees with its findings and its outputs."""
    verdict, runs = report["verdict"], report["runs"]
    has_findings = bool(report["findings"]) or any(run["findings"] for run in runs)
    if report["passed"] != (verdict in PASSING) or (report.get("model_bytes") or 0) < 0:
        return False
    for run in runs:
        is_shown_as_pass = not (report["findings"] or run["findings"])
        if is_shown_as_pass and (not run["outputs"] or any(map(_cannot_be_a_pass, run["outputs"]))):
            return False
    if verdict == "pass":
        return bool(runs) and not has_findings
    if verdict == "fail":
        return has_findings
    return report["expected_failure"] is not None and (has_findings or verdict == "unexpected pass")


def _are_models_consistent(report: dict[str, Any]) -> bool:
    """Returns whether `llm.json` has models, and fails just if one of them fails, as it does just with a finding."""
    failed = [model["verdict"] == "fail" for model in report["models"]]
    have_findings = [bool(model["findings"]) for model in report["models"]]
    return bool(failed) and failed == have_findings and any(failed) == (report["verdict"] == "fail")


def _cannot_be_a_pass(output: dict[str, Any]) -> bool:
    passed_by_sqnr = output.get("rule") == "sqnr" and output["verdict"] == "match" and not output.get("unmeasured")
    has_passing_verdict = output["verdict"] in ("match", "unchecked", "ignored")
    return not has_passing_verdict or (passed_by_sqnr and output["sqnr_db"] == "NaN")
