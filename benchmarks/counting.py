"""How well instruction counts repeat, what a baseline sees of one added convolution, and what counting costs."""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.generation import ROOT, measure
from benchmarks.model_tests import TOOL
from tflite_testing._devices.machines import Arm64

_RUNS, _RUNS_UNDER_LOAD = 10, 4
# The extra convolution has 3% of the model's multiply-accumulates.
_EXPORT = """
import sys, keras, tensorflow as tf
path, size, has_extra = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "extra"
keras.utils.set_random_seed(0)
whole = keras.applications.MobileNetV2((size, size, 3), weights=None, classifier_activation=None)
for weight in whole.weights:  # Without this, the signal of an untrained network fades to zero.
    if weight.name == "moving_variance":
        weight.assign(weight * 0.1)
middle = whole.get_layer("block_2_add").output
image = keras.Input((size, size, 3), batch_size=1)
features = keras.Model(whole.input, middle)(image)
if has_extra:
    features = keras.layers.Conv2D(24, (1, 5), padding="same", activation="relu", name="added")(features)
model = keras.Model(image, keras.Model(middle, whole.output)(features))
open(path, "wb").write(tf.lite.TFLiteConverter.from_keras_model(model).convert())
"""


def _mobilenet(work: Path, size: int, variant: str = "plain") -> Path:
    if not (path := work / f"mobilenet_{size}_{variant}.tflite").exists():
        measure([sys.executable, "-c", _EXPORT, path, size, variant])
    return path


def _count(model: Path, work: Path) -> int:
    measure([*TOOL, "contract", model, f"--max_instructions={10**12}", f"--report_dir={work}"])
    return int(json.loads((work / "contract.json").read_bytes())["checks"][0]["value"])


def mobilenet_v2(work: Path) -> dict[str, float]:
    """Times the full-size model. The other figures use images of 96 pixels, which cost a fifth as much."""
    (device := Arm64()).set_up()
    model, small = _mobilenet(work, 224), _mobilenet(work, 96)
    command = list(device.launch().command)
    del command[command.index("-plugin") : command.index("-plugin") + 2]
    plain = measure([*command, ROOT / "benchmarks/bare_device.py", "arm64", model, 1]).wall
    counting = measure([*TOOL, "contract", model, f"--max_instructions={10**12}"]).wall

    counts = [_count(small, work) for _ in range(_RUNS - _RUNS_UNDER_LOAD)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            counts += [_count(small, work) for _ in range(_RUNS_UNDER_LOAD)]
        finally:
            load.kill()
    spread = 100 * (max(counts) / min(counts) - 1)
    return {"spread": spread, "named": float(_names_added_convolution(work)), "wall": counting / plain}


def _names_added_convolution(work: Path) -> bool:
    test = [*map(str, TOOL), "diff", "--device=arm64", "--num_runs=2", f"--baseline={work / 'cost.json'}"]
    measure([*test, f"--tflite_model={_mobilenet(work, 96)}", "--update_baseline"])
    test.append(f"--tflite_model={_mobilenet(work, 96, 'extra')}")
    out = subprocess.run(test, cwd=ROOT, capture_output=True, text=True).stdout
    print(out, file=sys.stderr)
    named = re.findall(r"Op#\d+ \w+ \(layer (.*)\) (?:is new|rose)", out)
    return "FAIL: cost." in out and len(named) == 1 and "added" in named[0]
