"""Makes any text fit to stand in an XML or HTML document."""

import re

# XML 1.0 has no way to write these, not even as character references.
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def writable(text: str) -> str:
    """Spells out control characters and lone surrogates as Python would: `\\x1b`."""
    return _UNWRITABLE.sub(lambda match: ascii(match.group())[1:-1], text)
