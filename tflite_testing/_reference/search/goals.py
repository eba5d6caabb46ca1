"""Lists a model's coverage goals, and reads from its intermediate tensors which of them a call has reached."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

import numpy as np

from tflite_testing._core.coverage import Coverage, Gap, GoalKind
from tflite_testing._core.errors import ModelError
from tflite_testing._inputs.learning import is_table_slice, lookup_keys
from tflite_testing._reference.search import measures
from tflite_testing._reference.search.influence import CallTrace, Gates, is_numeric_comparison
from tflite_testing._tflite.dataflow import COMPARISONS, EQUALITIES, LOOKUP_OPS, SHAPE_OPS, Dataflow
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import layer_of_result
from tflite_testing._tflite.macs import op_options

_MAX_CHOICES = 256  # More alternatives than this are a vocabulary or positions, and not experts or classes.
_MAX_LANES = 32  # More columns than this are channels, and not features that each mean something else.

Measure = Callable[[CallTrace], np.ndarray]
"""Returns the indices of the op's goals that a call reached or, as floats, its distance from each: 0 if reached."""

Unreported = Literal["suspect", "ungated", "detail"]
"""The kinds of goal that only guide the search: to read a row that differs from the reference's, to give a result of a
comparison even if that is not used, and to reach a threshold in one column or at a certain distance."""

_Goal = tuple[GoalKind | Unreported, int, Measure]  # The kind, the number and the measure of a group.


@dataclass(frozen=True)
class GoalGroup:
    """The goals of one kind in one op, which have the numbers from `start` up to `stop`."""

    kind: GoalKind | Unreported
    op: Op
    layer: str
    start: int
    stop: int

    @property
    def is_reported(self) -> bool:
        return self.kind not in get_args(Unreported)

    @property
    def is_decision(self) -> bool:
        """Whether reaching the goals shows that the model was made for an input, however large that is."""
        return self.kind == "suspect" or self.op.code.name in (*COMPARISONS, "IF")


@dataclass
class Reached:
    """The numbers of the goals that some calls have reached, and their distance from some of the others.

    `calls` has for each of those the number of the call that came nearest.
    """

    goals: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    distances: dict[int, float] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)

    def add(self, call: int, other: "Reached") -> None:
        self.goals = np.union1d(self.goals, other.goals)
        nearer = {goal: far for goal, far in other.distances.items() if far < self.distances.get(goal, np.inf)}
        self.distances |= nearer
        self.calls |= dict.fromkeys(nearer, call)


class Goals:
    """All the goals of a model, numbered from 0 up to `count`. `suspects` are rows that need a sample, by lookup."""

    def __init__(self, flow: Dataflow, suspects: Mapping[Op, Sequence[int]]) -> None:
        self._flow, self._suspects, model = flow, suspects, flow.model
        self.groups: list[GoalGroup] = []
        self.count = 0
        self._by_subgraph: dict[int, list[tuple[GoalGroup, Measure]]] = {}
        self._gates = functools.cache(functools.partial(Gates, flow))
        self._calls = {op: called for op in model.all_ops() if (called := flow.callees(op))}
        sources = [(entry.subgraph, index) for entry in model.entries.values() for index in entry.inputs.values()]
        reads = flow.downstream(
            [*sources, *flow.results_of("READ_VARIABLE")], lambda read: read.op.code.name not in SHAPE_OPS
        )
        varying = {read.op for read in reads}
        conditions = {called[0] for op, called in self._calls.items() if op.code.name.endswith("WHILE")}
        for op in model.all_ops():
            if op.outputs:
                for kind, count, measure in (
                    self._exits(op) if op.subgraph in conditions else self._goals_of(op, op in varying)
                ):
                    layer = layer_of_result(model, op)
                    self.groups.append(group := GoalGroup(kind, op, layer, self.count, self.count + count))
                    self._by_subgraph.setdefault(op.subgraph, []).append((group, measure))
                    self.count += count

    def within(self, subgraph: int) -> list[GoalGroup]:
        """Returns the goals in a subgraph, and in all those that it may call."""
        found = [subgraph]
        for caller in found:
            found += {index for op, called in self._calls.items() if op.subgraph == caller for index in called} - {
                *found
            }
        return [group for group in self.groups if group.op.subgraph in found]

    def reached(self, subgraph: int, read: Callable[[int, int], np.ndarray], wanted: np.ndarray) -> Reached:
        """Returns what the last call of a subgraph has reached, in the groups that have a goal in the mask `wanted`.

        `read` takes a subgraph and a tensor's index.
        """
        goals, distances = [np.empty(0, int)], dict[int, float]()
        for executed in self._executed(subgraph, read):
            trace = CallTrace(self._flow, functools.partial(read, executed), self._gates(executed))
            for group, measure in self._by_subgraph.get(executed, ()):
                if not wanted[group.start : group.stop].any():
                    continue
                # Not every tensor can be read, or has the shape that the file states.
                with contextlib.suppress(ModelError, ValueError), np.errstate(all="ignore"):
                    found = measure(trace)
                    if found.dtype.kind == "f":
                        distances |= {
                            group.start + at: far for at, far in enumerate(found.tolist()) if 0 < far < np.inf
                        }
                        found = np.flatnonzero(found <= 0)
                    goals.append(group.start + found[(found >= 0) & (found < group.stop - group.start)].astype(int))
        return Reached(np.concatenate(goals), distances)

    def _executed(self, subgraph: int, read: Callable[[int, int], np.ndarray]) -> list[int]:
        """Returns the subgraphs that the last call ran. The others hold earlier values, or anything at all."""
        found = [subgraph]
        for caller in found:
            for op, called in self._calls.items():
                if op.subgraph == caller:
                    with contextlib.suppress(ModelError):
                        found += [index for index in _taken(op, called, read) if index not in found]
        return found

    def _exits(self, op: Op) -> Iterator[_Goal]:
        """Yields the goals of an op in a loop's condition: to be the comparison that ends the loop, if several can.

        Only the condition's last evaluation can be read, in which a lone comparison always gives the same result.
        """
        comparisons = [each for each in self._flow.model.ops(op.subgraph) if is_numeric_comparison(self._flow, each)]
        if op in comparisons and len(comparisons) > 1:
            yield "ungated", 2, functools.partial(_ignoring_gates, functools.partial(measures.results, op, 1))

    def _goals_of(self, op: Op, varies: bool) -> Iterator[_Goal]:
        """Yields an op's goals.

        Unless the op `varies` with the values of the inputs or the state, it can only have goals that lengths reach.
        """
        flow, name, result = self._flow, op.code.name, self._flow.result(op)
        if name == "IF":
            yield "branch", 2, lambda trace: np.array([int(not trace.read(op.inputs[0]).all())])
        elif is_table_slice(flow, op):
            shape = flow.operand(op, 0).stored_shape
            axis = result.shape.index(None)
            if len(shape) == len(result.shape):
                yield "position", shape[axis], lambda trace: np.arange(trace.read(op.outputs[0]).shape[axis])
        elif rows := table_rows(flow, op):
            yield "row", rows, functools.partial(measures.rows_read, op, LOOKUP_OPS[name][1])
            if suspects := [row for row in self._suspects.get(op, ()) if row < rows]:
                yield (
                    "suspect",
                    len(suspects),
                    functools.partial(measures.given_rows, op, LOOKUP_OPS[name][1], suspects),
                )
        if not varies:
            return
        if name == "HASHTABLE_FIND" and (keys := {key: at for at, key in enumerate(lookup_keys(flow, op))}):
            yield "key", len(keys), functools.partial(_keys_read, op, keys)
        elif is_numeric_comparison(flow, op):
            yield from self._comparison_goals(op)
        elif name in ("MAXIMUM", "MINIMUM"):
            yield "clamp", 2, functools.partial(measures.sides, op, 1)
            yield from self._threshold_goals(op, measures.sides, measures.FAR)
            if (columns := (result.shape or (1,))[-1] or 1) <= _MAX_LANES and self._has_threshold(op):
                yield "detail", 2 * columns, functools.partial(measures.bands, op, measures.BESIDE, columns)
        elif name in ("ARG_MAX", "ARG_MIN", "TOPK_V2"):
            yield from self._choices(op)
        elif bounds := flow.clamp_of(op):
            slack = result.scales[0] / 2 if result.is_quantized else 0.0
            ends = [bound for bound in bounds if np.isfinite(bound)]
            yield "clamp", len(ends), functools.partial(measures.ends, op, ends, slack)
            if bounds[0] == 0 and (channels := (result.shape or (None,))[-1]):
                yield "channel", channels, functools.partial(measures.active_channels, op, channels)

    def _comparison_goals(self, op: Op) -> Iterator[_Goal]:
        """Yields the goals of both results of a comparison, and those of the values around its threshold."""
        flow, is_float = self._flow, self._flow.operand(op, 0).dtype == "float32"
        is_order = op.code.name not in EQUALITIES
        goals: list[_Goal] = [
            ("comparison", 2, functools.partial(measures.results, op, 1)),
            *self._threshold_goals(op, measures.results, measures.NEAR + measures.FAR if is_order and is_float else ()),
        ]
        if is_order and not flow.operand(op, 0).is_quantized:
            lanes = self._constant_lanes(op)
            goals.append(("detail", len(measures.STEPS) * lanes, functools.partial(measures.steps, op, lanes)))
        if 2 < flow.result(op).stored_size <= _MAX_LANES:
            goals.append(("detail", 2, functools.partial(measures.unanimous, op)))
        yield from goals
        # A result that closes two gates seems to be hidden by each of them. So merely reaching these is a goal too.
        for kind, count, measure in goals if op.outputs[0] in self._gates(op.subgraph).gated else ():
            yield "ungated" if kind == "comparison" else kind, count, functools.partial(_ignoring_gates, measure)

    def _threshold_goals(
        self, op: Op, both_sides: Callable[..., np.ndarray], bands: tuple[measures.Band, ...]
    ) -> Iterator[_Goal]:
        """Yields the goals of `both_sides` for each column, and of the `bands` around each threshold other than 0."""
        flow, lanes = self._flow, self._constant_lanes(op)
        columns = lanes if lanes > 1 else (flow.result(op).shape or (1,))[-1] or 1
        if 1 < columns <= _MAX_LANES:
            yield "detail", 2 * columns, functools.partial(both_sides, op, columns)
        if bands and self._has_threshold(op):
            yield "detail", len(bands) * lanes, functools.partial(measures.bands, op, bands, lanes)

    def _has_threshold(self, op: Op) -> bool:
        """Returns whether a binary op has no operand that is a constant 0, to which no distance is relative."""
        return all(constant is None or constant.any() for constant in (self._flow.constant(op, at) for at in (0, 1)))

    def _constant_lanes(self, op: Op) -> int:
        """Returns how many thresholds a binary op has for the last axes of its other operand, if few, or else 1."""
        shape = self._flow.result(op).shape
        for own in (self._flow.operand(op, at).stored_shape for at in (0, 1) if self._flow.is_constant(op, at)):
            own = tuple(np.trim_zeros(np.subtract(own, 1), "f") + 1)
            if own and shape[-len(own) :] == own and math.prod(own) <= _MAX_LANES:
                return int(math.prod(own))
        return 1

    def _choices(self, op: Op) -> Iterator[_Goal]:
        """Yields the goals of an argmax or a top-k that other ops act on, as a router's choice of an expert."""
        flow, shape = self._flow, self._flow.operand(op, 0).shape
        axis = np.array(-1) if op.code.name == "TOPK_V2" else flow.constant(op, 1)
        count = shape[int(axis.flat[0])] if axis is not None and shape else None
        if axis is not None and count and count <= _MAX_CHOICES and any(flow.reads((op.subgraph, op.outputs[-1]))):
            yield "choice", count, functools.partial(measures.choices, op, int(axis.flat[0]), count)


def table_rows(flow: Dataflow, op: Op) -> int:
    """Returns the number of rows of the constant table from which an op looks up whole rows, or else 0."""
    if op.code.name not in LOOKUP_OPS or not flow.is_constant(op, table := LOOKUP_OPS[op.code.name][0]):
        return 0
    is_by_row = not getattr(op_options(flow.model, op), "axis", 0)
    if op.code.name == "GATHER_ND":
        is_by_row = flow.operand(op, 1).shape[-1:] == (1,)
    return sum(flow.operand(op, table).stored_shape[:1]) if is_by_row else 0


def coverage_of(groups: list[GoalGroup], is_reached: np.ndarray, calls: int) -> Coverage:
    """Sums up which goals were reached, by kind and by op."""
    totals, gaps = Counter[GoalKind](), []
    for group in groups:
        if group.is_reported:
            kind = cast(GoalKind, group.kind)
            totals[kind] += (total := group.stop - group.start)
            if missed := total - int(is_reached[group.start : group.stop].sum()):
                gaps.append(Gap(kind, group.op.label, group.layer, missed, total))
    return Coverage(dict(totals), tuple(gaps), calls)


def _taken(op: Op, called: list[int], read: Callable[[int, int], np.ndarray]) -> list[int]:
    """Returns those of an op's subgraphs that it has run. A loop that has changed nothing has not run its body."""
    if op.code.name == "IF":
        return [called[not read(op.subgraph, op.inputs[0]).all()]]
    if not op.code.name.endswith("WHILE"):
        return called
    for before, after in zip(op.inputs, op.outputs, strict=False):
        with contextlib.suppress(ModelError):  # A variable's handle cannot be read.
            if read(op.subgraph, before).tobytes() != read(op.subgraph, after).tobytes():
                return called
    return called[:1]


def _keys_read(op: Op, keys: Mapping[bytes | int, int], trace: CallTrace) -> np.ndarray:
    return np.array([keys.get(key, -1) for key in trace.read(op.inputs[1]).flat], int)


def _ignoring_gates(measure: Measure, trace: CallTrace) -> np.ndarray:
    return measure(trace.ungated)
