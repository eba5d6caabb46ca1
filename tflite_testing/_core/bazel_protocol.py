"""Implements Bazel's test protocol: sharding, and the JUnit file that XML_OUTPUT_FILE names.

Outside Bazel, an existing JUnit file is replaced only if this library wrote it.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_bytes

# These identify our files: other tools add attributes such as a time or a host.
_SUITE_ATTRIBUTES = {"name", "tests", "failures", "errors", "skipped"}


def requested_junit_path() -> Path | None:
    """Returns the path in XML_OUTPUT_FILE, or None if that variable is not set."""
    return Path(text) if (text := os.environ.get("XML_OUTPUT_FILE")) else None


def remove_old_junit(path: Path | None) -> None:
    """Removes the JUnit file of an earlier run. Raises RequestError if `path` is a file that we did not write."""
    if path is not None and path.is_file():
        _check_replaceable(path)
        path.unlink()


def write_junit(path: Path, content: bytes) -> None:
    """Writes a JUnit file. Raises RequestError if that would replace a file that we did not write."""
    if path.is_file():
        _check_replaceable(path)
    write_bytes(path, content)


def _check_replaceable(path: Path) -> None:
    outputs = os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR")
    belongs_to_bazel = outputs and Path(outputs).with_name("test.xml") == path
    if not belongs_to_bazel and path.stat().st_size and not _is_ours(path):
        raise RequestError(f"XML_OUTPUT_FILE is {path}, which tflite-testing did not write. Name another file.")


def _is_ours(path: Path) -> bool:
    """Returns whether the file has exactly the elements and attributes of the JUnit files that we write."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError):
        return False
    if root.tag != "testsuites" or len(root) != 1 or root[0].attrib.keys() != _SUITE_ATTRIBUTES:
        return False
    repeats_totals = root.attrib == {name: value for name, value in root[0].items() if name != "skipped"}
    return repeats_totals and all(case.attrib.keys() == {"name", "classname"} for case in root[0])


def bazel_shard() -> tuple[int, int]:
    """Returns this test's shard index and the number of shards, and tells Bazel that the test supports sharding."""
    shard, count = os.environ.get("TEST_SHARD_INDEX", "0"), os.environ.get("TEST_TOTAL_SHARDS", "1")
    if not (shard.isdecimal() and count.isdecimal() and int(shard) < int(count)):
        raise RequestError(f"There is no shard {shard} of {count}. Check TEST_SHARD_INDEX and TEST_TOTAL_SHARDS.")
    if status_file := os.environ.get("TEST_SHARD_STATUS_FILE"):
        Path(status_file).touch()
    return int(shard), int(count)
