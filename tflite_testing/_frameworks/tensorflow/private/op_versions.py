"""Has the converter's own code work out which version each op needs. TensorFlow offers that to C++ only."""

import ctypes

from tflite_testing._frameworks.tensorflow.private.library import cpp_function

_SYMBOL = "_ZN6tflite15UpdateOpVersionEPh"  # void tflite::UpdateOpVersion(uint8_t* model)


def with_op_versions_raised(model: bytes) -> bytes | None:
    """Returns None if this TensorFlow does not export that code. It trusts the model, so call it in a worker."""
    if (update := cpp_function(_SYMBOL)) is None:
        return None
    update(content := ctypes.create_string_buffer(model))
    return content.raw
