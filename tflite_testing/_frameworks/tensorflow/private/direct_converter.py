"""Fast paths through the converter, for those who convert thousands of models."""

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
    """TFLiteConverter in two steps, so that both quantizers start from one native conversion.

    It leaves out what `from_saved_model` does around them: loading the model into Python twice, and usage metrics.
    """

    def __init__(self, directory: Path, key: str) -> None:
        super().__init__()
        self.saved_model_dir = str(directory)
        self._saved_model_tags = {tf.saved_model.SERVING}
        set_private(_FEATURE, self, _saved_model_version=1, _saved_model_exported_names=[key])

    def start(self, graph_def: Any) -> bytes:
        """Gives the model before any quantizer has seen it."""
        self._started = _convert(self, graph_def)
        return self._started[0]

    def finish(self, mlir_quantizer: bool) -> bytes:
        self.experimental_new_quantizer = mlir_quantizer
        # This switch leaves out the merging of equal buffers, which rewrites the whole model in Python.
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
    """The native step of the converter for a GraphDef that calls no function. It does not calibrate.

    It leaves out the inlining of functions, the merging of equal buffers, and usage metrics.
    """

    def __init__(self, graph_def: Any, inputs: list[Any], outputs: list[Any]) -> None:
        """`inputs` and `outputs` are TensorSpecs with names."""
        super().__init__(None)
        self._graph_def, self._input_tensors, self._output_tensors = graph_def, inputs, outputs

    def _optimize_tf_model(self, graph_def: Any, *_: Any) -> Any:
        return graph_def

    def _optimize_tflite_model(self, model: bytes, *_: Any, **__: Any) -> bytes:
        return model
