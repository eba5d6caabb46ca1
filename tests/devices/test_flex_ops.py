"""Values, attributes and errors of single Flex nodes."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from on_host import start
from runtime_models import DELEGATES, KEY, assert_same, convert, edited, floats, spec, tf

import tflite_testing
from tflite_testing._core.errors import ModelError
from tflite_testing._tflite.flatbuffer import Flatbuffer


def erf_between_builtins(x):
    return {"y": tf.tanh(tf.math.erf(x * 2.0) + 0.5)}


@pytest.fixture(scope="module")
def erf_model():
    return convert(erf_between_builtins, spec([None, 3]))


@pytest.fixture(scope="module")
def inverse_model():
    return convert(lambda x: {"y": tf.linalg.inv(x + 0.0)}, spec([2, 2]))


@pytest.mark.parametrize(("delegate", "delegated"), [("none", 0), ("xnnpack", 3)])
def test_flex_runs_between_other_kernels_at_any_size(erf_model, delegate, delegated):
    runtime = start(erf_model, delegate)
    assert runtime.facts().flex_ops == ()
    for batch in (2, 300, 1, 0, 2):
        x = floats(batch, 3)
        assert_same(runtime.invoke(KEY, {"x": x}), erf_between_builtins(x))
    facts = runtime.facts()
    assert (facts.flex_ops, facts.delegated_ops, facts.total_ops) == (("FlexErf",), delegated, 4)
    assert facts.notes == (
        f"Flex ops ran on the host's TensorFlow {tf.__version__}, and not on a device's Flex library.",
    )


def test_the_public_delegate_serves_anyones_interpreter(erf_model):
    x = floats(2, 3)
    with pytest.raises(RuntimeError, match="FlexErf"):
        Interpreter(model_content=erf_model).get_signature_runner()(x=x)
    for interpreter_class in (Interpreter, tf.lite.Interpreter):
        interpreter = interpreter_class(
            model_content=erf_model, experimental_delegates=[tflite_testing.flex.delegate()]
        )
        with tf.Graph().as_default():  # A script in the style of TensorFlow 1.
            outputs = interpreter.get_signature_runner()(x=x)
        assert_same(outputs, erf_between_builtins(x))


def test_the_manuals_script_runs(erf_model, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "other_models.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(erf_model)
    script = {}
    exec(manual.partition("```python")[2].partition("```")[0], script)
    assert_same(script["outputs"], erf_between_builtins(np.ones((2, 3), "float32")))


DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", [*DTYPES.split(), "string"])
def test_every_dtype_as_matrix_scalar_and_empty(dtype):
    model = convert(lambda x: {"y": tf.raw_ops.DeepCopy(x=x)}, spec([None, None], dtype))
    runtime = start(model)
    values = np.arange(6).reshape(2, 3)
    values = np.array([[b"", b"a\0", b"\xff"]] * 2, object) if dtype == "string" else values.astype(dtype)
    for x in (values, values[:0], values[0, 1, ...]):
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": x})
    assert runtime.facts().flex_ops


def test_bfloat16_between_flex_nodes():
    def function(x):
        return {"y": tf.cast(tf.math.erf(tf.cast(x, tf.bfloat16)), tf.float32)}

    runtime, x = start(convert(function, spec([5]))), floats(5)
    assert_same(runtime.invoke(KEY, {"x": x}), function(x))
    assert "FlexErf" in runtime.facts().flex_ops


def test_several_outputs_whose_shapes_follow_the_values():
    def function(x):
        return dict(zip(("values", "index", "count"), tf.unique_with_counts(x, tf.int64), strict=True))

    runtime = start(convert(function, spec([None], "string")))
    for words in ([b"a", b"b", b"a"], [b"c"] * 3, []):
        x = np.array(words, object)
        assert_same(runtime.invoke(KEY, {"x": x}), function(tf.constant(x, tf.string)))


@pytest.mark.parametrize("delegate", DELEGATES)
def test_function_attributes_call_subgraphs_that_hold_flex_ops(delegate):
    def function(x, scale):
        rows = tf.data.Dataset.from_tensor_slices(x).map(lambda row: tf.math.erf(row) * scale)
        return {"y": rows.reduce(tf.zeros([2]), lambda total, row: total * 0.5 + row)}

    runtime = start(convert(function, spec([None, 2]), spec([], name="scale")), delegate)
    for rows in (3, 1):
        inputs = {"x": floats(rows, 2), "scale": np.float32(rows)}
        assert_same(runtime.invoke(KEY, inputs), function(**inputs))
    assert {"FlexErf", "FlexMapDataset", "FlexReduceDataset"} <= set(runtime.facts().flex_ops)


def test_an_error_inside_a_function_names_both_nodes():
    def function(x):
        return {"y": tf.data.Dataset.from_tensor_slices(x).reduce(tf.eye(2), lambda y, m: y + tf.linalg.inv(m))}

    runtime = start(convert(function, spec([None, 2, 2])))
    with pytest.raises(ModelError, match=r"FlexReduceDataset.*in its function.*FlexMatrixInverse.*not invertible"):
        runtime.invoke(KEY, {"x": np.zeros((1, 2, 2), "float32")})
    x = floats(3, 2, 2)
    assert_same(runtime.invoke(KEY, {"x": x}), function(x))


def test_an_ops_error_is_a_finding_that_names_the_node(inverse_model, capfd):
    runtime = start(inverse_model)
    with pytest.raises(ModelError) as caught:
        runtime.invoke(KEY, {"x": np.zeros((2, 2), "float32")})
    assert str(caught.value) == "Node 0 (FlexMatrixInverse) of subgraph 0 failed: Input is not invertible."
    assert "Exception ignored" not in capfd.readouterr().err
    assert_same(runtime.invoke(KEY, {"x": np.float32([[2, 0], [0, 4]])}), {"y": np.float32([[0.5, 0], [0, 0.25]])})


def test_an_ops_error_reaches_a_users_script_as_text():
    model = convert(lambda x: {"y": tf.strings.to_number(x)}, spec([1], "string"))
    interpreter = Interpreter(model_content=model, experimental_delegates=[tflite_testing.flex.delegate()])
    with pytest.raises(RuntimeError, match=r"Node 0 \(FlexStringToNumber\).*100%s %n"):
        interpreter.get_signature_runner()(x=np.array([b"100%s %n"], object))
    survivor = weakref.ref(interpreter)
    del interpreter
    gc.collect()
    assert survivor() is None


@pytest.mark.parametrize("options", [None, [1, 2, 3], [255] * 40])
def test_corrupt_options_are_a_finding(inverse_model, options):
    model = edited(inverse_model, lambda tree: setattr(tree.subgraphs[0].operators[0], "customOptions", options))
    with pytest.raises(ModelError, match="its options do not hold a TensorFlow MatrixInverse node"):
        start(model).invoke(KEY, {"x": floats(2, 2)})


def test_a_tensor_of_another_type_than_the_attributes_say_is_a_finding(inverse_model):
    model = edited(inverse_model, lambda tree: setattr(tree.subgraphs[0].tensors[-1], "type", 2))
    with pytest.raises(ModelError, match="is int32, where its attributes say float32"):
        start(model).invoke(KEY, {"x": floats(2, 2)})


def test_an_op_outside_the_allow_list_is_reported():
    model = convert(
        lambda x: {"y": tf.math.digamma(tf.math.erf(x))}, spec([2]), _experimental_allow_all_select_tf_ops=True
    )
    runtime = start(model)
    runtime.invoke(KEY, {"x": floats(2)})
    assert runtime.facts().flex_ops == ("FlexDigamma", "FlexErf")
    assert runtime.facts().notes[-1].endswith("missing from a device's standard Flex library: FlexDigamma.")


def test_v1_reference_variables_are_named_as_unsupported(inverse_model):
    def make_variable(tree):
        node_def = tf.compat.v1.NodeDef(op="VariableV2", attr={"dtype": {"type": 1}, "shape": {"shape": {}}})
        options = flexbuffers.Dumps([node_def.op, node_def.SerializeToString().decode()])
        tree.subgraphs[0].operators[0].customOptions = list(options)

    with pytest.raises(ModelError, match="VariableV2 uses v1 reference tensors, which are unsupported"):
        start(edited(inverse_model, make_variable)).invoke(KEY, {"x": floats(2, 2)})


@pytest.mark.parametrize("code", [b"FlexSwitch", b"Merge"])
def test_v1_control_flow_is_named_as_unsupported(inverse_model, code):
    model = edited(inverse_model, lambda tree: setattr(tree.operatorCodes[0], "customCode", code))
    with pytest.raises(ModelError, match=rf"v1 control flow \({code.decode()}\), which is unsupported"):
        start(model)


def test_tensors_between_flex_nodes_can_be_inspected():
    model = convert(lambda x: {"y": tf.math.erf(tf.math.erf(x))}, spec([3]))
    runtime, x = start(model, keep_tensors=True), floats(3)
    runtime.invoke(KEY, {"x": x})
    np.testing.assert_array_equal(runtime.tensor(0, Flatbuffer.read(model).ops(0)[0].outputs[0]), tf.math.erf(x))


@pytest.mark.parametrize(
    ("sample", "expected"), [("multi_add_flex.bin", 6), ("softplus_flex.bin", np.log1p(np.exp(2)))]
)
def test_litert_samples_give_the_right_values(shared_samples, sample, expected):
    path = shared_samples / "litert_testdata" / sample
    inputs = Flatbuffer.read(path).signatures()[KEY].inputs
    outputs = start(path).invoke(KEY, {name: np.full(x.shape, 2, x.dtype) for name, x in inputs.items()})
    np.testing.assert_allclose(np.concatenate(list(outputs.values())), expected, rtol=1e-6)
