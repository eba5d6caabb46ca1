import functools

import numpy as np
import pytest
from flatbuffers import Builder

from tflite_testing._tflite.flatbuffer import schema


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32) / 8


class Models:
    """Small models from the real converter, each converted once. `models.dense` is the path of one."""

    def __init__(self, tf, folder):
        self._tf = tf
        self._folder = folder

    def convert(self, name, function, *shapes, **settings):
        return self._convert(name, self._converter(self._trace(function, *shapes), **settings))

    def edit(self, path, change):
        """A copy of a model, after `change` has altered the schema's ModelT of it."""
        model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()), 0)
        change(model)
        builder = Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return self._write(f"{path.stem}_{change.__name__}", builder.Output())

    def _trace(self, function, *shapes):
        specs = [self._tf.TensorSpec(shape) for shape in shapes]
        return self._tf.function(function, autograph=False).get_concrete_function(*specs)

    def _converter(self, function, **settings):
        converter = self._tf.lite.TFLiteConverter.from_concrete_functions([function], self._tf.Module())
        for name, value in settings.items():
            setattr(converter, name, value)
        return converter

    def _convert(self, name, converter):
        return self._write(name, converter.convert())

    def _write(self, name, content):
        path = self._folder / f"{name}.tflite"
        path.write_bytes(content)
        return path

    def _dense(self, x):
        hidden = self._tf.nn.tanh(self._tf.matmul(x, weights(64, 32), name="hidden"), name="squash")
        return {"scores": self._tf.nn.softmax(self._tf.matmul(hidden, weights(32, 4), name="head"))}

    def _int8(self, **settings):
        def samples():
            return ([weights(1, 64) * scale] for scale in (1, 8))

        return {"optimizations": [self._tf.lite.Optimize.DEFAULT], "representative_dataset": samples, **settings}

    def _with_erf(self, x):
        return self._tf.math.erf(x, name="bell") + 1

    @functools.cached_property
    def dense(self):
        return self.convert("dense", lambda x: self._dense(x), [1, 64])

    @functools.cached_property
    def dynamic_range(self):
        return self.convert(
            "dynamic", lambda x: self._dense(x), [1, 64], optimizations=[self._tf.lite.Optimize.DEFAULT]
        )

    @functools.cached_property
    def float16(self):
        half = self._tf.lite.TargetSpec(supported_types=[self._tf.float16])
        settings = {"optimizations": [self._tf.lite.Optimize.DEFAULT], "target_spec": half}
        return self.convert("float16", lambda x: self._dense(x), [1, 64], **settings)

    @functools.cached_property
    def int8(self):
        return self.convert("int8", lambda x: self._dense(x), [1, 64], **self._int8())

    @functools.cached_property
    def int8_edges(self):
        edges = {"inference_input_type": self._tf.int8, "inference_output_type": self._tf.int8}
        return self.convert("int8_edges", lambda x: self._dense(x), [1, 64], **self._int8(**edges))

    @functools.cached_property
    def partly_int8(self):
        return self.convert(
            "partly", lambda x: self._dense(self._tf.atan2(x, x + 2, name="angle")), [1, 64], **self._int8()
        )

    @functools.cached_property
    def flex(self):
        ops = self._tf.lite.OpsSet
        target = self._tf.lite.TargetSpec([ops.TFLITE_BUILTINS, ops.SELECT_TF_OPS])
        return self.convert("flex", lambda x: self._with_erf(x), [1, 4], target_spec=target)

    @functools.cached_property
    def custom(self):
        return self.convert("custom", lambda x: self._with_erf(x), [1, 4], allow_custom_ops=True)

    @functools.cached_property
    def no_inputs(self):
        return self.convert("no_inputs", lambda: self._tf.constant([1.0, 2.0]))

    @functools.cached_property
    def loop(self):
        def repeat(x):
            return self._tf.while_loop(lambda v: v[0] < 9, lambda v: [self._tf.math.cumsum(v, name="total")], [x])

        return self.convert("loop", repeat, [3])

    @functools.cached_property
    def two_signatures(self):
        tf, saved = self._tf, str(self._folder / "two_signatures")
        signatures = {
            "add": self._trace(lambda x, y: {"sum": x + y}, [None, 2], [None, 2]),
            "flip": self._trace(lambda x: {"flipped": tf.transpose(x)}, [2, 3]),
        }
        tf.saved_model.save(tf.Module(), saved, signatures)
        return self._convert("two_signatures", tf.lite.TFLiteConverter.from_saved_model(saved))

    @functools.cached_property
    def no_signatures(self):
        def unsigned(model):
            model.signatureDefs = None

        return self.edit(self.dense, unsigned)


@pytest.fixture(scope="session")
def models(tf, tmp_path_factory):
    return Models(tf, tmp_path_factory.mktemp("modèles à voir"))
