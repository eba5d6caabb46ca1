"""Reads WAV files as samples of a model's waveform input.

A model does not state its sample rate, and nothing is resampled. A wrong rate shows as files that disagree, or as clips
of another length than the input's. Python's `wave` module is not used, since it reads no float or extensible format.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._core.prose import counted
from tflite_testing._core.tensors import TensorSpec, is_inexact, numpy_dtype
from tflite_testing._inputs.shapes import check_size

_SUFFIXES = (".wav", ".wave")
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_BITS = {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}
_UNKNOWN_SIZES = (0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)  # What programs write if they stream to a pipe.
_USUAL_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_RATE_TOLERANCE = 0.03  # YAMNet takes 0.975 s of a 1 s clip.
_STEREO = 2


def is_wav(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Waveform:
    """An input that takes audio, with the axis of its time and, if it is stereo, that of its channels."""

    spec: TensorSpec
    time_axis: int
    channel_axis: int | None = None

    @classmethod
    def of(cls, spec: TensorSpec) -> "Waveform | None":
        """Returns how an input takes audio, or None unless it is float or int16, with one long or dynamic axis."""
        shape = spec.shape or ()
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if axes[:1] == [0] and shape[0] is None and any(shape[axis] != _STEREO for axis in axes[1:]):
            del axes[0]  # A dynamic batch.
        channel_axes = [axis for axis in axes if shape[axis] == _STEREO]
        time_axes = [axis for axis in axes if axis not in channel_axes]
        if len(time_axes) != 1 or len(channel_axes) > 1 or not (is_inexact(spec.dtype) or spec.dtype == "int16"):
            return None
        return cls(spec, time_axes[0], channel_axes[0] if channel_axes else None)

    @property
    def length(self) -> int | None:
        return (self.spec.shape or ())[self.time_axis]


@dataclass(frozen=True, slots=True)
class AudioSample:
    """A WAV file's header, and the input that the file is for. `start` is the offset of its first frame."""

    path: Path
    waveform: Waveform
    rate: int
    channels: int
    is_float: bool
    width: int  # The bytes of one value.
    frames: int
    start: int
    count: ClassVar[int] = 1  # The number of samples in the file.

    def read(self) -> np.ndarray:
        """Returns the clip in the input's shape and type: from -1 to 1, or as 16-bit PCM for an int16 input."""
        waveform, spec = self.waveform, self.waveform.spec
        values = self._decoded().reshape(self.frames, self.channels)
        if waveform.channel_axis is None:
            values = values.mean(axis=1, keepdims=True)
        values = np.pad(values, ((0, (waveform.length or self.frames) - self.frames), (0, 0)))
        if spec.dtype == "int16":
            values = np.clip(np.round(values * 2**15), -(2**15), 2**15 - 1)
        shape = [size or 1 for size in spec.shape or ()]
        shape[waveform.time_axis] = len(values)
        has_channels_first = waveform.channel_axis is not None and waveform.channel_axis < waveform.time_axis
        return (values.T if has_channels_first else values).reshape(shape).astype(numpy_dtype(spec.dtype), order="C")

    def _decoded(self) -> np.ndarray:
        content = np.fromfile(self.path, np.uint8, self.frames * self.channels * self.width, offset=self.start)
        if self.is_float:
            return content.view(f"<f{self.width}").astype(np.float64)
        if self.width == 1:  # Only 8-bit PCM is unsigned.
            return content / 128 - 1
        widened = np.pad(content.reshape(-1, self.width), ((0, 0), (4 - self.width, 0)))
        return widened.view("<i4") / 2**31


def read_clips(paths: Sequence[Path], waveform: Waveform, flag: str) -> list[AudioSample]:
    """Reads the files' headers. Raises RequestError unless they all have one rate, and suit the input.

    The longest clip must fill an input of fixed length. Shorter ones are then padded with silence.
    """
    clips, name = [_read_header(path, waveform, flag) for path in paths], waveform.spec.name
    rate, count = Counter(clip.rate for clip in clips).most_common(1)[0]
    if other := next((clip for clip in clips if clip.rate != rate), None):
        raise RequestError(
            f"{flag}: {other.path} has a sample rate of {other.rate:,} Hz, but {count:,} of the {len(clips):,} WAV "
            f"files have {rate:,} Hz. Resample them all to the model's rate."
        )
    longest = max(clips, key=lambda clip: clip.frames)
    if waveform.length not in (None, longest.frames):
        raise _wrong_length(longest, flag)
    other = next((clip for clip in clips if clip.channels != _STEREO), None)
    if waveform.channel_axis is not None and other:
        raise RequestError(f"{flag}: {other.path} has {counted(other.channels, 'channel')}, and {name} takes stereo.")
    check_size((longest.frames, longest.channels), 8, f"{flag}: {longest.path}")
    return clips


def clip_notes(clips: Sequence[AudioSample], flag: str) -> Iterator[str]:
    """Yields notes on how the clips of one input were read."""
    waveform = clips[0].waveform
    scale = "as 16-bit PCM" if waveform.spec.dtype == "int16" else "from -1 to 1"
    yield (
        f"{waveform.spec.name} gets the WAV files of {flag} at their rate of {clips[0].rate:,} Hz, {scale}. "
        "That must be the rate that the model was trained on."
    )
    if short := sum(clip.frames < (waveform.length or 0) for clip in clips):
        yield f"Padded with silence at the end: {counted(short, 'clip')} of {flag}."
    if waveform.channel_axis is None and (mixed := sum(clip.channels > 1 for clip in clips)):
        yield f"Averaged to mono: {counted(mixed, 'clip')} of {flag}."


def _wrong_length(clip: AudioSample, flag: str) -> RequestError:
    spec, length, seconds = clip.waveform.spec, clip.waveform.length or 0, clip.frames / clip.rate
    found = (
        f"{flag}: the longest clip, {clip.path}, has {clip.frames:,} frames ({seconds:.3g} s at {clip.rate:,} Hz), "
        f"and {spec.name} is {spec.describe()}."
    )
    cut = f"cut or pad the clips to {length:,} frames"
    rate = min(_USUAL_RATES, key=lambda rate: abs(rate * seconds - length))
    if rate == clip.rate or abs(rate * seconds - length) > _RATE_TOLERANCE * length:
        return RequestError(f"{found} Check that the model expects that sample rate, and {cut}.")
    return RequestError(
        f"{found} The sample rate looks wrong: at {rate:,} Hz the clip would fit. Resample the files, as with "
        f"`sox in.wav -r {rate} out.wav`. If the model does expect {clip.rate:,} Hz, {cut}."
    )


def _read_header(path: Path, waveform: Waveform, flag: str) -> AudioSample:
    check_model_file(path, f"{flag} file")
    try:
        fields, start, size = _find_chunks(path)
        encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", fields)
        if encoding == _EXTENSIBLE:
            (encoding,) = struct.unpack_from("<H", fields, 24)
    except struct.error:
        raise RequestError(f"{flag}: {path} is not a WAV file, or is cut short. Replace or remove it.") from None
    if bits not in _BITS.get(encoding, ()):
        raise RequestError(f"{flag}: {path} is compressed, or has an unusual sample format. Save it as 16-bit PCM.")
    available = path.stat().st_size - start
    if size > available and size not in _UNKNOWN_SIZES:
        raise RequestError(
            f"{flag}: {path} is cut short, by {counted(size - available, 'byte')}. Replace or remove it."
        )
    if not (rate and channels and (frames := min(size, available) // (channels * bits // 8))):
        raise RequestError(f"{flag}: {path} holds no audio. Replace or remove it.")
    return AudioSample(path, waveform, rate, channels, encoding == _FLOAT, bits // 8, frames, start)


def _find_chunks(path: Path) -> tuple[bytes, int, int]:
    """Returns a WAV file's format chunk, and the offset and size of its audio. Raises struct.error if it has none."""
    with path.open("rb") as file:
        if struct.unpack("<4s4x4s", file.read(12)) != (b"RIFF", b"WAVE"):
            raise struct.error
        fields = b""
        while (chunk := struct.unpack("<4sI", file.read(8)))[0] != b"data":
            end = file.tell() + chunk[1] + chunk[1] % 2
            if chunk[0] == b"fmt ":
                fields = file.read(min(chunk[1], 40))
            file.seek(end)
        return fields, file.tell(), chunk[1]
