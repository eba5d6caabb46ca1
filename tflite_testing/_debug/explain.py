"""After a mismatch: whether the difference is normal, and where it starts. Nothing here changes the verdict."""

import math
from dataclasses import replace

from tflite_testing._base.errors import Killed, ModelError, RequestError
from tflite_testing._base.results import Diagnosis, OutputResult
from tflite_testing._base.tensors import Tensors, dtype_name, is_inexact
from tflite_testing._check.session import Check, Session
from tflite_testing._compare.closeness import round_up
from tflite_testing._compare.thresholds import FLOORS_DB, NOISE_ALLOWANCE
from tflite_testing._compare.values import largest_error
from tflite_testing._debug.diagnosis.case import FailingCase
from tflite_testing._debug.diagnosis.diagnose import diagnose
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._process.child import WorkerError
from tflite_testing._process.worker import Crash
from tflite_testing._reference.self_noise import SelfNoise, measure_self_noise


def explain(check: Check, plan: FixedPlan, session: Session) -> tuple[Check, Diagnosis | None]:
    """`plan` ends with the failing call. The new check's outputs say what TensorFlow's own noise makes of them."""
    call, source, outputs = plan.episode[-1], check.reference.source, check.judgement.outputs
    wrong = [output for output in outputs if output.verdict == "mismatch" and output.signature == call.signature]
    expected, actual = check.reference.expected(call) or {}, check.recording.outputs(call) or {}
    if source is not None:
        nudge = any(output.rule in ("float", "tolerance") for output in wrong)
        try:
            noise = session.worker().call(measure_self_noise, source.loaded, plan, expected, nudge)
        except (Crash, Killed, WorkerError, ModelError, RequestError):
            return check, None
        remarks = {output: _remarks(output, expected, actual, noise) for output in wrong}
        check = check.with_outputs(replace(one, details=remarks[one][1]) if one in remarks else one for one in outputs)
        wrong = [output for output in wrong if not remarks[output][0]]
    return check, diagnose(_failing_case(check, plan, wrong, expected, actual), session, source) if wrong else None


def _remarks(
    output: OutputResult, expected: Tensors, actual: Tensors, noise: SelfNoise
) -> tuple[bool, tuple[str, ...]]:
    """Whether TensorFlow's own noise accounts for an output's mismatch, and what it says about it."""
    name, ops = output.name, ", ".join(noise.random_ops)
    if name in noise.unrepeatable:
        return True, (
            f"The reference differs from itself when it is run again, because of the random op {ops}. "
            f'No comparison can judge this output: add ignore_outputs = ["{name}"].',
        )
    said = (f"The model draws random numbers ({ops}). If {name} depends on them, use ignore_outputs.",) if ops else ()
    if name not in noise.floor or output.largest_error is None or not is_inexact(dtype_name(expected[name])):
        return False, said
    error, floor = largest_error(expected[name], actual[name]), noise.floor[name]
    if error == math.inf:  # NaN or inf, which the finding has said already.
        return False, said
    measured = f"TensorFlow itself moves by {floor:.2g} when its inputs move by one unit in the last place"
    if not 0 < error <= NOISE_ALLOWANCE * floor < math.inf:
        return False, (*said, f"The error of {error:.2g} is not round-off: {measured}." if error else f"{measured}.")
    atol = round_up(NOISE_ALLOWANCE * max(output.largest_error, floor))
    advice = f'To accept it, add atol = {{"{name}": {atol:g}}} or --atol={name}={atol:g}.'
    return True, (*said, f"The error of {error:.2g} is within TensorFlow's own noise: {measured}. {advice}")


def _failing_case(
    check: Check, plan: FixedPlan, wrong: list[OutputResult], expected: Tensors, actual: Tensors
) -> FailingCase:
    *before, call = plan.episode
    criteria = [check.judgement.criteria[call.signature, output.name] for output in wrong]
    floors = [
        one.limits.min_sqnr_db or FLOORS_DB[one.numerics.quantization] for one in criteria if one.numerics.quantization
    ]
    return FailingCase(
        model=check.model,
        device=check.device,
        link=check.reference.binding.links[call.signature],
        # In a rollout, the inputs are as the reference had them: with its own earlier outputs.
        inputs=plan.fed_inputs(call, {one.signature: check.reference.expected(one) or {} for one in before}),
        expected={name: expected[name] for name in actual if name in expected},
        actual=actual,
        wrong_outputs=tuple(output.name for output in wrong),
        quantized=bool(floors),
        min_sqnr_db=max(floors, default=0.0),
        right_when_fresh=call.again and not floors,  # A fresh call that failed would have been the witness.
    )
