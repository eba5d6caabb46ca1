"""Formats lists and counts for messages, and escapes text for XML, HTML and the terminal."""

import re
from collections.abc import Sequence

# XML 1.0 has no way to write these, not even as character references.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def first_few(items: Sequence[str], most: int) -> str:
    """Joins at most `most` items with commas and counts the rest, as in "a, b and 3 more"."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun in the singular or plural, as in "1 op" or "2,000 ops"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def writable(text: str) -> str:
    """Escapes the characters that XML cannot contain (control characters and lone surrogates) as Python would."""
    return _UNWRITABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    """Escapes line breaks and other unprintable characters, so that a name cannot fake a line of our output."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def with_hanging_indent(text: str) -> str:
    """Escapes a message and indents all its lines but the first, so that they cannot be mistaken for a verdict."""
    return "\n  ".join(map(writable, text.splitlines()))
