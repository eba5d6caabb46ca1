"""The terms about the versions of a model's ops, and the runtime that those need."""

from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.runtime_versions import RuntimeNeeds, first_release, format_release, runtime_needs
from tflite_testing._inspect.contract.listing import TermVerdict, none_of, op_lines
from tflite_testing._options.parsing import Release
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._workers.pool import Workers


def max_op_versions(model: InspectedModel, limits: dict[str, int], workers: Workers) -> TermVerdict:
    needs = runtime_needs(model, workers)
    limited = {op: limit for op in needs.codes if (limit := limits.get(op.code.name, limits.get(op.code.builtin)))}
    too_new = [op for op, limit in limited.items() if needs.codes[op].version > limit]
    if needs.doubt and limited and not too_new:
        return TermVerdict(False, f"the versions that its ops need cannot be known: {needs.doubt}")
    return none_of(too_new, "too new", lambda op: f"{_versioned(op, needs)}, where the limit is {limited[op]}")


def max_runtime_version(model: InspectedModel, limit: Release, workers: Workers) -> TermVerdict:
    needs = runtime_needs(model, workers)
    releases = {op: first_release(code) for op, code in needs.codes.items() if code.custom is None}
    if needs.at_least and needs.at_least > limit:
        return TermVerdict(
            False,
            f"the model needs runtime {format_release(needs.at_least)}, and the limit is {format_release(limit)}",
            _newer_than(limit, needs) or ("The model's own min_runtime_version says so.",),
        )
    if needs.doubt:
        return TermVerdict(False, f"the runtime that it needs cannot be known: {needs.doubt}")
    # A converter passes over the ops that it has no release for, so its record cannot vouch for them either,
    # unless it comes from a converter that is newer than our table.
    undated = [op for op, release in releases.items() if release is None]
    if undated and not (needs.recorded and needs.recorded > max(filter(None, releases.values()), default=(0, 0, 0))):
        return none_of(undated, "of no known runtime release", lambda op: _versioned(op, needs))
    return TermVerdict(True, f"the model needs runtime {needs.release}" if needs.release else "there is no builtin op")


def _newer_than(limit: Release, needs: RuntimeNeeds) -> tuple[str, ...]:
    """Lists the ops that need a newer runtime, each with the reason that calls for the newest."""
    reasons = {}
    for op, code in needs.codes.items():
        release, reason = first_release(code) or limit, _versioned(op, needs)
        if op in needs.by_types and needs.by_types[op][0] > release:
            release, reason = needs.by_types[op][0], f"{code.name} with {needs.by_types[op][1]}"
        if release > limit:
            reasons[op] = f"{reason}, new in {format_release(release)}"
    lines = op_lines(list(reasons), reasons.__getitem__)
    release, reason = needs.by_types.get(None, (limit, ""))
    return (*lines, f"The model has {reason}, new in {format_release(release)}") if release > limit else lines


def _versioned(op: Op, needs: RuntimeNeeds) -> str:
    needed = needs.codes[op].version
    return f"{op.code.name} version {needed}" + f" (the file says {op.code.version})" * (needed != op.code.version)
