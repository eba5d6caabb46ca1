"""Builds and edits the small models that the runtime's tests run."""

import tempfile

import flatbuffers
import numpy as np

from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._tflite.flatbuffer import schema

tf = import_tensorflow()

KEY = "serving_default"
DELEGATES = ("none", "xnnpack")


def convert(function, *specs, **settings):
    """Converts a function of tensors. The specs name its inputs, and the dict that it returns its outputs."""
    return convert_module(tf.Module(), tf.function(function).get_concrete_function(*specs), **settings)


def convert_module(module, signatures, *, flex=True, **settings):
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures=signatures)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        if flex:
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
            converter._experimental_lower_tensor_list_ops = False
        for name, value in settings.items():
            setattr(converter, name, value)
        return converter.convert()


def spec(shape, dtype="float32", name="x"):
    return tf.TensorSpec(shape, dtype, name)


def edited(model, edit):
    tree = schema.ModelT.InitFromPackedBuf(model, 0)
    edit(tree)
    builder = flatbuffers.Builder()
    builder.Finish(tree.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype("float32")


def assert_same(actual, expected):
    """Outputs by name: the same dtype and shape, and values that differ by no more than rounding."""
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        wanted = np.asarray(expected[name], object if value.dtype == object else None)
        assert isinstance(value, np.ndarray)
        assert (value.dtype, value.shape) == (wanted.dtype, wanted.shape), name
        if value.dtype in ("float32", "complex64"):
            np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-6, err_msg=name)
        else:
            assert value.tolist() == wanted.tolist(), name
