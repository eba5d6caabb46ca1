"""Large values hide nothing."""

import numpy as np
import pytest


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32) / np.sqrt(shape[0], dtype=np.float32)


def detector_head(lab, score_factor=1.0, channels_first=False):
    tf = lab.tf

    def head(x):
        boxes = 640 * tf.sigmoid(x @ weights(16, 4))
        scores = tf.sigmoid(x @ weights(16, 80 if channels_first else 1, seed=1)) * score_factor
        rows = tf.concat([boxes, scores], -1)
        return {"detections": tf.transpose(rows, [0, 2, 1]) if channels_first else rows}

    return lab.save(head, x=[1, 50, 16])


def banned_logits(lab, factor=1.0, ban=-1e9, length=4):
    banned = np.where(np.isin(np.arange(100), [0, 7, 99]), ban, 0).astype(np.float32)
    return lab.save(lambda x: {"logits": (x @ weights(16, 100)) * factor + banned}, x=[length, 16])


@pytest.mark.parametrize("channels_first", [False, True])
def test_scores_beside_pixel_boxes(lab, channels_first):
    source = detector_head(lab, channels_first=channels_first)
    lab.passes(source)
    lab.passes(source, "--quantization=float16")
    ruined = lab.fails("mismatch", source, "--quantization=int8")
    assert ruined.report["runs"][0]["outputs"][0]["sqnr_db"] > 25  # As a whole, it looks fine.
    faulty = lab.convert(detector_head(lab, 1.01, channels_first))
    assert "Output detections differs" in lab.fails("mismatch", source, model=faulty).out


@pytest.mark.parametrize(("ban", "length"), [(-1e9, 4), (-1e4, None)])
def test_logits_beside_banned_tokens(lab, ban, length):
    source = banned_logits(lab, ban=ban, length=length)
    lab.passes(source)
    lab.fails("mismatch", source, "--quantization=int8")
    lab.fails("mismatch", source, model=lab.convert(banned_logits(lab, 1.01, ban, length)))


def test_a_ban_that_depends_on_the_input(lab):
    def masked(factor):
        return lab.save(
            lambda x, keep: {"logits": lab.tf.where(keep, (x @ weights(16, 100)) * factor, -1e9)},
            x=[1, 16],
            keep=([1, 100], "bool"),
        )

    source = masked(1.0)
    lab.passes(source)
    lab.fails("mismatch", source, model=lab.convert(masked(1.01)))


def test_an_output_that_no_quantized_tensor_reaches_is_held_to_the_float_rule(lab):
    def two_paths(factor):
        return lab.save(lambda x: {"dense": x @ weights(64, 64), "plain": lab.tf.sin(x) * factor}, x=[1, 64])

    source = two_paths(2.0)
    rules = {o["name"]: o["rule"] for o in lab.passes(source, "--quantization=dynamic").report["runs"][0]["outputs"]}
    assert rules == {"dense": "sqnr", "plain": "float"}
    lab.fails("mismatch", source, model=lab.convert(two_paths(2.02), "--quantization=dynamic"))


def test_an_int8_softmax_whose_unlikely_classes_round_to_zero_passes(lab):
    prior = np.array([3, 3, 3, -9, -9, -9], np.float32)
    source = lab.save(lambda x: {"p": lab.tf.nn.softmax(x @ weights(16, 6) * 2 + prior)}, x=[1, 16])
    outcome = lab.passes(source, "--conversion_mode=mlir-quant")
    assert "FULLY_CONNECTED (int8)" in outcome.out
    assert " dB (minimum: 15)" in outcome.out
    assert "Synthetic inputs say little about a quantized model's accuracy" in outcome.out
