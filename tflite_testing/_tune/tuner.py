"""Runs `tune`: searches on half of a test's samples, validates the winner on the other half, and prints a table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tflite_testing._check.cost import first_inputs
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.prose import counted
from tflite_testing._core.results import Result
from tflite_testing._devices.cost import count_call, counting_device
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import find_devices, on_host_for
from tflite_testing._diagnose.advice import FloatLayerSet
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.schedule import ChosenSequences, Schedule
from tflite_testing._modeltest.checker import Checker, TestedModel
from tflite_testing._modeltest.model_test import run_model_test
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import BuildOptions, ResultOptions
from tflite_testing._reference.reference import open_reference
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tune.candidate import Candidate, first_line, problem_of
from tflite_testing._tune.search import Search, starting_points

Stage = Literal["float", "search", "held out", "whole test"]
_NO_LIMIT = (
    "No limit was given, so the default minimum SQNR of 15 dB applies, which only rules out a badly degraded model. "
    "Set the quality that you need with min_sqnr_db, or with labels and max_accuracy_drop."
)
_NO_CALIBRATION = (
    "int8 and int16x8 are not tried, since they need a representative dataset to calibrate on. Give one as "
    "calibration_data, or set synthetic_calibration to calibrate on random numbers."
)
_ROW = "{:>13} {:>9} {:>12} {:>9} {:>9}  {:<7} {}"
_HEADINGS = ("Bytes", "vs. float", "Integer MACs", "SQNR (dB)", "Accuracy", "Limits", "Conversion")


@dataclass(frozen=True)
class Goal:
    """What `tune` minimizes, and the contracts that its result must pass.

    `contract_problem` returns one line on why a model file fails a contract, or None. With `forbids_float`, a contract
    allows no float op, so no layer is left in float.
    """

    counts_instructions: bool
    contract_problem: Callable[[Path], str | None]
    forbids_float: bool


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`: the winner, as checked on the held-out samples, and the result of its whole model `test`.

    If nothing meets the limits, `test` is None, and `candidate` is the best candidate that ran, if there is one.
    """

    candidate: Candidate | None
    test: Result | None = None


class Tuner:
    """Tunes the quantization of one model test.

    `show` is called with each candidate once it is checked. `notes` tell the user how the options were interpreted.
    """

    def __init__(
        self, request: ModelTestRequest, session: Session, goal: Goal, show: Callable[[Stage, Candidate], None]
    ) -> None:
        asked = request.reference
        if asked.source.model is None or asked.models.tflite_model is not None:
            raise RequestError("tune converts the source itself. Give --model, and no --tflite_model.")
        if asked.run.replay:
            raise RequestError("One sample is too few to tune on. Leave out --replay.")
        self._session, self._show, self._devices = session, show, find_devices(asked.device)
        self._source, self._goal = OpenSource(asked.source), goal
        self._counter = counting_device(asked.device) if goal.counts_instructions else None
        self._best: Candidate | None = None
        verdict = request.verdict
        has_limits = any(verdict.limits.values()) or verdict.accuracy.has_limits or verdict.compare
        self.notes = [] if has_limits else [_NO_LIMIT]
        self._recipe = request.conversion.recipe
        plain, self._kinds = starting_points(request.conversion)
        can_calibrate = asked.inputs.calibration_data or plain.synthetic_calibration
        if not can_calibrate and not request.conversion.with_mode_applied().calibrates:
            self._kinds = [kind for kind in self._kinds if not kind.calibrates]
            self.notes.append(_NO_CALIBRATION)
        # A float model is never the smallest, but it may take the fewest instructions.
        if goal.counts_instructions and {self._kinds[0].input_type, self._kinds[0].output_type} == {"float32"}:
            self._kinds.append(plain)
        self._request = request = replace(
            request,
            conversion=plain,
            verdict=replace(request.verdict, quantized_by_mode=False),
            results=ResultOptions(request.results.report_dir, request.results.report_samples, diagnose=False),
            build=BuildOptions(),
        )
        self._in_float = self._converted(plain)
        # The samples must stay within the range of any integer inputs.
        model = (self._in_float if self._kinds[0].input_type == "float32" else self._converted(self._kinds[0])).open()
        self._reference = open_reference(session.worker(), asked, model, self._source, request.verdict.ignore_outputs)
        if differences := self._reference.binding.differences:
            raise ModelError("mismatch", "\n".join(describe(difference.fact) for difference in differences))
        self._search_samples, self._held_out_samples = _split_samples(self._reference.schedule)
        self._checker = Checker(self._request_for_half(model), session, self._reference, self._source)

    def tune(self) -> Tuned:
        """Returns the cheapest candidate that also passes on the held-out samples and in the whole test."""
        in_float = self._checked(self._in_float, self._search_samples, [on_host_for(self._devices[0])])
        self._show("float", replace(in_float, instructions=self._convert(in_float.options).instructions))
        _require_fitting_labels(in_float)
        for winner in Search(self._convert, self._try, self._float_layer_sets).winners(self._kinds):
            self._show("held out", validated := self._checked(winner, self._held_out_samples, self._devices))
            if validated.problem:
                continue
            test = self._whole_test(winner)
            if test.passed:
                return Tuned(validated, test)
            self._show("whole test", replace(winner, problem=first_line(test.all_findings()[0].fact)))
        return Tuned(self._best)

    def _converted(self, options: ConversionOptions) -> Candidate:
        conversion = self._session.convert(self._source, options, self._request.reference.inputs)
        conversion.facts.require_shippable()
        return Candidate.of(options, conversion)

    def _convert(self, options: ConversionOptions) -> Candidate:
        """Returns the candidate for these options, with its cost."""
        if options == self._in_float.options:
            self._in_float = self._with_cost(self._in_float)
            return self._in_float
        try:
            candidate = self._converted(options)
        except (ConversionFailed, RequestError) as error:
            # A usage error in the user's own options ends the run. One in options that the search added, such as a
            # recipe when the quantizer is not installed, only rules out that candidate.
            if isinstance(error, RequestError) and options in self._kinds and options.recipe in (None, self._recipe):
                raise
            return Candidate(options, problem=str(error).splitlines()[0])
        return self._with_cost(candidate)

    def _with_cost(self, candidate: Candidate) -> Candidate:
        """Counts the instructions of the costliest signature on its first sample, if the search minimizes those."""
        if self._counter is None or candidate.file is None or candidate.instructions is not None:
            return candidate
        model = candidate.open()
        reference = self._reference.for_conversion(self._request.reference, model, self._search_samples)
        if differences := reference.binding.differences:
            return Candidate(candidate.options, problem=first_line(differences[0].fact))
        try:
            device, calls = self._session.ready(self._counter, model), first_inputs(reference).items()
            worker = self._session.worker_for(device)
            costs = [worker.call(count_call, device, model, *call, timeout=device.timeout) for call in calls]
        except (ModelError, Crash) as error:
            return Candidate(candidate.options, problem=f"Its instructions cannot be counted: {first_line(str(error))}")
        return replace(candidate, instructions=max(cost.instructions for cost in costs))

    def _try(self, candidate: Candidate) -> Candidate:
        if candidate.file and (problem := self._goal.contract_problem(candidate.file.path)):
            candidate = replace(candidate, problem=problem)
        elif candidate.file:
            candidate = self._checked(candidate, self._search_samples, self._devices)
        if candidate.was_run and not candidate.failed_to_run:
            self._best = max(filter(None, (self._best, candidate)), key=_quality)
        self._show("search", candidate)
        return candidate

    def _checked(self, candidate: Candidate, schedule: Schedule, devices: list[Device]) -> Candidate:
        """Returns the candidate with its figures on the samples of `schedule`."""
        checks = self._checks(candidate, schedule, devices)
        return replace(candidate, problem=checks) if isinstance(checks, str) else candidate.with_checks(checks)

    def _checks(self, candidate: Candidate, schedule: Schedule, devices: list[Device]) -> list[Check] | str:
        """Returns the checks up to the first device that fails, or else a line on why the model's interface differs."""
        model, checks = candidate.open(), []
        reference = self._reference.for_conversion(self._request.reference, model, schedule)
        if differences := reference.binding.differences:
            return first_line(differences[0].fact)
        for device in devices:
            checks.append(self._checker.check(model, device, reference))
            if problem_of(checks[-1]):
                break
        return checks

    def _float_layer_sets(self, candidate: Candidate) -> list[FloatLayerSet]:
        """Diagnoses a candidate that failed. It runs again, since its checks were not kept."""
        if self._goal.forbids_float:
            return []
        checks = self._checks(candidate, self._search_samples, self._devices)
        return [] if isinstance(checks, str) else self._checker.diagnoser(checks[-1]).float_layer_sets(checks[-1])

    def _whole_test(self, winner: Candidate) -> Result:
        assert winner.facts is not None
        converted = TestedModel(winner.open(), self._source, winner.facts)
        return run_model_test(replace(self._request, conversion=winner.options), self._session, converted)

    def _request_for_half(self, model: Flatbuffer) -> ModelTestRequest:
        """Returns the request for testing half of the samples, with `min_accuracy` turned into a `max_accuracy_drop`.

        One half may be harder than the other, so the limit becomes the drop that `min_accuracy` allows on all samples.
        """
        request, limits = self._request, self._request.verdict.accuracy
        if limits.min_accuracy is None:
            return request
        checker = Checker(request, self._session, self._reference, self._source)
        checked = Candidate(request.conversion).with_checks([checker.check(model, on_host_for(self._devices[0]))])
        _require_fitting_labels(checked)
        if (whole := checked.accuracy) is None:
            return request
        allowed_drop = replace(whole, model=limits.min_accuracy).drop
        if allowed_drop < 0:
            missed = Fact("reference_misses_min_accuracy", metric=whole.metric, score=whole.reference)
            raise ModelError("mismatch", describe(missed))
        drop = min(allowed_drop, math.inf if limits.max_accuracy_drop is None else limits.max_accuracy_drop)
        self.notes.append(
            f"On each half of the samples, min_accuracy is applied as a max_accuracy_drop of {allowed_drop:.3g}."
        )
        limits = replace(
            limits, min_accuracy=None, max_accuracy_drop=None if whole.is_fraction_metric and drop >= 1 else drop
        )
        return replace(request, verdict=replace(request.verdict, accuracy=limits))


def _require_fitting_labels(candidate: Candidate) -> None:
    """Ends the search if the reference scores at chance, since no other quantization can change that."""
    if candidate.accuracy and candidate.accuracy.at_chance and (vacuous := candidate.vacuous):
        raise ModelError(vacuous.kind, describe(vacuous.fact))


def _split_samples(schedule: Schedule) -> tuple[Schedule, Schedule]:
    """Splits the samples into those to search on and those to hold out. Edge cases go to the search.

    The halves alternate, since the samples may be sorted by class. Calls that repeat a sample are dropped, since that
    sample may belong to the other half.
    """
    sequences = [[call for call in calls if not call.again] for calls in schedule.sequences() if calls[0].ordinary]
    if len(sequences) < 2:
        raise RequestError("tune needs two samples or more: some to search on, and others for the final check.")
    edge_cases = [calls for calls in schedule.sequences() if not calls[0].ordinary]
    return ChosenSequences(schedule, sequences[::2] + edge_cases), ChosenSequences(schedule, sequences[1::2])


def _quality(candidate: Candidate) -> tuple[float, float]:
    """Returns a sort key by which better candidates are larger: by accuracy first, and then by SQNR."""
    return (
        -candidate.accuracy.drop if candidate.accuracy else 0.0,
        -math.inf if candidate.sqnr_db is None else candidate.sqnr_db,
    )


def title(candidate: Candidate) -> str:
    """Returns a candidate's name for the user, such as "int8 with 2 layers in float"."""
    options = candidate.options
    kind = options.recipe.name if options.recipe else options.quantization or "float"
    return f"{kind} with {counted(len(options.float_layers), 'layer')} in float" if options.float_layers else kind


class Table:
    """Prints a row for each candidate while the search runs."""

    def __init__(self, goal: Goal) -> None:
        self._float_size, self._goal = 0, goal

    def show(self, stage: Stage, candidate: Candidate) -> None:
        samples = counted(candidate.samples, "sample")
        if stage == "float":
            self._float_size = candidate.size
            print(f"Searching on {samples}.\n\n{self._line('Instructions', *_HEADINGS)}")
        elif stage == "held out":
            best = "cheapest" if self._goal.counts_instructions else "smallest"
            print(f"\nValidating the {best} passing model on {samples} that the search did not use:")
        if stage == "whole test":
            print(f"That model fails the full model test. {candidate.problem}\n", flush=True)
        elif stage == "held out" and candidate.problem:
            print(f"{self._row(candidate)}\n", flush=True)
        else:
            print(self._row(candidate), flush=True)

    def _row(self, candidate: Candidate) -> str:
        fraction, db, accuracy = candidate.integer_mac_fraction, candidate.sqnr_db, candidate.accuracy
        row = self._line(
            "" if candidate.instructions is None else f"{candidate.instructions:,}",
            f"{candidate.size:,}" if candidate.file else "",
            f"{candidate.size / self._float_size:.0%}" if candidate.file else "",
            "" if fraction is None else f"{fraction:.0%}",
            "" if db is None else f"{db:.1f}",
            accuracy.show(accuracy.model) if accuracy else "",
            "missed" if candidate.problem else "met",
            title(candidate),
        )
        return f"{row}\n{'':>14}{candidate.problem}" if candidate.problem else row

    def _line(self, instructions: str, *cells: str) -> str:
        return (f"{instructions:>15}" if self._goal.counts_instructions else "") + _ROW.format(*cells)
