"""Finds the checkpoint's original of each of a graph's weights, by their values, since names do not survive."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._audit.rotations import find_rotations, rotated
from tflite_testing._compare.thresholds import CONSTANT_LSB, CONSTANT_ROUND_OFF
from tflite_testing._core.tensors import numpy_dtype
from tflite_testing._tflite.constants import Constant, read_constant, read_in_parts, rounded_constants, storage_key
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.packing import DeferredWeights

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SAMPLE_ROWS = 4
_MIN_SIMILARITY = 0.5  # The cosine is above 0.7 for weights of two bits, and near 0 for unrelated ones.
_MIN_CLOSE_FRACTION = 0.9  # A quantizer may clip the other values.
_PART_SIZE = 2**20


@dataclass(frozen=True)
class Original:
    """The `matrices` of the checkpoint, by module, that make up one constant. Several are fused, one below the other.

    `rotation` is the size of the Hadamard matrix that the quantizer has applied, or 0. With `is_close`, the constant's
    first rows are within rounding of these.
    """

    matrices: dict[str, np.ndarray]
    rotation: int
    is_close: bool

    def in_float32(self) -> DeferredWeights:
        def parts() -> Iterator[np.ndarray]:
            for matrix in self.matrices.values():
                for part in np.array_split(matrix, math.ceil(matrix.size / _PART_SIZE)):
                    yield rotated(part.astype(np.float32), self.rotation) if self.rotation else part

        widths = [matrix.shape[1] for matrix in self.matrices.values()]
        return DeferredWeights((sum(map(len, self.matrices.values())), widths[0]), parts)


class CheckpointMatrices:
    """The matrices in a checkpoint's .safetensors files, which are mapped and not loaded."""

    def __init__(self, folder: Path) -> None:
        self._by_width: dict[int, list[tuple[str, np.ndarray]]] = defaultdict(list)
        self._samples: dict[int, np.ndarray] = {}
        for path in sorted(folder.glob("*.safetensors")):
            for name, matrix in _matrices(path):
                self._by_width[matrix.shape[1]].append((name.removesuffix(".weight"), matrix))
                self._by_width[len(matrix)].append((name.removesuffix(".weight"), matrix.T))  # As GPT-2 stores it.

    def __bool__(self) -> bool:
        return bool(self._by_width)

    def of_model(self, model: Flatbuffer) -> dict[Any, Original | None]:
        """Returns the original of each matrix of weights and each rounded constant, by its `storage_key`."""
        rotations, found = find_rotations(model), {}
        for subgraph in range(model.subgraph_count):
            rounded, constants = rounded_constants(model, subgraph), model.constants(subgraph)
            for op in (op for op in model.ops(subgraph) if op not in rotations.ops):
                if op.outputs and op.outputs[0] in rounded:  # It only unpacks a constant for another op.
                    continue
                weights = op.inputs[1:2] if op.code.name in ("EMBEDDING_LOOKUP", "FULLY_CONNECTED") else ()
                for index in (index for index in op.inputs if index in rounded or index in weights):
                    tensor = rounded.get(index) or constants.get(index)
                    if tensor and (key := storage_key(model, subgraph, tensor)) not in found:
                        found[key] = self._find(model, op, tensor, rotations.sizes.get(op, 0))
        return found

    def _find(self, model: Flatbuffer, op: Op, tensor: Tensor, rotation: int) -> Original | None:
        rows, width = tensor.stored_shape if len(tensor.shape) == 2 else (0, 0)
        if rows < _SAMPLE_ROWS or width not in self._by_width:
            return None
        constant, size = next(read_in_parts(model, op.subgraph, tensor)), _SAMPLE_ROWS * width
        matrices, start, is_close = {}, 0, True
        while start < rows:
            if constant.values.size < start * width + size:
                constant = read_constant(model, op.subgraph, tensor)
            values, step = _sample(constant, start * width, size)
            unrotated = rotated(values, rotation) if rotation else values  # The rotation is its own inverse.
            similarities = self._first_rows(width) @ _normalized(unrotated) if len(values) == size else np.zeros(1)
            name, matrix = self._by_width[width][int(similarities.argmax())]
            if not similarities.max() >= _MIN_SIMILARITY or name in matrices:
                return None
            original = matrix[:_SAMPLE_ROWS].astype(np.float32).ravel()
            original = rotated(original, rotation) if rotation else original
            allowed = CONSTANT_LSB * step + CONSTANT_ROUND_OFF * np.abs(original)
            is_close &= bool(np.mean(np.abs(values - original) <= allowed) >= _MIN_CLOSE_FRACTION)
            matrices[name], start = matrix, start + len(matrix)
        return Original(matrices, rotation, is_close) if start == rows else None

    def _first_rows(self, width: int) -> np.ndarray:
        if width not in self._samples:
            firsts = (matrix[:_SAMPLE_ROWS].astype(np.float32).ravel() for _, matrix in self._by_width[width])
            self._samples[width] = np.stack(list(map(_normalized, firsts)))
        return self._samples[width]


def _matrices(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the float matrices of a .safetensors file. A damaged one is no part of the model, which has loaded."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    with contextlib.suppress(ValueError, KeyError):
        for name, entry in json.loads(content[8:start].tobytes()).items():
            shape = entry.get("shape", ()) if name != "__metadata__" else ()
            if len(shape) == 2 and min(shape) >= _SAMPLE_ROWS and entry["dtype"] in _DTYPES:
                data = np.asarray(content[start:][slice(*entry["data_offsets"])])
                yield name, data.view(numpy_dtype(_DTYPES[entry["dtype"]])).reshape(shape)


def _sample(constant: Constant, start: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `size` consecutive values of a constant, and the LSB of each."""
    steps = np.broadcast_to(constant.step, constant.values.shape)
    return constant.values.flat[start : start + size], steps.flat[start : start + size]


def _normalized(values: np.ndarray) -> np.ndarray:
    return values / (np.linalg.norm(values) or 1)
