"""Tests a specimen as its model was tested, and says whether it fails in the same way."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART
from tflite_testing._compare.values import largest_error
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._core.files import atomic_write
from tflite_testing._core.findings import Finding
from tflite_testing._core.tensors import Tensors, quantized_range
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.candidate import ShrinkCandidate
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

# The names that a specimen gives its nodes, MLIR's types, and numbers.
_PARTICULARS = re.compile(r"tensor<[^>]*>|\b(?:\w+_\d+\w*|[xytr]\d+|\d\w*)\b")


@dataclass(frozen=True)
class FailureSignature:
    """`kind` is convert, run, outputs, state (that leaks between calls), or what the audit found: constant, wiring
    or kernel.

    `marks` are the words of an error, or the name of a wrong kernel. `compared` counts the values behind a figure.
    """

    kind: str
    message: str
    marks: frozenset[str] = frozenset()
    compared: int = 0
    is_hang: bool = False
    error: str = ""  # What the converter or the runtime said. The `message` is only shown.
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()

    def is_like(self, first: "FailureSignature") -> bool:
        # Of a few values, any quantization may be bad by chance.
        has_enough = self.compared >= min(first.compared, FEWEST_VALUES_IN_PART)
        return self.kind == first.kind and self.marks <= first.marks and has_enough


def of_error(kind: str, message: str, said: str, is_crash: bool = False, is_hang: bool = False) -> FailureSignature:
    """An error that the converter or the runtime did not put in words is told from others by our message."""
    marks = frozenset(re.findall(r"\w{3,}", _PARTICULARS.sub(" ", said or message)))
    return FailureSignature(kind, message, marks, is_hang=is_hang, error=said, is_crash=is_crash)


def of_conversion(failure: ConversionFailed) -> FailureSignature:
    return of_error("convert", failure.message, failure.said, failure.crashed)


def symptom_of(check: Check) -> FailureSignature | None:
    """Returns how a check fails. What the audit finds comes first, since it is what makes the outputs wrong."""
    if failure := (device_run := check.device_run).failure:
        return of_error("run", describe(failure.fact), device_run.said, device_run.crashed, device_run.hung)
    if not (findings := [one for one in check.comparison.findings() if one.kind != "vacuous"]):
        return None
    of_kind = functools.partial(FailureSignature, message=describe(findings[0].fact), findings=(findings[0],))
    call = check.audit_call or check.comparison.failing_call()
    if call and call.again and check.reference.stateless and state_ops(check.model):
        return of_kind("state")
    if fault := check.audit_failure:
        return of_kind(fault.part, marks=frozenset([] if fault.part == "wiring" else [fault.op.code.name]))
    if check.in_float:
        return of_kind("wiring")
    by_figure = [one for one in check.comparison.wrong_outputs() if one.rule in ("sqnr", "agreement")]
    return of_kind("outputs", compared=max((one.compared_values for one in by_figure), default=0))


@dataclass(frozen=True)
class FailingCandidate:
    """`graph` is a GraphDef, or else `reference` is the model that is right on builtin kernels, if one is needed."""

    candidate: ShrinkCandidate
    symptom: FailureSignature
    conversion: ConversionOptions | None = None
    graph: bytes | None = None
    model: Flatbuffer | None = None
    reference: Flatbuffer | None = None
    check: Check | None = None


@dataclass(frozen=True)
class InterestingnessTest:
    """`first` is how the user's model fails. With `spares_builtin` it is right on builtin kernels, and stays so."""

    session: Session
    folder: Path
    device: Device
    conversion: ConversionOptions
    verdict: VerdictOptions
    first: FailureSignature
    spares_builtin: bool = False

    def failing(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        """If it fails in the same way."""
        try:
            outcome = self._graph(candidate) if isinstance(candidate, GraphCandidate) else self._file(candidate)
        except (RequestError, ModelError, Crash, WorkerError):  # It is no valid model.
            return None
        return outcome if outcome and outcome.symptom.is_like(self.first) else None

    def _graph(self, candidate: GraphCandidate) -> FailingCandidate | None:
        if (graph := self.session.worker().call(_runnable_graph, candidate)) is None:
            return None
        conversion, source = _with_stated_ranges(self.conversion, candidate), source_of(candidate, graph)
        inputs = calibration_of(candidate, conversion, self.folder)
        try:
            model = Flatbuffer.read(self.session.convert(source, conversion, inputs).model)
        except ConversionFailed as failure:
            return FailingCandidate(candidate, of_conversion(failure), conversion, graph)
        if self.first.kind == "convert":
            return None

        def float_model() -> Flatbuffer:
            return Flatbuffer.read(self.session.convert(source, conversion.in_float(), inputs).model)

        found = self._test(candidate, model, ReferenceRequest(source.options), source, float_model)
        return found and replace(found, conversion=conversion, graph=graph)

    def _file(self, candidate: Any) -> FailingCandidate | None:
        model, reference = candidate.model, candidate.reference or candidate.model
        if self.first.kind == "run" and not candidate.reference:
            return self._failure_alone(candidate, model)
        if self.first.kind == "state":
            return self._leak(candidate, model)
        if self.first.kind == "kernel" and not candidate.reference:
            reference = Flatbuffer(pack(in_float(model)))
        request = ReferenceRequest(SourceOptions(), models=ModelOptions(model.content, reference.content))
        found = self._test(candidate, model, request, None, lambda: reference)
        return found and replace(found, reference=reference)

    def _test(
        self,
        candidate: ShrinkCandidate,
        model: Flatbuffer,
        request: ReferenceRequest,
        source: OpenSource | None,
        float_model: Callable[[], Flatbuffer],
    ) -> FailingCandidate | None:
        save_replay(replay := self.folder / "inputs.npz", candidate.schedule())
        request = replace(request, run=RunOptions(replay=replay), device=self.device.options)
        reference = open_reference(self.session.worker(), request, model, source)
        if not all(map(reference.makes, candidate.calls)):
            return None
        rules = replace(self.verdict, audit=self.verdict.audit and self.first.kind != "run")
        check = Pipeline(self.session, request, rules, lambda _: float_model(), thins=False).check(
            model, reference, self.device
        )
        if (symptom := symptom_of(check)) is None:
            return None
        if (
            self.spares_builtin
            and self.session.compare(
                model, reference, BuiltinKernels(self.device.options), self.verdict
            ).comparison.findings()
        ):
            return None
        return FailingCandidate(candidate, symptom, model=model, check=check)

    def _leak(self, candidate: ShrinkCandidate, model: Flatbuffer) -> FailingCandidate | None:
        samples = candidate.samples()
        (*_, late), (fresh,) = (self._run(self.device, model, some) for some in (samples, samples[-1:]))
        errors = {name: error for name in fresh if (error := largest_error(fresh[name], late[name]))}
        message = f"Output {', '.join(errors)} is off by {max(errors.values(), default=0):.3g} after an earlier call."
        return FailingCandidate(candidate, FailureSignature("state", message), model=model) if errors else None

    def _run(self, device: Device, model: Flatbuffer, samples: list[Tensors]) -> list[Tensors]:
        worker = self.session.worker_for(device)
        return worker.call(run_samples, device, model, samples, timeout=device.timeout)

    def _failure_alone(self, candidate: ShrinkCandidate, model: Flatbuffer) -> FailingCandidate | None:
        def fails(device: Device) -> FailureSignature | None:
            try:
                self._run(device, model, candidate.samples())
            except ModelError as error:
                return of_error("run", str(error), error.said)
            except Crash as crash:
                return of_error("run", f"The interpreter {crash}", crash.said, is_crash=True, is_hang=crash.timed_out)
            return None

        symptom = fails(self.device)
        if symptom is None or (self.spares_builtin and fails(BuiltinKernels(self.device.options))):
            return None
        return FailingCandidate(candidate, symptom, model=model)


def source_of(candidate: GraphCandidate, graph: bytes) -> OpenSource:
    outputs = tuple(f"y{number}" for number in range(len(candidate.outputs)))
    return OpenSource(SourceOptions(graph, input_layer=tuple(candidate.samples()[0]), output_layer=outputs))


def calibration_of(candidate: ShrinkCandidate, conversion: ConversionOptions, folder: Path) -> InputOptions:
    files = [save_samples(folder / "calibration.npz", candidate)] if conversion.calibrates else []
    return InputOptions(calibration_data=tuple(files))


def save_samples(path: Path, candidate: ShrinkCandidate) -> Path:
    """Those to calibrate on, with a row for each. Behind an op such as WHERE, some may have other shapes."""
    first, *others = candidate.samples()[len(candidate.calls) :]
    samples = [first, *(one for one in others if all(one[name].shape == first[name].shape for name in first))]
    stacked = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    portable: dict[str, Any] = {
        name: rows.astype("S") if rows.dtype == object else rows for name, rows in stacked.items()
    }
    with atomic_write(path) as file:
        np.savez(file, **portable)
    return path


def _with_stated_ranges(conversion: ConversionOptions, candidate: ShrinkCandidate) -> ConversionOptions:
    """Each input's range is that of its samples."""
    if not (ranges := conversion.stated_ranges):
        return conversion
    (lowest, highest), stats = quantized_range("int8" if ranges.inference_type == "int8" else "uint8"), []
    for values in candidate.inputs.values():
        low, high = (float(bound([bound(one, initial=0) for one in values])) for bound in (np.min, np.max))
        deviation = (highest - lowest) / ((high - low) or 1)
        stats.append((float(round(lowest - low * deviation)), deviation))
    return replace(conversion, stated_ranges=replace(ranges, input_stats=tuple(stats)))


def _runnable_graph(candidate: GraphCandidate) -> bytes | None:
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import runnable_graph

    return runnable_graph(candidate)
