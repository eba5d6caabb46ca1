"""Runs `shrink` in the session that the tests share, where PyTorch and ONNX stay imported."""

import contextlib
import io

from tflite_testing._cli.python_diff import _read_request, _shared_session
from tflite_testing._shrink.command import shrink_test
from tflite_testing._tflite.flatbuffer import Flatbuffer


def shrink(lab, model, **flags):
    """Returns the reproducer's folder and README, and the output. Its script shows the bug, and it leaks no name."""
    folder, request = lab.folder / "reproducer", _read_request({"model": model, "num_runs": 10} | flags, lab.folder)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert shrink_test(request, _shared_session(False)[0], folder)
    print(out.getvalue(), readme := (folder / "README.md").read_text())
    assert "does not show the bug" not in out.getvalue()
    for path in folder.iterdir():
        for private in ("secret", "user_code", "tflite_testing", lab.folder.name, "site-packages"):
            assert private.encode() not in path.read_bytes().lower(), (path.name, private)
    return folder, readme, out.getvalue()


def file_names(folder):
    return {path.name for path in folder.iterdir()} - {"README.md", "reproduce.py", "inputs.npz"}


def kernels(folder):
    ops = Flatbuffer.read(folder / "model.tflite").all_ops()
    return [op.code.name for op in ops if op.code.name not in ("QUANTIZE", "DEQUANTIZE")]
