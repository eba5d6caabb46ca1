"""Findings as data, and the one verdict on them.

A *fact* is a statement with its figures. A *finding* is a fact that fails a test. Only `_report` turns facts into
sentences, so no verdict, diagnosis or name of a bug can depend on their wording.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Phase = Literal["convert", "reference", "bind", "run", "compare", "accuracy", "audit", "baseline", "bound"]
Verdict = Literal["pass", "fail", "expected failure", "unexpected pass"]
PASSING = ("pass", "expected failure")
QUALITY_FIGURES = ("sqnr_db", "agreement", "max_error", "bugs")
OWN_METRIC = "metric"  # What a bound calls the user's own metric.
LOWER_IS_BETTER = ("mae", "max_error", "bugs")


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
        plain = (value for value in self.figures.values() if isinstance(value, int | float | str))
        return hash((self.name, frozenset(plain)))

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

    def changed(self, name: str, **figures: Any) -> "Fact":
        """Returns a copy in which each fact of that name, at any depth, has other figures."""
        inner = {key: _changed(value, name, figures) for key, value in self.figures.items()}
        return Fact(self.name, **(inner | figures if self.name == name else inner))

    def to_json(self) -> dict[str, Any]:
        return {"fact": self.name, **{key: _to_json(value) for key, value in self.figures.items()}}


Statement = Fact | str  # Text comes from an error, another program or the user.


@dataclass(frozen=True)
class Finding:
    """`kind` is convert, run, mismatch or vacuous, and `phase` is the step of the test that found it.

    `outputs` are those that it concerns, as signature/name. With `in_values`, the model's values of those outputs are
    the cause, so their worst sample shows it and a diagnosis can start there. `op` is the op at fault, if it is known.
    """

    kind: str
    phase: Phase
    fact: Statement
    outputs: tuple[str, ...] = ()
    in_values: bool = False
    op: "WrongOp | None" = None

    def find(self, name: str) -> Fact | None:
        """Returns its first fact of that name, at any depth."""
        facts = self.fact.walk() if isinstance(self.fact, Fact) else ()
        return next((fact for fact in facts if fact.name == name), None)

    def without_tolerance(self) -> Statement:
        """Returns its fact without the offer of a tolerance that would pass."""
        return self.fact.changed("past_tolerance", needed=None) if isinstance(self.fact, Fact) else self.fact


@dataclass(frozen=True)
class WrongOp:
    """An op of the TFLite model. Errors are relative: 0.01 is 1%, and may be infinite."""

    subgraph: int
    index: int
    kernel: str
    layer: str
    error_in: float
    error_out: float


@dataclass(frozen=True)
class Bound:
    """The worst value of a figure that an expected failure accepts: for one output, or with None for all."""

    output: str | None
    figure: str
    value: float


@dataclass(frozen=True)
class ExpectedFailure:
    """An entry of expected_failures. Without `outputs`, it covers every finding of its kind."""

    kind: str
    reason: str
    outputs: tuple[str, ...] = ()
    bounds: tuple[Bound, ...] = ()

    def covers(self, finding: Finding) -> bool:
        if finding.kind != self.kind or finding.phase == "bound":
            return False
        return not self.outputs or (bool(finding.outputs) and set(finding.outputs) <= set(self.outputs))

    def stale_outputs(self, findings: Sequence[Finding]) -> list[str]:
        """Returns the outputs that it names, and that are correct in every signature."""
        wrong = {name.partition("/")[2] for finding in findings for name in finding.outputs}
        return [name for name in dict.fromkeys(name.partition("/")[2] for name in self.outputs) if name not in wrong]


def verdict(findings: Sequence[Finding], expected: ExpectedFailure | None = None) -> Verdict:
    """Decides every model test, and every candidate that a workaround, `tune`, `shrink` or `fuzz` tries."""
    if expected is None:
        return "fail" if findings else "pass"
    if not all(map(expected.covers, findings)):
        return "fail"
    return "unexpected pass" if not findings or expected.stale_outputs(findings) else "expected failure"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | Iterator) else value


def _changed(value: Any, name: str, figures: dict[str, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_changed(item, name, figures) for item in value)
    return value.changed(name, **figures) if isinstance(value, Fact) else value


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    return value.to_json() if isinstance(value, Fact) else value
