"""Finds the cause of wrong outputs.

The cheapest explanations are tried first: swapped outputs or inputs, state, the delegate or device, and only then the
conversion or the quantization, which takes a comparison of intermediate tensors.
"""

import contextlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.table import cause_for_device
from tflite_testing._diagnose.case import (
    CannotTell,
    DetailedDiagnosis,
    FailingCase,
    FailingElements,
    FailingGraph,
    op_list,
    record_activations,
    run_fresh,
    run_in_sequence,
)
from tflite_testing._diagnose.context import WORKER_CALL_ERRORS, Originals, TimedSearch, TracedReference
from tflite_testing._diagnose.delegate_bug import find_delegate_bug
from tflite_testing._diagnose.distance import MAX_CORRECT_FLOAT_ERROR, decibels, output_error
from tflite_testing._diagnose.swapped_inputs import other_orders
from tflite_testing._run.session import Session
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tflite.variables import has_variables
from tflite_testing._workers.child import WorkerError, WorkerObject

# Outputs count as correct only if their error is below this fraction of the failing call's.
_CLEARLY_LESS_ERROR = 0.1
_CLEARLY_LESS_NOISE = 0.5  # The same for a quantized model.
_FRACTION_OF_TIME_FOR_RANKING = 0.5


def diagnose(case: FailingCase, session: Session, originals: Originals) -> DetailedDiagnosis:
    """Finds out why the model's outputs are wrong on the failing sample.

    Never raises: a search that fails gives the cause "unknown". A worker is stopped if the time runs out.
    """
    search = _MismatchSearch(case, session, originals)
    try:
        return search.run()
    except Exception as error:  # An error here must not change the verdict.
        return DetailedDiagnosis(search.cannot_tell(error))


class _MismatchSearch(TimedSearch):
    def run(self) -> DetailedDiagnosis:
        case = self.case
        if not output_error(case.actual, case.expected, case.wrong_outputs):
            raise CannotTell("the values are equal on this sample")
        if swapped := self._swapped_outputs():
            return DetailedDiagnosis(swapped)
        may_update_wrongly = has_variables(case.model) and not case.quantized
        if (may_update_wrongly or other_orders(case)) and self._builtin_kernels_are_wrong():
            if swapped := self.swapped_inputs(self._is_wholly_correct):
                return DetailedDiagnosis(swapped)
            if may_update_wrongly and (update := self._wrong_update()):
                return self._with_kernel_checked(update)
        # A remote device loads a stateless model only once, so its interpreter may have been called before.
        is_reused = not case.call.fresh or not case.device.on_host
        if is_reused and self._is_correct(self.call_on_device(case.device, run_fresh), case.expected):
            if case.call.step is not None and not FailingGraph(case).stateful_ops():
                raise CannotTell(
                    "this step is correct when it gets the reference's inputs, so the error builds up from step to step"
                )
            return DetailedDiagnosis(self._leftover_state(in_reference_too=False))
        try:
            builtin_outputs = self.call_on_device(self.builtin, run_fresh)
        except ModelError as error:
            raise CannotTell(
                f"the search reads intermediate tensors from the builtin kernels, which cannot run the model ({error})"
            ) from None
        if not self.is_on_builtin and self._is_correct(builtin_outputs, case.expected):
            if case.kernel_audit == "complete":
                apart = Fact("every_op_rounds_correctly", device=case.device.phrase)
                return DetailedDiagnosis(Diagnosis("quantization", (apart,), quantization="rounding"))
            return DetailedDiagnosis(self._device_bug(builtin_outputs))
        if case.device.precision and not is_rounded(case.model):
            # The host is wrong too, so diagnose the float model there, without the device's reduced precision.
            self.case = replace(case, quantized=False, actual=builtin_outputs)
        return self._with_kernel_checked(self._compare_with_each_reference(builtin_outputs))

    def _builtin_kernels_are_wrong(self) -> bool:
        """Returns whether the builtin kernels run the failing call sequence, and end in wrong outputs too."""
        try:
            return not self._is_correct(self.call_on_device(self.builtin, run_in_sequence), self.case.expected)
        except ModelError:
            return False

    def _wrong_update(self) -> DetailedDiagnosis | None:
        for reference in self.traced_references():
            with contextlib.suppress(*WORKER_CALL_ERRORS):
                seconds = self.seconds_left() * _FRACTION_OF_TIME_FOR_RANKING
                if found := self.call_on_reference(reference, TracedReference.wrong_update, seconds):
                    return found
        return None

    def _with_kernel_checked(self, found: DetailedDiagnosis) -> DetailedDiagnosis:
        """Attributes a wrong op to its builtin kernel instead of the conversion, if XNNPACK runs the file correctly."""
        if found.diagnosis.cause == "conversion" and self._xnnpack_is_correct():
            diagnosis = found.diagnosis.with_facts(Fact("xnnpack_agrees"))
            return DetailedDiagnosis(replace(diagnosis, cause="builtin kernels"))
        return found

    def _compare_with_each_reference(self, builtin_outputs: Tensors) -> DetailedDiagnosis:
        """Compares intermediate tensors with one reference after another, and returns the most precise diagnosis."""
        results = []
        for reference in self.traced_references():
            try:
                found = self._compare_with(reference, builtin_outputs)
            except (CannotTell, Crash, WorkerError) as error:
                found = DetailedDiagnosis(self.cannot_tell(error))
            if found.diagnosis.cause != "unknown" and not found.diagnosis.suspects:
                return found
            results.append(found)
        if not results:
            raise CannotTell("only a source or another TFLite model has intermediate tensors to compare with")
        return min(reversed(results), key=lambda result: len(result.diagnosis.suspects) or np.inf)

    def _compare_with(self, reference: WorkerObject[TracedReference], builtin_outputs: Tensors) -> DetailedDiagnosis:
        case, traced_outputs = self.case, self.call_on_reference(reference, TracedReference.outputs)
        has_old_state = bool(FailingGraph(case).stateful_ops()) and not case.call.fresh
        if not has_old_state and not self._is_correct(traced_outputs, case.expected):
            raise CannotTell(
                "the source model, run op by op, disagrees with the expected outputs too. "
                "If those come from reference_function or expected_outputs, check that"
            )
        if self._is_correct(builtin_outputs, traced_outputs):
            if has_old_state:
                return DetailedDiagnosis(self._leftover_state(in_reference_too=True))
            raise CannotTell("the difference did not reproduce when the sample was run again")
        graph = FailingGraph(case)
        if not case.quantized and graph.producers.keys().isdisjoint(graph.outputs.values()):
            return DetailedDiagnosis(Diagnosis("conversion", (Fact("no_op_computes", outputs=list(graph.outputs)),)))
        device = case.device if case.device.shows_tensors else self.builtin
        activations = self.call_on_device(device, record_activations)
        seconds = self.seconds_left() * _FRACTION_OF_TIME_FOR_RANKING
        return self.call_on_reference(reference, TracedReference.compare, activations, seconds)

    def _swapped_outputs(self) -> Diagnosis | None:
        """Returns a diagnosis if each wrong output has the values that are expected of another wrong output."""
        case, swaps = self.case, []
        for name in case.wrong_outputs:
            own_error = self._error({name: case.actual[name]}, case.expected, [name])
            errors = {
                other: self._error({other: case.actual[name]}, case.expected, [other])
                for other in case.wrong_outputs
                if other != name and case.expected[other].shape == case.actual[name].shape
            }
            closest = min(errors, key=errors.__getitem__, default=None)
            if closest is None or not self._is_small(errors[closest], own_error):
                return None
            swaps.append((name, closest))
        if len({other for _, other in swaps}) < len(swaps):
            return None
        return Diagnosis("swapped outputs", (Fact("swapped_outputs", holders=swaps), Fact("check_output_order")))

    def _leftover_state(self, in_reference_too: bool) -> Diagnosis:
        found = Diagnosis("state", (Fact("leftover_state", in_reference_too=in_reference_too),))
        ops = FailingGraph(self.case).stateful_ops()
        return found.with_facts(Fact("stateful_ops", ops=op_list(ops))) if ops else found

    def _device_bug(self, builtin_outputs: Tensors) -> Diagnosis:
        """Diagnoses a delegate or device that is wrong where the builtin kernels are correct."""
        device, cause, right_in_float32 = self.case.device, cause_for_device(self.case.device), None
        try:
            if device.precision and (in_float32 := device.in_float32()):
                outputs = self.call_on_device(in_float32, run_fresh)
                if right_in_float32 := self._is_correct(outputs, self.case.expected):
                    cause = "float16"
                else:
                    self.case = replace(self.case, device=in_float32, actual=outputs)
            found = self.call_on_device(self.case.device, find_delegate_bug, self.builtin, builtin_outputs, cause)
        except Exception as error:  # The op is unknown, but the device is still the cause.
            found = replace(self.cannot_tell(error), cause=cause)
        if found.cause == "quantization":
            return found
        is_float16 = found.cause == "float16"
        first = Fact("device_at_fault", device=device.title, is_float16=is_float16, right_in_float32=right_in_float32)
        return replace(found, facts=(first, *found.facts))

    def _xnnpack_is_correct(self) -> bool:
        """Returns whether the test ran on builtin kernels, and XNNPACK gives the expected outputs."""
        if not self.is_on_builtin:
            return False
        try:
            return self._is_correct(
                self.call_on_device(Xnnpack(self.builtin.options), run_in_sequence), self.case.expected
            )
        except (ModelError, Crash):
            return False

    def _is_correct(self, outputs: Tensors, expected: Tensors) -> bool:
        """Returns whether `outputs` are close to `expected`, with a much smaller error than the failing call had."""
        case, names = self.case, self.case.wrong_outputs
        return self._is_small(self._error(outputs, expected, names), self._error(case.actual, case.expected, names))

    def _is_wholly_correct(self, outputs: Tensors) -> bool:
        """Returns whether `outputs` are correct where the failing call was wrong, and no worse elsewhere."""
        case = self.case
        failing_error = self._error(case.actual, case.expected, case.wrong_outputs)
        errors = {name: self._error(outputs, case.expected, [name]) for name in case.expected}
        return all(
            self._is_small(error, failing_error)
            or (name not in case.wrong_outputs and error <= self._error(case.actual, case.expected, [name]))
            for name, error in errors.items()
        )

    def _is_small(self, error: float, failing_error: float) -> bool:
        if self.case.quantized:
            return decibels(error) >= self.case.min_sqnr_db and error < _CLEARLY_LESS_NOISE * failing_error
        return error <= MAX_CORRECT_FLOAT_ERROR and error < _CLEARLY_LESS_ERROR * failing_error

    def _error(self, outputs: Tensors, expected: Tensors, names: Collection[str]) -> float:
        """Returns the worst error of the named outputs: a noise ratio if they are quantized, else a relative error."""
        if self.case.quantized and all(_are_floats_of_one_shape(outputs[name], expected[name]) for name in names):
            elements = self.case.failing_elements
            return max(
                elements.get(name, FailingElements()).noise_ratio(outputs[name], expected[name]) for name in names
            )
        return output_error(outputs, expected, names)


def _are_floats_of_one_shape(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.dtype.kind == second.dtype.kind == "f"
