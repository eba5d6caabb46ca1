import re

import numpy as np
import pytest


def test_text_has_the_lines_that_users_search_for(cli, models):
    shown = cli("analyze", models.two_signatures)
    assert (shown.status, shown.err) == (0, "")
    for line in (
        "Subgraph#0 add(T#0, T#1) -> [T#2]",
        "Signature#0 key: 'add'",
        "Signature#1 key: 'flip'",
        "Op#0 TRANSPOSE(T#1_0, T#1_1[1, 0]) -> [T#1_2]",
    ):
        assert line in shown.out


@pytest.mark.parametrize("name", ["int8", "float16", "loop", "flex", "two_signatures"])
def test_text_lists_ops_and_signatures_as_tensorflows_analyzer_does(cli, models, tf, capfd, name):
    def searched_lines(text):
        return [line.rstrip() for line in text.splitlines() if re.match(r"Subgraph#|  Op#|Signature#|- |    '", line)]

    path = getattr(models, name)
    tf.lite.experimental.Analyzer.analyze(model_path=str(path))
    theirs = searched_lines(capfd.readouterr().out)
    assert searched_lines(cli("analyze", path).out) == theirs != []


def test_text_shows_constants_and_sizes(cli, models):
    def zero_weights(model):
        max(model.buffers, key=lambda buffer: 0 if buffer.data is None else len(buffer.data)).data[:] = 0

    path = models.edit(models.dense, zero_weights)
    shown = cli("analyze", path).out
    assert re.search(r"shape:\[32, 64\], type:FLOAT32 RO 8192 bytes, buffer: \d+, data:\[0.0, 0.0, .*\.\.\.\]", shown)
    assert f"Model size: {path.stat().st_size} bytes" in shown
    assert re.search(r" 8192 +\d+%  constants that are all zeros", shown)


def test_mlir_shows_each_signature(cli, models):
    shown = cli("analyze", models.two_signatures, "--format=mlir").out
    assert re.search(r"func @add\(.*tfl\.add.*func @flip\(.*tfl\.transpose", shown, re.DOTALL)


@pytest.mark.parametrize(("format_name", "line"), [("text", "Subgraph#0 main() -> [T#0]"), ("mlir", "@main() ->")])
def test_a_model_without_inputs(cli, models, format_name, line):
    assert line in cli("analyze", models.no_inputs, f"--format={format_name}").out


def test_an_unfolded_einsum(cli, models, tf):
    def product(x, y):
        return tf.einsum("abc,cd->abd", x, y)

    unfolded = models.convert("unfolded", product, [2, 5, 4], [4, 3], unfold_batchmatmul=True)
    shown = cli("analyze", unfolded).out
    assert re.findall(r"Op#\d (\w+)\(", shown) == ["SPLIT", "TRANSPOSE", "FULLY_CONNECTED", "FULLY_CONNECTED", "PACK"]
    assert re.search(r"TRANSPOSE\(T#\d, T#\d\[1, 0\]\)", shown)


@pytest.mark.parametrize(
    ("format_name", "mark"), [("text", "RO 4000000 bytes"), ("mlir", "elided"), ("json", "4000000")]
)
def test_a_huge_constant_is_elided(cli, models, format_name, mark):
    table = np.arange(1e6, dtype=np.float32)
    shown = cli("analyze", models.convert("huge", lambda x: x + table, [1]), f"--format={format_name}").out
    assert mark in shown
    assert len(shown) < 4000


def test_a_format_that_cannot_show_a_model_says_why(cli, models):
    def quantized_float(model):
        tensor = model.subgraphs[0].tensors[0]
        tensor.quantization.scale, tensor.quantization.zeroPoint = [0.5], [0]

    shown = cli("analyze", models.edit(models.dense, quantized_float), "--format=mlir")
    assert (shown.status, shown.out) == (2, "")
    assert re.search(r"mlir format cannot show .*float.tflite: Quantized tensors must be stored as integers", shown.err)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=jsn"], "Did you mean json?"),
        (["--format=json", "--gpu_compatibility"], "needs the text format"),
        (["--format=mlir", "--against=other.tflite"], "--against has no mlir format"),
        (["second.tflite"], "Unexpected argument 'second.tflite'"),
    ],
)
def test_wrong_requests(cli, models, flags, message):
    shown = cli("analyze", models.dense, *flags)
    assert shown.status == 2
    assert message in shown.err


def test_every_litert_sample_is_shown_or_explained(cli, shared_samples):
    paths = sorted((shared_samples / "litert_testdata").glob("*.bin"))
    assert paths
    for path in paths:
        for format_name, mark in (("json", '"subgraphs"'), ("text", "Subgraph#0")):
            assert mark in cli("analyze", path, f"--format={format_name}").out
        shown = cli("analyze", path, "--format=mlir")
        assert "func.func" in shown.out or re.search("stored as integers|requires attribute", shown.err)


def test_against_names_each_change(cli, models):
    shown = cli("analyze", models.int8_edges, f"--against={models.dense}")
    text = re.sub(" +", " ", shown.out)
    assert shown.status == 0
    assert f"total {models.dense.stat().st_size:,} -> {models.int8_edges.stat().st_size:,} (-" in text
    assert "FULLY_CONNECTED 1 -> 4" in text
    assert "serving_default input x float32[1,64] -> int8[1,64] scale 0.0" in text
    assert re.search(r"float32 \d+ -> 0 \(gone\)", text)
    text = re.sub(" +", " ", cli("analyze", models.flex, f"--against={models.dense}").out)
    assert "FlexErf 0 -> 1 (new)" in text
    assert "serving_default output scores float32[1,4] -> (none)" in text
    assert "Op versions" not in text


def test_against_sees_inputs_that_changed_places(cli, models):
    def swapped(model):
        model.subgraphs[0].inputs = model.subgraphs[0].inputs[::-1].copy()

    shown = cli("analyze", models.edit(models.two_signatures, swapped), f"--against={models.two_signatures}").out
    assert re.search("add inputs by position +(x, y -> y, x|y, x -> x, y)", shown)


def test_against_does_not_call_other_weights_identical(cli, models):
    first, second = (models.convert(f"plus{n}", lambda x, n=n: x + n, [2]) for n in (2.0, 3.0))
    assert "the files are identical" in cli("analyze", first, f"--against={first}").out
    assert "The bytes differ" in cli("analyze", first, f"--against={second}").out
