import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflite_testing
from tflite_testing import analyze

SAMPLES = Path(__file__).parent / "samples"


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_the_command_and_the_function_agree_on_a_path_and_on_bytes(cli, models):
    printed = strict(cli("analyze", models.int8, "--format", " JSON").out)
    content = models.int8.read_bytes()
    for source in (models.int8, str(models.int8), content, bytearray(content), memoryview(content)):
        assert tflite_testing.analyze(source) == printed


def test_ops_and_tensors_are_those_that_the_runtime_sees(models):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=models.int8.read_bytes())
    (graph,) = analyze(models.int8)["subgraphs"]
    assert [(op["name"], op["inputs"], op["outputs"]) for op in graph["ops"]] == [
        (op["op_name"], list(op["inputs"]), list(op["outputs"])) for op in interpreter._get_ops_details()
    ]
    for ours, theirs in zip(graph["tensors"], interpreter.get_tensor_details(), strict=True):
        assert (ours["name"], ours["shape"]) == (theirs["name"], list(theirs["shape"]))
        assert ours["dtype"] == np.dtype(theirs["dtype"]).name
        quantization = ours["quantization"] or {"scales": [], "zero_points": []}
        assert quantization["scales"] == theirs["quantization_parameters"]["scales"].tolist()
        assert quantization["zero_points"] == theirs["quantization_parameters"]["zero_points"].tolist()


def test_two_signatures(models):
    report = analyze(models.two_signatures)
    add, flip = report["signatures"]
    assert (add["key"], flip["key"]) == ("add", "flip")
    assert {name: tensor["shape"] for name, tensor in add["inputs"].items()} == {"x": [None, 2], "y": [None, 2]}
    graph = report["subgraphs"][flip["subgraph"]]
    assert [op["name"] for op in graph["ops"]] == ["TRANSPOSE"]
    assert graph["tensors"][flip["outputs"]["flipped"]["tensor"]]["shape"] == [3, 2]


def test_a_model_without_inputs_or_ops(models):
    report = analyze(models.no_inputs)
    assert (report["operator_codes"], report["signatures"][0]["inputs"]) == ([], {})
    assert (report["min_runtime_version"], report["constant_bytes_by_dtype"]) == (None, {"float32": 8})


def test_no_signature_is_synthetic(models):
    assert analyze(models.no_signatures)["signatures"] == []


def test_bytes_by_kind(models):
    report = analyze(models.dense)
    assert report["constant_bytes_by_dtype"] == {"float32": 4 * (64 * 32 + 32 * 4)}
    assert report["size_bytes"] == models.dense.stat().st_size == sum(report["bytes_by_kind"].values())
    assert report["bytes_by_kind"]["metadata"] == sum(report["metadata_bytes"].values()) > 0
    assert analyze(models.flex)["bytes_by_kind"]["custom_options"] > 0


def test_weights_after_the_structure_are_counted_and_their_loss_is_seen(models):
    matrix = np.random.default_rng(0).random((256, 256), np.float32)
    path = models.convert("appended", lambda x: x @ matrix, [1, 256], _experimental_use_buffer_offset=True)
    assert analyze(path)["constant_bytes_by_dtype"] == {"float32": matrix.nbytes}
    with pytest.raises(ValueError, match="its weights reach byte"):
        analyze(path.read_bytes()[:100_000])


def test_a_stale_record_of_the_runtime_is_not_believed(models):
    def newer_softmax(model):
        model.operatorCodes[-1].version = 3

    report = analyze(models.edit(models.dense, newer_softmax))
    assert (report["recorded_min_runtime_version"], report["min_runtime_version"]) == ("1.14.0", "2.3.0")


def test_a_scale_that_is_not_a_number_stays_valid_json(cli, models):
    scale = analyze(models.int8_edges)["signatures"][0]["inputs"]["x"]["quantization"]["scales"][0]
    broken = models.int8_edges.with_name("nan_scale.tflite")
    broken.write_bytes(models.int8_edges.read_bytes().replace(struct.pack("<f", scale), struct.pack("<f", np.nan)))
    report = strict(cli("analyze", broken, "--format=json").out)
    assert report["signatures"][0]["inputs"]["x"]["quantization"]["scales"] == ["NaN"]


def test_needs_no_tensorflow(models):
    code = "import sys, tflite_testing; tflite_testing.analyze(sys.argv[1]); sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, models.flex], check=True, timeout=60)


def without_additions(written, stored):
    """Fields may be added within a version."""
    if isinstance(stored, dict):
        return {key: without_additions(written[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [without_additions(*pair) for pair in zip(written, stored, strict=True)]
    return written


def test_stored_samples_of_version_1_are_still_what_we_write(cli):
    before, after = SAMPLES / "small_conv.tflite", SAMPLES / "small_conv_int8.tflite"
    changes = strict(cli("analyze", after, f"--against={before}", "--format=json").out)
    for written, name in ((analyze(after), "analysis_v1.json"), (changes, "difference_v1.json")):
        stored = strict((SAMPLES / name).read_text())
        assert without_additions(written, stored) == stored
    assert cli("contract", after, f"--summary={SAMPLES / 'summary_v1.txt'}").status == 0
