"""What is said when ai-edge-quantizer and tf-keras cannot be had."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.formats import Format
from tflite_testing._frameworks.tensorflow.keras_2 import is_for_tf_keras
from tflite_testing._workers import add_ons


def keras_2_file(path, activation):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.writestr("config.json", json.dumps({"activation": activation}))
    return path


@pytest.fixture
def not_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(add_ons, "_IN_ENVIRONMENT", "no_such_folder")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not Path(entry, "tf_keras").exists()])
    for name in [name for name in sys.modules if name in (add_ons.KERAS_2, add_ons.QUANTIZER)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_failed_install_is_tried_once_and_gives_its_reason(not_installed, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    model = keras_2_file(tmp_path / "old.keras", "relu")
    for attempt in (lambda: is_for_tf_keras(Format.KERAS, model), lambda: add_ons.find_add_on(add_ons.QUANTIZER)):
        with pytest.raises(RequestError, match=r"^Could not install .*No matching distribution found"):
            attempt()
    assert capfd.readouterr().err.count("installing") == 1
    assert [path.suffix for path in (tmp_path / "cache/rules_tflite").iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_written_is_named(not_installed, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(RequestError, match="Set XDG_CACHE_HOME"):
        is_for_tf_keras(Format.KERAS, keras_2_file(tmp_path / "old.keras", "relu"))


def test_keras_3_gets_no_file_whose_meaning_it_would_change(not_installed, monkeypatch, tmp_path):
    monkeypatch.setattr(add_ons, "_LOCK", tmp_path / "none")  # As under Bazel.
    assert not is_for_tf_keras(Format.KERAS, keras_2_file(tmp_path / "same.keras", "relu"))
    with pytest.raises(RequestError, match=r"hard_sigmoid.*lacks tf-keras"):
        is_for_tf_keras(Format.KERAS, keras_2_file(tmp_path / "other.keras", "hard_sigmoid"))
