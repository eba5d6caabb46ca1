"""Prints failed cases in groups, since one fault shows in many cases and in every mode."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

_CASES_SHOWN = 12
_LINES_SHOWN = 8
_WIDEST_LINE = 400


@dataclass(frozen=True)
class CaseFailure:
    set_name: str
    stem: str  # Of its archive.
    key: str  # The case's parameters. Empty for a failure of the whole set.
    symptom: str
    text: str
    label: str


def describe(failures: Iterable[CaseFailure], show_all: bool = False) -> str:
    groups: dict[tuple[str, str, str], list[CaseFailure]] = {}
    for failure in failures:
        gist = re.sub(r"[-+\d.,e]*\d[\d,]*", "", failure.text[:_WIDEST_LINE])
        groups.setdefault((failure.set_name, failure.symptom, gist), []).append(failure)
    return "".join(_describe_group(group, show_all) for group in groups.values())


def _describe_group(group: list[CaseFailure], show_all: bool) -> str:
    first = group[0]
    by_key: dict[str, list[CaseFailure]] = {}
    for failure in group:
        by_key.setdefault(failure.key, []).append(failure)
    lines = first.text.splitlines()
    lines = lines if show_all else [line[:_WIDEST_LINE] for line in lines[:_LINES_SHOWN]]
    for failures in list(by_key.values())[: None if show_all else _CASES_SHOWN]:
        variants = (failure.stem.removeprefix(failure.set_name).lstrip("_") or "default" for failure in failures)
        where = "every variant" if len(failures) == 8 else " ".join(variants)
        lines.append(f"- {failures[0].label}" + (f"  [{where}]" if len(failures) > 1 else ""))
        if show_all and failures[0].text != first.text:
            lines.append(textwrap.indent(failures[0].text, "    "))
    if len(by_key) > _CASES_SHOWN and not show_all:
        lines.append(f"- and {len(by_key) - _CASES_SHOWN} more, which --all_failures lists")
    return f"FAIL {first.set_name} ({first.symptom})\n" + textwrap.indent("\n".join(lines), "  ") + "\n"
