"""Finds the inputs or outputs that a user's name stands for: `name`, an alias, or `signature/name`."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

from tflite_testing._base.errors import RequestError, nearest
from tflite_testing._base.tensors import Signature, TensorSpec

T = TypeVar("T")
Side = Literal["inputs", "outputs"]


def spellings(signature_key: str, spec: TensorSpec) -> list[str]:
    """The most specific first."""
    names = [spec.name, *spec.aliases]
    return [*(f"{signature_key}/{name}" for name in names), *names]


def look_up(entries: Mapping[str, T], signature_key: str, spec: TensorSpec) -> T | None:
    return next((entries[name] for name in spellings(signature_key, spec) if name in entries), None)


def check_names(names: Iterable[str], signatures: Iterable[Signature], side: Side, where: str) -> None:
    """Refuses a name that stands for nothing, since a misspelt one would silently have no effect."""
    specs = [(signature.key, spec) for signature in signatures for spec in getattr(signature, side).values()]
    known = {name for key, spec in specs for name in spellings(key, spec)}
    for name in names:
        if name not in known:
            plain = dict.fromkeys(other for _, spec in specs for other in (spec.name, *spec.aliases))
            raise RequestError(f"{where}: the model has no {side[:-1]} named {name!r}. {nearest(name, plain)}")
