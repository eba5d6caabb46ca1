"""The candidates that `tune` tries, and the order in which it tries them.

Each kind of quantization is run, from the cheapest up, until one meets the limits. Each cheaper kind that failed is
then retried with more and more of its noisiest layers left in float, for as long as it could still be the cheapest.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tflite_testing._core.errors import RequestError
from tflite_testing._diagnose.advice import FloatLayerSet
from tflite_testing._options.conversion import DEFAULT_MODE, QUANTIZATIONS, ConversionOptions, Recipe
from tflite_testing._tune.candidate import Candidate

# The recipes that TensorFlow's converter has no equivalent of. None calibrates, or changes weights beyond rounding.
_RECIPES = (
    "dynamic_wi4_afp32",
    "dynamic_wi4b32_afp32",
    "dynamic_wi8_afp32",
    "weight_only_wi4_afp32",
    "weight_only_wi8_afp32",
)
# An op that cannot run hides the next such op, so one kind of quantization may need several diagnoses.
_MAX_DIAGNOSES_PER_KIND = 3


def starting_points(given: ConversionOptions) -> tuple[ConversionOptions, list[ConversionOptions]]:
    """Returns the options for a float conversion, and those for each kind of quantization to try.

    With integer inputs or outputs, only the user's own kind is tried. Raises RequestError if `given` has stated ranges.
    """
    if given.stated_ranges:
        raise RequestError(
            "tune has nothing to choose when the flags state the quantization ranges. Leave out --mean_values, "
            "--std_dev_values and --default_ranges_*, and give --quantization=int8."
        )
    own = replace(given.with_mode_applied(), mode=DEFAULT_MODE) if given.mode.quantizes else given
    plain = own.without_quantization()
    if own.calibrates and {own.input_type, own.output_type} != {"float32"}:
        kinds = [replace(own, float_layers=())]
    else:
        kinds = [replace(plain, quantization=kind) for kind in QUANTIZATIONS]
        kinds += [replace(plain, recipe=Recipe(name)) for name in _RECIPES]
    if own.quantization or own.recipe:
        kinds.append(own)
    return plain, list(dict.fromkeys(kinds))


def quantization_flags(options: ConversionOptions) -> list[str]:
    """Returns the command-line flags that select this quantization and its float layers."""
    if not options.quantizes:
        return []
    kind = (
        f"--quantization_recipe={options.recipe.name}" if options.recipe else f"--quantization={options.quantization}"
    )
    return [kind, *(f"--float_layers={layer}" for layer in options.float_layers)]


@dataclass
class Search:
    """Searches for the cheapest candidate that meets the limits.

    `convert` makes a candidate, `check` runs it, and `float_layer_sets` gives ever larger sets of layers to leave in
    float for a candidate that failed.
    """

    convert: Callable[[ConversionOptions], Candidate]
    check: Callable[[Candidate], Candidate]
    float_layer_sets: Callable[[Candidate], list[FloatLayerSet]]
    _passing: list[Candidate] = field(default_factory=list)
    _passed_by_digest: dict[bytes, bool] = field(default_factory=dict)
    # For each candidate with float layers: how to go on with more layers, if the caller rejects it.
    _continuations: dict[ConversionOptions, Callable[[], object]] = field(default_factory=dict)

    def winners(self, kinds: list[ConversionOptions]) -> Iterator[Candidate]:
        """Yields the cheapest candidate that meets the limits, and the next cheapest each time the caller asks."""
        waiting, failing = sorted(map(self.convert, kinds), key=lambda candidate: candidate.cost), list[Candidate]()
        while waiting or failing or self._passing:
            while waiting and waiting[0].cost < self._cost_to_beat():
                candidate = self._check_if_new(waiting.pop(0))
                if candidate and candidate.problem and candidate.was_run:
                    failing.append(candidate)
            while failing and failing[0].cost < self._cost_to_beat():
                self._try_float_layers(failing.pop(0), _MAX_DIAGNOSES_PER_KIND)
            if self._passing:
                self._passing.sort(key=lambda candidate: candidate.cost)
                winner = self._passing.pop(0)
                yield winner
                if try_more_layers := self._continuations.get(winner.options):
                    try_more_layers()

    def _cost_to_beat(self) -> float:
        return min((candidate.cost for candidate in self._passing), default=math.inf)

    def _check_if_new(self, candidate: Candidate) -> Candidate | None:
        """Checks a candidate and records the result. Returns None if it was left in float, or was already tried."""
        if candidate.file is None:
            return self.check(candidate)
        if candidate.digest in self._passed_by_digest or (candidate.options.quantizes and not candidate.is_quantized):
            return None
        candidate = self.check(candidate)
        self._passed_by_digest[candidate.digest] = not candidate.problem
        if not candidate.problem:
            self._passing.append(candidate)
        return candidate

    def _try_float_layers(self, start: Candidate, diagnoses_left: int) -> None:
        """Retries a failed candidate with layers in float. If only one set is suggested and fails, diagnoses again."""
        layer_sets = self.float_layer_sets(start) if diagnoses_left and start.options.takes_float_layers else []
        latest = self._search_layer_sets(start, layer_sets, too_few=0)
        if len(layer_sets) == 1 and latest and latest.problem and latest.was_run:
            self._try_float_layers(latest, diagnoses_left - 1)

    def _search_layer_sets(self, start: Candidate, layer_sets: list[FloatLayerSet], too_few: int) -> Candidate | None:
        """Searches for the smallest of `layer_sets` that passes, and returns the last candidate that it checked.

        It tries set number 1, 2, 4, ... until one passes, and then bisects. `too_few` is the number of a set whose
        candidate the caller rejected, or 0. After a rejection it does not bisect, since the next larger set would pass
        just as narrowly.
        """
        latest, should_bisect = None, not too_few

        def is_enough(count: int) -> bool:
            """Returns whether set number `count` passes, or whether there is no point in trying a larger set."""
            nonlocal latest
            layers = tuple(dict.fromkeys((*start.options.float_layers, *layer_sets[count - 1].layers)))
            candidate = self.convert(replace(start.options, float_layers=layers))
            if candidate.file is None or candidate.cost >= self._cost_to_beat():
                return True
            latest = self._check_if_new(candidate) or latest
            self._continuations[candidate.options] = functools.partial(
                self._search_layer_sets, start, layer_sets, count
            )
            return self._passed_by_digest.get(candidate.digest, True)

        affordable = sum(start.least_cost_with(layer_set) < self._cost_to_beat() for layer_set in layer_sets)
        # If the largest set that could still win fails, the smaller sets fail too.
        if too_few < affordable < len(layer_sets) and not is_enough(affordable):
            return latest
        while too_few < affordable:
            count = min(max(2 * too_few, 1), affordable)
            if is_enough(count):
                if should_bisect:
                    bisect.bisect_left(range(too_few + 1, count), True, key=is_enough)
                break
            too_few = count
        return latest
