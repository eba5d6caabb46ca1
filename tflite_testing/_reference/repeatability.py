"""Finds the outputs of a reference that are not deterministic, and explains to the user why they cannot be tested."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_testing._compare.thresholds import FINE_INTEGERS, RERUN_ERROR, RERUN_FLIPS, RERUN_SHARE
from tflite_testing._compare.values import (
    absolute_error,
    largest,
    power,
    relative_tolerance,
    structure_difference,
    without_masks,
)
from tflite_testing._core.calls import Call, Slot
from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import Tensors, dtype_name, is_inexact, is_integer
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS
from tflite_testing._known_bugs.known_bug import ModelGraph
from tflite_testing._known_bugs.quantized import READS_STRAY_MEMORY
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._tflite.flatbuffer import Flatbuffer


@dataclass(frozen=True)
class RandomOutput:
    """An output that differs by up to `error` between two runs of `sample`.

    `ops` are the random ops that it depends on, if they are known. A `seeded` output repeats after a reset, and differs
    only from one call to the next.
    """

    signature: str
    name: str
    sample: str
    error: float
    ops: Sequence[str]
    seeded: bool


@dataclass(frozen=True)
class _Difference:
    """How one output differed between two runs of a call."""

    call: Call
    size: float  # The largest magnitude in the output.
    largest: float  # The largest error.
    widespread: float  # The error that more than a few elements reach.
    rms: float


class Reruns:
    """Compares pairs of runs on the same inputs. `random_nodes` returns a signature's random ops for each output."""

    def __init__(self, random_nodes: Callable[[str], Mapping[str, Sequence[str]]], seeded: bool = False) -> None:
        self._random_nodes, self._seeded = random_nodes, seeded
        self._sizes: dict[Slot, list[float]] = defaultdict(list)
        self._differences: dict[Slot, list[_Difference]] = defaultdict(list)
        self._dtypes: dict[Slot, str] = {}

    @property
    def differ(self) -> bool:
        """Whether any value has differed so far, even if only by round-off."""
        return bool(self._differences)

    def add(self, call: Call, first: Tensors, second: Tensors) -> None:
        """Records how the outputs of two runs of the same call differ."""
        for name in (name for name in first if name in second):
            slot, dtype = (call.signature, name), dtype_name(first[name])
            size = largest(np.abs(without_masks(first[name]))) if is_inexact(dtype) or is_integer(dtype) else 0.0
            self._dtypes[slot] = dtype
            self._sizes[slot].append(size)
            if structure_difference(first[name], second[name]):
                self._differences[slot].append(_Difference(call, size, np.inf, np.inf, np.inf))
            elif (error := absolute_error(first[name], second[name])).any():
                widespread = np.quantile(error, 1 - (RERUN_SHARE if is_inexact(dtype) else RERUN_FLIPS), method="lower")
                rms = np.sqrt(power(error) / error.size)
                self._differences[slot].append(_Difference(call, size, float(error.max()), float(widespread), rms))

    def random_outputs(self) -> list[RandomOutput]:
        """Returns the outputs that have differed by more than round-off."""
        found = []
        for (key, name), differences in self._differences.items():
            ops, usual_size = self._random_nodes(key).get(name, ()), statistics.median(self._sizes[key, name])
            for difference in differences:
                if _is_random(difference, self._dtypes[key, name], max(usual_size, difference.size), bool(ops)):
                    found.append(
                        RandomOutput(key, name, difference.call.describe(), difference.largest, ops, self._seeded)
                    )
                    break
        return found


def _is_random(difference: _Difference, dtype: str, size: float, has_random_ops: bool) -> bool:
    """Says whether a difference is real randomness, rather than round-off from threads that add in varying order."""
    tolerance = relative_tolerance(dtype) * size if is_inexact(dtype) else 0
    if has_random_ops:
        return difference.largest > tolerance
    if not difference.call.ordinary:  # Edge cases magnify round-off.
        return False
    if not is_inexact(dtype):
        return difference.widespread > (1 if size >= FINE_INTEGERS else 0)
    return difference.widespread > tolerance or difference.rms > max(RERUN_ERROR * size, tolerance)


def explain_randomness(outputs: Sequence[RandomOutput], request: ReferenceRequest, several_signatures: bool) -> str:
    """Returns the message for a reference that is not deterministic: which outputs change, why, and what to do."""
    first, ops = outputs[0], list(dict.fromkeys(op for output in outputs for op in output.ops))
    names = [f"{output.signature}/{output.name}" if several_signatures else output.name for output in outputs]
    amount = f" by up to {first.error:.3g}" if np.isfinite(first.error) else ""
    others = f", and so does {first_few(names[1:], 4)}" if names[1:] else ""
    lines = [
        f"The reference is not deterministic: when it runs {first.sample} twice, output {names[0]} changes{amount}"
        f"{others}. The TFLite model was not compared with it."
    ]
    if ops:
        lacking = ", which the TFLite model does not have" if first.seeded else ""
        lines.append(f"The cause is the random op {first_few(ops, 3)}{lacking}.")
    if request.models.reference_function:
        lines.append(
            f"{request.describe()} uses random numbers or keeps state. Most likely its model is in training mode, "
            "with dropout on: call model.eval() in PyTorch, or pass training=False in Keras. A seed must be set in "
            "each call, not once at import."
        )
    elif (file := request.models.reference_tflite_model) is not None and not ops:
        return "\n".join([*lines, *_stray_memory(Flatbuffer.read(file))])
    else:
        lines.append(
            "Most likely it was saved in training mode, with dropout on: export it with training=False in Keras, "
            "or after model.eval() in PyTorch."
        )
    ignoring = f"ignore_outputs = {json.dumps(names, ensure_ascii=False)}"
    return "\n".join([*lines, f"If the randomness is intended, test the other outputs with {ignoring}."])


def _stray_memory(model: Flatbuffer) -> list[str]:
    """Returns the cause of randomness in a TFLite model without random ops, with the known bug if it has that one."""
    bug, graph = KNOWN_BUGS[READS_STRAY_MEMORY], ModelGraph(model)
    lines = ["It has no random op, so a custom op is random, or a kernel reads memory that it has not written."]
    if ops := [op.label for op in graph.ops if bug.matches_any(graph.results([op]))]:
        lines.append(f"{first_few(ops, 3)} may have the known bug {bug.name}: {bug.cause} {bug.workaround}")
    return lines
