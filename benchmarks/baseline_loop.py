"""The plain way to generate one archive, which benchmarks/generation.py measures the generator against.

As upstream does, it takes a process for each set, mode and delegate, and for each case a session, a SavedModel on disk
and `from_saved_model`.

    python -m benchmarks.baseline_loop FILE SET MODE DELEGATE DIR
"""

import itertools
import runpy
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from tflite_testing import zip_test_utils
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
from tflite_testing._optests.archive.cases import MODE_SWITCHES, archive_stem
from tflite_testing._options.conversion import parse_mode
from tflite_testing.generate_examples_lib import Options

v1 = tf.compat.v1


def write_archive(file: Path, set_name: str, mode_name: str, delegate: str, directory: Path) -> Path:
    mode = parse_mode(mode_name)
    path = directory / f"{archive_stem(set_name, mode, delegate)}.zip"
    options = Options(str(directory), path.name, skip_high_dimension_inputs=bool(delegate))
    if mode.name:
        setattr(options, MODE_SWITCHES[mode.name], True)
    with (
        mock.patch.object(zip_test_utils, "make_zip_of_tests", _make_zip_of_tests),
        forward_compatibility(mode.forward_compatible),
    ):
        runpy.run_path(str(file))[f"make_{set_name}_tests"](options)
    return path


def _make_zip_of_tests(options: Any, grids: list[dict[str, Any]], *functions: Any, **_: Any) -> None:
    path = Path(options.output_path, options.zip_to_output)
    labels = []
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for grid in grids:
            for values in itertools.product(*grid.values()):
                parameters = dict(zip(grid, values, strict=True))
                pairs = ",".join(f"{name}={value!r}" for name, value in sorted(parameters.items()))
                labels.append(f"{path.stem}_{pairs.replace(' ', '')}")
                model, inputs, outputs = _build(options, parameters, *functions[:2])
                archive.writestr(f"{labels[-1]}.bin", model)
                archive.writestr(f"{labels[-1]}.inputs", _rows(inputs, outputs))
                archive.writestr(f"{labels[-1]}_tests.txt", _script(labels[-1], inputs, outputs))
        archive.writestr("manifest.txt", "".join(f"{label}\n" for label in labels))


def _build(
    options: Any, parameters: dict[str, Any], make_graph: Callable[..., Any], make_test_inputs: Callable[..., Any]
) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    np.random.seed(zip_test_utils.RANDOM_SEED)
    with tempfile.TemporaryDirectory() as directory:
        with tf.Graph().as_default(), v1.Session() as session:
            tensors = make_graph(parameters)
            input_values, output_values = make_test_inputs(parameters, session, *tensors)
            inputs, outputs = ({tensor.name.removesuffix(":0"): tensor for tensor in side} for side in tensors)
            signature = v1.saved_model.predict_signature_def(inputs, outputs)
            builder = v1.saved_model.Builder(directory)
            builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
            builder.save()
        converter = tf.lite.TFLiteConverter.from_saved_model(directory)
        converter.experimental_new_quantizer = options.mlir_quantizer
        if options.run_with_flex:
            converter.target_spec.supported_ops = {tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS}
        if parameters.get("fully_quantize"):
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_ops = {tf.lite.OpsSet.TFLITE_BUILTINS_INT8}
            converter.representative_dataset = lambda: _calibration_samples(inputs)
        model = converter.convert()
    return model, dict(zip(inputs, input_values, strict=True)), dict(zip(outputs, output_values, strict=True))


def _calibration_samples(inputs: dict[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.RandomState(zip_test_utils.RANDOM_SEED)
    for _ in range(100):
        yield {name: np.asarray(rng.uniform(-1, 1, tensor.shape), np.float32) for name, tensor in inputs.items()}


def _numbers(values: Any) -> str:
    return ",".join(f"{value:.9f}" for value in np.ravel(values))


def _sizes(values: Any) -> str:
    return ",".join(map(str, np.shape(values)))


def _rows(inputs: dict[str, Any], outputs: dict[str, Any]) -> str:
    rows = ["test_cases,1"]
    for side, tensors in (("inputs", inputs), ("outputs", outputs)):
        rows.append(f"{side},{len(tensors)}")
        for name, values in tensors.items():
            rows += [f"name,{name}", f"dtype,{values.dtype}", f"shape,{_sizes(values)}", f"values,{_numbers(values)}"]
    return "\n".join(rows) + "\n"


def _script(label: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> str:
    def blocks(kind: str, tensors: dict[str, Any], text: Callable[[Any], str]) -> str:
        return "".join(f'  {kind} {{ key: "{name}" value: "{text(values)}" }}\n' for name, values in tensors.items())

    expectations = blocks("output", outputs, _numbers) + blocks("output_shape", outputs, _sizes)
    return (
        f'load_model: "{label}.bin"\nreshape {{\n{blocks("input", inputs, _sizes)}}}\n'
        f"invoke {{\n{blocks('input', inputs, _numbers)}{expectations}}}\n"
    )


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], Path(sys.argv[5]))
