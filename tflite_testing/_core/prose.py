"""Lists and counts as sentences give them, and text that is safe in XML, HTML or one line of a verdict."""

import re
from collections.abc import Sequence

# XML 1.0 has no way to write these, not even as character references.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def first_few(items: Sequence[str], most: int) -> str:
    """Such as "a, b and 3 more"."""
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def writable(text: str) -> str:
    """Spells out control characters and lone surrogates as Python would: `\\x1b`."""
    return _UNWRITABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    """Spells out line breaks too, with which a name in a file could forge a line of ours."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def hanging(text: str) -> str:
    """For a message that may have lines of its own. Only its first starts where a verdict does."""
    return "\n  ".join(map(writable, text.splitlines()))
