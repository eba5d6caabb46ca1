"""After a red check: whether a difference is normal, where it starts, and the way out. No verdict changes here.

Names the known fault behind a red test, if the model holds its pattern where the blame lies.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

from tflite_testing._compare.rules import round_up
from tflite_testing._compare.thresholds import DROWNED_DB, NOISE_ALLOWANCE
from tflite_testing._compare.values import decibels, finite_magnitude, largest, largest_error
from tflite_testing._core.errors import ConversionFailed, Crash, Killed, ModelError, RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis, OutputResult
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact
from tflite_testing._devices.table import side_of
from tflite_testing._diagnose.advice import Converter, RecipeStep, ladder_of, with_advice
from tflite_testing._diagnose.case import FailingCase, FailingGraph, Lead
from tflite_testing._diagnose.context import Originals, failing_case
from tflite_testing._diagnose.diagnose import diagnose
from tflite_testing._diagnose.run_failure import diagnose_failure
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in
from tflite_testing._known_bugs.known_bug import FileConditions, Sighting
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._reference.sensitivity import Sensitivity, measure_sensitivity
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.child import WorkerError


def with_known_bug(found: Diagnosis, check: Check, session: Session, source: OpenSource | None) -> Diagnosis:
    """If the conversion is to blame and no op is, the op may be one that it has dropped, anywhere in the source."""
    model, failure = check.model, check.device_run.failure
    subgraph = found.op.subgraph if found.op else 0
    ops = [op for op in model.ops(subgraph) if op.index in ((found.op.index,) if found.op else found.suspects)]
    device = check.device.name if found.cause == side_of(check.device) else BUILTIN
    sighting = Sighting("mismatch", device, findings=check.comparison.findings())
    if failure:
        sighting = Sighting("run", device, check.device_run.said, check.device_run.crashed)
    names = bugs_in(sighting, FileConditions(model, subgraph).results(ops))
    if source and (found.cause == "conversion" or (failure and ops)):
        layers = [found.op.layer] if found.op else []
        names = _in_source(session, source, sighting, model, ops, layers) + names
    return replace(found.with_facts(*_facts(names[0])), known_fault=names[0]) if names else found


def behind_conversion_error(failure: ConversionFailed, session: Session, source: OpenSource) -> list[Fact]:
    """Returns the known bug behind a converter's error and its workaround, if there is one."""
    sighting = Sighting("convert", BUILTIN, failure.said, failure.crashed)
    is_worth_loading = any(fault.could_cause(sighting) for fault in KNOWN_BUGS.values())
    names = _in_source(session, source, sighting) if is_worth_loading else []
    return _facts(names[0]) if names else []


def _facts(name: str) -> list[Fact]:
    bug = KNOWN_BUGS[name]
    return [
        Fact("known_bug", name=name, title=bug.title, cause=bug.cause),
        Fact("known_workaround", workaround=bug.workaround),
    ]


def _in_source(session: Session, source: OpenSource, *arguments: Any) -> list[str]:
    with contextlib.suppress(Crash, Killed, WorkerError, ModelError, RequestError):  # The verdict stands.
        return session.worker().call(methodcaller("known_bugs", *arguments), source.loaded)
    return []


@dataclass(frozen=True)
class Explainer:
    """`converter` is None without a source. `has_data` says that the user gave samples to calibrate on."""

    session: Session
    originals: Originals
    converter: Converter | None = None
    has_data: bool = False

    def mismatch(self, check: Check, schedule: FixedSchedule) -> tuple[Check, Diagnosis | None]:
        """`schedule` ends with the failing call. The new check's outputs allow for the source's sensitivity."""
        call, source, outputs = schedule.sequence[-1], check.reference.source, check.comparison.outputs
        wrong = [output for output in check.comparison.wrong_outputs() if output.signature == call.signature]
        if source is not None:
            expected, actual = check.reference.expected(call) or {}, check.device_run.outputs(call) or {}
            nudge = any(output.rule in ("float", "tolerance") for output in wrong)
            try:
                noise = self.session.worker().call(measure_sensitivity, source.loaded, schedule, expected, nudge)
            except (Crash, Killed, WorkerError, ModelError, RequestError):
                return check, None
            remarks = {output: _remarks(output, expected, actual, noise) for output in wrong}
            check = check.with_outputs(
                replace(one, details=remarks[one][1]) if one in remarks else one for one in outputs
            )
            wrong = [output for output in wrong if not remarks[output][0]]
        if not wrong:
            return check, None
        lead, graph = self._lead(check, schedule, wrong)
        layers = (tuple(graph.layer(op) for op in graph.ops if op.index in chosen) for chosen in lead.float_ops)
        if check.reference.rounds and not source and not is_rounded(check.model):
            return check, lead.diagnosis.with_facts(Fact("reference_is_quantized"))
        if lead.diagnosis.cause != "quantization":
            return check, lead.diagnosis
        return check, with_advice(lead.diagnosis, layers, check, self.converter, self.has_data)

    def layers_to_leave(self, check: Check) -> list[RecipeStep]:
        """Ever larger sets of layers, which may turn a red check green when they are left in float."""
        untried, call = replace(self, converter=None), check.comparison.failing_call()
        if check.device_run.failure or check.audit_failure:
            found = untried.audit_failure(check, check.audit_failure) if check.audit_failure else untried.failure(check)
            return [RecipeStep((found.op.layer,))] if found.op else []
        wrong = [one for one in check.comparison.wrong_outputs() if call and one.signature == call.signature]
        if call is None or not wrong or check.in_float:
            return []
        lead, graph = self._lead(check, check.reference.schedule.up_to(call), wrong)
        return ladder_of(lead, graph)

    def failure(self, check: Check) -> Diagnosis:
        """Of a failure to run. One in loading may come from any signature."""
        schedule = check.reference.schedule
        firsts = {call.signature: call for call in next(schedule.sequences()) if call.fresh}
        for call in [check.device_run.failed_call] if check.device_run.failed_call else firsts.values():
            case = self._with_layers(failing_case(check, schedule.up_to(call), []))
            if (found := diagnose_failure(case, check.device_run, self.session, self.originals)).cause != "unknown":
                break
        return self._way_around(check, found)

    def audit_failure(self, check: Check, fault: AuditFailure) -> Diagnosis:
        """The audit knows only the file's names, and the op that gives an output has lost its layer's."""
        layer = self._layers(check.model, fault.op.subgraph).get(fault.op.index)
        outputs = (
            check.model.tensor(one.subgraph, index).name
            for one in check.model.entries.values()
            for index in one.outputs.values()
        )
        is_lost = layer and fault.layer_name.startswith(tuple(outputs))
        found = (replace(fault, layer=layer) if is_lost else fault).diagnosis()
        return self._way_around(check, found, layer) if fault.device else found

    def with_known_bug(self, check: Check, found: Diagnosis) -> Diagnosis:
        return with_known_bug(found, check, self.session, self.originals.source)

    def _lead(self, check: Check, schedule: FixedSchedule, wrong: list[OutputResult]) -> tuple[Lead, FailingGraph]:
        case, source = self._with_layers(failing_case(check, schedule, wrong)), check.reference.source
        # A source that rounds is nearer to the model than its float form is.
        originals = Originals(source) if source and check.reference.rounds and case.quantized else self.originals
        return diagnose(case, self.session, originals), FailingGraph(case)

    def _way_around(self, check: Check, found: Diagnosis, layer: str | None = None) -> Diagnosis:
        """For an op whose kernel fails or is wrong."""
        layers = [(layer or found.op.layer,)] if found.op else []
        return with_advice(found, layers, check, self.converter, self.has_data)

    def _with_layers(self, case: FailingCase) -> FailingCase:
        return replace(case, layers=self._layers(case.model, case.model.entries[case.link.model_key].subgraph))

    def _layers(self, model: Flatbuffer, subgraph: int) -> dict[int, str]:
        if source := self.originals.source:
            with contextlib.suppress(Crash, Killed, WorkerError, ModelError, RequestError):
                found = self.session.worker().call(methodcaller("layers", model), source.loaded)
                return {op.index: name for op, name in found.items() if op.subgraph == subgraph}
        return {}


def locate_structure_error(
    session: Session, check: Check, float_model: Flatbuffer
) -> tuple[Diagnosis, int | None, float]:
    """For the audit, whose `check` of a model in float has failed. It needs no TensorFlow."""
    call = check.comparison.failing_call()
    assert call is not None
    wrong = [one for one in check.comparison.wrong_outputs() if one.signature == call.signature]
    case = failing_case(check, check.reference.schedule.up_to(call), wrong)
    lead = diagnose(case, session, Originals(None, lambda: float_model))
    return lead.diagnosis, lead.tensor, lead.distance


def _remarks(
    output: OutputResult, expected: Tensors, actual: Tensors, noise: Sensitivity
) -> tuple[bool, tuple[Fact, ...]]:
    """Whether TensorFlow's own noise accounts for an output's mismatch, and what it says about it."""
    name = output.name
    said = (Fact("draws_random_numbers", ops=list(noise.random_ops), output=name),) if noise.random_ops else ()
    if name not in noise.floor or output.largest_error is None or not is_inexact(dtype_name(expected[name])):
        return False, said
    error, floor = largest_error(expected[name], actual[name]), noise.floor[name]
    if error == math.inf:  # NaN or inf, which the finding has said already.
        return False, said
    framework = noise.framework
    measured = Fact("reference_moves", framework=framework, by=floor)
    if not 0 < error <= NOISE_ALLOWANCE * floor < math.inf:
        return False, (*said, Fact("not_round_off", error=error, measured=measured))
    is_drowned = decibels(largest(finite_magnitude(expected[name])) ** 2, error**2) < DROWNED_DB
    atol = None if is_drowned else round_up(NOISE_ALLOWANCE * max(output.largest_error, floor))
    within = Fact("within_round_off", error=error, framework=framework, measured=measured, output=name, atol=atol)
    return True, (*said, within)
