"""Saves a model that `tflite_testing.diff` was given as an object, so that a worker can load it.

The model is traced in the caller's process, where its classes and functions are defined. A framework that the caller
has not imported cannot have made the object, so none is imported here.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._options.table import SourceOptions


def source_in_memory(keyword: str, model: Any, example: Any, options: SourceOptions, scratch: Path) -> SourceOptions:
    """Returns `options` with its model set to a source given as an object. `example` is a module's example inputs."""
    if options.model is not None:
        raise RequestError(f"{keyword} is in memory, and {options.name} is given too. Keep one.")
    torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
    loaded = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    keras = next((module for module in loaded if isinstance(model, module.Model)), None)
    if torch and isinstance(model, torch.nn.Module) and not keras:
        model, example = _export_module(torch, model, example), None
    if example is not None:
        raise RequestError("example_inputs are for a torch.nn.Module. To test on your own samples, give input_data.")
    if isinstance(model, bytes | bytearray | memoryview):
        return replace(options, model=bytes(model))
    if keras:
        return _save_keras(keras, model, options, scratch)
    if torch and isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, scratch / "model.pt2")
        return replace(options, model=scratch / "model.pt2", allow_unsafe_torch=True)  # Its code has run already.
    if onnx and isinstance(model, onnx.ModelProto):
        (scratch / "model.onnx").write_bytes(model.SerializeToString())
        return replace(options, model=scratch / "model.onnx")
    raise RequestError(
        f"{keyword} is a {type(model).__name__}. Give a Keras model, a torch.nn.Module with example_inputs, an "
        "ExportedProgram, an onnx.ModelProto, or the path of a model file."
    )


def _export_module(torch: Any, module: Any, example: Any) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        raise RequestError("The model is TorchScript, which litert-torch does not convert. Give the original module.")
    if example is None:
        raise RequestError(
            "A torch.nn.Module is exported with an example. Give one, as in example_inputs=(torch.randn(1, 3, 8, 8),)."
        )
    if isinstance(example, Mapping):
        arguments, keywords = (), dict(example)
    else:
        arguments, keywords = tuple(example) if isinstance(example, list | tuple) else (example,), {}
    try:
        return torch.export.export(module, arguments, keywords)
    except Exception as error:  # The user's own forward may raise anything.
        raise RequestError(
            f"torch.export cannot export the {type(module).__name__}: {first_errors(str(error))}\n"
            "Make torch.export.export(model, example_inputs) work first. Its full error says where it fails."
        ) from None


def _save_keras(keras: Any, model: Any, options: SourceOptions, scratch: Path) -> SourceOptions:
    if not model.built:
        raise RequestError(f"The Keras model {model.name} has no weights yet. Build or call it first.")
    if keras.backend.backend() != "tensorflow":
        model.save(scratch / "model.keras")
        return replace(options, model=scratch / "model.keras")
    from tflite_testing._frameworks.tensorflow.keras_file import export_keras

    return export_keras(model, options, scratch / "export")
