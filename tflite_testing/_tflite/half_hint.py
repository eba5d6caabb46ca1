"""The metadata with which a model allows XNNPACK to compute in float16, on a CPU that can."""

import numpy as np

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.writing import editable, pack, table

_NAME = b"reduced_precision_support"
_FLOAT16 = b"fp16accfp16"  # The types allowed for inference, and then the one to accumulate in.


def allows_float16(model: Flatbuffer) -> bool:
    entries = map(model.root.Metadata, range(model.root.MetadataLength()))
    texts = [model.data(entry.Buffer()).tobytes().rstrip(b"\0") for entry in entries if entry.Name() == _NAME]
    return any(b"fp16" in text.partition(b"acc")[0] and text.endswith(b"accfp16") for text in texts)


def with_float16_allowed(model: Flatbuffer, allowed: bool) -> Flatbuffer:
    if allows_float16(model) == allowed:
        return model
    tables = editable(model)
    tables.metadata = [entry for entry in tables.metadata or () if entry.name != _NAME]
    if allowed:
        tables.metadata.append(table("Metadata", name=_NAME, buffer=len(tables.buffers)))
        tables.buffers.append(table("Buffer", data=np.frombuffer(_FLOAT16, np.uint8)))
    return Flatbuffer(pack(tables))
