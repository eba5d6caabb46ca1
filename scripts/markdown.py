"""The tables of generated pages."""

from collections.abc import Iterable


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(headings: list[str], rows: list[str]) -> str:
    return "\n".join([row(headings), "|---" * len(headings) + "|", *rows])
