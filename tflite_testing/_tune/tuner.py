"""Tunes a model test's quantization: searches on half of its samples, and holds the winner to the other half.

What `tune` has tried, as a table that grows while it searches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.errors import ConversionFailed, ModelError, RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.prose import counted
from tflite_testing._core.results import Result
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import find_devices, on_host_for
from tflite_testing._diagnose.advice import RecipeStep
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.schedule import ChosenSequences, Schedule
from tflite_testing._modeltest.checker import Checker, TestedModel
from tflite_testing._modeltest.model_test import run_model_test
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import BuildOptions, ResultOptions
from tflite_testing._reference.reference import open_reference
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tune.search import Candidate, Search, starting_points

Stage = Literal["float", "search", "unseen", "whole test"]
_NO_LIMIT = (
    "No limit was given, so the default floor of 15 dB decides, which only rules out ruin. "
    "Say what is good enough with min_sqnr_db, or with labels and max_accuracy_drop."
)
_NO_CALIBRATION = (
    "int8 and int16x8 are not tried, since they need real samples to calibrate on. Give those as calibration_data, "
    "or set synthetic_calibration to accept ranges from random numbers."
)


@dataclass(frozen=True)
class Tuned:
    """The winner as it did on unseen samples, with its whole `test`. Without a winner, the best that ran, if any."""

    candidate: Candidate | None
    test: Result | None = None


class Tuner:
    """`show` is told of each candidate as it ends. `notes` say how the limits are read."""

    def __init__(self, request: ModelTestRequest, session: Session, show: Callable[[Stage, Candidate], None]) -> None:
        asked = request.reference
        if asked.source.model is None or asked.models.tflite_model is not None:
            raise RequestError("tune converts the source itself. Give --model, and no --tflite_model.")
        if asked.run.replay:
            raise RequestError("One sample is too few to tune on. Leave out --replay.")
        self._session, self._show, self._devices = session, show, find_devices(asked.device)
        self._source, self._tried = OpenSource(asked.source), list[Candidate]()
        verdict = request.verdict
        self.notes = (
            [] if any(verdict.limits.values()) or verdict.accuracy.has_limits or verdict.compare else [_NO_LIMIT]
        )
        self._recipe = request.conversion.recipe
        plain, self._kinds = starting_points(request.conversion)
        if not (
            asked.inputs.calibration_data or plain.synthetic_calibration or request.conversion.under_mode().calibrates
        ):
            self._kinds = [kind for kind in self._kinds if not kind.calibrates]
            self.notes.append(_NO_CALIBRATION)
        self._facts: dict[ConversionOptions, ConversionFacts] = {}
        self._request = request = replace(
            request,
            conversion=plain,
            verdict=replace(request.verdict, quantized_by_mode=False),
            results=ResultOptions(request.results.report_dir, request.results.report_samples, diagnose=False),
            build=BuildOptions(),
        )
        self._in_float = Candidate(plain, typed := self._model(plain))
        if self._kinds[0].input_type != "float32":  # The samples keep to what such inputs can hold.
            typed = self._model(self._kinds[0])
        self._reference = open_reference(session.worker(), asked, typed, self._source, request.verdict.ignore_outputs)
        if differences := self._reference.binding.differences:
            raise ModelError("mismatch", "\n".join(describe(one.fact) for one in differences))
        self._seen, self._unseen = _halves(self._reference.schedule)
        self._checker = Checker(self._for_a_half(typed), session, self._reference, self._source)

    def tune(self) -> Tuned:
        self._show("float", in_float := self._checked(self._in_float, self._seen, [on_host_for(self._devices[0])]))
        _require_fitting_labels(in_float)
        for winner in Search(self._convert, self._try, self._ladder).winners(self._kinds):
            self._show("unseen", unseen := self._checked(winner, self._unseen, self._devices))
            if unseen.problem:
                continue
            test = self._whole_test(winner)
            if test.passed:
                return Tuned(unseen, test)
            self._show(
                "whole test", replace(winner, checks=(), error=describe(test.all_findings()[0].fact).splitlines()[0])
            )
        ran = (one for one in self._tried if one.checks and not one.checks[-1].device_run.failure)
        return Tuned(max(ran, key=_quality, default=None))

    def _model(self, options: ConversionOptions) -> Flatbuffer:
        conversion = self._session.convert(self._source, options, self._request.reference.inputs)
        conversion.facts.require_shippable()
        self._facts[options] = conversion.facts
        return Flatbuffer.read(conversion.model)

    def _convert(self, options: ConversionOptions) -> Candidate:
        try:
            return Candidate(options, self._model(options))
        except (ConversionFailed, RequestError) as error:
            # What the search adds may be refused, as a recipe is without the quantizer. The user's own must be right.
            if isinstance(error, RequestError) and options in self._kinds and options.recipe in (None, self._recipe):
                raise
            return Candidate(options, error=str(error).splitlines()[0])

    def _try(self, candidate: Candidate) -> Candidate:
        self._tried.append(self._checked(candidate, self._seen, self._devices))
        self._show("search", self._tried[-1])
        return self._tried[-1]

    def _checked(self, candidate: Candidate, schedule: Schedule, devices: list[Device]) -> Candidate:
        if (model := candidate.model) is None:
            return candidate
        reference = self._reference.for_conversion(self._request.reference, model, schedule)
        if differences := reference.binding.differences:
            return replace(candidate, error=describe(differences[0].fact).splitlines()[0])
        candidate = replace(candidate, checks=())
        for device in devices:
            candidate = replace(candidate, checks=(*candidate.checks, self._checker.check(model, device, reference)))
            if candidate.problem:
                break
        return candidate

    def _ladder(self, candidate: Candidate) -> list[RecipeStep]:
        return self._checker.explainer(candidate.checks[-1]).layers_to_leave(candidate.checks[-1])

    def _whole_test(self, winner: Candidate) -> Result:
        assert winner.model is not None
        converted = TestedModel(winner.model, self._source, self._facts[winner.options])
        return run_model_test(replace(self._request, conversion=winner.options), self._session, converted)

    def _for_a_half(self, model: Flatbuffer) -> ModelTestRequest:
        """One half may be harder than the other, so `min_accuracy` becomes the drop that it leaves on the whole."""
        request, limits = self._request, self._request.verdict.accuracy
        if limits.min_accuracy is None:
            return request
        checker = Checker(request, self._session, self._reference, self._source)
        checked = Candidate(request.conversion, model, (checker.check(model, on_host_for(self._devices[0])),))
        _require_fitting_labels(checked)
        if (whole := checked.accuracy) is None:
            return request
        room = replace(whole, model=limits.min_accuracy).drop
        if room < 0:
            missed = Fact("reference_misses_min_accuracy", metric=whole.metric, score=whole.reference)
            raise ModelError("mismatch", describe(missed))
        drop = min(room, math.inf if limits.max_accuracy_drop is None else limits.max_accuracy_drop)
        self.notes.append(f"On half of the samples, min_accuracy counts as a max_accuracy_drop of {room:.3g}.")
        limits = replace(limits, min_accuracy=None, max_accuracy_drop=None if whole.is_a_share and drop >= 1 else drop)
        return replace(request, verdict=replace(request.verdict, accuracy=limits))


def _require_fitting_labels(candidate: Candidate) -> None:
    """Ends the search if the reference scores at chance, since no other quantization can change that."""
    if candidate.accuracy and candidate.accuracy.at_chance and (vacuous := candidate.checks[-1].comparison.vacuous):
        raise ModelError(vacuous.kind, describe(vacuous.fact))


def _halves(schedule: Schedule) -> tuple[Schedule, Schedule]:
    """They take turns, since samples may be sorted by class. A second call has another episode's sample."""
    sequences = [[call for call in one if not call.again] for one in schedule.sequences() if one[0].ordinary]
    if len(sequences) < 2:
        raise RequestError("tune needs two samples or more: some to search on, and others for the final check.")
    special = [one for one in schedule.sequences() if not one[0].ordinary]
    return ChosenSequences(schedule, sequences[::2] + special), ChosenSequences(schedule, sequences[1::2])


def _quality(candidate: Candidate) -> tuple[float, float]:
    return (
        -candidate.accuracy.drop if candidate.accuracy else 0.0,
        -math.inf if candidate.sqnr_db is None else candidate.sqnr_db,
    )


_ROW = "{:>13} {:>8} {:>12} {:>7} {:>9}  {:<7} {}"
_HEADINGS = ("Bytes", "Of float", "Integer MACs", "dB", "Accuracy", "Limits", "Conversion")


def title(candidate: Candidate) -> str:
    options = candidate.options
    kind = options.recipe.name if options.recipe else options.quantization or "float"
    return f"{kind} with {counted(len(options.float_layers), 'layer')} in float" if options.float_layers else kind


class Table:
    def __init__(self) -> None:
        self._float_size = 0

    def show(self, stage: Stage, candidate: Candidate) -> None:
        if stage == "float":
            self._float_size = candidate.size
            print(f"Searching on {_samples(candidate)}.\n\n{_ROW.format(*_HEADINGS)}")
        elif stage == "unseen":
            print(f"\nThe smallest that meets the limits, on {_samples(candidate)} that the search did not use:")
        if stage == "whole test":
            print(f"It fails the whole test. {candidate.problem}\n", flush=True)
        else:
            print(self._row(candidate) + "\n" * (stage == "unseen" and bool(candidate.problem)), flush=True)

    def _row(self, candidate: Candidate) -> str:
        share, db, accuracy = candidate.quantized_share, candidate.sqnr_db, candidate.accuracy
        row = _ROW.format(
            f"{candidate.size:,}" if candidate.model else "",
            f"{candidate.size / self._float_size:.0%}" if candidate.model else "",
            "" if share is None else f"{share:.0%}",
            "" if db is None else f"{db:.1f}",
            accuracy.show(accuracy.model) if accuracy else "",
            "missed" if candidate.problem else "met",
            title(candidate),
        )
        return f"{row}\n{'':>14}{candidate.problem}" if candidate.problem else row


def _samples(candidate: Candidate) -> str:
    counts = candidate.checks[0].reference.schedule.count_samples() if candidate.checks else {}
    return counted(counts.get("recorded") or counts.get("random", 0), "sample")
