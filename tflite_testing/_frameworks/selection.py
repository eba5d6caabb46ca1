"""Applies the user's choice of signatures, inputs and outputs to a model, and checks that choice against it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import find, matches
from tflite_testing._core.tensors import Signature, TensorSpec, format_shape, shapes_conflict
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import InputRequest, SourceOptions


def select_keys(available: Iterable[str], options: SourceOptions) -> list[str]:
    """Returns the signature keys that the options name, or all if they name none, in sorted order."""
    keys = sorted(available)
    for key in options.signatures:
        parse_choice(key, keys, "signatures: the model has no signature")
    return [key for key in keys if key in options.signatures or not options.signatures]


def narrow(signatures: Mapping[str, Signature], options: SourceOptions) -> dict[str, Signature]:
    """Returns the signatures with the requested input shapes, and with only the requested outputs.

    Raises RequestError if a requested name, dtype or shape does not fit the model. A signature that has none of the
    requested outputs keeps all of its own.
    """
    inputs = {key: dict(signature.inputs) for key, signature in signatures.items()}
    for wanted in options.inputs():
        for key, spec in _find_input(signatures.values(), wanted):
            inputs[key][spec.name] = _fit_input(inputs[key][spec.name], wanted)
    error_prefix = "output_layer: the model has no output"
    kept = [
        found for name in options.output_layer for found in find(name, signatures.values(), "outputs", error_prefix)
    ]
    return {
        key: Signature(key, inputs[key], {spec.name: spec for owner, spec in kept if owner == key} or signature.outputs)
        for key, signature in signatures.items()
    }


def fit_inputs(signature: Signature, options: SourceOptions) -> Signature:
    """Returns a model's only signature with the requested input shapes, after checking the requested dtypes."""
    return narrow({signature.key: signature}, dataclasses.replace(options, output_layer=()))[signature.key]


def ordered_inputs(signature: Signature, options: SourceOptions) -> list[str]:
    """Returns a signature's input names: first those that the options name, in that order, and then the rest."""
    named = [spec.name for wanted in options.inputs() for _, spec in _find_input([signature], wanted)]
    return list(dict.fromkeys([*named, *signature.inputs]))


def _fit_input(spec: TensorSpec, wanted: InputRequest) -> TensorSpec:
    """Returns an input's spec with its dynamic dimensions set to the requested sizes."""
    wanted.check_dtype(spec.name, spec.dtype)
    if wanted.shape is None:
        return spec
    if spec.shape is None:
        return dataclasses.replace(spec, shape=wanted.shape)
    if shapes_conflict(spec.shape, wanted.shape):
        raise RequestError(
            f"input_layer_shape gives {spec.name} the shape {format_shape(wanted.shape)}, but in "
            f"the model it is {format_shape(spec.shape)}. Only a dynamic dimension (?) can be set."
        )
    pairs = zip(spec.shape, wanted.shape, strict=True)
    return dataclasses.replace(spec, shape=tuple(given if own is None else own for own, given in pairs))


def _find_input(signatures: Collection[Signature], wanted: InputRequest) -> list[tuple[str, TensorSpec]]:
    if wanted.name is not None:
        return find(wanted.name, signatures, "inputs", "input_layer: the model has no input")
    names = sorted({name for signature in signatures for name in signature.inputs})
    if len(names) != 1:
        raise RequestError(
            f"The model's inputs are {', '.join(names) or 'none'}, so input_layer must say which "
            "of them input_layer_type and input_layer_shape describe."
        )
    return matches(names[0], signatures, "inputs")
