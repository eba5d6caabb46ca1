"""How a model fails, in the terms in which a smaller one must fail too."""

import functools
import re
from dataclasses import dataclass, replace

from tflite_testing._compare.thresholds import FEWEST_VALUES_IN_PART
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.findings import Finding
from tflite_testing._report.wording import describe
from tflite_testing._run.running import error_text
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
    error: str = ""  # What the converter or the runtime said. The `message` is only shown.
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()

    def is_like(self, first: "Symptom") -> bool:
        # Of a few values, any quantization may be bad by chance.
        has_enough = self.compared >= min(first.compared, FEWEST_VALUES_IN_PART)
        return self.kind == first.kind and self.marks <= first.marks and has_enough


def of_error(kind: str, error: str, is_crash: bool = False, is_hang: bool = False) -> Symptom:
    marks = frozenset(re.findall(r"\w{3,}", _PARTICULARS.sub(" ", error)))
    return Symptom(kind, error, marks, is_hang=is_hang, error=error, is_crash=is_crash)


def of_conversion(failure: ConversionFailed) -> Symptom:
    return of_error("convert", failure.message, failure.crashed)


def symptom_of(check: Check) -> Symptom | None:
    """Returns how a check fails. What the audit finds comes first, since it is what makes the outputs wrong."""
    if failure := check.recording.failure:
        symptom = of_error("run", error_text(failure), bool(failure.find("run_crash")), check.recording.hung)
        return replace(symptom, message=describe(failure.fact))
    if not (findings := [one for one in check.judgement.findings() if one.kind != "vacuous"]):
        return None
    of_kind = functools.partial(Symptom, message=describe(findings[0].fact), findings=(findings[0],))
    call = check.audit_call or check.judgement.failing_call()
    if call and call.again and check.reference.stateless and state_ops(check.model):
        return of_kind("state")
    if fault := check.audit_fault:
        return of_kind(fault.part, marks=frozenset([] if fault.part == "wiring" else [fault.op.code.name]))
    if check.in_float:
        return of_kind("wiring")
    by_figure = [one for one in check.judgement.wrong_outputs() if one.rule in ("sqnr", "agreement")]
    return of_kind("outputs", compared=max((one.compared_values for one in by_figure), default=0))
