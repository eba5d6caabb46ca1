"""The calls that a test makes on a device, for a float model of one input, and nothing else. Its own Python runs this.

bare_device.py DEVICE TFLITE_MODEL CALLS
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Runner = tuple[list[int], Callable[[np.ndarray], Any]]  # The input's shape, and one call.


def on_gpu(model: str, in_float32: bool) -> Runner:
    from ai_edge_litert import compiled_model as litert

    options = litert.Options(litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU)
    options.gpu_options.enforce_f32 = in_float32
    environment = litert.Environment.create(runtime_path=str(Path(litert.__file__).parent))
    compiled = litert.CompiledModel.from_file(model, environment=environment, options=options)
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)

    def call(sample: np.ndarray) -> Any:
        inputs[0].write(sample)
        compiled.run_by_index(0, inputs, outputs)
        return [one.read(math.prod(one.get_tensor_details()["shape"]), np.float32) for one in outputs]

    return inputs[0].get_tensor_details()["shape"], call


def on_arm(model: str) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model).get_signature_runner()
    ((name, details),) = runner.get_input_details().items()
    return details["shape"], lambda sample: runner(**{name: sample})


def on_micro(model: str) -> Runner:
    import tflite_micro

    interpreter = tflite_micro.runtime.Interpreter.from_file(model, arena_size=1 << 26)

    def call(sample: np.ndarray) -> Any:
        interpreter.set_input(sample, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return interpreter.get_input_details(0)["shape"], call


def main(device: str, model: str, calls: int) -> None:
    load = {"arm64": on_arm, "micro": on_micro}.get(device) or (lambda path: on_gpu(path, device == "gpu"))
    shape, call = load(model)
    for index in range(calls):
        call(np.random.default_rng(index).uniform(-1, 1, shape).astype(np.float32))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
