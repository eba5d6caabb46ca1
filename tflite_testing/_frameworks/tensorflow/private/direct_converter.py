"""Faster versions of TensorFlow's converters, for op tests and random graphs, which convert thousands of models."""

import functools
from pathlib import Path
from typing import Any

from tflite_testing._frameworks.tensorflow.private.private import private, set_private, tf

_FEATURE = "op tests and random graphs"
_private = functools.partial(private, _FEATURE)

merge_equal_buffers = _private("lite.python.convert.deduplicate_readonly_buffers")
_Base: Any = _private("lite.python.lite.TFLiteConverterBaseV2")
_convert = _private("lite.python.lite.TFLiteConverterBaseV2._convert_from_saved_model")
_optimize = _private("lite.python.lite.TFLiteConverterBaseV2._optimize_tflite_model")
_GraphBase: Any = _private("lite.python.lite.TFLiteConverterBaseV1")


class DirectConverter(_Base):
    """A SavedModel converter that works in two steps, so that both quantizers can share one native conversion.

    It skips the extra work of `from_saved_model`: loading the model into Python twice, and recording usage metrics.
    """

    def __init__(self, directory: Path, key: str) -> None:
        super().__init__()
        self.saved_model_dir = str(directory)
        self._saved_model_tags = {tf.saved_model.SERVING}
        set_private(_FEATURE, self, _saved_model_version=1, _saved_model_exported_names=[key])

    def start(self, graph_def: Any) -> bytes:
        """Runs the native conversion, and returns the model before calibration and quantization."""
        self._started = _convert(self, graph_def)
        return self._started[0]

    def finish(self, mlir_quantizer: bool) -> bytes:
        """Returns the final model from the result of `start`, quantized with the MLIR quantizer or the old one."""
        self.experimental_new_quantizer = mlir_quantizer
        # This flag skips the merging of equal buffers, which rewrites the whole model in Python.
        set_private(_FEATURE, self, _experimental_use_buffer_offset=True)
        return _optimize(self, *self._started, quant_io=mlir_quantizer)

    @property
    def quantizes_to_integers(self) -> bool:
        return self._started[1].is_integer_quantization()

    def _optimize_tflite_model(self, model: bytes, quant_mode: Any, debug_options: Any, **_: Any) -> Any:
        return model, quant_mode, debug_options

    def _save_conversion_params_metric(self, *_: Any) -> None:
        pass


class DirectGraphConverter(_GraphBase):
    """Runs only the converter's native step, on a GraphDef that calls no function. It cannot calibrate.

    It skips inlining functions, merging equal buffers and recording usage metrics.
    """

    def __init__(self, graph_def: Any, inputs: list[Any], outputs: list[Any]) -> None:
        """Takes the graph, and a named TensorSpec for each of its inputs and outputs."""
        super().__init__(None)
        self._graph_def, self._input_tensors, self._output_tensors = graph_def, inputs, outputs

    def _optimize_tf_model(self, graph_def: Any, *_: Any) -> Any:
        return graph_def

    def _optimize_tflite_model(self, model: bytes, *_: Any, **__: Any) -> bytes:
        return model
