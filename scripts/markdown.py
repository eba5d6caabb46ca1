"""Markdown tables and heading anchors for the generated pages."""

import re
from collections.abc import Iterable


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(headings: list[str], rows: list[str]) -> str:
    return "\n".join([row(headings), "|---" * len(headings) + "|", *rows])


def anchor_of(heading: str) -> str:
    """Returns the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
