"""Finds the inputs or outputs that a user refers to by `name`, by an alias, or by `signature/name`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypeVar

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.tensors import Signature, TensorSpec

T = TypeVar("T")
Side = Literal["inputs", "outputs"]


def spellings(signature_key: str, spec: TensorSpec) -> list[str]:
    """Returns every name by which a user can refer to an input or output, the most specific first."""
    names = [spec.name, *spec.aliases]
    return [*(f"{signature_key}/{name}" for name in names), *names]


def look_up(entries: Mapping[str, T], signature_key: str, spec: TensorSpec) -> T | None:
    """Returns the value in `entries` whose key is the most specific name of the input or output, or None."""
    return next((entries[name] for name in spellings(signature_key, spec) if name in entries), None)


def matches(name: str, signatures: Iterable[Signature], side: Side) -> list[tuple[str, TensorSpec]]:
    """Returns (signature key, spec) for each input or output called `name`. Aliases count only if no name matches."""
    specs = [(signature.key, spec) for signature in signatures for spec in getattr(signature, side).values()]
    exact = [(key, spec) for key, spec in specs if name in (spec.name, f"{key}/{spec.name}")]
    return exact or [(key, spec) for key, spec in specs if name in spellings(key, spec)]


def find(name: str, signatures: Collection[Signature], side: Side, complaint: str) -> list[tuple[str, TensorSpec]]:
    """Returns (signature key, spec) for each input or output called `name`, or raises RequestError if there is none.

    The error's message starts with `complaint`. Without the error, a misspelt name would silently have no effect.
    """
    if found := matches(name, signatures, side):
        return found
    specs = [spec for signature in signatures for spec in getattr(signature, side).values()]
    known = dict.fromkeys(other for spec in specs for other in (spec.name, *spec.aliases))
    raise RequestError(f"{complaint} {name!r}. {nearest(name, known)}")


def check_names(names: Iterable[str], signatures: Collection[Signature], side: Side, where: str) -> None:
    """Raises RequestError if any of `names` matches no input or output. `where` names the option in the message."""
    for name in names:
        find(name, signatures, side, f"{where}: the model has no {side[:-1]} named")


def as_identifier(name: str) -> str:
    """Replaces the punctuation in a name with underscores."""
    return re.sub(r"\W", "_", name)
