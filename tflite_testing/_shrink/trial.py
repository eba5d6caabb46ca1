"""Failure signatures, and the interestingness test that says whether a candidate fails like the original model."""

import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._compare.thresholds import MIN_VALUES_IN_PART
from tflite_testing._compare.values import largest_error
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._core.files import atomic_write
from tflite_testing._core.findings import Finding
from tflite_testing._core.tensors import Tensors, quantized_range
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._frameworks.external.candidate import ProgramCandidate
from tflite_testing._frameworks.external.piece import Written
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._inputs.replay import save_replay
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, ModelOptions, RunOptions, SourceOptions, VerdictOptions
from tflite_testing._reference.reference import open_reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check, Session
from tflite_testing._shrink.file_tensors import run_samples
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.float_model import in_float
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._tflite.writing import pack
from tflite_testing._workers.child import WorkerError

# The parts of an error that change as a model shrinks: its location, MLIR's types, node names, and numbers.
_CHANGING_PARTS = re.compile(r"(?m)^[\w/]+: |tensor<[^>]*>|\b(?:\w+_\d+\w*|[xytr]\d+\w*|\d\w*)\b")


@dataclass(frozen=True)
class FailureSignature:
    """How a model fails, in enough detail to keep a different bug from taking its place while it shrinks."""

    kind: str
    """convert, run, outputs, state (leaked between calls), or what the audit found: constant, wiring or kernel."""
    message: str  # For display.
    tokens: frozenset[str] = frozenset()  # The words of the error, or the name of the op that the audit found wrong.
    compared_values: int = 0  # The number of values behind an SQNR or an agreement that is too low.
    is_hang: bool = False
    error: str = ""  # The converter's or the runtime's own words.
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()

    def is_like(self, original: "FailureSignature") -> bool:
        """Returns whether this failure is of the original's kind, has no new tokens, and rests on enough values."""
        # On only a few values, any quantization can score badly by chance.
        has_enough_values = self.compared_values >= min(original.compared_values, MIN_VALUES_IN_PART)
        return self.kind == original.kind and self.tokens <= original.tokens and has_enough_values


def _signature_of_error(
    kind: str, message: str, said: str, is_crash: bool = False, is_hang: bool = False
) -> FailureSignature:
    """Returns an error's signature. Its tokens come from what the converter or runtime `said`, or else `message`."""
    tokens = frozenset(re.findall(r"\w{3,}", _CHANGING_PARTS.sub(" ", said or message)))
    return FailureSignature(kind, message, tokens, is_hang=is_hang, error=said, is_crash=is_crash)


def signature_of_conversion_error(error: ConversionFailed) -> FailureSignature:
    return _signature_of_error("convert", error.message, error.said, error.crashed)


def failure_signature_of(check: Check) -> FailureSignature | None:
    """Returns how a check fails, or None if it passes or is only vacuous.

    What the audit found takes precedence over wrong outputs, since it is their cause.
    """
    run = check.device_run
    if run.failure:
        return _signature_of_error("run", describe(run.failure.fact), run.said, run.crashed, run.hung)
    if not (findings := [finding for finding in check.comparison.findings() if finding.kind != "vacuous"]):
        return None
    of_kind = functools.partial(FailureSignature, message=describe(findings[0].fact), findings=(findings[0],))
    call = check.audit_call or check.comparison.failing_call()
    if call and call.again and check.reference.stateless and state_ops(check.model):
        return of_kind("state")
    if audited := check.audit_failure:
        return of_kind(audited.part, tokens=frozenset([] if audited.part == "wiring" else [audited.op.code.name]))
    if check.in_float:
        return of_kind("wiring")
    low_quality = [output for output in check.comparison.wrong_outputs() if output.rule in ("sqnr", "agreement")]
    return of_kind("outputs", compared_values=max((output.compared_values for output in low_quality), default=0))


@dataclass(frozen=True)
class FailingCandidate:
    """A candidate that fails, with its failure signature and the files that a reproducer needs."""

    candidate: ShrinkCandidate
    failure: FailureSignature
    conversion: ConversionOptions | None = None
    graph: bytes | None = None  # A serialized GraphDef, if the candidate is a piece of the source.
    model: Flatbuffer | None = None  # None if the graph does not convert.
    reference: Flatbuffer | None = None  # In place of a graph: the model that is correct on builtin kernels.
    check: Check | None = None
    written: Written | None = None  # If the candidate is a piece of a PyTorch or ONNX source.


@dataclass(frozen=True)
class InterestingnessTest:
    """Tests a candidate as the user's model was tested, and accepts it if it fails like `target`.

    `builtin_must_pass` is set if only a delegate or device was wrong. `folder` is for scratch files.
    """

    session: Session
    folder: Path
    device: Device
    conversion: ConversionOptions
    verdict: VerdictOptions
    target: FailureSignature
    builtin_must_pass: bool = False
    _rejected: set[bytes] = field(default_factory=set, init=False, repr=False, compare=False)

    def try_candidate(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        """Returns the candidate with its failure if it fails like `target`, and otherwise None."""
        try:
            if isinstance(candidate, ProgramCandidate):
                return self._try_program(candidate)
            outcome = self._try_graph(candidate) if isinstance(candidate, GraphCandidate) else self._try_file(candidate)
        except (RequestError, ModelError, Crash, WorkerError):  # The candidate is not a valid model.
            return None
        return outcome if outcome and outcome.failure.is_like(self.target) else None

    def _try_graph(self, candidate: GraphCandidate) -> FailingCandidate | None:
        if (graph := self.session.worker().call(_runnable_graph, candidate)) is None:
            return None
        conversion = _with_stated_ranges(self.conversion, candidate)
        found = self._try_source(candidate, source_of(candidate, graph), conversion)
        return found and replace(found, graph=graph)

    def _try_program(self, candidate: ProgramCandidate) -> FailingCandidate | None:
        """Tests a piece of a PyTorch or ONNX model. A conversion takes seconds, so no rejected piece is tried twice."""
        path = self.folder / f"candidate{candidate.tools.suffix}"
        if (written := candidate.write(path, self.session.worker())) is None:
            return None
        arrays = (value.tobytes() for values in candidate.inputs.values() for value in values)
        identity = hashlib.sha256(b"".join([written.code.encode(), written.listing.encode(), *arrays]))
        for values in candidate.values.values():
            identity.update(values.tobytes())
        if identity.digest() in self._rejected:
            return None
        source = OpenSource(SourceOptions(path, framework_python=candidate.python))
        found = self._try_source(candidate, source, self.conversion)
        if found and found.failure.is_like(self.target) and not _has_only_empty_outputs(found):
            return replace(found, written=written)
        self._rejected.add(identity.digest())
        return None

    def _try_source(
        self, candidate: ShrinkCandidate, source: OpenSource, conversion: ConversionOptions
    ) -> FailingCandidate | None:
        """Converts the source that was built from a candidate, checks the result, and returns any failure."""
        inputs = calibration_of(candidate, conversion, self.folder)
        try:
            model = Flatbuffer.read(self.session.convert(source, conversion, inputs).model)
        except ConversionFailed as failure:
            return FailingCandidate(candidate, signature_of_conversion_error(failure), conversion)
        if self.target.kind == "convert":
            return None

        def float_model() -> Flatbuffer:
            return Flatbuffer.read(self.session.convert(source, conversion.in_float(), inputs).model)

        found = self._run_pipeline(candidate, model, ReferenceRequest(source.options), source, float_model)
        return found and replace(found, conversion=conversion)

    def _try_file(self, candidate: Any) -> FailingCandidate | None:
        model, reference = candidate.model, candidate.reference or candidate.model
        if self.target.kind == "run" and not candidate.reference:
            return self._try_running(candidate, model)
        if self.target.kind == "state":
            return self._try_state_leak(candidate, model)
        if self.target.kind == "kernel" and not candidate.reference:
            reference = Flatbuffer(pack(in_float(model)))
        request = ReferenceRequest(SourceOptions(), models=ModelOptions(model.content, reference.content))
        found = self._run_pipeline(candidate, model, request, None, lambda: reference)
        return found and replace(found, reference=reference)

    def _run_pipeline(
        self,
        candidate: ShrinkCandidate,
        model: Flatbuffer,
        request: ReferenceRequest,
        source: OpenSource | None,
        float_model: Callable[[], Flatbuffer],
    ) -> FailingCandidate | None:
        """Checks `model` against its reference on the candidate's samples, and returns any failure."""
        save_replay(replay := self.folder / "inputs.npz", candidate.schedule())
        request = replace(request, run=RunOptions(replay=replay), device=self.device.options)
        reference = open_reference(self.session.worker(), request, model, source)
        if not all(map(reference.includes_call, candidate.calls)):
            return None
        rules = replace(self.verdict, audit=self.verdict.audit and self.target.kind != "run")
        pipeline = Pipeline(self.session, request, rules, lambda _: float_model(), subsamples=False)
        check = pipeline.check(model, reference, self.device)
        if (failure := failure_signature_of(check)) is None:
            return None
        if self.builtin_must_pass:
            on_builtin = self.session.compare(model, reference, BuiltinKernels(self.device.options), self.verdict)
            if on_builtin.comparison.findings():
                return None
        return FailingCandidate(candidate, failure, model=model, check=check)

    def _try_state_leak(self, candidate: ShrinkCandidate, model: Flatbuffer) -> FailingCandidate | None:
        """Returns a failure if the last sample's outputs depend on whether the other samples ran before it."""
        samples = candidate.samples()
        reused = self._run(self.device, model, samples)[-1]
        (fresh,) = self._run(self.device, model, samples[-1:])
        errors = {name: error for name in fresh if (error := largest_error(fresh[name], reused[name]))}
        message = f"Output {', '.join(errors)} is off by {max(errors.values(), default=0):.3g} after an earlier call."
        return FailingCandidate(candidate, FailureSignature("state", message), model=model) if errors else None

    def _run(self, device: Device, model: Flatbuffer, samples: list[Tensors]) -> list[Tensors]:
        worker = self.session.worker_for(device)
        return worker.call(run_samples, device, model, samples, timeout=device.timeout)

    def _try_running(self, candidate: ShrinkCandidate, model: Flatbuffer) -> FailingCandidate | None:
        """Returns a failure if the model raises an error, crashes or hangs. This needs no reference."""

        def fails(device: Device) -> FailureSignature | None:
            try:
                self._run(device, model, candidate.samples())
            except ModelError as error:
                return _signature_of_error("run", str(error), error.said)
            except Crash as crash:
                message = f"The interpreter {crash}"
                return _signature_of_error("run", message, crash.said, is_crash=True, is_hang=crash.timed_out)
            return None

        failure = fails(self.device)
        if failure is None or (self.builtin_must_pass and fails(BuiltinKernels(self.device.options))):
            return None
        return FailingCandidate(candidate, failure, model=model)


def _has_only_empty_outputs(found: FailingCandidate) -> bool:
    """Returns whether a cut has left no value to compute. Converters have other bugs on such models."""
    expected = found.check and found.check.reference.expected(found.candidate.calls[-1])
    return bool(expected) and not any(value.size for value in (expected or {}).values())


def source_of(candidate: GraphCandidate, graph: bytes) -> OpenSource:
    """Returns a candidate's serialized GraphDef as a source, with the inputs x0, x1, ... and outputs y0, y1, ..."""
    outputs = tuple(f"y{number}" for number in range(len(candidate.outputs)))
    return OpenSource(SourceOptions(graph, input_layer=tuple(candidate.samples()[0]), output_layer=outputs))


def calibration_of(candidate: ShrinkCandidate, conversion: ConversionOptions, folder: Path) -> InputOptions:
    """Returns input options for converting the candidate. Writes its calibration samples to `folder` if needed."""
    files = [save_calibration_samples(folder / "calibration.npz", candidate)] if conversion.calibrates else []
    return InputOptions(calibration_data=tuple(files))


def save_calibration_samples(path: Path, candidate: ShrinkCandidate) -> Path:
    """Writes the candidate's calibration samples to an .npz file, with one row for each sample, and returns `path`.

    Samples whose shapes differ from the first sample's, as they may after an op such as WHERE, are left out.
    """
    first, *others = candidate.samples()[len(candidate.calls) :]
    samples = [first, *(other for other in others if all(other[name].shape == first[name].shape for name in first))]
    stacked = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    portable: dict[str, Any] = {
        name: rows.astype("S") if rows.dtype == object else rows for name, rows in stacked.items()
    }
    with atomic_write(path) as file:
        np.savez(file, **portable)
    return path


def _with_stated_ranges(conversion: ConversionOptions, candidate: ShrinkCandidate) -> ConversionOptions:
    """Returns the options with each input's stated range, if they have any, set to the range of its samples."""
    if not (ranges := conversion.stated_ranges):
        return conversion
    (lowest, highest), stats = quantized_range("int8" if ranges.inference_type == "int8" else "uint8"), []
    for values in candidate.inputs.values():
        low, high = (float(bound([bound(value, initial=0) for value in values])) for bound in (np.min, np.max))
        deviation = (highest - lowest) / ((high - low) or 1)
        stats.append((float(round(lowest - low * deviation)), deviation))
    return replace(conversion, stated_ranges=replace(ranges, input_stats=tuple(stats)))


def _runnable_graph(candidate: GraphCandidate) -> bytes | None:
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import runnable_graph

    return runnable_graph(candidate)
