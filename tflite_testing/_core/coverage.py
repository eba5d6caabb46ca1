"""Which parts of a model a test's samples reached, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

GoalKind = Literal["branch", "comparison", "choice", "clamp", "row", "position", "key", "channel"]


@dataclass(frozen=True)
class Gap:
    """An op in which the samples missed `missed` of `total` goals of one kind, such as the two branches of an IF."""

    kind: GoalKind
    op: str
    layer: str
    missed: int
    total: int


@dataclass(frozen=True)
class Coverage:
    """What the samples reached. `totals` counts the model's goals by kind, and `gaps` has the ops with missed ones.

    It was measured on `calls` calls, which may be fewer than the test made. If that is 0, `unmeasured` says why:
    "size" for a model that is too large, or "run" for one that the builtin kernels cannot run.
    """

    totals: dict[GoalKind, int]
    gaps: tuple[Gap, ...] = ()
    calls: int = 0
    unmeasured: Literal["size", "run"] | None = None

    def missed(self) -> dict[GoalKind, int]:
        """Returns the number of missed goals of each kind that has any."""
        counts = {kind: sum(gap.missed for gap in self.gaps if gap.kind == kind) for kind in self.totals}
        return {kind: count for kind, count in counts.items() if count}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Coverage":
        """Rebuilds a coverage from the result of `dataclasses.asdict`."""
        gaps = tuple(Gap(**gap) for gap in fields["gaps"])
        return cls(fields["totals"], gaps, fields["calls"], fields["unmeasured"])
