"""Loads a Keras model as a source, by exporting it to a SavedModel in the way that Keras does."""

import dataclasses
import errno
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tflite_testing._core import user_code
from tflite_testing._core.converter_log import SCRATCH_PREFIX
from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks import selection
from tflite_testing._frameworks.tensorflow import keras_2
from tflite_testing._frameworks.tensorflow.formats import Format
from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource
from tflite_testing._options.table import SourceOptions

import keras  # isort: skip
from tflite_testing._frameworks.tensorflow.private.private import tf


class KerasSource(SavedModelSource):
    """A .keras or .h5 file, exported to a temporary SavedModel."""

    def __init__(self, path: Path, kind: Format, options: SourceOptions) -> None:
        self._export_scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX)
        scratch = Path(self._export_scratch.name)
        link = scratch / f"model{kind.value}"  # Keras picks the format by the suffix.
        link.symlink_to(os.path.abspath(path))
        model = _load(kind, link, path, options)
        if not model.built:
            raise RequestError(f"{path} holds no weights: it was saved unbuilt. Call the model, then save it.")
        super().__init__(scratch / "export", export_keras(model, options, scratch / "export"))


def export_keras(model: Any, options: SourceOptions, folder: Path) -> SourceOptions:
    """Exports a Keras model to `folder` as a SavedModel, and returns the options that load it with Keras's names."""
    structure, inputs = _inputs(model, options)
    # Shapes are fixed before tracing, since a layer may choose its ops by its input's shape.
    inputs = selection.fit_inputs(Signature(DEFAULT_SIGNATURE, inputs, {}), options).inputs
    layers = _layer_names(model, _export(model, structure, list(inputs.values()), folder))
    names = Signature(model.name, inputs, {name: TensorSpec(name, "", None, aliases=layers[name]) for name in layers})
    return dataclasses.replace(options, model=folder, saved_model_tag_set=None, keras_names=names)


def _load(kind: Format, link: Path, path: Path, options: SourceOptions) -> Any:
    """Loads a Keras file through `link`, with the Keras version that wrote it. Error messages name `path` instead."""
    custom_objects = {
        name: user_code.find_attribute(reference, options.py_srcs, "custom_objects")
        for name, reference in options.custom_objects.items()
    }
    is_trusted, problems = options.allow_unsafe_keras, []
    loaders: dict[str, Callable[[], Any]] = {}
    if keras_2.is_for_tf_keras(kind, link):
        loaders["tf-keras"] = lambda: keras_2.load(kind, link, custom_objects, is_trusted)
    # This is also the fallback for a Keras 2 file, whose custom layers may be written for the installed Keras.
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
        return f"{path} is not a complete Keras file: it is truncated or damaged. Save it again."
    return (
        f"{loader} cannot load {path}: {_brief(messages[-1])}\n"
        "It must be a whole model, as model.save(...) writes it, and not weights alone. "
        "A Keras 2 file needs tf-keras in the environment, and any custom layers must build on tf_keras."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _brief(message: str) -> str:
    """Returns a message on one line of at most 400 characters, without terminal colour codes."""
    return " ".join(re.sub(r"\x1b\[\d*m", "", message).split())[:400]


def _is_sequential(model: Any) -> bool:
    """Says whether a model is a Sequential of either Keras 2 or Keras 3."""
    return any(kind.__name__ == "Sequential" for kind in type(model).__mro__)


def _inputs(model: Any, options: SourceOptions) -> tuple[Any, dict[str, TensorSpec]]:
    """Returns the nested structure of a model's argument, and its input specs in `keras.tree.flatten` order."""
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
    """Returns the nested structure and the input specs of a subclassed model's argument.

    Such a model records the shapes that it was built for, but no names or dtypes. The inputs are named after the keys
    of a dict, or else args_0, args_0_1 and so on. They have the model's own dtype unless `input_layer_type` gives one.
    """
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        if not options.inputs() or any(requested.shape is None for requested in options.inputs()):
            raise RequestError(
                "The Keras model does not record its inputs. Give input_layer_shape, and "
                "input_layer_type unless they are float32."
            )
        shapes = [requested.shape for requested in options.inputs()]
        shapes = shapes if len(shapes) > 1 else shapes[0]
    structure = keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec([None] * len(shape[:1]) + list(shape[1:])), shapes
    )
    leaves = keras.tree.flatten_with_path(structure)
    by_name = {requested.name: requested for requested in options.inputs()}
    specs = {}
    for index, (keys, leaf) in enumerate(leaves):
        has_key = bool(keys) and isinstance(keys[-1], str)
        name = keys[-1] if has_key else "args_0" + (f"_{index}" if index else "")
        requested = by_name.get(name)
        if requested is None and not has_key and len(options.inputs()) == len(leaves):
            requested = options.inputs()[index]
        dtype = requested.dtype if requested and requested.dtype else getattr(model, "input_dtype", model.dtype)
        # The user's shape wins, since the model records only one size of a dimension that may be dynamic.
        shape = requested.shape if requested and requested.shape is not None else tuple(leaf.shape)
        aliases = (requested.name,) if requested and requested.name and requested.name != name else ()
        specs[name] = TensorSpec(name, dtype, shape, aliases=aliases)
    return structure, specs


def _export(model: Any, structure: Any, inputs: list[TensorSpec], folder: Path) -> list[str]:
    """Writes the model to `folder` as a SavedModel, and returns the names of its outputs in the model's order."""
    names: list[str] = []

    def serve(*tensors: Any) -> dict[str, Any]:
        result = model(keras.tree.pack_sequence_as(structure, tensors), training=False)
        leaves = [(keys, tensor) for keys, tensor in keras.tree.flatten_with_path(result) if tensor is not None]
        names[:] = [_output_name(keys) for keys, _ in leaves]
        return {name: tensor for name, (_, tensor) in zip(names, leaves, strict=True)}

    specs = [tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in inputs]
    function = tf.function(serve, input_signature=specs, autograph=False)
    archive = keras.export.ExportArchive()
    try:
        traced = function.get_concrete_function()
        # The archive finds variables by itself. Lookup tables need `track`, which traces the model twice more.
        if sum(tensor.dtype == tf.resource for tensor in traced.captured_inputs) > len(traced.variables):
            archive.track(model)
        archive.add_endpoint(DEFAULT_SIGNATURE, function)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        archive.write_out(str(folder), options, verbose=False)
    except Exception as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(number) in str(error):  # Do not report a full disk as a problem with the model.
                raise OSError(number, os.strerror(number), tempfile.gettempdir()) from None
        raise RequestError(f"Keras cannot export the model: {_brief(str(error))}") from None
    return names


def _output_name(keys: tuple[Any, ...]) -> str:
    """Names an output as a SavedModel does: by its dict key, or `output_<n>`. Nested keys are joined with `_`."""
    if keys and isinstance(keys[0], str):
        return "_".join(map(str, keys))
    return "_".join(map(str, ("output", *(keys or [0]))))


def _layer_names(model: Any, outputs: list[str]) -> dict[str, tuple[str, ...]]:
    """Returns the aliases of each output: the name of the layer that computes it, if that name is unambiguous."""
    layers = [model.layers[-1].name] if _is_sequential(model) else getattr(model, "output_names", None) or []
    if len(layers) != len(outputs):
        return dict.fromkeys(outputs, ())
    return {
        name: (layer,) if layers.count(layer) == 1 and layer not in outputs else ()
        for name, layer in zip(outputs, layers, strict=True)
    }
