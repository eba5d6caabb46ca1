"""Samples that a user recorded: which array is which tensor, and how many samples each holds."""

import bisect
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import Side, check_names, matches
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, dequantize, format_shape
from tflite_testing._inputs.array_files import ArrayReader, StoredArray, fit_dtype, list_arrays
from tflite_testing._inputs.images import Layout, Picture, PictureReader
from tflite_testing._inputs.sample_files import find_files
from tflite_testing._inputs.shapes import check_size, fits
from tflite_testing._options.parsing import tensor_name
from tflite_testing._options.table import MAX_RECORDED_SAMPLES

# A saved failing sample keeps what led up to it under this prefix, and is otherwise ordinary input data.
REPLAY_PREFIX = "__replay__"
_HUGE_BATCH_BYTES = 16 << 20
# A lone sample cannot show that an output varies, and rows alone would hide the faults that need a longer axis.
_PARTS_OF_A_LONE_BATCH = 4

Batches = Literal["whole", "split", "rows"]
_Match = tuple[StoredArray, str, TensorSpec]  # An array, with the signature and the tensor that it is for.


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
        self.blocks.append(block)
        self.starts.append(self.count)
        self.count += block.count

    def locate(self, index: int) -> tuple[_Block | Picture, int]:
        position = bisect.bisect_right(self.starts, index) - 1
        return self.blocks[position], index - self.starts[position]

    def read(self, index: int, flag: str, pictures: PictureReader) -> np.ndarray:
        block, index = self.locate(index)
        if isinstance(block, Picture):
            return pictures.pixels(block)
        values = block.read(self.reader, index)
        if self.spec.quantization is not None and values.dtype.name == self.spec.quantized_dtype:
            return dequantize(values, self.spec.quantization)  # Codes, as an app would hand them over.
        return fit_dtype(values, self.spec.dtype, f"{flag}: {block.array.describe()}")


class Recorded:
    """The arrays and pictures of some files, matched to the inputs or the outputs of some signatures.

    A picture comes as its pixels, which `Samples` scales. `left_out` names the arrays that are for nothing, and
    `roots` gives the folder in which each file was found.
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
        files = find_files(paths, flag)
        self.roots, self._unused_files, self._pictures = files.roots, files.others, PictureReader(flag)
        found, images = self._match(files.arrays, files.images, labels)
        self._together = 1 if batches == "rows" else self._rows_in_a_sample(found, batches == "split")
        for array, key, spec in found:
            self._series[key].setdefault(spec.name, _Series(spec)).add(self._block(array, key, spec))
        for key, spec, layout in self._image_inputs(found) if images else ():
            self._series[key][spec.name] = series = _Series(spec)
            for path in images:
                series.add(Picture(path, layout))
        if not any(series.count for by_name in self._series.values() for series in by_name.values()):
            raise RequestError(f"{flag} holds no sample. Save at least one, keyed by the model's names.")

    def names(self, key: str) -> list[str]:
        return list(self._series[key])

    def pictures(self, key: str) -> dict[str, Layout]:
        firsts = {name: series.blocks[0] for name, series in self._series[key].items()}
        return {name: block.layout for name, block in firsts.items() if isinstance(block, Picture)}

    def image_changes(self) -> dict[str, list[Path]]:
        """Returns what decoding did to images, each with the files that it was done to."""
        changed: dict[str, dict[Path, None]] = {}
        for series in (series for by_name in self._series.values() for series in by_name.values()):
            for picture in (block for block in series.blocks if isinstance(block, Picture)):
                for change in self._pictures.changes(picture):
                    changed.setdefault(change, {})[picture.path] = None
        return {change: list(paths) for change, paths in changed.items()}

    def file_notes(self) -> Iterator[str]:
        """Says which files were left out, and which images were changed by more than resizing."""
        if unused := self._unused_files:
            # Hidden files come last, so that they do not crowd out the ones that the user knows of.
            names = sorted(map(self._short_name, unused), key=lambda name: "/." in f"/{name}")
            yield f"Not used as samples of {self._flag}: {first_few(names, 8)}."
        for change, paths in self.image_changes().items():
            yield f"{change}: {counted(len(paths), 'image')} of {self._flag}, such as {self._short_name(paths[0])}."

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
        return {
            name: series.read(min(index, series.count - 1), self._flag, self._pictures)
            for name, series in wanted.items()
        }

    def _leading(self, key: str) -> _Series:
        return max(self._series[key].values(), key=lambda series: (series.count, isinstance(series.blocks[0], Picture)))

    def _short_name(self, path: Path) -> str:
        return str(path.relative_to(self.roots[path])) if path in self.roots else path.name

    def _match(self, files: list[Path], images: list[Path], labels: str | None) -> tuple[list[_Match], list[Path]]:
        """Returns the arrays and the images that are samples. The others are left out."""
        by_file = [self._arrays_in(path, labels) for path in files]
        if images:
            arrays = [array for in_file in by_file for array in in_file]
            named = [(array, *target) for array in arrays for target in self._named_targets(array)]
            if self._images_are_samples(images, arrays, named):
                taken = {spec.name for _, spec, _ in self._image_inputs(named)}
                found = [match for match in named if match[2].name not in taken]
                used = {array.path for array in (*(match[0] for match in found), *self.label_arrays)}
                self._unused_files += [path for path in files if path not in used]
                unmatched = (array for array in arrays if array.path in used and not self._named_targets(array))
                self.left_out = dict.fromkeys(array.name for array in unmatched)
                return found, images
            self._unused_files += images
        return [match for arrays in by_file for match in self._match_arrays(arrays)], []

    def _arrays_in(self, path: Path, labels: str | None) -> list[StoredArray]:
        """Returns the arrays of one file, and sets those that hold labels aside."""
        arrays = [array for array in list_arrays(path, self._flag) if not array.name.startswith(REPLAY_PREFIX)]
        self.label_arrays += [array for array in arrays if labels in _spellings(array)]
        return [array for array in arrays if labels not in _spellings(array)]

    def _match_arrays(self, arrays: list[StoredArray]) -> list[_Match]:
        """Pairs each array of one file with the tensors that it is for."""
        named = [array for array in arrays if self._named_targets(array)]
        if named and self._side == "inputs":  # A misspelt input is then missing, which is an error.
            self.left_out |= dict.fromkeys(array.name for array in arrays if array not in named)
            arrays = named
        return [(array, *target) for array in arrays for target in self._find_targets(array, len(arrays) == 1)]

    def _image_inputs(self, matches: list[_Match]) -> list[tuple[str, TensorSpec, Layout]]:
        """Returns the inputs that have an image's shape: those without an array, if there are any."""
        inputs = [
            (signature.key, spec, layout)
            for signature in self._signatures
            for spec in signature.inputs.values()
            if self._side == "inputs" and (layout := Layout.of(spec))
        ]
        with_arrays = {(key, spec.name) for _, key, spec in matches}
        return [(key, spec, layout) for key, spec, layout in inputs if (key, spec.name) not in with_arrays] or inputs

    def _images_are_samples(self, images: list[Path], arrays: list[StoredArray], named: list[_Match]) -> bool:
        """Tells images beside a stray array from arrays beside a stray image."""
        inputs = {spec.name: spec for _, spec, _ in self._image_inputs(named)}
        if len(inputs) != 1:
            if arrays and inputs.keys() <= {spec.name for _, _, spec in named}:
                return False
            which = f"each of {', '.join(sorted(inputs))} could take it" if inputs else "no input has an image's shape"
            raise RequestError(f"{self._flag}: {images[0]} is an image, and {which}. Save the samples as arrays.")
        (spec,) = inputs.values()
        is_only_input = len({name for signature in self._signatures for name in signature.inputs}) == 1
        candidates = [array for array, _, target in named if target.name == spec.name]
        is_named = bool(candidates)
        candidates += [array for array in arrays if is_only_input and _is_unnamed(array)]
        rivals = {array: count for array in candidates if (count := _count_samples(array, spec))}
        if not rivals:  # Beside a lone image, an array of the input's name is meant, and its shape is the error.
            return len(images) > 1 or not is_named
        count, rival = sum(rivals.values()), next(iter(rivals))
        folders = {self.roots.get(path) for path in images}
        if all(self.roots.get(array.path) in folders for array in rivals):  # Else the user has asked for both.
            has_labels = any(array.path == rival.path for array in self.label_arrays)
            if has_labels or len(images) == 1 < count:
                return False
            if len(images) > count or len({path.parent for path in images}) > 1:
                return True
        raise RequestError(
            f"{self._flag} has both images and arrays for {spec.name}, such as {images[0]} and {rival.describe()}. "
            "Give one kind only."
        )

    def _named_targets(self, array: StoredArray) -> list[tuple[str, TensorSpec]]:
        return next(filter(None, (matches(name, self._signatures, self._side) for name in _spellings(array))), [])

    def _find_targets(self, array: StoredArray, alone: bool) -> list[tuple[str, TensorSpec]]:
        if found := self._named_targets(array):
            return found
        name = tensor_name(array.name)
        everything = [(key.key, spec) for key in self._signatures for spec in getattr(key, self._side).values()]
        if not (alone and _is_unnamed(array) and len({spec.name for _, spec in everything}) == 1):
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
        readings = _readings(array)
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

    def _rows_in_a_sample(self, found: list[_Match], may_split: bool) -> int | None:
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


def _readings(array: StoredArray) -> list[_Block]:
    shape = array.shape
    stacks = [_Block(array, shape[0], shape[1:]), _Block(array, shape[0], (1, *shape[1:]))] if shape else []
    return [_Block(array, None, shape), *stacks, _Block(array, None, (1, *shape))]


def _count_samples(array: StoredArray, spec: TensorSpec) -> int:
    """Returns how many samples of a tensor the array could hold, which is 0 if it does not fit."""
    return max((block.count for block in _readings(array) if fits(block.shape, spec)), default=0)


def _is_unnamed(array: StoredArray) -> bool:
    return array.member is None or tensor_name(array.name) == "arr_0"


def _spellings(array: StoredArray) -> list[str]:
    """The names that it may go by: for a file, as in signature/x.npy, x.npy, x_007.npy or x/007.npy."""
    name, folder = tensor_name(array.name), array.path.parent.name
    return [name] if array.member else [f"{folder}/{name}", name, re.sub(r"[-_. ]?\d+$", "", name), folder]


def _has_dynamic_batch(signature: Signature) -> bool:
    return all(
        spec.shape and spec.shape[0] is None for spec in (*signature.inputs.values(), *signature.outputs.values())
    )
