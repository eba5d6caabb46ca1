"""The terms about which ops a model holds, and at which versions."""

from collections.abc import Collection

from tflite_testing._base.parsing import Release, parse_release
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.runtime_versions import first_release, format_release, needed_release
from tflite_testing._inspect.contract.listing import TermVerdict, none_of, op_lines
from tflite_testing._model.flatbuffer import Op


def allowed_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return none_of([op for op in model.all_ops() if not _is_among(op, names)], "outside the list")


def denied_ops(model: InspectedModel, names: Collection[str]) -> TermVerdict:
    return none_of([op for op in model.all_ops() if _is_among(op, names)], "on the list")


def allow_flex(model: InspectedModel, _: bool) -> TermVerdict:
    return none_of([op for op in model.all_ops() if op.code.is_flex], "in need of the Flex delegate")


def allow_custom_ops(model: InspectedModel, _: bool) -> TermVerdict:
    return none_of([op for op in model.all_ops() if op.code.custom is not None and not op.code.is_flex], "custom")


def max_op_versions(model: InspectedModel, limits: dict[str, int]) -> TermVerdict:
    def limit(op: Op) -> int:
        return limits.get(op.code.name, limits.get(op.code.builtin, op.code.version))

    too_new = [op for op in model.all_ops() if op.code.version > limit(op)]
    return none_of(too_new, "too new", lambda op: f"{_versioned(op)}, where the limit is {limit(op)}")


def max_runtime_version(model: InspectedModel, limit: Release) -> TermVerdict:
    needed = needed_release(model)
    if needed and needed > limit:
        too_new = [op for op in model.all_ops() if (first_release(op.code) or limit) > limit]
        return TermVerdict(
            False,
            f"the model needs runtime {format_release(needed)}, and the limit is {format_release(limit)}",
            op_lines(too_new, lambda op: f"{_versioned(op)}, new in {format_release(first_release(op.code))}")
            or ("The model's own min_runtime_version says so.",),
        )
    # A converter passes over the ops that it has no release for, so its record cannot vouch for them either,
    # unless it comes from a converter that is newer than our table.
    undated = [op for op in model.all_ops() if op.code.custom is None and first_release(op.code) is None]
    dated = [release for op in model.all_ops() if (release := first_release(op.code))]
    recorded = parse_release(model.recorded_runtime)
    if undated and not (recorded and recorded > max(dated, default=(0, 0, 0))):
        return none_of(undated, "of no known runtime release", _versioned)
    return TermVerdict(
        True, f"the model needs runtime {format_release(needed)}" if needed else "there is no builtin op"
    )


def _is_among(op: Op, names: Collection[str]) -> bool:
    """The name CUSTOM stands for every custom and Flex op."""
    return op.code.name in names or op.code.builtin in names


def _versioned(op: Op) -> str:
    return f"{op.code.name} version {op.code.version}"
