"""WAV files as samples."""

import struct
import wave

import numpy as np
import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Signature, TensorSpec
from tflite_testing._inputs.recorded import Recorded

TONE = np.sin(np.arange(1600) / 7) * 0.9


def write_pcm(path, values, rate=16000, width=2):
    """Writes a clip with Python's own module."""
    path.parent.mkdir(parents=True, exist_ok=True)
    whole = np.round(values * 2 ** (8 * width - 1)).astype("<i8") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((values.shape[1] if values.ndim > 1 else 1, width, rate, 0, "NONE", ""))
        file.writeframes(whole.reshape(-1, 1).view("u1")[:, :width].tobytes())
    return path


def riff(fields, data, size=None):
    chunks = b"LIST\x03\0\0\0odd\0fmt " + struct.pack("<I", len(fields)) + fields
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", size or len(data)) + data


def read(folder, shape=(1, 1600), dtype="float32", **others):
    specs = {name: TensorSpec(name, "float32", other) for name, other in others.items()}
    inputs = {"audio": TensorSpec("audio", dtype, shape), **specs}
    return Recorded([folder], [Signature("key", inputs, {})], "inputs", "input_data")


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_pcm_of_every_width_is_from_minus_1_to_1(tmp_path, width):
    write_pcm(tmp_path / "é.WAV", TONE, width=width)
    (tmp_path / "plot.png").touch()
    np.testing.assert_allclose(read(tmp_path).get("key", 0)["audio"], [TONE], atol=2.0 ** (-8 * width) + 1e-7)


def test_float_extensible_and_streamed_files(tmp_path):
    fields = struct.pack("<HIIHH", 1, 16000, 64000, 4, 32)
    (tmp_path / "1.wav").write_bytes(riff(b"\3\0" + fields, TONE.astype("<f4").tobytes(), size=0xFFFFFFFF))
    extension = struct.pack("<HHIH14x", 22, 32, 4, 3)
    (tmp_path / "2.wav").write_bytes(riff(b"\xfe\xff" + fields + extension, TONE.astype("<f4").tobytes()))
    for index in range(2):
        np.testing.assert_array_equal(read(tmp_path).get("key", index)["audio"][0], TONE.astype("float32"))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1600,), TONE / 2),
        ((None,), TONE / 2),
        ((None, None), [TONE / 2]),
        ((None, 1600, 1), TONE[None, :, None] / 2),
        ((None, 2), np.stack([TONE, 0 * TONE], 1)),
        ((1, 2, 1600), [[TONE, 0 * TONE]]),
    ],
)
def test_a_stereo_clip_takes_the_inputs_shape(tmp_path, shape, expected):
    write_pcm(tmp_path / "a.wav", np.stack([TONE, 0 * TONE], 1))
    values = read(tmp_path, shape).get("key", 0)["audio"]
    assert values.shape == np.shape(expected) and np.allclose(values, expected, atol=1e-4)


def test_int16_gets_pcm_and_a_short_clip_is_padded(tmp_path):
    write_pcm(tmp_path / "1.wav", TONE[:1000]), write_pcm(tmp_path / "2.wav", TONE)
    recorded = read(tmp_path, dtype="int16", state=(1, 64))
    np.testing.assert_array_equal(recorded.get("key", 0)["audio"][0], np.round(np.pad(TONE[:1000], (0, 600)) * 32768))
    assert "Padded with silence at the end: 1 clip" in " ".join(recorded.file_notes())


@pytest.mark.parametrize(
    ("clips", "words"),
    [
        ([(4410, 44100)], "rate looks wrong: at 16,000 Hz the clip would fit"),
        ([(800, 8000)], "rate looks wrong: at 16,000 Hz"),
        ([(1600, 16000), (800, 8000), (1600, 16000)], "1.wav has a sample rate of 8,000 Hz, but 2 of the 3"),
        ([(1600, 16000), (1700, 16000)], "cut or pad the clips to 1,600 frames"),
        ([(0, 16000)], "holds no audio"),
    ],
)
def test_a_wrong_rate_or_length_is_refused(tmp_path, clips, words):
    for number, (frames, rate) in enumerate(clips):
        write_pcm(tmp_path / f"{number}.wav", np.zeros(frames), rate)
    with pytest.raises(RequestError, match=words):
        read(tmp_path)


def test_a_damaged_or_compressed_file_is_refused(tmp_path):
    whole = write_pcm(path := tmp_path / "a.wav", TONE).read_bytes()
    for content in (*(whole[:end] for end in (*range(46), 2000)), whole[:20] + b"\7" + whole[21:], b"ID3" * 40):
        path.write_bytes(content)
        with pytest.raises(RequestError, match=r"a\.wav"):
            read(tmp_path)


def test_clips_are_strays_beside_spectrograms(tmp_path):
    write_pcm(tmp_path / "a.wav", TONE)
    with pytest.raises(RequestError, match="takes a spectrogram"):
        read(tmp_path, (1, 49, 40))
    np.save(tmp_path / "audio.npy", np.ones((49, 40)))
    recorded = read(tmp_path, (1, 49, 40), state=(1, 64))
    assert recorded.names("key") == ["audio"] and "Not used as samples of input_data: a.wav." in recorded.file_notes()


def test_folders_of_clips_calibrate_and_label_a_model(lab, tf):
    time, random = np.arange(1600), np.random.default_rng(0)
    tones = np.stack([np.sin(time / 3), np.sin(time / 9)]).astype("float32")
    for number in range(40):
        clip = tones[number % 2] * random.uniform(0.2, 0.7) + random.uniform(-0.2, 0.2, 1600)
        write_pcm(lab.folder / "clips" / ("high", "low")[number % 2] / f"{number}.wav", clip)
    source = lab.save(lambda audio: {"y": audio @ tones.T}, audio=[1, 1600])
    flags = [f"--{flag}_data={lab.folder / 'clips'}" for flag in ("input", "calibration")]
    out = lab.passes(source, *flags, "--quantization=int8", "--min_accuracy=1", "--delegate=none").out
    assert "Top-1 accuracy on 40 samples is 100.00%" in out and "at their rate of 16,000 Hz" in out
