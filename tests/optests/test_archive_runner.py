"""The runner, on format_1.zip: an archive as the first release wrote it, which every later one must read."""

import json
import re
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import pytest
from archives import HERE, members, write_members

SAMPLE = HERE / "format_1.zip"
SCRIPT, MODEL = "format_1_shape=[2]_tests.txt", "format_1_shape=[2].bin"
METADATA = "tflite_testing.json"
UPSTREAM_SETS = ["complex_abs", "irfft2d", "logical_and", "lstm", "softmax", "static_hashtable", "unique", "where_v2"]


def script(x="5,1", y="2,3", output="3,-2", shape="2", before=""):
    inputs = "".join(f'input {{ key: "input{i}" value: "{text}" }} ' for i, text in enumerate([x, y]) if text)
    return (
        f'load_model: "{MODEL}"\n{before}\n'
        f'invoke {{ id: "a" {inputs} output {{ key: "output0" value: "{output}" }} '
        f'output_shape {{ key: "output0" value: "{shape}" }} }}\n'
    )


@pytest.fixture
def run_with(cli, tmp_path):
    """Runs the sample with some members replaced, or with None removed."""

    def run(changes, *flags):
        contents = {name: content for name, content in (members(SAMPLE) | changes).items() if content is not None}
        return cli("run", write_members(tmp_path / SAMPLE.name, contents), *flags)

    return run


def junit_cases(path):
    return {case.get("name"): case.find("failure") is None for case in ElementTree.parse(path).iter("testcase")}


def test_the_stored_sample_passes_without_tensorflow():
    code = (
        "import sys; sys.modules['tensorflow'] = None; from tflite_testing._cli.main import main;"
        f"sys.exit(main(['run', '--zip_file_path={SAMPLE}', '--use_xnnpack']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "3 of 3 cases passed" in result.stdout and re.search("XNNPACK: [1-3] of 3 ops were delegated", result.stdout)


@pytest.mark.parametrize(
    ("text", "ours", "upstream"),
    [
        (script(), 0, 0),
        (script().replace("\n", "\r\n").replace(",", ", "), 0, 0),
        (script(y="", output="5,1", before='init_state: "input1"'), 0, 0),
        (script(output="3.01,-2"), 1, 0),
        (script(output="3.04,-2"), 1, 1),
        (script(output="inf,-2"), 1, 1),
        (script(output="nan,-2"), 1, 1),
        (script(output="3"), 1, 1),
        (script(shape="1,2"), 1, 1),
        (script(y=""), 1, 1),
        (script().replace("output0", "other"), 1, 1),
    ],
)
def test_our_archives_are_strict_and_upstreams_get_its_rule(run_with, text, ours, upstream):
    assert run_with({SCRIPT: text}).status == ours
    assert run_with({SCRIPT: text, METADATA: None}).status == upstream


def test_a_later_call_is_compared_too(run_with):
    name = "format_1_shape=[]_tests.txt"
    head, mark, tail = members(SAMPLE)[name].rpartition(b'output {\n    key: "output0"\n    value: "')
    result = run_with({name: head + mark + b"99" + tail[tail.index(b'"') :]})
    assert (result.status, "call 2: output output0" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"manifest.txt": None}, "no member manifest.txt"),
        ({"manifest.txt": "\n"}, "lists no case"),
        ({"manifest.txt": "../../elsewhere\n"}, "has no _tests.txt"),
        ({MODEL: None}, f"no member {MODEL}"),
        ({SCRIPT: ""}, "one load_model"),
        ({SCRIPT: f'load_model: "{MODEL}"\ninvoke {{ }}'}, "nothing would be compared"),
        ({SCRIPT: script()[:-3]}, "ends inside a block"),
        ({SCRIPT: script() + "}"}, "stray }"),
        ({SCRIPT: script() + "a {" * 5000}, "stray {"),
        ({SCRIPT: script() + "# note"}, "line 4 cannot be parsed"),
        ({SCRIPT: script().replace("output_shape", "ouput_shape")}, "ouput_shape"),
        ({SCRIPT: script(x="5,one")}, "are not float32"),
        ({SCRIPT: script(x="5")}, "1 values for the shape [2]"),
        ({METADATA: "{"}, "tflite_testing.json is invalid"),
        ({METADATA: json.dumps({"version": 2})}, "format version 2"),
    ],
)
def test_a_malformed_archive_is_an_error(run_with, changes, words):
    result = run_with(changes)
    assert (result.status, words in result.err) == (2, True), result.text


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "is empty"), (b"text", "zip file"), (SAMPLE.read_bytes()[:-40], "zip file")],
    ids=["empty", "text", "cut"],
)
def test_a_file_that_is_no_archive_is_an_error(cli, tmp_path, content, words):
    (tmp_path / "a.zip").write_bytes(content)
    result = cli("run", tmp_path / "a.zip")
    assert (result.status, words in result.err) == (2, True)


def test_a_huge_member_is_refused_unread(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("manifest.txt", "a\n")
        archive.getinfo("manifest.txt").file_size = 1 << 30
    assert "the limit is 256 MiB" in cli("run", tmp_path / "a.zip").err


def test_a_corrupt_model_costs_one_case_and_junit_says_which(run_with, monkeypatch, tmp_path):
    monkeypatch.setenv("XML_OUTPUT_FILE", str(tmp_path / "test.xml"))
    assert run_with({MODEL: members(SAMPLE)[MODEL][:60]}).status == 1
    assert junit_cases(tmp_path / "test.xml") == {
        "format_1_shape=[2]": False,
        "format_1_shape=[2,3]": True,
        "format_1_shape=[]": True,
    }


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("shape=[2,3]", 1),
        ("shape=[2, 3]", 1),
        ("format_1_shape=[]", 1),
        ("shape=[2*", 2),
        (r"\[\d\]$|\[\]", 2),
        ("format", 3),
    ],
)
def test_filters(cli, monkeypatch, text, count):
    assert f"{count} of {count} cases passed" in cli("run", SAMPLE, f"--filter={text}").out
    monkeypatch.setenv("TESTBRIDGE_TEST_ONLY", text)
    assert f"{count} of {count} cases passed" in cli("run", SAMPLE).out


def test_a_filter_that_matches_nothing_is_an_error(cli):
    result = cli("run", SAMPLE, "--filter=shape=[9]")
    assert (result.status, "No case matches" in result.err) == (2, True)


def test_shards_share_out_the_cases(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XML_OUTPUT_FILE", str(tmp_path / "test.xml"))
    monkeypatch.setenv("TEST_SHARD_STATUS_FILE", str(tmp_path / "status"))
    monkeypatch.setenv("TEST_TOTAL_SHARDS", "4")
    shards = []
    for index in range(4):
        monkeypatch.setenv("TEST_SHARD_INDEX", str(index))
        assert cli("run", SAMPLE).status == 0
        shards.append(list(junit_cases(tmp_path / "test.xml")))
    assert shards == [["format_1_shape=[2]"], ["format_1_shape=[2,3]"], ["format_1_shape=[]"], []]
    assert (tmp_path / "status").exists()


def test_upstreams_output_directory_may_leak_into_names(cli, tmp_path):
    contents = members(SAMPLE)
    leaked = {
        "my out/a_1_tests.txt": script(),
        f"my out/{MODEL}": contents[MODEL],
        "manifest.txt": "my out/a_1 my out/a_n=1\n",
    }
    assert "1 of 1 cases passed" in cli("run", write_members(tmp_path / "a.zip", leaked), "--filter=^a_n=1$").out


@pytest.mark.parametrize("name", UPSTREAM_SETS)
def test_upstreams_archives_pass_until_a_value_is_altered(cli, shared_samples, tmp_path, name):
    path = shared_samples / "upstream_zips" / f"{name}.zip"
    for flag in ("--use_xnnpack", "--nouse_xnnpack"):
        assert cli("run", path, flag, "--host_custom_ops=IRFFT2D").status == 0

    def alter(match):
        if name == "static_hashtable":
            return match[1] + match[2][:-1] + b"7"
        return match[1] + (
            b"0" if name == "logical_and" and float(match[2]) else b"%.9f" % (1.5 * abs(float(match[2])) + 1)
        )

    contents = members(path)
    last = max(member for member in contents if member.endswith("_tests.txt"))
    contents[last] = re.sub(rb'(output \{\s+key: "[^"]+"\s+value: ")([^,"]+)', alter, contents[last], count=1)
    result = cli("run", write_members(tmp_path / path.name, contents), "--host_custom_ops=IRFFT2D")
    assert (result.status, ", 1 failed" in result.out) == (1, True), result.text
