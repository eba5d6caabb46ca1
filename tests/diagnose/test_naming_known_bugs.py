"""A red model test names the known fault whose pattern it finds, and no other."""

import numpy as np
import pytest

WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")


def between_layers(tf, middle):
    return lambda x: {"y": tf.tanh(middle(tf, tf.tanh(x @ WEIGHTS)) @ WEIGHTS)}


@pytest.mark.parametrize(
    ("name", "kind", "middle"),
    [
        ("constant-minus-transpose", "mismatch", lambda tf, x: 1 - tf.transpose(x)),
        ("activation-after-product-lost", "mismatch", lambda tf, x: tf.nn.relu(x @ tf.sin(x))),
        ("segment-sum-skipped-id", "run", lambda tf, x: tf.math.segment_sum(x, [0, 0, 2, 3])),
        ("atan2-does-not-broadcast", "convert", lambda tf, x: tf.atan2(x, x[0])),
    ],
)
def test_it_is_named_with_its_workaround(lab, tf, name, kind, middle):
    outcome = lab.fails(kind, lab.save(between_layers(tf, middle), x=[4, 4]), "--delegate=none", diagnose=True)
    assert f"a known bug, {name}:" in outcome.out and "Workaround: " in outcome.out
    assert kind == "convert" or outcome.report["runs"][0]["diagnosis"]["known_fault"] == name


def test_a_pattern_far_from_the_named_op_is_not_named(lab, tf):
    def network(gain):
        def call(x):
            return {"y": tf.sin(tf.tanh(tf.math.l2_normalize(tf.reshape(x, [1, 16]))))[:, :4] @ (WEIGHTS * gain)}

        return lab.save(call, x=[4, 4])

    outcome = lab.fails("mismatch", network(1), "--delegate=none", model=lab.convert(network(1.1)), diagnose=True)
    assert "FULLY_CONNECTED" in outcome.out and "known bug" not in outcome.out


def test_a_wrong_weight_right_before_a_pattern_is_not_that_bug(lab, tf):
    def network(gain):
        def call(x):
            hidden = x @ (WEIGHTS + gain * np.eye(4, dtype="float32"))
            return {"y": hidden * tf.math.rsqrt(tf.maximum(tf.reduce_sum(tf.square(hidden), -1, keepdims=True), 1e-4))}

        return lab.save(call, x=[1, 4])

    right = lab.fails("mismatch", network(0), "--delegate=none", diagnose=True)
    assert "a known bug, l2-norm-epsilon-dropped:" in right.out
    outcome = lab.fails("mismatch", network(0), "--delegate=none", model=lab.convert(network(0.5)), diagnose=True)
    assert "FULLY_CONNECTED" in outcome.out and "known bug" not in outcome.out


def in_a_branch(tf, x, middle):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(middle(tf.tanh(x))), lambda: -x)


def in_a_loop_in_a_branch(tf, x, middle):
    def loop(start):
        return tf.while_loop(lambda count, _: count < 3, lambda count, y: (count + 1, tf.sin(middle(y))), (0, start))[1]

    return in_a_branch(tf, x, loop)


@pytest.mark.parametrize("place", [in_a_branch, in_a_loop_in_a_branch])
@pytest.mark.parametrize(
    ("name", "kind", "middle"),
    [
        ("constant-minus-transpose", "mismatch", lambda tf, x: 1 - tf.transpose(x)),
        ("atan2-does-not-broadcast", "convert", lambda tf, x: tf.atan2(x, x[0])),
    ],
)
def test_it_is_named_inside_control_flow(lab, tf, place, name, kind, middle):
    source = lab.save(lambda x: {"y": place(tf, x, lambda y: middle(tf, y))}, x=[4, 4])
    assert f"a known bug, {name}:" in lab.fails(kind, source, "--delegate=none", diagnose=True).out
