import numpy as np
from on_host import start

from tflite_testing._model.cutting import PART, Cutter
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.numerics import output_numerics


def test_a_cut_computes_its_own_ops_alone(lab, tf):
    model = Flatbuffer.read(lab.convert(lab.save(lambda x: {"y": tf.exp(tf.sin(tf.abs(x)))}, x=[3])))
    sine, x = model.ops(0)[1], np.float32([-1, 0, 2])
    part = Cutter(model, 0).cut([sine], sine.outputs)
    (y,) = start(part.content).invoke(PART, {str(sine.inputs[0]): x}).values()
    np.testing.assert_allclose(y, np.sin(x), rtol=1e-6)


def test_only_what_a_quantized_tensor_or_a_half_device_reaches_is_coarse(lab, tf):
    def outputs(x, n):
        return {"scores": tf.tanh(x), "count": n + 1}

    source = lab.save(outputs, x=[4], n=([4], "int32"))
    plain, quantized = (Flatbuffer.read(lab.convert(source, *flags)) for flags in ([], ["--quantization=int8"]))

    def precisions(*arguments):
        return {name: one.quantization for name, one in output_numerics(*arguments)["serving_default"].items()}

    assert precisions(plain) == {"scores": None, "count": None}
    assert precisions(quantized) == {"scores": "int8", "count": None}
    assert precisions(plain, "float16") == {"scores": "float16", "count": None}
