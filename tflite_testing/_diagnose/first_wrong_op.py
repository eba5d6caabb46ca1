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
from tflite_testing._core.results import Diagnosis, LayerError
from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose import wording
from tflite_testing._diagnose.case import Lead
from tflite_testing._diagnose.distance import ROUND_OFF, UNRELATED, output_error, relative_error
from tflite_testing._diagnose.graph import Edge
from tflite_testing._diagnose.pairing import Pairing, can_stand_for
from tflite_testing._tflite.flatbuffer import Op

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MAX_EXPERIMENTS_FOR_A_TENSOR = 6
_RESEMBLANCE = 0.1  # Tensors this close are one another's counterparts, whatever their names.
_SMALL_SHARE = 0.1  # Of the outputs' error.


@dataclass(frozen=True)
class _Blame:
    op: Op
    tensor: int
    edge: Edge
    error: float
    remarks: tuple[str, ...]
    accomplices: Sequence[Op] = ()


def find_first_wrong_op(pairing: Pairing) -> Lead:
    return _Search(pairing).lead()


class _Search:
    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._trace, self._model = pairing.trace, pairing.model
        self._title = title = pairing.trace.graph.title
        self._confirmed = f"With its output in the place of {title}'s, {title} gives the same wrong answer."
        self._expected = pairing.trace.outputs()
        self._actual = {name: pairing.values[tensor] for name, tensor in pairing.model.outputs.items()}
        self._mismatch = output_error(self._actual, self._expected, self._actual)
        self._misshapen: dict[int, Edge] = {}
        self._by_layer: dict[int, LayerError] = {}

    def lead(self) -> Lead:
        self._pair_agreeing_tensors()
        if blame := self._swapped_results() or self._agrees_with_another_step():
            return self._blamed(blame)
        self._misshapen = self._wrong_layouts()
        for op, tensor in self._suspects():
            if blame := self._examine(op, tensor):
                return self._blamed(blame)
        if self._pairing.edges.keys() >= self._pairing.output_edges.keys():
            reason = (
                f"on the same inputs, each op agrees with {self._title} but for round-off, which later ops may amplify"
            )
        else:
            reason = f"no op's output, put in the place of {self._title}'s, explains the difference"
        return Lead(Diagnosis("unknown", (wording.cannot_tell(reason),), error_by_layer=self._error_by_layer()))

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

    def _swapped_results(self) -> _Blame | None:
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
                return _Blame(op, tensor, edge, pairing.error(tensor, edge), ("Its outputs are in the wrong order.",))
        return None

    def _agrees_with_another_step(self) -> _Blame | None:
        """An op that lost its bias or its activation equals some tensor of the reference's, but not its namesake."""
        pairing = self._pairing
        for op, tensor in pairing.results():
            value = pairing.values[tensor]
            fitting = [edge for edge in pairing.namesakes(op, tensor) if can_stand_for(value, self._trace.arrays[edge])]
            if tensor not in pairing.edges or not fitting or max(fitting) in pairing.edges.values():
                continue
            edge = max(fitting)
            if (error := pairing.error(tensor, edge)) > ROUND_OFF and self._explains({edge: value}):
                remark = f"Its output is {self._title}'s {self._trace.name(pairing.edges[tensor])}, another step."
                return _Blame(op, tensor, edge, error, (remark, self._confirmed))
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

    def _examine(self, op: Op, tensor: int) -> _Blame | None:
        pairing, value = self._pairing, self._pairing.values[tensor]
        if edge := self._misshapen.get(tensor):
            remark = wording.wrong_shape(value.shape, self._trace.arrays[edge].shape)
            return _Blame(op, tensor, edge, UNRELATED, (remark,), pairing.lead_up(op)[1])
        candidates = pairing.candidates(op, tensor)
        if tensor in pairing.output_edges and (blame := self._wrong_shape(op, tensor, candidates)):
            return blame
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

    def _wrong_shape(self, op: Op, tensor: int, counterparts: list[Edge]) -> _Blame | None:
        value = self._pairing.values[tensor]
        arrays = [self._trace.arrays[edge] for edge in counterparts]
        is_output = tensor in self._pairing.output_edges
        if not arrays or any(a.shape == value.shape if is_output else a.size == value.size for a in arrays):
            return None
        remark = wording.wrong_shape(value.shape, arrays[0].shape)
        return _Blame(op, tensor, counterparts[0], UNRELATED, (remark,), self._pairing.lead_up(op)[1])

    def _skipped_step(self, op: Op, tensor: int, candidates: list[Edge]) -> _Blame | None:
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
                    remark = (
                        f"Its output is {self._title}'s {self._trace.name(reached)}, so it is right in itself, but "
                        f"the step after that is missing: {step.op}, from the layer {step.name}."
                    )
                    return _Blame(
                        self._last_to_compute(operand), operand, edge, pairing.error(operand, edge), (remark,)
                    )
        return None

    def _experiment(self, op: Op, tensor: int, errors: dict[Edge, float]) -> _Blame | None:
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
                return _Blame(op, tensor, edge, errors[edge], (self._confirmed,), accomplices)
            is_counterpart = errors[edge] <= _RESEMBLANCE or edge in namesakes or tensor in pairing.output_edges
            # A harmless difference, such as a scale that a later op undoes, leads away from the wrong answer.
            is_nearer = output_error(after, self._actual, after) < self._mismatch
            if partial is None and is_counterpart and is_nearer and not accomplices:
                remark = "It explains only a part of the difference, so other ops are wrong too."
                partial = _Blame(op, tensor, edge, errors[edge], (remark,))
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

    def _blamed(self, blame: _Blame) -> Lead:
        pairing, op = self._pairing, blame.op
        error_in = max((pairing.error(t, pairing.edges[t]) for t in pairing.lead_up(op)[0]), default=0.0)
        wrong = self._model.wrong_op(op, error_in, blame.error, pairing.layer(op, blame.edge))
        self._note(op, blame.edge, blame.error)
        found = wording.blame("conversion", wrong, [*blame.accomplices, op], blame.remarks)
        value, right = pairing.values[blame.tensor].ravel(), self._trace.arrays[blame.edge].ravel()
        return Lead(replace(found, error_by_layer=self._error_by_layer()), blame.tensor, largest_error(right, value))

    def _note(self, op: Op, edge: Edge, error: float) -> None:
        self._by_layer[op.index] = LayerError(op.index, op.code.name, self._pairing.layer(op, edge), error)

    def _error_by_layer(self) -> tuple[LayerError, ...]:
        return tuple(self._by_layer[index] for index in sorted(self._by_layer))
