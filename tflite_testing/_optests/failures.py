"""Formats failed cases in groups, since one bug usually shows in many cases and in every mode."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

_CASES_SHOWN = 12
_LINES_SHOWN = 8
_MAX_LINE_LENGTH = 400
_VARIANTS_PER_SET = 8  # Four conversion modes, with and without XNNPACK.


@dataclass(frozen=True)
class CaseFailure:
    """A failure of one case, or of a whole set, to be printed."""

    set_name: str
    stem: str  # The name of its archive, without `.zip`.
    key: str  # The case's parameters. Empty for a failure of the whole set.
    symptom: str
    text: str
    label: str


def describe(failures: Iterable[CaseFailure], show_all: bool = False) -> str:
    """Returns the text that lists the failures, grouped by set, symptom and message (ignoring numbers).

    Long messages and long lists of cases are shortened, unless `show_all` is set.
    """
    groups: dict[tuple[str, str, str], list[CaseFailure]] = {}
    for failure in failures:
        without_numbers = re.sub(r"[-+\d.,e]*\d[\d,]*", "", failure.text[:_MAX_LINE_LENGTH])
        groups.setdefault((failure.set_name, failure.symptom, without_numbers), []).append(failure)
    return "".join(_describe_group(group, show_all) for group in groups.values())


def _describe_group(group: list[CaseFailure], show_all: bool) -> str:
    first = group[0]
    by_key: dict[str, list[CaseFailure]] = {}
    for failure in group:
        by_key.setdefault(failure.key, []).append(failure)
    lines = first.text.splitlines()
    lines = lines if show_all else [line[:_MAX_LINE_LENGTH] for line in lines[:_LINES_SHOWN]]
    for failures in list(by_key.values())[: None if show_all else _CASES_SHOWN]:
        variants = (failure.stem.removeprefix(failure.set_name).lstrip("_") or "default" for failure in failures)
        where = "every variant" if len(failures) == _VARIANTS_PER_SET else " ".join(variants)
        lines.append(f"- {failures[0].label}" + (f"  [{where}]" if len(failures) > 1 else ""))
        if show_all and failures[0].text != first.text:
            lines.append(textwrap.indent(failures[0].text, "    "))
    if len(by_key) > _CASES_SHOWN and not show_all:
        lines.append(f"- and {len(by_key) - _CASES_SHOWN} more; pass --all_failures to list them")
    return f"FAIL {first.set_name} ({first.symptom})\n" + textwrap.indent("\n".join(lines), "  ") + "\n"
