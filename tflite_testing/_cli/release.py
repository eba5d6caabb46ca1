"""Runs the gates of `<name>.release`, and writes its files if they all hold. Only the Bazel rules use it.

Its argument is a JSON file that private/release.bzl writes.
"""

import json
import sys
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from tflite_testing._convert.status import read_status
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import write_bytes
from tflite_testing._core.prose import with_hanging_indent
from tflite_testing._core.strict_json import dumps
from tflite_testing._devices.micro import Micro
from tflite_testing._inspect.device_trial import prepare_device
from tflite_testing._inspect.model import InspectedModel
from tflite_testing._options.table import DeviceOptions, TargetOptions
from tflite_testing._release.firmware import firmware_files, run_golden_sample
from tflite_testing._release.gates import run_gates
from tflite_testing._release.page import sign_off_html
from tflite_testing._release.sign_off import describe_input, sha256_of, sign_off
from tflite_testing._workers.pool import Workers


def define_flags(flags: FlagValues) -> None:
    pass


def run(flags: FlagValues, arguments: list[str]) -> int:
    try:
        _release(json.loads(Path(arguments[0]).read_bytes()))
    except ModelError as error:  # Bazel keeps an action's two streams apart, and this must follow the gates' output.
        print(with_hanging_indent(f"FAIL: {error}"), file=sys.stderr)
        return error.exit_status
    return 0


def _release(plan: dict[str, Any]) -> None:
    path, output = Path(plan["model"]), Path(plan["output"])
    if plan["status"]:
        read_status(Path(plan["status"])).require_shippable()
    model, sha256 = InspectedModel.read(path), sha256_of(path)
    if model.external_buffers:
        raise RequestError(
            "A release holds one file, and this model has weights in others. Convert it with them inside."
        )
    passed = run_gates(plan["tests"], plan["contracts"], path, sha256)
    files = {output.name: model.content}
    if plan["micro_runtime"]:
        options = DeviceOptions(targets=TargetOptions(device_runtimes=(Path(plan["micro_runtime"]),)))
        with Workers() as workers:
            micro = prepare_device(Micro(options), model, workers)
            golden = workers.worker(micro.name).call(run_golden_sample, micro, model, timeout=micro.timeout)
        files |= firmware_files(output.stem, model, sha256, golden)
    signed = sign_off(plan["name"], files, (describe_input(**given) for given in plan["inputs"]), passed)
    files |= {"sign_off.json": f"{dumps(signed)}\n".encode(), "sign_off.html": sign_off_html(signed).encode()}
    for name, content in files.items():
        write_bytes(output.with_name(name), content)
