"""Finds the inputs or outputs that a user's name stands for: `name`, an alias, or `signature/name`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypeVar

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.tensors import Signature, TensorSpec

T = TypeVar("T")
Side = Literal["inputs", "outputs"]


def spellings(signature_key: str, spec: TensorSpec) -> list[str]:
    """The most specific first."""
    names = [spec.name, *spec.aliases]
    return [*(f"{signature_key}/{name}" for name in names), *names]


def look_up(entries: Mapping[str, T], signature_key: str, spec: TensorSpec) -> T | None:
    return next((entries[name] for name in spellings(signature_key, spec) if name in entries), None)


def matches(name: str, signatures: Iterable[Signature], side: Side) -> list[tuple[str, TensorSpec]]:
    """With their signatures' keys: the tensors that have it as their own name, or else as an alias."""
    specs = [(signature.key, spec) for signature in signatures for spec in getattr(signature, side).values()]
    own = [(key, spec) for key, spec in specs if name in (spec.name, f"{key}/{spec.name}")]
    return own or [(key, spec) for key, spec in specs if name in spellings(key, spec)]


def find(name: str, signatures: Collection[Signature], side: Side, complaint: str) -> list[tuple[str, TensorSpec]]:
    """Refuses a name that stands for nothing, since a misspelt one would silently have no effect."""
    if found := matches(name, signatures, side):
        return found
    specs = [spec for signature in signatures for spec in getattr(signature, side).values()]
    known = dict.fromkeys(other for spec in specs for other in (spec.name, *spec.aliases))
    raise RequestError(f"{complaint} {name!r}. {nearest(name, known)}")


def check_names(names: Iterable[str], signatures: Collection[Signature], side: Side, where: str) -> None:
    for name in names:
        find(name, signatures, side, f"{where}: the model has no {side[:-1]} named")
