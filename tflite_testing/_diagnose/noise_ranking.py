"""Ranks a quantized model's ops by how much each degrades the outputs, and explains the worst one.

An op's own error says little about its harm: rounding attention scores next to a mask of -10,000 is accurate to 50 dB,
and still destroys the model's accuracy. So the noise of each op and of each quantized input is added, alone, to the
reference's run, and is measured at the outputs. All figures come from the one failing sample.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.thresholds import SMALL_SHARE
from tflite_testing._compare.values import largest
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import Diagnosis, LayerNoise
from tflite_testing._diagnose.case import DetailedDiagnosis, FailingCase, OpGraph, op_and_layer, unknown_cause
from tflite_testing._diagnose.distance import decibels
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT, Noise, Simulation
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._tflite.constants import read_constant, rounded_constants
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.numerics import JOINING_OPS

# A smaller difference is not trusted: an estimate comes from one sample, and a new conversion rounds differently.
_MARGIN_DB = 6.0
_FEW_OPS = 4  # A workaround leaves under a quarter of the ops in float, or up to this many in a tiny model.
_PRINTED_LAYERS, _REPORTED_LAYERS = 5, 20

_STACKING_OPS = ("CONCATENATION", "PACK")

_RankedNoises = list[tuple[float, Noise]]  # Each with the output SQNR under that noise alone, worst first.


def rank_quantization_noise(pairing: Pairing, case: FailingCase, seconds: float) -> DetailedDiagnosis:
    """Returns a diagnosis that ranks a quantized model's noisiest ops, and says why the worst one is noisy.

    After `seconds`, no more ops are added to the ranking.
    """
    deadline = time.monotonic() + seconds
    return _Ranking(pairing, case).run(deadline)


class _Ranking:
    def __init__(self, pairing: Pairing, case: FailingCase) -> None:
        self._pairing, self._trace, self._model = pairing, pairing.trace, pairing.model
        self._minimum_db, self._is_audited = case.min_sqnr_db, case.constants_are_right
        self._simulation = Simulation(pairing, case.failing_elements)
        self._all_noise_db = self._simulation.sqnr_db(self._simulation.noises)

    def run(self, deadline: float) -> DetailedDiagnosis:
        simulation, by_layer = self._simulation, tuple(self._simulation.error_by_layer)
        is_too_clean = self._all_noise_db > max(self._minimum_db, simulation.quality.actual_db + _MARGIN_DB)
        if not simulation.noises or is_too_clean:
            reason = Fact("no_noise_explains", reference=self._trace.graph.title)
            return DetailedDiagnosis(replace(unknown_cause(reason), error_by_layer=by_layer))
        ranked = self._rank(deadline)
        noisiest = tuple(LayerNoise(noise.op.index, noise.op.code.name, self._layer(noise), db) for db, noise in ranked)
        facts = [Fact("noise_ranking")]
        for row in noisiest[:_PRINTED_LAYERS]:
            if row.sqnr_db < np.inf:
                index = None if row.index == INPUT else row.index
                facts.append(Fact("noisy_layer", sqnr_db=row.sqnr_db, index=index, kernel=row.kernel, layer=row.layer))
        if len(ranked) < len(simulation.noises):
            facts.append(Fact("ranking_cut_short", tried=len(ranked), total=len(simulation.noises)))
        found = self._clipping(ranked) or self._explain_worst(*ranked[0])
        if found.quantization == "rounding":
            found = self._scale_forced_on_output() or found
        found = replace(
            found, facts=(*facts, *found.facts), error_by_layer=by_layer, noisiest_layers=noisiest[:_REPORTED_LAYERS]
        )
        sources = [({found.op.index}, -np.inf)] if found.op and found.quantization == "forced scale" else []
        sources += [
            (simulation.ops_to_unquantize(noise), db) for db, noise in ranked if noise.op.index != INPUT and db < np.inf
        ]
        float_op_sets = () if found.quantization == "clipping" else self._float_op_sets(ranked, found)
        return DetailedDiagnosis(found, float_op_sets=float_op_sets, noise_sources=tuple(sources))

    def _rank(self, deadline: float) -> _RankedNoises:
        """Measures each noise alone until the deadline, starting with those that are likely to be worst."""
        ranked: _RankedNoises = []
        for noise in sorted(self._simulation.noises, key=self._simulation.typical_error, reverse=True):
            if ranked and time.monotonic() > deadline:
                break
            ranked.append((self._simulation.sqnr_db([noise]), noise))
        return sorted(ranked, key=lambda pair: (pair[0], pair[1].op.index))

    def _clipping(self, ranked: _RankedNoises) -> Diagnosis | None:
        """Returns a diagnosis of clipping, if the outputs gain at least `_MARGIN_DB` when no tensor is clipped.

        It names the earliest of the tensors whose clipping does the most harm, since that one leads to more clipping.
        """
        simulation = self._simulation
        if simulation.sqnr_db(simulation.noises, clips=False) < self._all_noise_db + _MARGIN_DB:
            return None
        clipped = [
            (simulation.clipping_sqnr_db(noise), noise)
            for _, noise in ranked[:_REPORTED_LAYERS]
            if self._model.quantization(noise.tensor)
        ]
        worst_db = min((db for db, _ in clipped), default=np.inf)
        if worst_db == np.inf:
            return None
        first = min((noise for db, noise in clipped if db <= worst_db + _MARGIN_DB), key=lambda noise: noise.op.index)
        values, (low, high) = self._trace.arrays[first.edge], self._model.tensors[first.tensor].spec().real_range()
        if self._inherits_range(first):
            seen = float(values.min()), float(values.max())
            fact = Fact("inherited_range", op=first.op.label, layer=self._layer(first), given=(low, high), seen=seen)
            return Diagnosis("quantization", (fact,), self._wrong_op(first), quantization="forced scale")
        fact = Fact(
            "clipped",
            op=None if self._input_name(first) else first.op.label,
            layer=self._layer(first),
            calibrated=(float(low), float(high)),
            seen=(float(values.min()), float(values.max())),
            outside=float(np.mean((values < low) | (values > high))),
        )
        return Diagnosis("quantization", (fact,), self._wrong_op(first), quantization="clipping")

    def _inherits_range(self, noise: Noise) -> bool:
        """Returns whether a clipped tensor has its operand's range instead of a calibrated one, so no data can help.

        That is so if the operand fits the range, and no op joins the two, which would give them one range for both.
        """
        model, pairing = self._model, self._pairing
        low, high = model.tensors[noise.tensor].spec().real_range()
        quantization, sharing = model.quantization(noise.tensor), _tensors_sharing_scale(model, noise.tensor)
        operands = [operand for operand in model.operands(noise.op) if model.quantization(operand)]
        if not quantization or not operands or any(model.quantization(operand) != quantization for operand in operands):
            return False
        if any(op.code.name in JOINING_OPS and sharing.intersection(op.outputs) for op in model.ops):
            return False
        edges = [pairing.counterparts.get(operand) for operand in operands]
        slack = SMALL_SHARE * (high - low)
        return all(
            edge and low - slack <= self._trace.arrays[edge].min() and self._trace.arrays[edge].max() <= high + slack
            for edge in edges
        )

    def _scale_forced_on_output(self) -> Diagnosis | None:
        """Names an op that joins large and small values in a wrong output, if their one scale loses the small ones.

        That loss may add little to the SQNR of the whole output, but no change to an earlier op can undo it.
        """
        model = self._model
        for tensor in model.outputs.values():
            if tensor in model.producers and model.producers[tensor].code.name == "DEQUANTIZE":
                tensor = model.producers[tensor].inputs[0]
            quantization = model.quantization(tensor)
            forced = quantization and _find_forced_scale(self._pairing, tensor)
            if not quantization or not forced or forced.op.code.name not in _STACKING_OPS:
                continue
            small = _values(self._pairing, forced.small_operand)
            error = np.std(model.as_real(tensor, model.as_stored(tensor, small)) - small)
            if small.std() and decibels(float(error / small.std())) < self._minimum_db:
                return self._forced_scale(forced, model.wrong_op(forced.op, 0.0, float(error / small.std())), tensor)
        return None

    def _forced_scale(self, forced: "_ForcedScale", op: WrongOp, tensor: int) -> Diagnosis:
        fact = Fact(
            "forced_scale",
            op=op_and_layer(op),
            tensor=self._model.tensors[forced.large_operand].short_name,
            is_constant=not self._model.is_activation(forced.large_operand),
            large=forced.large_magnitude,
            small=forced.small_magnitude,
            step=self._model.tensors[tensor].scales[0],
        )
        return Diagnosis("quantization", (fact,), op, quantization="forced scale")

    def _explain_worst(self, alone_db: float, noise: Noise) -> Diagnosis:
        """Attributes the worst noise to the op's weights, to a scale that another op forces, or to coarse rounding.

        The weights are named if rounding the op's output does not explain the harm. `alone_db` is the output SQNR with
        only this noise.
        """
        quantization = self._model.quantization(noise.tensor)
        is_rounding = quantization and self._simulation.rounding_sqnr_db(noise) <= alone_db + _MARGIN_DB
        if alone_db > self._all_noise_db + _MARGIN_DB:  # No single op does most of the harm.
            return Diagnosis("quantization", (), quantization="rounding")
        if not quantization or not is_rounding:
            own_db = decibels(noise.own_error)
            fact = Fact("noisy_weights", index=noise.op.index, sqnr_db=own_db, reference=self._trace.graph.title)
            if self._is_audited:
                constants = rounded_constants(self._model.flatbuffer, self._model.subgraph)
                has_weights = not constants.keys().isdisjoint(noise.op.inputs)
                fact = Fact("coarse_inside_op", index=noise.op.index, sqnr_db=own_db, has_weights=has_weights)
            return Diagnosis("quantization", (fact,), self._wrong_op(noise), quantization="weights")
        if forced := _find_forced_scale(self._pairing, noise.tensor):
            op = self._model.wrong_op(forced.op, noise.error_in, noise.error_out)
            return self._forced_scale(forced, op, noise.tensor)
        magnitudes = np.abs(self._trace.arrays[noise.edge])
        fact = Fact(
            "coarse_steps",
            index=noise.op.index,
            input_name=self._input_name(noise),
            step=quantization.scale,
            median=float(np.median(magnitudes)),
            largest=float(magnitudes.max()),
        )
        return Diagnosis("quantization", (fact,), self._wrong_op(noise), quantization="rounding")

    def _input_name(self, noise: Noise) -> str | None:
        """Returns the name of the model input that the noisy tensor is a quantized copy of, if there is one."""
        return next((name for name, edge in self._trace.graph.inputs.items() if edge == noise.edge), None)

    def _layer(self, noise: Noise) -> str:
        return self._input_name(noise) or self._pairing.layer(noise.op, noise.edge)

    def _wrong_op(self, noise: Noise) -> WrongOp | None:
        if noise.op.index == INPUT:
            return None
        wrong = self._pairing.wrong_op(noise.op, noise.edge, noise.error_in, noise.error_out)
        return replace(wrong, layer=self._layer(noise))

    def _float_op_sets(self, ranked: _RankedNoises, found: Diagnosis) -> tuple[tuple[int, ...], ...]:
        """Returns up to three sets of op indices that may pass the test if they are left in float, smallest first.

        The noises are removed, worst first, until the estimated SQNR is safely above the minimum. No set has every op.
        """
        ops = {op.index for op in self._model.ops if op.code.name not in CONVERSIONS}
        max_ops = min(max((len(ops) - 1) // 4, _FEW_OPS), len(ops) - 1)
        target_db = max(self._minimum_db, self._all_noise_db) + _MARGIN_DB
        in_float = {found.op.index} if found.op and found.quantization == "forced scale" else set()
        estimates: dict[tuple[int, ...], float] = {}
        for _, noise in ranked:
            if noise.op.index == INPUT:
                continue
            in_float = in_float | self._simulation.ops_to_unquantize(noise)
            if len(chosen := tuple(sorted(ops & in_float))) > max_ops:
                break
            estimates[chosen] = self._simulation.sqnr_db(self._simulation.noises, in_float)
            if chosen and estimates[chosen] >= target_db:
                break
        promising_db = max(self._minimum_db - _MARGIN_DB, self._all_noise_db + _MARGIN_DB / 2)
        promising = [chosen for chosen, db in estimates.items() if chosen and db >= promising_db]
        return tuple(dict.fromkeys([*promising[:2], *promising[-1:]]))


@dataclass(frozen=True)
class _ForcedScale:
    """An op that joins operands of very different magnitudes, so that the large operand sets the scale of both."""

    op: Op
    large_operand: int
    small_operand: int
    large_magnitude: float
    small_magnitude: float


def _find_forced_scale(pairing: Pairing, tensor: int) -> _ForcedScale | None:
    """Finds an op that forces a coarse scale on `tensor` by joining small values with ones over 16 times as large.

    A concatenation and the addition of a mask are typical.
    """
    model = pairing.model
    sharing = _tensors_sharing_scale(model, tensor)
    range_limit = max(map(abs, model.tensors[tensor].spec().real_range("float64")))
    dequantized = {op.outputs[0] for op in model.ops if op.code.name == "DEQUANTIZE" and op.inputs[0] in sharing}
    for op in model.ops:
        # The quantizer gives the parts one scale even if it then leaves the op that stacks them in float.
        is_in_float = op.code.name in _STACKING_OPS and not dequantized.isdisjoint(op.inputs)
        if is_in_float or (op.code.name in JOINING_OPS and sharing.intersection(op.outputs)):
            operands = [
                index
                for index in op.inputs
                if index >= 0 and (index in pairing.values if is_in_float else model.quantization(index))
            ]
            magnitudes = {index: largest(np.abs(_values(pairing, index))) for index in operands}
            operand = max(magnitudes, key=magnitudes.__getitem__, default=-1)
            small = min(magnitudes.values(), default=np.inf)
            if small < SMALL_SHARE * range_limit and magnitudes[operand] > max(range_limit / 2, small / SMALL_SHARE):
                return _ForcedScale(
                    op, operand, min(magnitudes, key=magnitudes.__getitem__), magnitudes[operand], small
                )
    return None


def _tensors_sharing_scale(model: OpGraph, tensor: int) -> set[int]:
    """Returns the tensors that are connected to `tensor` through ops, and have the same scale all the way."""
    scales, found, count = model.tensors[tensor].scales, {tensor}, 0
    while count < len(found):
        count = len(found)
        for op in model.ops:
            same = {
                index for index in (*op.inputs, *op.outputs) if index >= 0 and model.tensors[index].scales == scales
            }
            if same & found:
                found |= same
    return found


def _values(pairing: Pairing, tensor: int) -> np.ndarray:
    """Returns a tensor's real values, from its counterpart if it has one: the model may round them to 0."""
    model = pairing.model
    if constant := rounded_constants(model.flatbuffer, model.subgraph).get(tensor):
        return read_constant(model.flatbuffer, model.subgraph, constant).values
    if tensor in pairing.counterparts:
        return pairing.trace.arrays[pairing.counterparts[tensor]]
    return pairing.values[tensor]
