"""What the converter writes into the operator table. Each model goes through `tflite-testing convert`."""

import copy
import ctypes
import platform
from pathlib import Path

import numpy as np
import pytest
from on_host import start

from tflite_testing import analyze
from tflite_testing._inspect.runtime_versions import FIRST_RELEASES
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, schema

FLEX = "--conversion_mode=with-flex"
CUSTOM = "--allow_custom_ops"
V1_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration")


@pytest.fixture
def convert(cli, tf, tmp_path):
    """Converts the graph that `build` makes of its input. The outcome's `model` is the file."""

    def run(build, *flags, dtype="float32", shape=(1, 6, 6, 2)):
        with tf.Graph().as_default() as graph:
            tf.identity(build(tf.compat.v1.placeholder(dtype, shape, name="x")), name="y")
        source, model = tmp_path / "graph.pb", tmp_path / "model.tflite"
        source.write_bytes(graph.as_graph_def().SerializeToString())
        model.unlink(missing_ok=True)
        names = ("--input_layer=x", "--output_layer=y")
        outcome = cli("convert", f"--tensorflow_model={source}", f"--output_file={model}", *names, *flags)
        outcome.model = model
        return outcome

    return run


@pytest.fixture
def v1_control_flow(tf):
    tf.compat.v1.disable_control_flow_v2()
    yield
    tf.compat.v1.enable_control_flow_v2()


def table(path):
    return [(code["builtin_code"], code["custom_code"], code["version"]) for code in analyze(path)["operator_codes"]]


def builtin(name, version=1):
    return (getattr(schema.BuiltinOperator, name), None, version)


def custom(name):
    return (schema.BuiltinOperator.CUSTOM, name, 1)


def entries_of_ops(path):
    return [table(path)[op["opcode_index"]] for graph in analyze(path)["subgraphs"] for op in graph["ops"]]


def depthwise(tf, x, dilation):
    kernel = np.arange(18, dtype=np.float32).reshape(3, 3, 2, 1) + dilation
    return tf.raw_ops.DepthwiseConv2dNative(
        input=x, filter=kernel, strides=[1] * 4, padding="SAME", dilations=[1, dilation, dilation, 1]
    )


def test_each_code_is_listed_once_and_each_op_points_to_its_own(convert, tf):
    model = convert(lambda x: tf.sin(tf.math.erf(tf.math.cosh(tf.cos(tf.math.erf(tf.sin(x)))))), FLEX).model
    sin, cos, erf, cosh = builtin("SIN"), builtin("COS"), custom("FlexErf"), custom("FlexCosh")
    assert entries_of_ops(model) == [sin, erf, cos, cosh, erf, sin]
    assert table(model) == [sin, erf, cos, cosh]


def test_subgraphs_share_one_table(convert, tf):
    model = convert(lambda x: tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: tf.sin(tf.cos(x))), shape=[2]).model
    assert entries_of_ops(model).count(builtin("SIN")) == 2
    assert table(model).count(builtin("SIN")) == 1


@pytest.mark.parametrize(("dilation", "version"), [(1, 1), (2, 2)])
def test_dilation_raises_the_version_of_a_depthwise_convolution(convert, tf, dilation, version):
    assert table(convert(lambda x: depthwise(tf, x, dilation)).model) == [builtin("DEPTHWISE_CONV_2D", version)]


def test_one_op_at_two_versions(convert, models, cli, tf):
    plain, dilated = builtin("DEPTHWISE_CONV_2D", 1), builtin("DEPTHWISE_CONV_2D", 2)
    merged = convert(lambda x: depthwise(tf, depthwise(tf, x, 1), 2)).model
    # The format allows an entry for each version, but this converter writes one, at the newer version.
    assert (table(merged), entries_of_ops(merged)) == ([dilated], [dilated, dilated])

    def an_entry_for_each(model):
        model.operatorCodes.append(copy.copy(model.operatorCodes[0]))
        model.operatorCodes[1].version = 1
        model.subgraphs[0].operators[0].opcodeIndex = 1

    split = models.edit(merged, an_entry_for_each)
    assert (table(split), entries_of_ops(split)) == ([dilated, plain], [plain, dilated])
    inputs = {"x": np.random.default_rng(0).random((1, 6, 6, 2), np.float32)}
    np.testing.assert_equal(*(start(path).invoke("serving_default", inputs) for path in (split, merged)))
    assert "1 op is too new" in cli("contract", split, "--max_op_versions=DEPTHWISE_CONV_2D=1").out


@pytest.mark.parametrize(("flag", "name", "is_flex"), [(CUSTOM, "Erf", False), (FLEX, "FlexErf", True)])
def test_an_unknown_op_is_custom_or_flex_where_that_is_allowed(convert, tf, flag, name, is_flex):
    model = convert(tf.math.erf, flag).model
    assert table(model) == [custom(name)]
    assert analyze(model)["operator_codes"][0]["flex"] is is_flex


def test_an_unknown_op_is_otherwise_an_error_that_names_it(convert, tf):
    outcome = convert(tf.math.erf)
    assert (outcome.status, outcome.model.exists()) == (1, False)
    assert "Erf" in outcome.out


@pytest.mark.parametrize(("dtype", "entry"), [("float32", builtin("SIN")), ("float64", custom("FlexSin"))])
def test_an_op_is_builtin_for_one_dtype_and_flex_for_another(convert, tf, dtype, entry):
    assert table(convert(tf.sin, FLEX, dtype=dtype).model) == [entry]


@pytest.mark.parametrize("kind", ["IF", "WHILE"])
def test_v1_control_flow_becomes_a_builtin_op_and_never_flex(convert, tf, v1_control_flow, kind):
    def build(x):
        if kind == "IF":
            y = tf.cond(x > 0, lambda: x + 1, lambda: x * 2)
        else:
            y = tf.while_loop(lambda v: v < 9, lambda v: v + 1, [x])
        assert {"Switch", "Merge"} <= {op.type for op in x.graph.get_operations()}
        return y

    codes = analyze(convert(build, FLEX, shape=[]).model)["operator_codes"]
    assert kind in [code["name"] for code in codes]
    assert not any(code["custom_code"] for code in codes)


@pytest.mark.parametrize("op", V1_CONTROL_FLOW)
def test_a_lone_op_of_v1_control_flow_is_never_flex(convert, tf, op):
    builders = {
        "Switch": lambda x: tf.raw_ops.Switch(data=x, pred=x > 0)[1],
        "Merge": lambda x: tf.raw_ops.Merge(inputs=[x + 1, x * 2])[0],
        "Enter": lambda x: tf.raw_ops.Enter(data=x, frame_name="loop"),
        "Exit": lambda x: tf.raw_ops.Exit(data=x),
        "NextIteration": lambda x: tf.raw_ops.NextIteration(data=x),
    }
    outcome = convert(builders[op], FLEX, shape=[])
    assert (outcome.status, outcome.model.exists()) == (1, False)
    assert outcome.out.startswith("FAIL (convert)")


@pytest.mark.parametrize(("columns", "dtype"), [(32, "int8"), (31, "float32")])
def test_quantizing_weights_shrinks_tensors_of_1024_values_or_more(convert, tf, columns, dtype):
    matrix = np.random.default_rng(0).standard_normal((32, columns)).astype(np.float32)
    plain, quantized = (
        analyze(convert(lambda x: tf.matmul(x, matrix), *flags, shape=[1, 32]).model)
        for flags in ([], ["--quantization=dynamic"])
    )
    assert quantized["constant_bytes_by_dtype"] == {dtype: matrix.size * np.dtype(dtype).itemsize}
    assert (quantized["size_bytes"] < 0.6 * plain["size_bytes"]) is (dtype == "int8")


@pytest.mark.parametrize("name", ["dense", "dynamic_range", "float16", "int8", "partly_int8", "loop"])
def test_the_recorded_runtime_is_that_of_the_newest_op(models, name):
    report = analyze(getattr(models, name))
    releases = [code["min_runtime_version"] for code in report["operator_codes"]]
    assert max(releases, key=lambda text: [*map(int, text.split("."))]) == report["recorded_min_runtime_version"]


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="calls C++ by its ABI")
def test_our_table_of_releases_is_tensorflows(tf):
    library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
    find_release = library._ZN6tflite30FindMinimumRuntimeVersionForOpB5cxx11ENS_15BuiltinOperatorEi

    def release(code, version):
        text = (ctypes.c_void_p * 4)()  # The std::string that it returns: a pointer, a length and its own storage.
        find_release(text, code, version)
        return ctypes.string_at(text[0], text[1] or 0).decode().removesuffix(".0") or "-"

    rows = {name: " ".join(release(code, n) for n in range(1, 32)).rstrip(" -") for code, name in BUILTIN_NAMES.items()}
    assert {name: row for name, row in rows.items() if row} == FIRST_RELEASES
