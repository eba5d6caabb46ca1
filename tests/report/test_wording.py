"""Facts and their sentences fit each other, and no verdict depends on a sentence."""

import ast
import inspect
from pathlib import Path

import pytest

from tflite_testing._report import wording

LIBRARY = Path(__file__).parents[2] / "tflite_testing"
TREES = {path: ast.parse(path.read_bytes()) for path in LIBRARY.rglob("*.py")}


def calls_of(name):
    nodes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call))
    called = [node for node in nodes if getattr(node.func, "id", getattr(node.func, "attr", None)) == name]
    return [node for node in called if node.args and isinstance(node.args[0], ast.Constant)]


def test_each_fact_has_a_writer_that_takes_its_figures_and_each_writer_a_fact():
    uses = {(call.args[0].value, frozenset(keyword.arg for keyword in call.keywords)) for call in calls_of("Fact")}
    writers = {(name, frozenset(inspect.signature(writer).parameters)) for name, writer in wording.WRITERS.items()}
    assert uses == writers


def test_no_two_writers_have_one_name():
    modules = [tree for path, tree in TREES.items() if path.parent.name == "wording" and path.stem != "__init__"]
    names = [node.name for tree in modules for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert sorted(name for name in names if not name.startswith("_")) == sorted(wording.WRITERS)


def without_words(report):
    findings = [*report["findings"], *(finding for run in report["runs"] for finding in run["findings"])]
    causes = [(run["diagnosis"] or {}) | {"lines": None} for run in report["runs"]]
    return report["verdict"], [finding | {"message": None} for finding in findings], causes


@pytest.mark.parametrize(
    ("function", "flags", "bug"),
    [
        (lambda tf, x: tf.nn.l2_normalize(x), [], "l2-norm-of-whole-tensor"),
        (lambda tf, x: tf.nn.softplus(x), ["--input_ranges=x=80:100"], "softplus-out-of-range"),
        (lambda tf, x: tf.tanh(x) * 300 + x, ["--quantization=int8", "--min_sqnr_db=70"], None),
    ],
    ids=["by_pattern", "by_values", "quantization"],
)
def test_other_wording_changes_no_verdict_diagnosis_or_name_of_a_bug(lab, tf, monkeypatch, function, flags, bug):
    source = lab.save(lambda x: {"y": function(tf, x)}, x=[2, 8])
    before = lab.fails("mismatch", source, "--delegate=none", *flags, diagnose=True)
    for name in wording.WRITERS:
        monkeypatch.setitem(wording.WRITERS, name, lambda **_: "other words")
    after = lab.fails("mismatch", source, "--delegate=none", *flags, diagnose=True)
    assert "FAIL (mismatch): other words" in after.out
    assert without_words(after.report) == without_words(before.report)
    assert after.report["runs"][0]["diagnosis"]["known_fault"] == bug
