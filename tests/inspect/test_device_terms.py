"""What the real devices say of a model, in contracts and in `analyze`."""

import re

import pytest


@pytest.fixture(scope="module")
def mixed(models, tf):
    def model(x):
        return tf.tanh(tf.linalg.diag(tf.nn.gelu(tf.tanh(x), name="smooth"), name="spread")) * 2

    return models.convert("mixed", model, [1, 8])


def test_a_model_that_every_device_runs(cli, models):
    outcome = cli("contract", models.int8, "--devices=GPU-fp16, micro", "--device=arm64")
    assert outcome.status == 0, outcome.text
    assert "every op runs on gpu_fp16, micro, arm64" in outcome.out and "llvmpipe" in outcome.out


def test_each_device_names_the_ops_that_keep_the_model_off_it(cli, mixed):
    outcome = cli("contract", mixed, "--devices=gpu,micro")
    assert outcome.status == 1 and "not every op runs on gpu, micro" in outcome.out
    on_gpu, on_micro = outcome.out.split("TFLite Micro (")
    assert re.search(r"Op#\d MATRIX_DIAG \(layer spread", on_gpu) and "GELU" not in on_gpu
    assert re.search(r"Op#1 GELU \(layer smooth.*MATRIX_DIAG", on_micro, re.DOTALL)


def test_a_kernel_that_objects_only_when_it_is_called(cli, models, tf):
    outcome = cli("contract", models.convert("argmax", lambda x: tf.argmax(x, 1), [1, 8]), "--devices=micro")
    assert outcome.status == 1 and "ARG_MAX" in outcome.out


def test_a_flex_op_and_a_second_signature(cli, models):
    assert "FlexErf" in (outcome := cli("contract", models.flex, "--devices=arm64")).out and outcome.status == 1
    outcome = cli("contract", models.two_signatures, "--devices=micro")
    assert outcome.status == 1 and "only a model's first signature" in outcome.out


def test_the_arena_is_held_to_the_byte(cli, models, mixed):
    broken = cli("contract", models.int8, "--max_arena_bytes=100")
    needed = int(re.search(r"an arena of ([\d,]+) bytes", broken.out)[1].replace(",", ""))
    statuses = [cli("contract", models.int8, f"--max_arena_bytes={limit}").status for limit in (needed - 1, needed)]
    assert [broken.status, *statuses] == [1, 1, 0]
    unloadable = cli("contract", mixed, "--max_arena_bytes=1000000")
    assert unloadable.status == 1 and "does not load" in unloadable.out


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--devices=gpu16", "Did you mean gpu"),
        ("--devices=xnnpack", "--min_delegated_fraction=1"),
        ("--devices=", "is empty"),
        ("--max_macs=0", "max_macs"),
    ],
)
def test_a_wrong_term_says_how_to_mend_it(cli, models, flag, words):
    outcome = cli("contract", models.dense, flag)
    assert outcome.status == 2 and words in outcome.err


def test_analyze_gives_the_accelerators_own_answer(cli, models, mixed):
    whole, part = (cli("analyze", path, "--gpu_compatibility").out for path in (models.dense, mixed))
    assert re.search(r"GPU compatibility: The GPU \(llvmpipe.*takes 4 of 4 ops\.", whole)
    assert re.search(r"and leaves \d+ to the CPU.*Op#\d MATRIX_DIAG", part, re.DOTALL)
    assert "looks compatible" not in whole + part
