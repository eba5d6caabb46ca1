"""Samples that a user recorded: which array is which tensor, and how many samples each holds."""

import bisect
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from tflite_testing._base.errors import RequestError
from tflite_testing._base.names import Side, check_names, matches
from tflite_testing._base.options import MAX_RECORDED_SAMPLES
from tflite_testing._base.parsing import tensor_name
from tflite_testing._base.tensors import Signature, Tensors, TensorSpec, dequantize, format_shape
from tflite_testing._inputs import pictures
from tflite_testing._inputs.array_files import ArrayReader, StoredArray, find_files, list_arrays
from tflite_testing._inputs.fit import fit_dtype
from tflite_testing._inputs.pictures import Layout, Picture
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
    is_batch: bool = False  # To its user each row is a sample, however many a call takes.

    @property
    def path(self) -> Path:
        return self.array.path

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
    blocks: list[_Block | Picture] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    count: int = 0
    reader: ArrayReader = field(default_factory=ArrayReader)

    def add(self, block: _Block | Picture) -> None:
        if self.blocks and type(block) is not type(self.blocks[0]):
            raise RequestError(f"{self.spec.name} has both pictures and arrays, such as {block.path}. Keep one kind.")
        self.blocks.append(block)
        self.starts.append(self.count)
        self.count += block.count

    def locate(self, index: int) -> tuple[_Block | Picture, int]:
        position = bisect.bisect_right(self.starts, index) - 1
        return self.blocks[position], index - self.starts[position]

    def read(self, index: int, flag: str) -> np.ndarray:
        block, index = self.locate(index)
        if isinstance(block, Picture):
            return block.pixels()
        values = block.read(self.reader, index)
        if self.spec.quantization is not None and values.dtype.name == self.spec.code_dtype:
            return dequantize(values, self.spec.quantization)  # Codes, as an app would hand them over.
        return fit_dtype(values, self.spec.dtype, f"{flag}: {block.array.describe()}")


class Recorded:
    """The arrays and pictures of some files, matched to the inputs or the outputs of some signatures.

    A picture comes as its pixels, which `Samples` scales. `left_out` names the arrays that are for nothing.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        signatures: Iterable[Signature],
        side: Side,
        flag: str,
        batches: Batches = "whole",
        labels: str | None = None,
    ) -> None:
        """`batches` says how to read an array that fits a dynamic first axis. One too large to hold goes by rows."""
        self._flag, self._side, self._signatures = flag, side, list(signatures)
        self._series: dict[str, dict[str, _Series]] = {signature.key: {} for signature in self._signatures}
        self._batched = {one.key for one in self._signatures if _has_dynamic_batch(one)}
        self.label_arrays: list[StoredArray] = []
        self.left_out: dict[str, None] = {}
        self.note: str | None = None
        if labels and matches(labels, self._signatures, side):
            raise RequestError(f"labels names {labels}, which is an input. Save the true answers under another name.")
        files = find_files(paths, flag, pictures.SUFFIXES if side == "inputs" else ())
        found = [one for path in files if not pictures.is_picture(path) for one in self._sort_arrays(path, labels)]
        self._together = 1 if batches == "rows" else self._rows_in_a_sample(found, batches == "split")
        for array, key, spec in found:
            self._series[key].setdefault(spec.name, _Series(spec)).add(self._block(array, key, spec))
        self._add_pictures([path for path in files if pictures.is_picture(path)])
        if not any(series.count for by_name in self._series.values() for series in by_name.values()):
            raise RequestError(f"{flag} holds no sample. Save at least one, keyed by the model's names.")

    def names(self, key: str) -> list[str]:
        return list(self._series[key])

    def pictures(self, key: str) -> dict[str, Layout]:
        firsts = {name: series.blocks[0] for name, series in self._series[key].items()}
        return {name: block.layout for name, block in firsts.items() if isinstance(block, Picture)}

    def files(self, key: str) -> list[tuple[Path, int]]:
        """Those that the samples come from, each with how many it holds."""
        return [(block.path, block.count) for block in self._leading(key).blocks]

    def origin(self, key: str, index: int) -> tuple[str, int | None]:
        """A sample's file, and its row if the file has several."""
        block, row = self._leading(key).locate(index)
        return str(block.path), None if block.count == 1 else row

    def count_rows(self, key: str) -> int:
        """The number of samples as the user counts them."""
        blocks = self._leading(key).blocks
        return sum(one.array.shape[0] if isinstance(one, _Block) and one.is_batch else one.count for one in blocks)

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
            others = f" It has {', '.join(self.left_out)}, which the model lacks." if self.left_out else ""
            raise RequestError(
                f"{self._flag} has no array for {', '.join(missing)} of {signature.key}.{others} {advice}"
            )

    def get(self, key: str, index: int, only: str | None = None) -> Tensors:
        wanted = {name: series for name, series in self._series[key].items() if only in (None, name)}
        return {name: series.read(min(index, series.count - 1), self._flag) for name, series in wanted.items()}

    def _leading(self, key: str) -> _Series:
        return max(self._series[key].values(), key=lambda series: (series.count, isinstance(series.blocks[0], Picture)))

    def _sort_arrays(self, path: Path, labels: str | None) -> list[tuple[StoredArray, str, TensorSpec]]:
        """Those of one file, each with a tensor that it is for."""
        arrays = [array for array in list_arrays(path, self._flag) if not array.name.startswith(REPLAY_PREFIX)]
        self.label_arrays += [array for array in arrays if labels in _spellings(array)]
        arrays = [array for array in arrays if labels not in _spellings(array)]
        named = [array for array in arrays if self._named_targets(array)]
        if named and self._side == "inputs":  # A misspelt input is then missing, which is an error.
            self.left_out |= dict.fromkeys(array.name for array in arrays if array not in named)
            arrays = named
        return [(array, *target) for array in arrays for target in self._find_targets(array, len(arrays) == 1)]

    def _add_pictures(self, paths: list[Path]) -> None:
        takers = [
            (signature.key, spec, layout)
            for signature in self._signatures
            for spec in signature.inputs.values()
            if paths and (layout := Layout.of(spec))
        ]
        takers = [one for one in takers if one[1].name not in self._series[one[0]]] or takers
        if paths and (len(names := {spec.name for _, spec, _ in takers}) != 1 or self._side != "inputs"):
            which = f"each of {', '.join(sorted(names))} could take it" if names else "no input has a picture's shape"
            raise RequestError(f"{self._flag}: {paths[0]} is a picture, and {which}. Save the samples as arrays.")
        for key, spec, layout in takers:
            for picture in (Picture(path, layout) for path in paths):
                picture.check(self._flag)
                self._series[key].setdefault(spec.name, _Series(spec)).add(picture)

    def _named_targets(self, array: StoredArray) -> list[tuple[str, TensorSpec]]:
        return next(filter(None, (matches(name, self._signatures, self._side) for name in _spellings(array))), [])

    def _find_targets(self, array: StoredArray, alone: bool) -> list[tuple[str, TensorSpec]]:
        if found := self._named_targets(array):
            return found
        name = tensor_name(array.name)
        everything = [(key.key, spec) for key in self._signatures for spec in getattr(key, self._side).values()]
        unnamed = array.member is None or name == "arr_0"
        if not (alone and unnamed and len({spec.name for _, spec in everything}) == 1):
            check_names([name], self._signatures, self._side, f"{self._flag}: {array.describe()}")
        return everything

    def _block(self, array: StoredArray, key: str, spec: TensorSpec) -> _Block:
        """Reads the array as one sample, as a stack of samples, or as a batch for a model that takes one at a time."""
        where, shape = f"{self._flag}: {array.describe()}", array.shape
        array.require_plain()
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
            reading, is_batch = "one sample, whose first axis is the model's own", key in self._batched
            block = replace(block, is_batch=is_batch)
            if self._together is not None:
                block = _Block(array, shape[0], (self._together, *shape[1:]), self._together, is_batch)
            if is_batch or self._together is not None:
                reading = f"{shape[0]:,} samples, {self._together or shape[0]:,} in each call"
            if not self.label_arrays:  # Else their number settles it.
                self.note = self.note or (
                    f"{where} is ambiguous at shape {format_shape(shape)}, since {spec.name} is {spec.describe()}. "
                    f"It was read as {reading}. To leave no doubt, stack whole samples along a new first axis."
                )
        check_size(block.shape, array.dtype.itemsize, where)
        return block

    def _rows_in_a_sample(self, found: list[tuple[StoredArray, str, TensorSpec]], may_split: bool) -> int | None:
        """None keeps each array whole. Only a first axis that every input and output leaves open can be a batch."""
        batches = [array for array, key, spec in found if key in self._batched and fits(array.shape, spec)]
        sizes = (math.prod(array.shape) * array.dtype.itemsize for array in batches)
        if (batches and self.label_arrays) or any(size > _HUGE_BATCH_BYTES for size in sizes):
            return 1
        lone = len(batches) == len(found) == len({(key, spec.name) for _, key, spec in found})
        lengths = {array.shape[0] for array in batches}
        if may_split and lone and len(lengths) == 1 and min(lengths) >= 2 * _PARTS_OF_A_LONE_BATCH:
            return min(lengths) // _PARTS_OF_A_LONE_BATCH
        return None


def _spellings(array: StoredArray) -> list[str]:
    """The names that it may go by: for a file, as in signature/x.npy, x.npy, x_007.npy or x/007.npy."""
    name, folder = tensor_name(array.name), array.path.parent.name
    return [name] if array.member else [f"{folder}/{name}", name, re.sub(r"[-_. ]?\d+$", "", name), folder]


def _has_dynamic_batch(signature: Signature) -> bool:
    return all(
        spec.shape and spec.shape[0] is None for spec in (*signature.inputs.values(), *signature.outputs.values())
    )
