import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from on_host import start
from runtime_models import DELEGATES, KEY, assert_same, convert, convert_module, edited, floats, spec, tf

from tflite_testing._core.errors import ModelError
from tflite_testing._tflite.flatbuffer import Flatbuffer, schema


@pytest.fixture(scope="module")
def mixed():
    """XNNPACK takes MUL and ADD, and has no CUMSUM."""
    return convert(lambda x: {"y": tf.cumsum(x * 3.0, axis=1) + 1.0}, spec([None, 3]))


def test_only_xnnpack_delegates(mixed):
    x = floats(2, 3)
    for delegate, delegated in (("none", 0), ("xnnpack", 2)):
        runtime = start(mixed, delegate)
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": np.cumsum(x * 3, axis=1) + 1})
        runtime.reset()
        facts = runtime.facts()
        assert (facts.total_ops, facts.delegated_ops, facts.notes) == (3, delegated, ())
        assert facts.runtime.startswith("ai-edge-litert ")


def test_the_ops_that_xnnpack_leaves_are_known_without_a_run(mixed):
    assert [(op.subgraph, op.index) for op in start(mixed, "xnnpack").undelegated_ops()] == [(0, 1)]


def test_xnnpack_that_takes_nothing_says_so():
    runtime = start(convert(lambda x: {"y": tf.cumsum(x)}, spec([3])), "xnnpack")
    runtime.invoke(KEY, {"x": floats(3)})
    assert runtime.facts().delegated_ops == 0
    assert "XNNPACK ran none of the model's ops" in runtime.facts().notes[0]


def test_ops_inside_a_loop_are_counted():
    def loop(x, n):
        return {"y": tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.tanh(y * 2.0)), (0, x))[1]}

    runtime = start(convert(loop, spec([4]), spec([], "int32", "n")), "xnnpack")
    x = floats(4)
    assert_same(runtime.invoke(KEY, {"x": x, "n": np.int32(2)}), {"y": np.tanh(np.tanh(x * 2) * 2)})
    assert runtime.facts().delegated_ops == 2


@pytest.mark.parametrize("delegate", DELEGATES)
def test_resizes_between_calls(mixed, delegate):
    runtime = start(mixed, delegate)
    for batch in (1, 5, 5, 0, 2):
        x = floats(batch, 3, seed=batch)
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": np.cumsum(x * 3, axis=1) + 1})


def passthrough(dtype):
    """The converter refuses some input types that the runtime has, so the type is set afterwards."""

    def retype(tree):
        for tensor in tree.subgraphs[0].tensors:
            tensor.type = getattr(schema.TensorType, dtype.upper())

    return edited(convert(lambda x: {"y": x}, spec([None, None])), retype)


NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 bfloat16"


@pytest.mark.parametrize("dtype", NUMBERS.split())
def test_every_dtype_comes_back(dtype):
    runtime = start(passthrough(dtype))
    values = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    for x in (values, values.T, values[:0], values[1, 2, ...]):
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": x})


def test_strings_keep_every_byte():
    runtime = start(passthrough("string"))
    for value in (b"", b"ends in zero\0", [[b"\xff", b""], ["é".encode(), b"a\0"]], np.empty((0, 2))):
        x = np.array(value, object)
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": x})


def test_both_of_numpys_int64_types_are_taken():
    x = np.ones((1, 2), np.longlong)
    assert_same(start(passthrough("int64")).invoke(KEY, {"x": x}), {"y": x})


def test_an_empty_output_is_a_result():
    runtime = start(convert(lambda x: {"y": tf.where(x > 0)}, spec([3])))
    assert_same(runtime.invoke(KEY, {"x": -np.ones(3, "float32")}), {"y": np.empty((0, 1), "int64")})


@pytest.mark.parametrize("delegate", DELEGATES)
def test_signatures_share_state_until_a_reset(delegate):
    module = tf.Module()
    module.total = tf.Variable([1.0, 1.0])
    add = tf.function(lambda x: {"total": module.total.assign_add(x)}).get_concrete_function(spec([2]))
    scale = tf.function(lambda x: {"y": x * module.total}).get_concrete_function(spec([None, 2]))
    runtime = start(convert_module(module, {"add": add, "scale": scale}), delegate)
    x = floats(3, 2)
    for _ in range(2):
        assert_same(runtime.invoke("scale", {"x": x}), {"y": x})
        runtime.invoke("add", {"x": np.float32([1, 2])})
        assert_same(runtime.invoke("scale", {"x": x[:2]}), {"y": x[:2] * np.float32([2, 3])})
        runtime.reset()


def test_a_model_without_signatures_runs_under_its_tensors_names(mixed, tmp_path):
    path = tmp_path / "modèle 1.tflite"
    path.write_bytes(edited(mixed, lambda tree: setattr(tree, "signatureDefs", None)))
    signature = Flatbuffer.read(path).signatures()[KEY]
    (source,), (result,) = signature.inputs, signature.outputs
    x = floats(2, 3)
    assert_same(start(path).invoke(KEY, {source: x}), {result: np.cumsum(x * 3, axis=1) + 1})


def test_inner_tensors_can_be_preserved(mixed):
    runtime, x = start(mixed, keep_tensors=True), floats(2, 3)
    runtime.invoke(KEY, {"x": x})
    (product,) = Flatbuffer.read(mixed).ops(0)[0].outputs
    np.testing.assert_array_equal(runtime.tensor(0, product), x * 3)


def test_a_kernels_error_is_a_finding_and_the_next_call_works():
    runtime = start(convert(lambda x: {"y": tf.gather([1.0, 2.0], x)}, spec([1], "int32")))
    with pytest.raises(ModelError, match=r"could not run the model.*GATHER") as caught:
        runtime.invoke(KEY, {"x": np.int32([9])})
    assert caught.value.kind == "run"
    assert_same(runtime.invoke(KEY, {"x": np.int32([1])}), {"y": np.float32([2])})


@pytest.mark.parametrize(
    ("key", "inputs", "words"),
    [
        ("serving", {"x": floats(1, 3)}, "no signature 'serving'"),
        (KEY, {}, r"takes the inputs \['x'\]"),
        (KEY, {"x": np.ones((1, 3))}, "FLOAT64"),
    ],
)
def test_a_wrong_call_is_a_finding(mixed, key, inputs, words):
    with pytest.raises(ModelError, match=words):
        start(mixed).invoke(key, inputs)


def test_every_op_and_version_that_the_runtime_lacks_is_named(mixed):
    def modernize(tree):
        tree.operatorCodes[0].version = 50
        tree.operatorCodes[1].builtinCode = 9999

    with pytest.raises(ModelError, match=r"lacks MUL version 50 \(it has versions up to \d+\), BUILTIN_9999 version 1"):
        start(edited(mixed, modernize))


def test_builtin_ops_need_no_tensorflow(mixed, tmp_path):
    (tmp_path / "model").write_bytes(mixed)
    program = """
import pathlib, sys, numpy
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._tflite.flatbuffer import Flatbuffer
runtime = Xnnpack().load(Flatbuffer.read(pathlib.Path(sys.argv[1])))
runtime.invoke(sys.argv[2], {"x": numpy.ones((1, 3), "float32")})
sys.exit("tensorflow" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model", KEY], check=True, timeout=60)


def test_num_threads_reaches_the_interpreter(mixed):
    def new_threads(**options):
        before = set(os.listdir("/proc/self/task"))
        loaded = start(mixed, "xnnpack", **options)
        loaded.undelegated_ops()
        return len(set(os.listdir("/proc/self/task")) - before)

    assert new_threads() == 0
    assert new_threads(num_threads=2) >= 1
