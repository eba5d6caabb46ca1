"""Decides whether a device's wrong outputs differ from those of other kernels by rounding alone.

Two kinds of kernel may each round correctly, and still drift apart over many layers. That is proven if every op passes
the audit on the device, and if the audit's model, in which the device fuses fewer ops, gives the same outputs.
"""

from dataclasses import replace

from tflite_testing._audit.kernels import KernelFindings
from tflite_testing._compare.values import absolute_error, largest_error, power, structure_difference
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import OutputResult
from tflite_testing._options.table import Limits
from tflite_testing._run.session import Check

_REPRODUCED_DB = 20  # The audit's outputs must be this much nearer to the device's than the reference's are.


def may_be_rounding(check: Check) -> bool:
    """Returns whether outputs are wrong, and all in a way that rounding can cause: not in shape, NaN or infinity."""
    wrong, criteria = check.comparison.wrong_outputs(), check.comparison.criteria
    return (
        bool(wrong)
        and not check.device_run.failure
        and not any(finding.find("nonfinite_difference") for finding in check.comparison.findings())
        and all(criteria[output.signature, output.name].numerics.quantization for output in wrong)
        and all(output.evidence.worst_values for output in wrong)
    )


def reproduces_wrong_outputs(check: Check, kernels: KernelFindings) -> bool:
    """Returns whether the audit's model had the plain model's errors, overall and in the worst calls."""
    for output in check.comparison.wrong_outputs():
        worst = check.comparison.worst_samples.get((output.signature, output.name))
        if worst is None or worst.call not in kernels.outputs:
            return False
        calls = [call for call in kernels.outputs if call.signature == output.signature]
        for chosen in ([worst.call], calls):
            apart = wrong_by = 0.0
            for call in chosen:
                plain, expected = check.device_run.outputs(call), check.reference.expected(call)
                if plain and expected:
                    exposed = kernels.outputs[call][output.name]
                    if structure_difference(plain[output.name], exposed):
                        return False
                    apart += power(absolute_error(plain[output.name], exposed))
                    wrong_by += power(absolute_error(expected[output.name], plain[output.name]))
            if apart > wrong_by * 10 ** (-_REPRODUCED_DB / 10):
                return False
    return True


def judged_by_its_kernels(check: Check) -> Check:
    """Returns the check of a quantized model against itself, given that its kernels have passed the audit.

    Such a test is about the kernels alone. So an output may differ by rounding, unless the user has set a limit for
    it. And constant outputs, such as those of a wake word on noise, do not make the test vacuous.
    """

    def tolerated(output: OutputResult) -> OutputResult:
        limits = check.comparison.criteria[output.signature, output.name].limits
        if output.verdict != "mismatch" or replace(limits, allow_constant_outputs=None) != Limits():
            return output
        if not (check.rounds_correctly or _is_within_one_lsb(check, output)):
            return output
        return output.judged(True, Fact("within_kernel_rounding", db=output.sqnr_db, agreement=output.agreement))

    check = check.with_outputs(map(tolerated, check.comparison.outputs))
    constant = check.comparison.vacuous and check.comparison.vacuous.find("constant_reference")
    compared = [output for output in check.comparison.outputs if output.verdict != "ignored"]
    if constant and all(_is_within_one_lsb(check, output) for output in compared):
        return replace(check, comparison=replace(check.comparison, vacuous=None))
    return check


def _is_within_one_lsb(check: Check, output: OutputResult) -> bool:
    """Returns whether no value of an output is more than one LSB from the reference's. A float must be equal."""
    key, name = output.signature, output.name
    quantization = check.reference.binding.links[key].outputs[name].quantization
    allowed = 1.5 * quantization.scale if quantization else 0.0  # Errors are whole LSBs, but for round-off.
    for call, expected in check.reference.series(key, name):
        actual = check.device_run.outputs(call)
        if actual and largest_error(expected, actual[name]) > allowed:
            return False
    return True
