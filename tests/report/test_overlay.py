"""The overlay of each op's error, for Model Explorer."""

import json
import os
import shlex
import subprocess
import sys

import locked
import pytest
from editing import edited, rescale, scale_weights, weights

LIST_NODES = """
import json, sys, ai_edge_model_explorer_adapter as adapter
(found,) = json.loads(adapter.ConvertFlatbufferDirectlyToJson(adapter.VisualizeConfig(), sys.argv[1]))
print(json.dumps({graph["id"]: {node["id"]: node["label"] for node in graph["nodes"]} for graph in found["subgraphs"]}))
"""


def layers(tf):
    return lambda x: {"y": tf.tanh(tf.tanh(x @ weights(16, 16)) @ weights(16, 16, seed=1))}


def opened(outcome):
    """The model and the overlay of the command that the test printed."""
    (line,) = (line for line in outcome.out.splitlines() if "error on the graph" in line)
    program, model, flag = shlex.split(line.partition("run this: ")[2])
    assert program == "model-explorer" and model.endswith(".tflite")
    with open(flag.removeprefix("--node_data_paths=")) as file:
        return model, json.load(file)


def marked(overlay):
    return [
        (name, node)
        for name, graph in overlay.items()
        for node in graph["results"]
        if "bgColor" in graph["results"][node]
    ]


def test_a_failing_check_saves_its_errors_and_a_pass_removes_them(lab, tf):
    source, folder = lab.save(layers(tf), x=[1, 16]), lab.folder / "reports"
    wrong, _ = edited(lab.convert(source), "FULLY_CONNECTED", 1, scale_weights(1.1))
    flags = ["diff", f"--model={source}", "--delegate=none", "--num_runs=5", f"--report_dir={folder}"]
    model, overlay = opened(lab.cli(*flags, f"--tflite_model={wrong}"))
    results = overlay["main"]["results"]
    assert marked(overlay) == [("main", "2")] and results["1"]["value"] < 0.001 and 5 < results["2"]["value"] < 15
    assert (folder / model).read_bytes() == wrong.read_bytes()
    (folder / "model_explorer_mine.json").write_text("{}"), (folder / "failing_model_1.tflite").write_text("mine")
    assert lab.cli(*flags).status == 0
    left = {path.name for path in folder.iterdir()}
    assert left == {"report.json", "report.html", "model_explorer_mine.json", "failing_model_1.tflite"}


def test_a_quantized_model_has_one_too(lab, tf):
    source, flags = lab.save(layers(tf), x=[1, 16]), ["--delegate=none"]
    _, noisy = opened(lab.fails("mismatch", source, *flags, "--quantization=int8", "--min_sqnr_db=70", diagnose=True))
    wrong, _ = edited(lab.convert(source, "--quantization=int8"), "FULLY_CONNECTED", 1, rescale(1.5))
    _, audited = opened(lab.fails("mismatch", source, *flags, model=wrong, diagnose=True))
    assert len(noisy["main"]["results"]) >= 4 <= len(audited["main"]["results"]) and marked(audited) == [("main", "3")]


@pytest.mark.slow
def test_model_explorer_has_the_graph_and_the_node_that_are_marked(lab, tf):
    signatures = {
        "first": lab.trace(lambda x: {"y": tf.tanh(x)}, x=[1, 16]),
        "second": lab.trace(layers(tf), x=[1, 16]),
    }
    for source in (lab.save(layers(tf), x=[1, 16]), lab.save_module(tf.Module(), signatures)):
        wrong, _ = edited(lab.convert(source), "FULLY_CONNECTED", 1, scale_weights(1.1))
        model, overlay = opened(lab.fails("mismatch", source, "--delegate=none", model=wrong, diagnose=True))
        environment = os.environ | {"PYTHONPATH": str(locked.installed("field_libraries"))}
        graphs = json.loads(subprocess.check_output([sys.executable, "-c", LIST_NODES, model], env=environment))
        ((graph, node),) = marked(overlay)
        assert graphs[graph][node] == "fully_connected" and overlay[graph]["results"].keys() <= graphs[graph].keys()
