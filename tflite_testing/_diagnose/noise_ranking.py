"""Ranks a quantized model's ops by the harm that each does to the outputs, and tells why the worst does.

An op's own error says little: rounding attention scores beside a mask of -10,000 is accurate to 50 dB, and ruins the
model. So each op's noise is added, alone, to the reference's run, and measured at the outputs.
"""

import time
from dataclasses import replace

import numpy as np

from tflite_testing._core.findings import WrongOp
from tflite_testing._core.results import Diagnosis, LayerNoise
from tflite_testing._diagnose import wording
from tflite_testing._diagnose.case import FailingCase, Lead
from tflite_testing._diagnose.distance import decibels
from tflite_testing._diagnose.forced_scale import find_forced_scale
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT, Noise, Simulation
from tflite_testing._diagnose.pairing import Pairing

_HEADROOM_DB = 6.0  # An estimate comes from one sample, and a new conversion rounds otherwise.
_FEW_OPS = 4  # Even a tiny model may leave so many in float; a larger one, a quarter.
_PRINTED, _REPORTED = 5, 20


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
            reason = f"the noise of the ops that {self._trace.graph.title} has too does not explain the difference"
            return Lead(Diagnosis("unknown", (wording.cannot_tell(reason),), error_by_layer=by_layer))
        ranked = self._rank(deadline)
        noisiest = tuple(LayerNoise(n.op.index, n.op.code.name, self._layer(n), db) for db, n in ranked)
        lines = ["The cause is quantization. With the noise of one op alone, the outputs would have:"]
        lines += [
            f"  {n.sqnr_db:6.1f} dB  {'The input' if n.index == INPUT else f'Op#{n.index} {n.kernel}'}  {n.layer}"
            for n in noisiest[:_PRINTED]
            if n.sqnr_db < np.inf
        ]
        if len(ranked) < len(simulation.noises):
            lines.append(f"There was time to try {len(ranked)} ops of {len(simulation.noises)}, the likeliest first.")
        found = self._clipping(ranked) or self._worst(*ranked[0])
        found = replace(
            found, lines=(*lines, *found.lines), error_by_layer=by_layer, noisiest_layers=noisiest[:_REPORTED]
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
        outside = np.mean((values < low) | (values > high))
        line = (
            f"{self._subject(noise)} is clipped: it was calibrated on {low:.3g} to {high:.3g}, and in this sample it "
            f"runs from {values.min():.3g} to {values.max():.3g}, with {outside:.0%} outside."
        )
        return Diagnosis("quantization", (line,), self._blamed(noise), quantization="clipping")

    def _worst(self, alone_db: float, noise: Noise) -> Diagnosis:
        grid = self._model.quantization(noise.tensor)
        is_rounding = grid and self._simulation.rounding_decibels(noise) <= alone_db + _HEADROOM_DB
        if alone_db > self._together_db + _HEADROOM_DB:  # No one op does the harm.
            return Diagnosis("quantization", (), quantization="rounding")
        if not grid or not is_rounding:
            line = (
                f"Op#{noise.op.index} scores {decibels(noise.own_error):.1f} dB against {self._trace.graph.title} on "
                "the same inputs, and rounding its output is not the reason: look at its weights or constants, and "
                "their scales."
            )
            return Diagnosis("quantization", (line,), self._blamed(noise), quantization="weights")
        if forced := find_forced_scale(self._pairing, noise.tensor):
            op, (large, small) = self._model.wrong_op(forced.op, noise.error_in, noise.error_out), forced.magnitudes
            kind = "operand" if self._model.is_computed(forced.large) else "constant"
            line = (
                f"The scale is forced by {wording.name(op)}. Its {kind} {self._model.tensors[forced.large].name} "
                f"reaches {large:.3g}, so values of up to {small:.3g} get steps of {grid.scale:.3g}."
            )
            return Diagnosis("quantization", (line,), op, quantization="forced scale")
        sizes = np.abs(self._trace.arrays[noise.edge])
        rounds = (
            f"{self._subject(noise)} is rounded" if self._input(noise) else f"Op#{noise.op.index} rounds its output"
        )
        line = (
            f"{rounds} to steps of {grid.scale:.3g}, while the median size of its values is {np.median(sizes):.3g} and "
            f"the largest is {sizes.max():.3g}."
        )
        return Diagnosis("quantization", (line,), self._blamed(noise), quantization="rounding")

    def _input(self, noise: Noise) -> str | None:
        """The input that it is the quantized form of."""
        graph = self._trace.graph
        return next((name for name, edge in graph.inputs.items() if edge == noise.edge), None)

    def _layer(self, noise: Noise) -> str:
        return self._input(noise) or self._pairing.layer(noise.op, noise.edge)

    def _subject(self, noise: Noise) -> str:
        name = self._input(noise)
        return f"The input {name}" if name else f"The output of {noise.op.label}, from the layer {self._layer(noise)},"

    def _blamed(self, noise: Noise) -> WrongOp | None:
        if noise.op.index == INPUT:
            return None
        return self._model.wrong_op(noise.op, noise.error_in, noise.error_out, self._layer(noise))

    def _float_ops(self, ranked: list[tuple[float, Noise]], found: Diagnosis) -> tuple[tuple[int, ...], ...]:
        """Removes the noises, worst first, until the outputs are safely above the floor. Never is every op chosen."""
        ops = {op.index for op in self._model.ops if op.code.name not in CONVERSIONS}
        most, floor_db = min(max((len(ops) - 1) // 4, _FEW_OPS), len(ops) - 1), max(self._floor_db, self._together_db)
        in_float = {found.op.index} if found.op and found.quantization == "forced scale" else set()
        estimates: dict[tuple[int, ...], float] = {}
        for _, noise in (pair for pair in ranked if pair[1].op.index != INPUT):
            in_float = in_float | self._simulation.handlers(noise)
            if len(chosen := tuple(sorted(ops & in_float))) > most:
                break
            estimates[chosen] = self._simulation.decibels(self._simulation.noises, in_float)
            if chosen and estimates[chosen] >= floor_db + _HEADROOM_DB:
                break
        least_db = max(self._floor_db - _HEADROOM_DB, self._together_db + _HEADROOM_DB / 2)
        hopeful = [chosen for chosen, db in estimates.items() if chosen and db >= least_db]
        return tuple(dict.fromkeys([*hopeful[:2], *hopeful[-1:]]))
