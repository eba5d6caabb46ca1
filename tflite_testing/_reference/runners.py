"""The runners that take the source's place as the reference: another TFLite model, and a user's Python function."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.names import matches
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec
from tflite_testing._core.user_code import find_attribute
from tflite_testing._frameworks.tflite.runner import TfliteRunner, selected_signatures
from tflite_testing._inputs.array_files import fit_dtype
from tflite_testing._options.parsing import tensor_name
from tflite_testing._reference.request import ReferenceRequest, UnrunnableReference
from tflite_testing._tflite.flatbuffer import Flatbuffer


class ReferenceModelRunner(TfliteRunner):
    def __init__(self, model: Flatbuffer, request: ReferenceRequest) -> None:
        super().__init__(model, request.source, request.device.host_custom_ops)
        self.load()  # A model that does not load is refused even if no call is made.

    def unrunnable(self, reason: str) -> RequestError:
        return UnrunnableReference(reason)


class FunctionRunner(Runner):
    """A function has no signature of its own, so it is called as the tested model is."""

    def __init__(self, model: Flatbuffer, request: ReferenceRequest) -> None:
        self._signatures, self._name = selected_signatures(model, request.source), request.describe()
        self._function = find_attribute(self._name, request.source.py_srcs, "reference_function")
        if not callable(self._function):
            raise RequestError(f"reference_function: {self._name} is a {type(self._function).__name__}, no function.")

    def signatures(self) -> dict[str, Signature]:
        return self._signatures

    def may_be_random(self, key: str) -> bool:
        return True

    def run(self, key: str, inputs: Tensors) -> Tensors:
        try:
            answer = self._function({name: value.copy() for name, value in inputs.items()})
        except Exception as error:
            raise InputsRejected(f"{self._name} raised {type(error).__name__}: {error}") from None
        signature = self._signatures[key]
        return {name: self._array(value, signature.outputs[name]) for name, value in self._by_name(answer, signature)}

    def _by_name(self, answer: Any, signature: Signature) -> list[tuple[str, Any]]:
        """What the model lacks is left out. A lone output needs no name."""
        wanted = list(signature.outputs)
        given = {tensor_name(str(name)): answer[name] for name in answer} if isinstance(answer, Mapping) else {}
        found = {spec.name: given[name] for name in given for _, spec in matches(name, [signature], "outputs")}
        lone = list(given.values()) if isinstance(answer, Mapping) else [answer] * hasattr(answer, "__array__")
        if len(wanted) == len(lone) == 1:
            return [(wanted[0], lone[0])]
        if missing := [name for name in wanted if name not in found]:
            what = f"the keys {', '.join(given)}" if given else f"a {type(answer).__name__}"
            raise RequestError(
                f"reference_function: {self._name} returned {what}, and the model has the output {missing[0]}. Return "
                f"a dict with the keys {', '.join(wanted)}, or name those to test in output_layer."
            )
        return [(name, found[name]) for name in wanted]

    def _array(self, value: Any, spec: TensorSpec) -> np.ndarray:
        where = f"reference_function: the output {spec.name} of {self._name}"
        try:
            array = np.asarray(value).copy()  # The function may fill the same buffer again.
        except Exception as error:  # As of a PyTorch tensor that needs its gradient.
            raise RequestError(f"{where} is no array: {error}") from None
        return fit_dtype(array, spec.dtype, where)
