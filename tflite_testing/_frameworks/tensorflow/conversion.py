"""Runs TensorFlow's converter on a source, and its quantizer if the options ask for quantization.

Model tests and op tests share `configure`. The converter writes Flex attributes and DEQUANTIZE ops in a different order
in each process, so this module sorts them: the same request must give the same bytes.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from flatbuffers import flexbuffers

from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._frameworks import selection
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
    """Sets a TensorFlow 1 or 2 converter's attributes from the options and their conversion mode.

    `dataset` is the representative dataset, which is used only if the options call for calibration.
    """
    options = options.with_mode_applied()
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
    """Calls `convert`, and retries with TensorList ops as Flex ops if lowering them fails and Flex is allowed."""
    try:
        return convert()
    except Exception as error:
        allows_flex = tf.lite.OpsSet.SELECT_TF_OPS in converter.target_spec.supported_ops
        if not allows_flex or _TENSOR_LISTS_NOT_LOWERED not in str(error):
            raise
    keep_tensor_lists(converter)
    return convert()


@dataclass(frozen=True)
class CalibratedQuantization:
    """Calibrates and quantizes the converter's float model, in place of the converter's own steps.

    That lets it leave some layers in float, and reuse the latest calibration from `cache`. TensorFlow's calibrator
    cannot run Flex ops, and crashes on a Keras LSTM.
    """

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
            self.data.require_valid_samples(flatbuffer)
            message = f"Calibrating and quantizing failed: {summarize(str(error))}\n{CALIBRATION_ADVICE}"
            raise ConversionFailed(message, str(error), said=quote(str(error))) from None
        # Sorting after the conversion would be too late, since the converter next stores a hash of the model.
        return with_ordered_dequantize_ops(bytes(model)) if self.options.mlir_quantizer else model

    def _calibrated(self, float_model: bytes) -> bytes:
        """Returns the float model with its calibrated ranges, from the cache if the model and data are unchanged."""
        digest = hashlib.sha256(float_model).digest() + ascii(self.data.options).encode()
        if digest not in self.cache:
            self.cache.clear()
            self.cache[digest] = calibrate(float_model, lambda: self._dataset(Flatbuffer.read(float_model)))
        return self.cache[digest]

    def _dataset(self, float_model: Flatbuffer) -> Iterator[Any]:
        for key, sample in self.data.samples(float_model):
            by_position = [sample[name] for name in self.source.endpoints[key].inputs]
            yield (key, sample) if self.source.is_saved_model else by_position


def convert(
    source: RunnableGraph,
    source_options: SourceOptions,
    options: ConversionOptions,
    steps: CalibratedQuantization | None = None,
) -> bytes:
    """Converts a source to a TFLite model. `steps` replaces the converter's calibration and quantization.

    Raises ConversionFailed if the converter fails, and RequestError if the source itself is unusable.
    """
    try:
        with forward_compatibility(options.mode.forward_compatible):
            converter = _make_converter(source, source_options, options)
            configure(converter, options)
            if steps:
                split_quantization(converter, steps)
            model = with_sorted_attributes(retrying_tensor_lists(converter, converter.convert))
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # TensorFlow raises many types.
        if not source.unknown_ops():
            source.session()  # Raises RequestError if the cause is that the weights cannot be read.
        log = f"{type(error).__name__}: {error}"
        raise ConversionFailed(summarize(str(error)), log, said=quote(str(error))) from None
    return _with_source_names(model, source)


def _make_converter(source: RunnableGraph, source_options: SourceOptions, options: ConversionOptions) -> Any:
    """Returns the SavedModel converter where it can be used, and otherwise the GraphDef converter.

    Stated ranges and removing FakeQuant nodes both need a frozen GraphDef, which holds only one signature.
    """
    drops_fake_quant = options.for_audit and len(source.endpoints) == 1 and source.traits(*source.endpoints).rounds
    if source.is_saved_model and not options.stated_ranges and not drops_fake_quant:
        return saved_model_converter(*source.write_saved_model(), list(source.endpoints))
    if len(source.endpoints) > 1:
        raise RequestError(
            "A quantized inference_type can convert only one signature. Name one of "
            f"{', '.join(source.endpoints)} in signatures, or use --quantization=int8."
        )
    ((key, endpoint),) = source.endpoints.items()
    graph_def = source.graph_to_convert(key)
    if drops_fake_quant:
        graph_def = without_fake_quant(graph_def, endpoint)
    converter = _graph_converter(source, graph_def, endpoint)
    if options.stated_ranges:
        _set_stated_ranges(converter, options.stated_ranges, endpoint, source_options)
        converter.inference_input_type = tf.as_dtype(options.input_type)
    return converter


def _with_source_names(model: bytes, source: RunnableGraph) -> bytes:
    """Returns the model with a signature added, if it has none and its tensor names differ from the source's."""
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
    """Returns TensorFlow 1's converter for a GraphDef, which may contain ops that TensorFlow does not know."""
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


def _set_stated_ranges(converter: Any, ranges: StatedRanges, endpoint: Endpoint, source_options: SourceOptions) -> None:
    """Sets up TensorFlow 1's quantization, which takes ranges that the user states instead of calibrating.

    An input's real value is (quantized value - mean) / std_dev. The other tensors take their ranges from FakeQuant
    nodes, or else from the default range.
    """
    names = selection.ordered_inputs(endpoint.signature, source_options)
    if len(ranges.input_stats) != len(names) or (len(names) > 1 and len(source_options.inputs()) < len(names)):
        raise RequestError(
            f"--mean_values and --std_dev_values have {len(ranges.input_stats)} each, and the model's inputs are "
            f"{', '.join(names)}. Give one value for each input, in the order in which input_layer names them."
        )
    tensors = [endpoint.inputs[name].removesuffix(":0") for name in names]
    converter.inference_type = tf.as_dtype(ranges.inference_type)
    converter.quantized_input_stats = dict(zip(tensors, ranges.input_stats, strict=True))
    converter.default_ranges_stats = ranges.default_range


def with_sorted_attributes(model: bytes) -> bytes:
    """Returns the model with the attributes of each Flex op's NodeDef in a deterministic order."""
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
    """Returns the model with each run of consecutive DEQUANTIZE ops sorted by input tensor.

    The MLIR quantizer dequantizes the outputs of a multi-output op in a different order in each process.
    """
    flatbuffer = Flatbuffer.read(model)
    if all(len(op.outputs) < 2 for op in flatbuffer.all_ops()):
        return model
    tables = editable(flatbuffer)
    for number, graph in enumerate(tables.subgraphs):
        moves: dict[int, int] = {}
        operators, graph.operators = graph.operators or [], []
        for name, consecutive in itertools.groupby(operators, key=lambda op: flatbuffer.op_codes[op.opcodeIndex].name):
            ops = list(consecutive)
            if name == "DEQUANTIZE":
                old_outputs = [int(op.outputs[0]) for op in ops]
                ops.sort(key=lambda op: op.inputs[0])
                moves.update(zip((int(op.outputs[0]) for op in ops), old_outputs, strict=True))
            graph.operators += ops
        _move_tensors(graph, [entry for entry in tables.signatureDefs or () if entry.subgraphIndex == number], moves)
    return pack(tables)


def _move_tensors(graph: Any, signatures: list[Any], moves: dict[int, int]) -> None:
    """Moves tensors from their old to their new indices in a subgraph, and updates every reference to them.

    The tensors are op outputs, so their buffers are empty. Each buffer stays at its index.
    """
    moved = [(new, graph.tensors[old], graph.tensors[new].buffer) for old, new in moves.items()]
    for new_index, tensor, buffer in moved:
        graph.tensors[new_index], tensor.buffer = tensor, buffer
    for user in (graph, *graph.operators):
        user.inputs, user.outputs = (
            side if side is None else [moves.get(int(index), int(index)) for index in side]
            for side in (user.inputs, user.outputs)
        )
    for output in (output for signature in signatures for output in signature.outputs):
        output.tensorIndex = moves.get(output.tensorIndex, output.tensorIndex)


def without_fake_quant(frozen: Any, endpoint: Endpoint) -> Any:
    """Returns the float version of a frozen GraphDef from quantization-aware training.

    Fake-quantized weights become constants with the rounded values, and activations are not rounded at all.
    """
    graph_def = tf.compat.v1.GraphDef()
    graph_def.CopyFrom(frozen)
    nodes = [node for node in graph_def.node if node.op.startswith(FAKE_QUANT_PREFIXES)]
    inputs = set(map(node_name, endpoint.inputs.values()))
    weight_names = [
        f"{node.name}:0"
        for node in nodes
        if inputs.isdisjoint(ancestor.name for ancestor in needed_nodes(frozen, [node.name]))
    ]
    with new_session(import_graph(frozen)) as session:
        weights = session.run({name: name for name in weight_names})
    for node in nodes:
        node.ClearField("attr")
        if (weight := weights.get(f"{node.name}:0")) is None:
            # Like FakeQuant, and unlike Identity, Maximum(x, x) stops the converter from fusing the ops around it.
            node.op, node.attr["T"].type = "Maximum", tf.float32.as_datatype_enum
            node.input[:] = [node.input[0]] * 2
        else:
            node.op, node.attr["dtype"].type = "Const", tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(weight))
            del node.input[:]
    return graph_def
