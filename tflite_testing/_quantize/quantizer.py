"""Quantizes a float TFLite model with ai-edge-quantizer, inside a worker."""

import contextlib
import copy
import functools
import io
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import MASK_MAGNITUDE
from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE, first_errors
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import INTEGER_OPS, ConversionOptions
from tflite_testing._quantize.float_layers import FloatLayers, computes_in_float, drop_unused_op_codes
from tflite_testing._quantize.recipes import NO_QUANTIZE, Rules, interface_rules, quantizer_module, recipe_manager
from tflite_testing._quantize.repairs import (
    rules_for_odd_widths,
    wider_weight_ranges,
    with_positive_block_scales,
    with_scalar_ranges,
    with_separate_outputs,
    without_separators,
)
from tflite_testing._tflite.dataflow import PASSING_OPS, Dataflow
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, schema
from tflite_testing._tflite.layer_names import FusedLayers
from tflite_testing._tflite.macs import op_options
from tflite_testing._tflite.writing import add_op_code, editable, pack, signature_def, table

_CARRYING_OPS = (*PASSING_OPS, "ADD", "SUB", "MUL")
_MASKED_OPS = ("SOFTMAX", "LOG_SOFTMAX", "REDUCE_MAX")


def with_signatures(float_model: bytes) -> bytes:
    """Adds a signature to a model that has none, since the quantizer needs one and renames the tensors."""
    model = Flatbuffer.read(float_model)
    if model.has_signatures:
        return float_model
    tables = editable(model)
    tables.signatureDefs = [signature_def(key, entry.inputs, entry.outputs) for key, entry in model.entries.items()]
    return pack(tables)


def quantize(
    model: Flatbuffer, rules: Rules, options: ConversionOptions, data: CalibrationData, fused: FusedLayers
) -> tuple[bytes, bool]:
    """Quantizes a float model that has signatures, and returns the result and whether it was calibrated."""
    float_layers = FloatLayers(model, options.float_layers, fused)
    # A later rule wins.
    rules = [*rules, *_float_rules(float_layers.tensor_names()), *interface_rules(options)]
    if options.calibrates:
        rules += _float_rules([*_tensors_in_control_flow(model), *_masked_tensors(model)])
    manager = recipe_manager(rules)

    def quantizes(operation: str, name: str) -> bool:
        return manager.get_quantization_configs(operation, f"{name};")[0] != NO_QUANTIZE

    model = _with_embedding_lookups(
        model, lambda name: quantizes("EMBEDDING_LOOKUP", name) and not quantizes("GATHER", name)
    )
    rules += rules_for_odd_widths(model, rules)
    if manager.need_calibration() and not quantizes("OUTPUT", ""):
        model = with_separate_outputs(model)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bars would put timings into the build log.
            quantizer = quantizer_module("quantizer").Quantizer(bytes(model.content), rules)
            ranges = _calibrate(model, rules, data) if quantizer.need_calibration else None
            run = functools.partial(quantizer.quantize, enable_progress_bar=False, enable_progress_report=False)
            quantized = bytes(run(copy.deepcopy(ranges)).quantized_model)
            if ranges and (wider := wider_weight_ranges(model, Flatbuffer.read(quantized))):
                quantized = bytes(run(ranges | wider).quantized_model)
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # The quantizer raises many exception types.
        data.require_valid_samples(model)
        said = first_errors(str(error))
        alternative = "another recipe" if options.recipe else "another --quantization"
        message = f"ai-edge-quantizer failed: {said}\nTry {alternative}, or --float_layers."
        raise ConversionFailed(message, f"{type(error).__name__}: {error}", said=said) from None
    quantized = without_separators(with_positive_block_scales(quantized))
    float_layers.require_in_float(quantized)
    if options.calibrates:
        _require_integers(Flatbuffer.read(quantized), options)
    return quantized, ranges is not None


def require_builtin_ops(model: Flatbuffer) -> None:
    """Raises ConversionFailed if the model has Flex ops, which the calibrator cannot run."""
    if flex_ops := model.flex_ops():
        raise ConversionFailed(
            f"The model needs Flex ops ({', '.join(flex_ops)}), which the calibrator cannot run. {CALIBRATION_ADVICE}"
        )


def _float_rules(tensors: list[str]) -> Rules:
    """Returns the rules that keep in float the ops that produce the named tensors."""
    regex = f"(^|;)({'|'.join(map(re.escape, tensors))});"
    return [{"regex": regex, "operation": "*", "algorithm_key": NO_QUANTIZE}] if tensors else []


def _tensors_in_control_flow(model: Flatbuffer) -> list[str]:
    """Returns the names of the tensors inside loops and branches, which the quantizer cannot calibrate."""
    options = (vars(op_options(model, op)) for op in model.all_ops() if op.code.name in ("WHILE", "IF", "CALL_ONCE"))
    subgraphs = {index for fields in options for name, index in fields.items() if name.endswith("SubgraphIndex")}
    return [tensor.name for subgraph in sorted(subgraphs) for tensor in model.tensors(subgraph) if tensor.name]


def _masked_tensors(model: Flatbuffer) -> list[str]:
    """Returns the names of the tensors from a mask such as -1e9 or -inf up to the softmax or maximum that it is for.

    A scale that covers the mask rounds all other values to one step, or is infinite.
    """
    flow, names = Dataflow(model), set[str]()
    for op in (op for op in model.all_ops() if op.code.name in _CARRYING_OPS):
        constants = (flow.constant(op, position) for position in range(len(op.inputs)))
        floats = (values for values in constants if values is not None and values.dtype.kind == "f")
        if any(np.abs(values).max(initial=0) >= MASK_MAGNITUDE for values in floats):
            reads = flow.downstream([(op.subgraph, op.outputs[0])], lambda read: read.op.code.name in _CARRYING_OPS)
            ops = [op, *(read.op for read in reads)]
            if any(later.code.name in _MASKED_OPS for later in ops):
                names.update(tensor.name for later in ops for tensor in model.tensors_of(later, later.outputs))
    return sorted(names - {""})


def _require_integers(model: Flatbuffer, options: ConversionOptions) -> None:
    """Raises ConversionFailed if the model has a float op or an input or output type that `options` forbids.

    The quantizer itself reports neither.
    """
    names = sorted({op.code.name for op in model.all_ops() if computes_in_float(model, op)})
    if names and not options.float_layers and set(options.target_ops) <= set(INTEGER_OPS.values()):
        raise ConversionFailed(
            f"ai-edge-quantizer cannot quantize {', '.join(names)} to {options.quantization}, and --target_ops allows "
            f"no float op. To keep those ops in float, give --quantization={options.quantization} instead."
        )
    for signature in model.signatures().values():
        for specs, wanted in ((signature.inputs, options.input_type), (signature.outputs, options.output_type)):
            for spec in specs.values():
                if (spec.quantization or spec.dtype == "float32") and spec.dtype != wanted:
                    raise ConversionFailed(
                        f"ai-edge-quantizer made {spec.name} {spec.dtype}, but {wanted} was requested. "
                        "Try another --inference_input_type or --inference_output_type."
                    )


def _calibrate(model: Flatbuffer, rules: Rules, data: CalibrationData) -> Any:
    """Runs the representative dataset, and returns each tensor's range and other statistics that the rules need."""
    require_builtin_ops(model)
    print(CALIBRATING)
    manager = recipe_manager(rules)

    def statistics(ops: Any, **settings: Any) -> dict[str, dict[str, Any]]:
        calibrator = quantizer_module("calibrator").Calibrator(bytes(model.content), num_threads=1, **settings)
        for key, sample in data.model_samples(model):
            calibrator.calibrate({key: [sample]}, ops)
        return calibrator.get_model_qsvs()

    # By default the quantizer averages the samples' ranges, which clips about half of them.
    ranges = statistics(manager, qsv_update_func=quantizer_module("utils.qsv_utils").min_max_update)
    # Only the first op at a tensor records statistics, so an algorithm that needs more gets a pass over its own ops.
    for algorithm in filter(_needs_more_than_ranges, dict.fromkeys(rule["algorithm_key"] for rule in rules)):
        for name, collected in statistics(_restricted_to(algorithm, manager)).items():
            ranges[name] = collected | ranges[name]
    # The quantizer takes no ranges at all for a missed calibration, though a model may have no activation to quantize.
    return with_scalar_ranges(model, ranges) or {"": {}}


def _needs_more_than_ranges(algorithm: str) -> bool:
    """Returns whether a quantization algorithm collects statistics besides ranges, as GPTQ does with its Hessians."""
    algorithms = quantizer_module("algorithm_manager")
    averaging = quantizer_module("utils.qsv_utils").moving_average_update
    ops = algorithms.get_supported_ops(algorithm) if algorithm != NO_QUANTIZE else ()
    return any(algorithms.get_update_qsv_func(algorithm, op) is not averaging for op in ops)


def _restricted_to(algorithm: str, manager: Any) -> Any:
    """Returns a recipe manager that quantizes only the ops that `manager` assigns to `algorithm`."""

    def configs(operation: str, scope: str) -> tuple[str, Any]:
        chosen, config = manager.get_quantization_configs(operation, scope)
        return chosen if chosen == algorithm else NO_QUANTIZE, config

    return SimpleNamespace(get_quantization_configs=configs)


def _with_embedding_lookups(model: Flatbuffer, is_wanted: Callable[[str], bool]) -> Flatbuffer:
    """Rewrites each GATHER of table rows as an EMBEDDING_LOOKUP, if `is_wanted` accepts its output's name.

    Only that op lets the quantizer give each row of the table its own scale.
    """
    gathers = [op for op in model.all_ops() if _gathers_table_rows(model, op)]
    gathers = [op for op in gathers if is_wanted(model.tensor(op.subgraph, op.outputs[0]).name)]
    if not gathers:
        return model
    tables = editable(model)
    for op in reversed(gathers):
        tables.subgraphs[op.subgraph].operators[op.index : op.index + 1] = list(_lookup_operators(model, tables, op))
    drop_unused_op_codes(tables)
    return Flatbuffer.read(pack(tables))


def _gathers_table_rows(model: Flatbuffer, op: Op) -> bool:
    if op.code.name != "GATHER":
        return False
    (rows, indices), options = model.tensors_of(op, op.inputs), op_options(model, op)
    is_table = rows.dtype == "float32" and len(rows.stored_shape) == 2 and len(model.data(rows.buffer)) > 0
    return is_table and indices.dtype == "int32" and options.axis == options.batchDims == 0


def _lookup_operators(model: Flatbuffer, tables: Any, op: Op) -> Iterator[Any]:
    """Yields the operators that replace one GATHER. EMBEDDING_LOOKUP takes flat indices, so RESHAPEs surround it."""
    tensors, int32 = tables.subgraphs[op.subgraph].tensors, schema.TensorType.INT32
    rows, indices, result = model.tensors_of(op, op.inputs + op.outputs)
    width, count = rows.stored_shape[1], indices.stored_size

    def tensor(role: str, shape: list[int], **fields: Any) -> int:
        tensors.append(table("Tensor", name=f"{result.name};{role}", shape=shape, **{"type": int32, **fields}))
        return len(tensors) - 1

    def constant(role: str, values: list[int]) -> int:
        tables.buffers.append(table("Buffer", data=np.array(values, "<i4").view(np.uint8)))
        return tensor(role, [len(values)], buffer=len(tables.buffers) - 1)

    def operator(name: str, inputs: list[int], output: int, options: str = "", **fields: Any) -> Any:
        new_op = table("Operator", opcodeIndex=add_op_code(tables, name), inputs=inputs, outputs=[output])
        if options:
            new_op.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            new_op.builtinOptions = table(options, **fields)
        return new_op

    sizes = [-1 if size is None else size for size in indices.shape]
    length = -1 if -1 in sizes else count
    flat = tensor("indices", [count], shapeSignature=[length])
    looked_up = tensor("rows", [count, width], shapeSignature=[length, width], type=schema.TensorType.FLOAT32)
    yield operator("RESHAPE", [indices.index, constant("flat", [-1])], flat)
    yield operator("EMBEDDING_LOOKUP", [flat, rows.index], looked_up)
    if sizes and sizes.count(-1) <= 1:  # An unknown rank is stored as an empty shape.
        shape = constant("shape", [*sizes, width])
    else:
        outer, shape = tensor("outer", [len(sizes)]), tensor("shape", [len(sizes) + 1])
        yield operator("SHAPE", [indices.index], outer, "ShapeOptions", outType=int32)
        yield operator("CONCATENATION", [outer, constant("width", [width])], shape, "ConcatenationOptions")
    yield operator("RESHAPE", [looked_up, shape], result.index)
