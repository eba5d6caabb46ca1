"""Folders of images in whole tests: the order of their classes, and how often each image is decoded."""

import subprocess
import sys

import numpy as np
import pytest
from lab import Lab
from PIL import Image

CLASSES = 12
# Each process that decodes a PNG file appends a line to a log.
COUNTING = """
import sys
from PIL import PngImagePlugin
from tflite_testing._cli.main import run_program

def load_end(image, original=PngImagePlugin.PngImageFile.load_end, path=sys.argv.pop(1)):
    with open(path, "a") as log:
        print(image.fp.name, file=log)
    original(image)

PngImagePlugin.PngImageFile.load_end = load_end
run_program("diff")
"""


@pytest.fixture(scope="module")
def classifier(tf, tmp_path_factory):
    """Its class is the brightest row. Gives the source and the converted file."""
    lab = Lab(tf, None, tmp_path_factory.mktemp("classifier"))
    source = lab.save(lambda image: {"rows": tf.reduce_mean(image, (2, 3))}, image=[1, CLASSES, 8, 1])
    (model := lab.folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(source)).convert())
    return source, model


def write_images(folder, names, transparent=False):
    """The n-th name is the folder of class n."""
    for row, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        pixels = np.zeros((CLASSES, 8), np.uint8)
        pixels[row] = 255
        for number in range(2):
            Image.fromarray(np.dstack([0 * pixels, pixels]) if transparent else pixels).save(
                folder / name / f"{number}.png"
            )
    return f"--input_data={folder}"


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (range(CLASSES), "number is taken as its index (0, 1, 2, 3, 4"),
        (sorted(range(CLASSES), key=str), "as in Keras and torchvision (0, 1, 10, 11, 2"),
        (range(1, CLASSES + 1), "sorted by number (1, 2, 3, 4, 5"),
        ([f"class{number}" for number in range(CLASSES)], "sorted by number (class0, class1, class2"),
    ],
)
def test_numbered_folders_take_the_order_that_the_reference_bears_out(lab, classifier, names, words):
    data = write_images(lab.folder / "images", list(map(str, names)))
    assert words in lab.passes(None, data, "--delegate=none", "--min_accuracy=1", model=classifier[1]).out


def test_folders_that_do_not_fit_fail_only_if_accuracy_was_asked_for(lab, classifier):
    flags = [write_images(lab.folder / "images", "lkjihgfedcba"), "--delegate=none"]
    outcome = lab.passes(None, *flags, model=classifier[1])
    assert "do not fit" in outcome.out and outcome.report["runs"][0]["outputs"][0]["accuracy"]["at_chance"]
    lab.fails("vacuous", None, *flags, "--max_accuracy_drop=0.01", model=classifier[1])


def test_transparency_is_named_if_the_background_was_the_wrong_one(lab, classifier):
    data = write_images(lab.folder / "images", "abcdefghijkl", transparent=True)
    outcome = lab.fails("vacuous", None, data, "--delegate=none", "--max_accuracy_drop=0.01", model=classifier[1])
    assert "Some images have transparent areas" in " ".join(outcome.report["findings"][0]["message"].split())


def test_each_image_is_decoded_once_by_all_processes_together(classifier, tmp_path, monkeypatch):
    data, log = write_images(tmp_path / "images", "abcdefghijkl"), tmp_path / "decoded.txt"
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    flags = [f"--tensorflow_model={classifier[0]}", "--quantization=int8", f"--calibration_data={tmp_path / 'images'}"]
    subprocess.run([sys.executable, "-c", COUNTING, log, data, *flags], check=True)
    assert sorted(log.read_text().splitlines()) == sorted(map(str, tmp_path.glob("images/*/*.png")))
    assert not list(scratch.glob("tflite_testing*"))


def test_notes_on_calibration_data_name_what_was_left_out_or_changed(lab, classifier):
    write_images(folder := lab.folder / "images", "ab", transparent=True)
    (folder / "README").write_text("Drawings")
    flags = ["--quantization=int8", f"--calibration_data={folder}", f"--output_file={lab.folder / 'model.tflite'}"]
    text = lab.cli("convert", f"--tensorflow_model={classifier[0]}", *flags).text
    assert "Not used as samples of calibration_data: README." in text and "filled with white: 4 images" in text


@pytest.mark.parametrize("limit", ["--max_accuracy_drop=0.01", "--min_accuracy=0.9"])
def test_tune_ends_at_once_if_the_reference_is_at_chance(lab, classifier, limit):
    data, output = write_images(lab.folder / "images", "bcdefghijkla"), lab.folder / "tuned.tflite"
    flags = [data, f"--calibration_data={lab.folder / 'images'}", limit, f"--output_file={output}"]
    outcome = lab.cli("tune", f"--tensorflow_model={classifier[0]}", *flags)
    assert outcome.status == 1 and not output.exists()
    assert "FAIL (vacuous)" in outcome.out and "folder a is class 11" in outcome.out, outcome.text
