"""Finds the first op at which a float model diverges from its reference.

A tensor that equals none of the reference's is not necessarily wrong: it may be a step that the converter added. So an
op is named only after two experiments:

1. Given the same inputs, the op computes something different from the reference.
2. When the op's output is substituted into the reference, the reference gives the model's wrong outputs, or at least
   gets closer to them. The diagnosis says which.

If the ops just before it have no counterpart, as when one Softplus became several ops, the experiments cannot tell
them apart, and the diagnosis names the whole range of ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.values import largest_error
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import LayerError
from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose.case import DetailedDiagnosis, unknown_cause, wrong_op_diagnosis, wrong_shape
from tflite_testing._diagnose.distance import (
    BEYOND_ROUNDING,
    MAX_CORRECT_FLOAT_ERROR,
    ROUND_OFF,
    UNRELATED,
    noise_ratio,
    output_error,
    relative_error,
)
from tflite_testing._diagnose.pairing import Pairing, can_be_counterparts
from tflite_testing._frameworks.protocol import Edge
from tflite_testing._tflite.flatbuffer import Op

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MAX_EXPERIMENTS_FOR_A_TENSOR = 6
_ENOUGH_VALUES = 8  # Tensors with this many distinct values do not agree by chance.
_RESEMBLANCE = 0.1  # Tensors within this relative error are counterparts, whatever their names.
_SMALL_FRACTION = 0.1  # This fraction of the outputs' error is negligible.


@dataclass(frozen=True)
class _Culprit:
    """A wrong op, its output `tensor`, and the relative `error` of that tensor against its counterpart `edge`."""

    op: Op
    tensor: int
    edge: Edge
    error: float
    remarks: tuple[Fact, ...]
    other_suspects: Sequence[Op] = ()  # The unpaired ops before it, any of which may be the wrong one.


def find_first_wrong_op(pairing: Pairing) -> DetailedDiagnosis:
    """Returns a diagnosis that names the first wrong op of a float model, or says why no op explains the mismatch."""
    return _Search(pairing).run()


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

    def run(self) -> DetailedDiagnosis:
        self._pair_agreeing_tensors()
        if culprit := self._wrong_results() or self._matches_wrong_node():
            return self._diagnosis_of(culprit)
        self._misshapen = self._wrong_shapes()
        for op, tensor in self._suspects():
            if culprit := self._examine(op, tensor):
                return self._diagnosis_of(culprit)
        if self._pairing.counterparts.keys() >= self._pairing.output_edges.keys():
            reason = Fact("only_round_off", reference=self._title)
        else:
            reason = Fact("no_op_explains", reference=self._title)
        return DetailedDiagnosis(replace(unknown_cause(reason), error_by_layer=self._error_by_layer()))

    def _pair_agreeing_tensors(self) -> None:
        """Pairs each intermediate tensor that equals one of the reference's, and records the layers' errors."""
        pairing = self._pairing
        for op, tensor in pairing.results():
            errors = {edge: pairing.error(tensor, edge) for edge in pairing.nearest(tensor)}
            if not errors:
                continue
            edge = min(errors, key=errors.__getitem__)
            is_output = tensor in pairing.output_edges
            if errors[edge] <= ROUND_OFF and not is_output:
                pairing.counterparts[tensor] = edge
            if errors[edge] <= _RESEMBLANCE or is_output or edge in pairing.name_matches(op, tensor):
                self._record_error(op, edge, errors[edge])

    def _wrong_results(self) -> _Culprit | None:
        """Finds an op with several wrong outputs, which explain the mismatch only together.

        Pairing by value misses that if each has a match, as when they are in the wrong order.
        """
        pairing = self._pairing
        for op in (op for op in self._model.ops if len(op.outputs) > 1):
            named = {tensor: pairing.name_matches(op, tensor) for tensor in op.outputs if tensor in pairing.values}
            wrong = {
                edges[0]: tensor
                for tensor, edges in named.items()
                if len(edges) == 1 and pairing.error(tensor, edges[0]) > ROUND_OFF
            }
            paired = {edge: pairing.counterparts.get(tensor) for edge, tensor in wrong.items()}
            are_swapped = all(other and other.node == edge.node for edge, other in paired.items())
            is_suspect = are_swapped or (len(wrong) > 1 and not pairing.unpaired_ops_before(op))
            if (
                wrong
                and is_suspect
                and self._explains({edge: pairing.values[tensor] for edge, tensor in wrong.items()})
            ):
                edge, tensor = min(wrong.items())
                remark = Fact("op_outputs_in_wrong_order") if are_swapped else self._confirmed
                return self._earliest(_Culprit(op, tensor, edge, pairing.error(tensor, edge), (remark,)))
        return None

    def _matches_wrong_node(self) -> _Culprit | None:
        """Finds an op whose output equals a tensor of the reference, but not the tensor that it is named after.

        That happens when a fused op has lost its bias or its activation.
        """
        pairing = self._pairing
        for op, tensor in pairing.results():
            value = pairing.values[tensor]
            compatible = [
                edge
                for edge in pairing.name_matches(op, tensor)
                if can_be_counterparts(value, self._trace.arrays[edge])
            ]
            if tensor not in pairing.counterparts or not compatible or max(compatible) in pairing.counterparts.values():
                continue
            edge = max(compatible)
            if (error := pairing.error(tensor, edge)) > ROUND_OFF and self._explains({edge: value}):
                remark = Fact(
                    "op_gives_another_step",
                    reference=self._title,
                    tensor=self._trace.name(pairing.counterparts[tensor]),
                )
                return self._earliest(_Culprit(op, tensor, edge, error, (remark, self._confirmed)))
        return None

    def _earliest(self, culprit: _Culprit) -> _Culprit:
        """Moves the blame upstream for as long as an operand differs from its namesake, and explains the mismatch too.

        Small tensors, such as counters and flags, often equal some other tensor by chance, and so seem to be right.
        """
        pairing = self._pairing
        for operand in self._model.operands(culprit.op):
            if (op := self._model.producers.get(operand)) is None or operand not in pairing.values:
                continue
            value, named = pairing.values[operand], pairing.name_matches(op, operand)
            edge = max((edge for edge in named if can_be_counterparts(value, self._trace.arrays[edge])), default=None)
            if edge and (error := pairing.error(operand, edge)) > ROUND_OFF and self._explains({edge: value}):
                return self._earliest(_Culprit(op, operand, edge, error, (self._confirmed,)))
        return culprit

    def _wrong_shapes(self) -> dict[int, Edge]:
        """Finds the first tensor that has the correct values in a wrong shape which explains the wrong outputs.

        Returns that tensor with its counterpart, or nothing. Unpairs the outputs of its op and of all later ops.
        """
        pairing = self._pairing
        for op, tensor in pairing.results():
            value, edge = pairing.values[tensor], max(pairing.name_matches(op, tensor), default=None)
            if tensor not in pairing.counterparts or not edge or self._trace.arrays[edge].shape == value.shape:
                continue
            if pairing.error(tensor, edge) <= ROUND_OFF and self._explains({edge: value}, keeps_shape=True):
                later = [output for other, output in pairing.results() if other.index >= op.index]
                pairing.counterparts = {
                    kept: pairing.counterparts[kept] for kept in pairing.counterparts.keys() - later
                }
                return {tensor: edge}
        return {}

    def _suspects(self) -> list[tuple[Op, int]]:
        """Returns the unpaired tensors that reach a wrong output through no paired tensor, each with its op.

        Flags and counters are often paired by chance. So a tensor that explains the mismatch in place of its namesake
        is a suspect too.
        """
        suspects = set()
        pending = list(self._model.outputs.values())
        while pending:
            tensor = pending.pop()
            if tensor not in suspects and tensor not in self._pairing.counterparts and tensor in self._model.producers:
                suspects.add(tensor)
                pending += self._model.operands(self._model.producers[tensor])
        results = self._pairing.results()
        return [(op, tensor) for op, tensor in results if tensor in suspects or self._explains_as_named(op, tensor)]

    def _explains_as_named(self, op: Op, tensor: int) -> bool:
        pairing, value = self._pairing, self._pairing.values[tensor]
        edge = None if tensor in pairing.counterparts else max(pairing.name_matches(op, tensor), default=None)
        return bool(edge and can_be_counterparts(value, self._trace.arrays[edge]) and self._explains({edge: value}))

    def _examine(self, op: Op, tensor: int) -> _Culprit | None:
        """Tests whether an op is wrong. If it agrees with the reference on the same inputs, pairs its output."""
        pairing, value = self._pairing, self._pairing.values[tensor]
        if edge := self._misshapen.get(tensor):
            remark = wrong_shape(value, self._trace.arrays[edge])
            return _Culprit(op, tensor, edge, UNRELATED, (remark,), pairing.unpaired_ops_before(op))
        candidates = pairing.candidates(op, tensor)
        if tensor in pairing.output_edges and (culprit := self._wrong_shape(op, tensor, candidates)):
            return culprit
        recomputed = self._trace.replay(candidates, pairing.pins(op)) or {}
        errors = dict(sorted(self._errors(tensor, recomputed).items(), key=lambda item: item[1]))
        if errors and min(errors.values()) <= ROUND_OFF:
            pairing.counterparts[tensor] = next(iter(errors))
            return None
        # All outputs of an op have the op's name, so a name identifies a tensor only if the op has one output.
        name_matches = pairing.name_matches(op, tensor) if len(op.outputs) == 1 else []
        return (
            self._mistaken_operand(op, tensor, candidates)
            or self._dropped_node(op, tensor, candidates)
            or self._experiment(op, tensor, errors)
            or self._wrong_shape(op, tensor, name_matches)
        )

    def _errors(self, tensor: int, recomputed: dict[Edge, np.ndarray]) -> dict[Edge, float]:
        """Returns a tensor's relative error against each of the reference's recomputed ones."""
        return {
            edge: relative_error(self._pairing.value_for(tensor, edge), array) for edge, array in recomputed.items()
        }

    def _wrong_shape(self, op: Op, tensor: int, counterparts: list[Edge]) -> _Culprit | None:
        """Names the op if its tensor differs from all `counterparts` in size or, for a model output, in shape."""
        value = self._pairing.values[tensor]
        arrays = [self._trace.arrays[edge] for edge in counterparts]
        is_output = tensor in self._pairing.output_edges
        if not arrays or any(array.shape == value.shape if is_output else array.size == value.size for array in arrays):
            return None
        remark = wrong_shape(value, arrays[0])
        return _Culprit(op, tensor, counterparts[0], UNRELATED, (remark,), self._pairing.unpaired_ops_before(op))

    def _mistaken_operand(self, op: Op, tensor: int, candidates: list[Edge]) -> _Culprit | None:
        """Finds an operand of `op` that is wrong, and was paired only because it equals some other tensor.

        The evidence is that `op` agrees with the reference once the operand replaces the tensor that it stands for.
        """
        pairing = self._pairing
        for operand, edge in self._doubtful_pairs(op)[:_MAX_EXPERIMENTS_FOR_A_TENSOR]:
            value = pairing.value_for(operand, edge)
            wanted = [candidate for candidate in candidates if candidate > edge]
            errors = self._errors(tensor, self._trace.replay(wanted, {**pairing.pins(op), edge: value}) or {}).values()
            if any(error <= ROUND_OFF for error in errors) and self._explains({edge: value}):
                equal = self._trace.name(pairing.counterparts[operand])
                remarks = (Fact("op_gives_another_step", reference=self._title, tensor=equal), self._confirmed)
                return _Culprit(self._last_to_compute(operand), operand, edge, pairing.error(operand, edge), remarks)
        return None

    def _doubtful_pairs(self, op: Op) -> list[tuple[int, Edge]]:
        """Returns paired tensors before `op`, each with an unpaired tensor of the reference that it may stand for.

        A pair is doubtful if the tensor is named after that other one, or if an unrelated op gives the same values,
        since a converter computes nothing twice. Without such a sign, it is `op` that reads the wrong tensor. The
        likeliest come first.
        """
        pairing, found = self._pairing, {}
        taken = set(pairing.counterparts.values())
        for operand in filter(self._model.producers.__contains__, pairing.paired_inputs(op)):
            producer, counterpart = self._last_to_compute(operand), pairing.counterparts[operand]
            equal = {other for other, edge in pairing.counterparts.items() if edge == counterpart}
            is_repeated = equal.isdisjoint(pairing.paired_inputs(producer)) and any(
                self._last_to_compute(other) != producer for other in equal & self._model.producers.keys()
            )
            result = operand if operand in producer.outputs else producer.outputs[0]
            for edge in pairing.candidates(producer, result) if result in pairing.values else ():
                is_named = pairing.is_named_after(result, edge) and not pairing.is_named_after(result, counterpart)
                if edge not in taken and (is_named or is_repeated) and pairing.error(operand, edge) > ROUND_OFF:
                    readers = (self._trace.graph.nodes[index] for index in self._trace.readers.get(edge, ()))
                    is_in_place = any((operand, edge) in zip(op.inputs, node.inputs, strict=False) for node in readers)
                    found[operand, edge] = (is_named, is_in_place)
        return sorted(found, key=found.__getitem__, reverse=True)

    def _dropped_node(self, op: Op, tensor: int, candidates: list[Edge]) -> _Culprit | None:
        """Finds a node of the reference that the converter dropped just before `op`, leaving no trace in the names.

        The evidence is that `op` agrees with the reference once the reference skips that node too. A few flags must
        agree with their namesake, since they equal some later tensor by chance.
        """
        pairing = self._pairing
        if op.code.name not in _RESHAPES and _has_few_values(pairing.values[tensor]):
            candidates = [edge for edge in candidates if edge in pairing.name_matches(op, tensor)] or candidates
        for operand in pairing.paired_inputs(op):
            if operand not in self._model.producers:
                continue
            value, reached = pairing.values[operand], pairing.counterparts[operand]
            later = [
                edge for edge in pairing.following([reached]) if can_be_counterparts(value, self._trace.arrays[edge])
            ]
            for edge in later[:_MAX_EXPERIMENTS_FOR_A_TENSOR]:
                wanted = [candidate for candidate in candidates if candidate > edge or op.code.name in _RESHAPES]
                value = pairing.value_for(operand, edge)
                recomputed = self._trace.replay(wanted, {**pairing.pins(op), edge: value}) or {}
                errors = self._errors(tensor, recomputed).values()
                if any(error <= ROUND_OFF for error in errors) and self._explains({edge: value}):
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
        """Substitutes the op's output for each likely counterpart, and names the op if that explains the mismatch.

        `errors` gives the tensor's relative error against each possible counterpart, smallest first.
        """
        pairing = self._pairing
        name_matches, pins, partial = pairing.name_matches(op, tensor), pairing.pins(op), None
        other_suspects = pairing.unpaired_ops_before(op)
        before = self._outputs_with(pins) or self._expected
        noticeable = min(_SMALL_FRACTION * self._mismatch, 100 * ROUND_OFF)
        closest = list(errors)[:_MAX_EXPERIMENTS_FOR_A_TENSOR]
        for edge in dict.fromkeys([*closest, *sorted(errors.keys() & name_matches)]):
            after = self._outputs_with({**pins, edge: pairing.value_for(tensor, edge)})
            if after is None or output_error(after, before, after) < noticeable:
                continue
            if self._match_model_outputs(after) or (
                edge in name_matches and self._explains_transposed(op, tensor, edge)
            ):
                return _Culprit(op, tensor, edge, errors[edge], (self._confirmed,), other_suspects)
            is_counterpart = errors[edge] <= _RESEMBLANCE or edge in name_matches or tensor in pairing.output_edges
            is_counterpart |= self._trace.graph.has_other_layouts and edge == min(
                errors.keys() - pins.keys(), default=None
            )
            # A harmless difference, such as a scale that a later op undoes, leads away from the wrong outputs.
            is_nearer = output_error(after, self._actual, after) < self._mismatch
            may_be_one_of_several = partial is None and not other_suspects
            if may_be_one_of_several and ((is_counterpart and is_nearer) or self._agrees_after(op, tensor, edge)):
                remark = Fact("op_explains_a_part")
                partial = _Culprit(op, tensor, edge, errors[edge], (remark,))
        return partial

    def _agrees_after(self, op: Op, tensor: int, edge: Edge) -> bool:
        """Returns whether the ops after a wrong one agree with the reference again, once `tensor` replaces `edge`.

        That shows which tensor the op stands for, even if a second bug further on hides its share of the mismatch.
        """
        pairing, reached, later = self._pairing, {tensor}, list[int]()
        for reader, result in pairing.results():
            if len(later) < _MAX_EXPERIMENTS_FOR_A_TENSOR and reached.intersection(reader.inputs):
                reached.add(result)
                later.append(result)
        value = pairing.value_for(tensor, edge)
        recomputed = self._trace.replay(pairing.following([edge]), {**pairing.pins(op), edge: value}) or {}
        for result in later:
            values = pairing.values[result]
            # A rearranged tensor would agree wherever it was put, and so may one with few distinct values.
            if _has_few_values(values) or np.isin(values.flat[:_ENOUGH_VALUES], value).all():
                continue
            alike = {other: array for other, array in recomputed.items() if can_be_counterparts(values, array)}
            errors = self._errors(result, alike)
            if any(errors[other] <= ROUND_OFF < pairing.error(result, other) for other in alike):
                return True
        return False

    def _explains_transposed(self, op: Op, tensor: int, edge: Edge) -> bool:
        """Returns whether an op's output explains the mismatch after a transpose, which the converter moved past it.

        If the op has the right values in another order, it may be the transpose that is wrong.
        """
        pairing = self._pairing
        readers = [other for other in self._model.ops if other.code.name == "TRANSPOSE" and other.inputs[0] == tensor]
        if not readers:
            return False
        actual, expected = (np.sort(array, None) for array in (pairing.values[tensor], self._trace.arrays[edge]))
        return relative_error(actual, expected) > MAX_CORRECT_FLOAT_ERROR and any(
            self._explains({**pairing.pins(op), edge: pairing.values[other.outputs[0]]}) for other in readers
        )

    def _explains(self, pins: dict[Edge, np.ndarray], keeps_shape: bool = False) -> bool:
        """Returns whether the reference, with these tensors replaced, gives the model's wrong outputs."""
        outputs = self._outputs_with(pins, keeps_shape)
        return outputs is not None and self._match_model_outputs(outputs)

    def _match_model_outputs(self, outputs: Tensors) -> bool:
        return output_error(outputs, self._actual, outputs) <= _SMALL_FRACTION * self._mismatch

    def _outputs_with(self, pins: dict[Edge, np.ndarray], keeps_shape: bool = False) -> Tensors | None:
        edges = {name: self._trace.graph.outputs[name] for name in self._actual}
        replayed = self._trace.replay(edges.values(), pins, keeps_shape=keeps_shape)
        return None if replayed is None else {name: replayed[edge] for name, edge in edges.items()}

    def _last_to_compute(self, tensor: int) -> Op:
        """Returns the op that computed the tensor's values, skipping any reshapes after it."""
        op = self._model.producers[tensor]
        while op.code.name in _RESHAPES and op.inputs[0] in self._model.producers:
            op = self._model.producers[op.inputs[0]]
        return op

    def _diagnosis_of(self, culprit: _Culprit) -> DetailedDiagnosis:
        pairing, op = self._pairing, culprit.op
        input_errors = [pairing.error(tensor, pairing.counterparts[tensor]) for tensor in pairing.paired_inputs(op)]
        wrong = pairing.wrong_op(op, culprit.edge, max(input_errors, default=0.0), culprit.error)
        self._record_error(op, culprit.edge, culprit.error)
        found = wrong_op_diagnosis("conversion", wrong, [*culprit.other_suspects, op], culprit.remarks)
        value = pairing.value_for(culprit.tensor, culprit.edge)
        error = largest_error(self._trace.arrays[culprit.edge].ravel(), value.ravel())
        found = replace(found, error_by_layer=self._error_by_layer())
        return DetailedDiagnosis(found, culprit.tensor, error, wrong_edge=culprit.edge)

    def _record_error(self, op: Op, edge: Edge, error: float) -> None:
        self._by_layer[op.index] = LayerError(op.index, op.code.name, self._pairing.layer(op, edge), error)

    def _error_by_layer(self) -> tuple[LayerError, ...]:
        return tuple(self._by_layer[index] for index in sorted(self._by_layer))


def _has_few_values(values: np.ndarray) -> bool:
    return len(np.unique(values.flat[: _ENOUGH_VALUES**2])) < _ENOUGH_VALUES


@dataclass(frozen=True)
class Divergence:
    """A tensor that differs from the reference's value, `expected`. The last of the `suspects` produces the tensor."""

    suspects: list[Op]
    tensor: int
    expected: np.ndarray
    op: WrongOp
    remarks: list[Fact]


def find_divergences(pairing: Pairing, failing: Op, quantized: bool) -> list[Divergence]:
    """Returns the tensors upstream of the `failing` op that differ from the reference's, in execution order.

    Those whose difference may be only quantization noise are moved to the end.
    """
    model, arrays, found = pairing.model, pairing.trace.arrays, []
    upstream = model.ancestors(failing, model.ops)
    for op, tensor in pairing.results():
        if op not in upstream:
            continue
        value, name_matches = pairing.values[tensor], pairing.name_matches(op, tensor)
        distance = noise_ratio if quantized and value.dtype.kind == "f" else relative_error
        limit = BEYOND_ROUNDING if distance is noise_ratio else ROUND_OFF
        equal = [
            edge for edge in pairing.nearest(tensor) if distance(pairing.value_for(tensor, edge), arrays[edge]) <= limit
        ]
        if len(op.outputs) > 1 and len(name_matches) == len(op.outputs):
            name_matches = [sorted(name_matches)[op.outputs.index(tensor)]]
        edge = max(name_matches, default=None)
        if edge and (edge not in equal or arrays[edge].shape != value.shape):
            is_misshapen = arrays[edge].shape != value.shape
            error = UNRELATED if is_misshapen else relative_error(value, arrays[edge])
            remarks = [wrong_shape(value, arrays[edge])] if is_misshapen else []
            wrong = pairing.wrong_op(op, edge, 0.0, error)
            found.append(Divergence([*pairing.unpaired_ops_before(op), op], tensor, arrays[edge], wrong, remarks))
        if equal:
            pairing.counterparts[tensor] = equal[0]

    def may_be_noise(divergence: Divergence) -> bool:
        return quantized and divergence.expected.dtype.kind == "f" and not divergence.remarks

    return sorted(found, key=may_be_noise)
