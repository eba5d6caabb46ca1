"""Moves weights that a model keeps in other files into the model, where every runtime and tool finds them."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._tflite.packing import table


def inline_weights(tables: Any, model: Path | None) -> list[str]:
    """Changes the schema's objects of the model at that path, and returns the names of the files that it read.

    As for LiteRT's CompiledModel, a group of external buffers is a file whose path starts at the model's folder.
    """
    external = {buffer.id: buffer for buffer in tables.externalBuffers or ()}
    groups = [os.fsdecode(group.name or b"") for group in tables.externalBufferGroups or ()]
    files: dict[str, np.ndarray] = {}
    places: dict[int, int] = {}
    for tensor in (tensor for graph in tables.subgraphs for tensor in graph.tensors or () if tensor.externalBuffer):
        buffer = external.get(tensor.externalBuffer)
        if buffer is None or buffer.group >= len(groups) or not (name := groups[buffer.group]):
            raise RequestError(
                f"{model or 'The model'} is a corrupt TFLite model: it names no file for the external buffer "
                f"{tensor.externalBuffer}. Convert it again."
            )
        if name not in files:
            files[name] = np.memmap(_weights_file(name, model), np.uint8, "r")
        if (end := buffer.offset + buffer.length) > len(files[name]):
            raise RequestError(
                f"The weights file {name} is truncated, or belongs to another model: {model} reads it up to byte "
                f"{end:,}, and it has {len(files[name]):,}. Copy both files again."
            )
        if buffer.id not in places:
            places[buffer.id] = len(tables.buffers)
            tables.buffers.append(table("Buffer", data=np.asarray(files[name][buffer.offset : end])))
        tensor.buffer, tensor.externalBuffer = places[buffer.id], 0
    tables.externalBuffers = tables.externalBufferGroups = None
    return list(files)


def _weights_file(name: str, model: Path | None) -> Path:
    if model is None:
        raise RequestError(f"The model keeps its weights in the file {name!r}. Give its path, and not its bytes.")
    # Links are not resolved: Bazel's runfiles and the caches of model hubs consist of them.
    folder = model.absolute().parent
    path = folder / name
    if ".." in Path(name).parts or not path.is_relative_to(folder):
        raise RequestError(
            f"{model} takes its weights from {name!r}, which is not a path within its folder. That file is not read, "
            "since it could end up in a report or a reproducer. Convert the model with its weights beside it."
        )
    if not path.is_file():
        raise RequestError(
            f"{model} keeps its weights in the file {name!r}, which is not beside it. "
            "Copy the file there. Under Bazel, list it in the test's `data`, and give the model as tflite_model_file."
        )
    check_model_file(path, "weights file")
    return path
