"""Findings as data, and the function that turns them into a verdict.

A *fact* is a named statement with its figures. A *finding* is a fact that fails a test. Only `_report` turns facts into
sentences, so no verdict, diagnosis or name of a bug can depend on their wording.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Phase = Literal["convert", "reference", "bind", "run", "compare", "accuracy", "audit", "baseline", "bound"]
Verdict = Literal["pass", "fail", "expected failure", "unexpected pass"]
PASSING = ("pass", "expected failure")
QUALITY_FIGURES = ("sqnr_db", "agreement", "max_error", "bugs")
OWN_METRIC = "metric"  # The name of the user's custom metric in a bound.
LOWER_IS_BETTER = ("mae", "max_error", "bugs")


class Fact:
    """A named statement with its figures: numbers, names, text from other programs, nested facts, or tuples of those.

    The function of the same name in `_report/wording/` takes the figures as keyword arguments and writes the sentence.
    A test checks each use against that function, so write the name as a literal.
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
        scalars = (value for value in self.figures.values() if isinstance(value, int | float | str))
        return hash((self.name, frozenset(scalars)))

    def __repr__(self) -> str:
        return f"Fact({', '.join([repr(self.name), *(f'{key}={value!r}' for key, value in self.figures.items())])})"

    def walk(self) -> Iterator["Fact"]:
        """Yields this fact and every fact nested in its figures, at any depth."""
        yield self
        pending = list(self.figures.values())
        for value in pending:
            if isinstance(value, Fact):
                yield from value.walk()
            elif isinstance(value, tuple):
                pending += value

    def changed(self, name: str, **figures: Any) -> "Fact":
        """Returns a copy in which every fact called `name`, at any depth, is updated with the given figures."""
        inner = {key: _changed(value, name, figures) for key, value in self.figures.items()}
        return Fact(self.name, **(inner | figures if self.name == name else inner))

    def to_json(self) -> dict[str, Any]:
        return {"fact": self.name, **{key: _to_json(value) for key, value in self.figures.items()}}


Statement = Fact | str  # A string comes from an error, another program or the user.


@dataclass(frozen=True)
class Finding:
    """One reason why a test fails."""

    kind: str  # convert, run, mismatch, vacuous or cost.
    phase: Phase  # The step of the test that found it.
    fact: Statement
    outputs: tuple[str, ...] = ()  # The affected outputs, as signature/name.
    in_values: bool = False  # Those outputs have wrong values, so a diagnosis can start from their worst sample.
    op: "WrongOp | None" = None  # The op that causes it, if that is known.

    def find(self, name: str) -> Fact | None:
        """Returns the first fact called `name` in this finding, at any depth, or None."""
        facts = self.fact.walk() if isinstance(self.fact, Fact) else ()
        return next((fact for fact in facts if fact.name == name), None)


@dataclass(frozen=True)
class WrongOp:
    """The op of the TFLite model that causes a failure. Errors are relative (0.01 is 1%), and may be infinite."""

    subgraph: int
    index: int
    kernel: str
    layer: str
    error_in: float
    error_out: float
    origin: str = ""  # Where the user can find the layer, such as a line of code.


@dataclass(frozen=True)
class Bound:
    """The worst value of a metric that an expected failure accepts. If `output` is None, it applies to all outputs."""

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
        """Returns whether this entry expects the finding. A finding that a bound was exceeded is never expected."""
        if finding.kind != self.kind or finding.phase == "bound":
            return False
        return not self.outputs or (bool(finding.outputs) and set(finding.outputs) <= set(self.outputs))

    def stale_outputs(self, findings: Sequence[Finding]) -> list[str]:
        """Returns the outputs that this entry expects to fail, but that have no finding in any signature."""
        wrong = {name.partition("/")[2] for finding in findings for name in finding.outputs}
        return [name for name in dict.fromkeys(name.partition("/")[2] for name in self.outputs) if name not in wrong]


def verdict(findings: Sequence[Finding], expected: ExpectedFailure | None = None) -> Verdict:
    """Returns the verdict for a set of findings, given the failure that is expected, if any.

    This decides every model test, and every candidate that a workaround, `tune`, `shrink` or `fuzz` tries.
    """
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
