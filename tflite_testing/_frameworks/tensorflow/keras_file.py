"""Keras models. One is exported as Keras exports it, and from there on it is a SavedModel."""

import dataclasses
import errno
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._core import user_code
from tflite_testing._core.converter_log import SCRATCH_PREFIX
from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks.tensorflow import keras_2, selection
from tflite_testing._frameworks.tensorflow.formats import Format
from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource
from tflite_testing._options.table import SourceOptions

import keras  # isort: skip
from tflite_testing._frameworks.tensorflow.private.private import tf


class KerasSource(SavedModelSource):
    def __init__(self, path: Path, kind: Format, options: SourceOptions) -> None:
        self._export_scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX)
        scratch = Path(self._export_scratch.name)
        link = scratch / f"model{kind.value}"  # Keras goes by the suffix.
        link.symlink_to(os.path.abspath(path))
        model = _load(kind, link, path, options)
        if not model.built:
            raise RequestError(f"{path} holds no weights: it was saved unbuilt. Call the model, then save it.")
        super().__init__(scratch / "export", export_keras(model, options, scratch / "export"))


def export_keras(model: Any, options: SourceOptions, folder: Path) -> SourceOptions:
    """Writes a SavedModel, and gives the options that load it as the Keras model."""
    structure, inputs = _inputs(model, options)
    # Shapes are fixed before tracing, since layers choose their ops by them.
    inputs = selection.fit_inputs(Signature(DEFAULT_SIGNATURE, inputs, {}), options).inputs
    layers = _layer_names(model, _export(model, structure, list(inputs.values()), folder))
    names = Signature(model.name, inputs, {name: TensorSpec(name, "", None, aliases=layers[name]) for name in layers})
    return dataclasses.replace(options, model=folder, saved_model_tag_set=None, keras_names=names)


def _load(kind: Format, link: Path, path: Path, options: SourceOptions) -> Any:
    custom_objects = {
        name: user_code.find_attribute(reference, options.py_srcs, "custom_objects")
        for name, reference in options.custom_objects.items()
    }
    is_trusted, problems = options.allow_unsafe_keras, []
    loaders = {"tf-keras": lambda: keras_2.load(kind, link, custom_objects, is_trusted)}
    loaders = loaders if keras_2.is_for_tf_keras(kind, link) else {}
    # Also second for a file of Keras 2, whose custom layers the user may have written for this one.
    loaders[f"Keras {keras.__version__}"] = lambda: keras.saving.load_model(
        str(link), custom_objects, compile=False, safe_mode=not is_trusted
    )
    for loader, load in loaders.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return load()
        except Exception as error:
            problems.append(_explain_load_error(error, path, loader).replace(str(link), str(path)))
    raise RequestError(problems[0])


def _explain_load_error(error: BaseException, path: Path, loader: str) -> str:
    messages = [str(cause) for cause in _causes(error)]
    everything = "\n".join(messages)
    if "safe_mode=False" in everything or "enable_unsafe_deserialization" in everything:
        return (
            f"{path} holds Python code, such as a Lambda layer, that loading it would run. "
            "If you trust the file, set allow_unsafe_keras."
        )
    unknown = r"(?:Could not locate (?:class|function)|Unknown [a-z ]+:) '([^']+)'"
    if match := re.search(unknown, everything):
        name = match[1].rpartition(">")[2]
        return (
            f"{path} uses {name}, which is not part of Keras. Add the file that defines it to "
            f"py_srcs, and name it in custom_objects: {name}=MODULE:{name}."
        )
    if "accessible `.keras` zip file" in everything:
        return f"{path} is not a whole Keras file: it is cut short or damaged. Save it again."
    return (
        f"{loader} cannot load {path}: {_brief(messages[-1])}\n"
        "It must be a whole model, as model.save(...) writes it, and not weights alone. "
        "A file of Keras 2 needs tf-keras in the environment, and layers of your own that build on tf_keras."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _brief(message: str) -> str:
    return " ".join(re.sub(r"\x1b\[\d*m", "", message).split())[:400]


def _is_sequential(model: Any) -> bool:
    """In either Keras."""
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def _inputs(model: Any, options: SourceOptions) -> tuple[Any, dict[str, TensorSpec]]:
    """The structure of the model's argument, and its tensors in the order of `keras.tree.flatten`."""
    try:
        structure = model.inputs[0] if _is_sequential(model) else model.input
    except (AttributeError, TypeError, ValueError):
        return _inputs_of_subclass(model, options)
    specs = {}
    for keys, tensor in keras.tree.flatten_with_path(structure):
        name = re.sub(r"[^\w.\-/]", "_", tensor.name, flags=re.ASCII)
        spellings = [tensor.name, *(key for key in keys[-1:] if isinstance(key, str))]
        aliases = tuple(dict.fromkeys(other for other in spellings if other != name))
        specs[name] = TensorSpec(name, tf.as_dtype(tensor.dtype).name, tuple(tensor.shape), aliases=aliases)
    return structure, specs


def _inputs_of_subclass(model: Any, options: SourceOptions) -> tuple[Any, dict[str, TensorSpec]]:
    """A subclassed model records only the shapes it was built for, so the request says the rest."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        if not options.inputs() or any(wanted.shape is None for wanted in options.inputs()):
            raise RequestError(
                "The Keras model does not record its inputs. Give input_layer_shape, and "
                "input_layer_type unless they are float32."
            )
        shapes = [wanted.shape for wanted in options.inputs()]
        shapes = shapes if len(shapes) > 1 else shapes[0]
    structure = keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec([None] * len(shape[:1]) + list(shape[1:])), shapes
    )
    leaves = keras.tree.flatten_with_path(structure)
    by_name = {wanted.name: wanted for wanted in options.inputs()}
    specs = {}
    for index, (keys, leaf) in enumerate(leaves):
        named = bool(keys) and isinstance(keys[-1], str)
        name = keys[-1] if named else "args_0" + (f"_{index}" if index else "")
        wanted = by_name.get(name)
        if wanted is None and not named and len(options.inputs()) == len(leaves):
            wanted = options.inputs()[index]
        dtype = wanted.dtype if wanted and wanted.dtype else getattr(model, "input_dtype", model.dtype)
        # It may have been built for one size of a dimension that can vary.
        shape = wanted.shape if wanted and wanted.shape is not None else tuple(leaf.shape)
        aliases = (wanted.name,) if wanted and wanted.name and wanted.name != name else ()
        specs[name] = TensorSpec(name, dtype, shape, aliases=aliases)
    return structure, specs


def _export(model: Any, structure: Any, inputs: list[TensorSpec], folder: Path) -> list[str]:
    """Writes the SavedModel, and gives the names of its outputs in the model's order."""
    names: list[str] = []

    def serve(*tensors: Any) -> dict[str, Any]:
        result = model(keras.tree.pack_sequence_as(structure, tensors), training=False)
        leaves = [leaf for leaf in keras.tree.flatten_with_path(result) if leaf[1] is not None]
        names[:] = [_output_name(keys) for keys, _ in leaves]
        return {name: tensor for name, (_, tensor) in zip(names, leaves, strict=True)}

    specs = [tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in inputs]
    function = tf.function(serve, input_signature=specs, autograph=False)
    archive = keras.export.ExportArchive()
    try:
        traced = function.get_concrete_function()
        # The archive finds variables by itself. Tracking finds tables too, but traces the model twice more.
        if sum(tensor.dtype == tf.resource for tensor in traced.captured_inputs) > len(traced.variables):
            archive.track(model)
        archive.add_endpoint(DEFAULT_SIGNATURE, function)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        archive.write_out(str(folder), options, verbose=False)
    except Exception as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):  # A full disk is not the model's fault.
                raise OSError(number, os.strerror(number), tempfile.gettempdir()) from None
        raise RequestError(f"Keras cannot export the model: {_brief(str(error))}") from None
    return names


def _output_name(keys: tuple[Any, ...]) -> str:
    """A dict's key, or `output_<n>`, as in any SavedModel. Nested outputs join their keys."""
    if keys and isinstance(keys[0], str):
        return "_".join(map(str, keys))
    return "_".join(map(str, ("output", *(keys or [0]))))


def _layer_names(model: Any, outputs: list[str]) -> dict[str, tuple[str, ...]]:
    """For each output, the name of its layer, where that can mean no other output."""
    layers = [model.layers[-1].name] if _is_sequential(model) else getattr(model, "output_names", None) or []
    if len(layers) != len(outputs):
        return dict.fromkeys(outputs, ())
    return {
        name: (layer,) if layers.count(layer) == 1 and layer not in outputs else ()
        for name, layer in zip(outputs, layers, strict=True)
    }
