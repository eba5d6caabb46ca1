"""Which runtime release an op, or a whole model, needs."""

from tflite_testing._base.parsing import Release, parse_release
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.op_releases import FIRST_RELEASES
from tflite_testing._model.flatbuffer import OpCode


def format_release(release: Release | None) -> str | None:
    return None if release is None else ".".join(map(str, release))


def first_release(code: OpCode) -> Release | None:
    """None for a custom op, and for an op or version that TensorFlow has given no release."""
    releases = FIRST_RELEASES.get(code.builtin, "").split()
    return parse_release(releases[code.version - 1]) if 1 <= code.version <= len(releases) else None


def needed_release(model: InspectedModel) -> Release | None:
    """The newest among the model's own record and its ops: tools that rewrite a model leave the record stale."""
    releases = [parse_release(model.recorded_runtime), *map(first_release, {op.code for op in model.all_ops()})]
    return max(filter(None, releases), default=None)
