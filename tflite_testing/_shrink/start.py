"""From a red test to the first specimen that fails as it does."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed, Crash, RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.advice import quantization_of
from tflite_testing._diagnose.context import Originals, failing_case
from tflite_testing._diagnose.explain import locate_structure_error
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._frameworks.protocol import Source
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._options.conversion import BUILTIN, DEFAULT_MODE, ConversionOptions
from tflite_testing._options.notations import EVERY_OUTPUT
from tflite_testing._options.table import InputOptions, Limits, VerdictOptions
from tflite_testing._reference.binding import Link
from tflite_testing._run.running import HANG_SECONDS
from tflite_testing._run.session import Check, Session
from tflite_testing._shrink.file_candidate import file_candidate
from tflite_testing._shrink.trial import (
    FailingCandidate,
    FailureSignature,
    InterestingnessTest,
    of_conversion,
    symptom_of,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._workers.child import WorkerError

_MOST_SAMPLES = 8  # Some rules need several to find an output's scale or its signal.
_CALIBRATION_VALUES = 5_000_000


@dataclass(frozen=True)
class Failure:
    """Either a `check` that failed, or a `conversion_error`. `converts` says that the model was converted by us."""

    originals: Originals
    conversion: ConversionOptions
    inputs: InputOptions
    verdict: VerdictOptions
    converts: bool
    check: Check | None = None
    conversion_error: ConversionFailed | None = None


def first_outcome(failure: Failure, session: Session, folder: Path) -> tuple[InterestingnessTest, FailingCandidate]:
    """A piece of the source if its conversion fails alike, and else a piece of the file."""
    check = failure.check
    symptom = of_conversion(failure.conversion_error) if failure.conversion_error else check and symptom_of(check)
    assert isinstance(symptom, FailureSignature)
    device = check.device if check else BuiltinKernels()
    if symptom.is_hang:
        device = copy.copy(device)
        device.options = replace(device.options, run_timeout=min(device.options.run_timeout, HANG_SECONDS))
    conversion = replace(failure.conversion.under_mode(), mode=DEFAULT_MODE, float_layers=(), recipe=None)
    if check and not failure.converts:
        conversion = replace(conversion, quantization=conversion.quantization or quantization_of(check))
    bench = InterestingnessTest(
        session, folder, device, conversion, _verdict(failure), symptom, _spares_builtin(failure, session)
    )
    for candidate in _of_check(failure, check, bench) if check else _of_source(failure, session):
        # It has fewer samples than the test, and so sets its own number of values to keep.
        if candidate and (outcome := replace(bench, first=replace(symptom, compared=0)).failing(candidate)):
            return replace(bench, first=replace(symptom, compared=outcome.symptom.compared)), outcome
    raise RequestError(
        "This failure does not come back in a model that can be shrunk. That is so if only your own rule, a baseline "
        "or expected_outputs show it, if it takes several signatures or many samples, if TensorFlow cannot run the "
        "source, or if the converter fails only on the SavedModel and not on its frozen graph."
    )


def _verdict(failure: Failure) -> VerdictOptions:
    """A piece has other outputs, so the limits of the first wrong one hold for them all."""
    criteria, outputs = (
        (failure.check.comparison.criteria, failure.check.comparison.wrong_outputs()) if failure.check else ({}, ())
    )
    wrong = next((criteria[one.signature, one.name].limits for one in outputs), Limits())
    limits = {
        name: {EVERY_OUTPUT: value}
        for name in ("rtol", "atol", "min_sqnr_db")
        if (value := getattr(wrong, name)) is not None
    }
    return VerdictOptions(audit=failure.verdict.audit, limits=limits)


def _spares_builtin(failure: Failure, session: Session) -> bool:
    check = failure.check
    if check is None or check.device.name == BUILTIN:
        return False
    builtin = BuiltinKernels(check.device.options)
    return not session.compare(check.model, check.reference, builtin, failure.verdict).comparison.findings()


def _of_source(failure: Failure, session: Session) -> Iterator[ShrinkCandidate | None]:
    """For each signature, with its first sample to calibrate on as the one to run."""
    assert failure.originals.source is not None
    source = failure.originals.source.loaded
    for key, (samples, outputs) in session.worker().call(_calibration, source, failure.inputs).items():
        rows = [samples[0], *(samples if failure.conversion.under_mode().calibrates else ())]
        yield _of_graph(session, source, key, (Call(DEFAULT_SIGNATURE),), rows, outputs)


def _of_check(failure: Failure, check: Check, bench: InterestingnessTest) -> Iterator[ShrinkCandidate | None]:
    schedule, session, source = check.reference.schedule, bench.session, failure.originals.source
    call = check.device_run.failed_call or check.audit_call or check.comparison.failing_call()
    for last in [call] if call else [one for one in next(schedule.sequences()) if one.fresh]:
        link, samples = check.reference.binding.links[last.signature], _samples(check, last)
        named = {name for finding in check.comparison.findings() for name in finding.outputs}
        outputs = {
            name: spec for name, spec in link.outputs.items() if f"{last.signature}/{name}" in named or not named
        }
        if source and check.reference.source and bench.first.kind != "state":
            rows = [samples.inputs(one) for one in samples.sequence]
            if bench.conversion.calibrates:
                rows += session.worker().call(_calibration, source.loaded, failure.inputs)[last.signature][0]
            yield _of_graph(session, source.loaded, last.signature, tuple(samples.sequence), rows, list(outputs))
        builtin, link = BuiltinKernels(bench.device.options), replace(link, outputs=outputs)
        is_own_reference = bench.spares_builtin or bench.first.kind in ("kernel", "state")
        if not is_own_reference and (form := failure.originals.float_model()):
            yield from _of_pair(check, form, link, samples, bench)
        yield file_candidate(check.model, None, link, samples, builtin)


def _of_pair(
    check: Check, form: Flatbuffer, link: Link, samples: FixedSchedule, bench: InterestingnessTest
) -> Iterator[ShrinkCandidate | None]:
    """Two files may differ harmlessly inside, as in where they apply a scale. A cut there would show that instead."""
    whole = file_candidate(check.model, form, link, samples, BuiltinKernels(bench.device.options))
    if whole is None or bench.first.kind == "constant" or check.device_run.failure or bench.first.compared:
        yield whole
        return
    if check.audit_failure:
        last = check.audit_failure.op.index
    else:
        found = locate_structure_error(bench.session, check.in_float or check, form)[0]
        last = found.op.index if found.op else max(found.suspects, default=-1)
    subgraph = check.model.entries[link.model_key].subgraph
    wrong = [f"t{index}" for op in check.model.ops(subgraph) if op.index == last for index in op.outputs]
    worker = bench.session.worker_for(whole.device)
    whole = whole.cut_only_where_alike(wrong, worker)
    yield whole.up_to(wrong, worker)
    yield whole


def _samples(check: Check, last: Call) -> FixedSchedule:
    """The failing call comes last, after those before it on its interpreter. Without state, others come first."""
    case = failing_case(check, check.reference.schedule.up_to(last), [])
    shapes, schedule = {name: value.shape for name, value in case.inputs.items()}, check.reference.schedule
    others = (
        one
        for one in schedule.calls()
        if one.signature == last.signature and one.ordinary and one.fresh and one != last
    )
    alike = (
        one for one in map(schedule.inputs, others) if {name: value.shape for name, value in one.items()} == shapes
    )
    values = min((value.size for value in (check.reference.expected(last) or {}).values()), default=1)
    is_quantized = any(one.numerics.quantization for one in check.comparison.criteria.values())
    count = max(_MOST_SAMPLES, FEWEST_VALUES_IN_PART // max(values, 1) * is_quantized)
    more = 0 if state_ops(check.model) or check.device_run.failure else count - 1
    rows = [*itertools.islice(alike, more), *case.earlier, case.inputs]
    kinds = [*["random"] * (len(rows) - 1), "random" if last.ordinary else last.kind]
    return FixedSchedule({Call(DEFAULT_SIGNATURE, kinds[number], number): row for number, row in enumerate(rows)}, {})


def _of_graph(session: Session, source: Any, *arguments: Any) -> ShrinkCandidate | None:
    try:
        return session.worker().call(methodcaller("extract", *arguments), source)
    except (RequestError, Crash, WorkerError):
        return None


def _calibration(source: Source, inputs: InputOptions) -> dict[str, tuple[list[Tensors], list[str]]]:
    """In the worker. By signature: samples of one shape, as many as are cheap to carry, and its outputs."""
    found: dict[str, list[Tensors]] = defaultdict(list)
    data = source.calibration_data(inputs)
    for key, sample in data.samples():
        rows = found[key]
        is_alike = not rows or all(value.shape == rows[0][name].shape for name, value in sample.items())
        rows += [sample] * (is_alike and len(rows) * sum(value.size for value in sample.values()) < _CALIBRATION_VALUES)
    return {key: (rows, list(data.signatures[key].outputs)) for key, rows in found.items()}
