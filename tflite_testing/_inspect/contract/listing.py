"""Lists the ops that break a term, in a few lines however many there are."""

from collections.abc import Callable, Sequence

from tflite_testing._inspect.analysis.model import PlacedOp
from tflite_testing._inspect.contract.terms import TermVerdict

_SHOWN_OF_EACH_KIND = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def op_lines(ops: Sequence[PlacedOp], kind_of: Callable[[PlacedOp], str]) -> tuple[str, ...]:
    """Every kind of op, and the first few layers of each."""
    kinds: dict[str, list[PlacedOp]] = {}
    for placed in ops:
        kinds.setdefault(kind_of(placed), []).append(placed)
    lines = []
    for kind, group in kinds.items():
        lines.append(f"{kind}: {counted(len(group), 'op')}")
        lines += [f"  {placed.position}, layer {placed.layer or '(unnamed)'}" for placed in group[:_SHOWN_OF_EACH_KIND]]
        if len(group) > _SHOWN_OF_EACH_KIND:
            lines.append(f"  and {len(group) - _SHOWN_OF_EACH_KIND:,} more")
    return tuple(lines)


def op_name(placed: PlacedOp) -> str:
    return placed.code.name


def none_of(ops: Sequence[PlacedOp], what: str, kind_of: Callable[[PlacedOp], str] = op_name) -> TermVerdict:
    """The verdict of a term that `ops` break. `what` describes them, as in "on the list"."""
    if not ops:
        return TermVerdict(True, f"no op is {what}")
    return TermVerdict(
        False, f"{counted(len(ops), 'op')} {'is' if len(ops) == 1 else 'are'} {what}", op_lines(ops, kind_of)
    )
