"""Turns a set written in the style of TensorFlow's `lite/testing` into cases, and defines the options it reads."""

import copy
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.op_test_cases import CalibrationSamples, CaseSettings, ConvertedCase
from tflite_testing._frameworks.tensorflow.private.converter import OPTION_ATTRIBUTES
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import new_session
from tflite_testing._inputs.patterns import draw_reals
from tflite_testing._optests.archive.cases import Checks, ExampleCall
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.case import (
    SEED,
    Case,
    Rejected,
    TracedCase,
    output_dtypes,
    rerun_calls,
    shared_converter,
    tf_ptq_attributes,
    untracked,
)
from tflite_testing._optests.define.declaration import format_point
from tflite_testing._optests.define.saved_graph import as_array, write_saved_model
from tflite_testing._options.conversion import INTEGER_OPS
from tflite_testing._options.parsing import tensor_name
from tflite_testing._tflite.flatbuffer import Flatbuffer

_CALIBRATION_SAMPLES = 100

_REJECTIONS = (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError, ValueError)


@dataclass(eq=False)
class ExtraConvertOptions:
    """Extra converter settings. The last three are accepted for compatibility, and have no effect."""

    allow_custom_ops: bool = False
    inference_input_type: Any = None
    inference_output_type: Any = None
    drop_control_dependency: bool = False
    rnn_states: str | None = None
    split_tflite_lstm_inputs: bool | None = None


def _quantization_of(parameters: Mapping[str, Any]) -> str | None:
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
    """Converts a case's SavedModel, and returns the model (None on failure) and the converter's log.

    This is the default for `Options.tflite_convert_function`.
    """
    option_values, parameters = untracked(options), test_params or {}
    extra = extra_convert_options or ExtraConvertOptions()
    attributes: dict[str, Any] = {"allow_custom_ops": extra.allow_custom_ops} | tf_ptq_attributes(option_values)
    attributes |= {attribute: option_values[option] for option, attribute in OPTION_ATTRIBUTES.items()}
    quantize, calibration = _quantization_of(parameters), CalibrationSamples()
    if quantize in INTEGER_OPS:
        bounds = tuple(parameters.get("input_range", (-1, 1)))
        calibration = CalibrationSamples(bounds, functools.partial(_calibration_samples, input_tensors, bounds))
        attributes["inference_input_type"] = extra.inference_input_type or tf.float32
        attributes["inference_output_type"] = extra.inference_output_type or tf.float32
    settings = CaseSettings(
        quantize,
        calibration,
        option_values["mlir_quantizer"],
        option_values["run_with_flex"],
        tuple(attributes.items()),
    )
    conversion = shared_converter().convert(Path(saved_model_dir), settings)
    if conversion.model and option_values["expected_ops_in_converted_model"]:
        present = {code.name for code in Flatbuffer.read(conversion.model).op_codes}
        if missing := [name for name in option_values["expected_ops_in_converted_model"] if name not in present]:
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


@dataclass(eq=False)
class MultiGenState:
    """The state that the sets of one merged archive share."""

    archive: ZipFile | None = None
    test_name: str | None = None
    label_base_path: str | None = None
    zip_manifest: list[str] = field(default_factory=list)
    parameter_count: int = 0


@dataclass(eq=False)
class Options:
    """The generator's options: one attribute for each of its flags, followed by those that only op test files set."""

    output_path: str | None = None
    zip_to_output: str | None = None
    run_with_flex: bool = False
    make_forward_compat_test: bool = False
    mlir_quantizer: bool = False
    skip_high_dimension_inputs: bool = False
    known_bugs_are_errors: bool = False
    ignore_converter_errors: bool = False
    save_graphdefs: bool = False
    make_edgetpu_tests: bool = False
    make_tf_ptq_tests: bool = False
    hlo_aware_conversion: bool = True
    no_tests_limit: bool = False

    known_bugs: dict[str, Any] = field(default_factory=dict)
    no_conversion_report: bool = False
    tflite_convert_function: Callable[..., Any] | None = field(default_factory=lambda: convert_saved_model)
    expected_ops_in_converted_model: list[str] = field(default_factory=list)
    enable_dynamic_update_slice: bool = False
    unfold_batchmatmul: bool = False
    experimental_low_bit_qat: bool = False
    experimental_unsafe_single_batch_rank_reduction: bool = False
    multi_gen_state: MultiGenState | None = None


@dataclass(frozen=True)
class SetFunctions:
    """The callbacks and the setting that a set passes to `make_zip_of_tests`."""

    make_graph: Callable[..., Any]
    make_test_inputs: Callable[..., Any]
    use_frozen_graph: bool


def cases_of(
    options: Options, grids: Sequence[Mapping[str, Sequence[Any]]], functions: SetFunctions, extra: ExtraConvertOptions
) -> list[Case]:
    """Returns a case for each point of the parameter grids that the generator's options select."""
    settings = untracked(options)
    if settings["make_tf_ptq_tests"]:
        overrides = {"fully_quantize": [True, False], "quant_16x8": [False], "tf_ptq": [True]}
        grids = [{**grid, **overrides} for grid in grids if True in grid.get("fully_quantize", ())]
    points = [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]
    if settings["make_edgetpu_tests"]:
        points = [point for point in points if point.get("fully_quantize") and not point.get("quant_16x8")]
        extra.inference_input_type = extra.inference_output_type = tf.uint8
    return [
        Case(format_point(point), point, functools.partial(_trace, functions, point, options, extra), extra)
        for point in points
    ]


def _trace(
    functions: SetFunctions, point: Mapping[str, Any], options: Options, extra: ExtraConvertOptions, directory: Path
) -> TracedCase:
    parameters = dict(point)
    before = _snapshot(options, extra)
    _reset_global_state()
    with tf.Graph().as_default() as graph, new_session(graph, one_thread=True) as session:
        graph.seed = SEED
        try:
            inputs, outputs = functions.make_graph(parameters)
            inputs = [tensor for tensor in inputs if tensor is not None]
            input_values, output_values = functions.make_test_inputs(parameters, session, inputs, outputs)
        except _REJECTIONS as error:
            raise Rejected(registry.explain(error)) from None
        named_inputs = {tensor.name.partition(":")[0]: tensor for tensor in inputs}
        named_outputs = {tensor_name(tensor.name): tensor for tensor in outputs}
        fed = _by_name(inputs, [values for values in input_values if values is not None])
        call = ExampleCall(
            {name.partition(":")[0]: values for name, values in fed.items()}, _by_name(outputs, output_values)
        )
        if call.outputs.keys() != named_outputs.keys():
            raise TypeError(f"make_test_inputs gives values for {len(call.outputs)} of the {len(outputs)} outputs")
        graph_def = write_saved_model(directory, session, named_inputs, named_outputs)
        if functions.use_frozen_graph and untracked(options)["save_graphdefs"]:
            kept = [tensor.op.name for tensor in (*inputs, *outputs)]
            graph_def = tf.compat.v1.graph_util.convert_variables_to_constants(session, graph_def, kept)
    input_tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in named_inputs.items()]
    # The inputs of a quantized case were chosen for upstream's rule, and may lie outside the calibrated range.
    quantize = _quantization_of(parameters)
    rule = "upstream" if quantize else "strict"
    return TracedCase(
        [call],
        Checks(rule, quantize=quantize, output_dtypes=output_dtypes([call])),
        convert=functools.partial(_convert_case, str(directory), input_tensors, list(named_outputs), parameters),
        graph_def=lambda: graph_def,
        requantize=functools.partial(rerun_calls, [call]),
        reusable=before == _snapshot(options, extra),
    )


def _snapshot(options: Options, extra: ExtraConvertOptions) -> list[Any]:
    """Returns a comparable copy of the options, to detect whether building a case modifies them.

    Such a case cannot reuse its trace, because a reused trace would not repeat the modification.
    """
    values = (*untracked(options).values(), *vars(extra).values())
    return [copy.copy(value) if isinstance(value, list | dict) else id(value) for value in values]


def _reset_global_state() -> None:
    """Resets the random seeds and Keras, so that a case does not depend on the cases built before it."""
    np.random.seed(SEED)
    random.seed(SEED)
    keras = sys.modules.get("keras")
    if keras and keras.__version__.startswith("3"):
        keras.backend.clear_session(free_memory=False)  # Keras numbers layer names with a global counter.


def _by_name(tensors: Sequence[Any], values: Sequence[Any]) -> Tensors:
    return {
        tensor_name(tensor.name): as_array(value, tensor.dtype.base_dtype)
        for tensor, value in zip(tensors, values, strict=False)
    }


def _convert_case(
    directory: str,
    input_tensors: list[Any],
    output_names: list[str],
    parameters: dict[str, Any],
    options: Options,
    extra: ExtraConvertOptions,
) -> ConvertedCase:
    function = untracked(options)["tflite_convert_function"] or convert_saved_model
    model, log = function(
        options, directory, input_tensors, output_names, extra_convert_options=extra, test_params=parameters
    )
    return ConvertedCase(bytes(model) if model else None, str(log or "").replace(directory, "<saved model>"))
