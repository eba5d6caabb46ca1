"""Makes a model that keeps its weights in a file beside it."""

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack, table

_HEADER = 64  # Bytes before the weights.


def split(model, folder, name="weights.bin", change=lambda weights: weights):
    """Writes the model into a new folder, with its largest constant in weights.bin. The model calls that `name`."""
    tables = editable(Flatbuffer.read(model))
    tensor = max(tables.subgraphs[0].tensors, key=lambda tensor: np.size(tables.buffers[tensor.buffer].data))
    data, tables.buffers[tensor.buffer].data = tables.buffers[tensor.buffer].data, None
    tensor.buffer, tensor.externalBuffer = 0, 1 << 31
    tables.externalBufferGroups = [table("ExternalBufferGroup"), table("ExternalBufferGroup", name=name)]
    tables.externalBuffers = [table("ExternalBuffer", id=1 << 31, group=1, offset=_HEADER, length=len(data))]
    folder.mkdir(parents=True)
    (folder / "weights.bin").write_bytes(bytes(_HEADER) + change(data).tobytes())
    (folder / "model.tflite").write_bytes(pack(tables))
    return folder / "model.tflite"
