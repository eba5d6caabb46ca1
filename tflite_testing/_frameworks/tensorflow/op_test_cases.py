"""Converts the SavedModels of op test cases, with a cache so that identical cases are converted only once."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.converter_log import scrub
from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._frameworks.tensorflow.conversion import (
    configure,
    retrying_tensor_lists,
    with_ordered_dequantize_ops,
    with_sorted_attributes,
)
from tflite_testing._frameworks.tensorflow.converter_errors import summarize
from tflite_testing._frameworks.tensorflow.graph_walk import all_nodes
from tflite_testing._frameworks.tensorflow.private.direct_converter import DirectConverter, merge_equal_buffers
from tflite_testing._frameworks.tensorflow.private.graphs import SavedModel
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._options.conversion import BUILTIN_OPS, FLEX_OPS, INTEGER_OPS, ConversionOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer


@dataclass(frozen=True)
class CalibrationSamples:
    """A representative dataset that `draw` generates. Two with an equal `identity` must give equal samples."""

    identity: Any = None
    draw: Callable[[], Iterable[Tensors]] = field(default=tuple, compare=False)


@dataclass(frozen=True)
class CaseSettings:
    """The converter settings of a case. Together with the SavedModel, they determine the converted bytes."""

    quantize: str | None = None
    calibration: CalibrationSamples = CalibrationSamples()
    mlir_quantizer: bool = False
    allow_flex: bool = False
    attributes: tuple[tuple[str, Any], ...] = ()  # Further attributes of the TFLiteConverter.
    public_api: bool = False  # Convert with `from_saved_model` instead of the faster DirectConverter.

    def apply(self, converter: Any) -> Any:
        """Configures a converter with these settings, and returns it."""
        builtin_ops = INTEGER_OPS.get(str(self.quantize), BUILTIN_OPS)
        ops = (builtin_ops, FLEX_OPS) if self.allow_flex else (builtin_ops,)
        options = ConversionOptions(quantization=self.quantize, mlir_quantizer=self.mlir_quantizer, target_ops=ops)
        configure(converter, options, self.calibration.draw)
        for name, value in self.attributes:
            setattr(converter, name, value)
        return converter


@dataclass(frozen=True)
class ConvertedCase:
    """The result of converting a case. If that failed, `model` is None and `log` summarizes the error."""

    model: bytes | None
    log: str = ""


class _NativeConversion:
    """The result of the converter's C++ step, which the MLIR quantizer and the old quantizer can share."""

    def __init__(self, directory: Path, settings: CaseSettings) -> None:
        self._converter = converter = settings.apply(DirectConverter(directory, DEFAULT_SIGNATURE))
        graph_def = read_graph(directory)
        model = retrying_tensor_lists(converter, lambda: converter.start(graph_def))
        # Allowing Flex affects only tensor lists, and ops that would otherwise be custom ops or errors.
        has_tensor_lists = any(node.op.startswith("TensorList") for node in all_nodes(graph_def))
        self.may_use_flex = has_tensor_lists or any(code.custom for code in Flatbuffer(model).op_codes)
        self._finished: dict[bool, bytes] = {}

    def finish(self, mlir_quantizer: bool) -> bytes:
        """Returns the final model, quantized with the chosen quantizer if the settings ask for quantization."""
        uses_mlir = mlir_quantizer and self._converter.quantizes_to_integers
        if uses_mlir not in self._finished:
            model = self._converter.finish(uses_mlir)
            self._finished[uses_mlir] = bytes(merge_equal_buffers(model) if _has_equal_buffers(model) else model)
        return self._finished[uses_mlir]


class CaseConverter:
    """Converts cases and caches every result in memory, so keep one for a few dozen cases, not for a whole run."""

    def __init__(self) -> None:
        self._conversions: dict[tuple[bytes, CaseSettings], ConvertedCase] = {}
        self._native: dict[tuple[bytes, CaseSettings], _NativeConversion] = {}

    def convert(self, directory: Path, settings: CaseSettings) -> ConvertedCase:
        """Converts the SavedModel in `directory`. A converter error is returned in the result, not raised."""
        if settings.quantize in INTEGER_OPS:
            settings = dataclasses.replace(settings, allow_flex=False)
        digest = _digest(directory)
        if (digest, settings) not in self._conversions:
            try:
                model = with_sorted_attributes(self._convert(directory, digest, settings))
                by_mlir_quantizer = settings.mlir_quantizer and settings.quantize == "int8"
                conversion = ConvertedCase(with_ordered_dequantize_ops(model) if by_mlir_quantizer else model)
            except (RequestError, MemoryError):
                raise
            except Exception as error:  # The converter raises many types, including Exception itself.
                error_text = scrub(str(error).replace(str(directory), "<saved model>"))
                conversion = ConvertedCase(None, summarize(error_text or type(error).__name__))
            self._conversions[digest, settings] = conversion
        return self._conversions[digest, settings]

    def _convert(self, directory: Path, digest: bytes, settings: CaseSettings) -> bytes:
        if settings.public_api:
            converter = settings.apply(tf.lite.TFLiteConverter.from_saved_model(str(directory), [DEFAULT_SIGNATURE]))
            return retrying_tensor_lists(converter, converter.convert)
        shared = dataclasses.replace(settings, mlir_quantizer=False)
        if (digest, shared) not in self._native:
            without_flex = self._native.get((digest, dataclasses.replace(shared, allow_flex=False)))
            if without_flex and not without_flex.may_use_flex:
                self._native[digest, shared] = without_flex
            else:
                self._native[digest, shared] = _NativeConversion(directory, shared)
        return self._native[digest, shared].finish(settings.mlir_quantizer)


def read_graph(directory: Path) -> Any:
    """Returns the GraphDef of the first MetaGraph of the SavedModel in `directory`."""
    return SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def


def _has_equal_buffers(model: bytes) -> bool:
    root = Flatbuffer(model).root
    buffers = map(root.Buffers, range(root.BuffersLength()))
    contents = [buffer.DataAsNumpy().tobytes() for buffer in buffers if buffer.DataLength()]
    return len(set(contents)) < len(contents)


def _digest(directory: Path) -> bytes:
    files = [directory / "saved_model.pb", *sorted(directory.glob("variables/*"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
