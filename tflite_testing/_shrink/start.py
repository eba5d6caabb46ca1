"""Turns a failed test into the initial candidate and the interestingness test.

These are tried in order, and the first that fails in the same way is shrunk:

1. The source, which is converted again for each try. A conversion of a PyTorch or ONNX model takes seconds, so the ops
   that a diagnosis names come before the whole model. It is tested in float, since its converter does not quantize.
2. The converted file, together with the float model as its reference.
3. The converted file alone. That is enough if it fails to run, or if a delegate or an integer kernel is wrong.
"""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from tflite_testing._compare.thresholds import MIN_VALUES_IN_PART
from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed, Crash, RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.advice import quantization_of
from tflite_testing._diagnose.context import WORKER_CALL_ERRORS, Originals, failing_case
from tflite_testing._diagnose.explain import CheckDiagnoser, locate_structure_error
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._frameworks.external.candidate import ProgramCandidate
from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.protocol import Source
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._options.conversion import BUILTIN, DEFAULT_MODE, ConversionOptions
from tflite_testing._options.notations import EVERY_OUTPUT
from tflite_testing._options.table import InputOptions, Limits, VerdictOptions
from tflite_testing._run.running import HANG_SECONDS
from tflite_testing._run.session import Check, Session
from tflite_testing._shrink.file_candidate import file_candidate
from tflite_testing._shrink.trial import (
    FailingCandidate,
    FailureSignature,
    InterestingnessTest,
    failure_signature_of,
    signature_of_conversion_error,
)
from tflite_testing._tflite.cutting import outermost_caller
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._workers.child import WorkerError

_USUAL_SAMPLE_COUNT = 8  # Some comparisons need several samples to find an output's scale or its signal.
_MAX_CALIBRATION_VALUES = 5_000_000


@dataclass(frozen=True)
class FailedTest:
    """A model test's options, and its failure: either a failed `check` or a `conversion_error`.

    `converts` says that the test converted the model itself, in a way that a reproducer can repeat.
    """

    originals: Originals
    conversion: ConversionOptions
    inputs: InputOptions
    verdict: VerdictOptions
    converts: bool
    check: Check | None = None
    conversion_error: ConversionFailed | None = None

    @property
    def has_external_source(self) -> bool:
        return bool(self.originals.source and isinstance(self.originals.source.framework, ExternalFramework))


def initial_candidate(
    failed: FailedTest, session: Session, folder: Path
) -> tuple[InterestingnessTest, FailingCandidate]:
    """Returns the interestingness test for a failed model test, and the first candidate that passes it.

    Raises RequestError if no candidate fails in the same way.
    """
    check, error = failed.check, failed.conversion_error
    target = signature_of_conversion_error(error) if error else check and failure_signature_of(check)
    assert isinstance(target, FailureSignature)
    device = check.device if check else BuiltinKernels()
    if target.is_hang:
        device = copy.copy(device)
        device.options = replace(device.options, run_timeout=min(device.options.run_timeout, HANG_SECONDS))
    conversion = replace(failed.conversion.with_mode_applied(), mode=DEFAULT_MODE, float_layers=(), recipe=None)
    if check and not failed.converts:
        conversion = replace(conversion, quantization=conversion.quantization or quantization_of(check))
    verdict = _verdict_options(failed)
    test = InterestingnessTest(
        session, folder, device, conversion, verdict, target, _passes_on_builtin(failed, session)
    )
    in_float = _in_float(test)
    candidates = _candidates_for_check(failed, check, test) if check else _candidates_for_conversion(failed, session)
    for candidate in filter(None, candidates):
        own = in_float if isinstance(candidate, ProgramCandidate) else test
        # A candidate has fewer samples than the test, so the initial one sets how many values later ones must keep.
        if outcome := replace(own, target=replace(own.target, compared_values=0)).try_candidate(candidate):
            return replace(own, target=replace(own.target, compared_values=outcome.failure.compared_values)), outcome
    raise RequestError(
        "This failure cannot be shrunk, because it does not reproduce in a standalone copy of the model. That happens "
        "if only your own comparison rule, a baseline or expected_outputs detects it, if it needs several signatures "
        "or many samples, if the framework cannot run the source, if ai-edge-quantizer raises an error, or if the "
        "converter fails on the whole file but not on its ops."
    )


def _in_float(test: InterestingnessTest) -> InterestingnessTest:
    """Returns the test for a conversion without quantization, where a wrong graph structure shows in the outputs."""
    target = test.target
    if target.kind == "wiring" and test.conversion.quantizes:
        target = replace(target, kind="outputs")
    return replace(test, conversion=test.conversion.without_quantization(), target=target)


def _verdict_options(failed: FailedTest) -> VerdictOptions:
    """Returns options that apply the first wrong output's limits to every output, since a candidate has new outputs."""
    limits = Limits()
    if failed.check:
        comparison = failed.check.comparison
        criteria = (comparison.criteria[output.signature, output.name] for output in comparison.wrong_outputs())
        limits = next((criterion.limits for criterion in criteria), limits)
    for_every_output = {
        name: {EVERY_OUTPUT: value}
        for name in ("rtol", "atol", "min_sqnr_db")
        if (value := getattr(limits, name)) is not None
    }
    return VerdictOptions(audit=failed.verdict.audit, limits=for_every_output)


def _passes_on_builtin(failed: FailedTest, session: Session) -> bool:
    """Returns whether the test failed on a delegate or device, while the model is correct on builtin kernels."""
    check = failed.check
    if check is None or check.device.name == BUILTIN:
        return False
    builtin = BuiltinKernels(check.device.options)
    return not session.compare(check.model, check.reference, builtin, failed.verdict).comparison.findings()


def _candidates_for_conversion(failed: FailedTest, session: Session) -> Iterator[ShrinkCandidate | None]:
    """Yields a candidate for each signature of a source that does not convert. It runs its first calibration sample."""
    assert failed.originals.source is not None
    source, calibrates = failed.originals.source.loaded, failed.conversion.with_mode_applied().calibrates
    for key, (samples, outputs) in session.worker().call(_calibration_samples, source, failed.inputs).items():
        rows = [samples[0], *(samples if calibrates and not failed.has_external_source else ())]
        whole = _extract(session, source, key, (Call(DEFAULT_SIGNATURE),), rows, outputs)
        yield from _parts_first(whole, failed, session)


def _candidates_for_check(
    failed: FailedTest, check: Check, test: InterestingnessTest
) -> Iterator[ShrinkCandidate | None]:
    """Yields the candidates for a failed check: the source, the file with the float model, and the file alone."""
    schedule, session, source = check.reference.schedule, test.session, failed.originals.source
    failing_call = check.device_run.failed_call or check.audit_call or check.comparison.failing_call()
    # A model that fails while loading has no failing call, so each signature is tried.
    for last in [failing_call] if failing_call else [call for call in next(schedule.sequences()) if call.fresh]:
        link, samples = check.reference.binding.links[last.signature], _samples(check, last)
        wrong = {name for finding in check.comparison.findings() for name in finding.outputs}
        outputs = {
            name: spec for name, spec in link.outputs.items() if f"{last.signature}/{name}" in wrong or not wrong
        }
        if source and _may_be_in_source(failed, check, test):
            rows = [samples.inputs(call) for call in samples.sequence]
            if test.conversion.calibrates and not failed.has_external_source:
                rows += session.worker().call(_calibration_samples, source.loaded, failed.inputs)[last.signature][0]
            whole = _extract(session, source.loaded, last.signature, tuple(samples.sequence), rows, list(outputs))
            yield from _parts_first(whole, failed, session)
        builtin, link = BuiltinKernels(test.device.options), replace(link, outputs=outputs)
        is_own_reference = test.builtin_must_pass or test.target.kind in ("kernel", "state")
        if not is_own_reference and (float_model := failed.originals.float_model()):
            yield from _candidates_for_two_files(check, float_model, link, samples, test)
        yield file_candidate(check.model, None, link, samples, builtin)


def _may_be_in_source(failed: FailedTest, check: Check, test: InterestingnessTest) -> bool:
    """Returns whether converting a piece of the source is the way to show a failure.

    Someone who fixes a kernel or a quantizer has no use for PyTorch or ONNX, and a file shrinks much faster.
    """
    if not check.reference.source or test.target.kind == "state":
        return False
    is_in_file = test.builtin_must_pass or test.target.kind in ("constant", "kernel") or check.is_rounding_loss
    return not failed.has_external_source or (check.device.on_host and not is_in_file)


def _parts_first(
    whole: ShrinkCandidate | None, failed: FailedTest, session: Session
) -> Iterator[ShrinkCandidate | None]:
    """Yields the likely parts of a PyTorch or ONNX model and then all of it, with fixed sizes and then dynamic ones."""
    if not isinstance(whole, ProgramCandidate):
        yield whole
        return
    check, error = failed.check, failed.conversion_error
    said = error.log if error else ""
    if check and check.device_run.failure and (failure := failure_signature_of(check)):
        said = " ".join(failure.tokens)
    layer, origin = _diagnosed_layer(failed, check, session) if check else ("", "")
    specs = check.model.signatures().values() if check else ()
    is_dynamic = any(None in (spec.shape or ()) for signature in specs for spec in signature.inputs.values())
    for ops in [*whole.likely_parts(layer, origin, said), None]:
        with contextlib.suppress(*WORKER_CALL_ERRORS):
            part = whole if ops is None else whole.with_only_ops(ops, session.worker())
            yield part and replace(part, open_axes={})
            if part and (is_dynamic or error) and any(map(part.open_axes.get, part.inputs)):
                yield part


def _diagnosed_layer(failed: FailedTest, check: Check, session: Session) -> tuple[str, str]:
    """Returns the layer that a diagnosis names and its origin, or empty strings."""
    assert failed.originals.source is not None
    diagnoser, call = CheckDiagnoser(session, failed.originals), check.audit_call or check.comparison.failing_call()
    if check.device_run.failure or call is None:
        found = diagnoser.failure(check) if check.device_run.failure else None
    else:
        found = diagnoser.mismatch(check.in_float or check, check.reference.schedule.up_to(call))[1]
    if found and found.op:
        return found.op.layer, found.op.origin
    last_suspect = found and found.find("source_layer")
    return (last_suspect["layer"], last_suspect["origin"]) if last_suspect else ("", "")


def _candidates_for_two_files(
    check: Check, float_model: Flatbuffer, link: Link, samples: FixedSchedule, test: InterestingnessTest
) -> Iterator[ShrinkCandidate | None]:
    """Yields candidates that compare the file with the float model: the part up to the first wrong op, and the whole.

    Two files may differ harmlessly inside, for example in where they apply a scale, and a cut there would show that
    difference instead of the bug. So they may be cut only at tensors where they agree, and at the first wrong op.
    """
    whole = file_candidate(check.model, float_model, link, samples, BuiltinKernels(test.device.options))
    if whole is None or test.target.kind == "constant" or check.device_run.failure or test.target.compared_values:
        yield whole
        return
    if check.audit_failure:
        found = check.audit_failure.diagnosis()
    else:
        found = locate_structure_error(test.session, check.in_float or check, float_model)[0]
    subgraph = check.model.entries[link.model_key].subgraph
    caller = found.op and outermost_caller(check.model, subgraph, check.model.ops(found.op.subgraph)[found.op.index])
    wrong_op = caller.index if caller else max(found.suspects, default=-1)
    wrong_tensors = [f"t{index}" for op in check.model.ops(subgraph) if op.index == wrong_op for index in op.outputs]
    worker = test.session.worker_for(whole.device)
    whole = whole.with_agreeing_counterparts(wrong_tensors, worker)
    yield whole.up_to(wrong_tensors, worker)
    yield whole


def _samples(check: Check, last: Call) -> FixedSchedule:
    """Returns the initial candidate's calls, which end with the failing call and any before it on its interpreter.

    For a stateless model that runs, other samples of the same shapes come first. All have the reference's layouts.
    """
    schedule = check.reference.schedule
    case = failing_case(check, schedule.up_to(last), [])
    link = check.reference.binding.links[last.signature]
    *earlier, failing = (link.from_model("inputs", inputs) for inputs in (*case.earlier_inputs, case.inputs))
    other_samples = (
        schedule.inputs(call)
        for call in schedule.calls()
        if call.signature == last.signature and call.ordinary and call.fresh and call != last
    )
    same_shapes = (sample for sample in other_samples if _shapes(sample) == _shapes(failing))
    smallest_output = min((value.size for value in (check.reference.expected(last) or {}).values()), default=1)
    count = _USUAL_SAMPLE_COUNT
    if any(criterion.numerics.quantization for criterion in check.comparison.criteria.values()):
        count = max(count, MIN_VALUES_IN_PART // max(smallest_output, 1))
    extra = 0 if state_ops(check.model) or check.device_run.failure else count - 1
    rows = [*itertools.islice(same_shapes, extra), *earlier, failing]
    kinds = [*["random"] * (len(rows) - 1), "random" if last.ordinary else last.kind]
    return FixedSchedule({Call(DEFAULT_SIGNATURE, kinds[number], number): row for number, row in enumerate(rows)}, {})


def _shapes(sample: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in sample.items()}


def _extract(session: Session, source: Any, *arguments: Any) -> ShrinkCandidate | None:
    """Calls `Source.extract` in the worker. Returns None if the source cannot be turned into a candidate."""
    try:
        return session.worker().call(methodcaller("extract", *arguments), source)
    except (RequestError, Crash, WorkerError):
        return None


def _calibration_samples(source: Source, inputs: InputOptions) -> dict[str, tuple[list[Tensors], list[str]]]:
    """Returns calibration samples and the names of the outputs, for each signature. Runs in the worker.

    Only samples with the first sample's shapes are kept, and only as many as are cheap to send between processes.
    """
    by_signature: dict[str, list[Tensors]] = defaultdict(list)
    data = source.calibration_data(inputs)
    for key, sample in data.samples():
        rows = by_signature[key]
        has_same_shapes = not rows or all(value.shape == rows[0][name].shape for name, value in sample.items())
        if has_same_shapes and len(rows) * sum(value.size for value in sample.values()) < _MAX_CALIBRATION_VALUES:
            rows.append(sample)
    return {key: (rows, list(data.signatures[key].outputs)) for key, rows in by_signature.items()}
