"""Turns a set in upstream's style, which builds a graph and runs it in a session, into cases."""

import copy
import functools
import itertools
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.op_test_cases import ConvertedCase
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import new_session
from tflite_testing._optests.archive.cases import Checks, ExampleCall
from tflite_testing._optests.define import edgetpu, registry
from tflite_testing._optests.define.case import SEED, Case, Rejected, TracedCase, output_dtypes, unwatched
from tflite_testing._optests.define.grids import spell_point
from tflite_testing._optests.define.saved_graph import as_array, write_saved_model
from tflite_testing._optests.upstream.converting import ExtraConvertOptions, convert_saved_model, quantized_form
from tflite_testing._optests.upstream.options import Options
from tflite_testing._options.parsing import tensor_name

_REJECTIONS = (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError, ValueError)


@dataclass(frozen=True)
class SetFunctions:
    make_graph: Callable[..., Any]
    make_test_inputs: Callable[..., Any]
    use_frozen_graph: bool


def cases_of(
    options: Options, grids: Sequence[Mapping[str, Sequence[Any]]], functions: SetFunctions, extra: ExtraConvertOptions
) -> list[Case]:
    settings = unwatched(options)
    if settings["make_tf_ptq_tests"]:
        twins = {"fully_quantize": [True, False], "quant_16x8": [False], "tf_ptq": [True]}
        grids = [{**grid, **twins} for grid in grids if True in grid.get("fully_quantize", ())]
    points = [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]
    if settings["make_edgetpu_tests"]:
        points = [point for point in points if point.get("fully_quantize") and not point.get("quant_16x8")]
        extra.inference_input_type = extra.inference_output_type = tf.uint8
    return [
        Case(spell_point(point), point, functools.partial(_trace, functions, point, options, extra), extra)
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
        if functions.use_frozen_graph and unwatched(options)["save_graphdefs"]:
            kept = [tensor.op.name for tensor in (*inputs, *outputs)]
            graph_def = tf.compat.v1.graph_util.convert_variables_to_constants(session, graph_def, kept)
    input_tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in named_inputs.items()]
    # The inputs of a quantized case were chosen for upstream's rule, and may lie outside the calibrated range.
    quantize = quantized_form(parameters)
    rule = "upstream" if quantize else "strict"
    return TracedCase(
        [call],
        Checks(rule, quantize=quantize, output_dtypes=output_dtypes([call])),
        convert=functools.partial(_convert_case, str(directory), input_tensors, list(named_outputs), parameters),
        graph_def=lambda: graph_def,
        requantize=functools.partial(edgetpu.rerun_calls, [call]),
        reusable=before == _snapshot(options, extra),
    )


def _snapshot(options: Options, extra: ExtraConvertOptions) -> list[Any]:
    """To see whether building a case also changed how it is converted, which a reused trace would not do."""
    values = (*unwatched(options).values(), *vars(extra).values())
    return [copy.copy(value) if isinstance(value, list | dict) else id(value) for value in values]


def _reset_global_state() -> None:
    """A case must not depend on which ones its process built before it."""
    np.random.seed(SEED)
    random.seed(SEED)
    keras = sys.modules.get("keras")
    if keras and keras.__version__.startswith("3"):
        keras.backend.clear_session(free_memory=False)  # It numbers its layers' names.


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
    function = unwatched(options)["tflite_convert_function"] or convert_saved_model
    model, log = function(
        options, directory, input_tensors, output_names, extra_convert_options=extra, test_params=parameters
    )
    return ConvertedCase(bytes(model) if model else None, str(log or "").replace(directory, "<saved model>"))
