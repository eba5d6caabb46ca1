"""Which runtime release an op, or a whole model, needs."""

import re

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.op_releases import FIRST_RELEASES
from tflite_testing._model.flatbuffer import OpCode

Release = tuple[int, int, int]


def parse_release(text: str | None) -> Release | None:
    """`2.14`, `v2.14.0` and `2.14.0-rc1` all give (2, 14, 0)."""
    match = re.fullmatch(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?(?:[-.]?[a-z][\w.]*)?", (text or "").strip().lower())
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def format_release(release: Release | None) -> str | None:
    return None if release is None else ".".join(map(str, release))


def first_release(code: OpCode) -> Release | None:
    """None for a custom op, and for an op or version that TensorFlow has given no release."""
    releases = FIRST_RELEASES.get(code.builtin, "").split()
    return parse_release(releases[code.version - 1]) if 1 <= code.version <= len(releases) else None


def needed_release(model: InspectedModel) -> Release | None:
    """The newest among the model's own record and its ops: tools that rewrite a model leave the record stale."""
    releases = [parse_release(model.recorded_runtime), *map(first_release, {placed.code for placed in model.ops})]
    return max(filter(None, releases), default=None)
