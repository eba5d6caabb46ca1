"""Faults that are planted in one op of a converted model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from tflite_testing._tflite.flatbuffer import DTYPE_NAMES, Flatbuffer, schema

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_NO_ACTIVATION = schema.ActivationFunctionType.NONE


class Site:
    """One op of a model's first subgraph, open for editing."""

    def __init__(self, model: Any, index: int) -> None:
        self._model = model
        self._tensors = model.subgraphs[0].tensors
        self.op = model.subgraphs[0].operators[index]

    def tensor(self, position: int) -> Any:
        return self._tensors[self.op.inputs[position]]

    def constant(self, position: int) -> np.ndarray | None:
        if position >= len(self.op.inputs) or self.op.inputs[position] < 0:
            return None
        tensor = self.tensor(position)
        data = self._model.buffers[tensor.buffer].data
        return None if data is None else data.view(DTYPE_NAMES[tensor.type]).reshape(tensor.shape)

    def change_constant(self, position: int, change: Callable[[Any], Any]) -> None:
        """The op gets a copy of its own, since the converter lets ops share equal constants."""
        old = self.constant(position)
        assert old is not None
        buffer, tensor = schema.BufferT(), copy.copy(self.tensor(position))
        buffer.data = np.frombuffer(np.asarray(change(old), old.dtype).tobytes(), np.uint8)
        tensor.buffer = len(self._model.buffers)
        self.op.inputs = [len(self._tensors) if i == position else old for i, old in enumerate(self.op.inputs)]
        self._model.buffers.append(buffer)
        self._tensors.append(tensor)


@dataclass(frozen=True)
class Kind:
    """`fits` leaves out the ops in which the change would be none, such as a bias that is zero already."""

    name: str
    kernels: tuple[str, ...]
    change: Callable[[Site], None]
    fits: Callable[[Site], bool] = lambda _: True


def _swap_activation(site: Site) -> None:
    options = site.op.builtinOptions
    has_none = options.fusedActivationFunction == _NO_ACTIVATION
    options.fusedActivationFunction = schema.ActivationFunctionType.RELU if has_none else _NO_ACTIVATION


def _pad_one_side(paddings: np.ndarray) -> np.ndarray:
    return np.stack([paddings.sum(axis=1), np.zeros(len(paddings))], axis=1)


def _reduces_last_of_three(site: Site) -> bool:
    axes = site.constant(1)
    return len(site.tensor(0).shape) == 3 and axes is not None and axes.size == 1 and site.op.builtinOptions.keepDims


def _rescale(site: Site, factor: float) -> None:
    for position in (1, 2):  # The kernels insist that the bias's scale follows that of the weights.
        if site.constant(position) is not None:
            site.tensor(position).quantization.scale = site.tensor(position).quantization.scale * factor


SCALED_WEIGHT = Kind("weight x 1.01", _WEIGHTED, lambda site: site.change_constant(1, lambda weight: weight * 1.01))
DROPPED_BIAS = Kind(
    "dropped bias",
    _WEIGHTED,
    lambda site: site.change_constant(2, np.zeros_like),
    fits=lambda site: (bias := site.constant(2)) is not None and bool(bias.any()),
)
WRONG_ACTIVATION = Kind("wrong activation", (*_WEIGHTED, "ADD"), _swap_activation)
WRONG_PADDING = Kind("wrong padding", ("PAD", "MIRROR_PAD"), lambda site: site.change_constant(1, _pad_one_side))
WRONG_AXIS = Kind(
    "wrong axis", ("MEAN",), lambda site: site.change_constant(1, np.ones_like), fits=_reduces_last_of_three
)
CORRUPT_SCALE = Kind("quantization scale x 3", _WEIGHTED, lambda site: _rescale(site, 3))
SHIFTED_SCALE = Kind("quantization scale x 1.01", _WEIGHTED, lambda site: _rescale(site, 1.01))


def sites(model: Path | bytes, kind: Kind) -> list[int]:
    """The indices of the ops that can take this kind of fault."""
    flatbuffer = Flatbuffer.read(model)
    editable = schema.ModelT.InitFromObj(flatbuffer.root)
    return [
        op.index for op in flatbuffer.ops(0) if op.code.name in kind.kernels and kind.fits(Site(editable, op.index))
    ]


def plant(model: Path | bytes, kind: Kind, index: int) -> bytes:
    flatbuffer = Flatbuffer.read(model)
    editable = schema.ModelT.InitFromObj(flatbuffer.root)
    kind.change(Site(editable, index))
    builder = flatbuffers.Builder(len(flatbuffer.content) * 3 // 2)
    builder.Finish(editable.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
