"""Picks TensorFlow's converter for a source, and keeps the source's names on what comes out."""

from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow import selection
from tflite_testing._frameworks.tensorflow.fake_quant import without_fake_quant
from tflite_testing._frameworks.tensorflow.graph_def import GraphSource
from tflite_testing._frameworks.tensorflow.private.converter import graph_converter, saved_model_converter
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource
from tflite_testing._frameworks.tensorflow.source import Endpoint, Source
from tflite_testing._options.conversion import ConversionOptions, StatedRanges
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack, signature_def


def make_converter(source: Source, request: SourceOptions, options: ConversionOptions) -> Any:
    unrounded = options.for_audit and len(source.endpoints) == 1 and source.traits(*source.endpoints).rounds
    if isinstance(source, SavedModelSource) and not options.stated_ranges and not unrounded:
        tags = list(source.meta_graph.meta_info_def.tags)
        return saved_model_converter(source.write_selection(), tags, list(source.endpoints))
    if len(source.endpoints) > 1:
        raise RequestError(
            "A quantized inference_type converts one signature. Name one of "
            f"{', '.join(source.endpoints)} in signatures, or use --quantization=int8."
        )
    ((key, endpoint),) = source.endpoints.items()
    graph_def = source.with_tables_filled() if isinstance(source, GraphSource) else source.frozen(key)
    converter = _graph_converter(source, without_fake_quant(graph_def, endpoint) if unrounded else graph_def, endpoint)
    if options.stated_ranges:
        _state_ranges(converter, options.stated_ranges, endpoint, request)
        converter.inference_input_type = tf.as_dtype(options.input_type)
    return converter


def with_source_names(model: bytes, source: Source, always: bool = False) -> bytes:
    """A model from a graph has no signature, and goes by its tensors' names. Where those differ, it gets one."""
    flatbuffer = Flatbuffer.read(model)
    if flatbuffer.has_signatures:
        return model
    ((key, endpoint),) = source.endpoints.items()
    entry = flatbuffer.entries.get(key)
    if (
        not always
        and entry
        and (list(entry.inputs), list(entry.outputs)) == (list(endpoint.inputs), list(endpoint.outputs))
    ):
        return model
    tables = editable(flatbuffer)
    graph = tables.subgraphs[0]
    inputs, outputs = (
        dict(zip(names, () if indices is None else indices, strict=True))
        for names, indices in ((endpoint.inputs, graph.inputs), (endpoint.outputs, graph.outputs))
    )
    tables.signatureDefs = [signature_def(key, inputs, outputs)]
    return pack(tables)


def _graph_converter(source: Source, graph_def: Any, endpoint: Endpoint) -> Any:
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
