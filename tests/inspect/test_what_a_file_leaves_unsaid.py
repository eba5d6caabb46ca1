"""Op versions that a tool left too low, ranks that are unknown, and weights in another file."""

import pytest

from tflite_testing import analyze
from tflite_testing._tflite.writing import table


@pytest.fixture(scope="module")
def understated(models):
    def as_a_quantizer_leaves_it(model):
        model.metadata = None
        for code in model.operatorCodes:
            code.version = 1

    return models.edit(models.dynamic_range, as_a_quantizer_leaves_it)


def test_versions_are_derived_from_tensors_and_options(cli, models, understated):
    outcome = cli("contract", understated, "--max_runtime_version=2.14", "--max_op_versions=FULLY_CONNECTED=11")
    assert (outcome.status, outcome.out.count("FULLY_CONNECTED version 12 (the file says 1)")) == (1, 2), outcome.text
    assert cli("contract", understated, "--max_runtime_version=2.17").status == 0
    found = analyze(understated)
    assert found["min_runtime_version"] == analyze(models.dynamic_range)["recorded_min_runtime_version"] == "2.17.0"
    assert [op["needed_version"] for op in found["subgraphs"][0]["ops"]] == [12, 1, 1, 1]


def test_a_version_that_cannot_be_known_breaks_the_term(cli, models):
    def without_operands(model):
        model.subgraphs[0].operators[0].inputs = []

    outcome = cli("contract", models.edit(models.dense, without_operands), "--max_runtime_version=2.22")
    assert (outcome.status, "cannot be known" in outcome.out) == (1, True), outcome.text


def test_an_unknown_rank_is_no_scalar(cli, models):
    def from_before_the_mark(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.hasRank = False

    def statuses(path):
        flag = '--expected_signatures={"serving_default": {"inputs": {"x": "float32[%s]"}}}'
        return [cli("contract", path, flag % shape).status for shape in ("", "...")]

    unranked = models.convert("unranked", lambda x: abs(x), None)
    scalar = models.convert("scalar", lambda x: x * [1.0, 2.0], [])
    assert [statuses(path) for path in (unranked, scalar, models.edit(scalar, from_before_the_mark))] == [
        [1, 0],
        [0, 1],
        [0, 1],
    ]
    assert analyze(unranked)["signatures"][0]["inputs"]["x"]["has_rank"] is False
    assert "has unknown rank" in cli("diff", f"--tflite_model={unranked}").err
    assert cli("diff", f"--tflite_model={unranked}", "--dim_sizes=x=2,3:4").status == 0


def test_external_buffers_count_as_the_models_own(cli, models):
    def with_weights_outside(model):
        (tensor,) = (one for one in model.subgraphs[0].tensors if list(one.shape) == [32, 64])
        model.buffers[tensor.buffer].data, tensor.buffer, tensor.externalBuffer = None, 0, 7
        model.externalBufferGroups = [table("ExternalBufferGroup", name="weights.bin")]
        model.externalBuffers = [table("ExternalBuffer", id=7, length=8192)]

    path = models.edit(models.dense, with_weights_outside)
    size, found = path.stat().st_size + 8192, analyze(path)
    assert (found["size_bytes"], found["external_bytes"], sum(found["bytes_by_kind"].values())) == (size, 8192, size)
    assert found["constant_bytes_by_dtype"] == analyze(models.dense)["constant_bytes_by_dtype"]
    outcome = cli("contract", path, f"--max_size_bytes={size - 1}")
    assert (outcome.status, "8.19 kB: float32[32,64]" in outcome.out) == (1, True), outcome.text
    assert "weights in another file, new in 2.21" in cli("contract", path, "--max_runtime_version=2.20").out
