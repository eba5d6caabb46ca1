"""The recipe of examples/frameworks for JAX, with the real framework."""

import json
import os
import subprocess
import sys
from pathlib import Path

from editing import edited, scale_weights
from locked import installed

RECIPE = Path(__file__).parents[2] / "examples/frameworks/jax_original.py"


def test_jax(lab):
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{installed('frameworks')}"}

    def python(*words, status=0):
        done = subprocess.run([sys.executable, *words], cwd=lab.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    python(RECIPE, "saved")
    model = lab.convert(lab.folder / "saved")
    diff = [
        "-m",
        "tflite_testing",
        "diff",
        "--num_runs=20",
        f"--py_srcs={RECIPE}",
        "--reference_function=jax_original:run",
    ]
    python(*diff, f"--tflite_model={model}", "--report_dir=.")
    assert json.loads((lab.folder / "report.json").read_text())["runs"][0]["outputs"][0]["rule"] == "float"
    faulty, _ = edited(model, "FULLY_CONNECTED", 0, scale_weights(1.01))
    assert "FAIL: mismatch" in python(*diff, f"--tflite_model={faulty}", status=1)
