"""Builds the `rare` and `elsewhere` cases, and proves them with plain TensorFlow and plain LiteRT.

No input, conversion or comparison in this file comes from tflite_testing, since that is what the cases examine.
"""

import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.verdicts.cases import CORRECT, MANIFEST, SOURCE
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._tflite.flatbuffer import Flatbuffer

tf = import_tensorflow()

Random = np.random.Generator
Call = Mapping[str, Any]
Outputs = list[dict[str, np.ndarray]]
WeightEdit = Callable[[np.ndarray], None]

_MIN_ERROR = 0.01  # Of the output's largest value.
_MAX_FLOAT_ERROR, _MAX_QUANTIZED_ERROR = 1e-3, 0.05
_MARGIN = 4  # A bug's error must be this many times that of the correct file, so that rounding proves nothing.
_PLAIN_CALLS, _MAX_PLAIN_HITS = 64, 3
_MIN_SQNR_DB = 20
_CALIBRATION_SAMPLES, _FRESH_SAMPLES = 200, 100


class FalseProof(Exception):
    """A case is not what it claims to be."""


@dataclass(frozen=True)
class Bug:
    """`proof` is a sequence of valid calls that shows the bug. `culprit` is the wrong op's type, if that is plain.

    The bug is either in `weights`, which edits weights by name, or where the model passes `name` to `Net.pick`.
    """

    name: str
    proof: Sequence[Call]
    culprit: str | None = None
    weights: Mapping[str, WeightEdit] = field(default_factory=dict)


@dataclass(frozen=True)
class RareModel:
    """`quantization` is dynamic, float16 or None. The report does not name a model that is `held_out`."""

    function: Callable[..., Any]
    inputs: Mapping[str, Any]
    bugs: Sequence[Bug]
    quantization: str | None = None
    held_out: bool = False


@dataclass(frozen=True)
class QuantizedModel:
    """`data` generates one realistic call. `io_type` is the type of the file's real-valued inputs and outputs."""

    function: Callable[..., Any]
    data: Callable[[Random], Call]
    io_type: str = "float32"
    int16_activations: bool = False


class Net:
    """The variables of one model, which are created on first use. Weights are seeded by their names."""

    def __init__(self, bug: Bug | None) -> None:
        self._bug, self.tracked = bug, dict[str, Any]()

    def pick(self, bug: str, right: Any, wrong: Any) -> Any:
        return wrong if self._bug and self._bug.name == bug else right

    def resource(self, name: str, create: Callable[[], Any]) -> Any:
        if name not in self.tracked:
            with tf.init_scope():
                self.tracked[name] = create()
        return self.tracked[name]

    def state(self, name: str, *shape: int, dtype: str = "float32") -> Any:
        return self.resource(name, lambda: tf.Variable(np.zeros(shape, dtype), trainable=False, name=name))

    def given(self, name: str, values: Any) -> Any:
        values = np.array(values, np.float32)
        if self._bug and name in self._bug.weights:
            self._bug.weights[name](values)
        return self.resource(name, lambda: tf.Variable(values, name=name))

    def weights(self, name: str, *shape: int, scale: float = 1) -> Any:
        return self.given(name, np.random.default_rng(zlib.crc32(name.encode())).normal(0, scale, shape))

    def embed(self, name: str, ids: Any, rows: int, width: int) -> Any:
        return tf.gather(self.weights(name, rows, width), ids)

    def dense(self, name: str, x: Any, units: int) -> Any:
        kernel = self.weights(name, x.shape[-1], units, scale=x.shape[-1] ** -0.5)
        return tf.matmul(x, kernel) + self.weights(f"{name}_bias", units, scale=0.1)

    def mlp(self, name: str, x: Any, hidden: int, units: int) -> Any:
        return self.dense(f"{name}_out", tf.nn.relu(self.dense(f"{name}_in", x, hidden)), units)

    def conv(self, name: str, x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
        """Applies a convolution to a sequence or an image."""
        shape = (*(size for _ in x.shape[2:]), x.shape[-1])
        kernel = self.weights(name, *shape, filters, scale=(2 / np.prod(shape)) ** 0.5)
        convolve = tf.nn.conv2d if len(x.shape) == 4 else tf.nn.conv1d
        return convolve(x, kernel, stride, "SAME") + self.weights(f"{name}_bias", filters, scale=0.1)

    def attend(self, name: str, x: Any, bias: Any) -> Any:
        query, key, value = (self.dense(f"{name}_{role}", x, x.shape[-1]) for role in ("query", "key", "value"))
        return x + tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * x.shape[-1] ** -0.5 + bias) @ value


def _save(function: Callable[..., Any], inputs: Mapping[str, Any], bug: Bug | None, path: Path) -> None:
    net, module = Net(bug), tf.Module()

    def serve(**tensors: Any) -> dict[str, Any]:
        outputs = function(net, **tensors)
        return outputs if isinstance(outputs, dict) else {"y": outputs}

    specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in inputs.items()}
    signature = tf.function(serve, autograph=False).get_concrete_function(**specs)
    module.tracked = net.tracked
    tf.saved_model.save(module, str(path), signatures=signature)


def _convert(source: Path, quantization: str | None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    if quantization:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantization == "float16":
        converter.target_spec.supported_types = [tf.float16]
    return converter.convert()


def _run_tensorflow(source: Path, calls: Sequence[Call]) -> Outputs:
    loaded = tf.saved_model.load(str(source))
    signature = loaded.signatures["serving_default"]
    results = (signature(**{name: tf.constant(value) for name, value in call.items()}) for call in calls)
    return [{name: value.numpy() for name, value in result.items()} for result in results]


def _litert(content: bytes) -> Callable[[Call], dict[str, np.ndarray]]:
    """Returns a function that runs the file on real values. It keeps the model's state between calls."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runner = Interpreter(model_content=content, experimental_op_resolver_type=kernels).get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()

    def quantize(name: str, value: np.ndarray) -> np.ndarray:
        (scale, zero_point), dtype = inputs[name]["quantization"], inputs[name]["dtype"]
        if not scale:
            return value
        return np.clip(np.round(value / scale) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    def dequantize(name: str, value: np.ndarray) -> np.ndarray:
        scale, zero_point = outputs[name]["quantization"]
        return (value.astype(np.float64) - zero_point) * scale if scale else value

    def run(call: Call) -> dict[str, np.ndarray]:
        results = runner(**{name: quantize(name, value) for name, value in call.items()})
        return {name: dequantize(name, value) for name, value in results.items()}

    return run


def _error(expected: Outputs, actual: Outputs) -> float:
    """Returns the largest difference in any output, as a fraction of that output's largest value over all calls."""
    errors = []
    for name in expected[0]:
        right, got = (np.concatenate([call[name].ravel() for call in run]).astype(float) for run in (expected, actual))
        errors.append(np.abs(right - got).max() / max(np.abs(right).max(), 1e-12))
    return float(np.max(errors))


def _plain_call(inputs: Mapping[str, Any], random: Random) -> Call:
    """Generates values from -1 to 1, ids from 0 to 100 and lengths up to 16."""
    length, call = random.integers(1, 17), {}
    for name, spec in inputs.items():
        shape = [size or length for size in spec.shape]
        values = random.uniform(-1, 1, shape) if spec.dtype.is_floating else random.integers(0, 101, shape)
        call[name] = values.astype("S" if spec.dtype == tf.string else spec.dtype.name)
    return call


def _plain_hits(inputs: Mapping[str, Any], right: bytes, wrong: bytes) -> int:
    """Counts the plain calls that show the bug. Calls that are invalid for the model show nothing."""
    run_right, run_wrong, random, hits = _litert(right), _litert(wrong), np.random.default_rng(0), 0
    for _ in range(_PLAIN_CALLS):
        call = _plain_call(inputs, random)
        try:
            expected = run_right(call)
        except (RuntimeError, ValueError):
            run_right, run_wrong = _litert(right), _litert(wrong)
            continue
        hits += _error([expected], [run_wrong(call)]) > _MIN_ERROR
    return hits


def _prove_bug(model: RareModel, bug: Bug, source: Path, right: bytes, wrong: bytes) -> None:
    """Raises FalseProof unless the proof shows the bug in the wrong file alone, and plain inputs seldom do."""
    dtypes = {name: "S" if spec.dtype == tf.string else spec.dtype.name for name, spec in model.inputs.items()}
    calls = [{name: np.asarray(value, dtypes[name]) for name, value in call.items()} for call in bug.proof]
    expected = _run_tensorflow(source, calls)
    noise, error = (_error(expected, list(map(_litert(content), calls))) for content in (right, wrong))
    if not noise <= (_MAX_QUANTIZED_ERROR if model.quantization else _MAX_FLOAT_ERROR):
        raise FalseProof(f"{bug.name}: the correct file differs from the source by {noise:.2%}.")
    if not error > max(_MIN_ERROR, _MARGIN * noise):
        raise FalseProof(f"{bug.name}: the wrong file differs by only {error:.2%} (the correct file: {noise:.2%}).")
    if (hits := _plain_hits(model.inputs, right, wrong)) > _MAX_PLAIN_HITS:
        raise FalseProof(f"{bug.name}: the path is not rare. {hits} of {_PLAIN_CALLS} plain calls show the bug.")
    op_types = {op.code.name for op in Flatbuffer.read(wrong).all_ops()}
    if bug.culprit and bug.culprit not in op_types:
        raise FalseProof(f"{bug.name}: the file has no {bug.culprit}, only {', '.join(sorted(op_types))}.")


def build_rare(model: RareModel, folder: Path) -> None:
    """Writes the source, its correct conversion and a file for each bug. The manifest follows once all are proven."""
    shutil.rmtree(folder, ignore_errors=True)
    _save(model.function, model.inputs, None, folder / SOURCE)
    right = _convert(folder / SOURCE, model.quantization)
    (folder / f"{CORRECT}.tflite").write_bytes(right)
    for bug in model.bugs:
        with tempfile.TemporaryDirectory() as scratch:
            _save(model.function, model.inputs, bug, Path(scratch))
            wrong = _convert(Path(scratch), model.quantization)
        (folder / f"{bug.name}.tflite").write_bytes(wrong)
        _prove_bug(model, bug, folder / SOURCE, right, wrong)
    culprits = {bug.name: bug.culprit for bug in model.bugs}
    (folder / MANIFEST).write_text(json.dumps({"bugs": culprits, "held_out": model.held_out}))


def _sqnr_db(expected: Outputs, actual: Outputs) -> float:
    """Returns the lowest SQNR of any output. An element's mean over the samples does not count as signal."""
    ratios = []
    for name in expected[0]:
        right, got = (np.array([call[name] for call in run], float) for run in (expected, actual))
        ratios.append(right.var(0).mean() / np.mean((right - got) ** 2))
    return float(10 * np.log10(np.min(ratios)))


def build_quantized(model: QuantizedModel, folder: Path) -> None:
    """Writes the source and its quantized file. The manifest follows once the file is proven on fresh data."""
    shutil.rmtree(folder, ignore_errors=True)
    random = np.random.default_rng(0)
    calls = [
        {name: value.astype("float32" if value.dtype.kind == "f" else "int32")[None] for name, value in call.items()}
        for call in (model.data(random) for _ in range(_CALIBRATION_SAMPLES + _FRESH_SAMPLES))
    ]
    calibration, fresh = calls[:_CALIBRATION_SAMPLES], calls[_CALIBRATION_SAMPLES:]
    inputs = {name: tf.TensorSpec(value.shape, value.dtype) for name, value in calls[0].items()}
    _save(model.function, inputs, None, folder / SOURCE)

    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / SOURCE))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: iter(calibration)
    int16 = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    converter.target_spec.supported_ops = [int16 if model.int16_activations else tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.as_dtype(model.io_type)
    content = converter.convert()
    (folder / f"{CORRECT}.tflite").write_bytes(content)

    sqnr_db = _sqnr_db(_run_tensorflow(folder / SOURCE, fresh), list(map(_litert(content), fresh)))
    if not sqnr_db >= _MIN_SQNR_DB:
        raise FalseProof(f"SQNR on fresh data is {sqnr_db:.1f} dB (minimum: {_MIN_SQNR_DB}).")
    (folder / MANIFEST).write_text(json.dumps({"bugs": {}, "sqnr_db": round(sqnr_db, 1)}))
