import numpy as np
from on_host import start

from tflite_testing._tflite import packing, writing
from tflite_testing._tflite.flatbuffer import Flatbuffer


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


def test_a_scratch_model_leaves_no_file(lab):
    scratch = writing.pack_used(writing.editable(Flatbuffer.read(lab.convert(lab.save(lambda x: {"y": -x}, x=[2])))))
    path = scratch.path
    assert path.exists()
    del scratch
    assert not path.exists()
