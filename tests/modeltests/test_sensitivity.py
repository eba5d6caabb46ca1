"""An error within the reference's own noise at its place passes, and the fault beside it does not."""

import numpy as np
import pytest

EXCUSED = "the reference's numerical sensitivity explains"


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype("float32")


def rounded(tf, x, gain):
    return tf.cast(tf.tanh(tf.nn.conv1d(x[..., None], weights(31, 1, 8) * gain, 1, "SAME")) * 30000, tf.int32)


def ordered(tf, x, gain):
    return tf.argsort(x @ (weights(600, 2000) * np.float32([gain] + [1] * 1999)))


def cancelling(tf, x, gain):
    rows = tf.reshape(x, [10, 60]) @ weights(60, 24)
    squares = tf.reduce_sum(rows * rows, 1)
    return tf.sqrt(tf.abs(squares[:, None] + squares - 2 * tf.matmul(rows, rows, transpose_b=True))) * gain


@pytest.mark.parametrize("function", [rounded, ordered, cancelling])
def test_noise_passes_with_a_note_and_a_bug_fails(lab, tf, function):
    source, wrong = (lab.save(lambda x, gain=gain: {"y": function(tf, x, gain)}, x=[1, 600]) for gain in (1.0, 1.01))
    outcome = lab.passes(source)
    assert EXCUSED in outcome.out and any(run["outputs"][0]["excused_values"] for run in outcome.report["runs"])
    lab.fails("mismatch", source, model=lab.convert(wrong))


def absorbed(tf, x, gain):
    return ((tf.sigmoid(x) + 1e4) + -1e4) * gain


def saturated(tf, x, gain):
    return (1 - tf.tanh(tf.abs(x) * 8)) * tf.exp(tf.abs(x) * 16) * gain


def near_zero(tf, x, gain):
    return tf.nn.elu(tf.abs(x) * -1e-4) * 1e4 * gain


@pytest.mark.parametrize("function", [absorbed, saturated, near_zero])
def test_noise_that_no_nudge_of_the_inputs_shows_passes_too(lab, tf, function):
    source, wrong = (lab.save(lambda x, gain=gain: {"y": function(tf, x, gain)}, x=[1, 600]) for gain in (1.0, 1.2))
    assert EXCUSED in lab.passes(source).out
    lab.fails("mismatch", source, model=lab.convert(wrong))


def test_other_references_have_noise_too(lab, tf, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (10, 1, 600)).astype("float32")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", [rounded(tf, one, 1.0).numpy() for one in x])
    sound, wrong = (lab.convert(lab.save(lambda x, g=g: {"y": rounded(tf, x, g)}, x=[1, 600])) for g in (1.0, 1.001))
    recorded = [f"--input_data={tmp_path / 'x.npy'}", f"--expected_outputs={tmp_path / 'y.npy'}"]
    for flags in (recorded, [f"--reference_tflite_model={sound}"]):
        lab.passes(None, *flags, model=sound)
        lab.fails("mismatch", None, *flags, model=wrong)


def test_a_column_of_round_off_raises_no_alarm_and_hides_nothing(lab, tf):
    def with_residue(extra):
        def call(x):
            y = x @ (1000 * weights(30, 7))
            return {"y": tf.concat([y, tf.reduce_sum(y - tf.reduce_mean(y, 1, True), 1, True) + extra], 1)}

        return lab.save(call, x=[4, 30])

    lab.passes(with_residue(0.0))
    lab.fails("mismatch", with_residue(0.0), model=lab.convert(with_residue(0.05)))


def chaotic(tf, x, seed):
    return tf.sin(x @ weights(32, 12, seed=seed) * 1e7)


def chaotic_column(tf, x, seed):
    return tf.concat([x @ weights(32, 60) * 20, chaotic(tf, x, seed)[:, :1]], 1)


def chaotic_class(tf, x, seed):
    return tf.argmax(chaotic(tf, x, seed)[:, :2], 1)


def chaotic_one_hot(tf, x, seed):
    return tf.one_hot(tf.argmax(chaotic(tf, x, seed)[:, :4], 1), 200)


def chaotic_beside_an_offset(tf, x, seed):
    return chaotic(tf, x, seed) + 1000


@pytest.mark.parametrize(
    "function", [chaotic, chaotic_column, chaotic_class, chaotic_one_hot, chaotic_beside_an_offset]
)
def test_a_chaotic_reference_does_not_pass_other_weights(lab, tf, function):
    source, wrong = (lab.save(lambda x, seed=seed: {"y": function(tf, x, seed)}, x=[1, 32]) for seed in (1, 2))
    outcome = lab.fails("vacuous", source, "--delegate=none", "--input_ranges=x=-1:1", model=lab.convert(wrong))
    assert "Output y could not be compared" in outcome.out


def test_a_chaotic_model_does_not_tolerate_itself_against_recorded_outputs(lab, tf, tmp_path):
    np.save(tmp_path / "x.npy", weights(10, 1, 32))
    np.save(tmp_path / "y.npy", weights(10, 1, 12, seed=3))
    model = lab.convert(lab.save(lambda x: {"y": chaotic(tf, x * 10, 1)}, x=[1, 32]))
    recorded = [f"--input_data={tmp_path / 'x.npy'}", f"--expected_outputs={tmp_path / 'y.npy'}"]
    lab.fails("vacuous", None, *recorded, "--delegate=none", model=model)


DROPOUT_FROM_INPUT = """
import zlib
import numpy as np

def run(inputs):
    kept = np.random.default_rng(zlib.crc32(inputs["x"].tobytes())).random(64) > 0.05
    logits = np.maximum(inputs["x"] @ np.float32({hidden}), 0) * kept / 0.95 @ np.float32({last})
    return np.exp(logits) / np.exp(logits).sum()
"""


def test_dropout_that_is_seeded_from_the_input_tolerates_no_wrong_classifier(lab, tf):
    hidden, last = weights(16, 64), weights(64, 5, seed=1) * 12
    (file := lab.folder / "seeded.py").write_text(DROPOUT_FROM_INPUT.format(hidden=hidden.tolist(), last=last.tolist()))
    model = lab.convert(lab.save(lambda x: {"y": tf.nn.softmax(tf.nn.relu(x @ hidden) @ (last * 1.05))}, x=[1, 16]))
    np.save(lab.folder / "x.npy", np.random.default_rng(0).uniform(-1, 1, (12, 16)))
    flags = f"--py_srcs={file}", "--reference_function=seeded:run", f"--input_data={lab.folder / 'x.npy'}"
    assert lab.diff(None, *flags, "--delegate=none", model=model).status == 1
