"""Builds the data of `sign_off.json` from the reports of a release's gates. docs/formats.md lists its fields."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tflite_testing._core.files import files_below
from tflite_testing._core.prose import counted
from tflite_testing._release.gates import PassedGates, Report
from tflite_testing._report.lines import GOAL_NAMES
from tflite_testing._report.phrases import capitalized

FORMAT, VERSION = "tflite-testing sign-off", 1

Json = dict[str, Any]

_ROLES = {"": "weights", "model": "source"}  # By flag. Any other flag is its own role.
_LATENCY = "max_latency_ms"
_LATENCY_RESULT = "within the limit. The time is left out, since it differs between runs"
_NOT_ON_ACCURACY = ("baseline sqnr_db", "baseline agreement", "baseline instructions")
_CHUNK_BYTES = 1 << 20


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def describe_input(flag: str, label: str, paths: Sequence[str]) -> Json:
    """Returns the entry for one target of source or data files.

    Several files get the hash of what `sha256sum` prints for them, in the order of their paths from their common
    folder. So the sign-off names no sample.
    """
    files = [file for path in map(Path, paths) for file in (files_below(path) if path.is_dir() else [path])]
    if len(files) == 1:
        digest = sha256_of(files[0])
    else:
        common = os.path.commonpath(files) if files else ""
        named = sorted((os.fsencode(file.relative_to(common)), sha256_of(file).encode()) for file in files)
        digest = hashlib.sha256(b"".join(b"%s  %s\n" % (checksum, name) for name, checksum in named)).hexdigest()
    return {"role": _ROLES.get(flag, flag), "label": label, "files": len(files), "sha256": digest}


def sign_off(name: str, files: dict[str, bytes], inputs: Iterable[Json], passed: PassedGates) -> Json:
    """Returns the sign-off for the released `files`, of which the first is the model."""
    runs = [(report, run) for report in passed.tests for run in report["runs"]]
    versions = {tool: version for report in passed.tests for tool, version in report["versions"].items()}
    gates = [gate for report, run in runs for gate in _gates_of_run(report["name"], run)]
    gates += [_gate_of_check(report["name"], check) for report in passed.contracts for check in report["checks"]]
    notes = (note for report, run in runs for note in (*report["notes"], *run["notes"]))
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "files": [
            {"name": file, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for file, content in files.items()
        ],
        "inputs": list(inputs),
        "versions": {tool: version for tool, version in versions.items() if tool != "runtime"},
        "tests": [_test(report, run) for report in passed.tests for run in report["runs"] or [{}]],
        "contracts": [report["name"] for report in passed.contracts],
        "gates": gates,
        "not_covered": list(dict.fromkeys(_not_covered(passed))),
        "notes": list(dict.fromkeys(notes)),
    }


def _test(report: Report, run: Json) -> Json:
    device = run.get("device") or {}
    accuracy = next((output["accuracy"] for output in run.get("outputs", ()) if output["accuracy"]), None)
    return {
        "name": report["name"],
        "verdict": report["verdict"],
        "runtime": run.get("runtime"),
        "hardware": device.get("hardware"),
        "calls": run.get("calls", 0),
        "accuracy": accuracy and {key: accuracy[key] for key in ("metric", "samples", "model", "reference")},
        "arena_bytes": device.get("arena_bytes"),
        "instructions": device.get("instructions"),
    }


def _gate(test: str, name: str, subject: str, holds: bool, result: str, value: Any = None, limit: Any = None) -> Json:
    figures = {"value": value, "limit": limit}
    rounded = {key: float(f"{figure:.6g}") if type(figure) is float else figure for key, figure in figures.items()}
    return {"test": test, "name": name, "subject": subject, **rounded, "holds": holds, "result": result}


def _gates_of_run(test: str, run: Json) -> Iterator[Json]:
    """Yields the gates of one device. One that does not hold belongs to an expected failure."""
    for output in run["outputs"]:
        if output["verdict"] in ("match", "mismatch") and not output["unmeasured"]:
            name, value, limit = _limit_of_rule(output)
            subject = f"{output['signature']}/{output['name']}"
            yield _gate(test, name, subject, output["verdict"] == "match", output["summary"], value, limit)
    for gate in run["gates"]:
        value, limit = float(gate["value"]), float(gate["limit"])
        holds = value <= limit if gate["is_maximum"] else value >= limit
        holds |= not run["findings"]  # The test allows for rounding in the last digit.
        result = "at most the limit" if gate["is_maximum"] else "at least the limit"
        yield _gate(test, gate["name"], gate["subject"], holds, result if holds else "", gate["value"], gate["limit"])
    if audit := run["audit"]:
        result = f"{counted(audit['constants'], 'constant')} and {counted(audit['ops'], 'op')}, against the float model"
        if audit["constants"] or audit["ops"] or audit["wiring"] is not None:
            yield _gate(test, "audit", "", audit["passed"], result)


def _limit_of_rule(output: Json) -> tuple[str, Any, Any]:
    """Returns the name of the limit by which an output was compared, the measured value and the limit."""
    for name, value, limit in (
        ("min_sqnr_db", "sqnr_db", "min_sqnr_db"),
        ("agreement", "agreement", "min_agreement"),
        ("tolerance", "error", "tolerance"),
    ):
        if output[limit] is not None:
            return name, output[value], output[limit]
    return output["rule"], None, None


def _gate_of_check(contract: str, check: Json) -> Json:
    if check["name"] == _LATENCY:
        return _gate(contract, _LATENCY, "", True, _LATENCY_RESULT, limit=check["limit"])
    value = None if check["limit"] is None else check["value"]
    return _gate(contract, check["name"], "", True, check["headline"], value, check["limit"])


def _not_covered(passed: PassedGates) -> Iterator[str]:
    """Yields a sentence for each thing that the gates did not check, the most serious first."""
    runs = [run for report in passed.tests for run in report["runs"]]
    for report in passed.tests:
        if expected := report["expected_failure"]:
            yield f"{report['name']} fails, and expected_failures accepts that: {expected['message'].rstrip('.')}."
    yield from (f"{capitalized(caveat)}." for report in passed.tests for caveat in report["caveats"])
    for output in (output for run in runs for output in run["outputs"]):
        if output["verdict"] == "ignored":
            yield f"The output {output['name']} is ignored."
        elif output["unmeasured"]:
            yield f"The SQNR of the output {output['name']} is inconclusive."
    if not any("recorded" in report["samples"] for report in passed.tests):
        yield "Real data: the tests ran only synthetic samples."
    if not any(output["accuracy"] for run in runs for output in run["outputs"]):
        yield "Accuracy: no samples have labels."
    elif not any(gate["name"] not in _NOT_ON_ACCURACY for run in runs for gate in run["gates"]):
        yield "Accuracy: it was measured, but has no limit."
    yield from (f"Not audited: {what}." for run in runs for what in (run["audit"] or {}).get("not_audited", ()))
    if any(report["quantized_kernels"] for report in passed.tests) and not any(run["audit"] for run in runs):
        yield "The audit of the quantization did not run."
    yield from (line for report in passed.tests for line in _coverage_gaps(report["coverage"]))
    yield from (warning for run in runs for warning in (run["device"] or {}).get("warnings", ()))
    if not any(run["device"] for run in runs):
        yield "Devices: the outputs were compared only on the CPU of the build machine."
    if not passed.contracts:
        yield "Ops, size, cost and signatures: there is no contract on this file."
    if not any(check["name"] == _LATENCY for report in passed.contracts for check in report["checks"]):
        yield "Latency on real hardware."


def _coverage_gaps(coverage: Json | None) -> Iterator[str]:
    if coverage and coverage["unmeasured"]:
        yield "It is unknown which parts of the model the samples reach."
    for kind, total in (coverage or {}).get("totals", {}).items():
        if missed := sum(gap["missed"] for gap in (coverage or {})["gaps"] if gap["kind"] == kind):
            yield f"No sample reached {missed:,} of {total:,} {GOAL_NAMES[kind]}."
