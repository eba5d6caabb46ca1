"""The runners for a reference other than the source: another TFLite model, or the user's Python function."""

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
    """Runs a TFLite model as the reference, with the user's host_custom_ops."""

    def __init__(self, model: Flatbuffer, request: ReferenceRequest) -> None:
        super().__init__(model, request.source, request.device.host_custom_ops)
        self.load()  # Report a model that does not load, even if no call is made.

    def unrunnable(self, reason: str) -> RequestError:
        return UnrunnableReference(reason)


class FunctionRunner(Runner):
    """Runs the user's reference_function. A function has no signatures, so it gets those of the tested model."""

    def __init__(self, model: Flatbuffer, request: ReferenceRequest) -> None:
        self._signatures, self._name = selected_signatures(model, request.source), request.describe()
        self._function = find_attribute(self._name, request.source.py_srcs, "reference_function")
        if not callable(self._function):
            raise RequestError(
                f"reference_function: {self._name} is a {type(self._function).__name__}, not a function."
            )

    def signatures(self) -> dict[str, Signature]:
        return self._signatures

    def may_be_random(self, key: str) -> bool:
        return True

    def run(self, key: str, inputs: Tensors) -> Tensors:
        try:
            returned = self._function({name: value.copy() for name, value in inputs.items()})
        except Exception as error:
            raise InputsRejected(f"{self._name} raised {type(error).__name__}: {error}") from None
        signature = self._signatures[key]
        return {name: self._array(value, signature.outputs[name]) for name, value in self._by_name(returned, signature)}

    def _by_name(self, returned: Any, signature: Signature) -> list[tuple[str, Any]]:
        """Pairs each output name of the signature with its value in what the function returned.

        Extra values are ignored. If there is only one output and one value, the value needs no name.
        """
        wanted = list(signature.outputs)
        given = {tensor_name(str(name)): returned[name] for name in returned} if isinstance(returned, Mapping) else {}
        found = {spec.name: given[name] for name in given for _, spec in matches(name, [signature], "outputs")}
        is_array = not isinstance(returned, Mapping) and hasattr(returned, "__array__")
        values = [returned] if is_array else list(given.values())
        if len(wanted) == len(values) == 1:
            return [(wanted[0], values[0])]
        if missing := [name for name in wanted if name not in found]:
            what = f"the keys {', '.join(given)}" if given else f"a {type(returned).__name__}"
            raise RequestError(
                f"reference_function: {self._name} returned {what}, and the model has the output {missing[0]}. Return "
                f"a dict with the keys {', '.join(wanted)}, or name those to test in output_layer."
            )
        return [(name, found[name]) for name in wanted]

    def _array(self, value: Any, spec: TensorSpec) -> np.ndarray:
        where = f"reference_function: the output {spec.name} of {self._name}"
        try:
            array = np.asarray(value).copy()  # The function may reuse its buffer in the next call.
        except Exception as error:  # For example, a PyTorch tensor that requires a gradient.
            raise RequestError(f"{where} is not an array: {error}") from None
        return fit_dtype(array, spec.dtype, where)
