"""Lists and counts as sentences give them."""

from collections.abc import Sequence


def first_few(items: Sequence[str], most: int) -> str:
    """Such as "a, b and 3 more"."""
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
