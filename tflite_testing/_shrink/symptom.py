"""How a model fails, in the terms in which a smaller one must fail too."""

import re
from dataclasses import dataclass

from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART
from tflite_testing._run.session import Check
from tflite_testing._tflite.numerics import state_ops

# The names that a specimen gives its nodes, MLIR's types, and numbers.
_PARTICULARS = re.compile(r"tensor<[^>]*>|\b(?:\w+_\d+\w*|[xytr]\d+|\d\w*)\b")


@dataclass(frozen=True)
class Symptom:
    """`kind` is convert, run, outputs, state (that leaks between calls), or what the audit found: constant, wiring
    or kernel.

    `marks` are the words of an error, or the name of a wrong kernel. `compared` counts the values behind a figure.
    """

    kind: str
    message: str
    marks: frozenset[str] = frozenset()
    compared: int = 0
    is_hang: bool = False

    def is_like(self, first: "Symptom") -> bool:
        # Of a few values, any quantization may be bad by chance.
        has_enough = self.compared >= min(first.compared, FEWEST_VALUES_IN_PART)
        return self.kind == first.kind and self.marks <= first.marks and has_enough


def of_error(kind: str, message: str, is_hang: bool = False) -> Symptom:
    return Symptom(kind, message, frozenset(re.findall(r"\w{3,}", _PARTICULARS.sub(" ", message))), is_hang=is_hang)


def symptom_of(check: Check) -> Symptom | None:
    """What the audit finds comes first, since it is what makes the outputs wrong."""
    if failure := check.recording.failure:
        return of_error("run", failure.message, check.recording.hung)
    if not (findings := [one for one in check.judgement.findings() if one.kind != "vacuous"]):
        return None
    call = check.audit_call or check.judgement.failing_call()
    if call and call.again and check.reference.stateless and state_ops(check.model):
        return Symptom("state", findings[0].message)
    if fault := check.audit_fault:
        return Symptom(fault.part, findings[0].message, frozenset([fault.op.code.name] * (fault.part != "wiring")))
    if check.in_float:
        return Symptom("wiring", findings[0].message)
    by_figure = [
        one for one in check.judgement.outputs if one.verdict == "mismatch" and one.rule in ("sqnr", "agreement")
    ]
    return Symptom("outputs", findings[0].message, compared=max((one.compared_values for one in by_figure), default=0))
