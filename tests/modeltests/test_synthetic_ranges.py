"""Synthetic samples lie where the model works, and move it."""

import numpy as np
import pytest

from tflite_testing._inputs.patterns import is_audio, is_image, structured

RANDOM = np.random.default_rng(0)
KERNEL, DENSE = RANDOM.normal(size=(3, 3, 3, 8)).astype("float32") / 5, RANDOM.normal(size=(8, 4)).astype("float32")


def pooling_net(tf, x, kernel=KERNEL):
    features = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "VALID") + 0.3)
    return {"y": tf.nn.softmax(tf.reduce_mean(features, [1, 2]) @ DENSE)}


def drawn(outcome):
    return outcome.report["ranges"]["x"]


@pytest.mark.parametrize(
    ("front", "words"),
    [
        (lambda x: x / 127.5 - 1, "0 to 255 (the model rescales it as pixels)"),
        (lambda x: (x * (1 / 255) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], "0 to 255 (the model rescales"),
        (lambda x: x - [104.0, 117.0, 124.0], "0 to 255 (the model rescales"),
        (lambda x: 2 * x - 1, "0 to 1 (the model rescales"),
        (lambda x: x / 32768, "-32768 to 32768"),
        (lambda x: 3 * x + 0.5, "-1 to 1 (the default)"),
    ],
)
def test_a_front_gives_the_range(lab, tf, front, words):
    outcome = lab.passes(lab.save(lambda x: pooling_net(tf, front(x)), x=[1, 12, 12, 3]), "--delegate=none")
    assert words in drawn(outcome) and f"Inputs:    x: {drawn(outcome)}" in outcome.out


def test_each_feature_gets_its_own_range_and_calibration_the_same(lab, tf):
    mean, deviation = np.float32([40, 50_000, 0.5] + [0] * 5), np.float32([10, 9_000, 0.1] + [1] * 5)
    source = lab.save(lambda x: {"y": tf.tanh(((x - mean) / deviation) @ DENSE)}, x=[1, 8])
    assert "by feature" in drawn(lab.passes(source))
    wrong = lab.save(
        lambda x: {"y": tf.tanh(((x - mean) / deviation) @ (DENSE * np.float32([1.01] + [1] * 7)[:, None]))}, x=[1, 8]
    )
    lab.fails("mismatch", source, model=lab.convert(wrong))


def test_a_range_that_is_folded_into_the_weights_is_found_by_what_moves_the_outputs(lab, tf):
    source = lab.save(lambda x: pooling_net(tf, x, KERNEL / 255), x=[1, 12, 12, 3])
    wrong = lab.save(lambda x: pooling_net(tf, x, KERNEL[::-1, ::-1] / 255), x=[1, 12, 12, 3])
    outcome = lab.passes(source, "--quantization=int8")
    assert "0 to 255 (from -1 to 1 the outputs vary by only" in drawn(outcome)
    lab.fails("mismatch", source, model=lab.convert(wrong))
    assert "(input_ranges)" in drawn(lab.passes(source, "--input_ranges=x=-9:9"))


def test_a_range_on_which_the_outputs_are_nan_is_left(lab, tf):
    source = lab.save(lambda x: {"y": tf.math.log(x) @ DENSE}, x=[1, 8])
    assert drawn(lab.passes(source)) == "0 to 1 (from -1 to 1 the outputs are constant or NaN)"


@pytest.mark.parametrize(
    ("flags", "words"), [([], "calibrated on that"), (["--inference_input_type=int8"], "quantized to")]
)
def test_a_quantized_input_gives_the_range(lab, tf, flags, words):
    source = lab.save(lambda x: {"y": x @ DENSE}, x=[1, 8])
    model = lab.convert(source, "--quantization=int8", "--input_ranges=x=0:500", *flags)
    assert drawn(lab.passes(source, model=model)).startswith("0 to 49") and words in drawn(
        lab.passes(source, model=model)
    )


@pytest.mark.parametrize("flags", [[], ["--inference_input_type=int8"]], ids=["float", "int8"])
def test_a_model_of_pixels_that_was_calibrated_on_0_to_1_fails(lab, tf, flags):
    source = lab.save(lambda x: pooling_net(tf, x / 127.5 - 1), x=[1, 12, 12, 3])
    model = lab.convert(source, "--quantization=int8", "--input_ranges=x=0:1", *flags)
    assert "expects x from 0 to 255, but" in lab.fails("mismatch", source, model=model).out


@pytest.mark.parametrize("flags", [[], ["--inference_input_type=int16"]], ids=["float", "int16"])
def test_a_symmetric_range_of_16_bits_draws_no_negative_pixels(lab, tf, flags):
    source = lab.save(lambda x: pooling_net(tf, x / 127.5 - 1), x=[1, 12, 12, 3])
    assert drawn(lab.passes(source, "--quantization=int16x8", *flags)).startswith("0 to 255")


@pytest.mark.parametrize("shape", [(1, 32, 48, 3), (2, 1, 16, 16), (9, 9, 4), (1, 4000), (2, 800, 1), (300,)])
def test_structure_is_smooth_where_noise_is_not(shape):
    samples = [structured(shape, np.random.default_rng(seed)) for seed in range(10)]
    axis = int(np.argmax(shape))
    assert all(one.shape == shape and one.min() >= 0 and one.max() <= 1 for one in samples)
    steps = np.mean([np.abs(np.diff(one, axis=axis)).mean() / one.std() for one in samples])
    assert steps < 0.9  # White noise has 1.15.


@pytest.mark.parametrize("shape", [(), (1, 24), (1, 12, 32), (1, 7, 7, 512), (1, 300, 40)])
def test_other_shapes_have_none(shape):
    assert not is_image(shape) and not is_audio(shape)


def test_state_is_shown_by_a_long_call_sequence(lab, tf):
    def delay(taps):
        module = tf.Module()
        module.past = tf.Variable(tf.zeros([40, 4]))

        def step(x):
            window = tf.concat([module.past, x], 0)
            module.past.assign(window[1:])
            return {"y": tf.constant([taps]) @ window}

        return lab.save(step, module, x=[1, 4])

    source, wrong = delay([0.5] * 41), delay([0.6] + [0.5] * 40)
    assert "called 64 times in a row" in lab.passes(source).out
    outcome = lab.fails("mismatch", source, "--delegate=none", model=lab.convert(wrong))
    assert "on one interpreter" in outcome.out
    replay = f"--replay={outcome.reports / 'failing_sample.npz'}"
    lab.fails("mismatch", source, replay, model=lab.convert(wrong))
    lab.passes(source, replay)


def test_state_that_fills_up_ends_the_call_sequence(lab, tf):
    module = tf.Module()
    module.position = tf.Variable(0)

    def step(x):
        return {"y": x + tf.gather(np.arange(10, dtype="float32"), module.position.assign_add(1) - 1)}

    assert "called 10 times in a row" in lab.passes(lab.save(step, module, x=[3]), "--conversion_mode=with-flex").out
