"""What a result says, as data. Only `_report` turns it into sentences, so no code can depend on their wording."""

from collections.abc import Iterator
from typing import Any


class Fact:
    """A named statement with its figures: numbers, names, text from other programs, further facts, or tuples of those.

    The function of the same name in `_report/wording/` takes the figures as keywords and writes the sentence. A test
    checks each use against that function, so write the name as a literal.
    """

    __slots__ = ("figures", "name")

    def __init__(self, name: str, /, **figures: Any) -> None:
        self.name = name
        self.figures = {key: _frozen(value) for key, value in figures.items()}

    def __getitem__(self, figure: str) -> Any:
        return self.figures[figure]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fact) and (self.name, self.figures) == (other.name, other.figures)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Fact({', '.join([repr(self.name), *(f'{key}={value!r}' for key, value in self.figures.items())])})"

    def walk(self) -> Iterator["Fact"]:
        """Yields this fact and every fact among its figures, at any depth."""
        yield self
        pending = list(self.figures.values())
        for value in pending:
            if isinstance(value, Fact):
                yield from value.walk()
            elif isinstance(value, tuple):
                pending += value

    def to_json(self) -> dict[str, Any]:
        return {"fact": self.name, **{key: _to_json(value) for key, value in self.figures.items()}}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Fact":
        return Fact(stored["fact"], **{key: _from_json(value) for key, value in stored.items() if key != "fact"})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | Iterator) else value


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    return value.to_json() if isinstance(value, Fact) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value))
    return Fact.from_json(value) if isinstance(value, dict) else value
