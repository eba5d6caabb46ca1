"""Reads the user's own samples: matches each array, image or clip to a tensor, and counts the samples in it."""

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
from tflite_testing._inputs.audio import AudioSample, Waveform, clip_notes, read_clips
from tflite_testing._inputs.images import ImageReader, ImageSample, Layout
from tflite_testing._inputs.sample_files import find_files
from tflite_testing._inputs.shapes import check_size, fits
from tflite_testing._options.parsing import tensor_name
from tflite_testing._options.table import MAX_RECORDED_SAMPLES

# A saved failing sample stores its earlier calls under this prefix. The rest of the file is normal input data.
REPLAY_PREFIX = "__replay__"
_HUGE_BATCH_BYTES = 16 << 20
# One call cannot show that an output varies, and one row per call would hide the bugs that need a larger batch.
_CALLS_FOR_A_SINGLE_BATCH = 4

Batches = Literal["whole", "split", "rows"]
_Match = tuple[StoredArray, str, TensorSpec]  # An array, with the signature and the tensor that it is for.


@dataclass(frozen=True, slots=True)
class _Block:
    """One array, interpreted as samples of `shape`.

    Its first axis has `rows` rows, of which each call gets `rows_per_call`. If `rows` is None, the array is one sample.
    """

    array: StoredArray
    rows: int | None
    shape: tuple[int, ...]
    rows_per_call: int = 1
    is_batch: bool = False  # Whether the user counts each row as a sample, however many rows a call gets.

    @property
    def path(self) -> Path:
        return self.array.path

    @property
    def count(self) -> int:
        return 1 if self.rows is None else math.ceil(self.rows / self.rows_per_call)

    def read(self, reader: ArrayReader, index: int) -> np.ndarray:
        if self.rows is None:
            return reader.read(self.array).reshape(self.shape)
        start = index * self.rows_per_call
        values = reader.read(self.array, range(self.rows)[start : start + self.rows_per_call])
        return values if self.rows_per_call > 1 else values.reshape(self.shape)


_AnyBlock = _Block | ImageSample | AudioSample


@dataclass
class _Series:
    """All the samples of one tensor, across files. `starts` has the index of each block's first sample."""

    spec: TensorSpec
    blocks: list[_AnyBlock] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    count: int = 0
    reader: ArrayReader = field(default_factory=ArrayReader)

    def add(self, block: _AnyBlock) -> None:
        self.blocks.append(block)
        self.starts.append(self.count)
        self.count += block.count

    def locate(self, index: int) -> tuple[_AnyBlock, int]:
        """Returns the block that holds a sample, and the sample's index within that block."""
        position = bisect.bisect_right(self.starts, index) - 1
        return self.blocks[position], index - self.starts[position]

    def read(self, index: int, flag: str, image_reader: ImageReader) -> np.ndarray:
        block, index = self.locate(index)
        if isinstance(block, ImageSample):
            return image_reader.pixels(block)
        if isinstance(block, AudioSample):
            return block.read()
        values = block.read(self.reader, index)
        if self.spec.quantization is not None and values.dtype.name == self.spec.quantized_dtype:
            return dequantize(values, self.spec.quantization)  # The user saved quantized values.
        return fit_dtype(values, self.spec.dtype, f"{flag}: {block.array.describe()}")


class Recorded:
    """The arrays, images and clips in the user's files, matched to the inputs or outputs of a model's signatures.

    Images are returned as pixels from 0 to 255, which `Samples` scales. `left_out` names the arrays that match no
    tensor, and `note` says how an ambiguous array was read. `roots` maps each file to the folder that the user gave
    for it. In every method, `key` is a signature's key.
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
        """Reads the files' headers and matches their arrays to tensors. No values are read yet.

        `flag` names the option in messages, and `labels` is the name of the arrays that hold labels. `batches` says how
        to run an array that fits a dynamic first axis: in one call ("whole"), in a few calls ("split"), or one row per
        call ("rows"). A batch that has labels or is over 16 MiB always runs one row per call.
        """
        self._flag, self._side, self._signatures = flag, side, list(signatures)
        self._series: dict[str, dict[str, _Series]] = {signature.key: {} for signature in self._signatures}
        self._batched = {signature.key for signature in self._signatures if _has_dynamic_batch(signature)}
        self.label_arrays: list[StoredArray] = []
        self.left_out: dict[str, None] = {}  # An ordered set.
        self.note: str | None = None
        if labels and matches(labels, self._signatures, side):
            raise RequestError(f"labels names {labels}, which is an input. Save the labels under another name.")
        files = find_files(paths, flag)
        self.roots, self._unused_files, self._image_reader = files.roots, files.others, ImageReader(flag)
        if files.clips and not self._image_inputs([]):  # Such as a plot beside the recordings.
            self._unused_files, files.images = [*files.others, *files.images], []
        found, images = self._match(files.arrays, files.images, labels)
        self._rows_per_call = 1 if batches == "rows" else self._choose_rows_per_call(found, batches == "split")
        for array, key, spec in found:
            self._series[key].setdefault(spec.name, _Series(spec)).add(self._block(array, key, spec))
        for key, spec, layout in self._image_inputs(found) if images else ():
            self._series[key][spec.name] = series = _Series(spec)
            for path in images:
                series.add(ImageSample(path, layout))
        self._add_clips(files.clips)
        if not any(series.count for by_name in self._series.values() for series in by_name.values()):
            raise RequestError(f"{flag} holds no sample. Save at least one, keyed by the model's names.")

    def names(self, key: str) -> list[str]:
        """Returns the names of a signature's tensors that have samples."""
        return list(self._series[key])

    def image_layouts(self, key: str) -> dict[str, Layout]:
        """Returns the layout of each of a signature's inputs whose samples are image files."""
        first_blocks = {name: series.blocks[0] for name, series in self._series[key].items()}
        return {name: block.layout for name, block in first_blocks.items() if isinstance(block, ImageSample)}

    def has_file_samples(self, key: str) -> bool:
        """Returns whether a signature's samples are images or WAV files, whose folders can be their labels."""
        return any(not isinstance(series.blocks[0], _Block) for series in self._series[key].values())

    def image_changes(self) -> dict[str, list[Path]]:
        """Returns each change that decoding makes to the images, with the files that it affects."""
        changed: dict[str, dict[Path, None]] = {}
        for series in (series for by_name in self._series.values() for series in by_name.values()):
            for image in (block for block in series.blocks if isinstance(block, ImageSample)):
                for change in self._image_reader.changes(image):
                    changed.setdefault(change, {})[image.path] = None
        return {change: list(paths) for change, paths in changed.items()}

    def file_notes(self) -> Iterator[str]:
        """Yields notes on which files were ignored, which images were more than resized, and how clips were read."""
        if unused := self._unused_files:
            # Hidden files come last, so that they do not crowd out the ones that the user knows about.
            names = sorted(map(self._short_name, unused), key=lambda name: "/." in f"/{name}")
            yield f"Not used as samples of {self._flag}: {first_few(names, 8)}."
        for change, paths in self.image_changes().items():
            yield f"{change}: {counted(len(paths), 'image')} of {self._flag}, such as {self._short_name(paths[0])}."
        for series in (series for by_name in self._series.values() for series in by_name.values()):
            if clips := [block for block in series.blocks if isinstance(block, AudioSample)]:
                yield from clip_notes(clips, self._flag)

    def files(self, key: str) -> list[tuple[Path, int]]:
        """Returns each file that a signature's samples come from, with the number of samples in it."""
        return [(block.path, block.count) for block in self._longest_series(key).blocks]

    def origin(self, key: str, index: int) -> tuple[str, int | None]:
        """Returns the file that a sample comes from, and its row there, or None if the file has only one sample."""
        block, row = self._longest_series(key).locate(index)
        return str(block.path), None if block.count == 1 else row

    def count_rows(self, key: str) -> int:
        """Returns the number of samples as the user counts them, where each row of a batch is one sample."""
        blocks = self._longest_series(key).blocks
        return sum(
            block.array.shape[0] if isinstance(block, _Block) and block.is_batch else block.count for block in blocks
        )

    def count(self, key: str, may_be_single: Iterable[str] = ()) -> int:
        """Returns the number of samples of a signature, and checks that all its tensors have that many.

        A tensor named in `may_be_single` may instead have one sample, which every call shares.
        """
        counts = {name: series.count for name, series in self._series[key].items()}
        largest = max(counts.values(), default=0)
        if any(count != largest and (count != 1 or name not in may_be_single) for name, count in counts.items()):
            listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
            raise RequestError(
                f"{self._flag} holds unequal numbers of samples: {listed}. Give the same number for each."
            )
        if largest > MAX_RECORDED_SAMPLES:
            raise RequestError(
                f"{self._flag} holds {largest:,} samples, and the limit is {MAX_RECORDED_SAMPLES:,}. Give fewer."
            )
        return largest

    def require(self, signature: Signature, optional: Iterable[str], advice: str) -> None:
        """Raises RequestError, ending in `advice`, if a tensor of the signature has no samples and is not optional."""
        missing = [
            name for name in getattr(signature, self._side) if name not in (*self.names(signature.key), *optional)
        ]
        if missing:
            others = f" It has {', '.join(self.left_out)}, which the model lacks." if self.left_out else ""
            raise RequestError(
                f"{self._flag} has no array for {', '.join(missing)} of {signature.key}.{others} {advice}"
            )

    def get(self, key: str, index: int, only: str | None = None) -> Tensors:
        """Reads one sample of a signature: all its tensors, or just the one named `only`."""
        wanted = {name: series for name, series in self._series[key].items() if only in (None, name)}
        return {
            name: series.read(min(index, series.count - 1), self._flag, self._image_reader)
            for name, series in wanted.items()
        }

    def _longest_series(self, key: str) -> _Series:
        """Returns the series of a signature that has the most samples, preferring images and clips in a tie."""
        return max(
            self._series[key].values(), key=lambda series: (series.count, not isinstance(series.blocks[0], _Block))
        )

    def _short_name(self, path: Path) -> str:
        return str(path.relative_to(self.roots[path])) if path in self.roots else path.name

    def _match(self, files: list[Path], images: list[Path], labels: str | None) -> tuple[list[_Match], list[Path]]:
        """Returns the matched arrays and the images to use as samples, and records the other files as unused."""
        by_file = [self._arrays_in(path, labels) for path in files]
        if images:
            arrays = [array for in_file in by_file for array in in_file]
            named = [(array, *target) for array in arrays for target in self._named_targets(array)]
            if self._images_are_samples(images, arrays, named):
                image_names = {spec.name for _, spec, _ in self._image_inputs(named)}
                found = [match for match in named if match[2].name not in image_names]
                used = {array.path for array in (*(match[0] for match in found), *self.label_arrays)}
                self._unused_files += [path for path in files if path not in used]
                unmatched = (array for array in arrays if array.path in used and not self._named_targets(array))
                self.left_out = dict.fromkeys(array.name for array in unmatched)
                return found, images
            self._unused_files += images
        return [match for arrays in by_file for match in self._match_arrays(arrays)], []

    def _add_clips(self, paths: list[Path]) -> None:
        """Gives the WAV files to each signature's waveform input.

        That is its largest input, since a state or an embedding has the same kind of shape. If other files have samples
        for an input that is as large, the WAV files are strays.
        """
        is_used = False
        for signature in self._signatures if paths and self._side == "inputs" else ():
            by_name = self._series[signature.key]
            free = (spec for spec in signature.inputs.values() if spec.name not in by_name)
            waveforms = [waveform for spec in free if (waveform := Waveform.of(spec))]
            given = max((_size(series.spec) for series in by_name.values()), default=0)
            largest = max((_size(waveform.spec) for waveform in waveforms), default=0)
            waveforms = [waveform for waveform in waveforms if given < _size(waveform.spec) == largest]
            if len(waveforms) > 1:
                names = ", ".join(waveform.spec.name for waveform in waveforms)
                raise RequestError(
                    f"{self._flag}: {paths[0]} is a WAV file, and each of {names} could take it. "
                    "Save the samples as arrays."
                )
            for waveform in waveforms:
                by_name[waveform.spec.name], is_used = _Series(waveform.spec), True
                for clip in read_clips(paths, waveform, self._flag):
                    by_name[waveform.spec.name].add(clip)
        if paths and not any(self._series.values()):
            raise RequestError(
                f"{self._flag}: {paths[0]} is a WAV file, and none of the model's {self._side} takes a waveform, such "
                "as float32[1,16000]. If the model takes a spectrogram, compute that and save it as an array."
            )
        self._unused_files += [] if is_used else paths

    def _arrays_in(self, path: Path, labels: str | None) -> list[StoredArray]:
        """Returns the arrays of one file, except for those with labels, which it adds to `label_arrays`."""
        arrays = [array for array in list_arrays(path, self._flag) if not array.name.startswith(REPLAY_PREFIX)]
        self.label_arrays += [array for array in arrays if labels in _possible_names(array)]
        return [array for array in arrays if labels not in _possible_names(array)]

    def _match_arrays(self, arrays: list[StoredArray]) -> list[_Match]:
        """Pairs each array of one file with the tensors that it is for."""
        named = [array for array in arrays if self._named_targets(array)]
        if named and self._side == "inputs":  # A misspelt name is still caught, as a missing input.
            self.left_out |= dict.fromkeys(array.name for array in arrays if array not in named)
            arrays = named
        return [(array, *target) for array in arrays for target in self._find_targets(array, len(arrays) == 1)]

    def _image_inputs(self, matches: list[_Match]) -> list[tuple[str, TensorSpec, Layout]]:
        """Returns the inputs with an image's shape that no array matches, or all of them if each has an array."""
        inputs = [
            (signature.key, spec, layout)
            for signature in self._signatures
            for spec in signature.inputs.values()
            if self._side == "inputs" and (layout := Layout.of(spec))
        ]
        with_arrays = {(key, spec.name) for _, key, spec in matches}
        return [(key, spec, layout) for key, spec, layout in inputs if (key, spec.name) not in with_arrays] or inputs

    def _images_are_samples(self, images: list[Path], arrays: list[StoredArray], named: list[_Match]) -> bool:
        """Decides whether the images or the arrays are the samples, when the files may include strays of either kind.

        Only arrays that fit the image input compete. They win if their file also has the labels, or if there is one
        image and they hold several samples. The images win if they outnumber the arrays' samples, or lie in several
        folders. Any other case is ambiguous, and raises RequestError.
        """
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
        sample_counts = {array: count for array in candidates if (count := _count_samples(array, spec))}
        if not sample_counts:  # Beside a single image, an array with the input's name wins, and gets a shape error.
            return len(images) > 1 or not is_named
        count, first_array = sum(sample_counts.values()), next(iter(sample_counts))
        folders = {self.roots.get(path) for path in images}
        # If the arrays were given separately from the images, the user has asked for both.
        if all(self.roots.get(array.path) in folders for array in sample_counts):
            has_labels = any(array.path == first_array.path for array in self.label_arrays)
            if has_labels or len(images) == 1 < count:
                return False
            if len(images) > count or len({path.parent for path in images}) > 1:
                return True
        raise RequestError(
            f"{self._flag} has both images and arrays for {spec.name}, such as {images[0]} and "
            f"{first_array.describe()}. Give one kind only."
        )

    def _named_targets(self, array: StoredArray) -> list[tuple[str, TensorSpec]]:
        """Returns the tensors that an array's name refers to, each with its signature's key."""
        return next(filter(None, (matches(name, self._signatures, self._side) for name in _possible_names(array))), [])

    def _find_targets(self, array: StoredArray, is_only_array: bool) -> list[tuple[str, TensorSpec]]:
        """Returns the tensors that an array is for: by its name, or else the model's only one if it has no name."""
        if found := self._named_targets(array):
            return found
        name = tensor_name(array.name)
        all_tensors = [
            (signature.key, spec) for signature in self._signatures for spec in getattr(signature, self._side).values()
        ]
        if not (is_only_array and _is_unnamed(array) and len({spec.name for _, spec in all_tensors}) == 1):
            check_names([name], self._signatures, self._side, f"{self._flag}: {array.describe()}")
        return all_tensors

    def _block(self, array: StoredArray, key: str, spec: TensorSpec) -> _Block:
        """Interprets an array as samples of a tensor, in the first way that fits, and notes any ambiguity."""
        where, shape = f"{self._flag}: {array.describe()}", array.shape
        array.reject_objects()
        if spec.shape is None:
            raise RequestError(
                f"{where} is ambiguous: {spec.name} has unknown rank, so the array could be one sample or a stack of "
                "samples. Give input_layer_shape."
            )
        interpretations = _interpretations(array)
        possible = [block for block in interpretations if fits(block.shape, spec)]
        if not possible:
            raise RequestError(
                f"{where} has shape {format_shape(shape)}, and {spec.name} is {spec.describe()}, so its samples do "
                f"not fit. Each must have the shape {format_shape(spec.shape)}, and several go along a first axis."
            )
        block = possible[0]
        if block is interpretations[0] and shape and spec.shape[0] is None and shape[0] > 1:
            reading, is_batch = "one sample, whose first axis is the model's own", key in self._batched
            block = replace(block, is_batch=is_batch)
            if self._rows_per_call is not None:
                block = _Block(array, shape[0], (self._rows_per_call, *shape[1:]), self._rows_per_call, is_batch)
            if is_batch or self._rows_per_call is not None:
                reading = f"{shape[0]:,} samples, {self._rows_per_call or shape[0]:,} in each call"
            if not self.label_arrays:  # With labels, the number of labels removes the ambiguity.
                self.note = self.note or (
                    f"{where} is ambiguous at shape {format_shape(shape)}, since {spec.name} is {spec.describe()}. "
                    f"It was read as {reading}. To be explicit, stack whole samples along a new first axis."
                )
        check_size(block.shape, array.dtype.itemsize, where)
        return block

    def _choose_rows_per_call(self, found: list[_Match], may_split: bool) -> int | None:
        """Returns how many rows of a batch each call gets, or None to pass each array whole.

        The first axis counts as a batch only if it is dynamic in every input and output.
        """
        batches = [array for array, key, spec in found if key in self._batched and fits(array.shape, spec)]
        sizes = (math.prod(array.shape) * array.dtype.itemsize for array in batches)
        if (batches and self.label_arrays) or any(size > _HUGE_BATCH_BYTES for size in sizes):
            return 1
        is_only_data = len(batches) == len(found) == len({(key, spec.name) for _, key, spec in found})
        lengths = {array.shape[0] for array in batches}
        if may_split and is_only_data and len(lengths) == 1 and min(lengths) >= 2 * _CALLS_FOR_A_SINGLE_BATCH:
            return min(lengths) // _CALLS_FOR_A_SINGLE_BATCH
        return None


def _interpretations(array: StoredArray) -> list[_Block]:
    """Returns the ways to read an array as samples, the preferred one first.

    They are: one sample, a stack of samples, a stack of samples that lack their batch axis, and one such sample.
    """
    shape = array.shape
    stacks = [_Block(array, shape[0], shape[1:]), _Block(array, shape[0], (1, *shape[1:]))] if shape else []
    return [_Block(array, None, shape), *stacks, _Block(array, None, (1, *shape))]


def _size(spec: TensorSpec) -> float:
    """Returns the number of values in one sample of a tensor, which is infinite if more than its batch is dynamic."""
    shape = spec.shape or ()
    return math.prod(size or math.inf for size in (shape[1:] if len(shape) > 1 else shape))


def _count_samples(array: StoredArray, spec: TensorSpec) -> int:
    """Returns how many samples of a tensor the array could hold, which is 0 if it does not fit."""
    return max((block.count for block in _interpretations(array) if fits(block.shape, spec)), default=0)


def _is_unnamed(array: StoredArray) -> bool:
    """Checks whether an array has no name of the user's choice: it is an .npy file, or NumPy's default arr_0."""
    return array.member is None or tensor_name(array.name) == "arr_0"


def _possible_names(array: StoredArray) -> list[str]:
    """Returns the tensor names that an array may refer to, the most specific first.

    An .npy file for the tensor x may be named signature/x.npy, x.npy, x_007.npy or x/007.npy.
    """
    name, folder = tensor_name(array.name), array.path.parent.name
    return [name] if array.member else [f"{folder}/{name}", name, re.sub(r"[-_. ]?\d+$", "", name), folder]


def _has_dynamic_batch(signature: Signature) -> bool:
    return all(
        spec.shape and spec.shape[0] is None for spec in (*signature.inputs.values(), *signature.outputs.values())
    )
