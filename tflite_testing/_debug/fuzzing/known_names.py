"""The faults that a user knows of already: a text file with a name on each line, and a reason after it."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from tflite_testing._base.errors import RequestError

_LINE = re.compile(r"[`\"']?([\w*-]+)/?[`\"']?(?:[\s:#]+(.*))?")


class KnownNames:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._reasons: dict[str, str] = {}
        for path in paths:
            for number, line in enumerate(_lines(path), 1):
                if match := _LINE.fullmatch(line := line.strip()):
                    self._reasons[match[1].lower()] = match[2] or f"It is listed in {path.name}."
                elif line and not line.startswith("#"):
                    raise RequestError(
                        f"{path}, line {number}: {line[:80]!r} is no fault's name. Write one name on each line, as its "
                        "folder has it, and any reason after a colon."
                    )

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
