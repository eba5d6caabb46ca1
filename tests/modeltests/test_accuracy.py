"""Accuracy on labelled samples, against counts made with NumPy."""

import json

import numpy as np
import pytest
from editing import weights
from lab import Lab
from PIL import Image

import tflite_testing
from tflite_testing._compare.accuracy import uncertainty_of_counts

WEIGHTS, COUNT = weights(16, 8), 200
X = np.random.default_rng(0).uniform(-1, 1, (COUNT, 16)).astype("float32")
SCORES = X @ WEIGHTS
# Every tenth label is wrong, so the reference has 90%.
Y = (SCORES.argmax(1) + (np.arange(COUNT) % 10 == 0)) % 8


@pytest.fixture(scope="module")
def files(tf, tmp_path_factory):
    """The float model, one in int8, and one that was calibrated on a tenth of the range."""
    lab = Lab(tf, None, tmp_path_factory.mktemp("accuracy"))
    source = lab.save(lambda x: {"scores": x @ WEIGHTS}, x=[None, 16])
    found = {"source": source}
    for name, scale in (("float", None), ("int8", 1), ("clipped", 0.1)):
        converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
        if scale:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda scale=scale: ([row[None] * scale] for row in X)
        found[name] = lab.folder / f"{name}.tflite"
        found[name].write_bytes(converter.convert())
    return found


@pytest.fixture
def gate(lab, files):
    def diff(model, *flags, diagnose=False, **arrays):
        np.savez(lab.folder / "data.npz", **{"x": X, "y": Y} | arrays)
        flags = (f"--reference_tflite_model={files['float']}", "--delegate=none", "--labels=y", *flags)
        return lab.diff(None, f"--input_data={lab.folder / 'data.npz'}", *flags, model=files[model], diagnose=diagnose)

    return diff


def accuracy_in(outcome):
    assert outcome.report, outcome.text
    return next(one["accuracy"] for one in outcome.report["runs"][0]["outputs"] if one["accuracy"])


def answers_of(tf, path):
    return tf.lite.Interpreter(str(path)).get_signature_runner()(x=X)["scores"]


def test_a_miscalibrated_model_fails_with_both_figures_and_the_flipped_samples(gate, files, tf):
    outcome = gate("clipped", "--max_accuracy_drop=0.02", "--min_sqnr_db=-50", diagnose=True)
    right, was_right = answers_of(tf, files["clipped"]).argmax(1) == Y, SCORES.argmax(1) == Y
    found, lost = accuracy_in(outcome), np.flatnonzero(was_right & ~right)
    assert outcome.status == 1 and outcome.report["samples"] == {"recorded": COUNT}
    assert (found["reference"], found["model"]) == pytest.approx((0.9, right.mean()))
    assert (found["lost"], found["gained"]) == (len(lost), (right & ~was_right).sum())
    assert found["uncertainty"] == uncertainty_of_counts(COUNT, found["lost"], found["gained"])
    assert [one["row"] for one in found["flipped"]] == list(lost[:20])
    losses = np.bincount(Y, was_right * 1.0 - right)
    assert found["classes"][0]["reference"] - found["classes"][0]["model"] == losses.max()
    assert f"Top-1 accuracy fell from 90.00% to {right.mean():.2%} (limit: 2 points)" in outcome.out
    assert f"data.npz, row {lost[0]} (label {Y[lost[0]]}): the prediction went from {Y[lost[0]]} to" in outcome.out
    assert outcome.report["runs"][0]["diagnosis"]["quantization"] == "clipping"
    assert "The samples that got worse" in (outcome.reports / "report.html").read_text()


def test_each_limit_holds_to_the_sample(gate):
    found = accuracy_in(gate("clipped", "--min_sqnr_db=-50"))
    drop, step = round(found["reference"] - found["model"], 3), 1 / COUNT
    limits = [f"--max_accuracy_drop={drop}", f"--max_accuracy_drop={drop - step}"]
    limits += [f"--min_accuracy={found['model']}", f"--min_accuracy={found['model'] + step}"]
    assert [gate("clipped", "--min_sqnr_db=-50", limit).status for limit in limits] == [0, 1, 0, 1]


def test_there_is_an_interval_though_no_sample_flipped(gate):
    assert "(+0.00 ± 1.88 points)" in gate("float").out
    assert "(+0, with no confidence interval)" in gate("float", "--metric=mae", y=SCORES + 0.01).out


@pytest.mark.parametrize("flags", [[], ["--max_accuracy_drop=0.01"], ["--min_accuracy=0.05"], ["--metric=top5"]])
def test_a_reference_at_chance_is_vacuous(gate, flags):
    outcome = gate("int8", *flags, y=np.random.default_rng(1).permutation(Y))
    assert outcome.status == 1 and outcome.out.rstrip().endswith("FAIL: vacuous."), outcome.text
    assert "look unrelated" in outcome.out and accuracy_in(outcome)["at_chance"]


def test_chance_is_compared_on_all_samples_though_a_device_takes_few(gate):
    outcome = gate("int8", "--device=micro", "--device_samples=1", "--max_accuracy_drop=0.5")
    assert outcome.status == 0 and Y[0] != SCORES[0].argmax(), outcome.text


def test_no_op_is_named_for_what_the_reference_lacks_too(gate):
    outcome = gate("int8", "--min_accuracy=0.99", diagnose=True)
    assert outcome.status == 1 and "The reference misses min_accuracy too" in outcome.out
    assert outcome.report["runs"][0]["diagnosis"] is None


@pytest.mark.parametrize("labels", [np.eye(8)[Y], Y[:, None], Y.astype("float32"), np.eye(8, dtype=bool)[Y][:, None]])
def test_labels_in_any_form_and_beside_further_arrays(gate, labels):
    outcome = gate("float", y=labels, names=np.array([{}] * 3, object))
    assert accuracy_in(outcome)["model"] == pytest.approx(0.9) and "were left out: names." in outcome.out


def test_labels_in_files_of_their_own_and_one_to_a_sample(lab, files):
    np.save(lab.folder / "features.npy", X)
    np.save(lab.folder / "y.npy", Y)
    (each := lab.folder / "each").mkdir()
    for row in range(12):
        np.savez(each / f"{row}.npz", x=X[row], y=Y[row])
    for data, right in ((f"{lab.folder}/features.npy,{lab.folder}/y.npy", 0.9), (each, 10 / 12)):
        outcome = lab.passes(files["source"], f"--input_data={data}", "--labels= y:0", model=files["float"])
        assert accuracy_in(outcome)["model"] == pytest.approx(right)


def test_the_other_metrics(gate, files, tf, lab):
    clipped, loose = answers_of(tf, files["clipped"]), "--min_sqnr_db=-50"
    best_five = np.argsort(-clipped, kind="stable")[:, :5]
    assert accuracy_in(gate("clipped", "--metric=Top-5"))["model"] == (best_five == Y[:, None]).any(1).mean()
    error = np.abs(clipped - SCORES).mean()
    assert accuracy_in(gate("clipped", "--metric=mae", y=SCORES))["model"] == pytest.approx(error, 1e-4)
    for flag in ("--max_accuracy_drop", "--min_accuracy"):
        limits = (f"{flag}={error * factor}" for factor in (0.99, 1.01))
        assert [gate("clipped", "--metric=mae", loose, limit, y=SCORES).status for limit in limits] == [1, 0]
    (lab.folder / "own.py").write_text("def margin(label, outputs):\n    return outputs['scores'][0, label]\n")
    found = accuracy_in(gate("clipped", "--metric=own:margin", f"--py_srcs={lab.folder / 'own.py'}"))
    assert found["model"] == pytest.approx(clipped[np.arange(COUNT), Y].mean(), 1e-4)


def test_one_score_is_two_classes_and_the_fitting_output_is_found(lab, tf):
    source = lab.save(lambda x: {"odds": tf.sigmoid(x @ WEIGHTS[:, :1]), "rest": x @ WEIGHTS}, x=[1, 16])
    request = {"tensorflow_model": source, "delegate": "none", "labels": "odds", "min_accuracy": 1}
    assert tflite_testing.diff(input_data={"x": X, "odds": SCORES[:, 0] > 0}, **request)
    assert not tflite_testing.diff(input_data={"x": X, "odds": SCORES[:, 0] > 0.1}, **request)
    with pytest.raises(ValueError, match="fit each of the outputs odds, rest"):
        tflite_testing.diff(input_data={"x": X, "y": SCORES[:, 0] > 0}, **request | {"labels": "y"})


def test_a_baseline_records_the_accuracy(gate, lab):
    flags = [f"--baseline={lab.folder / 'base.json'}", "--min_sqnr_db=-50"]
    found = accuracy_in(gate("clipped", *flags, "--update_baseline"))["model"]
    stored = json.loads((lab.folder / "base.json").read_text())
    figures = stored["tests"]["default"]["serving_default/scores"]
    assert figures["top1"] == pytest.approx(found) and gate("clipped", *flags).status == 0
    figures["top1"] += 2 / COUNT
    (lab.folder / "base.json").write_text(json.dumps(stored))
    assert "fell below its baseline: top1 is" in gate("clipped", *flags).out


def test_under_a_limit_a_slow_device_takes_every_sample(gate):
    many = {"x": np.tile(X, (8, 1)), "y": np.tile(Y, 8)}
    runs = gate("int8", "--device=micro", "--max_accuracy_drop=0.05", **many).report["runs"]
    assert [run["outputs"][0]["accuracy"]["samples"] for run in runs] == [8 * COUNT] * 2


@pytest.mark.parametrize(
    ("flags", "arrays", "words"),
    [
        ([], {"y": Y[:-1]}, "y in FILE has shape [199], and is for 200 samples"),
        ([], {"y": Y + 1}, "of y in FILE is 8, and the classes of scores are 0 to 7. If the labels count from 1"),
        ([], {"y": Y - 1}, "of y in FILE is -1"),
        ([], {"y": Y + 0.5}, "use metric mae"),
        ([], {"y": np.ones((COUNT, 8))}, "row 0 of y in FILE is not one-hot"),
        ([], {"y": np.eye(9)[Y]}, "has shape [9]"),
        ([], {"y": Y.astype(str)}, "not a number"),
        (["--labels=truth"], {}, "no array named 'truth'. Besides the inputs it has y"),
        (["--labels=x"], {}, "which is an input"),
        (["--labels=", "--min_accuracy=0.5"], {}, "min_accuracy need labels"),
        (["--min_accuracy=95"], {}, "For 1%, give 0.01"),
        (["--max_accuracy_drop=1"], {}, "For 1%, give 0.01"),
        (["--metric=f1"], {}, "there is no metric"),
        (["--metric=json:dumps"], {}, "metric: json:dumps raised TypeError"),
    ],
)
def test_bad_labels_are_a_wrong_request(gate, lab, flags, arrays, words):
    outcome = gate("float", *flags, **arrays)
    assert outcome.status == 2 and words.replace("FILE", str(lab.folder / "data.npz")) in outcome.err, outcome.text


def test_a_misspelt_input_is_not_taken_for_a_further_array(lab):
    np.savez(data := lab.folder / "data.npz", x=X, maks=X)
    source = lab.save(lambda x, mask: {"y": x * mask}, x=[1, 16], mask=[1, 16])
    assert "no array for mask of serving_default. It has maks" in lab.refuses(source, f"--input_data={data}")


def test_rows_of_a_dynamic_batch_are_counted_as_samples(gate):
    outcome = gate("float", "--labels=")
    assert outcome.report["samples"] == {"recorded": COUNT} and "name it as labels" in outcome.out


@pytest.fixture
def pictures(tmp_path):
    """Each class is bright in one channel. The sizes differ, and one blue picture is in the wrong folder."""
    folder, random = tmp_path / "mes images", np.random.default_rng(0)
    for name, channel in (("a_red", 0), ("b_green", 1), ("c_blue", 2)):
        (folder / name).mkdir(parents=True)
        for number in range(4):
            pixels = random.integers(0, 90, (9 + number, 20, 3), "uint8")
            pixels[..., 2 if (name, number) == ("a_red", 3) else channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{number}.{'JPG' if number % 2 else 'png'}")
    (folder / "notes.txt").write_text("not a sample")
    return folder


@pytest.mark.parametrize("axes", [(1, 2), (2, 3)], ids=["channels last", "channels first"])
def test_images_are_resized_and_scaled_and_their_folders_are_labels(lab, tf, pictures, axes):
    shape = [None, 8, 10, 3] if axes == (1, 2) else [1, 3, 8, 10]
    source = lab.save(lambda image: {"means": tf.reduce_mean(image, axes)}, image=shape)
    flags = [f"--input_data={pictures}", f"--calibration_data={pictures}", "--quantization=int8", "--delegate=none"]
    outcome = lab.passes(source, *flags, "--input_ranges=image=-1:1", "--min_accuracy=0.9")
    assert accuracy_in(outcome)["model"] == pytest.approx(11 / 12)
    assert "resized to 10 by 8 (bilinear). Its pixel values were scaled to the range -1 to 1" in outcome.out
    expected = [float(one["expected"]) for one in outcome.report["runs"][0]["outputs"][0]["worst_values"]]
    assert -0.75 < min(expected) < -0.55 and 0.45 < max(expected) < 0.6


def test_images_take_the_scale_that_the_source_states(lab, tf, pictures):
    def means(scale):
        source = lab.save(lambda image: {"y": tf.reduce_mean(tf.tanh(image * scale), (1, 2))}, image=[1, 8, 8, 3])
        return lab.passes(source, f"--input_data={pictures}", "--delegate=none").out

    assert "0 to 255 (the model rescales it as pixels)" in means(1 / 255)
    assert "0 to 1 (the default for images). To change that, give input_ranges" in means(0.9)


def test_bad_images_are_a_wrong_request(lab, tf, pictures):
    source = lab.save(lambda image: {"y": tf.reduce_mean(image, (1, 3))}, image=[1, 8, 8, 3])
    flags, model = [f"--input_data={pictures}", "--delegate=none"], lab.convert(source)
    assert "No accuracy was measured" in lab.passes(None, *flags, model=model).out
    assert "is one of 3 folders, and y has 8 classes" in lab.refuses(None, *flags, "--min_accuracy=0.1", model=model)
    broken = pictures / "b_green" / "0.png"
    for content in (broken.read_bytes()[:-200], b"<html>"):
        broken.write_bytes(content)
        assert f"{broken} is not a valid PNG or JPEG file" in lab.refuses(None, *flags, model=model)
