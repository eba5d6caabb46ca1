"""A count of multiply-accumulates in words, and as plain data."""

from collections import Counter
from typing import Any

from tflite_testing._core.prose import first_few
from tflite_testing._inspect.analysis.mac_count import Cost, MacCount
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.layer_names import label_with_layer

_HEAVIEST_SHOWN, _UNKNOWN_SHOWN_OF_A_KIND = 5, 3


def amount(cost: Cost) -> str:
    if not cost.unknown:
        return f"{cost.at_least:,}"
    return f"at least {cost.at_least:,}" if cost.at_least else "unknown"


def one_call(count: MacCount) -> str:
    """Says which call the count is of."""
    heaviest = max(count.by_signature, key=lambda key: count.by_signature[key].at_least)
    which = f" of {heaviest}" if len(count.by_signature) > 1 else ""
    return f"one call{which}{', with a dynamic batch as 1' * count.has_dynamic_batch}"


def heaviest_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    shown = cost.shares.most_common(_HEAVIEST_SHOWN)
    return _rows({label_with_layer(model, op): macs for op, macs in shown}, cost.at_least)


def unknown_lines(model: Flatbuffer, cost: Cost) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for op, reason in cost.unknown.items():
        groups.setdefault((op.code.name, reason), []).append(label_with_layer(model, op))
    return [f"{first_few(labels, _UNKNOWN_SHOWN_OF_A_KIND)}: {reason}" for (_, reason), labels in groups.items()]


def render(model: Flatbuffer, count: MacCount) -> str:
    cost, kinds = count.largest, Counter[str]()
    for op, macs in cost.shares.items():
        kinds[op.code.name] += macs
    signatures = [f"{key}: {amount(one)}" for key, one in count.by_signature.items()]
    sections = {
        "Not counted": unknown_lines(model, cost),
        "By signature": signatures if len(signatures) > 1 else [],
        "By kind of op": _rows(dict(kinds.most_common()), cost.at_least),
        "Heaviest ops": heaviest_lines(model, cost),
    }
    lines = [f"Multiply-accumulates for {one_call(count)}: {amount(cost)}"]
    for heading, rows in sections.items():
        lines += [f"  {heading}", *(f"    {row}" for row in rows)] if rows else []
    return "\n".join(lines)


def describe(model: Flatbuffer, count: MacCount) -> dict[str, Any]:
    return {
        "total": count.largest.total,
        "at_least": count.largest.at_least,
        "not_counted": unknown_lines(model, count.largest),
        "dynamic_batch": count.has_dynamic_batch,
        "by_signature": {key: cost.total for key, cost in count.by_signature.items()},
    }


def _rows(macs_by_label: dict[str, int], whole: int) -> list[str]:
    width = len(f"{max(macs_by_label.values(), default=0):,}")
    return [f"{macs:>{width},}  {macs / whole:>4.0%}  {label}" for label, macs in macs_by_label.items()]
