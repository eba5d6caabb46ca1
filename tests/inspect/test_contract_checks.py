import re
from xml.etree import ElementTree

import pytest

DENSE_OPS = "FULLY_CONNECTED,TANH,SOFTMAX"
DENSE = '{"serving_default": {"inputs": {"x": "float32[1,64]"}, "outputs": {"scores": "float32[1,4]"}}}'


@pytest.fixture
def contract(cli, models):
    return lambda name, *flags: cli("contract", getattr(models, name), *flags)


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ("dense", f"--allowed_ops={DENSE_OPS}"),
        ("dense", "--allowed_ops= FullyConnected, tfl.tanh , softmax,conv_2d,"),
        ("flex", "--allowed_ops=ADD,flexerf"),
        ("custom", "--allowed_ops=ADD,Erf"),
        ("dense", "--denied_ops=CONV_2D,FlexErf,custom:MyOp,CUSTOM"),
        ("int8", "--max_op_versions=fully_connected=4, CONV_2D=1"),
        ("dense", "--max_runtime_version=1.14"),
        ("dynamic_range", "--max_runtime_version=v2.17.0-rc1"),
        ("no_inputs", "--max_runtime_version=1.5"),
        ("custom", "--allow_flex=false"),
        ("flex", "--allow_custom_ops=False"),
        ("dense", f"--expected_signatures={DENSE}"),
        ("dense", "--expected_signatures={'serving_default': {'inputs': {'x:0': ' FLOAT [1, 64]',}}}"),
        ("two_signatures", "--expected_signatures=flip, add"),
        ("two_signatures", '--expected_signatures={"add": {"inputs": {"x": "[-1,2]", "y": "float"}}, "flip": {}}'),
        ("no_signatures", '--expected_signatures={"serving_default": {"inputs": ["serving_default_x"]}}'),
        ("int8", "--fully_quantized"),
        ("int8_edges", "--fully_quantized"),
        ("dense", "--min_delegated_fraction=1"),
        ("two_signatures", "--min_delegated_fraction=100%"),
        ("flex", "--min_delegated_fraction=0.5"),
    ],
)
def test_a_term_holds(contract, model, flag):
    outcome = contract(model, flag)
    assert (outcome.status, outcome.err) == (0, "")
    assert "passes 1 of 1 check" in outcome.out


@pytest.mark.parametrize(
    ("model", "flag", "evidence"),
    [
        ("dense", "--allowed_ops=FULLY_CONNECTED,SOFTMAX", "TANH: 1 op Op#1, layer squash"),
        ("flex", "--allowed_ops=ADD", "FlexErf: 1 op Op#0, layer bell"),
        ("dense", "--denied_ops=tanh", "TANH: 1 op Op#1, layer squash"),
        ("loop", "--denied_ops=CUMSUM", "CUMSUM: 1 op Subgraph#2 Op#0, layer while/total"),
        ("flex", "--denied_ops=FlexErf", "layer bell"),
        ("flex", "--denied_ops=CUSTOM", "layer bell"),
        ("custom", "--denied_ops=custom:erf", "Erf: 1 op"),
        ("int8", "--max_op_versions=FULLY_CONNECTED=3", "version 4, where the limit is 3: 2 ops Op#1, layer hidden"),
        ("dense", "--max_runtime_version=1.9", "needs runtime 1.14.0, and the limit is 1.9.0 TANH version 1, new in"),
        ("dynamic_range", "--max_runtime_version=2.16.2", "FULLY_CONNECTED version 12, new in 2.17.0"),
        ("flex", "--allow_flex=false", "FlexErf: 1 op Op#0, layer bell"),
        ("custom", "--allow_custom_ops=false", "Erf: 1 op Op#0, layer bell"),
        ("dense", "--max_size_bytes=8000", "8.19 kB: float32[32,64] of FULLY_CONNECTED Op#0, layer hidden"),
        ("dense", "--expected_signatures=" + DENSE.replace("scores", "logits"), "the output logits is missing"),
        ("dense", "--expected_signatures=" + DENSE.replace("1,64", "?,64"), "is float32[1,64], not float32[?,64]"),
        ("int8_edges", f"--expected_signatures={DENSE}", "the input x is int8[1,64], not float32[1,64]"),
        ("dense", '--expected_signatures={"serving_default": {"inputs": {}}}', "the input x is not expected"),
        ("dense", '--expected_signatures={"serving_default": {"inputs": {"x": "[]"}}}', "not []"),
        ("two_signatures", "--expected_signatures=add,sub", "sub is missing. The signature flip is not expected"),
        ("no_signatures", "--expected_signatures=serving_default", "the model has no signatures"),
        ("dense", "--fully_quantized", "4 ops are left in float"),
        ("dynamic_range", "--fully_quantized", "4 ops are left in float"),
        ("float16", "--fully_quantized", "6 ops are left in float"),
        ("partly_int8", "--fully_quantized", "layer angle"),
        ("no_inputs", "--fully_quantized", "no quantized tensor"),
        (
            "flex",
            "--min_delegated_fraction=0.51",
            "1 of 2 ops delegated to XNNPACK (0.5), and the minimum is 0.51. Not delegated: FlexErf",
        ),
        ("loop", "--min_delegated_fraction=0.9", "CUMSUM: 1 op Subgraph#2 Op#0"),
        ("custom", "--min_delegated_fraction=0.1", "no kernel for the custom op Erf"),
        ("no_inputs", "--min_delegated_fraction=0.1", "no op to delegate to XNNPACK"),
    ],
)
def test_a_term_fails(contract, model, flag, evidence):
    outcome = contract(model, flag)
    text = " ".join(outcome.out.split())
    assert outcome.status == 1
    assert f"FAIL {flag[2:].partition('=')[0]}:" in text
    assert evidence in text


def test_the_size_limit_is_inclusive(contract, models):
    size = models.dense.stat().st_size
    assert [contract("dense", f"--max_size_bytes={limit}").status for limit in (size, size - 1)] == [0, 1]


def test_an_op_of_no_known_release_cannot_be_vouched_for(cli, models):
    def from_the_future(model):
        model.operatorCodes[0].version = 99

    outcome = cli("contract", models.edit(models.dense, from_the_future), "--max_runtime_version=2.22")
    assert outcome.status == 1
    assert "of no known runtime release\n          FULLY_CONNECTED version 99" in outcome.out


def test_every_broken_term_is_reported_at_once(contract, tmp_path, monkeypatch):
    monkeypatch.setenv("XML_OUTPUT_FILE", str(tmp_path / "test.xml"))
    outcome = contract("flex", "--noallow_flex", "--noallow_custom_ops", "--max_size_bytes=9", "--denied_ops=ADD")
    broken = ["denied_ops", "allow_flex", "max_size_bytes"]
    assert "fails 3 of 4 checks" in outcome.out
    assert re.findall(r"FAIL +(\w+)", outcome.out) == broken
    cases = ElementTree.parse(tmp_path / "test.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == broken


def test_the_signatures_that_a_failure_offers_pass(contract):
    offered = re.search("expected_signatures = (.*)", contract("two_signatures", "--expected_signatures=other").out)[1]
    assert contract("two_signatures", f"--expected_signatures={offered}").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "has no checks"),
        (["--allow_flex", "--allow_custom_ops", "--nofully_quantized"], "has no checks"),
        (["--denied_ops=CONV_2"], "no op 'CONV_2'. Did you mean CONV_2D"),
        (["--allowed_ops=ADD,FlexErff"], "Did you mean FlexErf"),
        (["--denied_ops=MyOp"], "write custom:MyOp"),
        (["--max_op_versions=TAHN=1"], "Did you mean TANH"),
        (["--max_op_versions=TANH=1,tanh=2"], "gives TANH two values"),
        (["--max_op_versions=TANH=0"], "is not a version"),
        (["--allowed_ops=TANH", "--denied_ops=tanh"], "both name TANH"),
        (["--allowed_ops=", "--noallow_flex"], "--allowed_ops is empty"),
        (["--max_runtime_version=latest"], "is not a release"),
        (["--max_size_bytes=0"], "is not a size"),
        (["--min_delegated_fraction=90"], "Write it as 0.9 or 90%"),
        (["--min_delegated_fraction=0"], "is not above 0"),
        (['--expected_signatures={"a": {"input": {}}}'], "cannot read"),
        (['--expected_signatures={"a": {"inputs": {"x": "flaot[1]"}}}'], "'flaot' is not a type"),
        (["--expected_signatures={"], "cannot read"),
        (["--update_summary", "--noallow_flex"], "add --summary=FILE"),
    ],
)
def test_a_wrong_contract_is_an_error(contract, flags, message):
    outcome = contract("dense", *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
