"""Runs TensorFlow's converter on a source, with its own quantizer if the options ask for one."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._frameworks.tensorflow import converter_settings as settings
from tflite_testing._frameworks.tensorflow import selection
from tflite_testing._frameworks.tensorflow.converter_errors import quote, summarize
from tflite_testing._frameworks.tensorflow.fake_quant import without_fake_quant
from tflite_testing._frameworks.tensorflow.layers import source_layers
from tflite_testing._frameworks.tensorflow.private.converter import (
    calibrate,
    graph_converter,
    saved_model_converter,
    split_quantization,
)
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.reproducible import with_ordered_dequantize_ops, with_sorted_attributes
from tflite_testing._frameworks.tensorflow.source import Endpoint, RunnableGraph
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions, StatedRanges
from tflite_testing._options.table import SourceOptions
from tflite_testing._quantize.float_layers import FloatLayers
from tflite_testing._quantize.quantizer import require_builtin_ops
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack, signature_def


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
            settings.configure(converter, options)
            if steps:
                split_quantization(converter, steps)
            model = with_sorted_attributes(settings.retrying_tensor_lists(converter, converter.convert))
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
