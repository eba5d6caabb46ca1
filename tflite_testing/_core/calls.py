"""One invocation of a signature, and where it stands in a test."""

from dataclasses import dataclass

# The kinds of sample that stand for ordinary use. They alone set an output's usual scale and its quality figures.
ORDINARY_KINDS = ("random", "recorded")
ALL_ZERO = "silence"  # The kind of the one sample that is all zeros, as reports and failing samples spell it.


@dataclass(frozen=True)
class Call:
    """`kind` is random, recorded, ALL_ZERO, edge or nonfinite, and `sample` counts within that kind.

    A test is a series of episodes, each on a new interpreter. `fresh` marks an episode's first round of calls, and
    `again` a sample that another episode has as its fresh one. `step` counts the steps of a rollout.
    `depth` counts the rounds of the long episode that a model with state gets, from its third.
    """

    signature: str = ""
    kind: str = "random"
    sample: int = 0
    fresh: bool = True
    again: bool = False
    step: int | None = None
    depth: int = 0

    @property
    def ordinary(self) -> bool:
        return self.kind in ORDINARY_KINDS

    def describe(self) -> str:
        sample = "the all-zero sample (silence)" if self.kind == ALL_ZERO else f"{self.kind} sample {self.sample}"
        if self.step is not None:
            return f"{sample}, step {self.step}"
        if self.depth:
            return f"{sample}, as call {self.depth + 1} on one interpreter"
        return sample if self.fresh else f"{sample}, on an interpreter that had been called before"


CallSequence = list[Call]
Slot = tuple[str, str]  # A signature's key, and the name of one of its inputs or outputs.
