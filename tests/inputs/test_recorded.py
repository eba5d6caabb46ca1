"""Samples in .npy and .npz files, as people save them."""

import contextlib
import time
import tracemalloc

import numpy as np
import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import Quantization, Signature, TensorSpec, numpy_dtype
from tflite_testing._inputs.ranges import settle_range
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._options.notations import VALUE_LISTS
from tflite_testing._options.table import InputOptions

X, N = np.arange(72.0).reshape(12, 1, 2, 3), np.arange(12).reshape(12, 1)
SPECS = {"x": ("float32", (1, 2, 3)), "n": ("int32", (1,))}


def open_recorded(*paths, specs=SPECS, batches="whole"):
    signature = Signature("main", {name: TensorSpec(name, *spec) for name, spec in specs.items()}, {})
    return Recorded(paths, [signature], "inputs", "input_data", batches)


def read(*paths, specs=SPECS):
    recorded = open_recorded(*paths, specs=specs)
    return [recorded.get("main", index) for index in range(recorded.count("main"))]


def file_for_each_sample(folder):
    for index in range(12):
        np.savez(folder / f"sample {index}.npz", x=X[index], n=N[index])
    (folder / "._sample 1.npz").write_bytes(b"what macOS leaves behind")
    (folder / "README.txt").write_text("notes")


def folder_for_each_input(folder):
    for name, samples in (("x", X), ("n", N)):
        (folder / name).mkdir()
        for index, sample in enumerate(samples):
            np.save(folder / name / f"{index}.npy", sample)


LAYOUTS = {
    "stacked": lambda folder: np.savez(folder / "all.npz", x=X, n=N),
    "compressed": lambda folder: np.savez_compressed(folder / "all.npz", x=X, n=N),
    "batched": lambda folder: np.savez(folder / "all.npz", x=X[:, 0], n=N[:, 0]),
    "tensor names": lambda folder: np.savez(folder / "all.npz", **{"x:0": X, "main/n": N}),
    "column major": lambda folder: np.savez(folder / "all.npz", x=np.asfortranarray(X), n=N.astype(">i8")),
    "npy": lambda folder: [np.save(folder / "x.npy", X), np.save(folder / "n.npy", N)],
    "numbered npy": lambda folder: [
        np.save(folder / f"{k}_{i}", v[i]) for k, v in (("x", X), ("n", N)) for i in range(12)
    ],
    "file for each sample": file_for_each_sample,
    "folder for each input": folder_for_each_input,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, layout):
    folder = tmp_path / "données $x%"
    folder.mkdir()
    LAYOUTS[layout](folder)
    samples = read(folder)
    for name, wanted, dtype in (("x", X, np.float32), ("n", N, np.int32)):
        np.testing.assert_array_equal([sample[name] for sample in samples], wanted.astype(dtype), strict=True)


def test_a_lone_input_takes_an_unnamed_array_and_strings_become_bytes(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([["naïve", ""]]))
    assert read(tmp_path / "a.npz", specs={"words": ("string", (2,))})[0]["words"].tolist() == ["naïve".encode(), b""]


def test_an_ambiguous_leading_axis_is_said(tmp_path):
    np.save(tmp_path / "x.npy", X[:, 0])
    recorded = open_recorded(tmp_path, specs={"x": ("float32", (None, 2, 3))})
    assert (recorded.count("main"), recorded.count_rows("main")) == (1, 12)
    assert "ambiguous" in recorded.note and "12 samples, 12 in each call" in recorded.note
    with pytest.raises(RequestError, match="ambiguous"):
        open_recorded(tmp_path, specs={"x": ("float32", None)})


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X, "n": N[:5]}, "12 of x, 5 of n"),
        ({"z": X, "m": N}, "no input named 'z'"),
        ({"x": X[..., :2], "n": N}, r"has shape \[12,1,2,2\]"),
        ({"x": X, "n": N + 2**40}, "does not fit int32"),
        ({"x": X, "n": N + 0.5}, "0.5 does not fit int32"),
        ({"x": X * 1e300, "n": N}, "does not fit float32"),
        ({"x": X.astype(str), "n": N}, "the values are string"),
        ({"x": X.astype(object), "n": N}, "unpickling"),
        ({"x": X[:0], "n": N[:0]}, "holds no sample"),
    ],
)
def test_wrong_arrays(tmp_path, arrays, words):
    np.savez(tmp_path / "all.npz", **arrays)
    with pytest.raises(RequestError, match=words):
        read(tmp_path / "all.npz")


def test_a_lone_batch_is_cut_so_that_outputs_can_vary(tmp_path):
    np.save(tmp_path / "x.npy", X[:11, 0])
    recorded = open_recorded(tmp_path, specs={"x": ("float32", (None, 2, 3))}, batches="split")
    samples = [recorded.get("main", index)["x"] for index in range(recorded.count("main"))]
    assert [len(sample) for sample in samples] == [2, 2, 2, 2, 2, 1]
    np.testing.assert_array_equal(np.concatenate(samples), X[:11, 0])


def test_values_that_look_like_the_end_of_a_zip_file(tmp_path):
    values = np.frombuffer(b"PK\x05\x06" + bytes(18), np.uint8)
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(read(tmp_path, specs={"x": ("uint8", (22,))})[0]["x"], values)


def test_only_a_tensors_own_integer_type_is_read_as_codes(tmp_path):
    specs = {"x": ("float32", (1,), Quantization(1.0, -128), (), "int8")}
    for dtype, real in (("int8", 228), ("uint8", 100)):
        np.save(tmp_path / "x.npy", np.array([100], dtype))
        assert read(tmp_path, specs=specs)[0]["x"] == real


def test_wrong_files(tmp_path):
    with pytest.raises(RequestError, match=r"holds no \.npy"):
        read(tmp_path)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", x=X)
    for path in (tmp_path / "x.npy", tmp_path / "x.npz"):
        whole = path.read_bytes()
        for content, words in ((b"", "is empty"), (whole[:-40], "not a valid"), (b"1,2,3\n", "not a valid")):
            path.write_bytes(content)
            with pytest.raises(RequestError, match=words):
                read(path, specs={"x": SPECS["x"]})


def test_linked_folders_are_read_once_and_a_dead_link_is_refused(tmp_path):
    for folder, part in (("samples/own", X[:5]), ("elsewhere", X[5:])):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / "x.npy", part)
    (tmp_path / "samples/rest").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../samples")
    np.testing.assert_array_equal([one["x"] for one in read(tmp_path / "samples", specs={"x": SPECS["x"]})], X)
    (tmp_path / "samples/unmounted").symlink_to("../nowhere")
    with pytest.raises(RequestError, match="unmounted is broken"):
        read(tmp_path / "samples", specs={"x": SPECS["x"]})


def test_an_array_that_is_named_is_read_from_a_hidden_folder_too(tmp_path):
    (tmp_path / ".keras").mkdir()
    np.save(tmp_path / ".keras/x.npy", X)
    np.save(tmp_path / "n.npy", N)
    assert len(read(tmp_path / ".keras/x.npy", tmp_path / "n.npy")) == len(X)


def test_an_npy_file_of_several_arrays_is_refused(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.save(file, X[0])
        np.save(file, X[1])
    with pytest.raises(RequestError, match="holds several arrays"):
        read(tmp_path, specs={"x": SPECS["x"]})


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bfloat16_is_read_though_the_format_has_no_name_for_it(tmp_path, dtype):
    np.savez(tmp_path / "all.npz", x=X.astype(numpy_dtype("bfloat16")))
    sample = read(tmp_path, specs={"x": (dtype, (1, 2, 3))})[1]["x"]
    np.testing.assert_array_equal(sample, X[1].astype(numpy_dtype(dtype)), strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_flipped_bit_is_refused_or_harmless(tmp_path, save):
    save(path := tmp_path / "all.npz", n=N[:2])
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        path.write_bytes((int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little"))
        with contextlib.suppress(RequestError):
            assert [one["n"].tolist() for one in read(path, specs={"n": SPECS["n"]})] == N[:2].tolist()


def test_a_vocabulary_keeps_its_spaces(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbf the\r\nthe\r\n\r\n \r\nend \r\n")
    assert VALUE_LISTS.read([f"x={tmp_path / 'words.txt'}"], "") == {"x": (" the", "the", " ", "end ")}
    options = InputOptions(input_values={"x": (" 1", " ", "True ")})
    assert settle_range("", TensorSpec("x", "int32", ()), options).values.tolist() == [1, 1]


def test_too_many_samples_are_refused(tmp_path):
    np.save(tmp_path / "n.npy", np.zeros(1_000_001, np.int8))
    with pytest.raises(RequestError, match="the limit is 1,000,000"):
        read(tmp_path, specs={"n": ("int32", ())})


@pytest.mark.parametrize("batch", [1, None])
def test_samples_stream(tmp_path, batch):
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros((400, 25_000), np.float32))
    tracemalloc.start()
    recorded = open_recorded(tmp_path, specs={"x": ("float32", (batch, 25_000))})
    shapes = [recorded.get("main", index)["x"].shape for index in range(recorded.count("main"))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shapes == [(1, 25_000)] * 400
    assert peak < 2_000_000


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_fortran_order_is_read_in_one_pass_and_in_bounded_memory(tmp_path, name):
    values = np.arange(2000 * 60 * 100, dtype=np.float32).reshape(2000, 60, 100)
    (np.save if name == "x.npy" else np.savez)(tmp_path / name, np.asfortranarray(values))
    recorded, start = open_recorded(tmp_path, specs={"x": ("float32", (60, 100))}), time.process_time()
    tracemalloc.start()
    assert all(np.array_equal(recorded.get("main", index)["x"], row) for index, row in enumerate(values))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.6
    assert time.process_time() - start < 10  # Reading all 48 MB for each row takes several times as long.
