import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

from tflite_testing._frameworks.tensorflow.private.native import cpp_function

SYMBOL = "_ZN6tflite15UpdateOpVersionEPh"


def test_on_macos_the_library_is_a_dylib(tf, monkeypatch, tmp_path):
    (library,) = Path(tf.__file__).parent.glob("libtensorflow_cc.*")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cpp_function(SYMBOL) is None
    (tmp_path / "libtensorflow_cc.2.dylib").symlink_to(library)
    assert cpp_function(SYMBOL) is not None
