"""The order in which candidates are tried: kinds of quantization from the smallest up, then layers left in float.

The quantizations to try, and what is known of each that was.
"""

import bisect
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tflite_testing._core.errors import RequestError
from tflite_testing._core.results import Accuracy, OutputResult
from tflite_testing._diagnose.advice import RecipeStep
from tflite_testing._options.conversion import DEFAULT_MODE, QUANTIZATIONS, ConversionOptions, Recipe
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import stored_macs
from tflite_testing._tflite.numerics import is_rounded

# Those that TensorFlow's converter has no match for. None of them calibrates, or changes weights beyond rounding.
_RECIPES = (
    "dynamic_wi4_afp32",
    "dynamic_wi4b32_afp32",
    "dynamic_wi8_afp32",
    "weight_only_wi4_afp32",
    "weight_only_wi8_afp32",
)


def starting_points(given: ConversionOptions) -> tuple[ConversionOptions, list[ConversionOptions]]:
    """The conversion in float, and each kind of quantization that keeps the types of the inputs and outputs."""
    if given.stated_ranges:
        raise RequestError(
            "With stated ranges there is nothing to choose. Leave out --mean_values, --std_dev_values and "
            "--default_ranges_*, and give --quantization=int8."
        )
    own = replace(given.under_mode(), mode=DEFAULT_MODE) if given.mode.quantizes else given
    plain = own.without_quantization()
    if own.calibrates and {own.input_type, own.output_type} != {"float32"}:
        kinds = [replace(own, float_layers=())]
    else:
        kinds = [replace(plain, quantization=kind) for kind in QUANTIZATIONS]
        kinds += [replace(plain, recipe=Recipe(name)) for name in _RECIPES]
    return plain, list(dict.fromkeys(kinds + [own] * bool(own.quantization or own.recipe)))


def quantization_flags(options: ConversionOptions) -> list[str]:
    kind = (
        f"--quantization_recipe={options.recipe.name}" if options.recipe else f"--quantization={options.quantization}"
    )
    return [kind, *(f"--float_layers={layer}" for layer in options.float_layers)]


@dataclass(frozen=True)
class Candidate:
    """A conversion, checked on each device up to the first that fails it. Without a `model`, `error` says why."""

    options: ConversionOptions
    model: Flatbuffer | None = None
    checks: tuple[Check, ...] = ()
    error: str = ""

    @property
    def size(self) -> int:
        return len(self.model.content) if self.model else 0

    @cached_property
    def outputs(self) -> list[OutputResult]:
        return [output for check in self.checks for output in check.comparison.outputs]

    @property
    def sqnr_db(self) -> float | None:
        return min((one.sqnr_db for one in self.outputs if one.sqnr_db is not None), default=None)

    @property
    def accuracy(self) -> Accuracy | None:
        return max((one.accuracy for one in self.outputs if one.accuracy), key=lambda one: one.drop, default=None)

    @property
    def problem(self) -> str | None:
        """None if it meets the limits."""
        if self.error:
            return self.error
        check = self.checks[-1]
        for finding in (*check.reference.binding.differences, *check.comparison.findings()):
            return f"{check.device.title}: {describe(finding.fact).splitlines()[0]}"
        if check.comparison.vacuous:
            return describe(check.comparison.vacuous.fact).splitlines()[0]
        # A test passes such a model as rightly converted. That does not make it good enough.
        for output in (one for one in self.outputs if one.unmeasured):
            return f"The samples move {output.name} too little to measure it. Give real ones as input_data."
        return None

    @property
    def quantized_share(self) -> float | None:
        """Of the multiply-accumulates, at the stored shapes: those with integer weights."""
        if (model := self.model) is None:
            return None
        macs = {True: 0, False: 0}
        for op in model.all_ops():
            macs[any(one.is_quantized for one in model.tensors_of(op, op.inputs))] += stored_macs(model, op)
        return macs[True] / total if (total := sum(macs.values())) else None


_DIAGNOSES_OF_A_KIND = 3  # An op that cannot run hides the next.


@dataclass
class Search:
    """`convert` gives a candidate, and `check` runs it. `ladder` gives ever larger sets of layers to leave."""

    convert: Callable[[ConversionOptions], Candidate]
    check: Callable[[Candidate], Candidate]
    ladder: Callable[[Candidate], list[RecipeStep]]
    _passing: list[Candidate] = field(default_factory=list)
    _passed_by_digest: dict[bytes, bool] = field(default_factory=dict)
    _climbs_after: dict[ConversionOptions, Callable[[], object]] = field(default_factory=dict)

    def winners(self, kinds: list[ConversionOptions]) -> Iterator[Candidate]:
        """The smallest that meets the limits, and then, for as long as the caller goes on, the next."""
        waiting, failing = sorted(map(self.convert, kinds), key=lambda candidate: candidate.size), list[Candidate]()
        while waiting or failing or self._passing:
            while waiting and waiting[0].size < self._size_to_beat():
                candidate = self._new_result(waiting.pop(0))
                failing += [candidate] if candidate and candidate.problem and candidate.checks else []
            while failing and failing[0].size < self._size_to_beat():
                self._leave_layers(failing.pop(0), _DIAGNOSES_OF_A_KIND)
            if self._passing:
                self._passing.sort(key=lambda candidate: candidate.size)
                yield (winner := self._passing.pop(0))
                if climb := self._climbs_after.get(winner.options):
                    climb()

    def _size_to_beat(self) -> float:
        return min((candidate.size for candidate in self._passing), default=math.inf)

    def _new_result(self, candidate: Candidate) -> Candidate | None:
        """None for a model in which nothing is quantized, or whose bytes were tried."""
        if candidate.model is None:
            return self.check(candidate)
        if _digest(candidate) in self._passed_by_digest or not is_rounded(candidate.model):
            return None
        candidate = self.check(candidate)
        self._passed_by_digest[_digest(candidate)] = not candidate.problem
        self._passing += [] if candidate.problem else [candidate]
        return candidate

    def _leave_layers(self, start: Candidate, diagnoses: int) -> None:
        rungs = self.ladder(start) if diagnoses and start.options.takes_float_layers else []
        latest = self._climb(start, rungs, too_few=0)
        if len(rungs) == 1 and latest and latest.problem and latest.checks:
            self._leave_layers(latest, diagnoses - 1)

    def _climb(self, start: Candidate, rungs: list[RecipeStep], too_few: int) -> Candidate | None:
        """Doubles the number of rungs until that is enough, and then halves the gap. Gives the last that it ran.

        After a winner was turned down it keeps the doubled number, since one rung more would scrape by as well.
        """
        latest, is_first_climb = None, not too_few

        def is_enough(count: int) -> bool:
            """Also if more layers cannot win."""
            nonlocal latest
            layers = tuple(dict.fromkeys((*start.options.float_layers, *rungs[count - 1].layers)))
            candidate = self.convert(replace(start.options, float_layers=layers))
            if candidate.model is None or candidate.size >= self._size_to_beat():
                return True
            latest = self._new_result(candidate) or latest
            self._climbs_after[candidate.options] = functools.partial(self._climb, start, rungs, count)
            return self._passed_by_digest.get(_digest(candidate), True)

        most = sum(start.size + rung.added_bytes < self._size_to_beat() for rung in rungs)
        if too_few < most < len(rungs) and not is_enough(most):  # Then fewer are not enough either.
            return latest
        while too_few < most:
            count = min(max(2 * too_few, 1), most)
            if is_enough(count):
                bisect.bisect_left(range(too_few + 1, count * is_first_climb), True, key=is_enough)
                break
            too_few = count
        return latest


def _digest(candidate: Candidate) -> bytes:
    assert candidate.model is not None
    return hashlib.sha256(candidate.model.content).digest()
