"""Op names as users write them. A misspelt name must be an error, since denying it would deny nothing."""

from dataclasses import replace

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract.terms import Contract
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES
from tflite_testing._workers.worker import Worker

_CUSTOM_PREFIX = "custom:"


def with_exact_op_names(contract: Contract, model: InspectedModel, worker: Worker) -> Contract:
    """The terms, with every op named as a model's operator table would name it."""
    known = [*BUILTIN_NAMES.values(), *(code.name for code in model.op_codes)]
    written = (*contract.allowed_ops, *contract.denied_ops, *contract.max_op_versions)
    if any(_loose(name).startswith("flex") and name not in known for name in written):
        known += worker.call(_flex_names)

    allowed = tuple(_exact(name, known, "allowed_ops") for name in contract.allowed_ops)
    denied = tuple(_exact(name, known, "denied_ops") for name in contract.denied_ops)
    if both := sorted(set(allowed) & set(denied)):
        raise RequestError(f"allowed_ops and denied_ops both name {', '.join(both)}. Keep each in one of them.")
    versions: dict[str, int] = {}
    for name, version in contract.max_op_versions.items():
        exact = _exact(name, known, "max_op_versions")
        if versions.setdefault(exact, version) != version:
            raise RequestError(f"max_op_versions gives {exact} two values, {versions[exact]} and {version}. Keep one.")
    return replace(contract, allowed_ops=allowed, denied_ops=denied, max_op_versions=versions)


def _exact(name: str, known: list[str], term: str) -> str:
    if name.lower().startswith(_CUSTOM_PREFIX) and (custom := name[len(_CUSTOM_PREFIX) :].strip()):
        return next((other for other in known[len(BUILTIN_NAMES) :] if other.lower() == custom.lower()), custom)
    if name in known:
        return name
    if match := next((other for other in known if _loose(other) == _loose(name)), None):
        return match
    raise RequestError(
        f"{term}: there is no op {name!r}. {nearest(name, known)} "
        f"For a custom op that the model does not hold, write {_CUSTOM_PREFIX}{name}."
    )


def _loose(name: str) -> str:
    """`Conv2D`, `conv_2d` and `tfl.conv_2d` are all CONV_2D."""
    return name.lower().removeprefix("tfl.").replace("_", "")


def _flex_names() -> list[str]:
    return [f"Flex{name}" for name in dir(import_tensorflow().raw_ops) if name[0].isupper()]
