"""GraphDefs as sources: what is found in them, what they compute, and what they convert to."""

import numpy as np
import pytest
from on_host import start

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions

KEY = "serving_default"
pytestmark = pytest.mark.usefixtures("tf")


def floats(*values):
    return np.array(values, np.float32)


def invoke(model, **inputs):
    return {name: value.tolist() for name, value in start(model.content).invoke(KEY, inputs).items()}


@pytest.mark.parametrize("name", ["multi_add.pb", "multi_add.pbtxt"])
def test_inputs_and_outputs_are_found(testdata, name):
    source = load_source(SourceOptions(testdata / name))
    signature = source.signatures()[KEY]
    assert {name: spec.describe() for name, spec in signature.inputs.items()} == dict.fromkeys(
        "abcd", "float32[1,8,8,3]"
    )
    sample = {name: np.full((1, 8, 8, 3), 10**power, np.float32) for power, name in enumerate("abcd")}
    assert {name: value.max() for name, value in source.run(KEY, sample).items()} == {"x": 111, "y": 1110}


def test_leftovers_of_building_a_graph_are_neither_inputs_nor_outputs(write_graph):
    def build(v1):
        x = v1.placeholder(v1.float32, [2], "x")
        v1.placeholder(v1.float32, [2], "unused")
        v1.constant(3.0, name="stray")
        with v1.control_dependencies([v1.assert_less(x, 9.0)]):
            y = v1.multiply(x, v1.placeholder_with_default(2.0, [], "gain"), "y")
        v1.group(y, name="all")

    signature = load_source(SourceOptions(write_graph(build))).signatures()[KEY]
    assert (list(signature.inputs), list(signature.outputs)) == (["x"], ["y"])


def test_every_result_of_a_last_node_is_an_output(write_graph):
    def build(v1):
        x = v1.placeholder(v1.float32, [3], "x")
        v1.unstack(x, name="each")
        v1.math.top_k(x, name="top")
        v1.identity_n([x, x], "both")

    outputs = load_source(SourceOptions(write_graph(build))).signatures()[KEY].outputs
    assert list(outputs) == ["each", "each:1", "each:2", "top", "top:1", "both", "both:1"]


def split_and_subtract(v1):
    low, high = v1.split(v1.exp(v1.placeholder(v1.float32, [4], "x"), "middle"), 2, name="split")
    v1.subtract(low, high, "y")


def test_an_intermediate_tensor_is_an_input_and_a_second_result_an_output(write_graph, convert):
    path = write_graph(split_and_subtract)
    expected = {"split:1": [5, 9], "y": [-4, -7]}
    source = load_source(SourceOptions(path, ("middle",), output_layer=("split:1", "y")))
    assert {name: out.tolist() for name, out in source.run(KEY, {"middle": floats(1, 2, 5, 9)}).items()} == expected
    model = convert(path, "--input_layer=middle", "--output_layer=split:1,y")
    assert invoke(model, middle=floats(1, 2, 5, 9)) == expected


def test_both_results_of_a_node_are_inputs(write_graph, convert):
    model = convert(write_graph(split_and_subtract), "--input_layer=split:1,split:0")
    assert invoke(model, **{"split": floats(1, 2), "split:1": floats(5, 9)}) == {"y": [-4, -7]}


def test_outputs_that_are_one_tensor_or_an_input_keep_their_names(write_graph, convert):
    def build(v1):
        x = v1.placeholder(v1.float32, [1], "x")
        v1.identity(v1.negative(x, "first"), "second")

    model = convert(write_graph(build), "--output_layer=second,x,first")
    assert invoke(model, x=floats(2)) == {"second": [-2], "x": [2], "first": [-2]}


def test_a_table_is_filled_on_both_sides(write_graph, convert):
    def build(v1):
        entries = v1.lookup.KeyValueTensorInitializer(["cat", "dog"], v1.constant([4, 7], v1.int64))
        v1.identity(v1.lookup.StaticHashTable(entries, -1).lookup(v1.placeholder(v1.string, [3], "words")), "ids")
        v1.tables_initializer()

    path = write_graph(build)
    words = np.array([b"dog", b"eel", b"cat"], object)
    source = load_source(SourceOptions(path))
    assert source.run(KEY, {"words": words})["ids"].tolist() == [7, -1, 4]
    assert source.traits(KEY).lookup_ops == ("LookupTableFindV2",)
    assert not source.traits(KEY).stateful
    assert invoke(convert(path), words=words) == {"ids": [7, -1, 4]}


def test_a_shape_fixes_dynamic_dimensions(testdata, convert):
    assert convert(testdata / "small_conv.pb").signatures()[KEY].inputs["image"].shape == (None, 8, 8, 3)
    fixed = convert(testdata / "small_conv.pb", "--input_layer_shape=5,?,8,3").signatures()[KEY]
    assert (fixed.inputs["image"].shape, fixed.outputs["logits"].shape) == ((5, 8, 8, 3), (5, 10))


@pytest.mark.parametrize("inside_a_function", [False, True])
def test_the_reference_runs_the_graph_as_written(tf, write_graph, inside_a_function):
    def build(v1):
        def gather(values, index):
            return v1.gather(values, index) * v1.zeros([1])  # Grappler would drop the gather, and its check.

        function = tf.function(gather, autograph=False) if inside_a_function else gather
        v1.identity(function(v1.placeholder(v1.float32, [2], "values"), v1.placeholder(v1.int32, [1], "index")), "y")

    source = load_source(SourceOptions(write_graph(build)))
    assert np.isnan(source.run(KEY, {"values": floats(np.inf, 1), "index": np.array([0], np.int32)})["y"])
    with pytest.raises(InputsRejected, match=r"^indices\[0\] = 7 is not in \[0, 2\) \(at GatherV2\)$"):
        source.run(KEY, {"values": floats(1, 2), "index": np.array([7], np.int32)})
    with pytest.raises(InputsRejected, match="shape"):
        source.run(KEY, {"values": floats(1, 2, 3), "index": np.array([0], np.int32)})


def test_scalars_and_strings_come_back_as_arrays(write_graph):
    path = write_graph(lambda v1: v1.string_join([v1.placeholder(v1.string, [], "text"), "\0"], name="y"))
    result = load_source(SourceOptions(path)).run(KEY, {"text": np.array(b"a", object)})["y"]
    assert (result.shape, result.dtype, result.item()) == ((), object, b"a\0")


def test_reset_rewinds_a_seeded_random_op(write_graph):
    source = load_source(SourceOptions(write_graph(lambda v1: v1.identity(v1.random_uniform([4], seed=3), "y"))))
    assert source.traits(KEY).random_ops == ("RandomUniform",)
    first, second = (source.run(KEY, {})["y"].tolist() for _ in range(2))
    source.reset()
    assert source.run(KEY, {})["y"].tolist() == first != second


CUSTOM_OP_GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: 2 } } } } }
node { name: "y" op: "Wobble" input: "x" }
"""
WOBBLE = "name: 'Wobble' input_arg: { name: 'x' type: DT_FLOAT } output_arg: { name: 'y' type: DT_FLOAT }"


def test_an_op_that_tensorflow_lacks_converts_as_a_custom_op(tmp_path, convert, try_convert):
    path = tmp_path / "custom.pbtxt"
    path.write_text(CUSTOM_OP_GRAPH)
    assert "Name them in output_layer" in try_convert(path).err
    outcome = try_convert(path, "--output_layer=y")
    assert outcome.status == 1
    assert "Wobble" in outcome.out
    assert "--custom_opdefs" in outcome.out
    assert convert(path, "--allow_custom_ops", f"--custom_opdefs={WOBBLE}").op_names == ["Wobble"]
    with pytest.raises(RequestError, match="has no op Wobble"):
        load_source(SourceOptions(path, output_layer=("y",))).signatures()
