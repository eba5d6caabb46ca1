"""The faults that a user knows of already: a text file with a name on each line, and a reason after it."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from tflite_testing._core.errors import RequestError

_BULLET = re.compile(r"^(?:(?:[*+>\u2013\u2014-]|\(?\d+[.)])\s+|[\u00b7\u2022\u25e6\u25aa]\s*|\[[ xX]\]\s+)+")
_BOLD = re.compile(r"^\*\*([^*].*?)\*\*")
_LINE = re.compile(r"[`\"'\u2018\u201c]?([\w*-]+)/?[`\"'\u2019\u201d]?(?:[\s:#]+(.*))?")
# The shortest words in a name, such as gpu and add, have three letters.
_WORD = re.compile(r"[^\W_]{3}")


class KnownNames:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._reasons: dict[str, str] = {}
        for path in paths:
            for number, line in enumerate(map(str.strip, _lines(path)), 1):
                entry = _BOLD.sub(r"\1", _BULLET.sub("", line))
                if not entry or entry.startswith("#"):
                    continue
                if not (match := _LINE.fullmatch(entry)):
                    raise RequestError(
                        f"{path}, line {number}: {line[:80]!r} is no fault's name. Write one name on each line, as its "
                        "folder has it, and any reason after a colon."
                    )
                if "*" in match[1] and not _WORD.search(match[1]):
                    raise RequestError(
                        f"{path}, line {number}: the pattern {match[1]} would accept almost any bug. Write the bug's "
                        "name, or at least one word of it, as in gpu-mismatch-*."
                    )
                self._reasons[match[1].lower()] = match[2] or f"It is listed in {path.name}."

    def reason(self, name: str) -> str | None:
        return next((why for pattern, why in self._reasons.items() if fnmatch.fnmatchcase(name, pattern)), None)

    def unseen(self, names: Iterable[str]) -> list[str]:
        """The lines that stand for none of these."""
        return [pattern for pattern in self._reasons if not fnmatch.filter(names, pattern)]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save the known faults in that encoding.") from None
