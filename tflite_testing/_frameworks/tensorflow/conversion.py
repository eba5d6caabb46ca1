"""Runs TensorFlow's converter on a source, with its own quantizer if the options ask for one.

Sets up one of TensorFlow's converters from options and a mode. Model tests and op tests share this.

Settles on one order for what the converter writes in another order in each process.

The float form of a source that was trained with quantization. Imports TensorFlow.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from flatbuffers import flexbuffers

from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._frameworks.tensorflow import selection
from tflite_testing._frameworks.tensorflow.converter_errors import quote, summarize
from tflite_testing._frameworks.tensorflow.graph_walk import FAKE_QUANT_PREFIXES, needed_nodes, node_name, source_layers
from tflite_testing._frameworks.tensorflow.private.converter import (
    calibrate,
    graph_converter,
    keep_tensor_lists,
    saved_model_converter,
    split_quantization,
)
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import Endpoint, RunnableGraph, import_graph, new_session
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import INTEGER_OPS, ConversionOptions, StatedRanges
from tflite_testing._options.table import SourceOptions
from tflite_testing._quantize.float_layers import FloatLayers
from tflite_testing._quantize.quantizer import require_builtin_ops
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack, signature_def

T = TypeVar("T")

_TENSOR_LISTS_NOT_LOWERED = "Lowering tensor list ops is failed"


def configure(converter: Any, options: ConversionOptions, dataset: Callable[[], Iterable[Any]] = tuple) -> None:
    """Applies `options.under_mode()` to a converter of either API. `dataset` gives samples to calibrate on."""
    options = options.under_mode()
    op_sets = {*options.target_ops, *([INTEGER_OPS["int16x8"]] if options.quantization == "int16x8" else [])}
    converter.target_spec.supported_ops = {tf.lite.OpsSet(name) for name in op_sets}
    converter.target_spec.experimental_select_user_tf_ops = list(options.select_user_tf_ops)
    converter.allow_custom_ops = options.allow_custom_ops
    converter.experimental_new_quantizer = options.mlir_quantizer
    if options.quantization:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if options.quantization == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if options.calibrates:
        converter.representative_dataset = dataset
        converter.inference_input_type = tf.as_dtype(options.input_type)
        converter.inference_output_type = tf.as_dtype(options.output_type)


def retrying_tensor_lists(converter: Any, convert: Callable[[], T]) -> T:
    """Converts. Where Flex ops are allowed, tensor lists that have no builtin form are left to them."""
    try:
        return convert()
    except Exception as error:
        flex = tf.lite.OpsSet.SELECT_TF_OPS in converter.target_spec.supported_ops
        if not flex or _TENSOR_LISTS_NOT_LOWERED not in str(error):
            raise
    keep_tensor_lists(converter)
    return convert()


def with_sorted_attributes(model: bytes) -> bytes:
    """Of the NodeDef that each Flex op holds."""
    if b"Flex" not in model:
        return bytes(model)
    content = bytearray(model)
    flatbuffer = Flatbuffer(content)
    for op in flatbuffer.all_ops():
        if op.code.is_flex:
            view = flatbuffer.root.Subgraphs(op.subgraph).Operators(op.index).CustomOptionsAsNumpy()
            written = flexbuffers.GetRoot(view.tobytes()).AsVector[1].AsStringBytes
            ordered = tf.compat.v1.NodeDef.FromString(bytes(written)).SerializeToString(deterministic=True)
            if len(ordered) == len(written):
                view.data[:] = view.tobytes().replace(written, ordered)
    return bytes(content)


def with_ordered_dequantize_ops(model: bytes) -> bytes:
    """Those by which the MLIR quantizer dequantizes the outputs of one op."""
    flatbuffer = Flatbuffer.read(model)
    if all(len(op.outputs) < 2 for op in flatbuffer.all_ops()):
        return model
    tables = editable(flatbuffer)
    for number, graph in enumerate(tables.subgraphs):
        moves: dict[int, int] = {}
        operators, graph.operators = graph.operators or [], []
        for name, run in itertools.groupby(operators, key=lambda op: flatbuffer.op_codes[op.opcodeIndex].name):
            ops = list(run)
            if name == "DEQUANTIZE":
                places = [int(op.outputs[0]) for op in ops]
                ops.sort(key=lambda op: op.inputs[0])
                moves.update(zip((int(op.outputs[0]) for op in ops), places, strict=True))
            graph.operators += ops
        _move_tensors(graph, [entry for entry in tables.signatureDefs or () if entry.subgraphIndex == number], moves)
    return pack(tables)


def _move_tensors(graph: Any, signatures: list[Any], moves: dict[int, int]) -> None:
    """The tensors are results, so their buffers are empty, and stay with their places."""
    moved = [(new, graph.tensors[old], graph.tensors[new].buffer) for old, new in moves.items()]
    for place, tensor, buffer in moved:
        graph.tensors[place], tensor.buffer = tensor, buffer
    for user in (graph, *graph.operators):
        user.inputs, user.outputs = (
            side if side is None else [moves.get(int(index), int(index)) for index in side]
            for side in (user.inputs, user.outputs)
        )
    for output in (output for signature in signatures for output in signature.outputs):
        output.tensorIndex = moves.get(output.tensorIndex, output.tensorIndex)


def without_fake_quant(frozen: Any, endpoint: Endpoint) -> Any:
    """Its weights become the values that they are rounded to, and its activations are no longer rounded."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.CopyFrom(frozen)
    nodes = [node for node in graph_def.node if node.op.startswith(FAKE_QUANT_PREFIXES)]
    inputs = set(map(node_name, endpoint.inputs.values()))
    constant = [
        f"{node.name}:0" for node in nodes if inputs.isdisjoint(one.name for one in needed_nodes(frozen, [node.name]))
    ]
    with new_session(import_graph(frozen)) as session:
        weights = session.run({name: name for name in constant})
    for node in nodes:
        node.ClearField("attr")
        if (weight := weights.get(f"{node.name}:0")) is None:
            # Unlike an Identity it keeps the ops on either side from being folded together, as the rounding does.
            node.op, node.attr["T"].type = "Maximum", tf.float32.as_datatype_enum
            node.input[:] = [node.input[0]] * 2
        else:
            node.op, node.attr["dtype"].type = "Const", tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(weight))
            del node.input[:]
    return graph_def


@dataclass(frozen=True)
class CalibratedQuantization:
    """Takes the place of the converter's own steps after its float model. `cache` holds the latest calibration."""

    source: RunnableGraph
    options: ConversionOptions
    data: CalibrationData
    cache: dict[bytes, bytes]

    def __call__(self, float_model: bytes, quantize: Callable[[bytes, list[str]], bytes]) -> bytes:
        flatbuffer, entries = Flatbuffer.read(float_model), self.options.float_layers
        require_builtin_ops(flatbuffer)
        fused = source_layers(self.source, flatbuffer) if entries and self.data.runner else {}
        float_layers = FloatLayers(flatbuffer, entries, fused)
        print(CALIBRATING)
        try:
            model = float_layers.quantize_others(self._calibrated(float_model), quantize)
        except (RuntimeError, ValueError) as error:
            self.data.require_valid_samples()
            message = f"Calibrating and quantizing failed: {summarize(str(error))}\n{CALIBRATION_ADVICE}"
            raise ConversionFailed(message, str(error), said=quote(str(error))) from None
        # Here, and not afterwards, since the converter goes on to store a hash of the model.
        return with_ordered_dequantize_ops(bytes(model)) if self.options.mlir_quantizer else model

    def _calibrated(self, float_model: bytes) -> bytes:
        digest = hashlib.sha256(float_model).digest() + ascii(self.data.options).encode()
        if digest not in self.cache:
            self.cache.clear()
            self.cache[digest] = calibrate(float_model, self._dataset)
        return self.cache[digest]

    def _dataset(self) -> Iterator[Any]:
        for key, sample in self.data.samples():
            by_position = [sample[name] for name in self.source.endpoints[key].inputs]
            yield (key, sample) if self.source.is_saved_model else by_position


def convert(
    source: RunnableGraph,
    request: SourceOptions,
    options: ConversionOptions,
    steps: CalibratedQuantization | None = None,
) -> bytes:
    """Raises ConversionFailed, or RequestError if the source itself is at fault."""
    try:
        with forward_compatibility(options.mode.forward_compatible):
            converter = _make_converter(source, request, options)
            configure(converter, options)
            if steps:
                split_quantization(converter, steps)
            model = with_sorted_attributes(retrying_tensor_lists(converter, converter.convert))
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # TensorFlow raises many types.
        if not source.unknown_ops():
            source.session()  # Weights that cannot be read are the request's fault, and this says so.
        log = f"{type(error).__name__}: {error}"
        raise ConversionFailed(summarize(str(error)), log, said=quote(str(error))) from None
    return _with_source_names(model, source)


def _make_converter(source: RunnableGraph, request: SourceOptions, options: ConversionOptions) -> Any:
    unrounded = options.for_audit and len(source.endpoints) == 1 and source.traits(*source.endpoints).rounds
    if source.is_saved_model and not options.stated_ranges and not unrounded:
        return saved_model_converter(*source.write_saved_model(), list(source.endpoints))
    if len(source.endpoints) > 1:
        raise RequestError(
            "A quantized inference_type converts one signature. Name one of "
            f"{', '.join(source.endpoints)} in signatures, or use --quantization=int8."
        )
    ((key, endpoint),) = source.endpoints.items()
    graph_def = source.graph_to_convert(key)
    converter = _graph_converter(source, without_fake_quant(graph_def, endpoint) if unrounded else graph_def, endpoint)
    if options.stated_ranges:
        _state_ranges(converter, options.stated_ranges, endpoint, request)
        converter.inference_input_type = tf.as_dtype(options.input_type)
    return converter


def _with_source_names(model: bytes, source: RunnableGraph) -> bytes:
    """Adds a signature to a model without one, if its tensors' names differ from the source's."""
    flatbuffer = Flatbuffer.read(model)
    if flatbuffer.has_signatures:
        return model
    ((key, endpoint),) = source.endpoints.items()
    entry = flatbuffer.entries.get(key)
    if entry and (list(entry.inputs), list(entry.outputs)) == (list(endpoint.inputs), list(endpoint.outputs)):
        return model
    tables = editable(flatbuffer)
    graph = tables.subgraphs[0]
    inputs, outputs = (
        dict(zip(names, () if indices is None else indices, strict=True))
        for names, indices in ((endpoint.inputs, graph.inputs), (endpoint.outputs, graph.outputs))
    )
    tables.signatureDefs = [signature_def(key, inputs, outputs)]
    return pack(tables)


def _graph_converter(source: RunnableGraph, graph_def: Any, endpoint: Endpoint) -> Any:
    shapes = {name: spec.shape for name, spec in endpoint.signature.inputs.items()}
    if unknown := source.unknown_ops():
        if None in shapes.values():
            raise RequestError(f"TensorFlow has no op {', '.join(unknown)}, so input_layer_shape is needed.")
        arrays = [(name, [-1 if size is None else size for size in shape or ()]) for name, shape in shapes.items()]
        return graph_converter(graph_def, None, None, arrays, list(endpoint.outputs))
    inputs = [source.graph.get_tensor_by_name(tensor) for tensor in endpoint.inputs.values()]
    for tensor, shape in zip(inputs, shapes.values(), strict=True):
        tensor.set_shape(shape)
    outputs = [source.graph.get_tensor_by_name(tensor) for tensor in endpoint.outputs.values()]
    return graph_converter(graph_def, inputs, outputs)


def _state_ranges(converter: Any, ranges: StatedRanges, endpoint: Endpoint, request: SourceOptions) -> None:
    names = selection.ordered_inputs(endpoint.signature, request)
    if len(ranges.input_stats) != len(names) or (len(names) > 1 and len(request.inputs()) < len(names)):
        raise RequestError(
            f"--mean_values and --std_dev_values have {len(ranges.input_stats)} each, and the model's inputs are "
            f"{', '.join(names)}. Give one value for each, in the order in which input_layer names them."
        )
    tensors = [endpoint.inputs[name].removesuffix(":0") for name in names]
    converter.inference_type = tf.as_dtype(ranges.inference_type)
    converter.quantized_input_stats = dict(zip(tensors, ranges.input_stats, strict=True))
    converter.default_ranges_stats = ranges.default_range
