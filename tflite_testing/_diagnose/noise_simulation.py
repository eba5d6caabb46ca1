"""Measures the noise that each op of a quantized model adds, and replays the reference with any subset of it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

import numpy as np

from tflite_testing._core.results import LayerError
from tflite_testing._diagnose.case import CannotTell, FailingElements
from tflite_testing._diagnose.distance import BEYOND_ROUNDING, ROUND_OFF, decibels, noise_ratio
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._frameworks.protocol import Edge
from tflite_testing._tflite.flatbuffer import Op, OpCode

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
INPUT = -1  # The index of the placeholder op that stands for the rounding of a quantized input.
_NAME_ALLOWANCE = 1.25  # A counterpart that matches by name wins with up to this many times the smallest error.


@dataclass(frozen=True)
class Noise:
    """The noise that one op adds: the error of its weights and kernel, followed by the rounding of its output.

    The last three fields are noise ratios. `own_error` compares the op's output with what the reference computes from
    the same inputs. `error_in` and `error_out` compare its inputs and its output with the reference's unchanged run.
    """

    op: Op
    tensor: int
    edge: Edge
    kernel_error: np.ndarray
    own_error: float
    error_in: float
    error_out: float


class Simulation:
    """Estimates the SQNR of the wrong outputs under a chosen subset of the model's quantization `noises`."""

    def __init__(self, pairing: Pairing, failing_elements: Mapping[str, FailingElements]) -> None:
        self._pairing = pairing
        self._trace, self._model = pairing.trace, pairing.model
        self._readers = functools.cache(self._find_readers)
        self.error_by_layer: list[LayerError] = []
        self.noises = list(self._input_noises())
        self.noises += [noise for op, tensor in pairing.results() if (noise := self._measure(op, tensor))]
        self.quality = OutputQuality(pairing, failing_elements)

    def sqnr_db(self, noises: Iterable[Noise], in_float: Set[int] = frozenset(), clips: bool = True) -> float:
        """Returns the output SQNR when the reference is replayed with these noises.

        Noise that would go away if the ops with the indices `in_float` stayed in float is left out. With `clips`
        false, tensors are rounded but not clipped to their ranges.
        """
        by_edge: dict[Edge, list[Noise]] = {}
        for noise in noises:
            by_edge.setdefault(noise.edge, []).append(noise)
        distortions = {
            edge: functools.partial(self._distort, group, in_float, clips) for edge, group in by_edge.items()
        }
        return self.quality.sqnr_db(self._trace.replay(self.quality.edges, distortions=distortions))

    def rounding_sqnr_db(self, noise: Noise) -> float:
        """Returns the output SQNR if the only error were the rounding and clipping of this op's output."""
        rounded = self._rounded(noise.tensor, self._trace.arrays[noise.edge])
        return self.quality.sqnr_db(self._trace.replay(self.quality.edges, {noise.edge: rounded}))

    def clipping_sqnr_db(self, noise: Noise) -> float:
        """Returns the output SQNR if the only error were the clipping of this op's output to its range."""
        clipped = np.clip(self._trace.arrays[noise.edge], *self._model.tensors[noise.tensor].spec().real_range())
        return self.quality.sqnr_db(self._trace.replay(self.quality.edges, {noise.edge: clipped}))

    def typical_error(self, noise: Noise) -> float:
        """Returns the median relative error that a noise causes in its own tensor, as a cheap hint of its harm."""
        clean = self._trace.arrays[noise.edge]
        with np.errstate(all="ignore"):
            noisy = self._distort([noise], set(), True, clean)
            return float(np.median(np.nan_to_num(np.abs(noisy / clean - 1))))

    def ops_to_unquantize(self, noise: Noise) -> set[int]:
        """Returns the indices of the ops to leave in float to remove a noise: its op, and its tensor's readers."""
        return {noise.op.index, *self._readers(noise.tensor)}

    def _input_noises(self) -> Iterator[Noise]:
        for name, tensor in self._model.inputs.items():
            edge = self._pairing.counterparts.get(tensor)
            if edge and self._model.quantization(tensor) and self._trace.arrays[edge].dtype.kind == "f":
                error = noise_ratio(self._pairing.values[tensor], self._trace.arrays[edge])
                op = Op(self._model.subgraph, INPUT, OpCode("INPUT", None, 1), (), (tensor,), name)
                yield Noise(op, tensor, edge, np.empty(0), error, 0.0, error)

    def _measure(self, op: Op, tensor: int) -> Noise | None:
        """Pairs an op's output, and returns the op's noise. Returns None if there is no counterpart or no noise."""
        pairing, clean = self._pairing, self._trace.arrays
        paired = self._find_counterpart(op, tensor)
        if paired is None:
            return None  # Its noise counts with the next op that has a counterpart.
        edge, recomputed = paired
        value, operands = (
            pairing.value_for(tensor, edge),
            {operand: pairing.counterparts[operand] for operand in pairing.paired_inputs(op)},
        )
        input_errors = [noise_ratio(pairing.value_for(*pair), clean[pair[1]]) for pair in operands.items()]
        error_out, own_error = noise_ratio(value, clean[edge]), noise_ratio(value, recomputed)
        pairing.counterparts[tensor] = edge
        if op.code.name not in CONVERSIONS:
            self.error_by_layer.append(LayerError(op.index, op.code.name, pairing.layer(op, edge), error_out))
        if value.dtype.kind != "f" or (own_error <= ROUND_OFF and not self._requantizes(op, tensor)):
            return None
        value, rounded = value.ravel(), self._rounded(tensor, recomputed).ravel()
        with np.errstate(invalid="ignore"):
            kernel_error = np.where(np.isfinite(rounded), value - rounded, 0)
        return Noise(op, tensor, edge, kernel_error, own_error, max(input_errors, default=0.0), error_out)

    def _find_counterpart(self, op: Op, tensor: int) -> tuple[Edge, np.ndarray] | None:
        """Returns the counterpart of an op's output, and the value that the reference computes for it.

        The reference is given the op's own inputs, since those may be degraded already.
        """
        pairing = self._pairing
        candidates = list(dict.fromkeys([*pairing.candidates(op, tensor), *pairing.nearest(tensor)[:1]]))
        recomputed = self._trace.replay(candidates, pairing.pins(op)) or {}
        errors = {
            edge: noise_ratio(pairing.value_for(tensor, edge), self._rounded(tensor, array))
            for edge, array in recomputed.items()
            if array.size == pairing.values[tensor].size
        }
        if not errors:
            return None
        edge = min(errors, key=errors.__getitem__)
        name_matches = pairing.name_matches(op, tensor)
        resembles = errors[edge] <= BEYOND_ROUNDING or tensor in pairing.output_edges
        named = max(errors.keys() & name_matches, default=None)
        # A wrong op's output may be closest to its own input, or to an earlier one of the nodes fused into it.
        too_early = edge in name_matches or edge in pairing.counterparts.values()
        if named and (too_early or not resembles or errors[named] <= _NAME_ALLOWANCE * errors[edge]):
            return named, recomputed[named]
        return (edge, recomputed[edge]) if resembles else None

    def _requantizes(self, op: Op, tensor: int) -> bool:
        """Returns whether the op's output is quantized differently from all its inputs, unlike a transpose's."""
        quantization = self._model.quantization(tensor)
        return quantization is not None and quantization not in map(self._model.quantization, self._model.operands(op))

    def _rounded(self, tensor: int, value: np.ndarray) -> np.ndarray:
        """Quantizes `value` with the tensor's parameters, and dequantizes it again."""
        return self._model.as_real(tensor, self._model.as_stored(tensor, value))

    def _distort(self, noises: list[Noise], in_float: Set[int], clips: bool, value: np.ndarray) -> np.ndarray:
        """Adds the noises to a value of the reference. `in_float` and `clips` are as for `sqnr_db`."""
        for noise in noises:
            if noise.op.index not in in_float and noise.kernel_error.size == value.size:
                value = value + noise.kernel_error.reshape(value.shape)
            if not clips and (quantization := self._model.quantization(noise.tensor)):
                value = np.rint(value / np.float32(quantization.scale)) * np.float32(quantization.scale)
            elif not in_float or not in_float >= self.ops_to_unquantize(noise):
                value = self._rounded(noise.tensor, value)
        return value

    def _find_readers(self, tensor: int) -> frozenset[int]:
        """Returns the ops that read a quantized tensor, directly or through ops that only move or rescale it."""
        if self._model.quantization(tensor) is None:
            return frozenset()
        readers = set()
        for op in self._model.ops:
            if tensor in op.inputs:
                readers.add(op.index)
                for output in op.outputs:
                    if op.code.name == "QUANTIZE" or not self._requantizes(op, output):
                        readers |= self._readers(output)
        return frozenset(readers)


class OutputQuality:
    """Measures the SQNR of the wrong outputs, over the elements that failed. `actual_db` is the model's own SQNR.

    An index, such as a predicted class, is too coarse to rank ops by, so the scores behind it are measured instead.
    """

    def __init__(self, pairing: Pairing, failing_elements: Mapping[str, FailingElements]) -> None:
        self._trace = pairing.trace
        actual = {
            edge: pairing.value_for(tensor, edge)
            for tensor, edge in pairing.counterparts.items()
            if pairing.values[tensor].dtype.kind == "f"
        }
        self._elements: dict[Edge, FailingElements] = {}
        for name, tensor in pairing.model.outputs.items():
            output = pairing.output_edges[tensor]
            for edge in self._nearest_floats(output, actual):
                self._elements[edge] = (
                    failing_elements.get(name, FailingElements()) if edge == output else FailingElements()
                )
        if not self._elements:
            raise CannotTell("the wrong outputs do not depend on any float tensor that both models have")
        self.edges = list(self._elements)
        self.actual_db = self.sqnr_db(actual)

    def sqnr_db(self, values: Mapping[Edge, np.ndarray] | None) -> float:
        """Returns the lowest SQNR among the measured tensors in `values`.

        Returns -inf for None, which means that the reference rejected the noise, as when it puts an index out of range.
        """
        if values is None:
            return -np.inf
        return min(
            decibels(elements.noise_ratio(values[edge], self._trace.arrays[edge]))
            for edge, elements in self._elements.items()
        )

    def _nearest_floats(self, edge: Edge, floats: Mapping[Edge, np.ndarray]) -> list[Edge]:
        """Returns `edge` if it is among `floats`, and otherwise the nearest tensors upstream of it that are."""
        found, pending = set(), {edge}
        while pending:
            edge = max(pending)
            pending.remove(edge)
            if edge in floats:
                found.add(edge)
            else:
                pending |= self._trace.arrays.keys() & self._trace.graph.nodes[edge.node].inputs
        return sorted(found)
