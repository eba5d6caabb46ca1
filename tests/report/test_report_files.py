import dataclasses
import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import fastjsonschema
import numpy as np
import pytest
from editing import weights
from hypothesis import given, settings
from hypothesis import strategies as st
from report_schema import validate

from tflite_testing._core.findings import ExpectedFailure, Fact, Finding, WrongOp
from tflite_testing._core.results import (
    Bin,
    Diagnosis,
    Evidence,
    LayerError,
    LayerNoise,
    ModelInfo,
    OutputResult,
    Result,
    RunResult,
    SampleInfo,
    Value,
)
from tflite_testing._report.files import write_reports
from tflite_testing._report.html_page import report_html
from tflite_testing._report.html_plots import Point, error_plot, histogram
from tflite_testing._report.lines import error_over_limit
from tflite_testing._report.report_json import report_json

ROOT = Path(__file__).parents[2]
HOSTILE = '</style><script>alert("é")</script><img src=x>&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def failed_result(text="words", number=0.5):
    """A result with every field filled: all of its text is `text`, and every figure is `number`."""
    figures = dict.fromkeys(("error", "tolerance", "largest_error", "constant_guess_db"), number)
    evidence = Evidence(
        text, (Value((0, 1), text, text, number, number),), (Bin(0, 0, 5), Bin(0.1, 1, 2)), (0, 0.1, number)
    )
    output = OutputResult(text, text, text, "mismatch", "float", text, [text], evidence=evidence, **figures)
    layers = (LayerError(0, text, text, 0), LayerError(1, text, text, number))
    op = WrongOp(0, 1, text, text, 0, number)
    diagnosis = Diagnosis("conversion", (text,), op, layers, (LayerNoise(1, text, text, number),), (text,))
    run = RunResult(text, text, 2, 2, 1, (text,), (text,), [output], [wrong(text, text)], [text], diagnosis, text)
    counts = {text: 1}
    infos = ModelInfo(None, counts, counts), SampleInfo(0, counts, {text: text})
    return Result(text, text, text, text, ExpectedFailure("run", text), {text: text}, *infos, runs=[run])


def wrong(output, summary):
    fact = Fact("wrong_output", output=output, signature=None, figures=summary, worst=None, details=())
    return Finding("mismatch", "compare", fact, in_values=True)


def field_paths(value, path=""):
    if isinstance(value, list):
        return {path}.union(*(field_paths(item, path) for item in value))
    if (
        not isinstance(value, dict)
        or path in (".versions", ".samples", ".ranges", ".kernels", ".quantized_kernels")
        or path.endswith(".figures")
    ):
        return {path}
    return {path}.union(*(field_paths(item, f"{path}.{key}") for key, item in value.items()))


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def junit_outcomes(result, tmp_path):
    write_reports(result, None, tmp_path / "test.xml")
    cases = ElementTree.parse(tmp_path / "test.xml").iter("testcase")
    return [(case.get("name"), *(child.tag for child in case if child.tag != "system-out")) for case in cases]


def test_names_stay_text_and_the_page_loads_nothing():
    page, tame = Page(report_html(failed_result(HOSTILE))), Page(report_html(failed_result("TAME")))
    assert page.tags == tame.tags
    assert page.text == tame.text.replace("TAME", HOSTILE)
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not {name for name, _ in page.attributes} & {"src", "href"}
    assert not re.search(r"url\(|@import", tame.text)


def test_unwritable_characters_reach_all_three_files(tmp_path):
    write_reports(failed_result("a\0\udcffb"), tmp_path / "new" / "folder", tmp_path / "test.xml")
    assert strict((tmp_path / "new/folder/report.json").read_text())["name"] == "a\0\udcffb"
    assert r"a\x00\udcffb" in (tmp_path / "new/folder/report.html").read_text(encoding="utf-8")
    assert ElementTree.parse(tmp_path / "test.xml").getroot().get("name") == r"a\x00\udcffb"


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.floats(min_value=0) | st.sampled_from([math.nan, math.inf, 5e-324, 1.7e308]))
def test_any_figure_can_be_drawn(number):
    page = Page(report_html(failed_result(number=number)))
    positions = [value for name, value in page.attributes if name in ("x", "y", "cx", "cy", "width", "height")]
    assert all(0 <= float(value) <= 880 for value in positions)


@pytest.mark.parametrize(
    ("number", "written"), [(math.inf, "Infinity"), (-math.inf, "-Infinity"), (math.nan, "NaN"), (np.float32(0.5), 0.5)]
)
def test_json_is_strict(number, written):
    assert strict(report_json(failed_result(number=number)))["runs"][0]["outputs"][0]["error"] == written


def test_a_larger_error_is_drawn_higher():
    errors = [0, 1e-7, 1e-6, 1e-5, 3, math.inf]
    plot = error_plot([Point(x, error, "") for x, error in enumerate(errors)], "op", 800)
    heights = [-float(dot.get("cy")) for dot in plot.iter("circle")]
    assert heights == sorted(set(heights))
    assert heights[2] - heights[1] == pytest.approx(heights[3] - heights[2], abs=0.2)


def test_the_tolerance_is_drawn_beyond_the_errors_of_a_pass():
    plot = histogram([Bin(0, 0, 9), Bin(1e-8, 1e-7, 3)], 2e-4, 400)
    last_bar = [bar for bar in plot.iter("rect") if float(bar.get("height"))][-1]
    assert float(plot.find("line[@class='marker']").get("x1")) > float(last_bar.get("x")) + float(last_bar.get("width"))


def test_a_histogram_of_many_decades_loses_no_value():
    plot = histogram([Bin(0, 0, 1), *(Bin(10.0 ** (n - 1), 10.0**n, 1) for n in range(-30, 2))], None, 400)
    counts = [int(title.text.split()[0]) for title in plot.iter("title")]
    assert (len(counts), sum(counts)) == (9, 33)


@pytest.mark.parametrize(
    ("figures", "ratio"),
    [
        ({"error": 0.3, "tolerance": 0.1}, 3),
        ({"error": 0, "tolerance": 0}, 0),
        ({"sqnr_db": 35, "min_sqnr_db": 15}, 0.1),
        ({"sqnr_db": -math.inf, "min_sqnr_db": 15}, 1e300),
        ({"agreement": 0.6, "min_agreement": 0.8}, 2),
    ],
)
def test_each_rule_is_drawn_against_its_own_limit(figures, ratio):
    assert error_over_limit(OutputResult("key", "y", "float32[1]", **figures)) == pytest.approx(ratio)


def test_junit_has_a_case_for_each_signature_and_output(tmp_path):
    verdicts = {"a": "match", "b": "mismatch", "c": "ignored"}
    outputs = [OutputResult("key", name, "", verdict, summary="differs") for name, verdict in verdicts.items()]
    run = RunResult("none", outputs=outputs, findings=[wrong("b", "differs")])
    crashed = RunResult("xnnpack", findings=[Finding("run", "run", "SIGSEGV")])
    result = Result("test", "", "", "", findings=[Finding("vacuous", "compare", "constant")], runs=[run, crashed])
    assert junit_outcomes(result, tmp_path) == [
        ("vacuous", "failure"),
        ("key/a",),
        ("key/b", "failure"),
        ("key/c", "skipped"),
        ("run", "failure"),
    ]


def test_junit_fails_exactly_when_the_test_is(tmp_path):
    excused = dataclasses.replace(failed_result(), expected_failure=ExpectedFailure("mismatch", "known"))
    assert junit_outcomes(excused, tmp_path) == [("words/words", "skipped")]
    stale = Result("test", "", "", "", ExpectedFailure("mismatch", "long since fixed"))
    assert junit_outcomes(stale, tmp_path) == [("expected_failures", "failure")]


def test_every_field_of_a_stored_report_is_still_written():
    stored = strict((Path(__file__).parent / "samples" / "report_v1.json").read_text())
    result = failed_result()
    result = dataclasses.replace(result, findings=result.runs[0].findings)
    current = strict(report_json(result))
    assert (stored["format"], stored["version"]) == (current["format"], current["version"])
    assert field_paths(stored) <= field_paths(current)


def test_the_schema_takes_a_stored_report_and_a_new_one_but_no_unknown_field_or_wrong_type():
    validate(strict((Path(__file__).parent / "samples" / "report_v1.json").read_text()))
    report = validate(strict(report_json(failed_result())))
    for wrong in ({"colour": "red"}, {"passed": "no"}, {"runs": [{}]}):
        with pytest.raises(fastjsonschema.JsonSchemaValueException):
            validate(report | wrong)


def test_a_real_bug_reads_alike_in_all_three(cli, tmp_path, monkeypatch):
    from tflite_testing._tflite.flatbuffer import Flatbuffer

    source, model = ROOT / "testdata" / "small_conv.pb", tmp_path / "model.tflite"
    cli("convert", f"--tensorflow_model={source}", f"--output_file={model}")
    faulty = Flatbuffer(bytearray(model.read_bytes()), "")
    kernel = faulty.tensor(0, faulty.ops(0)[0].inputs[1])
    faulty.root.Buffers(kernel.buffer).DataAsNumpy().view(np.float32)[:] *= 1.01
    model.write_bytes(faulty.content)

    monkeypatch.setenv("XML_OUTPUT_FILE", str(tmp_path / "test.xml"))
    flags = ("--delegate=none", "--num_runs_per_pass=3", f"--report_dir={tmp_path}")
    assert cli("diff", f"--tensorflow_model={source}", f"--tflite_model={model}", *flags).status == 1
    report = strict((tmp_path / "report.json").read_text())
    (output,) = report["runs"][0]["outputs"]
    assert (report["passed"], output["name"], output["verdict"]) == (False, "logits", "mismatch")
    (failure,) = ElementTree.parse(tmp_path / "test.xml").iter("failure")
    for text in (Page((tmp_path / "report.html").read_text(encoding="utf-8")).text, failure.text):
        for fact in (*output["summary"].split(". "), output["worst_values"][0]["actual"], "Op#0 CONV_2D", "--replay="):
            assert fact in text


def test_the_worst_sample_and_the_noisy_layer_of_a_passing_run(lab, tf):
    def model(x):
        return {"y": tf.sin(x) @ weights(64, 64)}

    x = weights(300, 64)
    x[217] *= 6
    np.save(data := lab.folder / "x.npy", x)
    outcome = lab.passes(lab.save(model, x=[1, 64]), "--quantization=dynamic", f"--input_data={data}")
    first, second = outcome.report["runs"]
    errors = {layer["kernel"]: layer["error"] for layer in first["error_by_layer"]}
    assert errors["SIN"] == 0 and 0.002 < errors["FULLY_CONNECTED"] < 0.02 and not second["error_by_layer"]
    worst, series = first["outputs"][0]["worst_samples"], first["outputs"][0]["error_by_sample"]
    largest = max(sample["error"] for sample in series)
    assert {"index": 217, "kind": "recorded", "error": largest, "place": f"{data}, row 217"} in worst[:2]
    assert len(series) == 100
