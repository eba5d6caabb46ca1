"""Sets up one of TensorFlow's converters from options and a mode. Model tests and op tests share this."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tflite_testing._frameworks.tensorflow.private.converter import keep_tensor_lists
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._options.conversion import INTEGER_OPS, ConversionOptions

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
