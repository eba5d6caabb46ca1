"""Exposes the parts of TensorFlow's converter that its public API does not offer."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tflite_testing._frameworks.tensorflow.private.private import private, set_private, tf

_private = functools.partial(private, "converting a model")
_QUANTIZING = "calibrating and quantizing"

# The converter attribute for each option that TensorFlow's own op tests can set.
OPTION_ATTRIBUTES = {
    "enable_dynamic_update_slice": "_experimental_enable_dynamic_update_slice",
    "unfold_batchmatmul": "unfold_batchmatmul",
    "experimental_low_bit_qat": "_experimental_low_bit_qat",
    "experimental_unsafe_single_batch_rank_reduction": "_experimental_unsafe_single_batch_rank_reduction",
}
TF_QUANTIZATION_ATTRIBUTE = "_experimental_tf_quantization_mode"


def register_op_defs(op_defs: list[str]) -> None:
    """Registers custom ops with the converter, given their OpDefs as text."""
    private("--custom_opdefs", "lite.python.convert.register_custom_opdefs")(op_defs)


def saved_model_converter(folder: Path, tags: list[str], keys: list[str]) -> Any:
    """Returns a converter for the signatures `keys` of a SavedModel, as `TFLiteConverter.from_saved_model` does.

    That function is avoided because it loads the model again. Also, if the model has a `serve` function, it silently
    drops every signature but `serving_default`.
    """
    _record_model_type("TF_SAVED_MODEL")
    return _private("lite.python.lite.TFLiteSavedModelConverterV2")(str(folder), tags, keys)


def graph_converter(*arguments: Any) -> Any:
    """Returns TensorFlow 1's TFLiteConverter for a GraphDef, given the arguments of its constructor."""
    _record_model_type("TF_GRAPH_DEF")
    return tf.compat.v1.lite.TFLiteConverter(*arguments)


def _record_model_type(name: str) -> None:
    model_type = _private(f"lite.python.lite.conversion_metadata_fb.ModelType.{name}")
    _private("lite.python.lite.TFLiteConverterBase._set_original_model_type")(model_type)


def keep_tensor_lists(converter: Any) -> None:
    """Tells a converter to leave TensorList ops to Flex, instead of lowering them to builtin ops."""
    set_private("leaving tensor lists to Flex ops", converter, _experimental_lower_tensor_list_ops=False)


def calibrate(float_model: bytes, samples: Callable[[], Iterable[Any]]) -> bytes:
    """Returns the float model annotated with the range of each tensor on the representative dataset `samples`."""
    with_intermediates = private(_QUANTIZING, "lite.python.optimize.calibrator.add_intermediate_tensors")(float_model)
    return private(_QUANTIZING, "lite.python.optimize.calibrator.Calibrator")(with_intermediates).calibrate(samples)


def split_quantization(converter: Any, steps: Callable[[bytes, Callable[[bytes, list[str]], bytes]], bytes]) -> None:
    """Makes a converter call `steps(float_model, quantize)` instead of its own calibration and quantization.

    `quantize` takes a calibrated model and the names of the tensors to leave in float. The converter's own
    representative dataset must be empty.
    """
    own_step = functools.partial(private(_QUANTIZING, "lite.python.lite.TFLiteConverterBase._quantize"), converter)

    def replacement(float_model: bytes, input_type: Any, output_type: Any, *rest: Any) -> bytes:
        def quantize(calibrated: bytes, left_in_float: list[str]) -> bytes:
            if not left_in_float:
                return own_step(calibrated, input_type, output_type, *rest)
            # The converter has no setting for ops to leave in float, so call its quantizer directly.
            return private("--float_layers", "lite.python.convert.mlir_quantize")(
                calibrated, input_data_type=input_type, output_data_type=output_type, denylisted_nodes=left_in_float
            )

        return steps(float_model, quantize)

    converter._quantize = replacement
