"""Reproduces the bug that README.md describes. Needs TensorFlow, NumPy, ai-edge-litert, and any device named there.

Exit status: 1 if the bug reproduces, 0 if it does not, and 2 if the test cannot run on this machine.
"""

import atexit
import gc
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

SETTINGS: dict[str, Any] = {}

HERE = Path(__file__).absolute().parent
REPRODUCED, CANNOT_RUN = 41, 42  # Exit statuses of the child process.
STARTED = "Converting or running the model."  # The child prints this once its setup has succeeded.
# The device's Python runs this after on_device.py. Its NumPy may be a different version, so arrays are sent as bytes.
ON_DEVICE = """
import pickle, platform
content, settings, key, calls = pickle.loads(bytes.fromhex({!r}))
print("Device:", runtime(), platform.machine(), flush=True)
model = Model(content, settings)
for call in calls:
    inputs = {{name: np.frombuffer(data, dtype).reshape(shape) for name, (data, dtype, shape) in call.items()}}
    outputs = {{name: (out.tobytes(), out.dtype.str, out.shape) for name, out in model.call(key, inputs).items()}}
    print("Outputs:", pickle.dumps(outputs, 4).hex(), flush=True)
"""

Tensors = dict[str, np.ndarray]


def samples() -> list[Tensors]:
    """Returns the inputs of each call. The last call shows the bug, and all calls share one interpreter."""
    stored = np.load(HERE / "inputs.npz")
    prefixes = [*(f"__replay__/{number}/" for number in range(SETTINGS["calls"] - 1)), ""]
    return [{name: stored[prefix + name] for name in SETTINGS["inputs"]} for prefix in prefixes]


def on_tensorflow() -> tuple[Any, list[Tensors]]:
    """Returns a converter for model.pb, and the expected outputs from TensorFlow with graph optimizations off."""
    import tensorflow as tf

    graph_def = tf.compat.v1.GraphDef.FromString((HERE / "model.pb").read_bytes())
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        tf.import_graph_def(graph_def, name="")
        inputs, outputs = (
            {name: session.graph.get_tensor_by_name(f"{name}:0") for name in SETTINGS[side]}
            for side in ("inputs", "outputs")
        )
        expected = [session.run(outputs, {inputs[name]: sample[name] for name in inputs}) for sample in samples()]
    converter = tf.compat.v1.lite.TFLiteConverter(graph_def, list(inputs.values()), list(outputs.values()))
    converter.target_spec.supported_ops = {tf.lite.OpsSet(name) for name in SETTINGS["target_ops"]}
    for name, value in SETTINGS["converter"].items():
        setattr(converter, name, tf.as_dtype(value) if name.endswith("_type") else value)
    if SETTINGS["quantization"]:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if SETTINGS["quantization"] == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if (HERE / "calibration.npz").exists():
        rows = np.load(HERE / "calibration.npz")
        converter.representative_dataset = lambda: map(list, zip(*(rows[name] for name in inputs), strict=True))
    return converter, expected


def delegates(name: str) -> list[Any]:
    from ai_edge_litert import interpreter as litert

    return [] if name in ("none", "xnnpack") else [litert.load_delegate(name, SETTINGS["delegate_options"])]


def load(model: bytes, delegate: str) -> Any:
    from ai_edge_litert import interpreter as litert

    kernels = (
        litert.OpResolverType.BUILTIN
        if delegate == "xnnpack"
        else litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    return litert.Interpreter(
        model_content=model,
        experimental_op_resolver_type=kernels,
        experimental_delegates=delegates(delegate),
        num_threads=SETTINGS["num_threads"],
    )


def on_litert(model: bytes, delegate: str, calls: list[Tensors]) -> list[Tensors]:
    """Makes the calls in order on one LiteRT interpreter, and returns their dequantized outputs."""
    interpreter, results = load(model, delegate), []
    for sample in calls:
        inputs = list(zip(interpreter.get_input_details(), sample.values(), strict=True))
        for details, value in inputs:
            if tuple(details["shape"]) != value.shape:
                interpreter.resize_tensor_input(details["index"], value.shape)
        interpreter.allocate_tensors()
        for details, value in inputs:
            interpreter.set_tensor(details["index"], as_stored(value, details["dtype"], *details["quantization"]))
        interpreter.invoke()
        outputs = zip(SETTINGS["outputs"], interpreter.get_output_details(), strict=True)
        results.append({name: real_values(interpreter, details) for name, details in outputs})
    return results


def on_device(model: bytes, calls: list[Tensors]) -> list[Tensors]:
    """Makes the calls on the device, and returns their dequantized outputs.

    They run in the Python that $DEVICE_PYTHON starts, or else the one that first showed the bug, or else this one.
    """
    device, encoded_calls = SETTINGS["device"], []
    for sample in calls:
        stored = {name: as_stored(sample[name], *device["inputs"][name]) for name in device["inputs"]}
        encoded_calls.append({name: (value.tobytes(), value.dtype.str, value.shape) for name, value in stored.items()})
    command = shlex.split(os.environ.get("DEVICE_PYTHON", "")) or list(map(os.path.expanduser, device["command"]))
    environment = {name: os.path.expanduser(value) for name, value in device["environment"].items()}
    if not shutil.which(command[0]):
        command, environment = [sys.executable], {}
    elif "DEVICE_PYTHON" in os.environ:
        environment = {}
    request = pickle.dumps((model, device["settings"], device["key"], encoded_calls), 4).hex()
    program = (HERE / "on_device.py").read_text(encoding="utf-8") + ON_DEVICE.format(request)
    ran = subprocess.run([*command, "-"], input=program, capture_output=True, text=True, env=os.environ | environment)
    if "Device:" not in ran.stdout or not re.search(device["proof"], ran.stdout + ran.stderr):
        print(f"{ran.stderr[-1000:]}\nThe device is not available. The test needs {device['needs']}.")
        print("Set DEVICE_PYTHON to a command that starts a Python there.")
        sys.exit(CANNOT_RUN)
    if ran.returncode:
        raise RuntimeError(f"The device's Python exited with status {ran.returncode}:\n{ran.stderr[-1500:]}")
    results = []
    for text in re.findall(r"Outputs: (\w+)", ran.stdout):
        encoded, outputs = pickle.loads(bytes.fromhex(text)), {}
        for name, (_, scale, zero_point) in device["outputs"].items():
            data, dtype, shape = encoded[name]
            values = np.frombuffer(data, dtype).reshape(shape)
            outputs[name] = (values.astype(np.float64) - zero_point) * scale if scale else values
        results.append(outputs)
    return results


def as_stored(value: np.ndarray, dtype: Any, scale: float, zero_point: int) -> np.ndarray:
    """Quantizes a float input, if the model's input has a scale."""
    if not scale or value.dtype.kind != "f":
        return value
    return np.clip(np.rint(value / scale) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def real_values(interpreter: Any, details: dict[str, Any]) -> np.ndarray:
    """Reads a tensor from the interpreter, and dequantizes it if it is quantized."""
    if 0 in details["shape"]:
        return np.empty(details["shape"], details["dtype"])
    values, quantization = interpreter.get_tensor(details["index"]), details["quantization_parameters"]
    if not len(quantization["scales"]):
        return values
    shape = [
        -1 if axis == quantization["quantized_dimension"] or values.ndim == 1 else 1 for axis in range(values.ndim)
    ]
    return (values.astype(np.float64) - quantization["zero_points"].reshape(shape)) * quantization["scales"].reshape(
        shape
    )


def differ(name: str, expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Returns whether two tensors differ by more than the absolute tolerance, and prints both if they do."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        is_same = False
    elif expected.dtype.kind in "fc":
        is_same = bool(np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True))
    else:
        is_same = bool(np.all(expected == actual))
    if not is_same:
        print(f"{name} differs. Expected, with shape {expected.shape}:\n{expected}")
        print(f"Actual, with shape {actual.shape}:\n{actual}")
    return not is_same


def constant_differs(name_in_model: str, name_in_reference: str, tolerance: float) -> bool:
    """Returns whether a constant of model.tflite differs from its counterpart in reference.tflite."""
    values = []
    for file, name in (("reference.tflite", name_in_reference), ("model.tflite", name_in_model)):
        interpreter = load((HERE / file).read_bytes(), "none")
        tensors = interpreter.get_tensor_details()
        values += [real_values(interpreter, details) for details in tensors if details["name"] == name]
    return differ(f"The constant {name_in_model}", values[0], values[1], tolerance)


def bug_reproduces() -> bool:
    converter, expected = None, list[Tensors]()
    if (HERE / "model.pb").exists():
        converter, expected = on_tensorflow()
    elif SETTINGS["is_stateless"]:  # Each call should give what it gives on a new interpreter.
        model = (HERE / "model.tflite").read_bytes()
        expected = [on_litert(model, SETTINGS["delegate"], [sample])[0] for sample in samples()]
    elif (HERE / "reference.tflite").exists():
        expected = on_litert((HERE / "reference.tflite").read_bytes(), "none", samples())
    delegates(SETTINGS["delegate"])  # Fail early, so that a missing LiteRT or library is not mistaken for the bug.
    print(STARTED, flush=True)
    if SETTINGS["constant"]:
        return constant_differs(*SETTINGS["constant"])
    try:
        model = converter.convert() if converter and not SETTINGS["device"] else (HERE / "model.tflite").read_bytes()
        actual = (
            on_device(model, samples()) if SETTINGS["device"] else on_litert(model, SETTINGS["delegate"], samples())
        )
    except Exception as error:
        print(f"{type(error).__name__}: {error}"[:2000])
        if "Select TensorFlow op" in str(error) or not SETTINGS["is_failure"]:
            print("That is not the bug that README.md describes.")
            sys.exit(CANNOT_RUN)
        return True
    tolerances = SETTINGS["tolerances"]
    return any(
        differ(name, expected_outputs[name], actual_outputs[name], tolerances[name])
        for expected_outputs, actual_outputs in zip(expected, actual, strict=False)
        for name in tolerances
    )


def main() -> int:
    """Runs the test in a child process, since the bug may be a crash or a hang, and returns the exit status."""
    if sys.argv[1:] == ["--here"]:
        gc.disable()  # Garbage collection would take a third of this short run, most of it at exit.
        atexit.register(gc.freeze)
        return REPRODUCED if bug_reproduces() else 0
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "-1"}
    with subprocess.Popen(
        [sys.executable, __file__, "--here"], env=os.environ | quiet, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        assert child.stdout is not None
        if not any(line.startswith(STARTED.encode()) for line in child.stdout):
            return 2
        try:
            print(child.communicate(timeout=SETTINGS["timeout"])[0].decode(errors="replace"), end="")
        except subprocess.TimeoutExpired:
            child.kill()
            print(f"The test timed out after {SETTINGS['timeout']:g} seconds.")
    if child.returncode == CANNOT_RUN:
        return 2
    if child.returncode not in (0, REPRODUCED):
        print(f"The test process exited with status {child.returncode}.")
    print("The bug reproduces." if child.returncode else "The bug does not reproduce.")
    return int(child.returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
