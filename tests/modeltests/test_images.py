"""Segmenters, enhancers, FakeQuant models and detectors."""

import numpy as np
import pytest

OVERLAP = "--compare=tflite_testing.detections:match_by_overlap"


def convolve(tf, x, channels, seed, stride=1):
    random = np.random.default_rng(seed)
    kernel = random.normal(size=(3, 3, x.shape[-1], channels)) / np.sqrt(9 * x.shape[-1])
    return tf.nn.conv2d(x, kernel.astype(np.float32), stride, "SAME") + random.normal(0, 0.05, channels).astype("f")


def segmenter(lab, wrong_corner=False):
    tf = lab.tf

    def segment(image):
        features = tf.nn.relu(convolve(tf, tf.nn.relu(convolve(tf, image, 8, 0, stride=2)), 16, 1, stride=2))
        labels = tf.argmax(tf.image.resize(convolve(tf, features, 21, 2), [256, 256]), -1, "int32")
        corner = np.zeros((1, 256, 256), np.int32)
        corner[0, -1, -1] = 1
        return {"labels": (labels + corner) % 21 if wrong_corner else labels}

    return lab.save(segment, image=[1, 256, 256, 3])


def enhancer(lab, rounding=0.5):
    tf = lab.tf

    def enhance(image):
        x = tf.cast(image, "float32") / 255
        better = x + 0.3 * convolve(tf, tf.nn.relu(convolve(tf, x, 8, 0)), 3, 1)
        return {"enhanced": tf.cast(tf.clip_by_value(better * 255 + rounding, 0, 255), "uint8")}

    return lab.save(enhance, image=([1, 256, 256, 3], "uint8"))


def test_segmenter(lab, seeds):
    source = segmenter(lab)
    sound, faulty = lab.convert(source), lab.convert(segmenter(lab, wrong_corner=True))
    for seed in seeds:
        lab.passes(source, seed, model=sound)
        outcome = lab.fails("mismatch", source, seed, "--delegate=xnnpack", model=faulty)
        assert "index [0, 255, 255]" in outcome.out


def test_image_enhancer(lab, seeds):
    source = enhancer(lab)
    sound = lab.convert(source)
    for seed in seeds:
        assert "the reference's numerical sensitivity explains" in lab.passes(source, seed, model=sound).out
    truncating = lab.convert(enhancer(lab, rounding=0.0))
    lab.fails("mismatch", source, "--num_runs=4", model=truncating)
    lab.passes(source, "--num_runs=4", "--atol=1", model=truncating)
    lab.passes(source, "--num_runs=4", "--max_mismatch_fraction=0.6", model=truncating)
    lab.fails("mismatch", source, "--max_mismatch_fraction=0", model=sound)


def test_fake_quant_model_is_compared_as_quantized(lab, seeds):
    tf = lab.tf

    def network(x):
        for seed in range(3):
            x = convolve(tf, tf.quantization.fake_quant_with_min_max_args(x, -2, 2), 8, seed)
        return {"y": tf.quantization.fake_quant_with_min_max_args(x, -2, 2)}

    source = lab.save(network, x=[1, 32, 32, 3])
    model = lab.convert(source)
    for seed in seeds:
        assert lab.passes(source, seed, model=model).report["runs"][0]["outputs"][0]["rule"] == "sqnr"


def detector(lab, suppression=0.5):
    tf = lab.tf
    centres = (np.stack(np.mgrid[:16, :16], -1).reshape(-1, 2) * 4 + 2).astype(np.float32)

    def detect(image):
        features = tf.nn.relu(convolve(tf, tf.nn.relu(convolve(tf, image, 16, 0, stride=2)), 16, 1, stride=2))
        raw = tf.reshape(convolve(tf, features, 5, 2), [256, 5])
        middle, half = centres + 4 * raw[:, :2], 8 * tf.exp(raw[:, 2:4])
        boxes, scores = tf.concat([middle - half, middle + half], 1), tf.sigmoid(4 * raw[:, 4])
        kept, _ = tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=50,
            iou_threshold=suppression,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        )
        return {"boxes": tf.gather(boxes, kept), "scores": tf.gather(scores, kept)}

    return lab.save(detect, image=[1, 64, 64, 3])


def test_float16_detector_passes_by_matched_rows_and_by_overlap(lab):
    source = detector(lab)
    half = lab.convert(source, "--quantization=float16")
    assert "changed places" in lab.passes(source, model=half).out
    assert "match_by_overlap accepted all" in lab.passes(source, OVERLAP, model=half).out
    careless = lab.convert(detector(lab, suppression=0.6), "--quantization=float16")
    lab.fails("mismatch", source, model=careless)
    assert "detections match one of" in lab.fails("mismatch", source, OVERLAP, model=careless).out


def test_a_users_own_judgement(lab, tmp_path):
    rules = tmp_path / "my_rules.py"
    rules.write_text(
        "import numpy as np\n"
        "def same_sign(expected, actual):\n"
        "    return np.array_equal(np.sign(expected['y']), np.sign(actual['y'])), 'compared the signs'\n"
        "def forgets(expected, actual):\n"
        "    pass\n"
        "def abstains(expected, actual):\n"
        "    return None, 'nothing here'\n"
        "def breaks(expected, actual):\n"
        "    return expected['z']\n"
    )
    source = lab.save(lambda x: {"y": x * 2}, x=[4])
    tripled, negated = (lab.convert(lab.save(lambda x, k=k: {"y": x * k}, x=[4])) for k in (3, -2))
    lab.passes(source, f"--py_srcs={rules}", "--compare=my_rules:same_sign", model=tripled)
    outcome = lab.fails("mismatch", source, f"--py_srcs={rules}", "--compare=my_rules:same_sign", model=negated)
    assert "compared the signs" in outcome.out
    lab.fails("vacuous", source, f"--py_srcs={rules}", "--compare=my_rules:abstains", model=tripled)
    assert "Return a bool" in lab.refuses(source, f"--py_srcs={rules}", "--compare=my_rules:forgets", model=tripled)
    assert "KeyError" in lab.refuses(source, f"--py_srcs={rules}", "--compare=my_rules:breaks", model=tripled)


@pytest.mark.parametrize(("layers", "dtype"), [(1, "float32"), (3, "float32"), (3, "uint8")])
def test_instance_norms_magnify_round_off_on_all_zeros_and_raise_no_alarm(lab, layers, dtype):
    tf = lab.tf

    def stylize(image):
        image = tf.cast(image, "float32")
        for seed in range(layers):
            image = convolve(tf, tf.pad(image, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"), 8, seed)[:, 1:-1, 1:-1]
            mean, variance = tf.nn.moments(image, [1, 2], keepdims=True)
            image = tf.nn.relu((image - mean) * tf.math.rsqrt(variance + 1e-5) + 0.3)
        return {"styled": image}

    assert (
        "The reference is numerically unstable"
        in lab.passes(lab.save(stylize, image=([1, 96, 96, 3], dtype)), "--num_runs=4").out
    )


def test_a_bug_is_diagnosed_on_a_stable_sample_although_all_zeros_differ_more(lab):
    def normalized(gain):
        def call(x):
            centered = x - lab.tf.reduce_mean(x, 1, keepdims=True) + 1e-3
            return {"y": centered * lab.tf.math.rsqrt(lab.tf.reduce_mean(centered**2, 1, keepdims=True) + gain * 1e-5)}

        return lab.save(call, x=[1, 64])

    out = lab.fails("mismatch", normalized(1), model=lab.convert(normalized(100))).out
    assert "numerically unstable on the all-zero sample" in out and "Worst: the all-zero" not in out


def test_a_wrong_comparison_with_zero_shows_on_all_zeros(lab):
    source = lab.save(lambda x: {"y": lab.tf.where(x > 0, x + 1, x - 1)}, x=[8])
    faulty = lab.convert(lab.save(lambda x: {"y": lab.tf.where(x >= 0, x + 1, x - 1)}, x=[8]))
    assert "Worst: the all-zero sample" in lab.fails("mismatch", source, model=faulty).out
