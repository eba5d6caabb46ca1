"""Runs single calls of a model on LiteRT, and says what they reach, what they cost, and whether they are sound."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.binding import Link
from tflite_testing._core.errors import ModelError
from tflite_testing._core.tensors import Tensors, as_real, dtype_name, is_inexact
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._inputs.learning import InputUse, filters_of, learn_input
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.goals import Goals, Reached
from tflite_testing._reference.search.sequences import Phases, inputs_by_call
from tflite_testing._reference.search.tables import Suspects
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.dataflow import Dataflow, Read
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.float_model import in_float
from tflite_testing._tflite.macs import rough_macs
from tflite_testing._tflite.numerics import is_rounded, keeps_state, output_numerics
from tflite_testing._tflite.writing import pack_used

# Costs are in multiply-accumulates (MACs). Reading and measuring one value takes as long as this many, and the Python
# around a call and around each of its ops takes as long as these.
_VALUE_COST, CALL_COST, _OP_COST = 30, 4e6, 3e5
# Measuring the test's samples, and the search, may each cost this much: a second or so, or 6 calls of a ResNet-18.
BUDGET, MIN_CALLS = 1.2e10, 3
SEQUENCE_BUDGET = 2 * BUDGET  # Sequences of calls have a budget of their own.
_MAX_CALL_COST, _MAX_VALUES = 5e10, 1.5e8  # No larger call is made here, since it keeps all its tensors.
_CACHED_TENSORS = 32
_CANCELLED = 1e-3  # Below this, 1 + x keeps too few of the digits of x for the float tolerance.
_TIE_BREAKING_OPS = ("NON_MAX_SUPPRESSION", "TOPK_V2")  # By prefix.


@dataclass
class Run:
    """The outputs of some calls, what they reached, and whether any of them lost its precision in a sum."""

    outputs: list[Tensors] = field(default_factory=list)
    reached: Reached = field(default_factory=Reached)
    has_cancelled: bool = False


class Probe:
    """The model on builtin kernels, with all its tensors kept. A model with only quantized weights runs in float."""

    def __init__(
        self, model: Flatbuffer, links: dict[str, Link], request: ReferenceRequest, suspects: Suspects
    ) -> None:
        numerics = (output for outputs in output_numerics(model).values() for output in outputs.values())
        self.is_calibrated = any(output.calibrated for output in numerics)
        if is_rounded(model) and not self.is_calibrated:
            with contextlib.suppress(Unauditable):
                model, links = pack_used(in_float(model)), {key: link.in_float() for key, link in links.items()}
        self.model, self.links, self.flow, self._options = model, links, Dataflow(model), request.device
        self.suspects = suspects
        self.goals, self._has_state = Goals(self.flow, suspects), keeps_state(model)
        self.may_break_ties = any(code.custom or code.name.startswith(_TIE_BREAKING_OPS) for code in model.op_codes)
        self._logs_of_one_plus = list(_logs_of_one_plus(self.flow))
        self.loaded = BuiltinKernels(request.device).load(model, keep_tensors=True)
        self._values = sum(tensor.stored_size for op in model.all_ops() for tensor in model.tensors_of(op, op.outputs))
        self._macs = rough_macs(model)

    def cost(self, key: str, inputs: Tensors) -> float:
        """Estimates the cost of a call, in MACs."""
        work = (self._macs + _VALUE_COST * self._values) * self._growth(key, inputs)
        return work + CALL_COST + _OP_COST * len(self.goals.groups) + len(self.model.content) * self._has_state

    def is_too_large(self, key: str, inputs: Tensors) -> bool:
        return self.cost(key, inputs) > _MAX_CALL_COST or self._values * self._growth(key, inputs) > _MAX_VALUES

    def start_sequence(self) -> None:
        if self._has_state:
            self.loaded.reset()

    def run(self, key: str, inputs: Tensors, wanted: np.ndarray) -> tuple[Tensors, Reached]:
        """Makes one call, and returns its outputs and which of the `wanted` goals it reached. Raises ModelError."""
        link = self.links[key]
        try:
            outputs = link.invoke(self.loaded.invoke, inputs)
        except ModelError:
            self.loaded.reset()
            raise
        if not wanted.any():
            return outputs, Reached()
        return outputs, self.goals.reached(self.subgraph(key), functools.lru_cache(_CACHED_TENSORS)(self._read), wanted)

    def run_phases(self, key: str, phases: Phases, wanted: np.ndarray) -> Run:
        """Resets the state, and makes the calls of a draw, up to any that gives NaN. Raises ModelError."""
        self.start_sequence()
        wanted = wanted.copy()
        run, logs = Run(), [op for op in self._logs_of_one_plus if op.subgraph == self.subgraph(key)]
        for call, inputs in enumerate(inputs_by_call(phases)):
            outputs, reached = self.run(key, inputs, wanted)
            run.outputs.append(outputs)
            wanted[reached.goals] = False
            if reached.goals.size or reached.distances:
                run.reached.add(call, reached)
            sums = (self._read(op.subgraph, op.inputs[0]) for op in logs)
            run.has_cancelled = run.has_cancelled or any(np.any(np.abs(values - 1) < _CANCELLED) for values in sums)
            if _has_nan(outputs):
                break
        return run

    def subgraph(self, key: str) -> int:
        return self.model.entries[self.links[key].model_key].subgraph

    def uses(self, key: str) -> dict[str, InputUse]:
        """Returns what the model does with each input of a signature, by the reference's names."""
        link = self.links[key]
        indices = self.model.entries[link.model_key].inputs
        return {name: InputUse(is_closed=True) for name in link.reference.inputs} | {
            name: learn_input(self.flow, (self.subgraph(key), indices[spec.name]), name)
            for name, spec in link.inputs.items()
        }

    def filters(self, key: str) -> dict[str, np.ndarray]:
        """Returns the weights of each input's first dense layer, by the reference's names."""
        link = self.links[key]
        indices = self.model.entries[link.model_key].inputs
        found = {
            name: filters_of(self.flow, (self.subgraph(key), indices[spec.name])) for name, spec in link.inputs.items()
        }
        return {name: weights for name, weights in found.items() if weights is not None}

    def is_well_conditioned(self, key: str, phases: Phases, run: Run) -> bool:
        """Returns whether the outputs for an extreme draw are finite, and XNNPACK gives the same ones.

        Otherwise the draw is outside what the model was made for, and two correct implementations may differ on it.
        """
        floats = (value for outputs in run.outputs for value in outputs.values() if is_inexact(dtype_name(value)))
        if not all(np.isfinite(value).all() for value in floats):
            return False
        if self.is_calibrated or run.has_cancelled:
            return self.is_calibrated
        try:
            if self._has_state:
                self._xnnpack.reset()
            others = [self.links[key].invoke(self._xnnpack.invoke, inputs) for inputs in inputs_by_call(phases)]
        except ModelError:
            return False
        for name, first in run.outputs[0].items():
            values = [outputs[name] for outputs in run.outputs]
            scale = max(largest(finite_magnitude(value)) for value in values) if first.dtype.kind in "fc" else 0
            errors = (largest_error(value, other[name]) for value, other in zip(values, others, strict=True))
            if not all(error <= RELATIVE_TOLERANCE * scale for error in errors):
                return False
        return True

    def gave_nan(self, key: str, outputs: Tensors) -> bool:
        """Returns whether the last call gave NaN although nothing overflowed, as when a root has lost its clamp."""
        if not _has_nan(outputs):
            return False
        for op in self.model.ops(subgraph := self.subgraph(key)):
            for tensor in (tensor for tensor in self.model.tensors_of(op, op.outputs) if tensor.dtype == "float32"):
                with contextlib.suppress(ModelError):
                    if np.isinf(self._read(subgraph, tensor.index)).any():
                        return False
        return True

    @functools.cached_property
    def _xnnpack(self) -> LoadedModel:
        return Xnnpack(self._options).load(self.model)

    def _read(self, subgraph: int, index: int) -> np.ndarray:
        return as_real(self.loaded.tensor(subgraph, index), self.model.tensor(subgraph, index).spec())

    def _growth(self, key: str, inputs: Tensors) -> float:
        """Returns how many times larger the inputs are than in the file, which stores 1 for a dynamic dimension."""
        specs = self.links[key].inputs
        stored = {name: math.prod(size or 1 for size in spec.shape or ()) for name, spec in specs.items()}
        return max((inputs[name].size / size for name, size in stored.items()), default=1)


def _has_nan(outputs: Tensors) -> bool:
    return any(value.dtype.kind == "f" and np.isnan(value).any() for value in outputs.values())


def _logs_of_one_plus(flow: Dataflow) -> Iterator[Op]:
    """Yields each LOG of 1 + x. Converters write softplus and log1p that way, which is imprecise for a tiny x."""
    for op in (op for op in flow.model.all_ops() if op.code.name == "ADD"):
        logs = [read.op for read in flow.reads((op.subgraph, op.outputs[0])) if read.op.code.name == "LOG"]
        if logs and 1 in (flow.other_number(Read(op, position)) for position in (0, 1)):
            yield from logs
