"""The verdict on one term. It lists the ops that break it, in a few lines however many there are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tflite_testing._core.prose import counted
from tflite_testing._tflite.flatbuffer import Op

_SHOWN_OF_EACH_KIND = 3


@dataclass(frozen=True)
class TermVerdict:
    """`headline` says what was found, whether or not the term holds."""

    holds: bool
    headline: str
    details: tuple[str, ...] = ()


def op_lines(ops: Sequence[Op], kind_of: Callable[[Op], str]) -> tuple[str, ...]:
    """Every kind of op, and the first few layers of each."""
    kinds: dict[str, list[Op]] = {}
    for op in ops:
        kinds.setdefault(kind_of(op), []).append(op)
    lines = []
    for kind, group in kinds.items():
        lines.append(f"{kind}: {counted(len(group), 'op')}")
        lines += [f"  {op.position}, layer {op.layer or '(unnamed)'}" for op in group[:_SHOWN_OF_EACH_KIND]]
        if len(group) > _SHOWN_OF_EACH_KIND:
            lines.append(f"  and {len(group) - _SHOWN_OF_EACH_KIND:,} more")
    return tuple(lines)


def op_name(op: Op) -> str:
    return op.code.name


def none_of(ops: Sequence[Op], what: str, kind_of: Callable[[Op], str] = op_name) -> TermVerdict:
    """The verdict of a term that `ops` break. `what` describes them, as in "on the list"."""
    if not ops:
        return TermVerdict(True, f"no op is {what}")
    return TermVerdict(
        False, f"{counted(len(ops), 'op')} {'is' if len(ops) == 1 else 'are'} {what}", op_lines(ops, kind_of)
    )
