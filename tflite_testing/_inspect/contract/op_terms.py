"""The terms about which ops a model holds."""

from collections.abc import Collection

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.contract.listing import TermVerdict, none_of
from tflite_testing._tflite.flatbuffer import Op


def allowed_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return none_of([op for op in model.all_ops() if not _is_among(op, names)], "outside the list")


def denied_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return none_of([op for op in model.all_ops() if _is_among(op, names)], "on the list")


def allow_flex(model: InspectedModel, _: bool) -> TermVerdict:
    return none_of([op for op in model.all_ops() if op.code.is_flex], "in need of the Flex delegate")


def allow_custom_ops(model: InspectedModel, _: bool) -> TermVerdict:
    return none_of([op for op in model.all_ops() if op.code.custom is not None and not op.code.is_flex], "custom")


def _is_among(op: Op, names: Collection[str]) -> bool:
    """The name CUSTOM stands for every custom and Flex op."""
    return op.code.name in names or op.code.builtin in names
