"""Each kind of value that TensorFlow's `lite/testing` writes into an archive, with expected values from NumPy.

The archives are written here, and not by the library, whose writer could share a mistake with its reader.
"""

import struct

import numpy as np
import pytest
from archives import write_members


def encode(values):
    if values.dtype.kind == "S":
        strings = values.ravel().tolist()
        offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
        return (struct.pack(f"<{len(offsets) + 1}i", len(strings), *offsets) + b"".join(strings)).hex()
    if values.dtype.kind == "c":
        return ",".join(f"{value.real:.9f}{value.imag:+.9f}j" for value in values.ravel())
    return ",".join(f"{float(value):.9f}" for value in values.ravel())


def write_archive(path, label, model, x, outputs):
    def block(kind, key, value):
        return f'  {kind} {{\n    key: "{key}"\n    value: "{value}"\n  }}\n'

    def shape(values):
        return ",".join(map(str, values.shape))

    results = "".join(
        block("output", key, encode(values)) + block("output_shape", key, shape(values))
        for key, values in outputs.items()
    )
    script = (
        f'load_model: "{label}.bin"\n'
        f"reshape {{\n{block('input', 'x', shape(x))}}}\n"
        f"invoke {{\n{block('input', 'x', encode(x))}{results}}}\n"
    )
    members = {"manifest.txt": f"./{label}\n", f"./{label}.bin": model.read_bytes(), f"./{label}_tests.txt": script}
    return write_members(path, members)


@pytest.fixture
def check(lab):
    """Asserts that an archive passes with both delegates, and fails once its last output is `wrong`."""

    def run(function, x, outputs, wrong, *, module=None, label="case", conversion=(), flags=()):
        dtype = "string" if x.dtype.kind == "S" else x.dtype.name
        model = lab.convert(lab.save(function, module, x=(x.shape, dtype)), *conversion)
        right = write_archive(lab.folder / "right.zip", label, model, x, outputs)
        for delegate in ("--use_xnnpack", "--nouse_xnnpack"):
            outcome = lab.cli("run", right, delegate, *flags)
            assert (outcome.status, "1 of 1 cases passed" in outcome.out) == (0, True), outcome.text
        altered = write_archive(lab.folder / "altered.zip", label, model, x, outputs | {list(outputs)[-1]: wrong})
        outcome = lab.cli("run", altered, *flags)
        assert (outcome.status, ", 1 failed" in outcome.out) == (1, True), outcome.text

    return run


def test_a_complex_scalar(tf, check):
    check(lambda x: {"y": tf.abs(x)}, np.array(-5 - 12j, "complex64"), {"y": np.array(13.0)}, np.array(14.0))


def test_bools_are_written_as_floats(tf, check):
    x = np.array([True, False])
    check(lambda x: {"y": tf.logical_not(x)}, x, {"y": ~x}, np.array([False, False]))


def test_strings_are_looked_up_in_a_table(tf, check):
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(["ant", "bee"], tf.constant([6, 4], "int64"))
    module.table = tf.lookup.StaticHashTable(entries, -1)
    x, outputs = np.array([b"bee", b"", b"ant"]), {"legs/Find": np.array([4, -1, 6])}
    check(lambda x: {"legs/Find": module.table.lookup(x)}, x, outputs, np.array([4, -1, 7]), module=module)


def test_two_outputs_whose_sizes_follow_the_values(tf, check):
    def unique(x):
        return dict(zip(("values", "positions"), tf.unique(x), strict=True))

    outputs = {"values": np.array([7, -2]), "positions": np.array([0, 1, 0])}
    check(unique, np.array([7, -2, 7], "int32"), outputs, np.array([0, 1, 1]))


def test_an_empty_output(tf, check):
    check(lambda x: {"y": tf.where(x)}, np.array([False, False]), {"y": np.zeros((0, 1))}, np.zeros((1, 1)))


def test_a_custom_op_that_the_host_computes(tf, check):
    y = np.arange(8.0).reshape(2, 4)
    options = {"conversion": ["--allow_custom_ops"], "flags": ["--host_custom_ops=IRFFT2D"]}
    x = np.fft.rfft2(y).astype("complex64")
    check(lambda x: {"y": tf.signal.irfft2d(x, [2, 4])}, x, {"y": y}, y[::-1], **options)


def test_a_label_that_says_quantized_widens_the_tolerance(tf, check):
    x = np.array([-0.7, 0.4, 0.9], "float32")
    options = {"label": "tanh_fully_quantize=True,shape=[3]", "conversion": ["--quantization=int8"]}
    check(lambda x: {"y": tf.tanh(x)}, x, {"y": np.tanh(x) * 1.1}, np.tanh(x) * 1.5, **options)
