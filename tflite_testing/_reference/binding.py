"""Pairs the reference's signatures, inputs and outputs with the converted model's.

Pairing goes by name, never by position. The exceptions, each of which gets a note, are a single leftover on each side
and Keras's numbered default names.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tflite_testing._core import tensors
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, is_inexact

# Keras numbers unnamed inputs in order of creation, and uses a different prefix once the model has been saved.
_KERAS_DEFAULT_NAME = re.compile(r"(?:keras_tensor|input_layer)(?:_(\d+))?")


@dataclass(frozen=True)
class Link:
    """One signature, paired on both sides. `inputs` and `outputs` map the reference's names to the model's tensors."""

    reference: Signature
    model_key: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    @property
    def grids(self) -> dict[str, TensorSpec]:
        """The model's specs of the inputs that are float in the reference and quantized in the model."""
        return {name: spec for name, spec in self.inputs.items() if _quantizes_float(spec, self.reference.inputs[name])}

    @property
    def calibrated_ranges(self) -> dict[str, tuple[float, float]]:
        """The range of real values that each input was calibrated on, where the model reveals it."""
        ranges = {name: spec.calibrated_range for name, spec in self.inputs.items() if spec.calibrated_range}
        return ranges | {name: spec.real_range() for name, spec in self.grids.items()}

    def in_float(self) -> "Link":
        """Returns the link to the same model after it is rewritten to compute in float."""
        return dataclasses.replace(self, inputs=_as_float(self.inputs), outputs=_as_float(self.outputs))

    def invoke(self, run: Callable[[str, Tensors], Tensors], inputs: Tensors) -> Tensors:
        """Calls the converted model through `run`, quantizing its inputs and dequantizing its outputs as needed.

        Both `inputs` and the result use the reference's names.
        """
        outputs = run(
            self.model_key, {spec.name: tensors.as_stored(inputs[name], spec) for name, spec in self.inputs.items()}
        )
        real = {}
        for name, spec in self.outputs.items():
            real[name], wanted = outputs[spec.name], self.reference.outputs[name]
            if spec.quantization is not None and _quantizes_float(spec, wanted):
                real[name] = tensors.dequantize(real[name], spec.quantization, wanted.dtype)
        return real


@dataclass
class Binding:
    """The pairing of all of the reference's signatures with the model's.

    `differences` are the findings about interfaces that do not match. `runnable` is false if one of them concerns an
    input or a whole signature.
    """

    links: dict[str, Link] = field(default_factory=dict)
    differences: list[Finding] = field(default_factory=list)
    notes: list[Statement] = field(default_factory=list)
    runnable: bool = True
    renaming: Fact | None = None  # The note that the only signature has a different key in the model.

    @property
    def signatures(self) -> dict[str, Signature]:
        """The reference's signatures, with input shapes narrowed to those that the converted model accepts."""
        return {key: link.reference for key, link in self.links.items()}


def bind(
    reference: Mapping[str, Signature], model: Mapping[str, Signature], all_outputs: bool = True, resize: bool = False
) -> Binding:
    """Pairs the reference's signatures, inputs and outputs with the model's, and records any differences.

    With `all_outputs`, an output that only the model has is a difference. With `resize`, input shapes may differ,
    since the model will be resized.
    """
    binding = Binding()
    for key, signature in reference.items():
        lone_pair = len(reference) == len(model) == 1
        other = model.get(key) or (next(iter(model.values())) if lone_pair else None)
        if other is None:
            binding.runnable = False
            binding.differences.append(missing_signature(key, model))
        else:
            if other.key != key:
                binding.renaming = Fact("signature_paired", reference=key, model=other.key)
                binding.notes.append(binding.renaming)
            binding.links[key] = _link(signature, other, all_outputs, resize, binding)
    return binding


def missing_signature(key: str, keys: Iterable[str]) -> Finding:
    """Returns the finding that the model lacks the signature `key`. `keys` are the signatures that it has."""
    return Finding("mismatch", "bind", Fact("missing_signature", key=key, keys=list(keys)))


def _link(reference: Signature, model: Signature, all_outputs: bool, resize: bool, binding: Binding) -> Link:
    """Pairs the inputs and outputs of one signature, and adds any differences and notes to `binding`."""
    inputs = _pair(reference.inputs, model.inputs, model.key, binding)
    outputs = _pair(reference.outputs, model.outputs, model.key, binding)
    wrong_inputs = [
        Fact("extra_input", name=name, known=list(reference.inputs)) for name in _unpaired(model.inputs, inputs)
    ]
    wrong_inputs += [
        Fact("input_type_differs", name=name, model=spec.dtype, reference=reference.inputs[name].dtype)
        for name, spec in inputs.items()
        if spec.dtype != reference.inputs[name].dtype and not _quantizes_float(spec, reference.inputs[name])
    ]
    wrong_inputs += [
        Fact("input_shape_differs", name=name, model=spec.describe(), reference=reference.inputs[name].describe())
        for name, spec in inputs.items()
        if not resize and _shapes_conflict(reference.inputs[name], spec)
    ]
    binding.runnable &= not wrong_inputs
    binding.differences += [Finding("mismatch", "bind", fact) for fact in wrong_inputs]
    binding.notes += [Fact("missing_input", name=name) for name in reference.inputs if name not in inputs]
    for name in (name for name in reference.outputs if name not in outputs):
        missing = Fact("missing_output", name=name, key=model.key, known=list(model.outputs))
        binding.differences.append(Finding("mismatch", "bind", missing, (f"{reference.key}/{name}",)))
    if all_outputs and len(outputs) == len(reference.outputs):
        binding.differences += [
            Finding("mismatch", "bind", Fact("extra_output", name=name, known=list(reference.outputs)))
            for name in _unpaired(model.outputs, outputs)
        ]
    narrowed = {name: _narrowed(spec, inputs.get(name), binding) for name, spec in reference.inputs.items()}
    return Link(dataclasses.replace(reference, inputs=narrowed), model.key, inputs, outputs)


def _pair(
    reference: Mapping[str, TensorSpec], model: Mapping[str, TensorSpec], model_key: str, binding: Binding
) -> dict[str, TensorSpec]:
    """Maps the reference's tensor names to the model's tensors: by name, then by alias, and then by elimination."""
    pairs = {name: model[name] for name in reference if name in model}
    for name, spec in reference.items():
        # Without a signature, a tensor still carries the signature's key in its name.
        spellings = [other for alias in (name, *spec.aliases) for other in (alias, f"{model_key}_{alias}")]
        free = _unpaired(model, pairs)
        if name not in pairs and (found := next((other for other in spellings if other in free), None)):
            pairs[name] = model[found]
    unpaired, free = [name for name in reference if name not in pairs], _unpaired(model, pairs)
    numbered = [_KERAS_DEFAULT_NAME.fullmatch(name) for name in (*unpaired, *free)]
    if unpaired and len(unpaired) == len(free) and (len(unpaired) == 1 or all(numbered)):
        numbers = {match[0]: int(match[1] or 0) for match in numbered if match}
        for names in (unpaired, free):
            names.sort(key=lambda name: numbers.get(name, 0))
        for name, other in zip(unpaired, free, strict=True):
            pairs[name] = model[other]
            binding.notes.append(Fact("tensor_paired", reference=name, model=other))
    return {name: pairs[name] for name in reference if name in pairs}


def _unpaired(model: Mapping[str, TensorSpec], pairs: Mapping[str, TensorSpec]) -> list[str]:
    taken = {spec.name for spec in pairs.values()}
    return [name for name in model if name not in taken]


def _shapes_conflict(reference: TensorSpec, model: TensorSpec) -> bool:
    # Old flatbuffers write an unknown rank as a scalar, and a scalar as [1].
    if reference.shape is None or not model.shape or (reference.shape, model.shape) == ((), (1,)):
        return False
    return tensors.shapes_conflict(reference.shape, model.shape)


def _narrowed(spec: TensorSpec, model: TensorSpec | None, binding: Binding) -> TensorSpec:
    """Returns the reference's input spec, with each dynamic dimension set to any size that the conversion fixed."""
    if model is None or not model.shape or (spec.shape is not None and len(spec.shape) != len(model.shape)):
        return spec
    open_shape = spec.shape or (None,) * len(model.shape)
    shape = tuple(fixed if size is None else size for size, fixed in zip(open_shape, model.shape, strict=True))
    if spec.shape not in (None, shape):
        binding.notes.append(Fact("input_narrowed", name=spec.name, reference=spec.describe(), model=model.describe()))
    return dataclasses.replace(spec, shape=shape)


def _as_float(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {
        name: dataclasses.replace(spec, dtype="float32", quantization=None) if spec.quantization else spec
        for name, spec in specs.items()
    }


def _quantizes_float(model: TensorSpec, reference: TensorSpec) -> bool:
    """Says whether the model's tensor is quantized where the reference's is floating-point."""
    return model.quantization is not None and is_inexact(reference.dtype)
