"""Measures the noise that each op of a quantized model adds, and adds any choice of it to the reference's run."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

import numpy as np

from tflite_testing._core.results import LayerError
from tflite_testing._diagnose.case import CannotTell, Part
from tflite_testing._diagnose.distance import BEYOND_ROUNDING, ROUND_OFF, decibels, noise_ratio
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._frameworks.protocol import Edge
from tflite_testing._tflite.flatbuffer import Op, OpCode

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")

INPUT = -1

_NAME_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Noise:
    """What one op adds: the error of its weights and kernel, and then the rounding of its output.

    `own_error` is measured against what the reference makes of the op's own inputs; the other two, against its own run.
    A quantized input has a made-up op, whose index is INPUT.
    """

    op: Op
    tensor: int
    edge: Edge
    kernel_error: np.ndarray
    own_error: float
    error_in: float
    error_out: float


class Simulation:
    def __init__(self, pairing: Pairing, parts: Mapping[str, Part]) -> None:
        self._pairing = pairing
        self._trace, self._model = pairing.trace, pairing.model
        self._readers = functools.cache(self._find_readers)
        self.error_by_layer: list[LayerError] = []
        self.noises = list(self._input_noises())
        self.noises += [noise for op, tensor in pairing.results() if (noise := self._measure(op, tensor))]
        self.quality = OutputQuality(pairing, parts)

    def decibels(self, noises: Iterable[Noise], in_float: Set[int] = frozenset(), clips: bool = True) -> float:
        """The outputs' quality under these noises, less what goes when the ops of these indices are left in float."""
        by_edge: dict[Edge, list[Noise]] = {}
        for noise in noises:
            by_edge.setdefault(noise.edge, []).append(noise)
        distortions = {
            edge: functools.partial(self._distort, group, in_float, clips) for edge, group in by_edge.items()
        }
        return self.quality.decibels(self._trace.replay(self.quality.edges, distortions=distortions))

    def rounding_decibels(self, noise: Noise) -> float:
        """The outputs' quality if the op were exact but for the rounding of its output."""
        rounded = self._rounded(noise.tensor, self._trace.arrays[noise.edge])
        return self.quality.decibels(self._trace.replay(self.quality.edges, {noise.edge: rounded}))

    def clipping_decibels(self, noise: Noise) -> float:
        """The same if it were exact but for the clipping of its output to its range."""
        clipped = np.clip(self._trace.arrays[noise.edge], *self._model.tensors[noise.tensor].spec().real_range())
        return self.quality.decibels(self._trace.replay(self.quality.edges, {noise.edge: clipped}))

    def typical_error(self, noise: Noise) -> float:
        """A cheap hint of the harm that a noise does."""
        clean = self._trace.arrays[noise.edge]
        with np.errstate(all="ignore"):
            return float(np.median(np.nan_to_num(np.abs(self._distort([noise], set(), True, clean) / clean - 1))))

    def handlers(self, noise: Noise) -> set[int]:
        """The ops to leave in float to be rid of a noise: a tensor is quantized while its maker or a reader is."""
        return {noise.op.index, *self._readers(noise.tensor)}

    def _input_noises(self) -> Iterator[Noise]:
        for name, tensor in self._model.inputs.items():
            edge = self._pairing.edges.get(tensor)
            if edge and self._model.quantization(tensor) and self._trace.arrays[edge].dtype.kind == "f":
                error = noise_ratio(self._pairing.values[tensor], self._trace.arrays[edge])
                op = Op(self._model.subgraph, INPUT, OpCode("INPUT", None, 1), (), (tensor,), name)
                yield Noise(op, tensor, edge, np.empty(0), error, 0.0, error)

    def _measure(self, op: Op, tensor: int) -> Noise | None:
        pairing, value, clean = self._pairing, self._pairing.values[tensor], self._trace.arrays
        paired = self._find_counterpart(op, tensor)
        if paired is None:
            return None  # Its noise counts with the next op that has a counterpart.
        edge, recomputed = paired
        inputs = pairing.lead_up(op)[0]
        error_in = max((noise_ratio(pairing.values[t], clean[pairing.edges[t]]) for t in inputs), default=0.0)
        error_out, own_error = noise_ratio(value, clean[edge]), noise_ratio(value, recomputed)
        pairing.edges[tensor] = edge
        if op.code.name not in CONVERSIONS:
            self.error_by_layer.append(LayerError(op.index, op.code.name, pairing.layer(op, edge), error_out))
        if value.dtype.kind != "f" or (own_error <= ROUND_OFF and not self._rounds_anew(op, tensor)):
            return None
        value, rounded = value.ravel(), self._rounded(tensor, recomputed).ravel()
        with np.errstate(invalid="ignore"):
            kernel_error = np.where(np.isfinite(rounded), value - rounded, 0)
        return Noise(op, tensor, edge, kernel_error, own_error, error_in, error_out)

    def _find_counterpart(self, op: Op, tensor: int) -> tuple[Edge, np.ndarray] | None:
        """Compares with what the reference computes from the op's own inputs, since those may be spoilt already."""
        pairing = self._pairing
        candidates = list(dict.fromkeys([*pairing.candidates(op, tensor), *pairing.nearest(tensor)[:1]]))
        recomputed = self._trace.replay(candidates, pairing.pins(op)) or {}
        errors = {
            edge: noise_ratio(pairing.values[tensor], self._rounded(tensor, array))
            for edge, array in recomputed.items()
            if array.size == pairing.values[tensor].size
        }
        if not errors:
            return None
        edge = min(errors, key=errors.__getitem__)
        namesakes = pairing.namesakes(op, tensor)
        resembles = errors[edge] <= BEYOND_ROUNDING or tensor in pairing.output_edges
        named = max(errors.keys() & namesakes, default=None)
        # A faulty op may be nearest to its own input, or to an earlier one of the steps that were fused into it.
        too_early = edge in namesakes or edge in pairing.edges.values()
        if named and (too_early or not resembles or errors[named] <= _NAME_ALLOWANCE * errors[edge]):
            return named, recomputed[named]
        return (edge, recomputed[edge]) if resembles else None

    def _rounds_anew(self, op: Op, tensor: int) -> bool:
        """False for an op that only moves codes about, such as a transpose."""
        quantization = self._model.quantization(tensor)
        return quantization is not None and quantization not in map(self._model.quantization, self._model.operands(op))

    def _rounded(self, tensor: int, value: np.ndarray) -> np.ndarray:
        return self._model.real(tensor, self._model.stored(tensor, value))

    def _distort(self, noises: list[Noise], in_float: Set[int], clips: bool, value: np.ndarray) -> np.ndarray:
        for noise in noises:
            if noise.op.index not in in_float and noise.kernel_error.size == value.size:
                value = value + noise.kernel_error.reshape(value.shape)
            if not clips and (grid := self._model.quantization(noise.tensor)):
                value = np.rint(value / np.float32(grid.scale)) * np.float32(grid.scale)
            elif not in_float or not in_float >= self.handlers(noise):
                value = self._rounded(noise.tensor, value)
        return value

    def _find_readers(self, tensor: int) -> frozenset[int]:
        """The ops that read a quantized tensor, also after its codes have been moved about or rescaled."""
        if self._model.quantization(tensor) is None:
            return frozenset()
        readers = set()
        for op in self._model.ops:
            if tensor in op.inputs:
                readers.add(op.index)
                for output in op.outputs:
                    if op.code.name == "QUANTIZE" or not self._rounds_anew(op, output):
                        readers |= self._readers(output)
        return frozenset(readers)


class OutputQuality:
    """An index, such as a class, is too coarse to rank by, so the scores that it was taken from stand for it."""

    def __init__(self, pairing: Pairing, parts: Mapping[str, Part]) -> None:
        self._trace = pairing.trace
        actual = {
            edge: pairing.values[one] for one, edge in pairing.edges.items() if pairing.values[one].dtype.kind == "f"
        }
        self._parts = {
            scores: parts.get(name, Part()) if scores == edge else Part()
            for name, tensor in pairing.model.outputs.items()
            for edge in [pairing.output_edges[tensor]]
            for scores in self._scores(edge, actual)
        }
        if not self._parts:
            raise CannotTell("the wrong outputs come from no float tensor that both models have")
        self.edges = list(self._parts)
        self.actual_db = self.decibels(actual)

    def decibels(self, values: Mapping[Edge, np.ndarray] | None) -> float:
        """None stands for noise that the reference rejects, as when it puts an index out of range."""
        if values is None:
            return -np.inf
        return min(
            decibels(part.noise_ratio(values[edge], self._trace.arrays[edge])) for edge, part in self._parts.items()
        )

    def _scores(self, edge: Edge, floats: Mapping[Edge, np.ndarray]) -> list[Edge]:
        found, pending = set(), {edge}
        while pending:
            edge = max(pending)
            pending.remove(edge)
            if edge in floats:
                found.add(edge)
            else:
                pending |= self._trace.arrays.keys() & self._trace.graph.nodes[edge.node].inputs
        return sorted(found)
