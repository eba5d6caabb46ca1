"""Counts the multiply-accumulates of one call, names whatever it could not count, and reports both."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.prose import first_few
from tflite_testing._frameworks.tensorflow.importing import TensorFlowMissing
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._inspect.shapes import (
    A_RUN,
    CALLING,
    ELEMENTWISE,
    MAX_DEPTH,
    REPEATING,
    Doubt,
    ShapeDoubts,
    called_subgraphs,
    has_batch,
)
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.macs import MULTIPLYING_OPS, Shape, Shapes, op_macs
from tflite_testing._workers.pool import Workers

# The starts of the names of ops that may hold products which no formula here covers.
_OF_UNKNOWN_COST = (
    "BUILTIN_",
    "CUSTOM",
    "DELEGATE",
    "STABLEHLO_CONVOLUTION",
    "STABLEHLO_CUSTOM_CALL",
    "STABLEHLO_DOT_GENERAL",
)
_FREE_CUSTOM_OPS = ELEMENTWISE | {"TFLite_Detection_PostProcess"}
_MAX_RANK = 16
_RUN_SECONDS = 300

_HEAVIEST_SHOWN, _UNKNOWN_SHOWN_OF_A_KIND = 5, 3


@dataclass
class Cost:
    """Of one call. `shares` has all the runs of an op together, and `unknown` says why an op is left out."""

    shares: Counter[Op] = field(default_factory=Counter)
    unknown: dict[Op, str] = field(default_factory=dict)

    @property
    def at_least(self) -> int:
        return self.shares.total()

    @property
    def total(self) -> int | None:
        return None if self.unknown else self.at_least


@dataclass(frozen=True)
class MacCount:
    by_signature: dict[str, Cost]
    by_op: dict[Op, int | None]  # For one run of the op itself. An op that no signature reaches is absent.
    has_dynamic_batch: bool

    @functools.cached_property
    def largest(self) -> Cost:
        """That of the heaviest signature, with what is unknown in any."""
        costs = self.by_signature.values()
        unknown = {op: reason for cost in costs for op, reason in cost.unknown.items()}
        return Cost(max(costs, key=lambda cost: cost.at_least).shares, unknown)


def count_macs(model: InspectedModel, workers: Workers, distrust: bool = False) -> MacCount:
    """Runs the model only if a shape calls for it. With `distrust` it always tries to, and believes the run."""
    counter = _Counter(model, workers, distrust)
    with model.reading():
        by_signature = {key: counter.of_signature(key) for key in model.entries}
    inputs = (model.tensor(one.subgraph, index) for one in model.entries.values() for index in one.inputs.values())
    return MacCount(by_signature, counter.by_op, any(map(has_batch, inputs)))


class _Unknown(Exception):
    """Its text says why an op cannot be counted."""


class _Counter:
    def __init__(self, model: InspectedModel, workers: Workers, distrust: bool) -> None:
        self._model, self._workers, self._distrust = model, workers, distrust
        self._doubts = ShapeDoubts(model)
        self._of_called = functools.cache(self._of_subgraph)
        self.by_op: dict[Op, int | None] = {}

    def of_signature(self, key: str) -> Cost:
        entry = self._model.entries[key]
        fed = self._doubts.fed_by_caller(entry)
        doubts = self._doubts.within(entry.subgraph, fed, 0)
        ops = [op for op in self._model.ops(entry.subgraph) if op.code.builtin in MULTIPLYING_OPS]
        operands = {index for op in ops for index in op.inputs + op.outputs} - {-1}
        wanted = {index for index in operands if doubts.get(index) == A_RUN}
        if self._distrust:
            wanted |= {
                index for index in operands - self._model.constants(entry.subgraph).keys() if not doubts.get(index)
            }
        return self._of_subgraph(entry.subgraph, fed, 0, self._measure(key, wanted) if wanted else {})

    def _measure(self, key: str, indices: set[int]) -> dict[int, Shape | str]:
        """Each tensor's shape, or why a run did not show it."""
        try:
            worker = self._workers.worker(BUILTIN)
            return dict(worker.call(_shapes_in_a_run, self._model, key, indices, timeout=_RUN_SECONDS))
        except Crash as crash:
            failure = f"The runtime {crash}"
        except (MemoryError, TensorFlowMissing) as error:
            if self._distrust:  # A verdict must not follow from the state of the machine.
                raise
            failure = "It ran out of memory" if isinstance(error, MemoryError) else str(error)
        except (ModelError, RequestError) as error:
            failure = str(error)
        return dict.fromkeys(indices, f"a run, which failed. {failure.rstrip('.')}")

    def _of_subgraph(
        self, subgraph: int, fed: tuple[Doubt, ...], depth: int, measured: dict[int, Shape | str] | None = None
    ) -> Cost:
        doubts, cost = self._doubts.within(subgraph, fed, depth), Cost()

        def shape_of(index: int) -> Shape:
            found = (measured or {}).get(index)
            if isinstance(found, tuple):
                return found
            if doubt := doubts.get(index):
                raise _Unknown(f"its shape depends on {found or doubt}")
            if index == -1 or not 0 < len(shape := self._model.tensor(subgraph, index).stored_shape) <= _MAX_RANK:
                raise LookupError
            return shape

        for op in self._model.ops(subgraph):
            try:
                macs = self._of_op(op, shape_of)
                if op.code.builtin in CALLING:
                    self._add_called(cost, op, doubts, depth)
            except _Unknown as unknown:
                cost.unknown[op], self.by_op[op] = str(unknown), None
            else:
                self.by_op.setdefault(op, macs)
                cost.shares.update({op: macs} if macs else {})
        return cost

    def _of_op(self, op: Op, shape_of: Shapes) -> int:
        if op.code.builtin.startswith(_OF_UNKNOWN_COST) and op.code.name not in _FREE_CUSTOM_OPS:
            raise _Unknown("the cost of this op is not known")
        try:
            return op_macs(self._model, op, shape_of)
        except LookupError:
            raise _Unknown("the file does not give the shapes of its operands") from None

    def _add_called(self, cost: Cost, op: Op, doubts: dict[int, Doubt], depth: int) -> None:
        called = called_subgraphs(self._model, op)
        if not called or depth >= MAX_DEPTH:
            raise _Unknown("it calls a subgraph that is missing, or calls itself")
        inner = [self._of_called(one, self._doubts.fed_by(op, doubts, one), depth + 1) for one in called]
        if op.code.builtin in REPEATING:
            if kinds := sorted({held.code.name for one in inner for held in (*one.shares, *one.unknown)}):
                raise _Unknown(f"it repeats {', '.join(kinds)}, and the turns of a loop are not counted")
            return
        cost.shares.update(max(inner, key=lambda one: one.at_least).shares)
        for one in inner:
            cost.unknown |= one.unknown


def _shapes_in_a_run(model: Flatbuffer, key: str, indices: set[int]) -> dict[int, Shape]:
    # Most reports need no runtime.
    from tflite_testing._devices.host.devices import BuiltinKernels
    from tflite_testing._inspect.device_trial import call_somehow

    loaded = BuiltinKernels().load(model, keep_tensors=True)
    call_somehow(loaded, key)
    return {index: loaded.tensor(model.entries[key].subgraph, index).shape for index in indices}


def format_cost(cost: Cost) -> str:
    if not cost.unknown:
        return f"{cost.at_least:,}"
    return f"at least {cost.at_least:,}" if cost.at_least else "unknown"


def one_call(count: MacCount) -> str:
    """Says which call the count is of."""
    heaviest = max(count.by_signature, key=lambda key: count.by_signature[key].at_least)
    which = f" of {heaviest}" if len(count.by_signature) > 1 else ""
    return f"one call{which}{', with a dynamic batch as 1' * count.has_dynamic_batch}"


def heaviest_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    shown = cost.shares.most_common(_HEAVIEST_SHOWN)
    return _rows({_label(model, op): macs for op, macs in shown}, cost.at_least)


def unknown_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for op, reason in cost.unknown.items():
        groups.setdefault((op.code.name, reason), []).append(_label(model, op))
    return [f"{first_few(labels, _UNKNOWN_SHOWN_OF_A_KIND)}: {reason}" for (_, reason), labels in groups.items()]


def render_macs(model: Flatbuffer, count: MacCount) -> str:
    cost, kinds = count.largest, Counter[str]()
    for op, macs in cost.shares.items():
        kinds[op.code.name] += macs
    signatures = [f"{key}: {format_cost(one)}" for key, one in count.by_signature.items()]
    sections = {
        "Not counted": unknown_lines(model, cost),
        "By signature": signatures if len(signatures) > 1 else [],
        "By kind of op": _rows(dict(kinds.most_common()), cost.at_least),
        "Heaviest ops": heaviest_lines(model, cost),
    }
    lines = [f"Multiply-accumulates for {one_call(count)}: {format_cost(cost)}"]
    for heading, rows in sections.items():
        lines += [f"  {heading}", *(f"    {row}" for row in rows)] if rows else []
    return "\n".join(lines)


def describe_macs(model: Flatbuffer, count: MacCount) -> dict[str, Any]:
    return {
        "total": count.largest.total,
        "at_least": count.largest.at_least,
        "not_counted": unknown_lines(model, count.largest),
        "dynamic_batch": count.has_dynamic_batch,
        "by_signature": {key: cost.total for key, cost in count.by_signature.items()},
    }


def _label(model: Flatbuffer, op: Op) -> str:
    with model.reading():  # It looks at the ops around, which may lack their operands.
        return label_with_layer(model, op)


def _rows(macs_by_label: dict[str, int], whole: int) -> list[str]:
    width = len(f"{max(macs_by_label.values(), default=0):,}")
    return [f"{macs:>{width},}  {macs / whole:>4.0%}  {label}" for label, macs in macs_by_label.items()]
