"""Counts a model's instructions on the emulated Arm CPU, and compares them with those in a baseline.

A baseline keeps them beside a test's outputs, under "cost of <signature> on <core>": the `instructions` of a call, and
the count of each op that matters, by its type and layer. Those only serve to name the ops that grew.
"""

import contextlib
from collections import Counter
from dataclasses import replace

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import Gate
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.cost import count_call, count_ops
from tflite_testing._devices.machines import Arm64
from tflite_testing._reference.reference import Reference
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.layer_names import label_with_layer, layer_of_result

INSTRUCTIONS = "instructions"
_MARGIN = 0.01
_LOOSE = 0.05  # If the count is this far below its baseline, the result suggests an update.
# As fractions of a call: the least that an op must cost to be recorded, and the least that it must grow to be named.
_RECORDED_FRACTION, _NAMED_FRACTION = 0.001, 0.003
_OPS_NAMED = 5

Costs = dict[str, dict[str, float]]  # By the baseline's key for a signature, and then by INSTRUCTIONS or an op's name.


def is_cost(figures: dict[str, float]) -> bool:
    """Returns whether an entry of a baseline is the cost of a signature, and not the quality of an output."""
    return INSTRUCTIONS in figures


def with_instructions(session: Session, check: Check) -> Check:
    """Returns the check with the instructions of each signature. Only those that its run did not count cost a call."""
    run, device = check.device_run, check.device
    if run.failure:
        return check
    counts = dict(run.facts.instructions)
    for key, inputs in first_inputs(check.reference).items():
        if key not in counts:
            with contextlib.suppress(ModelError, Crash):  # A stateful model may refuse a repeated call.
                worker = session.worker_for(device)
                cost = worker.call(count_call, device, check.model, key, inputs, timeout=device.timeout)
                counts[key] = cost.instructions
    return replace(check, device_run=replace(run, facts=replace(run.facts, instructions=counts)))


def costs_to_record(session: Session, check: Check) -> Costs:
    """Returns the entries that a baseline stores for a check's instructions."""
    costs: Costs = {}
    for key, total in check.device_run.facts.instructions.items():
        ops = _named(check, _count_ops(session, check, key))
        recorded = {name: count for name, (_, count) in ops.items() if count >= _RECORDED_FRACTION * total}
        costs[_entry_key(check, key)] = {INSTRUCTIONS: total, **recorded}
    return costs


def with_costs_compared(session: Session, check: Check, recorded: Costs, how_to_update: str) -> Check:
    """Adds a finding for each signature that takes more instructions than its baseline allows.

    A count that only one side has gets a note, since older baselines have none and an Arm host cannot count.
    """
    counts, findings, gates, notes = check.device_run.facts.instructions, [], [], []
    for key, count in counts.items():
        if (entry := recorded.get(_entry_key(check, key))) is None:
            notes.append(Fact("cost_not_recorded", signature=key, update=how_to_update))
            continue
        old = int(entry[INSTRUCTIONS])
        limit = int(old * (1 + _MARGIN))
        gates.append(Gate(f"baseline {INSTRUCTIONS}", key, count, limit, is_maximum=True))
        if count > limit:
            ops = _grown_ops(check, entry, _count_ops(session, check, key))
            fact = Fact("cost_rose", signature=key, count=count, old=old, limit=limit, ops=ops, update=how_to_update)
            findings.append(Finding("cost", "baseline", fact))
        elif count < old * (1 - _LOOSE):
            notes.append(Fact("cost_fell", signature=key, count=count, old=old, update=how_to_update))
    if unchecked := sorted(recorded.keys() - {_entry_key(check, key) for key in counts}):
        notes.append(Fact("cost_not_checked", entries=unchecked))
    return replace(check, notes=(*check.notes, *notes), gates=(*check.gates, *gates)).with_findings(findings)


def _entry_key(check: Check, key: str) -> str:
    assert isinstance(check.device, Arm64)
    return f"cost of {key} on {check.device.cpu}"


def first_inputs(reference: Reference) -> dict[str, Tensors]:
    """Returns the inputs of each signature's first call, as the model takes them, by the model's signature key."""
    found: dict[str, Tensors] = {}
    for call in reference.schedule.calls():
        if reference.includes_call(call) and (link := reference.binding.links[call.signature]).model_key not in found:
            found[link.model_key] = link.stored_inputs(reference.schedule.inputs(call))
        if len(found) == len(reference.binding.links):
            break
    return found


def _count_ops(session: Session, check: Check, key: str) -> dict[Op, int]:
    device, inputs = check.device, first_inputs(check.reference)[key]
    return session.worker_for(device).call(count_ops, device, check.model, key, inputs, timeout=device.timeout)


def _named(check: Check, counts: dict[Op, int]) -> dict[str, tuple[Op, int]]:
    """Returns the ops and their counts by their names in a baseline. An op's number would change with every edit."""
    named, uses = {}, Counter[str]()
    for op, count in counts.items():
        uses[name := f"{op.code.name} {layer_of_result(check.model, op)}"] += 1
        named[name if uses[name] == 1 else f"{name} ({uses[name]})"] = op, count
    return named


def _grown_ops(check: Check, entry: dict[str, float], counts: dict[Op, int]) -> list[tuple[str, int, int | None]]:
    """Returns the ops that account for a higher count: each one's label, its count, and its old count if it had one.

    Frameworks number their layers, so a new layer may rename all that follow it. An op is therefore unchanged if the
    baseline has one of its type and count, preferably under the same name.
    """
    least, new = _NAMED_FRACTION * entry[INSTRUCTIONS], _named(check, counts)
    old = {name: int(count) for name, count in entry.items() if name != INSTRUCTIONS}
    pairs = [
        (name != old_name, abs(count - old_count), name, old_name)
        for name, (op, count) in new.items()
        for old_name, old_count in old.items()
        if old_name.partition(" ")[0] == op.code.name and abs(count - old_count) <= _MARGIN * old_count
    ]
    for _, _, name, old_name in sorted(pairs):
        if name in new and old_name in old:
            del new[name], old[old_name]
    grown = [(label_with_layer(check.model, op), count, old.get(name)) for name, (op, count) in new.items()]
    grown.sort(key=lambda change: (change[2] or 0) - change[1])
    return [change for change in grown if change[1] - (change[2] or 0) >= least][:_OPS_NAMED]
