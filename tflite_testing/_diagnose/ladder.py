"""The order in which to leave layers in float: those first that remove the most noise for the bytes that they add."""

import itertools
import math
import operator
from dataclasses import dataclass

from tflite_testing._diagnose.case import FailingGraph, Lead
from tflite_testing._diagnose.noise_simulation import CONVERSIONS
from tflite_testing._tflite.constants import rounded_constants

_BYTES_OF_A_FLOAT = 4
_BYTES_AROUND_AN_OP = 300  # For the ops that convert its operands and its result.


@dataclass(frozen=True)
class Rung:
    layers: tuple[str, ...]
    added_bytes: int = 0  # An estimate.


def ladder_of(lead: Lead, graph: FailingGraph) -> list[Rung]:
    """Ever larger sets of layers. A diagnosis without a ranking gives the op that it blames."""
    ops, model = [op for op in graph.ops if op.code.name not in CONVERSIONS], graph.flatbuffer
    growth = {
        index: _BYTES_OF_A_FLOAT * one.stored_size - len(model.data(one.buffer))
        for index, one in rounded_constants(model, graph.subgraph).items()
    }

    def rung(indices: set[int]) -> Rung:
        chosen = [op for op in ops if op.index in indices]
        weights = sum(growth.get(index, 0) for index in {index for op in chosen for index in op.inputs})
        return Rung(tuple(dict.fromkeys(map(graph.layer, chosen))), weights + _BYTES_AROUND_AN_OP * len(chosen))

    ranked = sorted(lead.noisy_ops, key=lambda noise: noise[1] + 10 * math.log10(rung(noise[0]).added_bytes or 1))
    steps = [indices for indices, _ in ranked] or ([{lead.diagnosis.op.index}] if lead.diagnosis.op else [])
    return [one for one in dict.fromkeys(map(rung, itertools.accumulate(steps, operator.or_))) if one.layers]
