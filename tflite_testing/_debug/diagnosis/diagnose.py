"""Decides which side is at fault, trying the cheapest explanations first. Native code runs in workers."""

import dataclasses
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from tflite_testing._base.errors import ModelError
from tflite_testing._base.results import Cause, Diagnosis
from tflite_testing._base.tensors import Tensors
from tflite_testing._check.session import Session
from tflite_testing._debug.diagnosis import wording
from tflite_testing._debug.diagnosis.case import CannotTell, FailingCase, FailingGraph, record_activations, run_fresh
from tflite_testing._debug.diagnosis.delegate_fault import find_delegate_fault
from tflite_testing._debug.diagnosis.distance import ROUND_OFF, decibels, noise_ratio, output_error
from tflite_testing._debug.diagnosis.investigation import Investigation
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._devices.protocol import Device
from tflite_testing._process.child import Resident
from tflite_testing._process.worker import Crash
from tflite_testing._source.load import OpenSource

T = TypeVar("T")

_CLEARLY_CLOSER = 0.1
_CLEARLY_LESS_NOISE = 0.5
_MAX_SOUND_FLOAT_ERROR = 100 * ROUND_OFF
_SHARE_OF_TIME_FOR_RANKING = 0.5


def diagnose(case: FailingCase, session: Session, source: OpenSource | None) -> Diagnosis:
    """Never raises. A worker is stopped if the time runs out."""
    try:
        return _Inquiry(case, session, source).diagnosis()
    except Exception as error:  # Whatever goes wrong here, the verdict stands.
        return Diagnosis("unknown", (wording.cannot_tell(_reason(error, case)),))


def _reason(error: Exception, case: FailingCase) -> str:
    if isinstance(error, CannotTell):
        return str(error)
    if isinstance(error, Crash):
        limit = f"the search did not end within {case.budget.seconds:g} seconds"
        return limit if error.timed_out else f"the search {error}"
    last_line = str(error).strip().rpartition("\n")[2]
    return f"the search failed ({last_line.rstrip('.') or type(error).__name__})"


class _Inquiry:
    def __init__(self, case: FailingCase, session: Session, source: OpenSource | None) -> None:
        self._case, self._session, self._source = case, session, source
        self._builtin = BuiltinKernels(case.device.options)
        self._deadline = time.monotonic() + case.budget.seconds

    def diagnosis(self) -> Diagnosis:
        case = self._case
        if not output_error(case.actual, case.expected, case.wrong_outputs):
            raise CannotTell("the values are equal on this sample")
        if swapped := self._swapped_outputs():
            return swapped
        if case.right_when_fresh:
            return self._state("The same sample is right on a new interpreter")
        builtin = self._on(self._builtin, run_fresh)
        if case.device.name != self._builtin.name and self._is_right(builtin, case.expected):
            return self._device_fault(builtin)
        if self._source is None:
            raise CannotTell("only a TensorFlow source (tensorflow_model) has inner tensors to compare with")
        investigation = Resident(Investigation, (self._source.loaded, case))
        reference = self._session.worker().call(
            Investigation.fresh_reference, investigation, timeout=self._seconds_left()
        )
        if self._is_right(builtin, reference):
            if FailingGraph(case).stateful_ops():
                return self._state("Both models agree on this sample when they start afresh")
            raise CannotTell("the difference did not come back when the sample was run again")
        activations = self._on(case.device if case.device.shows_tensors else self._builtin, record_activations)
        seconds = self._seconds_left()
        found = self._session.worker().call(
            Investigation.compare, investigation, activations, seconds * _SHARE_OF_TIME_FOR_RANKING, timeout=seconds
        )
        if found.cause == "conversion" and self._xnnpack_is_right():
            line = "XNNPACK agrees with TensorFlow, so the conversion is right and the builtin kernel is at fault."
            return dataclasses.replace(found, cause="builtin kernels", lines=(*found.lines, line))
        return found

    def _swapped_outputs(self) -> Diagnosis | None:
        case, holders = self._case, []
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
        pairs = "; ".join(f"{name} holds the reference's {other}" for name, other in holders)
        lines = (f"The outputs are swapped: {pairs}.", "Check their names and order in the signature or output_layer.")
        return Diagnosis("swapped outputs", lines)

    def _state(self, evidence: str) -> Diagnosis:
        lines = [f"{evidence}, so the cause is state that an earlier call left behind."]
        if ops := FailingGraph(self._case).stateful_ops():
            lines.append(f"These ops keep state between calls: {wording.list_ops(ops)}.")
        return Diagnosis("state", tuple(lines))

    def _device_fault(self, builtin: Tensors) -> Diagnosis:
        device = self._case.device
        cause: Cause = "xnnpack" if isinstance(device, Xnnpack) else "delegate"
        line = f"{device.title} is at fault: the builtin kernels agree with the reference."
        try:
            op = self._on(device, find_delegate_fault, self._builtin, builtin)
        except Exception as error:  # The side at fault is known even so.
            return Diagnosis(cause, (line, wording.cannot_tell(_reason(error, self._case))))
        return Diagnosis(cause, (line, *wording.first_wrong_op(op)), op)

    def _xnnpack_is_right(self) -> bool:
        if self._case.device.name != self._builtin.name:
            return False
        try:
            return self._is_right(self._on(Xnnpack(self._builtin.options), run_fresh), self._case.expected)
        except (ModelError, Crash):
            return False

    def _is_right(self, outputs: Tensors, reference: Tensors) -> bool:
        """Whether the outputs are near their reference, and far nearer than the failing call's were to theirs."""
        case, names = self._case, self._case.wrong_outputs
        return self._is_small(self._error(outputs, reference, names), self._error(case.actual, case.expected, names))

    def _is_small(self, error: float, wrong_error: float) -> bool:
        if self._case.quantized:
            return decibels(error) >= self._case.min_sqnr_db and error < _CLEARLY_LESS_NOISE * wrong_error
        return error <= _MAX_SOUND_FLOAT_ERROR and error < _CLEARLY_CLOSER * wrong_error

    def _error(self, outputs: Tensors, reference: Tensors, names: Collection[str]) -> float:
        if self._case.quantized and all(_are_like_floats(outputs[name], reference[name]) for name in names):
            return max(noise_ratio(outputs[name], reference[name]) for name in names)
        return output_error(outputs, reference, names)

    def _on(self, device: Device, function: Callable[..., T], *more: Any) -> T:
        return self._session.worker_for(device).call(function, self._case, device, *more, timeout=self._seconds_left())

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _are_like_floats(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.dtype.kind == second.dtype.kind == "f"
