"""The rule for quantized outputs: the ratio of signal to quantization noise (SQNR), against a floor."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._base.calls import Call
from tflite_testing._base.results import OutputResult
from tflite_testing._compare.profile import Profile
from tflite_testing._compare.rule import Rule
from tflite_testing._compare.values import absolute_error, as_float, decibels, finite_magnitude, power
from tflite_testing._model.numerics import Numerics

FLOORS_DB = {"float16": 35.0, "dynamic": 15.0, "int8": 15.0, "int16x8": 15.0}

# A part of the samples or of the values is judged too, so that the whole cannot hide it. Ruin scores 0 dB or less,
# and a sound part can be a little noisier than the whole.
_PART_SLACK_DB = 6.0
_HARD_INPUT_SLACK_DB = 10.0
_RUINED_DB = 1.0
_FEWEST_VALUES_IN_PART = 64
_SMALL_SHARE = 1 / 16
_SHORT_AXIS = 32
_FEWEST_SMALL_SLICES = 0.05


@dataclass
class _Power:
    signal: float = 0.0
    noise: float = 0.0
    values: int = 0

    def add(self, other: "_Power") -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.values += other.values

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise)


class SignalToNoise(Rule):
    name = "sqnr"

    def __init__(self, profile: Profile, numerics: Numerics, floor_db: float) -> None:
        self._profile = profile
        self._calibrated = numerics.calibrated
        self._floor = floor_db
        self._small_parts = _small_parts(profile)
        self._whole = _Power()
        self._by_samples: dict[str, _Power] = defaultdict(_Power)
        self._by_values: dict[str, _Power] = defaultdict(_Power)
        self._by_hard_kind: dict[str, _Power] = defaultdict(_Power)
        self._nonfinite: Call | None = None
        self._ruined = (_Power(), Call())  # The loudest sample that is all noise.
        self._sum: np.ndarray | None = None
        self._summed = 0

    def add(self, call: Call, expected: np.ndarray, actual: np.ndarray) -> float:
        error = absolute_error(expected, actual)
        if np.isinf(error.max()):
            if call.ordinary or np.any(np.isinf(error) & np.isfinite(as_float(expected))):
                self._nonfinite = self._nonfinite or call
                return np.inf
            error = np.where(np.isinf(error), 0, error)
        if self._calibrated and not call.ordinary:
            return 0.0
        informative = self._profile.informative(expected)
        magnitude = finite_magnitude(expected)
        # A constant or a mask need only be near itself. Whatever it is off by beyond that is noise like any other.
        error = np.where(informative, error, np.maximum(error - magnitude * 10 ** (-self._floor / 20), 0))
        magnitude = magnitude * informative
        measured = _Power(power(magnitude), power(error), error.size)
        if not call.ordinary:
            self._by_hard_kind[call.kind].add(measured)
            return self._badness(self._against_usual_signal(measured), _HARD_INPUT_SLACK_DB)
        self._whole.add(measured)
        self._by_samples["on fresh interpreters" if call.fresh else "on repeated calls"].add(measured)
        self._by_samples[f"at shape {list(expected.shape)}"].add(measured)
        if call.step is not None:
            self._by_samples[f"at step {call.step}"].add(measured)
        if measured.db < _RUINED_DB and measured.values >= _FEWEST_VALUES_IN_PART:
            self._ruined = max(self._ruined, (measured, call), key=lambda one: one[0].noise / max(one[0].values, 1))
        self._add_to_mean(np.where(informative, as_float(expected), 0))
        badness = self._badness(measured.db, 0)
        for label, where in self._small_parts.items():
            part = _Power(power(magnitude * where), power(error * where))
            self._by_values[label].add(part)
            badness = max(badness, self._badness(part.db, _PART_SLACK_DB))
        return badness

    def conclude(self, blank: OutputResult) -> OutputResult:
        result = replace(blank, compared_values=self._whole.values, min_sqnr_db=self._floor)
        if self._nonfinite is not None:
            return result.judged(False, f"and its reference differ in NaN or inf on {self._nonfinite.describe()}")
        whole_db, guess_db = self._whole.db, None
        summary = f"{whole_db:.1f} dB against a floor of {self._floor:g} dB"
        if self._sum is not None and self._summed > 1 and self._profile.varies:
            unexplained = self._whole.signal - power(np.abs(self._sum)) / self._summed
            guess_db = decibels(self._whole.signal, max(unexplained, 0))
            summary += f" (a constant guess scores {guess_db:.1f} dB)"
        judged = functools.partial(result.judged, sqnr_db=whole_db, constant_guess_db=guess_db)
        if whole_db < self._floor:
            return judged(False, f"has only {summary}")
        parts = {label: part for label, part in self._by_samples.items() if part.values >= _FEWEST_VALUES_IN_PART}
        scores = [(part.db, _PART_SLACK_DB, label) for label, part in (parts | self._by_values).items()]
        for kind, part in self._by_hard_kind.items():
            scores.append((self._against_usual_signal(part), _HARD_INPUT_SLACK_DB, f"on {kind} inputs"))
        # Probabilities are exempt: a near tie between two classes moves all of one sample's signal.
        if not self._profile.like_probabilities:
            ruined, call = self._ruined
            slack = max(self._floor - _RUINED_DB, _PART_SLACK_DB)
            scores.append((self._against_usual_signal(ruined), slack, f"on {call.describe()}"))
        for db, slack, label in sorted(scores):
            if db < self._floor - slack:
                against = f"against a floor of {self._floor - slack:g} dB for such a part"
                return judged(False, f"has only {db:.1f} dB {label}, {against}, though {whole_db:.1f} dB as a whole")
        return judged(True, summary)

    def _badness(self, db: float, slack: float) -> float:
        return 10 ** ((self._floor - slack - db) / 20)

    def _against_usual_signal(self, part: _Power) -> float:
        """The all-zero sample often gives an output near zero, against which any noise would look large."""
        usual = self._whole.signal * part.values / max(self._whole.values, 1)
        return decibels(max(part.signal, usual), part.noise)

    def _add_to_mean(self, values: np.ndarray) -> None:
        if not self._summed:
            self._sum = values.astype(np.result_type(values, np.float64))
        elif self._sum is not None:
            self._sum = self._sum + values if self._sum.shape == values.shape else None
        self._summed += 1


def _small_parts(profile: Profile) -> dict[str, np.ndarray]:
    """Where the output holds values of a far smaller kind than its largest, as scores beside pixel boxes."""
    if profile.like_probabilities:  # An unlikely class rounds to 0 in every sound int8 model.
        return {}
    parts = {}
    for slices in profile.slices:
        small = (slices.share < _SMALL_SHARE) & ~slices.dust
        if small.size <= _SHORT_AXIS:
            for index in np.flatnonzero(small):
                parts[f"at index {index} of axis {slices.axis}"] = np.arange(small.size).reshape(small.shape) == index
        elif small.mean() >= _FEWEST_SMALL_SLICES:
            parts[f"in the {small.sum()} small slices of axis {slices.axis}"] = small
    return parts
