"""Compares two models for `analyze --against`: size, MACs, runtime version, ops, op versions, signatures, dtypes."""

from typing import Any

from tflite_testing._inspect.macs import count_macs
from tflite_testing._inspect.model import InspectedModel, bytes_by_kind, interface_facts
from tflite_testing._inspect.runtime_versions import runtime_needs
from tflite_testing._workers.pool import Workers

FORMAT = "tflite-testing difference"
VERSION = 1

_HEADINGS = {
    "size": "Size in bytes",
    "macs": "Multiply-accumulates for one call",
    "runtime": "Runtime",
    "ops": "Ops",
    "op_versions": "Op versions",
    "signatures": "Signatures",
    "dtypes": "Tensors by dtype",
}
_COUNTED = ("size", "ops", "dtypes")


def difference(before: InspectedModel, after: InspectedModel, workers: Workers) -> dict[str, Any]:
    """Returns what differs between two models, by topic, as the data of `analyze --against --format=json`.

    A value that one model does not have is None, or 0 if it is a count.
    """
    old, new = _facts(before, workers), _facts(after, workers)
    if None not in (old["macs"]["total"], new["macs"]["total"]):
        del old["macs"]["at_least"], new["macs"]["at_least"]
    # An op that only one model has is listed under "ops", and not again under "op_versions".
    for name in old["op_versions"].keys() ^ new["op_versions"].keys():
        (old if name in old["op_versions"] else new)["op_versions"].pop(name)
    return {
        "format": FORMAT,
        "version": VERSION,
        "same_bytes": memoryview(before.content) == memoryview(after.content),
        **{topic: _changes(old[topic], new[topic], 0 if topic in _COUNTED else None) for topic in _HEADINGS},
    }


def render(changes: dict[str, Any], before_name: str, after_name: str) -> str:
    """Formats the result of `difference` as text."""
    lines = [f"From {before_name} to {after_name}"]
    for topic, heading in _HEADINGS.items():
        if changes[topic]:
            width = max(len(change["name"]) for change in changes[topic])
            lines += ["", heading]
            lines += [f"  {change['name']:<{width}}  {_change_text(change, topic)}" for change in changes[topic]]
    if changes["same_bytes"]:
        lines.append("No difference: the files are identical.")
    elif len(lines) == 1:
        lines.append(
            "No difference in size, ops, versions, signatures or dtypes. The bytes differ, perhaps in the weights. "
            "To compare what the models compute, use `diff --reference_tflite_model`."
        )
    return "\n".join(lines)


def _facts(model: InspectedModel, workers: Workers) -> dict[str, dict[str, Any]]:
    counts, cost = model.op_counts(), count_macs(model, workers).largest
    return {
        "size": {"total": model.size, **bytes_by_kind(model)},
        "macs": {"total": cost.total, "at_least": cost.at_least},
        "runtime": {"min_runtime_version": runtime_needs(model, workers).release},
        "ops": {name: sum(versions.values()) for name, versions in counts.items()},
        "op_versions": {name: list(versions) for name, versions in counts.items()},
        "signatures": interface_facts(model),
        "dtypes": model.dtype_counts(),
    }


def _changes(old: dict[str, Any], new: dict[str, Any], absent: int | None) -> list[dict[str, Any]]:
    rows = ({"name": name, "before": old.get(name, absent), "after": new.get(name, absent)} for name in old | new)
    return [row for row in rows if row["before"] != row["after"]]


def _change_text(change: dict[str, Any], topic: str) -> str:
    before, after = change["before"], change["after"]
    if topic == "macs" and None in (before, after):
        return " -> ".join("unknown" if value is None else f"{value:,}" for value in (before, after))
    if topic in (*_COUNTED, "macs"):
        note = "new" if not before else "gone" if not after else f"{after - before:+,}"
        percent = f", {after / before - 1:+.1%}" if topic in ("size", "macs") and before and after else ""
        return f"{before:,} -> {after:,} ({note}{percent})"
    return " -> ".join(
        ", ".join(map(str, value)) if isinstance(value, list) else value or "(none)" for value in (before, after)
    )
