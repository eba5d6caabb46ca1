"""Makes any text fit to stand in an XML or HTML document, or among the lines of a verdict."""

import re

# XML 1.0 has no way to write these, not even as character references.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def writable(text: str) -> str:
    """Spells out control characters and lone surrogates as Python would: `\\x1b`."""
    return _UNWRITABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    """Spells out line breaks too, with which a name in a file could forge a line of ours."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def hanging(text: str) -> str:
    """For a message that may have lines of its own. Only its first starts where a verdict does."""
    return "\n  ".join(map(writable, text.splitlines()))
