"""Tensor lists, variables, tables and random state: what has no bytes to copy, and what must not outlive its time."""

import ctypes
import gc
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from on_host import start
from runtime_models import DELEGATES, KEY, assert_same, convert, convert_module, floats, spec, tf

from tflite_testing import flex


def running_sums(x):
    """A tensor list that grows across WHILE, written in one branch of IF or the other."""
    sums = tf.TensorArray(tf.float32, size=0, dynamic_size=True, element_shape=[None])
    total = tf.zeros_like(x[0])
    for step in tf.range(tf.shape(x)[0]):
        total += x[step]
        if total[0] > 0:  # noqa: SIM108
            sums = sums.write(step, tf.math.erf(total))
        else:
            sums = sums.write(step, -total)
    return {"y": sums.stack()}


@pytest.fixture(scope="module")
def list_model():
    return convert(running_sums, spec([None, None]))


@pytest.mark.parametrize("delegate", DELEGATES)
def test_tensor_lists_cross_while_and_if(list_model, delegate):
    runtime = start(list_model, delegate)
    for shape in ((3, 2), (100, 5), (1, 1)):
        x = floats(*shape, seed=2)
        assert_same(runtime.invoke(KEY, {"x": x}), running_sums(tf.constant(x)))
    assert {"FlexTensorListSetItem", "FlexTensorListStack", "FlexErf"} <= set(runtime.facts().flex_ops)


def test_an_op_in_a_branch_not_taken_is_not_listed(list_model):
    runtime = start(list_model)
    runtime.invoke(KEY, {"x": -np.ones((2, 2), "float32")})
    assert "FlexTensorListStack" in runtime.facts().flex_ops
    assert "FlexErf" not in runtime.facts().flex_ops


@pytest.fixture(scope="module")
def stateful_model():
    module = tf.Module()
    module.counts = tf.Variable([10.0, 20.0])
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    def count(x):
        for step in tf.range(tf.size(x)):
            if x[step] >= 0:
                tf.raw_ops.ResourceScatterAdd(resource=module.counts.handle, indices=[x[step]], updates=[1.0])
        return {"y": module.counts.read_value()}

    def store(x):
        module.table.insert(x, tf.cast(tf.strings.length(x), tf.int64))
        return {"y": module.table.size()}

    signatures = {
        "count": tf.function(count).get_concrete_function(spec([None], "int32")),
        "store": tf.function(store).get_concrete_function(spec([None], "string")),
        "find": tf.function(lambda x: {"y": module.table.lookup(x)}).get_concrete_function(spec([None], "string")),
    }
    return convert_module(module, signatures)


WORDS = np.array([b"one", b"three"], object)


@pytest.mark.parametrize("delegate", DELEGATES)
def test_variables_and_tables_last_until_a_reset(stateful_model, delegate):
    runtime = start(stateful_model, delegate)
    for _ in range(2):
        assert runtime.invoke("count", {"x": np.int32([0, -1, 1, 1])})["y"].tolist() == [11, 22]
        assert runtime.invoke("count", {"x": np.int32([0])})["y"].tolist() == [12, 22]
        assert runtime.invoke("find", {"x": WORDS})["y"].tolist() == [-1, -1]
        assert runtime.invoke("store", {"x": WORDS[1:]})["y"] == 1
        assert runtime.invoke("find", {"x": WORDS})["y"].tolist() == [-1, 5]
        runtime.reset()
    assert {"FlexAssignVariableOp", "FlexMutableHashTableV2"} <= set(runtime.facts().flex_ops)


def test_interpreters_that_share_a_delegate_share_no_state(stateful_model):
    delegate = flex.delegate()
    first, second = (Interpreter(model_content=stateful_model, experimental_delegates=[delegate]) for _ in range(2))
    first.get_signature_runner("store")(x=WORDS)
    assert second.get_signature_runner("find")(x=WORDS)["y"].tolist() == [-1, -1]
    del second
    assert first.get_signature_runner("find")(x=WORDS)["y"].tolist() == [3, 5]


def test_a_static_table_is_filled_for_each_interpreter():
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["one", "two"], [0.5, 1.5]), -1.0)
    find = tf.function(lambda x: {"y": module.table.lookup(x)}).get_concrete_function(spec([None], "string"))
    runtime = start(convert_module(module, find))
    for _ in range(2):
        assert runtime.invoke(KEY, {"x": WORDS})["y"].tolist() == [0.5, -1]
        runtime.reset()
    assert "FlexHashTableV2" in runtime.facts().flex_ops


def test_seeded_random_ops_advance_and_start_again_as_in_tensorflow():
    def draw(x):
        return {"y": tf.raw_ops.TruncatedNormal(shape=tf.shape(x), dtype=tf.float32, seed=1, seed2=2)}

    reference, x = tf.function(draw), floats(4)
    expected = [reference(x), reference(x)]
    runtime = start(convert(draw, spec([None])))
    for _ in range(2):
        for outputs in expected:
            assert_same(runtime.invoke(KEY, {"x": x}), outputs)
        runtime.reset()
    assert runtime.facts().flex_ops == ("FlexTruncatedNormal",)


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


def growth(step, warm_up, count):
    """The bytes that `count` steps leave allocated, in C and in Python. The resident size is too coarse to tell."""
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc")
    mallinfo = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))

    def allocated_after(steps):
        for index in range(steps):
            step(index)
        gc.collect()
        info = mallinfo()
        return info.used + info.mapped + 64 * sys.getallocatedblocks()

    before = allocated_after(warm_up)
    return allocated_after(count) - before


def test_memory_is_flat_over_ten_thousand_calls():
    def function(x):
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[-1])
        _, last = tf.raw_ops.TensorListPopBack(input_handle=items, element_shape=[-1], element_dtype=tf.float32)
        return {"y": tf.strings.as_string(last)}

    runtime = start(convert(function, spec([None, None])), "xnnpack")
    inputs = [{"x": floats(rows, rows)} for rows in (2, 3)]
    # The smallest block that malloc gives, leaked once in each call, would come to 320 KB.
    assert growth(lambda index: runtime.invoke(KEY, inputs[index % 2]), 500, 10_000) < 100_000
    assert {"FlexTensorListPopBack", "FlexAsString"} <= set(runtime.facts().flex_ops)


def test_the_tensor_arrays_of_a_v1_loop_run_and_are_freed():
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 500], "x")
            converter = v1.lite.TFLiteConverter.from_session(session, [x], [tf.identity(tf.scan(tf.add, x), "y")])
    finally:
        v1.enable_control_flow_v2()
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    runtime, inputs = start(converter.convert()), {"x": floats(2, 500)}
    assert_same(runtime.invoke(KEY, inputs), {"y": np.cumsum(inputs["x"], axis=0)})
    assert "FlexTensorArrayV3" in runtime.facts().flex_ops
    assert growth(lambda _: runtime.invoke(KEY, inputs), 30, 200) < 100_000


def test_an_interpreters_tables_are_freed_with_it(stateful_model):
    runtime = start(stateful_model)
    megabyte = {"x": np.array([bytes(1_000_000)], object)}

    def fill_and_reset(_):
        runtime.invoke("store", megabyte)
        runtime.reset()

    assert growth(fill_and_reset, 2, 10) < 1_000_000
