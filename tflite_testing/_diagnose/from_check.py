"""Gathers from a red check what a diagnosis starts from."""

from tflite_testing._compare.thresholds import FLOORS_DB
from tflite_testing._core.results import OutputResult
from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose.case import FailingCase, Part
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._run.session import Check


def failing_case(check: Check, plan: FixedPlan, wrong: list[OutputResult]) -> FailingCase:
    """`plan` ends with the failing call."""
    call, latest, inputs = plan.episode[-1], dict[str, Tensors](), []
    for one in plan.episode:  # In a rollout, the inputs are as the reference had them: with its own earlier outputs.
        inputs += [plan.fed_inputs(one, latest)] if one.signature == call.signature else []
        latest[one.signature] = check.reference.expected(one) or {}
    expected, actual = latest[call.signature], check.recording.outputs(call) or {}
    judged = {name: one for (key, name), one in check.judgement.criteria.items() if key == call.signature}
    criteria = {output.name: judged[output.name] for output in wrong} or judged
    floors = [
        one.limits.min_sqnr_db or FLOORS_DB[one.numerics.quantization]
        for one in criteria.values()
        if one.numerics.quantization
    ]
    parts = {}
    for output in wrong:
        witness, profile = check.judgement.witnesses.get((call.signature, output.name)), judged[output.name].profile
        if witness and profile and witness.places is not None and witness.expected.shape == expected[output.name].shape:
            parts[output.name] = Part(witness.places, profile.offset(witness.places.shape) if call.ordinary else 0.0)
    return FailingCase(
        model=check.model,
        device=check.device,
        link=check.reference.binding.links[call.signature],
        inputs=inputs[-1],
        expected={name: expected[name] for name in actual if name in expected},
        actual=actual,
        wrong_outputs=tuple(output.name for output in wrong),
        quantized=bool(floors),
        min_sqnr_db=max(floors, default=0.0),
        parts=parts,
        call=call,
        earlier=tuple(inputs[:-1]),
    )
