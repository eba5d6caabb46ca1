"""Saves a model that `tflite_testing.diff` was given as an object, so that a worker can load it.

The model is traced in the caller's process, where its classes and functions are defined. A framework that the caller
has not imported cannot have made the object, so none is imported here.
"""

import collections
import copy
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._core.prose import first_few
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
    refuse_example(example)
    if isinstance(model, bytes | bytearray | memoryview):
        return replace(options, model=bytes(model))
    if keras:
        return _save_keras(keras, model, options, scratch)
    if torch and isinstance(model, torch.export.ExportedProgram):
        _save_program(torch, model, scratch / "model.pt2")
        return replace(options, model=scratch / "model.pt2", allow_unsafe_torch=True)  # Its code has run already.
    if onnx and isinstance(model, onnx.ModelProto):
        (scratch / "model.onnx").write_bytes(model.SerializeToString())
        return replace(options, model=scratch / "model.onnx")
    raise RequestError(
        f"{keyword} is a {type(model).__name__}. Give a Keras model, a torch.nn.Module with example_inputs, an "
        "ExportedProgram, an onnx.ModelProto, or the path of a model file."
    )


def refuse_example(example: Any) -> None:
    """Raises RequestError if example inputs were given, for a source that is no module."""
    if example is not None:
        raise RequestError("example_inputs are for a torch.nn.Module. To test on your own samples, give input_data.")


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
        # A module that assigns to its attributes would keep the tracer's fake tensors.
        program = torch.export.export(_copy_of(torch, module), arguments, keywords)
        hidden = _hidden_state(torch, _copy_of(torch, module), (arguments, keywords))
    except Exception as error:  # The user's own forward may raise anything.
        raise RequestError(
            f"torch.export cannot export the {type(module).__name__}: {first_errors(str(error))}\n"
            "Make torch.export.export(model, example_inputs) work first. Its full error says where it fails."
        ) from None
    if hidden is not None:
        raise RequestError(
            f"The {type(module).__name__} gives another result on its second call with the same inputs. It keeps state "
            f"in {first_few(hidden, 3) if hidden else 'Python objects'}, which torch.export and any converter drop. "
            "Make the state an argument of forward and return its new value, and test with feedback."
        )
    return program


def _copy_of(torch: Any, module: Any) -> Any:
    """Returns a deep copy of a module. It shares its computed tensors, as of weight_norm, which cannot be copied."""
    values = (value for part in module.modules() for value in vars(part).values())
    return copy.deepcopy(module, {id(value): value for value in values if torch.is_tensor(value) and not value.is_leaf})


def _hidden_state(torch: Any, module: Any, example: tuple[Any, Any]) -> list[str] | None:
    """Calls a module twice, and returns the attributes that it assigned if the results differ, or else None.

    A change of its buffers is no hidden state, since the exported program has it too.
    """
    pytree = sys.modules["torch.utils._pytree"]

    def attributes() -> dict[str, Any]:
        parts = module.named_modules(prefix="self")
        return {f"{path}.{name}": value for path, part in parts for name, value in vars(part).items()}

    def snapshot(values: Any) -> list[Any]:
        return [value.detach().clone() for value in values if torch.is_tensor(value)]

    def differ(first: list[Any], second: list[Any]) -> bool:
        pairs = zip(first, second, strict=False)
        return any(a.shape != b.shape or not torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs)

    before, buffers, results = attributes(), snapshot(module.buffers()), []
    for _ in range(2):
        arguments, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, example)
        with torch.no_grad(), torch.random.fork_rng([]):
            results.append(snapshot(pytree.tree_leaves(module(*arguments, **keywords))))
    if not differ(*results) or differ(buffers, snapshot(module.buffers())):
        return None
    return [name for name, value in attributes().items() if value is not before.get(name)]


def _save_program(torch: Any, program: Any, path: Path) -> None:
    pytree, pending = sys.modules["torch.utils._pytree"], [program.call_spec.in_spec, program.call_spec.out_spec]
    for spec in pending:  # The list grows. PyTorch exports any named tuple, but saves only those with a name.
        pending += spec.children()
        if spec.type is collections.namedtuple and spec.context not in pytree.SUPPORTED_SERIALIZED_TYPES:
            name = f"{spec.context.__name__}_{id(spec.context)}"
            pytree._register_namedtuple(spec.context, serialized_type_name=name)  # noqa: SLF001
    try:
        torch.export.save(program, path)
    except Exception as error:  # PyTorch raises many exception types.
        raise RequestError(
            f"torch.export.save cannot save the model: {first_errors(str(error))}\n"
            "If it takes or returns a class of your own, use a tuple or a dict instead."
        ) from None


def _save_keras(keras: Any, model: Any, options: SourceOptions, scratch: Path) -> SourceOptions:
    if not model.built:
        raise RequestError(f"The Keras model {model.name} has no weights yet. Build or call it first.")
    if keras.backend.backend() != "tensorflow":
        model.save(scratch / "model.keras")
        return replace(options, model=scratch / "model.keras")
    from tflite_testing._frameworks.tensorflow.keras_file import export_keras

    return export_keras(model, options, scratch / "export")
