"""Runs single calls of a model on LiteRT, and says what they reach, what they cost, and whether they are sound."""

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np

from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import finite_magnitude, largest, largest_error
from tflite_testing._core.binding import Link
from tflite_testing._core.errors import ModelError
from tflite_testing._core.tensors import Tensors, as_real, dtype_name, is_inexact
from tflite_testing._devices.host.devices import BuiltinKernels, Xnnpack
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._inputs.learning import InputUse, learn_input
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.goals import Goals, Reached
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
_MAX_CALL_COST, _MAX_VALUES = 5e10, 1.5e8  # No larger call is made here, since it keeps all its tensors.
_CANCELLED = 1e-3  # Below this, 1 + x keeps too few of the digits of x for the float tolerance.


class Probe:
    """The model on builtin kernels, with all its tensors kept. A model with only quantized weights runs in float."""

    def __init__(self, model: Flatbuffer, links: dict[str, Link], request: ReferenceRequest) -> None:
        numerics = (output for outputs in output_numerics(model).values() for output in outputs.values())
        self.is_calibrated = any(output.calibrated for output in numerics)
        if is_rounded(model) and not self.is_calibrated:
            with contextlib.suppress(Unauditable):
                model, links = pack_used(in_float(model)), {key: link.in_float() for key, link in links.items()}
        self.model, self.links, self.flow, self._options = model, links, Dataflow(model), request.device
        self.goals, self._has_state = Goals(self.flow), keeps_state(model)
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

    def run(self, key: str, inputs: Tensors) -> tuple[Tensors, Reached]:
        """Makes one call, and returns its outputs and what it has reached. Raises ModelError."""
        link = self.links[key]
        try:
            outputs = link.invoke(self.loaded.invoke, inputs)
        except ModelError:
            self.loaded.reset()
            raise
        return outputs, self.goals.reached(self.subgraph(key), functools.lru_cache(4)(self._read))

    def run_held(self, key: str, inputs: Tensors, rounds: int) -> tuple[Tensors, Reached]:
        """Resets the state, and makes calls with the same inputs. Returns the last outputs, and what all reached."""
        self.start_sequence()
        calls = [self.run(key, inputs) for _ in range(rounds)]
        outputs, last = calls[-1]
        return outputs, last if rounds == 1 else Reached(np.unique(np.concatenate([each.goals for _, each in calls])))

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

    def is_well_conditioned(self, key: str, inputs: Tensors, outputs: Tensors, rounds: int) -> bool:
        """Returns whether the outputs for an extreme draw are finite, and XNNPACK gives the same ones.

        Otherwise the draw is outside what the model was made for, and two correct implementations may differ on it.
        """
        floats = [value for value in outputs.values() if is_inexact(dtype_name(value))]
        if not all(np.isfinite(value).all() for value in floats):
            return False
        if self.is_calibrated:
            return True
        sums = (self._read(op.subgraph, op.inputs[0]) for op in self._logs_of_one_plus(self.subgraph(key)))
        if any(np.any(np.abs(values - 1) < _CANCELLED) for values in sums):
            return False
        try:
            if self._has_state:
                self._xnnpack.reset()
            *_, others = (self.links[key].invoke(self._xnnpack.invoke, inputs) for _ in range(rounds))
        except ModelError:
            return False
        return all(
            largest_error(value, others[name])
            <= (RELATIVE_TOLERANCE * largest(finite_magnitude(value)) if value.dtype.kind in "fc" else 0)
            for name, value in outputs.items()
        )

    def gave_nan(self, key: str, outputs: Tensors) -> bool:
        """Returns whether the last call gave NaN although nothing overflowed, as when a root has lost its clamp."""
        if not any(value.dtype.kind == "f" and np.isnan(value).any() for value in outputs.values()):
            return False
        for op in self.model.ops(subgraph := self.subgraph(key)):
            for tensor in (tensor for tensor in self.model.tensors_of(op, op.outputs) if tensor.dtype == "float32"):
                with contextlib.suppress(ModelError):
                    if np.isinf(self._read(subgraph, tensor.index)).any():
                        return False
        return True

    def _logs_of_one_plus(self, subgraph: int) -> Iterator[Op]:
        """Yields each LOG of 1 + x. Converters write softplus and log1p that way, which is imprecise for a tiny x."""
        for op in self.model.ops(subgraph):
            if op.code.name == "ADD" and 1 in (self.flow.other_number(Read(op, position)) for position in (0, 1)):
                reads = self.flow.reads((subgraph, op.outputs[0]))
                yield from (read.op for read in reads if (read.op.code.name, read.op.subgraph) == ("LOG", subgraph))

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
