import json

import numpy as np
import pytest

from benchmarks.planted_faults import planting

KERNELS = np.random.default_rng(2).normal(0, 48**-0.5, (6, 48, 48)).astype(np.float32)
SHAPE = (8, 48)


def stack(tf, x, layers, kernels=KERNELS):
    for index in layers:
        x = tf.tanh(tf.matmul(x, kernels[index], name=f"dense{index}"), name=f"tanh{index}")
    return x


@pytest.fixture
def diff(cli, tmp_path):
    """The exit status and the diagnosis, from the report of the real command."""

    def run(source, *flags):
        common = ["--num_runs_per_pass=6", "--delegate=none", f"--report_dir={tmp_path}"]
        outcome = cli("diff", f"--tensorflow_model={source}", *common, *flags)
        assert outcome.status < 2, outcome.text
        print(outcome.text)
        return outcome.status, json.loads((tmp_path / "report.json").read_text())["runs"][0]["diagnosis"]

    return run


def boxes_beside_scores(tf, x):
    x = stack(tf, x, range(6))
    return tf.concat([x[:, :4] * 640, tf.sigmoid(x[:, 4:5] * 3)], 1, name="culprit")


def banned_logits(tf, x):
    return tf.add(stack(tf, x, range(6)), np.float32([-1e9] * 3 + [0] * 45), name="culprit")


def classes_after_an_offset(tf, x):
    x = tf.add(stack(tf, x, range(3)), np.float32([500] + [0] * 47), name="culprit")
    return tf.argmax(stack(tf, tf.sigmoid(x) - 0.5, range(3, 6)), 1)


@pytest.mark.parametrize("model", [boxes_beside_scores, banned_logits, classes_after_an_offset])
def test_the_named_layers_in_float_fix_a_degraded_model(bench, tf, diff, model):
    source = bench.graph(lambda x: model(tf, x), SHAPE)
    status, found = diff(source, "--quantization=int8")
    assert (status, found["cause"]) == (1, "quantization")
    assert len(found["float_layers"]) <= 4
    assert found["noisiest_layers"][0]["sqnr_db"] < 15 < found["noisiest_layers"][3]["sqnr_db"]
    assert diff(source, "--quantization=int8", f"--float_layers={','.join(found['float_layers'])}") == (0, None)


def test_a_corrupt_scale_is_put_down_to_its_op(bench, tf, diff):
    source = bench.graph(lambda x: stack(tf, x, range(6)), SHAPE)
    sound = bench.convert(source, "--quantization=int8")
    index = planting.sites(sound, planting.CORRUPT_SCALE)[2]
    model = f"--tflite_model={bench.write(planting.plant(sound, planting.CORRUPT_SCALE, index))}"
    for flag, words in (("--audit", "The bug is in the file"), ("--noaudit", "look at its weights")):
        status, found = diff(source, model, flag)
        assert (status, found["op"]["index"], found["op"]["layer"]) == (1, index, "dense2")
        assert words in "".join(found["lines"])


def test_weights_that_do_not_quantize_are_found_without_advice_that_cannot_be_followed(bench, tf, diff):
    kernels = KERNELS.copy()
    kernels[2, :, 0], kernels[3, 0] = 0, 300  # The outliers multiply a zero, and only coarsen the other weights.
    status, found = diff(bench.graph(lambda x: stack(tf, x, range(6), kernels), SHAPE), "--quantization=dynamic")
    assert (status, found["op"]["layer"], found["float_layers"]) == (1, "dense3", [])


def test_a_constant_that_float16_loses_is_found(bench, tf, diff):
    source = bench.graph(lambda x: tf.math.log(tf.add(tf.square(x), 1e-10, name="floor")), SHAPE)
    status, found = diff(source, "--quantization=float16")
    assert (status, found["op"]["layer"]) == (1, "floor")


def test_noise_that_is_spread_out_names_no_layer(bench, tf, diff):
    source = bench.graph(lambda x: stack(tf, x, [*range(6)] * 3), SHAPE)
    status, found = diff(source, "--quantization=int8", "--min_sqnr_db=45")
    assert (status, found["cause"], found["op"], found["float_layers"]) == (1, "quantization", None, [])
    assert "spread too widely" in found["lines"][-3]
    assert diff(source, found["lines"][-1].strip(), "--min_sqnr_db=45") == (0, None)
