"""The data and the page of a sign-off. tests/bazel/test_release.py builds whole releases."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
from editing import weights

from tflite_testing._release.gates import PassedGates
from tflite_testing._release.page import sign_off_html
from tflite_testing._release.sign_off import describe_input, sign_off


def test_a_sign_off_of_version_1_shows_its_gates_as_text():
    stored = json.loads((Path(__file__).with_name("samples") / "sign_off_v1.json").read_text())
    page = sign_off_html(stored | {"notes": ["<script>"]})
    assert page.count(">holds<") == len(stored["gates"]) and stored["files"][0]["sha256"] in page
    assert "<script>" not in page


def test_several_files_have_the_hash_of_their_sha256sum(tmp_path):
    for name in ("b/2.png", "b/10.png", "a/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    listing = subprocess.check_output(["sha256sum", "a/1.png", "b/10.png", "b/2.png"], cwd=tmp_path)
    for paths in ([tmp_path], sorted(tmp_path.glob("*/*"), reverse=True)):
        entry = describe_input("input_data", "//data:images", list(map(str, paths)))
        assert (entry["files"], entry["sha256"]) == (3, hashlib.sha256(listing).hexdigest())


def test_it_says_what_was_accepted_ignored_and_never_checked(lab, tf):
    source = lab.save(lambda x: {"y": x @ weights(16, 4), "z": tf.tanh(x)}, x=[1, 16])
    flags = ["--delegate=none", "--quantization=int8", "--ignore_outputs=z", "--noaudit"]
    failing = lab.passes(source, *flags, "--min_sqnr_db=70", "--expected_failure=mismatch(y sqnr_db>=9): too strict")
    signed = sign_off("//:m.release", {"m.tflite": b""}, [], PassedGates([failing.report], []))
    assert [(gate["name"], gate["limit"], gate["holds"]) for gate in signed["gates"]] == [("min_sqnr_db", 70, False)]
    assert signed["not_covered"][0].endswith("accepts that: too strict.") and "1 test failed as" in sign_off_html(
        signed
    )
    for words in ("z is ignored", "only synthetic", "no samples have labels", "audit", "Devices", "no contract"):
        assert words in " ".join(signed["not_covered"])

    x = weights(60, 16) * 4
    np.savez(data := lab.folder / "data.npz", x=x, truth=(x @ weights(16, 4)).argmax(1))
    for limit, is_open in (([], True), (["--min_accuracy=0.9"], False)):
        report = lab.passes(source, "--ignore_outputs=z", f"--input_data={data}", "--labels=truth", *limit).report
        signed = sign_off("//:m.release", {"m.tflite": b""}, [], PassedGates([report], []))
        assert ("Accuracy: it was measured, but has no limit." in signed["not_covered"]) == is_open
