"""Which version each op of a model needs, and which runtime release those and its tensor types need.

A file's own word is not enough. ai-edge-quantizer leaves versions at 1, and an old runtime then gives wrong values.
"""

import copy
from dataclasses import dataclass, replace

from tflite_testing._core.errors import Crash
from tflite_testing._frameworks.tensorflow.private.op_versions import with_op_versions_raised
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.op_releases import FIRST_RELEASES
from tflite_testing._inspect.analysis.type_releases import type_needs
from tflite_testing._options.parsing import Release, parse_release
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, OpCode
from tflite_testing._tflite.writing import editable, pack
from tflite_testing._workers.pool import Workers

_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class RuntimeNeeds:
    """`codes` have the larger of the stated and the derived version. `doubt` says why none could be derived.

    `by_types` has the releases that tensor types call for, as `type_needs` gives them.
    """

    codes: dict[Op, OpCode]
    recorded: Release | None
    by_types: dict[Op | None, tuple[Release, str]]
    doubt: str | None = None

    @property
    def at_least(self) -> Release | None:
        return max(filter(None, [self.by_versions, *(release for release, _ in self.by_types.values())]), default=None)

    @property
    def by_versions(self) -> Release | None:
        return max(filter(None, [self.recorded, *map(first_release, set(self.codes.values()))]), default=None)

    @property
    def release(self) -> str | None:
        return None if self.doubt else format_release(self.at_least)


def format_release(release: Release | None) -> str | None:
    return None if release is None else ".".join(map(str, release))


def first_release(code: OpCode) -> Release | None:
    """None for a custom op, and for an op or version that TensorFlow has given no release."""
    releases = FIRST_RELEASES.get(code.builtin, "").split()
    return parse_release(releases[code.version - 1]) if 1 <= code.version <= len(releases) else None


def runtime_needs(model: InspectedModel, workers: Workers) -> RuntimeNeeds:
    codes = {op: op.code for op in model.all_ops()}
    stated = RuntimeNeeds(codes, parse_release(model.recorded_runtime), type_needs(model))
    if all(op.code.custom for op in stated.codes):
        return stated
    with model.reading():
        skeleton = _skeleton(model)
    try:
        raised = workers.worker().call(with_op_versions_raised, skeleton, timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        return replace(stated, doubt=f"the converter's code for op versions {crash}")
    if raised is None:
        return replace(stated, doubt="this environment has no TensorFlow with the converter's code for op versions")
    derived = zip(stated.codes, Flatbuffer(raised).op_codes, strict=True)
    return replace(
        stated, codes={op: replace(op.code, version=max(op.code.version, one.version)) for op, one in derived}
    )


def _skeleton(model: InspectedModel) -> bytes:
    """Without weights, and with an entry in the operator table for each op. A version of 1 would not be written."""
    tables = editable(model)
    codes, tables.operatorCodes = tables.operatorCodes, []
    for operator in (one for graph in tables.subgraphs for one in graph.operators or ()):
        tables.operatorCodes.append(code := copy.copy(codes[operator.opcodeIndex]))
        code.version, operator.opcodeIndex = 0, len(tables.operatorCodes) - 1
    for buffer in tables.buffers:
        buffer.data = None if buffer.data is None else buffer.data[:1]
    return pack(tables)
