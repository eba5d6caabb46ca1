"""The audit finds a bug that few samples show, and one that a FakeQuant hides."""

import re

import numpy as np
import pytest
from editing import weights

from tflite_testing._audit import sampling
from tflite_testing._core.calls import Call
from tflite_testing._inputs.schedule import SampledSchedule

RARE = 45


def test_a_bug_on_a_path_that_one_sample_takes(lab, tf, monkeypatch):
    def source_with(function):
        return lab.save(lambda x: {"y": tf.where(x > 1.01, function(x), x) @ weights(40, 30)}, x=[1, 40])

    def model_with(function):
        return lab.convert(source_with(function), "--quantization=dynamic")

    samples = np.random.default_rng(0).uniform(-1, 1, (50, 1, 40)).astype("float32")
    samples[RARE] /= 4
    samples[RARE, 0, 0] = 1.02
    np.save(lab.folder / "x.npy", samples)
    source, flags = source_with(tf.sin), [f"--input_data={lab.folder / 'x.npy'}", "--delegate=none"]
    lab.passes(source, *flags, model=model_with(tf.sin))
    slightly_wrong, clearly_wrong = model_with(lambda x: tf.sin(tf.minimum(x, 1.015))), model_with(tf.cos)
    assert f"test sample {RARE}" in lab.fails("mismatch", source, *flags, model=slightly_wrong).out
    # A larger model runs only the first samples, the worst ones and those that add coverage.
    monkeypatch.setattr(sampling, "_MAX_FLOAT_SEQUENCES", 20)
    assert re.search(r"Op#\d COS", lab.fails("mismatch", source, *flags, model=clearly_wrong).out)
    monkeypatch.setattr(SampledSchedule, "covering_sequences", lambda _: iter([]))
    lab.passes(source, *flags, model=slightly_wrong)
    covering = [[Call("serving_default", "recorded", RARE)]]
    monkeypatch.setattr(SampledSchedule, "covering_sequences", lambda _: iter(covering))
    assert f"test sample {RARE}" in lab.fails("mismatch", source, *flags, model=slightly_wrong).out


def quantized_layer(tf, x):
    def rounded(values, bound):
        return tf.quantization.fake_quant_with_min_max_args(values, -bound, bound, narrow_range=True)

    return rounded(rounded(x, 1) @ rounded(weights(5, 5), 1), 3)


@pytest.mark.parametrize("signatures", [1, 2])
@pytest.mark.parametrize("is_miscompiled", [False, True])
def test_behind_a_fake_quant_the_source_is_the_reference(lab, tf, is_miscompiled, signatures):
    """The converter turns 1 - transpose(x) into transpose(x) - 1."""

    def call(x):
        h = quantized_layer(tf, x)
        side = 1.0 - tf.transpose(tf.tanh(h)) if is_miscompiled else tf.transpose(1.0 - tf.tanh(h))
        return {"y": h + 0.01 * side}

    source = lab.save_module(tf.Module(), {f"key{n}": lab.trace(call, x=[5, 5]) for n in range(signatures)})
    outcome = lab.diff(source, "--delegate=none", diagnose=True)
    (run,) = outcome.report["runs"]
    assert outcome.status == is_miscompiled and run["audit"]["wiring"] != is_miscompiled, outcome.text
    assert not run["audit"]["not_audited"]
    assert bool(re.search(r"first wrong op is .*Op#\d+ SUB", outcome.out)) == is_miscompiled


def test_a_comparison_with_the_converter_itself_is_not_called_correct(lab, tf):
    def call(x):
        h = tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, quantized_layer(tf, y)), (0, x))[1]
        return {"y": 1.0 - tf.transpose(tf.tanh(h))}

    out = lab.fails("mismatch", lab.save(call, x=[5, 5]), "--delegate=none").out
    assert "Not audited: the conversion to float" in out and "conversion is correct" not in out
