"""Samples that a user recorded: which array is which tensor, and how many samples each holds."""

import bisect
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from tflite_testing._base.errors import RequestError
from tflite_testing._base.names import Side, check_names, matches
from tflite_testing._base.options import MAX_RECORDED_SAMPLES
from tflite_testing._base.parsing import tensor_name
from tflite_testing._base.tensors import Signature, Tensors, TensorSpec, dequantize, format_shape
from tflite_testing._inputs.array_files import ArrayReader, StoredArray, find_files, list_arrays
from tflite_testing._inputs.fit import fit_dtype
from tflite_testing._inputs.shapes import check_size, fits

# A saved failing sample keeps what led up to it under this prefix, and is otherwise ordinary input data.
REPLAY_PREFIX = "__replay__"
_HUGE_BATCH_BYTES = 16 << 20
# A lone sample cannot show that an output varies, and rows alone would hide the faults that need a longer axis.
_PARTS_OF_A_LONE_BATCH = 4

Batches = Literal["whole", "split", "rows"]


@dataclass(frozen=True, slots=True)
class _Block:
    """The samples of one array: `rows` along its leading axis, `together` at a time; or with None, itself."""

    array: StoredArray
    rows: int | None
    shape: tuple[int, ...]
    together: int = 1

    @property
    def count(self) -> int:
        return 1 if self.rows is None else math.ceil(self.rows / self.together)

    def read(self, reader: ArrayReader, index: int) -> np.ndarray:
        if self.rows is None:
            return reader.read(self.array).reshape(self.shape)
        values = reader.read(self.array, range(self.rows)[index * self.together :][: self.together])
        return values if self.together > 1 else values.reshape(self.shape)


@dataclass
class _Series:
    """Every sample of one tensor."""

    spec: TensorSpec
    blocks: list[_Block] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    count: int = 0
    reader: ArrayReader = field(default_factory=ArrayReader)

    def add(self, block: _Block) -> None:
        self.blocks.append(block)
        self.starts.append(self.count)
        self.count += block.count

    def read(self, index: int, flag: str) -> np.ndarray:
        position = bisect.bisect_right(self.starts, index) - 1
        block = self.blocks[position]
        values = block.read(self.reader, index - self.starts[position])
        if self.spec.quantization is not None and values.dtype.name == self.spec.code_dtype:
            return dequantize(values, self.spec.quantization)  # Codes, as an app would hand them over.
        return fit_dtype(values, self.spec.dtype, f"{flag}: {block.array.describe()}")


class Recorded:
    """The arrays of some files, matched to the inputs or the outputs of some signatures."""

    def __init__(
        self, paths: Iterable[Path], signatures: Iterable[Signature], side: Side, flag: str, batches: Batches = "whole"
    ) -> None:
        """`batches` says how to read an array that fits a dynamic first axis. One too large to hold goes by rows."""
        self._flag = flag
        self._side = side
        self._signatures = list(signatures)
        self._series: dict[str, dict[str, _Series]] = {signature.key: {} for signature in self._signatures}
        found = []
        for path in find_files(paths, flag):
            arrays = [array for array in list_arrays(path, flag) if not array.name.startswith(REPLAY_PREFIX)]
            found += [(array, *target) for array in arrays for target in self._find_targets(array, len(arrays) == 1)]
        self._together = 1 if batches == "rows" else self._rows_in_a_sample(found, batches == "split")
        self.note: str | None = None
        for array, key, spec in found:
            self._series[key].setdefault(spec.name, _Series(spec)).add(self._block(array, spec))
        if not any(series.count for by_name in self._series.values() for series in by_name.values()):
            raise RequestError(f"{flag} holds no sample. Save at least one, keyed by the model's names.")

    def names(self, key: str) -> list[str]:
        return list(self._series[key])

    def count(self, key: str, may_be_single: Iterable[str] = ()) -> int:
        """The number of samples of a signature. A tensor in `may_be_single` may have one sample for them all."""
        counts = {name: series.count for name, series in self._series[key].items()}
        most = max(counts.values(), default=0)
        if any(count != most and (count != 1 or name not in may_be_single) for name, count in counts.items()):
            listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
            raise RequestError(f"{self._flag} holds unequal numbers of samples: {listed}. Give as many of each.")
        if most > MAX_RECORDED_SAMPLES:
            raise RequestError(
                f"{self._flag} holds {most:,} samples, and the limit is {MAX_RECORDED_SAMPLES:,}. Give fewer."
            )
        return most

    def require(self, signature: Signature, excused: Iterable[str], advice: str) -> None:
        missing = [
            name for name in getattr(signature, self._side) if name not in (*self.names(signature.key), *excused)
        ]
        if missing:
            raise RequestError(f"{self._flag} has no array for {', '.join(missing)} of {signature.key}. {advice}")

    def get(self, key: str, index: int, only: str | None = None) -> Tensors:
        wanted = {name: series for name, series in self._series[key].items() if only in (None, name)}
        return {name: series.read(min(index, series.count - 1), self._flag) for name, series in wanted.items()}

    def _find_targets(self, array: StoredArray, alone: bool) -> list[tuple[str, TensorSpec]]:
        name = tensor_name(array.name)
        candidates = [name]
        if array.member is None:  # signature/x.npy, x.npy, x_007.npy or x/007.npy.
            folder = array.path.parent.name
            candidates = [f"{folder}/{name}", name, re.sub(r"[-_. ]?\d+$", "", name), folder]
        for candidate in candidates:
            if found := matches(candidate, self._signatures, self._side):
                return found
        everything = [(key.key, spec) for key in self._signatures for spec in getattr(key, self._side).values()]
        unnamed = array.member is None or name == "arr_0"
        if not (alone and unnamed and len({spec.name for _, spec in everything}) == 1):
            check_names([name], self._signatures, self._side, f"{self._flag}: {array.describe()}")
        return everything

    def _block(self, array: StoredArray, spec: TensorSpec) -> _Block:
        """Reads the array as one sample, as a stack of samples, or as a batch for a model that takes one at a time."""
        where, shape = f"{self._flag}: {array.describe()}", array.shape
        if spec.shape is None:
            raise RequestError(
                f"{where} is ambiguous: the model does not say the rank of {spec.name}, so a leading axis of samples "
                "cannot be told from its own. Give input_layer_shape."
            )
        readings = [_Block(array, None, shape)]
        if shape:
            readings += [_Block(array, shape[0], shape[1:]), _Block(array, shape[0], (1, *shape[1:]))]
        readings.append(_Block(array, None, (1, *shape)))
        possible = [block for block in readings if fits(block.shape, spec)]
        if not possible:
            raise RequestError(
                f"{where} has shape {format_shape(shape)}, and {spec.name} is {spec.describe()}. "
                "Save one sample, or several stacked along a new first axis."
            )
        block = possible[0]
        if block is readings[0] and shape and spec.shape[0] is None and shape[0] > 1:
            reading = "one sample, whose first axis is the model's own"
            if self._together is not None:
                block = _Block(array, shape[0], (self._together, *shape[1:]), self._together)
                reading = f"{block.count} samples of {self._together} along its first axis"
            self.note = self.note or (
                f"{where} is ambiguous at shape {format_shape(shape)}, since {spec.name} is {spec.describe()}. "
                f"It was read as {reading}. To leave no doubt, stack whole samples along a new first axis."
            )
        check_size(block.shape, array.dtype.itemsize, where)
        return block

    def _rows_in_a_sample(self, found: list[tuple[StoredArray, str, TensorSpec]], may_split: bool) -> int | None:
        """None keeps each array whole. Only a first axis that every input and output leaves open can be a batch."""
        batched = {
            signature.key
            for signature in self._signatures
            if all(
                spec.shape and spec.shape[0] is None
                for spec in (*signature.inputs.values(), *signature.outputs.values())
            )
        }
        batches = [array for array, key, spec in found if key in batched and fits(array.shape, spec)]
        if any(math.prod(array.shape) * array.dtype.itemsize > _HUGE_BATCH_BYTES for array in batches):
            return 1
        lone = len(batches) == len(found) == len({(key, spec.name) for _, key, spec in found})
        lengths = {array.shape[0] for array in batches}
        if may_split and lone and len(lengths) == 1 and min(lengths) >= 2 * _PARTS_OF_A_LONE_BATCH:
            return min(lengths) // _PARTS_OF_A_LONE_BATCH
        return None
