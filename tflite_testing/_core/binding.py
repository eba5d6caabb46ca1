"""Pairs the reference's signatures, inputs and outputs with the converted model's.

Pairing goes by name, never by position. The exceptions, each of which gets a note, are a single leftover on each side
and Keras's numbered default names.

The converters of PyTorch and ONNX also rename tensors, narrow their types and move their channels last. A reference
allows that with `TensorSpec.adaptation`. Its leftovers are then paired by type and shape, or in the user's order.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tflite_testing._core import tensors
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._core.names import Side, as_identifier
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, is_inexact

# Keras numbers unnamed inputs in order of creation, and uses a different prefix once the model has been saved.
_KERAS_DEFAULT_NAME = re.compile(r"(?:keras_tensor|input_layer)(?:_(\d+))?")
_POSITIONAL_NAME = re.compile(r"args_\d+")
_SIDES: tuple[Side, Side] = ("inputs", "outputs")
# The types that a converter may exchange for each other.
_ALIKE_TYPES = ({"int32", "int64"}, {"bfloat16", "float16", "float32", "float64"})


@dataclass(frozen=True)
class Link:
    """One signature, paired on both sides. `inputs` and `outputs` map the reference's names to the model's tensors.

    `moved` has the tensors whose channels are on axis 1 in the reference, and last in the model.
    """

    reference: Signature
    model_key: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    moved: frozenset[tuple[Side, str]] = frozenset()

    @property
    def channels_last(self) -> frozenset[str]:
        """The reference's names of the `moved` tensors."""
        return frozenset(name for _, name in self.moved)

    @property
    def undecided_layouts(self) -> list[tuple[Side, str]]:
        """The tensors that are taken to keep their layout, although their shapes would also fit channels last."""
        return [
            (side, name)
            for side in _SIDES
            for name, spec in getattr(self, side).items()
            if (own := getattr(self.reference, side)[name]).adaptation == "allowed" and (side, name) not in self.moved
            if len(own.shape or ()) > 2 and own.shape[1] != 1 and any(size != 1 for size in own.shape[2:])
            if not _shapes_conflict(_with_channels_last(own), spec)
        ]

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

    def in_model_form(self) -> "Link":
        """Returns the link of a reference that has the model's types and layouts, for tensors from `to_model`."""
        sides = [{name: self._model_form(side, name) for name in getattr(self.reference, side)} for side in _SIDES]
        return dataclasses.replace(self, reference=Signature(self.reference.key, *sides), moved=frozenset())

    def is_adapted(self, side: Side, name: str, own: TensorSpec) -> bool:
        """Says whether the model has another type or layout for a tensor than `own`, apart from quantization."""
        return (side, name) in self.moved or self._model_form(side, name).dtype != own.dtype

    def to_model(self, side: Side, values: Tensors) -> Tensors:
        """Gives the reference's tensors the model's layouts and types, but does not quantize them."""
        return {
            name: self._cast(side, name, self.layout_to_model(side, name, value), self._model_form(side, name))
            for name, value in values.items()
        }

    def layout_to_model(self, side: Side, name: str, value: np.ndarray) -> np.ndarray:
        is_moved = (side, name) in self.moved and value.ndim > 2
        return np.ascontiguousarray(np.moveaxis(value, 1, -1)) if is_moved else value

    def from_model(self, side: Side, values: Tensors) -> Tensors:
        """Undoes `to_model`."""
        result = {}
        for name, value in values.items():
            if (side, name) in self.moved and value.ndim > 2:
                value = np.ascontiguousarray(np.moveaxis(value, -1, 1))
            result[name] = self._cast(side, name, value, getattr(self.reference, side)[name])
        return result

    def _model_form(self, side: Side, name: str) -> TensorSpec:
        own, model = getattr(self.reference, side)[name], getattr(self, side).get(name)
        if model and _may_change_type(own, model):
            own = dataclasses.replace(own, dtype=model.dtype)
        if (side, name) in self.moved:  # It must not be moved again when it is bound to another model.
            own = dataclasses.replace(_with_channels_last(own), adaptation="allowed")
        return own

    def _cast(self, side: Side, name: str, value: np.ndarray, wanted: TensorSpec) -> np.ndarray:
        is_alike = any({tensors.dtype_name(value), wanted.dtype} <= alike for alike in _ALIKE_TYPES)
        own, model = getattr(self.reference, side)[name], getattr(self, side).get(name)
        may_change = is_alike and (own.adaptation != "none" or (model and model.is_narrowed))
        return value.astype(tensors.numpy_dtype(wanted.dtype), copy=False) if may_change else value

    def invoke(self, run: Callable[[str, Tensors], Tensors], inputs: Tensors) -> Tensors:
        """Calls the converted model through `run`, quantizing its inputs and dequantizing its outputs as needed.

        Both `inputs` and the result use the reference's names.
        """
        outputs = run(self.model_key, self.stored_inputs(inputs))
        real = {}
        for name, spec in self.outputs.items():
            real[name], wanted = outputs[spec.name], self.reference.outputs[name]
            if spec.quantization is not None and _quantizes_float(spec, wanted):
                real[name] = tensors.dequantize(real[name], spec.quantization, wanted.dtype)
        return self.from_model("outputs", real)

    def stored_inputs(self, inputs: Tensors) -> Tensors:
        """Returns the reference's inputs as the model takes them, under the model's names."""
        adapted = self.to_model("inputs", {name: inputs[name] for name in self.inputs})
        return {spec.name: tensors.as_stored(adapted[name], spec) for name, spec in self.inputs.items()}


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
    inputs, outputs = (_pair(reference, model, side, binding) for side in _SIDES)
    moved = frozenset(
        (side, name)
        for side, pairs in zip(_SIDES, (inputs, outputs), strict=True)
        for name, spec in pairs.items()
        if _has_channels_last(getattr(reference, side)[name], spec)
    )
    link = Link(reference, model.key, inputs, outputs, moved)
    expected = link.in_model_form().reference.inputs
    wrong_inputs = [
        Fact("extra_input", name=name, known=list(reference.inputs)) for name in _unpaired(model.inputs, inputs)
    ]
    wrong_inputs += [
        Fact("input_type_differs", name=name, model=spec.dtype, reference=reference.inputs[name].dtype)
        for name, spec in inputs.items()
        if spec.dtype != expected[name].dtype and not _quantizes_float(spec, expected[name])
    ]
    wrong_inputs += [
        Fact("input_shape_differs", name=name, model=spec.describe(), reference=expected[name].describe())
        for name, spec in inputs.items()
        if not resize and _shapes_conflict(expected[name], spec)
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
    if changes := list(_changes(link)):
        binding.notes.append(Fact("interface_adapted", changes=changes))
    narrowed = dict(reference.inputs)
    for name, spec in inputs.items():
        seen = _with_channels_first(spec) if ("inputs", name) in moved else spec
        narrowed[name] = _narrowed(narrowed[name], seen, binding)
    return dataclasses.replace(link, reference=dataclasses.replace(reference, inputs=narrowed))


def _changes(link: Link) -> Iterator[Fact]:
    """Yields how the model differs in each tensor that a converter was allowed to change."""
    for side in _SIDES:
        for name, spec in getattr(link, side).items():
            own = getattr(link.reference, side)[name]
            dtype = spec.dtype if _may_change_type(own, spec) and spec.dtype != own.dtype else None
            is_moved = (side, name) in link.moved
            if own.adaptation != "none" and (spec.name != name or dtype or is_moved):
                yield Fact("tensor_adapted", name=name, model=spec.name, dtype=dtype, is_channels_last=is_moved)


def _pair(signature: Signature, converted: Signature, side: Side, binding: Binding) -> dict[str, TensorSpec]:
    """Maps the reference's tensor names to the model's tensors: by name, then by alias, and then by elimination."""
    reference, model = getattr(signature, side), getattr(converted, side)
    pairs = {name: model[name] for name in reference if name in model}
    for name, spec in reference.items():
        aliases = [alias for alias in spec.aliases if spec.position is None or not _POSITIONAL_NAME.fullmatch(alias)]
        # Without a signature, a tensor still carries the signature's key in its name.
        spellings = [other for alias in (name, *aliases) for other in (alias, f"{converted.key}_{alias}")]
        known = {other: other for other in _unpaired(model, pairs)}
        if spec.adaptation != "none":  # A converter may keep the punctuation in a key that our name for it lacks.
            known = {as_identifier(other): other for other in known} | known
        if name not in pairs and (found := next((known[other] for other in spellings if other in known), None)):
            pairs[name] = model[found]
    unpaired, free = [name for name in reference if name not in pairs], _unpaired(model, pairs)
    numbered = [_KERAS_DEFAULT_NAME.fullmatch(name) for name in (*unpaired, *free)]
    if unpaired and len(unpaired) == len(free) and reference[unpaired[0]].adaptation != "none":
        pairs |= _pair_renamed([reference[name] for name in unpaired], [model[name] for name in free], signature, side)
    elif unpaired and len(unpaired) == len(free) and (len(unpaired) == 1 or all(numbered)):
        numbers = {match[0]: int(match[1] or 0) for match in numbered if match}
        for names in (unpaired, free):
            names.sort(key=lambda name: numbers.get(name, 0))
        for name, other in zip(unpaired, free, strict=True):
            pairs[name] = model[other]
            binding.notes.append(Fact("tensor_paired", reference=name, model=other))
    return {name: pairs[name] for name in reference if name in pairs}


def _pair_renamed(
    unpaired: list[TensorSpec], free: list[TensorSpec], signature: Signature, side: Side
) -> dict[str, TensorSpec]:
    """Pairs tensors whose names differ: in the user's order, or by type and shape. Raises RequestError if in doubt."""
    free = sorted(free, key=lambda spec: re.sub(r"\d+", lambda number: number[0].zfill(9), spec.name))
    if unpaired[0].position is not None or len(unpaired) == 1:
        names = [spec.name for spec in sorted(unpaired, key=lambda spec: spec.position or 0)]
        return dict(zip(names, free, strict=True))
    fitting = {own.name: [spec for spec in free if _fits(own, spec)] for own in unpaired}
    if not all(fitting.values()):  # It is another model, as the differences will say.
        return {}
    pairs: dict[str, TensorSpec] = {}
    while sure := next((name for name, specs in fitting.items() if len(specs) == 1), None):
        (pairs[sure],) = fitting.pop(sure)
        fitting = {name: [spec for spec in specs if spec != pairs[sure]] for name, specs in fitting.items()}
    if doubtful := [name for name, specs in fitting.items() if specs]:
        option, listed = f"{side[:-1]}_layer", ",".join(getattr(signature, side))
        raise RequestError(
            f"The {side} {', '.join(doubtful)} have other names in the TFLite model, and their types and shapes do not "
            f"tell them apart. List all {side} in {option}, so that they come in the order of the TFLite model's "
            f"{', '.join(spec.name for spec in free)}. If the order is the same, that is --{option}={listed}."
        )
    return pairs


def _fits(reference: TensorSpec, model: TensorSpec) -> bool:
    """Says whether a converter could have made the model's tensor from the reference's."""
    has_type = (
        reference.dtype == model.dtype or _may_change_type(reference, model) or _quantizes_float(model, reference)
    )
    return has_type and (_has_channels_last(reference, model) or not _shapes_conflict(reference, model))


def _may_change_type(reference: TensorSpec, model: TensorSpec) -> bool:
    is_alike = any({reference.dtype, model.dtype} <= alike for alike in _ALIKE_TYPES)
    return (reference.adaptation != "none" or model.is_narrowed) and is_alike and model.quantization is None


def _has_channels_last(reference: TensorSpec, model: TensorSpec) -> bool:
    """Says whether the model's tensor has its channels last: as the user stated, or as its shape fits that better."""
    if reference.adaptation != "allowed" or len(reference.shape or ()) < 3 or not model.shape:
        return reference.adaptation == "channels last"

    def agreement(spec: TensorSpec) -> int:
        pairs = zip(spec.shape or (), model.shape or (), strict=False)
        return -1 if _shapes_conflict(spec, model) else sum(size == other for size, other in pairs)

    return agreement(_with_channels_last(reference)) > agreement(reference)


def _with_channels_last(spec: TensorSpec) -> TensorSpec:
    shape = spec.shape or ()
    return dataclasses.replace(spec, shape=(*shape[:1], *shape[2:], *shape[1:2]))


def _with_channels_first(spec: TensorSpec) -> TensorSpec:
    shape = spec.shape or ()
    return dataclasses.replace(spec, shape=(shape[0], shape[-1], *shape[1:-1])) if len(shape) > 2 else spec


def _unpaired(model: Mapping[str, TensorSpec], pairs: Mapping[str, TensorSpec]) -> list[str]:
    taken = {spec.name for spec in pairs.values()}
    return [name for name in model if name not in taken]


def _shapes_conflict(reference: TensorSpec, model: TensorSpec) -> bool:
    # Old flatbuffers write an unknown rank as a scalar, and a scalar as [1].
    if reference.shape is None or not model.shape or (reference.shape, model.shape) == ((), (1,)):
        return False
    return tensors.shapes_conflict(reference.shape, model.shape)


def _narrowed(spec: TensorSpec, model: TensorSpec, binding: Binding) -> TensorSpec:
    """Returns the reference's input spec, limited to the integer type and the sizes that the conversion fixed."""
    if _may_change_type(spec, model) and model.dtype == "int32":
        spec = dataclasses.replace(spec, dtype=model.dtype)
    if not model.shape or (spec.shape is not None and len(spec.shape) != len(model.shape)):
        return spec
    open_shape = spec.shape or (None,) * len(model.shape)
    shape = tuple(fixed if size is None else size for size, fixed in zip(open_shape, model.shape, strict=True))
    if spec.shape not in (None, shape):
        binding.notes.append(Fact("input_narrowed", name=spec.name, reference=spec.describe(), model=model.describe()))
    return dataclasses.replace(spec, shape=shape)


def _as_float(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {
        name: dataclasses.replace(spec, dtype="float32", quantization=None)
        if spec.quantization or spec.is_narrowed
        else spec
        for name, spec in specs.items()
    }


def _quantizes_float(model: TensorSpec, reference: TensorSpec) -> bool:
    """Says whether the model's tensor is quantized where the reference's is floating-point."""
    return model.quantization is not None and is_inexact(reference.dtype)
