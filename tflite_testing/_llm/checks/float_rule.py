"""Holds a float graph's logits to the source's, and says where a wrong one goes wrong."""

from dataclasses import replace

from tflite_testing._audit.omissions import omit_on_error
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE, PERTURBATION
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._llm.checks.graph import Graphs
from tflite_testing._llm.checks.locate import locate
from tflite_testing._llm.checks.logits import StepResult
from tflite_testing._llm.checks.subject import TestedFile

_MAX_SLACK = 10  # The source's own round-off adds at most this many tolerances, or it could hide any bug.


def judge_float(file: TestedFile, graphs: Graphs, steps: list[StepResult]) -> None:
    """Adds a passed check or a finding for the steps of `graphs`, which are the file's own or its float graph."""
    steps, in_float = _with_sensitivity(file, steps), graphs is not file.graphs
    if wrong := [step for step in steps if not step.is_within_tolerance]:
        first, calls = wrong[0], file.sequences[wrong[0].sequence].calls
        prefills = [call.signature.key for call in calls if not call.is_step and call.start < first.call.start]
        # The clearest step shows the cause best. A small error may pass through several layers before it counts.
        worst = max((step for step in wrong if step.sequence == first.sequence), key=lambda step: step.error)
        fact = Fact(
            "wrong_logits",
            in_float=in_float,
            wrong=len(wrong),
            steps=len(steps),
            first=first.call.place,
            after=prefills[-1] if prefills else None,
            error=first.error,
            tolerance=first.tolerance,
            cause=_cause(file, graphs, worst),
        )
        file.result.findings.append(Finding("mismatch", "compare", fact))
        return
    file.checkpoint.release()
    worst = max(steps, key=lambda step: step.error / (step.tolerance or 1))
    fact = Fact(
        "logits_are_right",
        in_float=in_float,
        steps=len(steps),
        signatures=list(dict.fromkeys(call.signature.key for part in file.sequences for call in part.calls)),
        positions=max(step.call.start for step in steps) + 1,
        error=worst.error,
        tolerance=worst.tolerance,
    )
    file.result.checks.append(fact)


def _with_sensitivity(file: TestedFile, steps: list[StepResult]) -> list[StepResult]:
    """Returns the steps with tolerances that allow for the source's own round-off, in the sequences that need it."""
    widened = []
    for index, sequence in enumerate(file.sequences):
        own = [step for step in steps if step.sequence == index]
        if any(step.tolerance < step.error <= (1 + _MAX_SLACK) * step.tolerance for step in own):
            changes = file.checkpoint.call("sensitivity", *sequence.for_source, PERTURBATION).tolist()
            own = [
                replace(step, tolerance=step.tolerance + min(NOISE_ALLOWANCE * change, _MAX_SLACK * step.tolerance))
                for step, change in zip(own, changes, strict=True)
            ]
        widened += own
    return widened


def _cause(file: TestedFile, graphs: Graphs, step: StepResult) -> Fact | None:
    """Returns where the graph first goes wrong at a step, or None if builtin kernels cannot run it."""
    sequence = file.sequences[step.sequence]
    tokens, calls = sequence.tokens[: step.call.start + 1], sequence.calls[: sequence.calls.index(step.call) + 1]
    trace = file.checkpoint.call("trace", list(tokens))
    file.checkpoint.release()
    with omit_on_error("the cause", []):
        return file.in_worker(locate, graphs, file.pad_token, list(tokens), list(calls), *trace)
    return None
