"""Ranks a quantized model's ops by the harm that each does to the outputs, and picks the few to leave in float.

An op's own error says little: rounding attention scores beside a mask of -10,000 is accurate to 50 dB, and ruins the
model. So each op's noise is added, alone, to TensorFlow's float run, and measured at the outputs.
"""

import shlex
import time

import numpy as np

from tflite_testing._base.results import Diagnosis, LayerNoise, WrongOp
from tflite_testing._convert.float_layers import tensors_to_leave
from tflite_testing._debug.diagnosis import wording
from tflite_testing._debug.diagnosis.distance import decibels
from tflite_testing._debug.diagnosis.noise_simulation import CONVERSIONS, Noise, Simulation
from tflite_testing._debug.diagnosis.pairing import Pairing
from tflite_testing._model.flatbuffer import Op

_HEADROOM_DB = 6.0  # An estimate comes from one sample, and a new conversion rounds otherwise.
_CLEAR_GAIN_DB = 3.0
_FEW_OPS = 4  # Even a tiny model may leave so many in float; a larger one, a quarter.
_PRINTED, _REPORTED = 5, 20


def rank_quantization_noise(pairing: Pairing, floor_db: float, seconds: float) -> Diagnosis:
    deadline = time.monotonic() + seconds
    return _Ranking(pairing, floor_db).diagnosis(deadline)


class _Ranking:
    def __init__(self, pairing: Pairing, floor_db: float) -> None:
        self._trace, self._model = pairing.trace, pairing.model
        self._floor_db = floor_db
        self._simulation = Simulation(pairing, floor_db)
        self._together_db = self._simulation.decibels(self._simulation.noises)

    def diagnosis(self, deadline: float) -> Diagnosis:
        simulation, by_layer = self._simulation, tuple(self._simulation.error_by_layer)
        if not simulation.noises or self._together_db > max(
            self._floor_db, simulation.quality.actual_db + _HEADROOM_DB
        ):
            line = wording.cannot_tell("the noise of the ops that TensorFlow has too does not explain the difference")
            return Diagnosis("unknown", (line,), error_by_layer=by_layer)
        ranked = self._rank(deadline)
        noisiest = tuple(LayerNoise(n.op.index, n.op.code.name, self._trace.name(n.edge), db) for db, n in ranked)
        lines = ["The cause is quantization. With the noise of one op alone, the outputs would have:"]
        lines += [f"  {n.sqnr_db:6.1f} dB  Op#{n.index} {n.kernel}  {n.layer}" for n in noisiest[:_PRINTED]]
        if len(ranked) < len(simulation.noises):
            lines.append(f"There was time to try {len(ranked)} ops of {len(simulation.noises)}, the likeliest first.")
        (worst_db, worst), op = ranked[0], None
        if worst_db <= self._together_db + _HEADROOM_DB:
            place = (self._model.subgraph, worst.op.index, worst.op.code.name, self._trace.name(worst.edge))
            op = WrongOp(*place, worst.error_in, worst.error_out)
            lines.append(self._describe(worst, worst_db))
        layers, advice = self._advise([noise for _, noise in ranked])
        return Diagnosis("quantization", (*lines, *advice), op, by_layer, noisiest[:_REPORTED], layers)

    def _rank(self, deadline: float) -> list[tuple[float, Noise]]:
        ranked: list[tuple[float, Noise]] = []
        for noise in sorted(self._simulation.noises, key=self._simulation.typical_error, reverse=True):
            if ranked and time.monotonic() > deadline:
                break
            ranked.append((self._simulation.decibels([noise]), noise))
        return sorted(ranked, key=lambda pair: (pair[0], pair[1].op.index))

    def _describe(self, noise: Noise, alone_db: float) -> str:
        quantization = self._model.quantization(noise.tensor)
        if quantization and self._simulation.rounding_decibels(noise) <= alone_db + _HEADROOM_DB:
            sizes = np.abs(self._trace.arrays[noise.edge])
            return (
                f"Op#{noise.op.index} rounds its output to steps of {quantization.scale:.3g}, while the median size "
                f"of its values is {np.median(sizes):.3g} and the largest is {sizes.max():.3g}."
            )
        return (
            f"Op#{noise.op.index} scores {decibels(noise.own_error):.1f} dB against TensorFlow on the same inputs, and "
            "rounding its output is not the reason: look at its weights or constants, and their scales."
        )

    def _advise(self, ranked: list[Noise]) -> tuple[tuple[str, ...], list[str]]:
        if not any(self._model.tensors[noise.tensor].dtype == "int8" for noise in ranked):
            return (), []  # The converter can leave layers out of no other kind of quantization.
        ops = [op for op in self._model.ops if op.code.name not in CONVERSIONS]
        estimate, chosen = self._choose_float_ops(ranked, ops)
        if not chosen or estimate < max(self._floor_db, self._together_db + _CLEAR_GAIN_DB):
            return (), [
                "The noise is spread too widely for a few float layers to cure it. Calibrate on real samples "
                "(calibration_data), or try a gentler --quantization: int16x8, dynamic or float16."
            ]
        layers = tuple(dict.fromkeys(map(self._narrowest_name, chosen)))
        outcome = f"about {estimate:.0f} dB" if np.isfinite(estimate) else "TensorFlow's outputs"
        advice = f"Leaving {len(chosen)} of its {len(ops)} ops in float should give {outcome}. Convert with:"
        return layers, [advice, "  " + shlex.quote(f"--float_layers={','.join(layers)}")]

    def _choose_float_ops(self, ranked: list[Noise], ops: list[Op]) -> tuple[float, list[Op]]:
        """Removes the noises, worst first, until the outputs are safely above the floor."""
        target = max(self._floor_db, self._together_db) + _HEADROOM_DB
        in_float: set[int] = set()
        best: tuple[float, list[Op]] = (-np.inf, [])
        for noise in ranked:
            widened = in_float | self._simulation.handlers(noise)
            chosen = [op for op in ops if op.index in widened]
            if widened == in_float:
                continue
            if len(chosen) > max((len(ops) - 1) // 4, _FEW_OPS) or best[0] >= target:
                break
            in_float = widened
            estimate = self._simulation.decibels(self._simulation.noises, in_float)
            best = max(best, (estimate, chosen), key=lambda pair: pair[0])
        return best

    def _narrowest_name(self, op: Op) -> str:
        """Of the nodes that an op is named after, the one by which the converter will find the fewest other ops."""
        name = self._model.tensors[op.outputs[0]].name
        found = {part: tensors_to_leave(self._model.flatbuffer, (part,)) for part in name.split(";") if part}
        return min(found, key=lambda part: (name not in found[part], len(found[part])))
