"""One invocation of a signature, and its position in a test."""

from dataclasses import dataclass

# The kinds of sample that represent normal use. Only these set an output's typical size and its quality metrics.
ORDINARY_KINDS = ("random", "recorded")
ALL_ZERO = "silence"  # The kind of the all-zero sample, as it is stored in reports and failing samples.
SEARCHED = "searched"  # The kind of the samples that a search found, because they reach more of the model.


@dataclass(frozen=True)
class Call:
    """One invocation of a signature on one sample. A test consists of call sequences, each on a new interpreter."""

    signature: str = ""
    kind: str = "random"  # random, recorded, ALL_ZERO, SEARCHED, edge or nonfinite.
    sample: int = 0  # The index among the samples of that kind.
    fresh: bool = True  # The call is in the first round of its sequence.
    again: bool = False  # Another sequence has the same sample in its first round.
    step: int | None = None  # The step of a rollout.
    depth: int = 0  # The round in the long sequence that a stateful model gets. It is 0 for the first two rounds.

    @property
    def ordinary(self) -> bool:
        """Whether the sample is a normal input (random or test data), rather than all zeros or an edge case."""
        return self.kind in ORDINARY_KINDS

    def describe(self) -> str:
        """Returns a phrase that identifies this call in a message, such as "random sample 3, step 2"."""
        kind = "test" if self.kind == "recorded" else self.kind
        sample = "the all-zero sample" if self.kind == ALL_ZERO else f"{kind} sample {self.sample}"
        if self.step is not None:
            return f"{sample}, step {self.step}"
        if self.depth:
            return f"{sample}, as call {self.depth + 1} on one interpreter"
        return sample if self.fresh else f"{sample}, on an interpreter that had been called before"


CallSequence = list[Call]
Slot = tuple[str, str]  # A signature's key, and the name of one of its inputs or outputs.
