"""Reads every table of a model once, so that damage anywhere in it is found before anything is shown."""

from typing import Any

import numpy as np

from tflite_testing._tflite.flatbuffer import Corrupt, Flatbuffer, checked_count, checked_index, listed, schema


class _WholeStrings(np.ndarray):
    """The file's bytes. The schema slices them for strings only, and would shorten one that is cut off."""

    def __getitem__(self, where: Any) -> Any:
        if where.stop >= len(self) or super().__getitem__(where.stop) != 0:
            raise Corrupt("a name in it has no end")
        return super().__getitem__(where)


def unpack(flatbuffer: Flatbuffer) -> Any:
    """The schema's ModelT, whose weights are views of the file. Call it under `Flatbuffer.reading`."""
    root = schema.Model.GetRootAs(np.frombuffer(flatbuffer.content, np.uint8).view(_WholeStrings), 0)
    graphs = [root.Subgraphs(index) for index in range(flatbuffer.subgraph_count)]
    checked_count(sum(graph.TensorsLength() for graph in graphs), "tensors")
    checked_count(root.MetadataLength(), "metadata entries")
    model = schema.ModelT.InitFromObj(root)
    _check_references(model, len(flatbuffer.content))
    return model


def _check_references(model: Any, size: int) -> None:
    buffer_count = len(listed(model.buffers))
    for entry in listed(model.metadata):
        checked_index(entry.buffer, buffer_count, "buffer")
    for graph in model.subgraphs:
        tensors = listed(graph.tensors)
        for index in listed(graph.inputs) + listed(graph.outputs):
            checked_index(index, len(tensors), "tensor")
        for tensor in tensors:
            if tensor.buffer:  # Buffer 0 means "none", even in a model that has no buffers.
                checked_index(tensor.buffer, buffer_count, "buffer")
        for op in listed(graph.operators):
            if op.largeCustomOptionsOffset + op.largeCustomOptionsSize > size:
                raise Corrupt("an op's options lie past its end")
