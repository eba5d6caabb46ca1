"""The entry points of diagnosis.

For a failed check, they say whether the difference is only round-off, where it starts, whether it is a known bug, and
what the workaround is.
"""

import contextlib
import math
import re
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

from tflite_testing._compare.rules import round_up
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE, NOISE_DOMINATED_DB, PERTURBATION
from tflite_testing._compare.values import decibels, finite_magnitude, largest, largest_error
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis, OutputResult
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact
from tflite_testing._devices.table import cause_for_device
from tflite_testing._diagnose.advice import Converter, FloatLayerSet, growing_float_layer_sets, with_advice
from tflite_testing._diagnose.case import DetailedDiagnosis, FailingCase, FailingGraph
from tflite_testing._diagnose.context import WORKER_CALL_ERRORS, Originals, failing_case
from tflite_testing._diagnose.diagnose import diagnose
from tflite_testing._diagnose.run_failure import diagnose_failure
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in
from tflite_testing._known_bugs.known_bug import ModelGraph, ObservedFailure
from tflite_testing._known_bugs.litert_torch import LOST_STATE
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._reference.sensitivity import Sensitivity, measure_sensitivity
from tflite_testing._run.session import AuditFailure, Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import WEIGHTED_OPS
from tflite_testing._tflite.numerics import is_rounded

# The types of a source's ops that compute nothing.
_ONLY_MOVE = re.compile("(?i)view|reshape|flatten|(un)?squeeze|permute|transpose|expand|clone|alias|identity|input")


@dataclass(frozen=True)
class CheckDiagnoser:
    """Diagnoses the failed checks of one model test: it picks the search that fits the failure, and adds advice.

    `converter` is None if no workaround can be tried, as when there is no source.
    """

    session: Session
    originals: Originals
    converter: Converter | None = None
    has_calibration_data: bool = False

    def mismatch(self, check: Check, schedule: FixedSchedule) -> tuple[Check, Diagnosis | None]:
        """Diagnoses the wrong outputs of the last call in `schedule`.

        Also returns the check, with a remark on each wrong output about the source's numerical sensitivity. The
        diagnosis is None if that sensitivity explains every wrong output, or if measuring it failed.
        """
        call, source = schedule.sequence[-1], check.reference.source
        wrong = _wrong_outputs_of(check, call)
        if source is not None:
            expected, actual = check.reference.expected(call) or {}, check.device_run.outputs(call) or {}
            perturb = any(output.rule in ("float", "tolerance") for output in wrong)
            try:
                sensitivity = self.session.worker().call(
                    measure_sensitivity, source.loaded, schedule, expected, perturb
                )
            except WORKER_CALL_ERRORS:
                return check, None
            is_explained, remarks = {}, {}
            for output in wrong:
                is_explained[output], remarks[output] = _compare_with_sensitivity(output, expected, actual, sensitivity)
            check = check.with_outputs(
                replace(output, details=remarks[output]) if output in remarks else output
                for output in check.comparison.outputs
            )
            wrong = [output for output in wrong if not is_explained[output]]
        if not wrong:
            return check, None
        found, graph = self._diagnose(check, schedule, wrong)
        if check.reference.rounds and not source and not is_rounded(check.model):
            return check, found.diagnosis.with_facts(Fact("reference_is_quantized"))
        if found.diagnosis.cause != "quantization":
            return check, self._with_new_conversion(check, found.diagnosis)
        layer_sets = (tuple(graph.layer(op) for op in graph.ops if op.index in ops) for ops in found.float_op_sets)
        return check, with_advice(found.diagnosis, layer_sets, check, self.converter, self.has_calibration_data)

    def failure(self, check: Check) -> Diagnosis:
        """Diagnoses a model that fails to run. If it failed while loading, each signature is tried in turn."""
        schedule = check.reference.schedule
        first_calls = {call.signature: call for call in next(schedule.sequences()) if call.fresh}
        for call in [check.device_run.failed_call] if check.device_run.failed_call else first_calls.values():
            case = self._with_layer_names(failing_case(check, schedule.up_to(call), []))
            if (found := diagnose_failure(case, check.device_run, self.session, self.originals)).cause != "unknown":
                break
        return self._with_kernel_workaround(check, found)

    def with_folded_layers(self, check: Check, found: Diagnosis) -> Diagnosis:
        """Names the source's other layers that are folded into a wrongly converted op, since any may be the cause."""
        if found.cause != "conversion" or not (op := found.op) or not op.origin or op.kernel not in WEIGHTED_OPS:
            return found
        types = self._by_index("fused_layers", check.model, op.subgraph).get(op.index, {})
        others = [name for name in types if name != op.layer and not _ONLY_MOVE.fullmatch(types[name])]
        if not others:
            return found
        return replace(found, facts=(found.facts[0], Fact("op_has_folded_layers", layers=others), *found.facts[1:]))

    def with_source_layers(self, check: Check) -> Check:
        """Names the ops of the audit's findings in the user's terms, if the source can tell where their layers are."""
        failure, findings = check.audit_failure, list(check.comparison.other_findings)
        if not failure or not (origins := self._by_index("origins", check.model, failure.op.subgraph)):
            return check
        layers = self._layer_names(check.model, failure.op.subgraph)
        for position, finding in enumerate(findings):
            op = finding.op
            if op and op.subgraph == failure.op.subgraph and op.index in origins and isinstance(finding.fact, Fact):
                op = replace(op, layer=layers[op.index], origin=origins[op.index])
                fact = finding.fact.changed("source_layer", layer=op.layer, origin=op.origin)
                findings[position] = replace(finding, fact=fact, op=op)
        if failure.op.index in origins:
            failure = replace(failure, layer=layers[failure.op.index], origin=origins[failure.op.index])
        return replace(
            check, audit_failure=failure, comparison=replace(check.comparison, other_findings=tuple(findings))
        )

    def audit_failure(self, check: Check, failure: AuditFailure) -> Diagnosis:
        """Turns the wrong op that the audit found into a diagnosis, with a workaround if the op's kernel is wrong."""
        layer = self._layer_names(check.model, failure.op.subgraph).get(failure.op.index)
        output_names = tuple(
            check.model.tensor(entry.subgraph, index).name
            for entry in check.model.entries.values()
            for index in entry.outputs.values()
        )
        # The audit knows only tensor names, and an output tensor is not named after its layer.
        if layer and failure.layer_name.startswith(output_names):
            failure = replace(failure, layer=layer)
        found = failure.diagnosis()
        if failure.float_ops:
            layer_sets = [self._layers_of(check.model, failure.float_ops)]
            return with_advice(found, layer_sets, check, self.converter, self.has_calibration_data)
        return (
            self._with_kernel_workaround(check, found, layer)
            if failure.device
            else self._with_new_conversion(check, found)
        )

    def with_known_bug(self, check: Check, found: Diagnosis) -> Diagnosis:
        """Adds a known bug and its workaround to the diagnosis, if the ops that it names match that bug's pattern.

        If the cause is the conversion and no op is named, the converter may have dropped the op, so the whole source
        is searched.
        """
        model, failure, source = check.model, check.device_run.failure, self.originals.source
        subgraph = found.op.subgraph if found.op else 0
        ops = [op for op in model.ops(subgraph) if op.index in ((found.op.index,) if found.op else found.suspects)]
        device = check.device.name if found.cause == cause_for_device(check.device) else BUILTIN
        sighting = ObservedFailure("mismatch", device, findings=check.comparison.findings())
        if failure:
            said = check.device_run.said or (found.op.kernel if found.op else "")
            sighting = ObservedFailure("run", device, said, check.device_run.crashed)
        if model.is_from_onnx2tf:
            sighting = replace(sighting, converter="onnx2tf")
        elif source:
            sighting = replace(sighting, converter=source.framework.converter())
        names = bugs_in(sighting, ModelGraph(model, subgraph).results(ops))
        is_the_converters = not found.find("file_is_not_from_source")  # Otherwise a new conversion lacks the bug.
        if source and is_the_converters and (found.cause == "conversion" or (failure and ops)):
            last = found.find("source_layer")  # Of several suspects.
            layers = [found.op.layer] if found.op else [last["layer"]] if last else []
            names = _known_bugs_in_source(self.session, source, sighting, model, ops, layers) + names
        return replace(found.with_facts(*_known_bug_facts(names[0])), known_fault=names[0]) if names else found

    def float_layer_sets(self, check: Check) -> list[FloatLayerSet]:
        """Returns ever larger sets of layers that may make a failed check pass if they are left in float."""
        plain, call = replace(self, converter=None), check.comparison.failing_call()  # It tries no workarounds.
        if check.audit_failure and check.audit_failure.float_ops:
            return [FloatLayerSet(self._layers_of(check.model, check.audit_failure.float_ops))]
        if check.device_run.failure or check.audit_failure:
            found = plain.audit_failure(check, check.audit_failure) if check.audit_failure else plain.failure(check)
            return [FloatLayerSet((found.op.layer,))] if found.op else []
        if call is None or check.in_float or not (wrong := _wrong_outputs_of(check, call)):
            return []
        return growing_float_layer_sets(*self._diagnose(check, check.reference.schedule.up_to(call), wrong))

    def _diagnose(
        self, check: Check, schedule: FixedSchedule, wrong: list[OutputResult]
    ) -> tuple[DetailedDiagnosis, FailingGraph]:
        case, source = self._with_layer_names(failing_case(check, schedule, wrong)), check.reference.source
        # A source that quantizes its own values is closer to the model than the float model is.
        originals = Originals(source) if source and check.reference.rounds and case.quantized else self.originals
        if source:  # The audit's run in float compares with the source without its FakeQuant nodes.
            originals = replace(originals, source=source)
        return diagnose(case, self.session, originals), FailingGraph(case)

    def _with_kernel_workaround(self, check: Check, found: Diagnosis, layer: str | None = None) -> Diagnosis:
        """Adds a workaround for an op whose kernel fails or is wrong, such as leaving that op's layer in float."""
        layer_sets = [(layer or found.op.layer,)] if found.op else []
        return with_advice(found, layer_sets, check, self.converter, self.has_calibration_data)

    def _with_new_conversion(self, check: Check, found: Diagnosis) -> Diagnosis:
        """Tests whether converting the source again fixes a wrong file that the user converted."""
        if found.cause != "conversion" or not self.converter or self.converter.options:
            return found
        return with_advice(found, [], check, self.converter, self.has_calibration_data)

    def _layers_of(self, model: Flatbuffer, ops: tuple[Op, ...]) -> tuple[str, ...]:
        """Returns the names of the layers that the ops compute, for --float_layers."""
        names = {subgraph: self._layer_names(model, subgraph) for subgraph in {op.subgraph for op in ops}}
        computing = (op for op in ops if op.code.name not in ("QUANTIZE", "DEQUANTIZE"))
        return tuple(dict.fromkeys(names[op.subgraph].get(op.index) or op.layer for op in computing))

    def _with_layer_names(self, case: FailingCase) -> FailingCase:
        place = case.model, case.model.entries[case.link.model_key].subgraph
        return replace(case, layers=self._layer_names(*place), origins=self._by_index("origins", *place))

    def _layer_names(self, model: Flatbuffer, subgraph: int) -> dict[int, str]:
        """Returns the source's layer name for each op of a subgraph, by op index, or nothing without a source."""
        return self._by_index("layers", model, subgraph)

    def _by_index(self, method: str, model: Flatbuffer, subgraph: int) -> dict[int, Any]:
        """Returns what a method of the source says about each op of a subgraph."""
        if source := self.originals.source:
            with contextlib.suppress(*WORKER_CALL_ERRORS):
                names = self.session.worker().call(methodcaller(method, model), source.loaded)
                return {op.index: name for op, name in names.items() if op.subgraph == subgraph}
        return {}


def known_bug_behind_conversion_error(failure: ConversionFailed, session: Session, source: OpenSource) -> list[Fact]:
    """Returns facts that name the known bug behind a converter's error and its workaround, if there is such a bug."""
    sighting = ObservedFailure(
        "convert", BUILTIN, failure.said, failure.crashed, converter=source.framework.converter()
    )
    is_worth_loading = any(bug.could_cause(sighting) for bug in KNOWN_BUGS.values())
    names = _known_bugs_in_source(session, source, sighting) if is_worth_loading else []
    return _known_bug_facts(names[0]) if names else []


def known_bug_behind_lost_state() -> list[Fact]:
    """Returns facts that name the known bug by which a converted model has no state, and its workaround."""
    return _known_bug_facts(LOST_STATE)


def locate_structure_error(
    session: Session, check: Check, float_model: Flatbuffer
) -> tuple[Diagnosis, int | None, float]:
    """Finds the first op at which the model of a failed check differs from `float_model`, without using TensorFlow.

    Returns the diagnosis, the index of the wrong op's output tensor, and the largest error in that tensor.
    """
    call = check.comparison.failing_call()
    assert call is not None
    case = failing_case(check, check.reference.schedule.up_to(call), _wrong_outputs_of(check, call))
    found = diagnose(case, session, Originals(None, lambda: float_model))
    return found.diagnosis, found.wrong_tensor, found.largest_error


def _wrong_outputs_of(check: Check, call: Call) -> list[OutputResult]:
    """Returns the check's wrong outputs in the signature of `call`."""
    return [output for output in check.comparison.wrong_outputs() if output.signature == call.signature]


def _known_bug_facts(name: str) -> list[Fact]:
    bug = KNOWN_BUGS[name]
    return [
        Fact("known_bug", name=name, title=bug.title, cause=bug.cause),
        Fact("known_workaround", workaround=bug.workaround),
    ]


def _known_bugs_in_source(session: Session, source: OpenSource, *arguments: Any) -> list[str]:
    with contextlib.suppress(*WORKER_CALL_ERRORS):
        return session.worker().call(methodcaller("known_bugs", *arguments), source.loaded)
    return []


def _compare_with_sensitivity(
    output: OutputResult, expected: Tensors, actual: Tensors, sensitivity: Sensitivity
) -> tuple[bool, tuple[Fact, ...]]:
    """Returns whether the source's numerical sensitivity explains an output's mismatch, and remarks that say so."""
    name, random_ops = output.name, sensitivity.random_ops
    remarks = (Fact("draws_random_numbers", ops=list(random_ops), output=name),) if random_ops else ()
    if name not in sensitivity.floor or output.largest_error is None or not is_inexact(dtype_name(expected[name])):
        return False, remarks
    error, variation = largest_error(expected[name], actual[name]), sensitivity.floor[name]
    if error == math.inf:  # NaN or inf, which the finding reports already.
        return False, remarks
    framework = sensitivity.framework
    measured = Fact("reference_moves", framework=framework, by=variation)
    size = largest(finite_magnitude(expected[name]))
    if output.rule == "tolerance" and 0 < error <= PERTURBATION * size and error > NOISE_ALLOWANCE * variation:
        measured = Fact("error_is_tiny", fraction=error / size)  # The user's tolerance is tighter than float32.
    elif not 0 < error <= NOISE_ALLOWANCE * variation < math.inf:
        return False, (*remarks, Fact("not_round_off", error=error, measured=measured))
    # No tolerance is suggested if it would be large enough to pass a wrong model too.
    hides_signal = decibels(size**2, error**2) < NOISE_DOMINATED_DB
    atol = None if hides_signal else round_up(NOISE_ALLOWANCE * max(output.largest_error, variation))
    within = Fact("within_round_off", error=error, measured=measured, output=name, atol=atol)
    return True, (*remarks, within)
