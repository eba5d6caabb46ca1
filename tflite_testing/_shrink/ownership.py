"""Tells the files of an earlier reproducer from the user's, so that only the former are replaced.

The last line of a reproducer's README, a Markdown comment, has each file's checksum.
"""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_bytes

README, SCRIPT = "README.md", "reproduce.py"
FILE_NAMES = (
    SCRIPT,
    "model.pb",
    "model.tflite",
    "reference.tflite",
    "inputs.npz",
    "calibration.npz",
    "on_device.py",
    README,
)
_CHECKSUMS = re.compile(rb"\n\[//\]: # \(checksums ([^()\n]*)\)\n")
# A reproducer of release 0.1.0 has no checksums. Its script has these settings, and its README names its files.
_SCRIPT_WITHOUT_CHECKSUMS = re.compile(rb"^SETTINGS = \\\n\{'inputs': .*^ 'is_stateless': ", re.MULTILINE | re.DOTALL)
_LISTED_FILE = re.compile(rb"^\| `([\w.]+)` \||`(on_device\.py)`", re.MULTILINE)


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files that are there as `shrink` or `fuzz` wrote them."""
    present = {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).is_file()}
    readme = present.get(README, b"")
    if found := _CHECKSUMS.search(readme):
        present[README] = readme.replace(found[0], b"", 1)
        return {name for name, content in present.items() if _entry(name, content).encode() in found[1].split()}
    listed = {(in_table or in_text).decode() for in_table, in_text in _LISTED_FILE.findall(readme)}
    if "inputs.npz" in listed and _SCRIPT_WITHOUT_CHECKSUMS.search(present.get(SCRIPT, b"")):
        return present.keys() & {README, SCRIPT, *listed}
    return set()


def check_replaceable(folder: Path) -> None:
    """Raises RequestError if a name that a reproducer may need is that of a file which the user wrote or edited."""
    own = own_files(folder)
    if others := [name for name in FILE_NAMES if name not in own and (folder / name).exists()]:
        raise RequestError(
            f"{folder} holds files of yours, or files that you have edited: {', '.join(others)}. "
            "Move them, or name a new folder as --output_dir."
        )


def remove_reproducer(folder: Path) -> None:
    for name in sorted(own_files(folder), key=FILE_NAMES.index):  # The README vouches for the others, so it goes last.
        (folder / name).unlink()


def replace_reproducer(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files in the place of an earlier reproducer. Raises RequestError if the user's are in the way."""
    check_replaceable(folder)
    files = {**files, README: _CHECKSUMS.sub(b"", files[README])}
    entries = " ".join(_entry(name, files[name]) for name in FILE_NAMES if name in files)
    remove_reproducer(folder)
    write_bytes(folder / README, files.pop(README) + f"\n[//]: # (checksums {entries})\n".encode())
    for name, content in files.items():
        write_bytes(folder / name, content)


def _entry(name: str, content: bytes) -> str:
    return f"{name}:{zlib.crc32(content):08x}"
