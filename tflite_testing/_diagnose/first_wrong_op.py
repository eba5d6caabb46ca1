"""Finds the op at which a float model leaves its reference.

A tensor that equals none of the reference's may be wrong, or only a step that the converter made up. So an op is blamed
by experiment: it must differ from the reference on the same inputs, and its output, put in the place of the reference's
tensor, must bring the reference's outputs to the model's wrong ones. Where ops before it have no counterpart, that
shows no more than that one of them all is wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.values import largest_error
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import LayerError
from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose.case import Lead, blame, no_blame, wrong_shape
from tflite_testing._diagnose.distance import (
    BEYOND_ROUNDING,
    ROUND_OFF,
    UNRELATED,
    noise_ratio,
    output_error,
    relative_error,
)
from tflite_testing._diagnose.pairing import Pairing, can_stand_for
from tflite_testing._frameworks.protocol import Edge
from tflite_testing._tflite.flatbuffer import Op

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MAX_EXPERIMENTS_FOR_A_TENSOR = 6
_RESEMBLANCE = 0.1  # Tensors this close are one another's counterparts, whatever their names.
_SMALL_SHARE = 0.1  # Of the outputs' error.


@dataclass(frozen=True)
class _Culprit:
    op: Op
    tensor: int
    edge: Edge
    error: float
    remarks: tuple[Fact, ...]
    accomplices: Sequence[Op] = ()


def find_first_wrong_op(pairing: Pairing) -> Lead:
    return _Search(pairing).lead()


class _Search:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._trace, self._model = pairing.trace, pairing.model
        self._title = pairing.trace.graph.title
        self._confirmed = Fact("op_confirmed", reference=self._title)
        self._expected = pairing.trace.outputs()
        self._actual = {name: pairing.values[tensor] for name, tensor in pairing.model.outputs.items()}
        self._mismatch = output_error(self._actual, self._expected, self._actual)
        self._misshapen: dict[int, Edge] = {}
        self._by_layer: dict[int, LayerError] = {}

    def lead(self) -> Lead:
        self._pair_agreeing_tensors()
        if culprit := self._swapped_results() or self._agrees_with_another_step():
            return self._blamed(culprit)
        self._misshapen = self._wrong_layouts()
        for op, tensor in self._suspects():
            if culprit := self._examine(op, tensor):
                return self._blamed(culprit)
        if self._pairing.edges.keys() >= self._pairing.output_edges.keys():
            reason = Fact("only_round_off", reference=self._title)
        else:
            reason = Fact("no_op_explains", reference=self._title)
        return Lead(replace(no_blame(reason), error_by_layer=self._error_by_layer()))

    def _pair_agreeing_tensors(self) -> None:
        pairing = self._pairing
        for op, tensor in pairing.results():
            errors = {edge: pairing.error(tensor, edge) for edge in pairing.nearest(tensor)}
            if not errors:
                continue
            edge = min(errors, key=errors.__getitem__)
            is_output = tensor in pairing.output_edges
            if errors[edge] <= ROUND_OFF and not is_output:
                pairing.edges[tensor] = edge
            if errors[edge] <= _RESEMBLANCE or is_output or edge in pairing.namesakes(op, tensor):
                self._note(op, edge, errors[edge])

    def _swapped_results(self) -> _Culprit | None:
        """Each of an op's outputs equals a tensor of the reference, and so hides that it stands in another's place."""
        pairing = self._pairing
        for op in (op for op in self._model.ops if len(op.outputs) > 1):
            meant = {tensor: pairing.namesakes(op, tensor) for tensor in op.outputs if tensor in pairing.edges}
            wrong = {
                edges[0]: tensor
                for tensor, edges in meant.items()
                if len(edges) == 1
                and edges[0].node == pairing.edges[tensor].node
                and pairing.error(tensor, edges[0]) > ROUND_OFF
            }
            if wrong and self._explains({edge: pairing.values[tensor] for edge, tensor in wrong.items()}):
                edge, tensor = min(wrong.items())
                return _Culprit(op, tensor, edge, pairing.error(tensor, edge), (Fact("op_outputs_in_wrong_order"),))
        return None

    def _agrees_with_another_step(self) -> _Culprit | None:
        """An op that lost its bias or its activation equals some tensor of the reference's, but not its namesake."""
        pairing = self._pairing
        for op, tensor in pairing.results():
            value = pairing.values[tensor]
            fitting = [edge for edge in pairing.namesakes(op, tensor) if can_stand_for(value, self._trace.arrays[edge])]
            if tensor not in pairing.edges or not fitting or max(fitting) in pairing.edges.values():
                continue
            edge = max(fitting)
            if (error := pairing.error(tensor, edge)) > ROUND_OFF and self._explains({edge: value}):
                remark = Fact(
                    "op_gives_another_step", reference=self._title, tensor=self._trace.name(pairing.edges[tensor])
                )
                return _Culprit(op, tensor, edge, error, (remark, self._confirmed))
        return None

    def _wrong_layouts(self) -> dict[int, Edge]:
        """The first tensor with the right values in a shape that explains the wrong answer. It is paired no more."""
        pairing = self._pairing
        for op, tensor in pairing.results():
            value, edge = pairing.values[tensor], max(pairing.namesakes(op, tensor), default=None)
            if tensor not in pairing.edges or not edge or self._trace.arrays[edge].shape == value.shape:
                continue
            if pairing.error(tensor, edge) <= ROUND_OFF and self._explains({edge: value}, keeps_layout=True):
                later = [one for other, one in pairing.results() if other.index >= op.index]
                pairing.edges = {one: pairing.edges[one] for one in pairing.edges.keys() - later}
                return {tensor: edge}
        return {}

    def _suspects(self) -> list[tuple[Op, int]]:
        """The tensors that lead to a wrong output, with no agreeing tensor on the way."""
        suspects = set()
        pending = list(self._model.outputs.values())
        while pending:
            tensor = pending.pop()
            if tensor not in suspects and tensor not in self._pairing.edges and tensor in self._model.producers:
                suspects.add(tensor)
                pending += self._model.operands(self._model.producers[tensor])
        return [(op, tensor) for op, tensor in self._pairing.results() if tensor in suspects]

    def _examine(self, op: Op, tensor: int) -> _Culprit | None:
        pairing, value = self._pairing, self._pairing.values[tensor]
        if edge := self._misshapen.get(tensor):
            remark = wrong_shape(value, self._trace.arrays[edge])
            return _Culprit(op, tensor, edge, UNRELATED, (remark,), pairing.lead_up(op)[1])
        candidates = pairing.candidates(op, tensor)
        if tensor in pairing.output_edges and (culprit := self._wrong_shape(op, tensor, candidates)):
            return culprit
        recomputed = self._trace.replay(candidates, pairing.pins(op)) or {}
        errors = {edge: relative_error(value, counterpart) for edge, counterpart in recomputed.items()}
        errors = dict(sorted(errors.items(), key=lambda item: item[1]))
        if errors and min(errors.values()) <= ROUND_OFF:
            pairing.edges[tensor] = next(iter(errors))
            return None
        # The several outputs of an op all bear its name, which therefore does not say which is which.
        namesakes = pairing.namesakes(op, tensor) if len(op.outputs) == 1 else []
        return (
            self._skipped_step(op, tensor, candidates)
            or self._experiment(op, tensor, errors)
            or self._wrong_shape(op, tensor, namesakes)
        )

    def _wrong_shape(self, op: Op, tensor: int, counterparts: list[Edge]) -> _Culprit | None:
        value = self._pairing.values[tensor]
        arrays = [self._trace.arrays[edge] for edge in counterparts]
        is_output = tensor in self._pairing.output_edges
        if not arrays or any(a.shape == value.shape if is_output else a.size == value.size for a in arrays):
            return None
        remark = wrong_shape(value, arrays[0])
        return _Culprit(op, tensor, counterparts[0], UNRELATED, (remark,), self._pairing.lead_up(op)[1])

    def _skipped_step(self, op: Op, tensor: int, candidates: list[Edge]) -> _Culprit | None:
        """A step that is missing from the names too shows in the next op, which agrees once the reference skips it."""
        pairing = self._pairing
        for operand in pairing.lead_up(op)[0]:
            if operand not in self._model.producers:
                continue
            value, reached = pairing.values[operand], pairing.edges[operand]
            later = [edge for edge in pairing.following([reached]) if can_stand_for(value, self._trace.arrays[edge])]
            for edge in later[:_MAX_EXPERIMENTS_FOR_A_TENSOR]:
                wanted = [candidate for candidate in candidates if candidate > edge or op.code.name in _RESHAPES]
                recomputed = self._trace.replay(wanted, {**pairing.pins(op), edge: value}) or {}
                agrees = any(relative_error(pairing.values[tensor], v) <= ROUND_OFF for v in recomputed.values())
                if agrees and self._explains({edge: value}):
                    step = self._trace.graph.nodes[edge.node]
                    remark = Fact(
                        "step_is_missing",
                        reference=self._title,
                        reached=self._trace.name(reached),
                        op=step.op,
                        layer=step.name,
                    )
                    return _Culprit(
                        self._last_to_compute(operand), operand, edge, pairing.error(operand, edge), (remark,)
                    )
        return None

    def _experiment(self, op: Op, tensor: int, errors: dict[Edge, float]) -> _Culprit | None:
        pairing = self._pairing
        namesakes, pins, partial = pairing.namesakes(op, tensor), pairing.pins(op), None
        accomplices = pairing.lead_up(op)[1]
        before = self._outputs_with(pins) or self._expected
        noticeable = min(_SMALL_SHARE * self._mismatch, 100 * ROUND_OFF)
        for edge in dict.fromkeys([*list(errors)[:_MAX_EXPERIMENTS_FOR_A_TENSOR], *sorted(errors.keys() & namesakes)]):
            after = self._outputs_with({**pins, edge: pairing.values[tensor]})
            if after is None or output_error(after, before, after) < noticeable:
                continue
            if self._are_the_wrong_ones(after):
                return _Culprit(op, tensor, edge, errors[edge], (self._confirmed,), accomplices)
            is_counterpart = errors[edge] <= _RESEMBLANCE or edge in namesakes or tensor in pairing.output_edges
            # A harmless difference, such as a scale that a later op undoes, leads away from the wrong answer.
            is_nearer = output_error(after, self._actual, after) < self._mismatch
            if partial is None and is_counterpart and is_nearer and not accomplices:
                remark = Fact("op_explains_a_part")
                partial = _Culprit(op, tensor, edge, errors[edge], (remark,))
        return partial

    def _explains(self, pins: dict[Edge, np.ndarray], keeps_layout: bool = False) -> bool:
        outputs = self._outputs_with(pins, keeps_layout)
        return outputs is not None and self._are_the_wrong_ones(outputs)

    def _are_the_wrong_ones(self, outputs: Tensors) -> bool:
        return output_error(outputs, self._actual, outputs) <= _SMALL_SHARE * self._mismatch

    def _outputs_with(self, pins: dict[Edge, np.ndarray], keeps_layout: bool = False) -> Tensors | None:
        edges = {name: self._trace.graph.outputs[name] for name in self._actual}
        replayed = self._trace.replay(edges.values(), pins, keeps_layout=keeps_layout)
        return None if replayed is None else {name: replayed[edge] for name, edge in edges.items()}

    def _last_to_compute(self, tensor: int) -> Op:
        op = self._model.producers[tensor]
        while op.code.name in _RESHAPES and op.inputs[0] in self._model.producers:
            op = self._model.producers[op.inputs[0]]
        return op

    def _blamed(self, culprit: _Culprit) -> Lead:
        pairing, op = self._pairing, culprit.op
        error_in = max((pairing.error(t, pairing.edges[t]) for t in pairing.lead_up(op)[0]), default=0.0)
        wrong = self._model.wrong_op(op, error_in, culprit.error, pairing.layer(op, culprit.edge))
        self._note(op, culprit.edge, culprit.error)
        found = blame("conversion", wrong, [*culprit.accomplices, op], culprit.remarks)
        value, right = pairing.values[culprit.tensor].ravel(), self._trace.arrays[culprit.edge].ravel()
        return Lead(replace(found, error_by_layer=self._error_by_layer()), culprit.tensor, largest_error(right, value))

    def _note(self, op: Op, edge: Edge, error: float) -> None:
        self._by_layer[op.index] = LayerError(op.index, op.code.name, self._pairing.layer(op, edge), error)

    def _error_by_layer(self) -> tuple[LayerError, ...]:
        return tuple(self._by_layer[index] for index in sorted(self._by_layer))


@dataclass(frozen=True)
class Departure:
    """`right` is the reference's value for the tensor. `suspects` end with the op that gives it."""

    suspects: list[Op]
    tensor: int
    right: np.ndarray
    op: WrongOp
    remarks: list[Fact]


def find_departures(pairing: Pairing, failing: Op, quantized: bool) -> list[Departure]:
    """In the order in which they run. Those that may be a quantization's noise come last."""
    model, arrays, found = pairing.model, pairing.trace.arrays, []
    upstream = model.leading_to(failing, model.ops)
    for op, tensor in ((op, tensor) for op, tensor in pairing.results() if op in upstream):
        value, namesakes = pairing.values[tensor], pairing.namesakes(op, tensor)
        distance = noise_ratio if quantized and value.dtype.kind == "f" else relative_error
        limit = BEYOND_ROUNDING if distance is noise_ratio else ROUND_OFF
        equal = [edge for edge in pairing.nearest(tensor) if distance(value, arrays[edge]) <= limit]
        if len(op.outputs) > 1 and len(namesakes) == len(op.outputs):
            namesakes = [sorted(namesakes)[op.outputs.index(tensor)]]
        edge = max(namesakes, default=None)
        if edge and (edge not in equal or arrays[edge].shape != value.shape):
            is_misshapen = arrays[edge].shape != value.shape
            error = UNRELATED if is_misshapen else relative_error(value, arrays[edge])
            remarks = [wrong_shape(value, arrays[edge])] * is_misshapen
            wrong = model.wrong_op(op, 0.0, error, pairing.layer(op, edge))
            found.append(Departure([*pairing.lead_up(op)[1], op], tensor, arrays[edge], wrong, remarks))
        if equal:
            pairing.edges[tensor] = equal[0]
    return sorted(found, key=lambda one: quantized and one.right.dtype.kind == "f" and not one.remarks)
