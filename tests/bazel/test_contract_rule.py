"""`tflite_contract_test` and its `.update`, under real Bazel."""

import pytest
from external_weights import split
from workspaces import LOAD, ROOT

MODELS = ROOT / "tests/inspect/samples"
BUILD = """
genrule(name = "copy", srcs = ["model.tflite"], outs = ["made.tflite"], cmd = "cp $< $@")

tflite_contract_test(
    name = "contract",
    model = ":copy",
    allowed_ops = "QUANTIZE, CONV_2D, RESHAPE, FULLY_CONNECTED, DEQUANTIZE",
    denied_ops = ["WHILE"],
    max_op_versions = {"FULLY_CONNECTED": 4},
    max_runtime_version = "2.10",
    allow_flex = False,
    allow_custom_ops = False,
    max_size_bytes = 5000,
    expected_signatures = {"serving_default": {"inputs": {"image": "float32[?,8,8,3]"}, "outputs": ["logits"]}},
    fully_quantized = True,
    min_delegated_fraction = 0.6,
    max_macs = 10000,
    summary = "it's a summary.txt",
)
"""


@pytest.fixture(scope="module")
def workspace(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    return workspace


def test_a_contract_from_its_first_summary_to_a_model_that_breaks_it(workspace):
    workspace.write("app/BUILD", LOAD + BUILD)
    workspace.write("app/model.tflite", (MODELS / "small_conv_int8.tflite").read_bytes())
    workspace.bazel("run", "//app:contract.update").succeeded()
    assert "FULLY_CONNECTED version 4: 1" in (workspace.folder / "app/it's a summary.txt").read_text()
    assert "passes 12 of 12 checks" in workspace.bazel("test", "//...").succeeded().tests["//app:contract"].log

    workspace.write("app/model.tflite", (MODELS / "small_conv.tflite").read_bytes())
    result = workspace.bazel("test", "//...").tests["//app:contract"]
    assert not result.passed
    assert "fails 3 of 12 checks" in result.log
    assert "bazel run //app:contract.update" in result.log


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("allow_flex = True, denied_ops = []", "the contract has no checks"),
        ("allowed_ops = []", "an empty list would allow no op"),
        ("max_runtime_version = 2.10", 'Write it as "2.14"'),
        ('allow_flex = "False"', "Write it as True or False"),
        ("max_size_byte = 5", 'Did you mean "max_size_bytes"?'),
    ],
)
def test_a_wrong_contract_fails_to_load(workspace, terms, message):
    workspace.write("wrong/BUILD", f'{LOAD}tflite_contract_test("c", "m.tflite", {terms})')
    run = workspace.bazel("query", "//wrong:all")
    (workspace.folder / "wrong/BUILD").unlink()
    assert run.status != 0
    assert message in run.err


def test_weights_in_another_file_come_as_data(workspace):
    split(MODELS / "small_conv.tflite", workspace.folder / "split/files")
    targets = """
tflite_contract_test("contract", "files/model.tflite", min_delegated_fraction = 0.5, data = ["files/weights.bin"])
tflite_contract_test("forgotten", "files/model.tflite", min_delegated_fraction = 0.5)
tflite_model_test("model", tflite_model_file = "files/model.tflite", data = ["files/weights.bin"])
"""
    workspace.write("split/BUILD", LOAD + targets)
    run = workspace.bazel("test", "//split/...")
    assert [name for name, test in run.tests.items() if not test.passed] == ["//split:forgotten"], run.err
    assert len(run.tests) > 2 and "list it in the test's `data`" in run.tests["//split:forgotten"].log
