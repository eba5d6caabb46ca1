"""Finds the op at which a stateful float model first differs from its reference, in any call up to the failing one.

Both sides are made stateless: each variable becomes an input and an output. The calls are then rounds in lockstep, so
a wrong update shows in the call that makes it, however much later it reaches an output.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from tflite_testing._core.binding import Link
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._diagnose.case import DetailedDiagnosis, FailingCase, entry_point
from tflite_testing._diagnose.control_flow import InnerSearch
from tflite_testing._diagnose.lockstep import Lockstep
from tflite_testing._diagnose.pairing import can_be_counterparts
from tflite_testing._frameworks.protocol import VARIABLE, Graph
from tflite_testing._frameworks.tflite.source import TfliteGraph


def find_wrong_update(
    case: FailingCase, reference_graph: Callable[[Link], Graph], search: InnerSearch
) -> DetailedDiagnosis | None:
    """Returns a diagnosis that names the first wrong op in the failing call sequence, or None if it finds none.

    `reference_graph` returns the reference's graph of a signature.
    """
    calls = [*case.earlier_calls, (case.link, case.inputs)]
    graphs = {
        key: (
            TfliteGraph(case.model, entry_point(case.model, link), search.device).with_explicit_state(),
            reference_graph(link).with_explicit_state(),
        )
        for key, link in {link.model_key: link for link, _ in calls}.items()
    }
    model, reference = graphs[case.link.model_key]
    if not reference.state:  # Then it is the model's state itself that is wrong, and no one op.
        return None
    expected = {name: reference.tensor(value) for name, value in reference.state.items()}
    lockstep = Lockstep(model.state, expected, reference, search.max_bytes)
    start_apart = _pair_leftovers(lockstep, model, reference)
    for number, (link, inputs) in enumerate(calls):
        results = {name: [name] for name in case.wrong_outputs if link.model_key == case.link.model_key}
        lockstep.compare(number, *lockstep.run(*graphs[link.model_key], inputs), results, carries=True)
        if lockstep.is_settled:
            break
        if time.monotonic() > search.deadline:
            return None
    if (wrong := lockstep.wrong) is None:
        return DetailedDiagnosis(Diagnosis("conversion", (_initial_state(start_apart),))) if start_apart else None
    is_failing_signature = calls[wrong.number][0].model_key == case.link.model_key
    found = search.find_innermost_wrong_op(wrong.pairing(case.layers if is_failing_signature else None))
    if found.diagnosis.cause == "unknown":
        return None
    if all(name.startswith(VARIABLE) for name in wrong.wrong):
        fact = Fact(
            "wrong_update_of_state",
            variables=[name.removeprefix(VARIABLE) for name in wrong.wrong],
            call=wrong.number + 1,
            failing_call=len(calls),
            signature=None if is_failing_signature else calls[wrong.number][0].model_key,
        )
    elif wrong.number:
        fact = Fact("wrong_use_of_state", call=wrong.number + 1)
    else:
        return found
    return replace(found, diagnosis=found.diagnosis.with_facts(fact))


def _pair_leftovers(lockstep: Lockstep, model: Graph, reference: Graph) -> list[str]:
    """Pairs by shape the variables whose initial values equal none of the reference's, and returns their names."""
    leftovers = [name for name, others in lockstep.candidates.items() if not others]
    for name in leftovers:
        alike = [other for other, value in reference.state.items() if value.shape == model.state[name].shape]
        alike = [other for other in alike if can_be_counterparts(model.state[name], reference.state[other])]
        # Of several variables that start from one value, such as zeros, the model may have changed any one.
        claims = {other: sum(other in others for others in lockstep.candidates.values()) for other in alike}
        free = [other for other in alike if other == name or not claims[other]]
        if chosen := [name] if name in free else free[:1]:
            for others in lockstep.candidates.values():
                others[:] = [other for other in others if other not in chosen]
            lockstep.candidates[name] = chosen
    return [name for name in leftovers if lockstep.candidates[name]]


def _initial_state(variables: list[str]) -> Fact:
    return Fact("wrong_initial_state", variables=[name.removeprefix(VARIABLE) for name in variables])
