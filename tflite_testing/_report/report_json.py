"""Writes `report.json`. The keys are listed here, so a new field of an internal class does not change the format.

docs/report.schema.json describes each key. A version of the format may gain keys, but never loses or renames one.
"""

from collections.abc import Iterable
from typing import Any

from tflite_testing._core.coverage import Coverage
from tflite_testing._core.findings import ExpectedFailure, Fact, Finding, Statement, WrongOp
from tflite_testing._core.results import (
    Accuracy,
    AuditResult,
    DeviceResult,
    Diagnosis,
    LayerError,
    OutputResult,
    Result,
    RunResult,
    SampleError,
)
from tflite_testing._core.strict_json import dumps, plain
from tflite_testing._report.wording import describe

FORMAT = "tflite-testing report"
VERSION = 1

Json = dict[str, Any]


def report_json(result: Result) -> str:
    """Returns the text of `report.json` for one model test."""
    model, samples = result.model_info, result.samples
    report = {
        "format": FORMAT,
        "version": VERSION,
        **_copied(result, "passed name model reference mode verdict"),
        "expected_failure": result.expected_failure and _expected_failure(result.expected_failure),
        "versions": result.versions,
        "seed": samples.seed,
        "samples": samples.counts,
        "ranges": samples.ranges,
        "coverage": samples.coverage and _coverage(samples.coverage),
        "kernels": model.kernels,
        "quantized_kernels": model.quantized_kernels,
        "findings": list(map(_finding, result.findings)),
        "notes": _texts(result.notes),
        "runs": list(map(_run, result.runs)),
        "shrink": result.shrink,
        "model_bytes": model.size,
        "model_sha256": model.sha256,
        "quantized_ends": {tensor: describe(quantization) for tensor, quantization in model.quantized_ends.items()},
        "caveats": _texts(result.caveats),
        "baseline_changes": _texts(result.baseline_changes),
    }
    return dumps(plain(report)) + "\n"


def _copied(record: Any, keys: str) -> Json:
    """Returns a dict of the record's attributes that `keys` names. The names are separated by spaces."""
    return {key: getattr(record, key) for key in keys.split()}


def _texts(statements: Iterable[Statement]) -> list[str]:
    return list(map(describe, statements))


def _coverage(coverage: Coverage) -> Json:
    gaps = [_copied(gap, "kind op layer missed total") for gap in coverage.gaps]
    return _copied(coverage, "totals calls unmeasured") | {"gaps": gaps}


def _expected_failure(expected: ExpectedFailure) -> Json:
    bounds = [_copied(bound, "output figure value") for bound in expected.bounds]
    return {"kind": expected.kind, "message": expected.reason, "outputs": expected.outputs, "bounds": bounds}


def _finding(finding: Finding) -> Json:
    return {
        "kind": finding.kind,
        "message": describe(finding.fact),
        "outputs": finding.outputs,
        "phase": finding.phase,
        "op": _op(finding.op),
        "figures": finding.fact.to_json() if isinstance(finding.fact, Fact) else None,
    }


def _op(op: WrongOp | None) -> Json | None:
    return _copied(op, "subgraph index kernel layer origin error_in error_out") if op else None


def _run(run: RunResult) -> Json:
    return {
        **_copied(run, "delegate runtime calls total_ops delegated_ops flex_ops host_custom_ops"),
        "outputs": list(map(_output, run.outputs)),
        "findings": list(map(_finding, run.findings)),
        "notes": _texts(run.notes),
        "diagnosis": run.diagnosis and _diagnosis(run.diagnosis),
        "replay": run.replay,
        "audit": run.audit and _audit(run.audit),
        "device": run.device and _device(run.device),
        "error_by_layer": _layer_errors(run.error_by_layer),
        "gates": [_copied(gate, "name subject value limit is_maximum") for gate in run.gates],
    }


def _output(output: OutputResult) -> Json:
    evidence = output.evidence
    return {
        **_copied(output, "signature name type verdict rule"),
        "summary": describe(output.summary),
        "details": _texts(output.details),
        **_copied(output, "compared_values differing_values excused_values error tolerance largest_error"),
        **_copied(output, "sqnr_db min_sqnr_db constant_guess_db unmeasured top_1_agreement agreement min_agreement"),
        "worst_sample": evidence.worst_sample,
        "worst_values": [_copied(value, "index expected actual error tolerance") for value in evidence.worst_values],
        "histogram": [_copied(bucket, "low high count") for bucket in evidence.histogram],
        "error_by_step": evidence.error_by_step,
        "accuracy": output.accuracy and _accuracy(output.accuracy),
        "error_by_sample": _sample_errors(evidence.error_by_sample),
        "worst_samples": _sample_errors(evidence.worst_samples),
    }


def _sample_errors(samples: Iterable[SampleError]) -> list[Json]:
    return [_copied(sample, "index error place kind") for sample in samples]


def _layer_errors(layers: Iterable[LayerError]) -> list[Json]:
    return [_copied(layer, "index kernel layer error") for layer in layers]


def _accuracy(accuracy: Accuracy) -> Json:
    return {
        **_copied(accuracy, "metric samples reference model uncertainty lost gained"),
        "classes": [_copied(loss, "label samples reference model") for loss in accuracy.classes],
        "flipped": [_copied(flip, "file row label reference model") for flip in accuracy.flipped],
        "at_chance": accuracy.at_chance,
        "whole_dataset": accuracy.whole_dataset,
    }


def _diagnosis(diagnosis: Diagnosis) -> Json:
    return {
        "cause": diagnosis.cause,
        "lines": _texts(diagnosis.facts),
        "op": _op(diagnosis.op),
        "error_by_layer": _layer_errors(diagnosis.error_by_layer),
        "noisiest_layers": [_copied(layer, "index kernel layer sqnr_db") for layer in diagnosis.noisiest_layers],
        **_copied(diagnosis, "float_layers suspects quantization known_fault"),
    }


def _audit(audit: AuditResult) -> Json:
    figures = _copied(audit, "passed constants worst_constant clipped_values wiring ops worst_op calls")
    return figures | {"not_audited": _texts(audit.not_audited)}


def _device(device: DeviceResult) -> Json:
    return {
        **_copied(device, "title hardware precision arena_bytes instructions"),
        "refused": [_copied(op, "subgraph index kernel label reason") for op in device.refused],
        "warnings": _texts(device.warnings),
    }
