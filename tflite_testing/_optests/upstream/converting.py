"""Converts a case as upstream's options and parameters ask."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.op_test_cases import CalibrationSamples, CaseSettings
from tflite_testing._frameworks.tensorflow.private.converter import OPTION_ATTRIBUTES
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._inputs.drawing import draw_reals
from tflite_testing._optests.define import edgetpu
from tflite_testing._optests.define.case import SEED, shared_converter, unwatched
from tflite_testing._options.conversion import INTEGER_OPS
from tflite_testing._tflite.flatbuffer import Flatbuffer

_CALIBRATION_SAMPLES = 100


@dataclass(eq=False)
class ExtraConvertOptions:
    """Further settings of the converter. The last three are accepted, and have no effect on today's converter."""

    allow_custom_ops: bool = False
    inference_input_type: Any = None
    inference_output_type: Any = None
    drop_control_dependency: bool = False
    rnn_states: str | None = None
    split_tflite_lstm_inputs: bool | None = None


def quantized_form(parameters: Mapping[str, Any]) -> str | None:
    if parameters.get("fully_quantize"):
        return "int16x8" if parameters.get("quant_16x8") else "int8"
    return "dynamic" if parameters.get("dynamic_range_quantize") else None


def convert_saved_model(
    options: Any,
    saved_model_dir: str,
    input_tensors: Sequence[Any],
    output_tensors: Sequence[str],
    extra_convert_options: ExtraConvertOptions | None = None,
    test_params: Mapping[str, Any] | None = None,
) -> tuple[bytes | None, str]:
    """The default `tflite_convert_function`."""
    chosen, parameters = unwatched(options), test_params or {}
    extra = extra_convert_options or ExtraConvertOptions()
    attributes: dict[str, Any] = {"allow_custom_ops": extra.allow_custom_ops} | edgetpu.tf_ptq_attributes(chosen)
    attributes |= {attribute: chosen[option] for option, attribute in OPTION_ATTRIBUTES.items()}
    quantize, calibration = quantized_form(parameters), CalibrationSamples()
    if quantize in INTEGER_OPS:
        bounds = tuple(parameters.get("input_range", (-1, 1)))
        calibration = CalibrationSamples(bounds, functools.partial(_calibration_samples, input_tensors, bounds))
        attributes["inference_input_type"] = extra.inference_input_type or tf.float32
        attributes["inference_output_type"] = extra.inference_output_type or tf.float32
    settings = CaseSettings(
        quantize, calibration, chosen["mlir_quantizer"], chosen["run_with_flex"], tuple(attributes.items())
    )
    conversion = shared_converter().convert(Path(saved_model_dir), settings)
    if conversion.model and chosen["expected_ops_in_converted_model"]:
        present = {code.name for code in Flatbuffer.read(conversion.model).op_codes}
        if missing := [name for name in chosen["expected_ops_in_converted_model"] if name not in present]:
            return None, f"{', '.join(missing)} op not found in the converted model, which has {sorted(present)}."
    return conversion.model, conversion.log


def _calibration_samples(input_tensors: Sequence[Any], bounds: tuple[float, ...]) -> Iterator[Tensors]:
    rng = np.random.RandomState(SEED)
    shapes = [[1 if size is None else size for size in shape] if shape else [] for _, shape, _ in input_tensors]
    for _ in range(_CALIBRATION_SAMPLES):
        yield {
            name: draw_reals(rng, sizes, bounds[0], bounds[1]).astype(dtype.as_numpy_dtype)
            for (name, _, dtype), sizes in zip(input_tensors, shapes, strict=True)
        }
