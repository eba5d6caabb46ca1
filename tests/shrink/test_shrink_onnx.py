"""`shrink` reduces an .onnx file to a few nodes, with the real ONNX Runtime and onnx2tf."""

import pytest
from editing import edited, scale_weights
from shrinking import file_names, kernels, shrink

NET = """
def blocks(name, start, count):
    lines, names = [], [start, *(f"secret_{{name}}_{{number}}" for number in range(count))]
    for number, (before, after) in enumerate(zip(names, names[1:])):
        weights.update(random(**{{f"{{after}}_w": (4, 4, 3, 3)}}))
        lines += [f"{{after}}_c = Conv<pads=[1,1,1,1]>({{before}}, {{after}}_w)", f"{{after}}_t = Tanh({{after}}_c)"]
        lines.append(f"{{after}} = Add({{after}}_t, {{before}})")
    return " ".join(lines)

weights = dict(secret_scales=np.float32([1, 1, 0.5, 0.5]), secret_half=np.float32(0.3))
body = " ".join([blocks("stem", "secret_image", 5), '''{bug}''', blocks("tail", "middle", 5)])
body = body.replace("(x", "(secret_stem_4")
save(f"(float[{batch},4,6,8] secret_image) => (float[?,?,?,?] secret_tail_4) {{{{ {{body}} }}}}", weights)
"""
RESIZE = 'middle = Resize<mode="nearest">(x, , secret_scales)'


def write(onnx_lab, bug, batch=1):
    onnx_lab.run(NET.format(bug=bug, batch=batch))


def test_a_wrong_conversion_becomes_one_node(onnx_lab):
    write(onnx_lab, RESIZE)
    folder, readme, out = shrink(onnx_lab, "model.onnx")
    assert readme.startswith("# Resize gives a wrong result") and "= Resize" in readme and "Conv" not in readme
    assert "x0 float32[1,1,2,2]" in readme, "A smaller input gives an empty output, which has another bug."
    assert "PINTO0309/onnx2tf/issues" in readme and "onnx2tf 2." in readme and "onnxruntime 1." in readme
    assert "No weight of the original model remains" in readme
    assert out.splitlines()[2].startswith("  1 op and"), "It starts from the op that the diagnosis names."
    assert file_names(folder) == {"model.onnx", "model.tflite"} and (folder / "model.onnx").stat().st_size < 500


@pytest.mark.parametrize(
    ("bug", "op"),
    [
        ("middle = Mod<fmod=1>(x, secret_half)", "Mod"),
        pytest.param("middle = LpNormalization<p=1, axis=1>(x)", "LpNormalization", marks=pytest.mark.slow),
    ],
    ids=["error", "custom_op"],
)
def test_a_node_that_does_not_convert(onnx_lab, bug, op):
    write(onnx_lab, bug, batch="secret_batch")
    folder, readme, _ = shrink(onnx_lab, "model.onnx")
    assert readme.startswith(f"# {op} does not convert") and file_names(folder) == {"model.onnx"}
    assert "No weight of the original model remains" in readme


def test_a_stale_file_shrinks_as_a_file(onnx_lab):
    write(onnx_lab, "middle = Sin(x)")
    wrong, _ = edited(onnx_lab.convert("model.onnx"), "CONV_2D", 6, scale_weights(1.05))
    folder, readme, _ = shrink(onnx_lab, "model.onnx", tflite_model=wrong)
    assert file_names(folder) == {"model.tflite", "reference.tflite"} and kernels(folder) == ["CONV_2D"]
    assert "onnx2tf" not in readme


def test_a_bug_of_a_delegate_shrinks_as_a_file(onnx_lab):
    onnx_lab.run('''
        save("""(float[1,3,3,2] x) => (float[1,2,3,3] y) {
            a = Sin(x)  b = Transpose<perm=[0,3,1,2]>(a)  c = MatMul(b, b)  y = Tanh(c)
        }""")
        convert(keep_shape_absolutely_input_names=["x"])
    ''')
    folder, readme, _ = shrink(onnx_lab, "model.onnx", tflite_model="model_float32.tflite")
    assert kernels(folder) == ["TRANSPOSE", "BATCH_MATMUL"] and "XNNPACK" in readme and "onnx" not in readme


def test_the_copy_of_a_whole_model_computes_the_same_without_its_names(onnx_lab):
    onnx_lab.run('''
        import dataclasses
        from pathlib import Path
        from tflite_testing._frameworks.onnx import editor, program
        from tflite_testing._options.table import SourceOptions

        save("""(float[secret_n,4] secret_x) => (float[secret_n,2] secret_y) {
            secret_gain = Constant<value = float secret_value {1.7}>()
            secret_unused, secret_half = Split<axis=1>(secret_x)
            secret_sum = ReduceSum<keepdims=0>(secret_x)
            secret_test = Greater(secret_sum, secret_gain)
            secret_y = If(secret_test) <
                then_branch = secret_a () => (float[secret_n,2] secret_b) { secret_b = Mul(secret_half, secret_gain) },
                else_branch = secret_c () => (float[secret_n,2] secret_d) <float secret_e = {3.0}> {
                    secret_f = Sin(secret_half)
                    secret_d = Add(secret_f, secret_e)
                }>
        }""")
        loaded = program.load(SourceOptions(Path("model.onnx")))
        piece = dataclasses.replace(loaded.piece(), inputs={"x0": "secret_x"}, outputs={"y0": "secret_y"})
        samples = [{"x0": np.arange(12, dtype="f").reshape(3, 4)}, {"x0": -np.ones([2, 4], "f")}]
        for sample, outputs in zip(samples, editor.run(piece, samples)):
            np.testing.assert_array_equal(outputs["y0"], loaded.run({"secret_x": sample["x0"]})["secret_y"])
        written = editor.write(piece, samples, Path("again.onnx"))
        assert b"secret" not in written.files["model.onnx"] and "If" in written.listing, written.listing
        assert [op.op for op in piece.ops if op.hidden] == ["If"]
    ''')
