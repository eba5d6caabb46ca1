"""The term `expected_signatures`: exactly these keys, and in each exactly these names, dtypes and shapes."""

import json
from collections.abc import Iterator

from tflite_testing._core.prose import counted
from tflite_testing._core.tensors import Signature, TensorSpec, format_shape
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract.listing import TermVerdict
from tflite_testing._inspect.contract.signature_notation import SIDES, ExpectedSignature, ExpectedTensor
from tflite_testing._options.parsing import tensor_name


def expected_signatures(model: InspectedModel, expected: dict[str, ExpectedSignature]) -> TermVerdict:
    actual = model.signatures()
    # A model without signatures can still be held to its tensors, but it does not have the bare key.
    if not model.has_signatures and not any(expected.values()):
        return TermVerdict(False, "the model has no signatures", _as_written(actual))
    differences = list(_differences(expected, actual))
    if differences:
        return TermVerdict(False, counted(len(differences), "difference"), (*differences, *_as_written(actual)))
    if not model.has_signatures:
        return TermVerdict(
            True, "the inputs and outputs are as expected, by their tensors' names: there is no signature"
        )
    return TermVerdict(True, f"{', '.join(actual)} as expected")


def _differences(expected: dict[str, ExpectedSignature], actual: dict[str, Signature]) -> Iterator[str]:
    yield from (f"The signature {key} is missing." for key in expected if key not in actual)
    yield from (f"The signature {key} is not expected." for key in actual if key not in expected)
    for key, signature in actual.items():
        for side, tensors in expected.get(key, {}).items():
            specs = {tensor_name(name): spec for name, spec in getattr(signature, side).items()}
            for name in tensors | specs:
                if problem := _problem(tensors.get(name), specs.get(name)):
                    yield f"{key}: the {side.removesuffix('s')} {name} {problem}."


def _problem(expected: ExpectedTensor | None, spec: TensorSpec | None) -> str | None:
    if spec is None:
        return "is missing"
    if expected is None:
        return "is not expected"
    shape = "" if expected.shape is None else format_shape(None if isinstance(expected.shape, str) else expected.shape)
    if expected.dtype in (None, spec.dtype) and shape in ("", format_shape(spec.shape)):
        return None
    unranked = ", of unknown rank" * (spec.shape is None)
    return f"is {spec.describe()}{unranked}, not {expected.dtype or ''}{shape}"


def _as_written(signatures: dict[str, Signature]) -> tuple[str, ...]:
    value = {
        key: {side: {name: spec.describe() for name, spec in getattr(signature, side).items()} for side in SIDES}
        for key, signature in signatures.items()
    }
    return ("To accept the model as it is:", f"  expected_signatures = {json.dumps(value, ensure_ascii=False)}")
