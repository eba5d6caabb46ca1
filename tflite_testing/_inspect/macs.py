"""Counts and formats the multiply-accumulates (MACs) of one call of a model, and lists the ops it cannot count."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.prose import first_few
from tflite_testing._frameworks.tensorflow.importing import TensorFlowMissing
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._inspect.shapes import (
    CALLING,
    ELEMENTWISE,
    MAX_DEPTH,
    NEEDS_RUN,
    REPEATING,
    Dependency,
    ShapeDependencies,
    called_subgraphs,
    has_batch,
)
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.macs import MULTIPLYING_OPS, Shape, Shapes, op_macs
from tflite_testing._workers.pool import Workers

# Ops whose names start like this may do multiplications that no formula here covers.
_UNKNOWN_COST_PREFIXES = (
    "BUILTIN_",
    "CUSTOM",
    "DELEGATE",
    "STABLEHLO_CONVOLUTION",
    "STABLEHLO_CUSTOM_CALL",
    "STABLEHLO_DOT_GENERAL",
)
_FREE_CUSTOM_OPS = ELEMENTWISE | {"TFLite_Detection_PostProcess"}
_MAX_RANK = 16
_RUN_TIMEOUT_SECONDS = 300

_HEAVIEST_SHOWN = 5
_UNKNOWN_SHOWN_OF_A_KIND = 3


@dataclass
class Cost:
    """The MACs of one call. `macs_by_op` sums all runs of each op, and `unknown` says why an op is not counted."""

    macs_by_op: Counter[Op] = field(default_factory=Counter)
    unknown: dict[Op, str] = field(default_factory=dict)

    @property
    def at_least(self) -> int:
        return self.macs_by_op.total()

    @property
    def total(self) -> int | None:
        return None if self.unknown else self.at_least


@dataclass(frozen=True)
class MacCount:
    """A model's MACs, for each signature and for each op."""

    by_signature: dict[str, Cost]
    by_op: dict[Op, int | None]  # For one run of the op, without its subgraphs. Unreachable ops are absent.
    has_dynamic_batch: bool

    @functools.cached_property
    def largest(self) -> Cost:
        """The cost of the most expensive signature, with the uncounted ops of all signatures."""
        costs = self.by_signature.values()
        unknown = {op: reason for cost in costs for op, reason in cost.unknown.items()}
        return Cost(max(costs, key=lambda cost: cost.at_least).macs_by_op, unknown)


def count_macs(model: InspectedModel, workers: Workers, always_run: bool = False) -> MacCount:
    """Counts the multiply-accumulates in one call of each signature, with a dynamic batch size as 1.

    Runs the model only if a stored shape may be wrong. With `always_run`, it always tries to, and prefers the shapes
    that the run shows.
    """
    counter = _Counter(model, workers, always_run)
    with model.reading():
        by_signature = {key: counter.of_signature(key) for key in model.entries}
    inputs = (
        model.tensor(entry.subgraph, index) for entry in model.entries.values() for index in entry.inputs.values()
    )
    return MacCount(by_signature, counter.by_op, any(map(has_batch, inputs)))


class _CannotCount(Exception):
    """Raised for an op that cannot be counted. The message says why."""


class _Counter:
    def __init__(self, model: InspectedModel, workers: Workers, always_run: bool) -> None:
        self._model, self._workers, self._always_run = model, workers, always_run
        self._dependencies = ShapeDependencies(model)
        self._of_called = functools.cache(self._of_subgraph)
        self.by_op: dict[Op, int | None] = {}

    def of_signature(self, key: str) -> Cost:
        entry = self._model.entries[key]
        for_inputs = self._dependencies.of_signature_inputs(entry)
        dependencies = self._dependencies.of_tensors(entry.subgraph, for_inputs, 0)
        ops = [op for op in self._model.ops(entry.subgraph) if op.code.builtin in MULTIPLYING_OPS]
        operands = {index for op in ops for index in op.inputs + op.outputs} - {-1}
        wanted = {index for index in operands if dependencies.get(index) == NEEDS_RUN}
        if self._always_run:
            wanted |= {
                index
                for index in operands - self._model.constants(entry.subgraph).keys()
                if not dependencies.get(index)
            }
        return self._of_subgraph(entry.subgraph, for_inputs, 0, self._measure(key, wanted) if wanted else {})

    def _measure(self, key: str, indices: set[int]) -> dict[int, Shape | str]:
        """Runs a signature, and returns each listed tensor's shape, or the reason why the run failed."""
        try:
            worker = self._workers.worker(BUILTIN)
            return dict(worker.call(_shapes_in_a_run, self._model, key, indices, timeout=_RUN_TIMEOUT_SECONDS))
        except Crash as crash:
            failure = f"The runtime {crash}"
        except (MemoryError, TensorFlowMissing) as error:
            if self._always_run:  # A contract's verdict must not depend on the state of the machine.
                raise
            failure = "It ran out of memory" if isinstance(error, MemoryError) else str(error)
        except (ModelError, RequestError) as error:
            failure = str(error)
        return dict.fromkeys(indices, f"a run, which failed. {failure.rstrip('.')}")

    def _of_subgraph(
        self,
        subgraph: int,
        for_inputs: tuple[Dependency, ...],
        depth: int,
        measured: dict[int, Shape | str] | None = None,
    ) -> Cost:
        dependencies, cost = self._dependencies.of_tensors(subgraph, for_inputs, depth), Cost()

        def shape_of(index: int) -> Shape:
            found = (measured or {}).get(index)
            if isinstance(found, tuple):
                return found
            if dependency := dependencies.get(index):
                raise _CannotCount(f"its shape depends on {found or dependency}")
            if index == -1 or not 0 < len(shape := self._model.tensor(subgraph, index).stored_shape) <= _MAX_RANK:
                raise LookupError
            return shape

        for op in self._model.ops(subgraph):
            try:
                macs = self._of_op(op, shape_of)
                if op.code.builtin in CALLING:
                    self._add_called(cost, op, dependencies, depth)
            except _CannotCount as unknown:
                cost.unknown[op], self.by_op[op] = str(unknown), None
            else:
                self.by_op.setdefault(op, macs)
                cost.macs_by_op.update({op: macs} if macs else {})
        return cost

    def _of_op(self, op: Op, shape_of: Shapes) -> int:
        if op.code.builtin.startswith(_UNKNOWN_COST_PREFIXES) and op.code.name not in _FREE_CUSTOM_OPS:
            raise _CannotCount("the cost of this op is not known")
        try:
            return op_macs(self._model, op, shape_of)
        except LookupError:
            raise _CannotCount("the file does not give the shapes of its operands") from None

    def _add_called(self, cost: Cost, op: Op, dependencies: dict[int, Dependency], depth: int) -> None:
        """Adds to `cost` the most expensive subgraph that `op` calls. A loop that multiplies cannot be counted."""
        called = called_subgraphs(self._model, op)
        if not called or depth >= MAX_DEPTH:
            raise _CannotCount("it calls a subgraph that is missing, or calls itself")
        callee_costs = [
            self._of_called(subgraph, self._dependencies.of_callee_inputs(op, dependencies, subgraph), depth + 1)
            for subgraph in called
        ]
        if op.code.builtin in REPEATING:
            repeated = [inner_op for callee in callee_costs for inner_op in (*callee.macs_by_op, *callee.unknown)]
            if kinds := sorted({inner_op.code.name for inner_op in repeated}):
                raise _CannotCount(f"it repeats {', '.join(kinds)}, and loop iterations are not counted")
            return
        cost.macs_by_op.update(max(callee_costs, key=lambda callee: callee.at_least).macs_by_op)
        for callee in callee_costs:
            cost.unknown |= callee.unknown


def _shapes_in_a_run(model: Flatbuffer, key: str, indices: set[int]) -> dict[int, Shape]:
    # Imported late, since most models are counted without a run.
    from tflite_testing._devices.host.devices import BuiltinKernels
    from tflite_testing._inspect.device_trial import invoke_with_synthetic_inputs

    loaded = BuiltinKernels().load(model, keep_tensors=True)
    invoke_with_synthetic_inputs(loaded, key)
    return {index: loaded.tensor(model.entries[key].subgraph, index).shape for index in indices}


def format_cost(cost: Cost) -> str:
    """Formats a MAC count as "1,234", or as "at least 1,234" or "unknown" if some ops are not counted."""
    if not cost.unknown:
        return f"{cost.at_least:,}"
    return f"at least {cost.at_least:,}" if cost.at_least else "unknown"


def describe_call(count: MacCount) -> str:
    """Returns a phrase for the call that the largest count belongs to, such as "one call of encode"."""
    heaviest = max(count.by_signature, key=lambda key: count.by_signature[key].at_least)
    which = f" of {heaviest}" if len(count.by_signature) > 1 else ""
    batch = ", with a dynamic batch as 1" if count.has_dynamic_batch else ""
    return f"one call{which}{batch}"


def heaviest_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    """Returns a table row for each of the few ops that have the most MACs."""
    shown = cost.macs_by_op.most_common(_HEAVIEST_SHOWN)
    return _rows({_label(model, op): macs for op, macs in shown}, cost.at_least)


def unknown_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    """Returns lines that list the uncounted ops, grouped by kind and reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for op, reason in cost.unknown.items():
        groups.setdefault((op.code.name, reason), []).append(_label(model, op))
    return [f"{first_few(labels, _UNKNOWN_SHOWN_OF_A_KIND)}: {reason}" for (_, reason), labels in groups.items()]


def render_macs(model: Flatbuffer, count: MacCount) -> str:
    """Formats the MAC section of the `text` format of `analyze`."""
    cost, kinds = count.largest, Counter[str]()
    for op, macs in cost.macs_by_op.items():
        kinds[op.code.name] += macs
    signatures = [f"{key}: {format_cost(signature_cost)}" for key, signature_cost in count.by_signature.items()]
    sections = {
        "Not counted": unknown_lines(model, cost),
        "By signature": signatures if len(signatures) > 1 else [],
        "By kind of op": _rows(dict(kinds.most_common()), cost.at_least),
        "Heaviest ops": heaviest_lines(model, cost),
    }
    lines = [f"Multiply-accumulates for {describe_call(count)}: {format_cost(cost)}"]
    for heading, rows in sections.items():
        lines += [f"  {heading}", *(f"    {row}" for row in rows)] if rows else []
    return "\n".join(lines)


def describe_macs(model: Flatbuffer, count: MacCount) -> dict[str, Any]:
    """Returns the `macs` field of the `json` format of `analyze`."""
    return {
        "total": count.largest.total,
        "at_least": count.largest.at_least,
        "not_counted": unknown_lines(model, count.largest),
        "dynamic_batch": count.has_dynamic_batch,
        "by_signature": {key: cost.total for key, cost in count.by_signature.items()},
    }


def _label(model: Flatbuffer, op: Op) -> str:
    with model.reading():  # The label depends on neighbouring ops, which may lack operands in a damaged file.
        return label_with_layer(model, op)


def _rows(macs_by_label: dict[str, int], whole: int) -> list[str]:
    width = len(f"{max(macs_by_label.values(), default=0):,}")
    return [f"{macs:>{width},}  {macs / whole:>4.0%}  {label}" for label, macs in macs_by_label.items()]
