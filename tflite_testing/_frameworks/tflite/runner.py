"""Runs a TFLite model as a reference, on builtin kernels."""

import abc
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np

from tflite_testing._core.errors import InputsRejected, ModelError, RequestError, Unrunnable
from tflite_testing._core.names import check_names, find, spellings
from tflite_testing._core.runner import Perturbation, Run, Runner, SpecialValues, Traits, as_rows
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, as_real, as_stored
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._inputs.learning import special_values
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import DeviceOptions, SourceOptions
from tflite_testing._tflite.constants import Unauditable, with_perturbed_weights
from tflite_testing._tflite.dataflow import LOOKUP_OPS, Dataflow
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.float_model import in_float
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.numerics import is_rounded, output_numerics, outputs_reached, state_ops
from tflite_testing._tflite.writing import pack_used

_RANDOM_KERNEL = re.compile(r"(Flex)?(random.*|multinomial|truncatednormal)", re.IGNORECASE)
# How builtin kernels reject a type: with a failed check, or in words.
_WRONG_TYPE = re.compile(
    r"type [=!]= |\btypes?\b[^.]*\b(unsupported|not (currently )?supported)|unsupported \w* ?type", re.I
)


def has_random_ops(model: Flatbuffer) -> bool:
    return any(_RANDOM_KERNEL.fullmatch(code.name) for code in model.op_codes)


def selected_signatures(model: Flatbuffer, selection: SourceOptions) -> dict[str, Signature]:
    """Returns a model's signatures, limited to the signatures, outputs and input shapes that the user selected.

    Quantized inputs and outputs are described as float32, since a reference takes and returns real values.
    """
    signatures = model.signatures()
    for key in selection.signatures:
        parse_choice(key, signatures, f"signatures: {model.name} has no signature")
    chosen = [signatures[key] for key in selection.signatures or signatures]
    error_prefix = "output_layer: the model has no output named"
    kept = {
        (key, spec.name) for name in selection.output_layer for key, spec in find(name, chosen, "outputs", error_prefix)
    }
    check_names(selection.input_layer, chosen, "inputs", "input_layer")
    shapes = {request.name or "": request.shape for request in selection.inputs() if request.shape is not None}

    def with_requested_shape(key: str, spec: TensorSpec) -> TensorSpec:
        shape = next((shapes[name] for name in (*spellings(key, spec), "") if name in shapes), spec.shape)
        return dataclasses.replace(spec, shape=shape)

    narrowed = (
        Signature(
            signature.key,
            {name: _real_valued(with_requested_shape(signature.key, spec)) for name, spec in signature.inputs.items()},
            {
                name: _real_valued(spec)
                for name, spec in signature.outputs.items()
                if not kept or (signature.key, name) in kept
            },
        )
        for signature in chosen
    )
    if selected := {signature.key: signature for signature in narrowed if signature.outputs}:
        return selected
    keys = ", ".join(signature.key for signature in chosen)
    raise RequestError(f"{model.name} has no outputs in {keys}, so there is nothing to compare.")


def _fails_on_any_input(error: ModelError, signature: Signature, inputs: Tensors) -> bool:
    """Returns whether other inputs would not help: a kernel rejects a type, or the only shapes cannot be prepared.

    The runtime prepares a model before it is given any values.
    """
    if isinstance(error, Unrunnable) or (error.action in ("prepare", "run") and _WRONG_TYPE.search(error.said)):
        return True
    return error.action == "prepare" and all(
        spec.shape == np.shape(inputs[name]) for name, spec in signature.inputs.items()
    )


def _real_valued(spec: TensorSpec) -> TensorSpec:
    return dataclasses.replace(spec, dtype="float32", quantized_dtype=spec.dtype) if spec.quantization else spec


class TfliteRunner(Runner):
    """Runs a TFLite model. It loads the model on first use, so that one that cannot run can still be quantized."""

    def __init__(self, model: Flatbuffer, selection: SourceOptions, host_custom_ops: tuple[str, ...] = ()) -> None:
        self.model, self.device = model, BuiltinKernels(DeviceOptions(host_custom_ops=host_custom_ops))
        self._signatures = selected_signatures(model, selection)
        self._traits = Traits(stateful=bool(state_ops(model)), rounds=is_rounded(model))
        self._loaded: LoadedModel | None = None

    @abc.abstractmethod
    def unrunnable(self, reason: str) -> RequestError:
        """Returns the error to raise when the runtime cannot run the model on any input."""

    def signatures(self) -> dict[str, Signature]:
        return self._signatures

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self._run_on(self.load(), key, inputs)

    def load(self) -> LoadedModel:
        """Returns the loaded model, and loads it if this is the first use."""
        self._loaded = self._loaded or self._load(self.model)
        return self._loaded

    def reset(self) -> None:
        if self._loaded:
            self._loaded.reset()

    def traits(self, key: str) -> Traits:
        return self._traits

    def may_be_random(self, key: str) -> bool:
        return has_random_ops(self.model) or any(code.custom for code in self.model.op_codes)

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        model = self.model
        reach = {op: outputs_reached(model, op) for op in model.all_ops() if _RANDOM_KERNEL.fullmatch(op.code.name)}
        return {
            name: [label_with_layer(model, op) for op in reach if (key, name) in reach[op]]
            for name in self._signatures[key].outputs
        }

    def special_values(self, key: str) -> SpecialValues:
        return special_values(Dataflow(self.model))

    def weights_with_rows(self, rows: int, row_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        flow = Dataflow(self.model)
        for op in self.model.all_ops():
            if op.code.name in (*LOOKUP_OPS, "SLICE", "STRIDED_SLICE"):
                position = LOOKUP_OPS.get(op.code.name, (0,))[0]
                shape = as_rows(flow.operand(op, position).stored_shape, rows, row_shape)
                if shape and (values := flow.constant(op, position)) is not None:
                    yield values.reshape(shape)

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        return functools.partial(self._run_on, self._load(with_perturbed_weights(self._widened, perturb, "float32")))

    @functools.cached_property
    def _widened(self) -> Flatbuffer:
        """The model with its float16 weights in float32, in which it computes anyway. Those can show round-off."""
        outputs = (output for numerics in output_numerics(self.model).values() for output in numerics.values())
        if {output.quantization for output in outputs} - {None} == {"float16"}:
            with contextlib.suppress(Unauditable):
                return pack_used(in_float(self.model))
        return self.model

    def _load(self, model: Flatbuffer) -> LoadedModel:
        try:
            return self.device.load(model)
        except ModelError as error:
            raise self.unrunnable(error.message) from None

    def _run_on(self, loaded: LoadedModel, key: str, inputs: Tensors) -> Tensors:
        stored = loaded.signatures[key]
        try:
            outputs = loaded.invoke(key, {name: as_stored(inputs[name], spec) for name, spec in stored.inputs.items()})
        except ModelError as error:
            if _fails_on_any_input(error, stored, inputs):
                raise self.unrunnable(error.message) from None
            loaded.reset()
            raise InputsRejected(str(error)) from None
        return {name: as_real(outputs[name], stored.outputs[name]) for name in self._signatures[key].outputs}
