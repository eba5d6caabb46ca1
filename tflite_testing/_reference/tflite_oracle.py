"""A TFLite model in the place of the TensorFlow source, for its interface or for its outputs too."""

import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from tflite_testing._core.errors import InputsRejected, ModelError, Unrunnable
from tflite_testing._core.names import check_names, find, spellings
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._frameworks.tensorflow.graph_walk import Traits
from tflite_testing._inputs.ranges import Guess
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import DeviceOptions, SourceOptions
from tflite_testing._reference.binding import bind, real_valued
from tflite_testing._reference.request import ReferenceRequest, UnrunnableReference
from tflite_testing._tflite.constants import with_nudged_weights
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.layer_names import label_with_layer
from tflite_testing._tflite.numerics import is_rounded, outputs_reached, state_ops

_RANDOM_KERNEL = re.compile(r"(Flex)?(random.*|multinomial|truncatednormal)", re.IGNORECASE)


def has_random_ops(model: Flatbuffer) -> bool:
    return any(_RANDOM_KERNEL.fullmatch(code.name) for code in model.op_codes)


def selected_signatures(model: Flatbuffer, selection: SourceOptions) -> dict[str, Signature]:
    signatures = {key: real_valued(signature) for key, signature in model.signatures().items()}
    for key in selection.signatures:
        parse_choice(key, signatures, f"signatures: {model.name} has no signature")
    chosen = [signatures[key] for key in selection.signatures or signatures]
    complaint = "output_layer: the model has no output named"
    kept = {
        (key, spec.name) for name in selection.output_layer for key, spec in find(name, chosen, "outputs", complaint)
    }
    check_names(selection.input_layer, chosen, "inputs", "input_layer")
    shapes = {request.name or "": request.shape for request in selection.inputs() if request.shape is not None}

    def shaped(key: str, spec: TensorSpec) -> TensorSpec:
        return dataclasses.replace(
            spec, shape=next((shapes[one] for one in (*spellings(key, spec), "") if one in shapes), spec.shape)
        )

    narrowed = (
        Signature(
            signature.key,
            {name: shaped(signature.key, spec) for name, spec in signature.inputs.items()},
            {name: spec for name, spec in signature.outputs.items() if not kept or (signature.key, name) in kept},
        )
        for signature in chosen
    )
    return {signature.key: signature for signature in narrowed if signature.outputs}


class TfliteOracle:
    """Runs on builtin kernels. It offers what the recorder uses of a TensorFlow source."""

    def __init__(self, model: Flatbuffer, request: ReferenceRequest) -> None:
        self._signatures = selected_signatures(model, request.source)
        self._links = bind(self._signatures, model.signatures(), resize=True).links
        self._traits = Traits(stateful=bool(state_ops(model)), rounds=is_rounded(model))
        self._device = BuiltinKernels(DeviceOptions(host_custom_ops=request.device.host_custom_ops))
        try:
            self._loaded = self._device.load(model)
        except ModelError as finding:
            raise UnrunnableReference(finding.message) from None

    def signatures(self) -> dict[str, Signature]:
        return self._signatures

    def traits(self, key: str) -> Traits:
        return self._traits

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        """Describes the random ops behind each output."""
        model, link = self._loaded.model, self._links[key]
        reach = {op: outputs_reached(model, op) for op in model.all_ops() if _RANDOM_KERNEL.fullmatch(op.code.name)}
        return {
            name: [label_with_layer(model, op) for op in reach if (link.model_key, spec.name) in reach[op]]
            for name, spec in link.outputs.items()
        }

    def may_be_random(self, key: str) -> bool:
        return has_random_ops(self._loaded.model) or any(code.custom for code in self._loaded.model.op_codes)

    def reset(self) -> None:
        self._loaded.reset()

    def nudged(self, nudge: Callable[[np.ndarray], np.ndarray]) -> Callable[[str, Tensors], Tensors]:
        """Like `run` after a reset, with each float weight changed by `nudge`."""
        model = with_nudged_weights(self._loaded.model, nudge, "float32")
        return functools.partial(self._run_on, self._device.load(model))

    def front(self, key: str, inputs: Tensors) -> dict[str, Guess]:
        """The converter may have folded any rescaling into the weights."""
        return {}

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self._run_on(self._loaded, key, inputs)

    def _run_on(self, loaded: LoadedModel, key: str, inputs: Tensors) -> Tensors:
        try:
            return self._links[key].invoke(loaded.invoke, inputs)
        except Unrunnable as finding:
            raise UnrunnableReference(finding.message) from None
        except ModelError as finding:
            loaded.reset()
            raise InputsRejected(str(finding)) from None
