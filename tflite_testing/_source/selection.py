"""Narrows a model's signatures to the request, and checks what the request says of them."""

import dataclasses
from collections.abc import Iterable, Mapping

from tflite_testing._base.errors import RequestError, nearest
from tflite_testing._base.options import InputRequest, SourceOptions
from tflite_testing._base.parsing import parse_choice
from tflite_testing._base.tensors import Signature, TensorSpec, format_shape, shapes_conflict


def select_keys(available: Iterable[str], options: SourceOptions) -> list[str]:
    keys = sorted(available)
    for key in options.signatures:
        parse_choice(key, keys, "signatures: the model has no signature")
    return [key for key in keys if key in options.signatures or not options.signatures]


def narrow(signatures: Mapping[str, Signature], options: SourceOptions) -> dict[str, Signature]:
    """Applies the request's types and shapes, and keeps the outputs that it names.

    A signature that has none of the named outputs keeps all of its own.
    """
    inputs = {key: dict(signature.inputs) for key, signature in signatures.items()}
    for wanted in options.inputs():
        for key, name in _find_input(inputs, wanted):
            inputs[key][name] = _fit_input(inputs[key][name], wanted)
    outputs = {key: signature.outputs for key, signature in signatures.items()}
    kept = [found for name in options.output_layer for found in _find(outputs, name, "output")]
    return {
        key: Signature(
            key,
            inputs[key],
            {name: outputs[key][name] for owner, name in kept if owner == key} or outputs[key],
        )
        for key in signatures
    }


def fit_inputs(signature: Signature, options: SourceOptions) -> Signature:
    """Applies the request's types and shapes to a model's only signature, and leaves its outputs alone."""
    return narrow({signature.key: signature}, dataclasses.replace(options, output_layer=()))[signature.key]


def ordered_inputs(signature: Signature, options: SourceOptions) -> list[str]:
    """The signature's input names: first those of the request, in its order."""
    inputs = {signature.key: signature.inputs}
    named = [name for wanted in options.inputs() for _, name in _find_input(inputs, wanted)]
    return list(dict.fromkeys([*named, *signature.inputs]))


def _fit_input(spec: TensorSpec, wanted: InputRequest) -> TensorSpec:
    """The model's input, with the dimensions that the request fixes."""
    if wanted.dtype not in (None, spec.dtype):
        raise RequestError(
            f"input_layer_type says that {spec.name} is {wanted.dtype}, but in the model it is "
            f"{spec.dtype}. Correct it, or leave input_layer_type out."
        )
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


def _find_input(inputs: Mapping[str, Mapping[str, TensorSpec]], wanted: InputRequest) -> list[tuple[str, str]]:
    if wanted.name is not None:
        return _find(inputs, wanted.name, "input")
    everything = [(key, name) for key in inputs for name in inputs[key]]
    names = sorted({name for _, name in everything})
    if len(names) != 1:
        raise RequestError(
            f"The model's inputs are {', '.join(names) or 'none'}, so input_layer must say which "
            "of them input_layer_type and input_layer_shape describe."
        )
    return everything


def _find(specs: Mapping[str, Mapping[str, TensorSpec]], name: str, role: str) -> list[tuple[str, str]]:
    """The (signature, tensor) pairs that `name` means: as their own name, or else as an alias."""
    everything = [(key, spec) for key in specs for spec in specs[key].values()]
    for by_alias in (False, True):
        found = [
            (key, spec.name)
            for key, spec in everything
            for spelling in (spec.aliases if by_alias else [spec.name])
            if name in (spelling, f"{key}/{spelling}")
        ]
        if found:
            return found
    known = [spec.name for _, spec in everything] + [alias for _, spec in everything for alias in spec.aliases]
    raise RequestError(f"{role}_layer: the model has no {role} {name!r}. {nearest(name, dict.fromkeys(known))}")
