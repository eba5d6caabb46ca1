"""What the real devices say of a model, in contracts and in `analyze`."""

import functools
import re
import subprocess

import pytest

from tflite_testing._workers.runtimes.install import python_command, runtime_folder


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


def runs_in_arena(path, size):
    program = (
        "import sys, tflite_micro; "
        "tflite_micro.runtime.Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2])).invoke()"
    )
    python = python_command(runtime_folder("micro"))
    return subprocess.run([*python, "-c", program, path, str(size)], capture_output=True).returncode == 0


def test_the_arena_is_the_least_in_which_the_model_runs(cli, models, mixed, tf):
    """Planning many small tensors takes memory that is free again once the model has loaded."""
    chain = models.convert("chain", lambda x: functools.reduce(lambda y, _: tf.tanh(y) * y, range(8), x), [1, 2])
    broken = cli("contract", chain, "--max_arena_bytes=100")
    needed = int(re.search(r"an arena of ([\d,]+) bytes", broken.out)[1].replace(",", ""))
    assert [runs_in_arena(chain, size) for size in (needed - 1, needed)] == [False, True]
    statuses = [cli("contract", chain, f"--max_arena_bytes={limit}").status for limit in (needed - 1, needed)]
    assert [broken.status, *statuses] == [1, 1, 0]
    assert f"Arena: {needed:,} bytes" in cli("diff", f"--tflite_model={chain}", "--device=micro").out
    (needed,) = re.findall(r"an arena of ([\d,]+)", cli("contract", models.int8, "--max_arena_bytes=1").out)
    assert [runs_in_arena(models.int8, int(needed.replace(",", "")) - less) for less in (1, 0)] == [False, True]
    unloadable = cli("contract", mixed, "--max_arena_bytes=1000000")
    assert unloadable.status == 1 and "does not load" in unloadable.out


def test_a_model_that_loads_but_does_not_run_has_no_arena(cli, models, tf):
    path = models.convert("argmax", lambda x: tf.argmax(x, 1), [1, 8])
    outcome = cli("contract", path, "--max_arena_bytes=1000000")
    assert (outcome.status, "does not run" in outcome.out) == (1, True), outcome.text


def test_a_device_term_needs_a_call_that_succeeds(cli, models, tf):
    def lookup(name, index):
        function = tf.function(lambda a, b: tf.gather(tf.range(4.0), index(a, b)), autograph=False)
        traced = function.get_concrete_function(*[tf.TensorSpec([1], tf.int32)] * 2)
        return cli("contract", models._convert(name, models._converter(traced)), "--devices=arm64")

    never = lookup("never_called", lambda a, b: a + b - 1000)
    assert (never.status, "no call succeeded on arm64" in never.out) == (1, True), never.text
    assert lookup("one_and_zero", lambda a, b: a - b - 1).status == 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--devices=gpu16", "Did you mean gpu"),
        ("--devices=xnnpack", "--min_delegated_fraction=1"),
        ("--devices=", "is empty"),
        ("--max_macs=0", "max_macs"),
    ],
)
def test_a_wrong_term_says_how_to_fix_it(cli, models, flag, words):
    outcome = cli("contract", models.dense, flag)
    assert outcome.status == 2 and words in outcome.err


def test_analyze_gives_the_accelerators_own_answer(cli, models, mixed):
    whole, part = (cli("analyze", path, "--gpu_compatibility").out for path in (models.dense, mixed))
    assert re.search(r"GPU compatibility: The GPU \(llvmpipe.*runs 4 of 4 ops\.", whole)
    assert re.search(r"and leaves \d+ to the CPU.*Op#\d MATRIX_DIAG", part, re.DOTALL)
    assert "looks compatible" not in whole + part
