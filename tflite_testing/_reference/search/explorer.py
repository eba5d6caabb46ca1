"""Measures what a test's samples reach in a model on LiteRT, and starts the search for more. Runs in a worker."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.calls import Call
from tflite_testing._core.coverage import Coverage
from tflite_testing._core.errors import ModelError
from tflite_testing._core.runner import SpecialValues
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.goals import GoalGroup, coverage_of
from tflite_testing._reference.search.probe import BUDGET, MIN_CALLS, Probe
from tflite_testing._reference.search.saturation import avoid_saturation
from tflite_testing._reference.search.screening import Spare
from tflite_testing._reference.search.search import InputSearch
from tflite_testing._reference.search.selection import Found
from tflite_testing._reference.search.tables import Suspects, is_complete
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

_MAX_WEIGHT_BYTES = 1 << 30


@dataclass
class Exploration:
    """What the test's own samples reach, and what the search adds.

    `guesses` are each signature's ranges, which may have been narrowed. `notable` are the test's own calls that reached
    something new. `is_reached` says for each goal whether one of the test's `calls` that were measured reached it.
    """

    guesses: dict[str, dict[str, Guess]] = field(default_factory=dict)
    found: dict[str, list[Found]] = field(default_factory=dict)
    spares: dict[str, list[Spare]] = field(default_factory=dict)
    is_rounded: bool = False
    notable: list[Call] = field(default_factory=list)
    groups: list[GoalGroup] = field(default_factory=list)
    is_reached: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    calls: int = 0
    unmeasured: Literal["size", "run"] | None = None

    def coverage(self, searched: list[Found]) -> Coverage:
        """Returns what the test's own samples reach together with the `searched` ones."""
        if self.unmeasured:
            return Coverage({}, unmeasured=self.unmeasured)
        is_reached = self.is_reached.copy()
        for sample in searched:
            is_reached[sample.goals] = True
        return coverage_of(self.groups, is_reached, self.calls + len(searched))


def explore(
    model: Flatbuffer,
    links: dict[str, Link],
    schedule: Schedule,
    request: ReferenceRequest,
    suspects: Suspects,
    lost: Mapping[str, SpecialValues],
    is_safe: Callable[[], bool],
) -> Exploration:
    """Measures what the schedule's samples reach in the model, and searches for more if they are synthetic.

    `lost`, which is by signature, and `is_safe` are as in `InputSearch`.
    """
    if len(model.content) > _MAX_WEIGHT_BYTES:
        return Exploration(unmeasured="size")
    try:
        probe = Probe(model, links, request, suspects)
        result = Exploration(groups=probe.goals.groups, is_reached=np.zeros(probe.goals.count, bool))
        result.is_rounded = is_rounded(model)
        if any(
            probe.is_too_large(call.signature, schedule.inputs(call)) for call in next(schedule.sequences(), [])[:1]
        ):
            return Exploration(unmeasured="size")
        _narrow_ranges(probe, schedule)
        result.guesses = {key: samples.guesses for key, samples in schedule.samples.items()}
        _measure(probe, schedule, result)
    except (ModelError, Unauditable):  # The test itself will report a failure to run.
        return Exploration(unmeasured="run")
    for group in result.groups:
        if group.kind in ("row", "position") and group.op in suspects and is_complete(rows := suspects[group.op]):
            result.is_reached[group.start : group.stop] |= ~np.isin(np.arange(group.stop - group.start), rows)
    for key, samples in schedule.samples.items():
        if samples.recorded is None and samples.ranges and request.run.step_count == 1:
            search = InputSearch(
                probe, key, schedule, request, result.is_reached, lost.get(key, SpecialValues()), is_safe
            )
            result.found[key], result.spares[key] = search.run()
    return result


def _narrow_ranges(probe: Probe, schedule: Schedule) -> None:
    """Narrows the ranges that follow from a model's calibration, if they saturate it. The user's own ranges stay."""
    for key, samples in schedule.samples.items():
        link = probe.links[key]
        ranges = {name: bounds for name, bounds in link.calibrated_ranges.items() if samples.follows_calibration(name)}
        if probe.is_calibrated and ranges:
            probes = int(np.clip(BUDGET / 4 / probe.cost(key, samples.get("random", 0)), 2, 32))
            run = functools.partial(link.invoke, probe.loaded.invoke)
            avoid_saturation(samples, ranges, probe.loaded, probe.subgraph(key), run, probes)
            probe.start_sequence()


def _measure(probe: Probe, schedule: Schedule, result: Exploration) -> None:
    """Runs the schedule's normal samples until every goal is reached or the budget is spent, and updates `result`."""
    spent = 0.0
    for sequence in schedule.sequences():
        probe.start_sequence()
        latest: dict[str, Tensors] = {}
        for call in (call for call in sequence if call.ordinary and (not call.again or sequence[-1].depth)):
            if result.calls >= MIN_CALLS and (spent > BUDGET / 2 or result.is_reached.all()):
                return
            inputs = schedule.fed_inputs(call, latest)
            try:
                latest[call.signature], reached = probe.run(call.signature, inputs, ~result.is_reached)
            except ModelError:
                if not result.calls:
                    raise
                break
            if not result.is_reached[reached.goals].all() and not call.again:
                result.notable.append(call)
            result.is_reached[reached.goals] = True
            result.calls, spent = result.calls + 1, spent + probe.cost(call.signature, inputs)
