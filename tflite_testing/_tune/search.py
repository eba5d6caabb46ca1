"""The order in which candidates are tried: kinds of quantization from the smallest up, then layers left in float."""

import bisect
import functools
import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tflite_testing._diagnose.advice import Rung
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tune.candidates import Candidate

_DIAGNOSES_OF_A_KIND = 3  # An op that cannot run hides the next.


@dataclass
class Search:
    """`convert` gives a candidate, and `check` runs it. `ladder` gives ever larger sets of layers to leave."""

    convert: Callable[[ConversionOptions], Candidate]
    check: Callable[[Candidate], Candidate]
    ladder: Callable[[Candidate], list[Rung]]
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

    def _climb(self, start: Candidate, rungs: list[Rung], too_few: int) -> Candidate | None:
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
