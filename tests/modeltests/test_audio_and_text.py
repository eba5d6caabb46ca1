import re

import numpy as np

WORDS = ["the", "quick", "brown", "fox", "naïve", "a, b"]


def log_mel(lab, floor=1e-10):
    tf = lab.tf
    bands = tf.signal.linear_to_mel_weight_matrix(40, 257, 16000, 80.0, 7600.0).numpy()

    def front_end(audio):
        power = tf.square(tf.abs(tf.signal.stft(audio, 400, 160, 512)))
        return {"log_mel": tf.math.log(power @ bands + floor)}

    return lab.save(front_end, audio=[1, 4000])


def test_log_mel_front_end(lab, tmp_path):
    source = log_mel(lab)
    assert lab.passes(source).report["samples"].items() > {"random": 20, "silence": 1}.items()
    half = lab.fails("mismatch", source, "--quantization=float16")
    assert "NaN or inf on the all-zero sample" in half.out
    (tmp_path / "lenient.py").write_text("def anything(expected, actual):\n    return True\n")
    lenient = [f"--py_srcs={tmp_path / 'lenient.py'}", "--compare=lenient:anything"]
    assert "holds NaN or inf" in lab.fails("mismatch", source, "--quantization=float16", *lenient).out
    other_floor = lab.fails("mismatch", source, "--steps=2", model=lab.convert(log_mel(lab, 1e-6)))  # No search.
    assert "Worst: the all-zero sample" in other_floor.out


def test_pure_tones_are_within_tensorflows_sensitivity(lab, tmp_path):
    times = np.arange(4000) / 16000
    np.savez(
        tmp_path / "tones.npz", audio=[0.5 * np.sin(2 * np.pi * pitch * times) for pitch in (220, 440, 1000, 3000)]
    )
    source, tones = log_mel(lab), f"--input_data={tmp_path / 'tones.npz'}"
    model = lab.convert(source)
    assert "the reference's numerical sensitivity explains" in lab.passes(source, tones, model=model).out
    outcome = lab.fails("mismatch", source, tones, "--atol=1e-5", model=model, diagnose=True)
    assert "is round-off: TensorFlow's own result" in outcome.out
    lab.passes(source, tones, re.search(r"--atol=log_mel=[\d.e-]*\d", outcome.out)[0], model=model)


def test_a_real_bug_is_not_tolerated_as_noise(lab):
    source, faulty = (lab.save(lambda x, k=k: {"y": lab.tf.tanh(x * k)}, x=[8]) for k in (2, 2.02))
    outcome = lab.fails("mismatch", source, "--delegate=none", model=lab.convert(faulty), diagnose=True)
    assert "is not round-off" in outcome.out
    assert "within" not in outcome.out


def test_all_zeros_without_a_finite_answer_is_not_compared(lab):
    source = lab.save(lambda x: {"y": x / lab.tf.reduce_sum(lab.tf.abs(x))}, x=[8])
    assert "The all-zero sample was not compared: the reference gives no finite output" in lab.passes(source).out


def test_all_zeros_that_tensorflow_rejects_is_not_compared(lab):
    tf = lab.tf
    source = lab.save(lambda n: {"y": 1000 // tf.reduce_sum(n) + n}, n=([8], "int32"))
    assert "The all-zero sample was not compared: the reference rejects" in lab.passes(source).out


def test_a_seeded_sampler_is_reset_with_the_interpreter(lab):
    lab.tf.random.set_seed(1)
    source, other_seed = (
        lab.save(lambda x, n=n: {"noisy": x + lab.tf.random.uniform(lab.tf.shape(x), seed=n)}, x=[3, 4]) for n in (2, 3)
    )
    lab.fails("mismatch", source, model=lab.convert(other_seed))
    outcome = lab.passes(source)
    assert outcome.report["kernels"]["RANDOM_UNIFORM"] == 1
    assert "only on an interpreter's first call" in outcome.out


def test_a_random_op_is_named(lab):
    lab.tf.random.set_seed(None)
    source = lab.save(lambda x: {"noisy": x + lab.tf.random.uniform(lab.tf.shape(x)), "clean": x * 2}, x=[None, 4])
    outcome = lab.fails("mismatch", source, "--delegate=none", diagnose=True)
    assert "is not deterministic" in outcome.out
    assert "RandomUniform" in outcome.out
    assert 'ignore_outputs = ["noisy"]' in outcome.out
    lab.passes(source, "--ignore_outputs=noisy")
    lab.fails("vacuous", source, "--ignore_outputs=noisy, clean", "--allow_constant_outputs")


def vocabulary(lab, words):
    tf = lab.tf
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(words, np.arange(len(words), dtype=np.int64))
    module.table = tf.lookup.StaticHashTable(entries, -1)
    return lab.save(lambda words: {"ids": module.table.lookup(words)}, module, words=([5], "string"))


def test_reversed_vocabulary(lab, tmp_path):
    source, reversed_model = vocabulary(lab, WORDS), lab.convert(vocabulary(lab, WORDS[::-1]))
    lab.fails("mismatch", source, model=reversed_model)
    assert "6 of 6 vocabulary entries" in lab.fails("vacuous", source, '--input_values=words=["x", "y"]').out
    file = tmp_path / "my wörds.txt"
    file.write_bytes("\ufeff".encode() + "\r\n".join([*WORDS, ""]).encode())
    assert "All reached: vocabulary entries" in lab.passes(source, f"--input_values=words={file}").out
    lab.fails("mismatch", source, f"--input_values=words={file}", model=reversed_model)
    lab.fails("mismatch", source, '--input_values=words=["a, b", "naïve"]', model=reversed_model)


def test_audio_of_any_length_is_drawn_long_enough_for_a_frame(lab):
    source = lab.save(
        lambda audio: {"energy": lab.tf.nn.avg_pool1d(audio[..., None] ** 2, 400, 160, "VALID")}, audio=[1, None]
    )
    assert "[1,1024] [1,1600]" in lab.passes(source, "--num_runs=4").out
    framed = lab.save(lambda audio: {"tail": audio[:, 400:] * 2}, audio=[1, None])
    assert "[1,1024] [1,1600]" in lab.passes(framed, "--num_runs=4").out
