"""What a test on each device costs beyond the device's own work."""

import json
import tempfile
from pathlib import Path

from benchmarks.generation import ROOT, measure
from benchmarks.model_tests import TOOL, example_source
from tflite_testing._devices.remote.device import AgentDevice
from tflite_testing._devices.table import DEVICES
from tflite_testing._options.table import DeviceOptions

NAMES = [name for name, device in DEVICES.items() if not device.on_host]


def resnet_on_each(work: Path) -> dict[str, float]:
    """With the flags that Bazel gives a test, and with no shader compiled yet on either side, as in such a test."""
    model, reference = work / "on_devices.tflite", work / "on_devices.reference"
    request = [f"--tensorflow_model={example_source(work)}"]
    if not reference.exists():
        measure([*TOOL, "convert", *request, f"--output_file={model}"])
        measure([*TOOL, "reference", *request, "--num_runs=20", f"--output_file={reference}"])
    request += [f"--tflite_model={model}", f"--reference_cache={reference}", "--num_runs=20", f"--report_dir={work}"]
    ratios = {}
    for name in NAMES:
        device = DEVICES[name](DeviceOptions())
        assert isinstance(device, AgentDevice)
        device.set_up()
        ours = _seconds_without_shaders(*TOOL, "diff", *request, f"--device={name}")
        calls, launch = json.loads((work / "report.json").read_text())["runs"][0]["calls"], device.launch()
        variables = map("=".join, launch.environment)
        script = ROOT / "benchmarks/bare_device.py"
        ratios[name] = ours / _seconds_without_shaders(*variables, *launch.command, script, name, model, calls)
    return ratios


def _seconds_without_shaders(*command: object) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return measure(["env", f"MESA_SHADER_CACHE_DIR={empty}", *command]).wall
