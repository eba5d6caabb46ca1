"""Decides which side is at fault for a mismatch, trying the cheapest explanations first."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.table import side_of
from tflite_testing._diagnose.case import (
    CannotTell,
    FailingCase,
    FailingGraph,
    Lead,
    Part,
    op_list,
    record_activations,
    run_fresh,
)
from tflite_testing._diagnose.context import Inquiry, Investigation, Originals
from tflite_testing._diagnose.delegate_bug import find_delegate_fault
from tflite_testing._diagnose.distance import ROUND_OFF, decibels, output_error
from tflite_testing._run.session import Session
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.child import WorkerError, WorkerObject

_CLEARLY_CLOSER = 0.1
_CLEARLY_LESS_NOISE = 0.5
_MAX_SOUND_FLOAT_ERROR = 100 * ROUND_OFF
_SHARE_OF_TIME_FOR_RANKING = 0.5


def diagnose(case: FailingCase, session: Session, originals: Originals) -> Lead:
    """Never raises. A worker is stopped if the time runs out."""
    inquiry = _Mismatch(case, session, originals)
    try:
        return inquiry.lead()
    except Exception as error:  # Whatever goes wrong here, the verdict stands.
        return Lead(inquiry.cannot_tell(error))


class _Mismatch(Inquiry):
    def lead(self) -> Lead:
        case = self.case
        if not output_error(case.actual, case.expected, case.wrong_outputs):
            raise CannotTell("the values are equal on this sample")
        if swapped := self._swapped_outputs():
            return Lead(swapped)
        is_used = not case.call.fresh or not case.device.on_host  # A device loads a model without state only once.
        if is_used and self._is_right(self.on(case.device, run_fresh), case.expected):
            if case.call.step is not None and not FailingGraph(case).stateful_ops():
                raise CannotTell(
                    "this step is right on the reference's inputs, so the error builds up from step to step"
                )
            return Lead(self._state(in_reference_too=False))
        try:
            builtin = self.on(self.builtin, run_fresh)
        except ModelError as error:
            raise CannotTell(f"the builtin kernels, which show inner tensors, cannot run it ({error})") from None
        if not self.is_on_builtin and self._is_right(builtin, case.expected):
            return Lead(self._device_fault(builtin))
        if case.device.precision and not is_rounded(case.model):  # Only the device rounds, and the host is wrong too.
            self.case = replace(case, quantized=False, actual=builtin)
        lead = self._look_inside(builtin)
        if lead.diagnosis.cause == "conversion" and self._xnnpack_is_right():
            return Lead(replace(lead.diagnosis.with_facts(Fact("xnnpack_agrees")), cause="builtin kernels"))
        return lead

    def _look_inside(self, builtin: Tensors) -> Lead:
        leads = []
        for investigation in self.investigations():
            try:
                leads.append(self._compare(investigation, builtin))
            except (CannotTell, Crash, WorkerError) as error:
                leads.append(Lead(self.cannot_tell(error)))
            if leads[-1].diagnosis.cause != "unknown" and not leads[-1].diagnosis.suspects:
                return leads[-1]
        if not leads:
            raise CannotTell("only a source or another TFLite model has inner tensors to compare with")
        return min(reversed(leads), key=lambda lead: len(lead.diagnosis.suspects) or np.inf)

    def _compare(self, investigation: WorkerObject[Investigation], builtin: Tensors) -> Lead:
        case, reference = self.case, self.ask(Investigation.fresh_reference, investigation)
        is_stateful = bool(FailingGraph(case).stateful_ops()) and not case.call.fresh
        if not is_stateful and not self._is_right(reference, case.expected):
            raise CannotTell(
                "the source, run op by op, does not give the expected outputs. If those are recorded, check them"
            )
        if self._is_right(builtin, reference):
            if is_stateful:
                return Lead(self._state(in_reference_too=True))
            raise CannotTell("the difference did not come back when the sample was run again")
        activations = self.on(case.device if case.device.shows_tensors else self.builtin, record_activations)
        return self.ask(
            Investigation.compare, investigation, activations, self.seconds_left() * _SHARE_OF_TIME_FOR_RANKING
        )

    def _swapped_outputs(self) -> Diagnosis | None:
        case, holders = self.case, []
        for name in case.wrong_outputs:
            own = self._error({name: case.actual[name]}, case.expected, [name])
            others = {
                other: self._error({other: case.actual[name]}, case.expected, [other])
                for other in case.wrong_outputs
                if other != name and case.expected[other].shape == case.actual[name].shape
            }
            closest = min(others, key=others.__getitem__, default=None)
            if closest is None or not self._is_small(others[closest], own):
                return None
            holders.append((name, closest))
        if len({other for _, other in holders}) < len(holders):
            return None
        return Diagnosis("swapped outputs", (Fact("swapped_outputs", holders=holders), Fact("check_output_order")))

    def _state(self, in_reference_too: bool) -> Diagnosis:
        found = Diagnosis("state", (Fact("leftover_state", in_reference_too=in_reference_too),))
        ops = FailingGraph(self.case).stateful_ops()
        return found.with_facts(Fact("stateful_ops", ops=op_list(ops))) if ops else found

    def _device_fault(self, builtin: Tensors) -> Diagnosis:
        device, cause, right_in_float32 = self.case.device, side_of(self.case.device), None
        try:
            if device.precision and (exact := device.in_float32()):
                outputs = self.on(exact, run_fresh)
                if right_in_float32 := self._is_right(outputs, self.case.expected):
                    cause = "float16"
                else:
                    self.case = replace(self.case, device=exact, actual=outputs)
            found = self.on(self.case.device, find_delegate_fault, self.builtin, builtin, cause)
        except Exception as error:  # The side at fault is known even so.
            found = replace(self.cannot_tell(error), cause=cause)
        is_float16 = found.cause == "float16"
        side = Fact("device_at_fault", device=device.title, is_float16=is_float16, right_in_float32=right_in_float32)
        return replace(found, facts=(side, *found.facts))

    def _xnnpack_is_right(self) -> bool:
        try:
            return self.is_on_builtin and self._is_right(
                self.on(Xnnpack(self.builtin.options), run_fresh), self.case.expected
            )
        except (ModelError, Crash):
            return False

    def _is_right(self, outputs: Tensors, reference: Tensors) -> bool:
        """Whether the outputs are near their reference, and far nearer than the failing call's were to theirs."""
        case, names = self.case, self.case.wrong_outputs
        return self._is_small(self._error(outputs, reference, names), self._error(case.actual, case.expected, names))

    def _is_small(self, error: float, wrong_error: float) -> bool:
        if self.case.quantized:
            return decibels(error) >= self.case.min_sqnr_db and error < _CLEARLY_LESS_NOISE * wrong_error
        return error <= _MAX_SOUND_FLOAT_ERROR and error < _CLEARLY_CLOSER * wrong_error

    def _error(self, outputs: Tensors, reference: Tensors, names: Collection[str]) -> float:
        if self.case.quantized and all(_are_like_floats(outputs[name], reference[name]) for name in names):
            return max(self.case.parts.get(name, Part()).noise_ratio(outputs[name], reference[name]) for name in names)
        return output_error(outputs, reference, names)


def _are_like_floats(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.dtype.kind == second.dtype.kind == "f"
