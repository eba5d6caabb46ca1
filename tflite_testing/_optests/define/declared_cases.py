"""Turns a set that `op_test` declares into cases: generates their inputs, runs them in TensorFlow and converts them.

For an op that the converter never emits, this module writes the single-op model directly.
"""

import functools
import hashlib
import math
import pickle
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors, dtype_name, pack_strings
from tflite_testing._frameworks.tensorflow.op_test_cases import (
    CalibrationSamples,
    CaseSettings,
    ConvertedCase,
    read_graph,
)
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import new_session
from tflite_testing._inputs.patterns import draw_integers, draw_reals
from tflite_testing._optests.archive.cases import Checks, ExampleCall
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.case import (
    Case,
    Rejected,
    TracedCase,
    output_dtypes,
    quantize_calls,
    shared_converter,
    tf_ptq_attributes,
    untracked,
)
from tflite_testing._optests.define.declaration import (
    FOLDED,
    QUANTIZED_FORMS,
    Builtin,
    Declaration,
    Input,
    Parameters,
    format_point,
)
from tflite_testing._optests.define.saved_graph import as_array, write_saved_model
from tflite_testing._options.conversion import INTEGER_OPS
from tflite_testing._tflite.flatbuffer import schema
from tflite_testing._tflite.writing import signature_def, single_opcode_model, table

_MAX_LOW_RANK = 4
_EXTRA_CALIBRATION_DRAWS = 3
_GRAPH_SEED = 87
# Upstream's runner recognizes a quantized case by these parameters in its label.
_UPSTREAM_PARAMETERS = {
    "int8": {"fully_quantize": True},
    "int16x8": {"fully_quantize": True, "quant_16x8": True},
    "dynamic": {"dynamic_range_quantize": True},
}

_FLOAT_RANGE = (-4.0, 4.0)
_INTEGER_RANGE = (-100, 100)
_PLAIN_NUMBERS = {"f": tf.float32, "i": tf.int32, "c": tf.complex64}

_OMITTED_OPERAND = -1


def cases_of(declaration: Declaration, options: Any) -> list[Case]:
    """Returns the cases of a declared set that the generator's options select."""
    settings = untracked(options)
    return _cases(declaration, settings["make_edgetpu_tests"], settings["make_tf_ptq_tests"])


@functools.lru_cache(maxsize=2)
def _cases(declaration: Declaration, edgetpu_only: bool, tf_ptq_only: bool) -> list[Case]:
    points = [point for grid in declaration.grids for point in grid]
    defaults = dict.fromkeys(["quantize", *(name for point in points for name in point)])
    if edgetpu_only or tf_ptq_only:
        points = [point for point in points if point.get("quantize") == "int8"]
    if tf_ptq_only:
        points = [{**point, "quantize": form} for point in points for form in ("int8", None)]
    cases = []
    for point in points:
        labelled = {**point, **_UPSTREAM_PARAMETERS.get(point.get("quantize") or "", {})}
        if tf_ptq_only:
            labelled["tf_ptq"] = True
        trace = functools.partial(_trace, declaration, defaults | point, format_point(point))
        cases.append(Case(format_point(labelled), labelled, trace))
    return cases


def _trace(declaration: Declaration, point: Mapping[str, Any], key: str, directory: Path) -> TracedCase:
    try:
        return _DeclaredCase(declaration, Parameters(point, f"{declaration.name} {key}"), directory).trace()
    except OSError:
        raise
    except Exception as error:
        raise Rejected(registry.explain(error)) from None


class _DeclaredCase:
    def __init__(self, declaration: Declaration, parameters: Parameters, directory: Path) -> None:
        self.parameters = parameters
        self.directory = directory
        self.declared = declaration.at(parameters)
        self.quantize = parameters.quantize or None
        if self.quantize not in (None, *QUANTIZED_FORMS):
            raise ValueError(f"quantize must be one of {', '.join(QUANTIZED_FORMS)}, or None")
        self.operands: dict[str, Input | None] = {f"input{i}": spec for i, spec in enumerate(self.declared.inputs)}
        specs = {name: spec for name, spec in self.operands.items() if spec is not None}
        self.fed = {name: spec for name, spec in specs.items() if not (spec.constant or spec.state)}
        self.stored = {name: draw(spec, parameters.rng) for name, spec in specs.items() if name not in self.fed}
        is_resized = any(spec.resized is not None for spec in self.fed.values())
        self.call_count = self.declared.calls or (2 if is_resized else 1)
        self.samples = self._draw_samples()

    def _draw_samples(self) -> list[Tensors]:
        """Returns the inputs of each call, followed by extra samples that only calibrate and measure ranges."""
        calls = list(range(self.call_count))
        if self.quantize:
            calls += [0] * _EXTRA_CALIBRATION_DRAWS  # At the first call's shapes.
        samples: list[Tensors] = [{} for _ in calls]
        for name, spec in self.fed.items():
            arrays = [draw(spec, self.parameters.rng, call) for call in calls]
            if self.quantize == "int8" and arrays[0].dtype == np.float32:
                arrays = snap_to_int8(arrays)
            for sample, values in zip(samples, arrays, strict=True):
                sample[name] = values
        return samples

    def trace(self) -> TracedCase:
        rng_state = self.parameters.rng.get_state()
        with tf.Graph().as_default() as graph, new_session(graph, one_thread=True) as session:
            graph.seed = _GRAPH_SEED
            inputs = {
                name: tf.compat.v1.placeholder(dtype_of(spec), graph_shape(spec), name)
                for name, spec in self.fed.items()
            }
            outputs = self._apply(**inputs)
            init_op = _initialize(session)
            if not self.declared.saved_model:
                write_saved_model(self.directory, session, inputs, outputs, init_op)
            calls = []
            for sample in self.samples:
                results = session.run(outputs, {inputs[name]: values for name, values in sample.items()})
                calls.append(
                    ExampleCall(sample, {name: as_array(results[name], outputs[name].dtype) for name in outputs})
                )
        if self.declared.saved_model:
            self.parameters.rng.set_state(rng_state)  # So that the function generates the same weights again.
            self._export()
        checks, calls = self._checks(calls), calls[: self.call_count]
        return TracedCase(
            calls,
            checks,
            convert=functools.partial(self._convert, calls),
            graph_def=lambda: read_graph(self.directory),
            requantize=functools.partial(quantize_calls, calls),
            belongs=self._belongs,
        )

    def _apply(self, **inputs: Any) -> dict[str, Any]:
        def argument(name: str, spec: Input | None) -> Any:
            if spec is None or name in inputs:
                return inputs.get(name)
            return (tf.Variable if spec.state else tf.constant)(self.stored[name], dtype=dtype_of(spec), name=name)

        arguments = [argument(name, spec) for name, spec in self.operands.items()]
        results = tf.nest.flatten(self.declared.function(self.parameters, *arguments))
        if not results:
            raise ValueError("the function returns no tensor")
        return {f"output{i}": tf.identity(result, name=f"output{i}") for i, result in enumerate(results)}

    def _export(self) -> None:
        specs = {name: tf.TensorSpec(graph_shape(spec), dtype_of(spec), name) for name, spec in self.fed.items()}
        function = tf.function(self._apply, autograph=False).get_concrete_function(**specs)
        tf.saved_model.save(tf.Module(), str(self.directory), signatures=function)

    def _belongs(self, options: Mapping[str, Any]) -> bool:
        highest_rank = max((values.ndim for values in self.samples[0].values()), default=0)
        if options["skip_high_dimension_inputs"] and highest_rank > _MAX_LOW_RANK:
            return False
        return options["run_with_flex"] or not self.declared.flex_only

    def _convert(self, calls: list[ExampleCall], options: Any, _: None) -> ConvertedCase:
        if self.declared.builtin:
            return ConvertedCase(one_op_model(self.declared.builtin, self.operands, self.stored, calls[0]))
        attributes: dict[str, Any] = {"allow_custom_ops": True} if self.declared.custom_ops else {}
        if untracked(options)["make_edgetpu_tests"]:
            attributes |= {"inference_input_type": tf.uint8, "inference_output_type": tf.uint8}
        attributes |= tf_ptq_attributes(untracked(options)) | (self.declared.converter or {})
        calibration = CalibrationSamples()
        if self.quantize in INTEGER_OPS:
            calibration = CalibrationSamples(hashlib.sha256(pickle.dumps(self.samples)).digest(), lambda: self.samples)
        settings = CaseSettings(
            quantize=self.quantize,
            calibration=calibration,
            mlir_quantizer=attributes.pop("experimental_new_quantizer", untracked(options)["mlir_quantizer"]),
            allow_flex=untracked(options)["run_with_flex"],
            attributes=tuple((name, _frozen(value)) for name, value in attributes.items()),
            public_api=bool(self.declared.saved_model),
        )
        return shared_converter().convert(self.directory, settings)

    def _checks(self, calls: list[ExampleCall]) -> Checks:
        declared, tolerance = self.declared, self.declared.tolerance
        if not declared.kernels:
            raise ValueError("kernels must name at least one op, or be FOLDED")
        if declared.random:
            rule = "distribution_by_row" if declared.random == "rows" else "distribution"
        elif tolerance:
            rule = "explicit"
        elif self.quantize:
            rule = "quantized"
        else:
            rule = "elementwise" if declared.elementwise else "strict"
        return Checks(
            rule=rule,
            rtol=tolerance.rtol if tolerance else 0.0,
            atol=tolerance.atol if tolerance else 0.0,
            quantize=self.quantize,
            spans={name: _span(calls, name) for name in calls[0].outputs} if rule == "quantized" else {},
            kernels=[] if declared.kernels == FOLDED else _names(declared.kernels),
            absent=_names(declared.absent),
            custom_ops=_names(declared.custom_ops),
            output_dtypes=output_dtypes(calls),
        )


def _initialize(session: Any) -> Any:
    """Initializes the graph's variables and tables, and returns the table initializer op, or None if there is none."""
    if variables := tf.compat.v1.global_variables():
        session.run([variable.initializer for variable in variables])
    if not session.graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS):
        return None
    init_op = tf.compat.v1.tables_initializer()
    session.run(init_op)
    return init_op


def _span(calls: list[ExampleCall], name: str) -> float:
    """Returns the width of an output's range over all calls. The range includes zero, as a quantized one does."""
    values = np.concatenate([call.outputs[name].ravel() for call in calls])
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else np.zeros(1)
    return float(finite.max(initial=0)) - float(finite.min(initial=0))


def _names(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | set) else value


def dtype_of(spec: Input) -> Any:
    if spec.dtype is not None:
        return tf.as_dtype(spec.dtype)
    if spec.values is None or callable(spec.values):
        return tf.float32
    found = np.asarray(spec.values).dtype
    if found.kind in "OSU":
        return tf.string
    return tf.as_dtype(found) if hasattr(spec.values, "dtype") else _PLAIN_NUMBERS.get(found.kind, tf.bool)


def shape_of(spec: Input, call: int = 0) -> tuple[int, ...]:
    """Returns the input's shape in the call with that index."""
    if call and spec.resized is not None:
        return tuple(spec.resized)
    if spec.shape is None and (spec.values is None or callable(spec.values)):
        raise ValueError("an Input needs a shape, or an array of values")
    return np.shape(spec.values) if spec.shape is None else tuple(spec.shape)


def graph_shape(spec: Input) -> list[int | None]:
    """Returns the input's shape as the graph declares it, with None for each dynamic axis."""
    first, later = shape_of(spec), shape_of(spec, 1)
    axes = range(len(first)) if spec.dynamic is True else spec.dynamic or ()
    dynamic = {axis % len(first) for axis in axes}
    return [None if axis in dynamic or size != later[axis] else size for axis, size in enumerate(first)]


def draw(spec: Input, rng: np.random.RandomState, call: int = 0) -> np.ndarray:
    """Generates the input's values for the call with that index."""
    dtype, shape = dtype_of(spec), shape_of(spec, call)
    if spec.state:
        return np.zeros(shape, dtype.as_numpy_dtype)
    if callable(spec.values):
        return as_array(spec.values(rng, shape), dtype).reshape(shape)
    if spec.values is not None:
        return np.resize(as_array(spec.values, dtype), shape)
    values: Any
    if dtype == tf.string:
        values = ["".join(rng.choice(list(string.ascii_letters), rng.randint(7))) for _ in range(math.prod(shape))]
    elif dtype.is_bool:
        values = rng.randint(2, size=shape)
    elif dtype.is_integer:
        values = _integers(spec, dtype, rng, shape)
    elif dtype.is_complex:
        values = _reals(spec, rng, shape) + 1j * _reals(spec, rng, shape)
    else:
        values = _reals(spec, rng, shape)
    return as_array(values, dtype).reshape(shape)


def _integers(spec: Input, dtype: Any, rng: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    low, high = map(int, spec.range or (max(_INTEGER_RANGE[0], dtype.min), _INTEGER_RANGE[1]))
    if low < dtype.min or high > dtype.max:
        raise ValueError(f"the range {spec.range} does not fit in {dtype.name}")
    wide = np.uint64 if dtype.is_unsigned else np.int64
    return draw_integers(rng, shape, low, high, wide, spec.nonzero, spec.distinct)


def _reals(spec: Input, rng: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    """Generates random floats for an input."""
    draw_all = functools.partial(draw_reals, rng, shape, *(spec.range or _FLOAT_RANGE), spec.nonzero)
    # Generated even if unused: skipping this would shift the random stream and change every archive.
    distinct = draw_all(distinct=True)
    return distinct if spec.distinct else draw_all()


def snap_to_int8(samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Rounds the samples of one input to the int8 levels that calibration on all of those samples gives."""
    low = min(float(sample.min(initial=0)) for sample in samples)
    high = max(float(sample.max(initial=0)) for sample in samples)
    if not 0 < high - low < math.inf:
        return list(samples)
    step = (high - low) / 255
    lowest = round(low / step)
    return [np.asarray(np.clip(np.round(sample / step), lowest, lowest + 255) * step, np.float32) for sample in samples]


def one_op_model(builtin: Builtin, operands: Mapping[str, Input | None], stored: Tensors, call: ExampleCall) -> bytes:
    """Builds a TFLite model that consists of one builtin op, without the converter.

    `stored` has the values of the constants and state tensors. `call` gives the other tensors their types and shapes.
    """
    arrays = {**call.inputs, **stored, **call.outputs}
    indices = {name: index for index, name in enumerate(arrays)}
    buffers, tensors = [], []
    for name, array in arrays.items():
        spec = operands.get(name)
        tensor = table("Tensor", name=name, shape=list(array.shape), hasRank=True, isVariable=bool(spec and spec.state))
        tensor.type = getattr(schema.TensorType, dtype_name(array).upper())
        if spec and spec.constant:
            content = pack_strings(array) if dtype_name(array) == "string" else array.tobytes()
            buffers.append(np.frombuffer(content, np.uint8))
            tensor.buffer = len(buffers)
        tensors.append(tensor)

    inputs, outputs = ([indices[name] for name in side] for side in (call.inputs, call.outputs))
    operator = table("Operator", inputs=[indices.get(name, _OMITTED_OPERAND) for name in operands], outputs=outputs)
    _set_options(operator, builtin)
    number = _member(schema.BuiltinOperator, builtin.name, "builtin op")
    named_inputs, named_outputs = ({name: indices[name] for name in side} for side in (call.inputs, call.outputs))
    graph: Any = {"name": "main", "tensors": tensors, "inputs": inputs, "outputs": outputs, "operators": [operator]}
    return single_opcode_model(
        number,
        builtin.version,
        buffers=buffers,
        signature=signature_def(DEFAULT_SIGNATURE, named_inputs, named_outputs),
        **graph,
    )


def _set_options(operator: Any, builtin: Builtin) -> None:
    if builtin.options_table is None:
        return
    # The schema's first union of options is full, and newer ops are in a second.
    union = "2" if hasattr(schema.BuiltinOptions2, builtin.options_table) else ""
    kind = _member(getattr(schema, f"BuiltinOptions{union}"), builtin.options_table, "table of options")
    for name in builtin.fields:
        _member(table(builtin.options_table), name, f"field of {builtin.options_table}")
    setattr(operator, f"builtinOptions{union}Type", kind)
    setattr(operator, f"builtinOptions{union}", table(builtin.options_table, **builtin.fields))


def _member(owner: Any, name: str, role: str) -> Any:
    if name not in vars(owner):
        raise RequestError(f"Builtin: {name!r} is not a {role}. {nearest(name, vars(owner))}")
    return vars(owner)[name]
