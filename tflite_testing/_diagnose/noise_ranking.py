"""Ranks a quantized model's ops by the harm that each does to the outputs, and tells why the worst does.

An op's own error says little: rounding attention scores beside a mask of -10,000 is accurate to 50 dB, and ruins the
model. So each op's noise is added, alone, to the reference's run, and measured at the outputs.
"""

import time
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.thresholds import SMALL_SHARE
from tflite_testing._compare.values import largest
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import Diagnosis, LayerNoise
from tflite_testing._diagnose.case import FailingCase, FailingGraph, Lead, no_blame, op_and_layer
from tflite_testing._diagnose.distance import decibels
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT, Noise, Simulation
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._tflite.constants import read_constant, rounded_constants
from tflite_testing._tflite.flatbuffer import Op

_HEADROOM_DB = 6.0  # An estimate comes from one sample, and a new conversion rounds otherwise.
_FEW_OPS = 4  # Even a tiny model may leave so many in float; a larger one, a quarter.
_PRINTED, _REPORTED = 5, 20

# Their result is in the units of each operand, so it must hold the largest.
_JOINING_OPS = (
    *("ADD", "ADD_N", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "MAXIMUM", "MINIMUM", "PACK", "PADV2"),
    *("SELECT", "SELECT_V2", "SUB"),
)


def rank_quantization_noise(pairing: Pairing, case: FailingCase, seconds: float) -> Lead:
    deadline = time.monotonic() + seconds
    return _Ranking(pairing, case).lead(deadline)


class _Ranking:
    def __init__(self, pairing: Pairing, case: FailingCase) -> None:
        self._pairing, self._trace, self._model = pairing, pairing.trace, pairing.model
        self._floor_db = case.min_sqnr_db
        self._simulation = Simulation(pairing, case.parts)
        self._together_db = self._simulation.decibels(self._simulation.noises)

    def lead(self, deadline: float) -> Lead:
        simulation, by_layer = self._simulation, tuple(self._simulation.error_by_layer)
        if not simulation.noises or self._together_db > max(
            self._floor_db, simulation.quality.actual_db + _HEADROOM_DB
        ):
            reason = Fact("no_noise_explains", reference=self._trace.graph.title)
            return Lead(replace(no_blame(reason), error_by_layer=by_layer))
        ranked = self._rank(deadline)
        noisiest = tuple(LayerNoise(n.op.index, n.op.code.name, self._layer(n), db) for db, n in ranked)
        facts = [Fact("noise_ranking")]
        facts += [
            Fact(
                "noisy_layer",
                sqnr_db=n.sqnr_db,
                index=None if n.index == INPUT else n.index,
                kernel=n.kernel,
                layer=n.layer,
            )
            for n in noisiest[:_PRINTED]
            if n.sqnr_db < np.inf
        ]
        if len(ranked) < len(simulation.noises):
            facts.append(Fact("ranking_cut_short", tried=len(ranked), total=len(simulation.noises)))
        found = self._clipping(ranked) or self._worst(*ranked[0])
        found = replace(
            found, facts=(*facts, *found.facts), error_by_layer=by_layer, noisiest_layers=noisiest[:_REPORTED]
        )
        noisy_ops = [({found.op.index}, -np.inf)] if found.op and found.quantization == "forced scale" else []
        noisy_ops += [(simulation.handlers(one), db) for db, one in ranked if one.op.index != INPUT and db < np.inf]
        float_ops = () if found.quantization == "clipping" else self._float_ops(ranked, found)
        return Lead(found, float_ops=float_ops, noisy_ops=tuple(noisy_ops))

    def _rank(self, deadline: float) -> list[tuple[float, Noise]]:
        ranked: list[tuple[float, Noise]] = []
        for noise in sorted(self._simulation.noises, key=self._simulation.typical_error, reverse=True):
            if ranked and time.monotonic() > deadline:
                break
            ranked.append((self._simulation.decibels([noise]), noise))
        return sorted(ranked, key=lambda pair: (pair[0], pair[1].op.index))

    def _clipping(self, ranked: list[tuple[float, Noise]]) -> Diagnosis | None:
        """If the outputs are far better without any. The first that does much harm is named: it leads to more."""
        simulation = self._simulation
        if simulation.decibels(simulation.noises, clips=False) < self._together_db + _HEADROOM_DB:
            return None
        harm = [
            (simulation.clipping_decibels(n), n) for _, n in ranked[:_REPORTED] if self._model.quantization(n.tensor)
        ]
        worst_db = min((db for db, _ in harm), default=np.inf)
        if worst_db == np.inf:
            return None
        noise = min((n for db, n in harm if db <= worst_db + _HEADROOM_DB), key=lambda noise: noise.op.index)
        values, (low, high) = self._trace.arrays[noise.edge], self._model.tensors[noise.tensor].spec().real_range()
        fact = Fact(
            "clipped",
            op=None if self._input(noise) else noise.op.label,
            layer=self._layer(noise),
            calibrated=(float(low), float(high)),
            seen=(float(values.min()), float(values.max())),
            outside=float(np.mean((values < low) | (values > high))),
        )
        return Diagnosis("quantization", (fact,), self._blamed(noise), quantization="clipping")

    def _worst(self, alone_db: float, noise: Noise) -> Diagnosis:
        grid = self._model.quantization(noise.tensor)
        is_rounding = grid and self._simulation.rounding_decibels(noise) <= alone_db + _HEADROOM_DB
        if alone_db > self._together_db + _HEADROOM_DB:  # No one op does the harm.
            return Diagnosis("quantization", (), quantization="rounding")
        if not grid or not is_rounding:
            own_db = decibels(noise.own_error)
            fact = Fact("noisy_weights", index=noise.op.index, sqnr_db=own_db, reference=self._trace.graph.title)
            return Diagnosis("quantization", (fact,), self._blamed(noise), quantization="weights")
        if forced := find_forced_scale(self._pairing, noise.tensor):
            op, (large, small) = self._model.wrong_op(forced.op, noise.error_in, noise.error_out), forced.magnitudes
            fact = Fact(
                "forced_scale",
                op=op_and_layer(op),
                tensor=self._model.tensors[forced.large].name,
                is_constant=not self._model.is_computed(forced.large),
                large=large,
                small=small,
                step=grid.scale,
            )
            return Diagnosis("quantization", (fact,), op, quantization="forced scale")
        sizes = np.abs(self._trace.arrays[noise.edge])
        fact = Fact(
            "coarse_steps",
            index=noise.op.index,
            input_name=self._input(noise),
            step=grid.scale,
            median=float(np.median(sizes)),
            largest=float(sizes.max()),
        )
        return Diagnosis("quantization", (fact,), self._blamed(noise), quantization="rounding")

    def _input(self, noise: Noise) -> str | None:
        """The input that it is the quantized form of."""
        graph = self._trace.graph
        return next((name for name, edge in graph.inputs.items() if edge == noise.edge), None)

    def _layer(self, noise: Noise) -> str:
        return self._input(noise) or self._pairing.layer(noise.op, noise.edge)

    def _blamed(self, noise: Noise) -> WrongOp | None:
        if noise.op.index == INPUT:
            return None
        return self._model.wrong_op(noise.op, noise.error_in, noise.error_out, self._layer(noise))

    def _float_ops(self, ranked: list[tuple[float, Noise]], found: Diagnosis) -> tuple[tuple[int, ...], ...]:
        """Removes the noises, worst first, until the outputs are safely above the floor. Never is every op chosen."""
        ops = {op.index for op in self._model.ops if op.code.name not in CONVERSIONS}
        most, minimum_db = min(max((len(ops) - 1) // 4, _FEW_OPS), len(ops) - 1), max(self._floor_db, self._together_db)
        in_float = {found.op.index} if found.op and found.quantization == "forced scale" else set()
        estimates: dict[tuple[int, ...], float] = {}
        for _, noise in (pair for pair in ranked if pair[1].op.index != INPUT):
            in_float = in_float | self._simulation.handlers(noise)
            if len(chosen := tuple(sorted(ops & in_float))) > most:
                break
            estimates[chosen] = self._simulation.decibels(self._simulation.noises, in_float)
            if chosen and estimates[chosen] >= minimum_db + _HEADROOM_DB:
                break
        least_db = max(self._floor_db - _HEADROOM_DB, self._together_db + _HEADROOM_DB / 2)
        hopeful = [chosen for chosen, db in estimates.items() if chosen and db >= least_db]
        return tuple(dict.fromkeys([*hopeful[:2], *hopeful[-1:]]))


@dataclass(frozen=True)
class ForcedScale:
    """`large` is the operand that sets it. `magnitudes` are its largest value and that of the smallest operand."""

    op: Op
    large: int
    magnitudes: tuple[float, float]


def find_forced_scale(pairing: Pairing, tensor: int) -> ForcedScale | None:
    model = pairing.model
    sharing, reach = _sharing_a_scale(model, tensor), max(map(abs, model.tensors[tensor].spec().real_range("float64")))
    for op in model.ops:
        if op.code.name in _JOINING_OPS and sharing.intersection(op.outputs):
            sizes = {
                index: _magnitude(pairing, index) for index in op.inputs if index >= 0 and model.quantization(index)
            }
            large, small = max(sizes, key=sizes.__getitem__, default=-1), min(sizes.values(), default=np.inf)
            if small < SMALL_SHARE * reach and sizes[large] > max(reach / 2, small / SMALL_SHARE):
                return ForcedScale(op, large, (sizes[large], small))
    return None


def _sharing_a_scale(model: FailingGraph, tensor: int) -> set[int]:
    """The tensors whose scale is tied to this one's, from op to op."""
    scale, found, size = model.tensors[tensor].scales, {tensor}, 0
    while size < len(found):
        size = len(found)
        for op in model.ops:
            alike = {
                index for index in (*op.inputs, *op.outputs) if index >= 0 and model.tensors[index].scales == scale
            }
            found |= alike if alike & found else set()
    return found


def _magnitude(pairing: Pairing, index: int) -> float:
    """In the reference if it has the tensor, since the model may have rounded it to nothing."""
    model = pairing.model
    if constant := rounded_constants(model.flatbuffer, model.subgraph).get(index):
        values = read_constant(model.flatbuffer, model.subgraph, constant).values
    else:
        values = pairing.trace.arrays[pairing.edges[index]] if index in pairing.edges else pairing.values[index]
    return largest(np.abs(values))
