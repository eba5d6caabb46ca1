import numpy as np
import pytest
from on_host import start

from tflite_testing._tflite import constants, packing, writing
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.float_model import in_float


def test_weights_behind_the_flatbuffer_are_written_and_kept(lab, monkeypatch):
    kernel, x = np.arange(15, dtype="float32").reshape(5, 3), np.float32([[1, 2, 3, 4, 5]])
    model = Flatbuffer.read(lab.convert(lab.save(lambda x: {"y": x @ kernel + kernel[1]}, x=[1, 5])))
    with monkeypatch.context() as patch:
        patch.setattr(packing, "MOST_BYTES_INSIDE", 0)
        behind = Flatbuffer.read(writing.pack(writing.editable(model)))
    buffers = [behind.root.Buffers(index) for index in range(behind.root.BuffersLength())]
    assert any(buffer.Offset() > 1 for buffer in buffers) and not any(buffer.DataLength() for buffer in buffers)
    for rewritten in (behind, writing.pack_used(writing.editable(behind))):
        np.testing.assert_array_equal(
            start(rewritten.content[:]).invoke("serving_default", {"x": x})["y"], x @ kernel + kernel[1]
        )


@pytest.mark.parametrize("limit", ["MOST_BYTES_AT_ONCE", "MOST_BYTES_INSIDE"])
@pytest.mark.parametrize("recipe", ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32"])
def test_a_large_model_is_dequantized_and_written_part_by_part(lab, monkeypatch, limit, recipe):
    random = np.random.default_rng(0)
    kernel, x = random.normal(size=(64, 35)).astype("f"), random.normal(size=(1, 64)).astype("f")
    model = Flatbuffer.read(
        lab.convert(lab.save(lambda x: {"y": x @ kernel}, x=[1, 64]), f"--quantization_recipe={recipe}")
    )
    at_once = start(writing.pack(in_float(model))).invoke("serving_default", {"x": x})["y"]
    np.testing.assert_allclose(at_once, x @ kernel, atol=3)
    monkeypatch.setattr(packing, limit, 0)
    monkeypatch.setattr(constants, "_PART_SIZE", 200)
    in_parts = writing.pack_used(in_float(model))
    np.testing.assert_array_equal(start(in_parts.content[:]).invoke("serving_default", {"x": x})["y"], at_once)
    assert all(in_parts.data(tensor.buffer).ctypes.data % 16 == 0 for tensor in in_parts.constants(0).values())


def test_a_scratch_model_leaves_no_file(lab):
    scratch = writing.pack_used(writing.editable(Flatbuffer.read(lab.convert(lab.save(lambda x: {"y": -x}, x=[2])))))
    path = scratch.path
    assert path.exists()
    del scratch
    assert not path.exists()
