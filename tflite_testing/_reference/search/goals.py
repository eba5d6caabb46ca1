"""Lists a model's coverage goals, and reads from its intermediate tensors which of them a call has reached."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tflite_testing._core.coverage import Coverage, Gap, GoalKind
from tflite_testing._core.errors import ModelError
from tflite_testing._inputs.learning import is_table_slice, lookup_keys
from tflite_testing._tflite.dataflow import COMPARISONS, LOOKUP_OPS, SHAPE_OPS, Dataflow
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import layer_of_result
from tflite_testing._tflite.macs import op_options

_MAX_CHOICES = 256  # More alternatives than this are a vocabulary or positions, and not experts or classes.
# A threshold that has moved a little shows only near it. So each side of a comparison also has hidden goals for coming
# within these fractions of the threshold.
_NEARNESS = np.array([1 / 4, 1 / 16, 1 / 64])

Reader = Callable[[int], np.ndarray]
"""Returns the real values of a tensor of an op's subgraph after a call, by the tensor's index."""

Measure = Callable[[Reader], np.ndarray]
"""Returns the indices of the op's goals that a call reached or, as floats, its distance from each: 0 if reached."""


@dataclass(frozen=True)
class GoalGroup:
    """The goals of one kind in one op, which have the numbers from `start` up to `stop`. Hidden ones have no kind."""

    kind: GoalKind | None
    op: Op
    layer: str
    start: int
    stop: int


@dataclass
class Reached:
    """The numbers of the goals that one call has reached, and its distance from some of the others."""

    goals: np.ndarray
    distances: dict[int, float] = field(default_factory=dict)


class Goals:
    """All the goals of a model, numbered from 0 up to `count`."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, model = flow, flow.model
        self.groups: list[GoalGroup] = []
        self.count = 0
        self._by_subgraph: dict[int, list[tuple[GoalGroup, Measure]]] = {}
        self._calls = {op: called for op in model.all_ops() if (called := flow.callees(op))}
        sources = [(entry.subgraph, index) for entry in model.entries.values() for index in entry.inputs.values()]
        reads = flow.downstream(
            [*sources, *flow.results_of("READ_VARIABLE")], lambda read: read.op.code.name not in SHAPE_OPS
        )
        varying = {read.op for read in reads}
        # A loop's condition always ends as false, and only that last value can be read.
        conditions = {called[0] for op, called in self._calls.items() if op.code.name.endswith("WHILE")}
        for op in model.all_ops():
            if op.outputs and op.subgraph not in conditions:
                for kind, count, measure in self._goals_of(op, op in varying):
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

    def reached(self, subgraph: int, read: Callable[[int, int], np.ndarray]) -> Reached:
        """Returns what the last call of a subgraph has reached. `read` takes a subgraph and a tensor's index."""
        goals, distances = [np.empty(0, int)], dict[int, float]()
        for executed in self._executed(subgraph, read):
            for group, measure in self._by_subgraph.get(executed, ()):
                with contextlib.suppress(ModelError), np.errstate(all="ignore"):  # Not every tensor can be read.
                    found = measure(functools.partial(read, executed))
                    if found.dtype.kind == "f":
                        distances |= {
                            group.start + at: far for at, far in enumerate(found.tolist()) if 0 < far < np.inf
                        }
                        found = np.flatnonzero(found <= 0)
                    goals.append(group.start + found[(found >= 0) & (found < group.stop - group.start)].astype(int))
        return Reached(np.concatenate(goals), distances)

    def _executed(self, subgraph: int, read: Callable[[int, int], np.ndarray]) -> list[int]:
        """Returns the subgraphs that the last call ran. Those of other branches still hold earlier values."""
        found = [subgraph]
        for caller in found:
            for op, called in self._calls.items():
                if op.subgraph == caller:
                    with contextlib.suppress(ModelError):
                        taken = [called[not read(caller, op.inputs[0]).all()]] if op.code.name == "IF" else called
                        found += [index for index in taken if index not in found]
        return found

    def _goals_of(self, op: Op, varies: bool) -> Iterator[tuple[GoalKind | None, int, Measure]]:
        """Yields the kind, the number and the measure of each group of an op's goals.

        Unless the op `varies` with the values of the inputs or the state, it can only have goals that lengths reach.
        """
        flow, name, result = self._flow, op.code.name, self._flow.result(op)
        if name == "IF":
            yield "branch", 2, lambda read: np.array([int(not read(op.inputs[0]).all())])
        elif is_table_slice(flow, op):
            shape = flow.operand(op, 0).stored_shape
            axis = result.shape.index(None)
            if len(shape) == len(result.shape):
                yield "position", shape[axis], lambda read: np.arange(read(op.outputs[0]).shape[axis])
        elif rows := table_rows(flow, op):
            yield "row", rows, lambda read: np.unique(read(op.inputs[LOOKUP_OPS[name][1]]))
        if not varies:
            return
        if name == "HASHTABLE_FIND" and (keys := {key: at for at, key in enumerate(lookup_keys(flow, op))}):
            yield "key", len(keys), lambda read: np.array([keys.get(key, -1) for key in read(op.inputs[1]).flat], int)
        elif name in COMPARISONS and flow.operand(op, 0).dtype not in ("string", "bool"):
            yield "comparison", 2, functools.partial(_both_results, op)
            if flow.operand(op, 0).dtype == "float32" and "EQUAL" not in (name, name.removeprefix("NOT_")):
                yield None, 2 * len(_NEARNESS), functools.partial(_nearness, op)
        elif name in ("MAXIMUM", "MINIMUM"):
            yield "clamp", 2, lambda read: _distances_from_signs(_difference(op, read))
        elif name in ("ARG_MAX", "ARG_MIN", "TOPK_V2"):
            yield from self._choices(op)
        elif bounds := flow.clamp_of(op):
            slack = result.scales[0] / 2 if result.is_quantized else 0.0
            ends = [bound for bound in bounds if np.isfinite(bound)]
            yield "clamp", len(ends), lambda read: _distances_from_ends(read(op.outputs[0]), ends, slack)
            if bounds[0] == 0 and (channels := (result.shape or (None,))[-1]):
                yield "channel", channels, lambda read: _active_channels(read(op.outputs[0]), channels)

    def _choices(self, op: Op) -> Iterator[tuple[GoalKind, int, Measure]]:
        """Yields the goals of an argmax or a top-k that other ops act on, as a router's choice of an expert."""
        flow, shape = self._flow, self._flow.operand(op, 0).shape
        axis = np.array(-1) if op.code.name == "TOPK_V2" else flow.constant(op, 1)
        count = shape[int(axis.flat[0])] if axis is not None and shape else None
        if axis is None or not count or count > _MAX_CHOICES or not any(flow.reads((op.subgraph, op.outputs[-1]))):
            return

        def distances(read: Reader) -> np.ndarray:
            scores = np.moveaxis(read(op.inputs[0]).astype(float), int(axis.flat[0]), -1).reshape(-1, count)
            scores = -scores if op.code.name == "ARG_MIN" else scores
            behind = (scores.max(axis=1, keepdims=True) - scores).min(axis=0, initial=np.inf)
            return np.where(np.isin(np.arange(count), read(op.outputs[-1])), 0, np.maximum(behind, 1e-30))

        yield "choice", count, distances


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
        if group.kind:
            totals[group.kind] += (total := group.stop - group.start)
            if missed := total - int(is_reached[group.start : group.stop].sum()):
                gaps.append(Gap(group.kind, group.op.label, group.layer, missed, total))
    return Coverage(dict(totals), tuple(gaps), calls)


def _difference(op: Op, read: Reader) -> np.ndarray:
    return np.subtract(read(op.inputs[0]), read(op.inputs[1]), dtype=float)


def _distances_from_signs(difference: np.ndarray) -> np.ndarray:
    """Returns how far the values are from including a negative one, and from including a positive one."""
    low, high = np.fmin.reduce(difference, None, initial=np.inf), np.fmax.reduce(difference, None, initial=-np.inf)
    return np.array([0 if low < 0 else low + 1e-30, 0 if high > 0 else 1e-30 - high], float)


def _both_results(op: Op, read: Reader) -> np.ndarray:
    """Returns how far a comparison is from giving false somewhere, and from giving true somewhere."""
    results, nearest = read(op.outputs[0]), np.fmin.reduce(np.abs(_difference(op, read)), None, initial=np.inf) + 1e-30
    return np.array([nearest if results.all() else 0, 0 if results.any() else nearest], float)


def _nearness(op: Op, read: Reader) -> np.ndarray:
    """Returns how far a comparison is from each of its hidden goals: first those below its threshold, then above."""
    size = np.maximum(np.abs(read(op.inputs[0])), np.abs(read(op.inputs[1])))
    relative = _difference(op, read) / size
    nearest = [np.fmin.reduce(side[side > 0], initial=np.inf) for side in (-relative.ravel(), relative.ravel())]
    return np.maximum(np.subtract.outer(nearest, _NEARNESS), 0).ravel()


def _distances_from_ends(values: np.ndarray, ends: list[float], slack: float) -> np.ndarray:
    """Returns how far the values are from the lower end of a clamp, and from the upper one if there is one."""
    distances = [values.min(initial=np.inf) - ends[0], *(end - values.max(initial=-np.inf) for end in ends[1:])]
    return np.maximum(np.array(distances, float) - slack, 0)


def _active_channels(values: np.ndarray, channels: int) -> np.ndarray:
    return np.flatnonzero(values.reshape(-1, channels).max(axis=0, initial=0) > 0)
