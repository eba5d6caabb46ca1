"""An .onnx file as the source, with the real ONNX Runtime and onnx2tf."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from editing import edited, rescale, scale_weights

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.table import framework_of, load_source
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.onnx_names import node_of_op

CONV_NET = '''
net = """(float[1,3,9,10] image) => (float[1,4,5,6] out) {
    [first] a = Conv(image, w1, b1)
    b = Relu(a)
    ["/block/second"] c = Conv(b, w2, b2)
    d = Relu(c)
    out = Conv(d, w3)
}"""
weights = random(w1=(16, 3, 3, 3), b1=(16,), w2=(8, 16, 3, 3), b2=(8,), w3=(4, 8, 1, 1))
save(net, weights)
'''
SECOND = "CONV_2D, from /block/second (an ONNX Conv node)"
DENSE = "model = parse('(float[1,8] x) => (float[1,200] y) { y = MatMul(x, w) }', random(w=(8, 200)))\n"


def signature_of(path):
    (signature,) = Flatbuffer.read(path).signatures().values()
    return signature


def shapes_of(path):
    signature = signature_of(path)
    return {name: spec.shape for name, spec in (signature.inputs | signature.outputs).items()}


def wrong_layer(lab, source, model, kernel, nth=0, **keywords):
    wrong, _ = edited(model, kernel, nth, scale_weights(1.01))
    return lab.fails("mismatch", source, tflite_model=wrong, **keywords).diagnosis["op"]["layer"]


# The wrong node


def test_a_wrong_weight_is_named_by_its_node(onnx_lab):
    onnx_lab.run(CONV_NET + "save(net, weights | {'w2': weights['w2'] * 1.01}, 'wrong.onnx')\nconvert('wrong.onnx')")
    assert "image is channels last, out is channels last" in onnx_lab.passes("model.onnx").out
    assert SECOND in onnx_lab.fails("mismatch", "model.onnx", tflite_model="wrong_float32.tflite").out
    assert wrong_layer(onnx_lab, "model.onnx", onnx_lab.convert("model.onnx"), "CONV_2D", 2) == "out"


def test_the_padding_of_a_convolution_is_named_after_it(onnx_lab):
    onnx_lab.run("""
        net = '''(float[1,3,10,12] x) => (float[1,4,5,6] y) {
            [conv] a = Conv<strides=[2,2], pads=[%s]>(x, w)
            y = Relu(a)
        }'''
        save(net % "1,1,1,1", random(w=(4, 3, 3, 3)))
        save(net % "2,2,0,0", random(w=(4, 3, 3, 3)), "wrong.onnx")
        convert("wrong.onnx")
    """)
    assert "PAD, from conv (" in onnx_lab.fails("mismatch", "model.onnx", tflite_model="wrong_float32.tflite").out


@pytest.mark.parametrize("quantization", [None, "dynamic"])
def test_a_wrong_weight_behind_a_table_and_a_mask(onnx_lab, quantization):
    onnx_lab.run("""
        net = '''(int64[1,N] ids, int64[1,N] mask) => (float[1,N,40] y) {
            a = Gather(table, ids)
            b = Cast<to=1>(mask)
            c = Sub(one, b)
            d = Mul(c, lowest)
            e = Unsqueeze(d, last)
            f = Add(a, e)
            g = Softmax<axis=1>(f)
            [dense] h = MatMul(g, w)
            sizes = Shape(h)
            i = Tanh(h)
            y = Reshape(i, sizes)
        }'''
        weights = random(table=(50, 32), w=(32, 40)) | dict(one=np.float32(1), lowest=np.finfo("f").min, last=[-1])
        save(net, weights)
        save(net, weights | {"w": weights["w"] * 1.01}, "wrong.onnx")
    """)
    wrong = onnx_lab.convert("wrong.onnx", ConversionOptions(quantization=quantization))
    assert "BATCH_MATMUL, from dense (" in onnx_lab.fails("mismatch", "model.onnx", tflite_model=wrong).out


def test_without_a_source_an_op_is_named_by_its_own_node(onnx_lab):
    onnx_lab.run(CONV_NET + "convert(output_signaturedefs=True)")
    right = onnx_lab.folder / "model_float32.tflite"
    assert wrong_layer(onnx_lab, None, right, "CONV_2D", 1, reference_tflite_model=right) == "/block/second"
    mixed = onnx_lab.convert(right, ConversionOptions(quantization="int8", float_layers=("/block/second",)))
    model = Flatbuffer.read(mixed)
    convolutions = [op for op in model.ops(0) if op.code.name == "CONV_2D"]
    assert [model.tensor(0, op.inputs[1]).dtype for op in convolutions] == ["int8", "float32", "int8"]


@pytest.mark.parametrize(
    ("kernel", "result", "weights", "node"),
    [
        ("CONV_2D", "wa/maxpool/MaxPool_input_nhwc", ["wa/conv1/Conv_conv_filter"], "/conv1/Conv"),
        ("ADD", "/layer2/conv1/Conv_input_nhwc", [], "/layer2/conv1/Conv_input"),
        ("PAD", "node_conv2d_3_input_nhwc_padded", [], "node_conv2d_3"),
        ("SUB", "/norm/LayerNormalization_layernorm_centered", [], "/norm/LayerNormalization"),
        ("BATCH_MATMUL", "/self_attn/MatMul_1_output_0", ["onnx____MatMul_7"], "/self_attn/MatMul_1"),
        ("SOFTMAX", "sng_Softmax_1_softmax_out", [], "sng_Softmax_1"),
        ("ADD", "last_hidden_state", [], "last_hidden_state"),
    ],
)
def test_a_nodes_name_in_a_tensors_name(kernel, result, weights, node):
    assert node_of_op(kernel, result, weights) == node


def test_a_node_of_a_local_function_is_named_after_its_call(onnx_lab):
    onnx_lab.run('''
        save("""(float[1,8] x) => (float[1,8] y) {
            [one] a = local.Block<slope=0.5>(x, w1)
            [two] y = local.Block<slope=0.1>(a, w2)
        }
        <domain: "local", opset_import: ["": 17]> Block <slope> (x, w) => (y) {
            [dense] a = Gemm(x, w)
            y = LeakyRelu<alpha: float = @slope>(a)
        }""", random(w1=(8, 8), w2=(8, 8)))
    ''')
    model = onnx_lab.convert("model.onnx")
    onnx_lab.passes("model.onnx", tflite_model=model)
    assert wrong_layer(onnx_lab, "model.onnx", model, "FULLY_CONNECTED", 1) == "two/dense"


def test_control_flow_is_one_step_that_reads_what_it_captures(onnx_lab):
    onnx_lab.run('''
        save("""(float[4] x, bool flag) => (float[4] y, float[4] fixed) {
            y = Add(chosen, looped)
            a = Tanh(x)
            b = Exp(x)
            [choice] chosen = If(flag) <
                then_branch = yes () => (float[4] t) { t = Mul(a, w) },
                else_branch = no () => (float[4] e) { e = Neg(b) }>
            [loop] looped = Loop(count, , x) <body = body (int64 i, bool go, float[4] s) => (bool on, float[4] next) {
                on = Identity(go)
                next = Add(s, a)
            }>
            list = SequenceConstruct(a, b)
            unused = SequenceAt(list, zero)
            fixed = Neg(w)
        }""".replace("Add(chosen, looped)", "Sum(chosen, looped, unused)"),
        random(w=(4,)) | {"count": 3, "zero": 0})
    ''')
    source, x = load_source(SourceOptions(onnx_lab.folder / "model.onnx")), np.arange(4, dtype="f")
    graph = source.graph_of("serving_default")
    operands = {node.name: {graph.nodes[edge.node].name for edge in node.inputs} for node in graph.nodes}
    assert (operands["choice"], operands["loop"], operands["unused"]) == ({"flag", "a", "b"}, {"x", "a"}, {"a", "b"})
    values = graph.given | {graph.inputs["x"]: x, graph.inputs["flag"]: np.array(False)}
    for node in (node for node in graph.nodes if node.run):
        values |= zip(node.outputs, node.run([values[edge] for edge in node.inputs]), strict=True)
    np.testing.assert_allclose(values[graph.outputs["y"]], x + 4 * np.tanh(x) - np.exp(x), rtol=1e-5)
    assert values[graph.outputs["fixed"]].shape == (4,)


def test_a_wrong_weight_after_a_branch(onnx_lab):
    onnx_lab.run('''
        save("""(float[1,8] x, bool[1] flag) => (float[1,8] y) {
            a = Gemm(x, w1)
            b = If(flag) <then_branch = yes () => (float[1,8] t) { t = Add(a, x) },
                          else_branch = no () => (float[1,8] e) { e = Mul(a, x) }>
            c = Sub(b, a)
            [last] y = Gemm(c, w2)
        }""", random(w1=(8, 8), w2=(8, 8)))
    ''')
    model = onnx_lab.convert("model.onnx")
    onnx_lab.passes("model.onnx", tflite_model=model)
    assert wrong_layer(onnx_lab, "model.onnx", model, "FULLY_CONNECTED", 1) == "last"


def test_a_threshold_that_the_file_has_lost(onnx_lab):
    onnx_lab.run("save('(float[1,4] x) => (float[1,4] y) { y = Neg(x) }', {})")
    model = onnx_lab.convert("model.onnx")
    onnx_lab.run("save('(float[1,4] x) => (float[1,4] y) { a = Min(x, top) y = Neg(a) }', {'top': np.float32(5000)})")
    assert "searched sample" in onnx_lab.fails("mismatch", "model.onnx", tflite_model=model).out


# The interface


def test_names_that_onnx2tf_rewrites(onnx_lab):
    onnx_lab.run('''
        save("""(float[1,6] "input.1", float[1,6] "/a/b:0", float[1,6] "onnx::Conv_0")
            => (float[1,6] "/y:0", float[1,6] "/y:1") {
            "/y:0" = Sub("input.1", "/a/b:0")
            "/y:1" = Mul("/y:0", "onnx::Conv_0")
        }""")
        convert(output_signaturedefs=True)
    ''')
    assert "/a/b:0 is /a/b__0, onnx::Conv_0 is onnx____Conv_0" in onnx_lab.passes("model.onnx").out
    assert "/y:1 is wa/y__1" in onnx_lab.passes("model.onnx", tflite_model="model_float32.tflite").out
    assert list(signature_of(onnx_lab.convert("model.onnx", output_layer=("/y:1",))).outputs) == ["/y__1"]


@pytest.mark.parametrize("version", [3, 10])
def test_an_input_with_an_initializer_is_a_constant(onnx_lab, version):
    onnx_lab.run(f"""
        model = parse("(float[1,8] x, float[8,4] w) => (float[1,4] y) {{ y = MatMul(x, w) }}", random(w=(8, 4)), 9)
        model.ir_version = {version}
        onnx.save(model, "model.onnx")
    """)
    assert re.search(r"Inputs: +x: -1 to 1 \(the default\)\n", onnx_lab.passes("model.onnx").out)


def test_integer_boolean_and_half_precision_tensors(onnx_lab):
    onnx_lab.run('''
        save("""(int64[1,5] ids, bool[1,5,1] mask, float16[1,1,6] shift) => (float[1,5,6] y, int64[1,5] best) {
            rows = Gather(table, ids)
            wide = Cast<to=1>(shift)
            y = Where(mask, rows, wide)
            best = ArgMax<axis=2, keepdims=0>(y)
        }""", random(table=(7, 6)))
    ''')
    assert "ids: 0 to 6" in onnx_lab.passes("model.onnx").out


def test_values_that_are_not_tensors(onnx_lab):
    onnx_lab.run("""
        save("(float[1,4] x) => (float[1,4] y, seq(float[1,4]) all) { y = Tanh(x) all = SequenceConstruct(x, y) }")
        save("(optional(float[4]) x) => (float[4] y) { y = OptionalGetElement(x) }", path="optional.onnx")
        save("(bfloat16[4] x) => (float[4] y) { y = Cast<to=1>(x) }", path="brain.onnx")
    """)
    message = onnx_lab.refuses("model.onnx")
    assert "The output all is a sequence" in message and "--output_layer=y" in message
    onnx_lab.passes("model.onnx", output_layer=["y"])
    assert "The input x is an optional" in onnx_lab.refuses("optional.onnx")
    assert "The input x is a tensor of bfloat16" in onnx_lab.refuses("brain.onnx")


def test_dynamic_sizes_keep_their_ties(onnx_lab):
    onnx_lab.run("""
        inputs = "float[n,k] a, float[m,k] b, float[?,k] c"
        model = parse(f"({inputs}) => (float[?,k] y) {{ d = Concat<axis=0>(a, b) y = Sub(d, c) }}")
        model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "n + m"
        onnx.save(model, "model.onnx")
    """)
    first, *_ = load_source(SourceOptions(onnx_lab.folder / "model.onnx")).valid_shapes("")
    assert first == {"a": (2, 7), "b": (5, 7), "c": (7, 7)}
    onnx_lab.passes("model.onnx")
    model = onnx_lab.convert("model.onnx", input_layer=("a", "b"), input_layer_shape=("2,3:4,-1",))
    assert shapes_of(model) == {"a": (2, 3), "b": (4, 3), "c": (6, 3), "y": (6, 3)}


def test_dynamic_sizes_of_an_image(onnx_lab):
    onnx_lab.run(CONV_NET.replace("[1,3,9,10]", "[n,3,h,w]").replace("[1,4,5,6]", "[n,4,?,?]"))
    assert shapes_of(onnx_lab.convert("model.onnx"))["image"] == (None, None, None, 3)
    onnx_lab.passes("model.onnx")
    assert shapes_of(onnx_lab.convert("model.onnx", input_layer_shape=("1,3,7,8",)))["image"] == (1, 7, 8, 3)
    onnx_lab.passes("model.onnx", input_layer_shape="1,3,7,8")


def test_a_random_op_is_named(onnx_lab):
    onnx_lab.run("""
        save("(float[1,4] x) => (float[1,4] y) { [noise] r = RandomNormalLike(x) y = Add(x, r) }")
        save("(float[1,4] x) => (float[1,4] y) { d = Dropout(x, , on) y = Tanh(d) }", {"on": False}, "off.onnx")
    """)
    assert "RandomNormalLike (the node noise)" in onnx_lab.diff("model.onnx").out
    assert not load_source(SourceOptions(onnx_lab.folder / "off.onnx")).traits("").random_ops


# Layouts

SQUARE = "save('(float[1,8,8,8] x) => (float[1,8,8,8] y) { a = Conv(x, w) y = Relu(a) }', random(w=(8, 8, 1, 1)))\n"


def test_our_conversion_keeps_a_layout_that_the_shape_would_hide(onnx_lab):
    onnx_lab.run(SQUARE + "save('(float[n,6,6] x) => (float[n,6,6] y) { y = Softmax(x) }', path='rows.onnx')")
    assert "channels last" not in onnx_lab.passes("model.onnx").out + onnx_lab.passes("rows.onnx").out
    assert "x is channels last, y is" in onnx_lab.passes("model.onnx", channels_last=["x", "y"]).out


def test_a_file_whose_shapes_hide_its_layout_is_settled_by_the_user(onnx_lab):
    onnx_lab.run(SQUARE + "convert()")
    theirs = onnx_lab.folder / "model_float32.tflite"
    assert "--channels_last=x,y" in onnx_lab.refuses("model.onnx", tflite_model=theirs)
    onnx_lab.passes("model.onnx", tflite_model=theirs, channels_last=["x", "y"])
    assert wrong_layer(onnx_lab, "model.onnx", theirs, "CONV_2D", channels_last=["x", "y"]) == "a"


def test_exactly_the_named_tensors_get_their_channels_last(onnx_lab):
    onnx_lab.run(CONV_NET)
    for name, shapes in ("image", [(1, 9, 10, 3), (1, 4, 5, 6)]), ("out", [(1, 3, 9, 10), (1, 5, 6, 4)]):
        model = onnx_lab.convert("model.onnx", channels_last=(name,))
        assert list(shapes_of(model).values()) == shapes
        onnx_lab.passes("model.onnx", tflite_model=model)


def test_the_input_of_a_recurrent_node_gets_its_channels_last_if_asked(onnx_lab):
    onnx_lab.run("""
        graph = "(float[5,2,3] x) => (float[5,1,2,4] y) { y = GRU<hidden_size=4>(x, w, r) }"
        save(graph, random(w=(1, 12, 3), r=(1, 12, 4)))
    """)
    model = onnx_lab.convert("model.onnx", channels_last=("x",))
    assert shapes_of(model)["x"] == (5, 3, 2)
    onnx_lab.passes("model.onnx", tflite_model=model)


# Quantization


@pytest.mark.parametrize(
    "keywords",
    [{"quantization": name} for name in ("int8", "dynamic", "float16")]
    + [{"quantization_recipe": "weight_only_wi8_afp32"}],
    ids=str,
)
def test_a_quantization_passes_its_audit(onnx_lab, keywords):
    onnx_lab.run(CONV_NET)
    report = onnx_lab.passes("model.onnx", **keywords).report
    assert report["quantized_kernels"] and all(run["audit"]["constants"] for run in report["runs"])


@pytest.mark.parametrize("quantization", ["int8", "int16x8"])
def test_a_matrix_product_with_weights_is_quantized(onnx_lab, quantization):
    onnx_lab.run(DENSE + "onnx.save(model, 'model.onnx')")
    assert "BATCH_MATMUL (int" in onnx_lab.passes("model.onnx", quantization=quantization).out


@pytest.mark.parametrize("kept", [None, ["image"]])
def test_an_int8_file_of_onnx2tf_is_audited(onnx_lab, kept):
    shape = (20, 3, 9, 10) if kept else (20, 9, 10, 3)
    onnx_lab.run(f"""{CONV_NET}
np.save("samples.npy", np.random.default_rng(0).uniform(-1, 1, {shape}).astype("f"))
convert(output_integer_quantized_tflite=True, custom_input_op_name_np_data_path=[["image", "samples.npy", 0.0, 1.0]],
        keep_shape_absolutely_input_names={kept})
""")
    for name in ("integer_quant", "full_integer_quant"):
        audit = onnx_lab.passes("model.onnx", tflite_model=f"model_{name}.tflite").report["runs"][0]["audit"]
        assert audit["wiring"] and audit["constants"] >= 5
    wrong, _ = edited(onnx_lab.folder / "model_integer_quant.tflite", "CONV_2D", 1, rescale(1.05))
    assert f"{SECOND}, has a wrong constant" in onnx_lab.fails("mismatch", "model.onnx", tflite_model=wrong).out


@pytest.mark.parametrize(
    ("name", "bug", "quantization"),
    [
        ("dynamic_range_quant", "onnx2tf-scales-on-wrong-axis", "dynamic"),
        ("float16", "onnx2tf-float16-activations", "float16"),
    ],
)
def test_a_known_bug_of_onnx2tf_is_named_and_its_workaround_passes(onnx_lab, name, bug, quantization):
    onnx_lab.run(CONV_NET + "convert(output_dynamic_range_quantized_tflite=True)")
    for source in ("model.onnx", "model_float32.tflite"):
        tested = onnx_lab.fails("run", source, tflite_model=f"model_{name}.tflite", delegate="none")
        assert tested.diagnosis["known_fault"] == bug, tested.out
    onnx_lab.passes("model_float32.tflite", quantization=quantization)


def test_a_padded_max_pool_converts_to_int8(onnx_lab):
    onnx_lab.run("""
        save('''(float[1,3,10,12] x) => (float[1,4,5,6] y) {
            a = Conv(x, w)
            y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)
        }''', random(w=(4, 3, 1, 1)))
    """)
    assert "PADV2 (int8)" in onnx_lab.passes("model.onnx", quantization="int8").out


def test_a_float16_file_of_onnx2tf_is_audited_on_xnnpack(onnx_lab):
    onnx_lab.run(f"""{CONV_NET}
convert()
save(net, weights | {{'w2': weights['w2'] * 1.01}}, 'heavier.onnx')
convert('heavier.onnx')
""")
    for source in ("model.onnx", "model_float32.tflite"):
        right = onnx_lab.passes(source, tflite_model="model_float16.tflite", delegate="xnnpack")
        audit = right.report["runs"][0]["audit"]
        assert audit["wiring"] and audit["constants"] >= 5
    wrong = onnx_lab.fails("mismatch", "model.onnx", tflite_model="heavier_float16.tflite", delegate="xnnpack")
    assert f"{SECOND}, has a wrong constant" in wrong.out


def test_a_source_in_float16_is_not_taken_for_a_quantized_model(onnx_lab):
    onnx_lab.run("""
        weights = {name: value.astype("e") for name, value in random(w=(4, 3, 3, 3)).items()}
        save("(float16[1,3,9,10] x) => (float16[1,4,7,8] y) { y = Conv(x, w) }", weights)
    """)
    assert not any(run["audit"] for run in onnx_lab.passes("model.onnx").report["runs"])


def test_a_model_that_quantizes_its_own_values(onnx_lab):
    onnx_lab.run('''
        graph = """(float[1,3,9,10] x) => (float[1,8,7,8] y) {
            xq = QuantizeLinear(x, fine, zero)
            xd = DequantizeLinear(xq, fine, zero)
            wd = DequantizeLinear(w, fine, zero)
            [conv] c = Conv(xd, wd)
            cq = QuantizeLinear(c, coarse, zero)
            y = DequantizeLinear(cq, coarse, zero)
        }"""
        w = np.random.default_rng(0).integers(-127, 128, (8, 3, 3, 3)).astype("i1")
        constants = {"w": w, "fine": np.float32(1 / 127), "coarse": np.float32(0.05), "zero": np.int8(0)}
        save(graph, constants)
        save(graph, constants | {"w": np.roll(w, 1, 0)}, "wrong.onnx")
        convert("wrong.onnx")
    ''')
    assert load_source(SourceOptions(onnx_lab.folder / "model.onnx")).traits("").rounds
    onnx_lab.passes("model.onnx")
    assert "from conv (" in onnx_lab.fails("mismatch", "model.onnx", tflite_model="wrong_float32.tflite").out


# Files

EXTERNAL = DENSE + "os.mkdir('in')\nonnx.save(model, 'in/model.onnx', save_as_external_data=True, location='w.bin')\n"


def test_the_format_is_told_by_the_content(onnx_lab):
    onnx_lab.run(DENSE + "onnx.save(model, 'model.onnx')")
    assert type(framework_of((onnx_lab.folder / "model.onnx").rename("model.bin"))).__name__ == "Onnx"
    for name, head in ("saved_model.pb", b"\x08\x01\x12"), ("graph.onnx", b"\x0a\x20\x0a"):
        (path := onnx_lab.folder / name).write_bytes(head + bytes(40))
        assert type(framework_of(path)).__name__ == "TensorFlow"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\x14\0\0\0ORTM" + bytes(40), "ONNX Runtime's own format"),
        (b"\x08\x09\x3a\x90\x03" + bytes(40), "is cut short"),
        (b"\x08\x09\x12\x07pytorch", "it has no graph"),
        (b"\x08\x09\x3a\x02\x12\x00", "it states no opset"),
        (b"<html>Not found</html>", "is not an ONNX model"),
    ],
)
def test_an_unusable_file_is_refused_without_onnx(tmp_path, content, expected):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(RequestError, match=expected):
        framework_of(path).check_file(path, SourceOptions(path))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model.ir_version = 40", "has IR version 40, and ONNX Runtime 1.26.0 reads up to 13"),
        ("model.opset_import[0].version = 60", "uses opset 60, which is too new"),
        ("model.graph.node[0].domain = 'local'", "local:MatMul(-1) is not a registered function/op"),
        ("model.graph.node[0].input[1] = 'gone'", "Node input 'gone' is not a graph input"),
        ("model.graph.initializer[0].raw_data = b'1234'", "cannot load model.onnx"),
        ("content = model.SerializeToString().replace(b'\\x22\\x06MatMul', b'\\x22\\x7fMatMul')", "does not parse"),
    ],
)
def test_a_model_that_does_not_load(onnx_lab, change, expected):
    onnx_lab.run(
        f"{DENSE}content = None\n{change}\nopen('model.onnx', 'wb').write(content or model.SerializeToString())"
    )
    message = onnx_lab.refuses("model.onnx")
    assert expected in message and ".cc:" not in message and len(message) < 500


def test_external_weights_are_read_from_beside_a_link_and_left_alone(onnx_lab):
    onnx_lab.run(EXTERNAL)
    (sandbox := onnx_lab.folder / "sandbox").mkdir()
    (sandbox / "w.bin").symlink_to((onnx_lab.folder / "in/w.bin").rename(onnx_lab.folder / "blob"))
    (sandbox / "model.onnx").symlink_to(onnx_lab.folder / "in/model.onnx")
    before = {path: path.read_bytes() for path in (*sandbox.iterdir(), *onnx_lab.folder.glob("in/*"))}
    onnx_lab.passes(sandbox / "model.onnx")
    assert {path: path.read_bytes() for path in (*sandbox.iterdir(), *onnx_lab.folder.glob("in/*"))} == before


def test_external_weights_that_are_missing_or_short(onnx_lab):
    onnx_lab.run(EXTERNAL)
    os.truncate("in/w.bin", 100)
    assert "it has 100 bytes, and the weight 'w' ends at 6,400" in onnx_lab.refuses("in/model.onnx")
    os.remove("in/w.bin")
    message = onnx_lab.refuses("in/model.onnx")
    assert "w.bin, which is missing" in message and "external_data=False" in message


@pytest.mark.parametrize("location", ["'../w.bin'", "'a/../../w.bin'", "os.path.abspath('w.bin')"])
@pytest.mark.parametrize("in_attribute", [False, True])
def test_weights_outside_the_models_folder_are_refused(onnx_lab, location, in_attribute):
    onnx_lab.run(f"""{EXTERNAL}
os.rename("in/w.bin", "w.bin")
model.graph.initializer[0].external_data[0].value = {location}
if {in_attribute}:
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
open("in/model.onnx", "wb").write(model.SerializeToString())
""")
    assert "outside the model's folder" in onnx_lab.refuses("in/model.onnx")


# The converter


def test_an_error_of_the_converter_is_short_and_names_the_node(onnx_lab):
    onnx_lab.run('''
        save("""(float[1,3,9,10] x) => (float[1,3,7,8] y) {
            ["/pool:0"] a = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)
            y = Tanh(a)
        }""")
        save("(float[1,3,9,10] x) => (float[1,3,9,10] y) { [norm] y = LpNormalization<axis=1>(x) }", path="custom.onnx")
    ''')
    tested = onnx_lab.fails("convert", "model.onnx")
    assert "onnx2tf failed at /pool:0 (an ONNX MaxPool node)" in tested.out and len(tested.out) < 900
    (log,) = (path.read_text() for path in onnx_lab.folder.glob("report_*/*.log"))
    assert "dilations" in log and not re.search(r"(^|[\s'\"])/\w+/|\d\d:\d\d|\d\.\d+s", log)
    assert "cannot convert norm (an ONNX LpNormalization node)" in onnx_lab.fails("convert", "custom.onnx").out


def test_a_conversion_cannot_reach_the_network(onnx_lab):
    with socket.create_server(("127.0.0.1", 0)) as server:
        onnx_lab.run(f"""
            import socket
            from tflite_testing._frameworks.onnx.conversion import without_network

            with without_network(), contextlib.suppress(RuntimeError):
                socket.create_connection({server.getsockname()}).sendall(b"during")
            socket.create_connection({server.getsockname()}).sendall(b"after")
        """)
        with server.accept()[0] as connection:
            assert connection.recv(10) == b"after"


def test_two_processes_write_the_same_bytes(onnx_lab):
    onnx_lab.run(CONV_NET)
    command = [sys.executable, "-m", "tflite_testing", "convert", "--model=model.onnx", "--output_file=again.tflite"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert (onnx_lab.folder / "again.tflite").read_bytes() == onnx_lab.convert("model.onnx").read_bytes()
