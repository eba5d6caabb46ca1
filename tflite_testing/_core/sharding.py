"""Bazel's protocol for a test that is split into shards."""

import os
from pathlib import Path

from tflite_testing._core.errors import RequestError


def bazel_shard() -> tuple[int, int]:
    """This one's number, and their count. It tells Bazel that the test shards."""
    shard, count = os.environ.get("TEST_SHARD_INDEX", "0"), os.environ.get("TEST_TOTAL_SHARDS", "1")
    if not (shard.isdecimal() and count.isdecimal() and int(shard) < int(count)):
        raise RequestError(f"There is no shard {shard} of {count}. Check TEST_SHARD_INDEX and TEST_TOTAL_SHARDS.")
    if status_file := os.environ.get("TEST_SHARD_STATUS_FILE"):
        Path(status_file).touch()
    return int(shard), int(count)
