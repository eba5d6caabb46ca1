"""The sentences that say how an output compares with the reference.

Most writers here give an output's *summary*, which has no final full stop and does not name the output. `about_output`
adds both. A parameter named `figures` is such a summary.
"""

from collections.abc import Sequence

from tflite_testing._core.prose import counted
from tflite_testing._report.phrases import about_output, sample_kind_name, split_advice

_GIVE_BETTER_INPUTS = "Give real samples with input_data, or better synthetic ones with input_ranges or input_values"


def wrong_output(output: str, signature: str | None, figures: str, worst: str | None, details: Sequence[str]) -> str:
    summary, advice = split_advice(figures)
    return "\n".join(filter(None, [about_output(_in_signature(output, signature), summary), worst, *details, *advice]))


def worst_value(sample: str, index: Sequence[int], expected: str, actual: str) -> str:
    return f"Worst: {sample}, index {list(index)}: expected {expected}, got {actual}."


def first_wrong_sample(sample: str) -> str:
    return f"It first fails on {sample}."


def _in_signature(output: str, signature: str | None) -> str:
    return output if signature is None else f"{output} of {signature}"


# Tolerances and exact values


def equal() -> str:
    return "Matches the reference exactly"


def always_empty() -> str:
    return "Empty in every sample, as in the reference"


def ignored() -> str:
    return "Not compared (ignore_outputs)"


def share_of_values(differing: int, compared: int) -> str:
    return f"{differing:,} of {compared:,} values"


def within_tolerance(error: float, share: float, tolerance: float) -> str:
    return f"The worst error is {error:.2g}, which is {share:.1%} of the tolerance ({tolerance:.2g})"


def past_tolerance(counts: str, error: float, tolerance: float) -> str:
    return f"differs in {counts}. The worst error is {error:.3g} (tolerance: {tolerance:.3g})"


def differs_in_nonfinite_values(counts: str) -> str:
    return f"differs in {counts}. NaN and inf must match the reference, whatever the tolerance"


def not_exact(counts: str) -> str:
    return f"differs in {counts}, but must match exactly"


def mismatch_fraction(counts: str, allowed: float, holds: bool) -> str:
    amount = "no more" if holds else "more"
    return f"differs in {counts}, which is {amount} than max_mismatch_fraction ({allowed:g}) allows"


def with_tolerated_values(figures: str, count: int) -> str:
    return f"{figures}, except for {counted(count, 'value')} that the reference's numerical sensitivity explains"


def drowned_in_noise(lost: int, samples: int, db: float) -> str:
    return (
        f"could not be compared. In {lost:,} of {samples:,} samples it is far from the reference (SQNR: {db:.1f} dB), "
        "but round-off alone changes the reference by as much"
    )


def too_sensitive(output: str, figures: str) -> str:
    return (
        f"{about_output(output, figures)}\nThe reference is chaotic or ill-conditioned on these inputs, so a wrong "
        "model would look the same. Give real samples with input_data, test an earlier tensor with output_layer, run "
        "fewer steps, or skip this output with ignore_outputs."
    )


# Quantized outputs


def sqnr(db: float, minimum: float, with_offset: float | None, top_1: float | None) -> str:
    text = _sqnr_and_minimum(db, minimum)
    if with_offset is not None:
        text += f", or {with_offset:.1f} dB if the output's constant offset counts as signal"
    if top_1 is not None:
        text += f". Top-1 agreement is {top_1:.1%}"
    return text


def _sqnr_and_minimum(db: float, minimum: float) -> str:
    return f"SQNR is {db:.1f} dB (minimum: {minimum:g})"


def low_sqnr(figures: str) -> str:
    return figures


def low_sqnr_in_part(db: float, part: str, minimum: float, whole_db: float) -> str:
    return (
        f"SQNR is {db:.1f} dB {part} (minimum for such a part: {minimum:g}), although it is {whole_db:.1f} dB overall"
    )


def misplaced_masks(wrong: int, masks: int) -> str:
    return (
        f"has its masks or filler values at other elements than the reference. It differs in "
        f"{counted(wrong, 'element')}, and the reference masks {masks:,}"
    )


def with_rows_matched(figures: str, moved: int, dropped: int, rows: int) -> str:
    return (
        f"{figures}. The rows of its top-k were matched first: of {rows:,} rows, {moved:,} changed places and "
        f"{dropped:,} dropped out"
    )


def within_kernel_rounding(db: float | None, agreement: float | None) -> str:
    text = "It differs from the builtin kernels by rounding alone, since every op passes the audit"
    if db is not None:
        return f"{text}. SQNR is {db:.1f} dB"
    return text if agreement is None else f"{text}. Agreement is {agreement:.1%}"


def on_calls(fresh: bool) -> str:
    return "on an interpreter's first call" if fresh else "on repeated calls"


def on_kind(kind: str) -> str:
    return f"on {sample_kind_name(kind)} inputs"


def on_sample(sample: str) -> str:
    return f"on {sample}"


def at_shape(shape: Sequence[int]) -> str:
    return f"at shape {list(shape)}"


def at_step(step: int) -> str:
    return f"at step {step}"


def at_index(index: int, axis: int) -> str:
    return f"at index {index} of axis {axis}"


def in_small_slices(count: int, axis: int) -> str:
    return f"in the {count} slices of axis {axis} that hold small values"


def unmeasured(figures: str) -> str:
    return f"Its quality is inconclusive, because it varies too little on synthetic samples. {figures}"


def saturated_softmax(figures: str) -> str:
    return f"Its quality is inconclusive, because synthetic samples saturate the softmax. {figures}"


def random_cache(db: float) -> str:
    return (
        f"Its quality is inconclusive ({db:.1f} dB), because a decoder amplifies noise on a random cache and mask. "
        "For a language model, use `llm`"
    )


def noisy_cache(db: float) -> str:
    return f"Its quality is inconclusive ({db:.1f} dB), because a cache's noise matters only through the other outputs"


def noisier_than_rounding(db: float, minimum: float) -> str:
    return f"{_sqnr_and_minimum(db, minimum)}. That is more noise than rounding explains"


def not_verified(output: str, db: float) -> str:
    return (
        f"Output {output} is not verified: it varies too little to measure SQNR ({db:.1f} dB on synthetic samples), "
        "and the graph was not compared with the float model.\n"
        "Give real samples with input_data. Or give the source model, or the float file as reference_tflite_model, "
        "so that the audit can compare the graphs."
    )


def nonfinite_difference(sample: str | None) -> str:
    where = f" on {sample}" if sample else ""
    return f"differs from the reference in NaN or inf{where}"


def stuck(figures: str) -> str:
    return f"is the same for every sample, although the reference varies. {figures}"


def agreement(share: float, compared: int, top_k: int | None, minimum: float) -> str:
    name, unit = ("Agreement with the reference", "element") if top_k is None else (f"Top-{top_k} agreement", "row")
    return f"{name} is {share:.1%} over {counted(compared, unit)} (minimum: {minimum:.1%})"


def agrees_only_in_background(overall: str, share: float) -> str:
    return f"{overall}, but only {share:.1%} outside the background (the most common value)"


def top_k_and_sqnr(top_k: str, db: float, minimum: float) -> str:
    low = f", below the minimum of {minimum:g} dB that would apply without top_k" if db < minimum else ""
    return f"{top_k}. SQNR is {db:.1f} dB{low}"


def rounding_alone() -> str:
    return "The conversion is correct. The loss comes from rounding and clipping."


# The user's own compare function


def compare_result(function: str, rejected: int, calls: int, said: str) -> str:
    outcome = f"rejected {rejected} of" if rejected else "accepted all"
    message = f": {said}" if said else ""
    return f"The compare function {function} {outcome} {calls} calls{message}"


def compare_rejected(outputs: Sequence[str], signature: str | None, figures: str, sample: str) -> str:
    return f"{about_output(_in_signature(', '.join(outputs), signature), figures)}\n{first_wrong_sample(sample)}"


def compare_not_called(output: str, difference: str) -> str:
    return f"it could not be called, because {output} {difference}"


def holds_nonfinite(output: str) -> str:
    return f"{output} holds NaN or inf where the reference is finite"


# Comparisons that prove nothing


def nothing_for_compare() -> str:
    return (
        "The test proves nothing: the compare function found nothing to compare in any sample. "
        "Give real samples with input_data."
    )


def nothing_compared() -> str:
    return "The test proves nothing: every output is ignored or every signature is skipped, so nothing was compared."


def constant_reference(is_empty: bool) -> str:
    return (
        f"The test proves nothing: every output of the reference is {'empty' if is_empty else 'the same'} for every "
        f"sample. Is the model trained? {_GIVE_BETTER_INPUTS}. "
        "If the outputs are meant to be constant, set allow_constant_outputs (--allow_constant_outputs)."
    )


def constant_outputs(outputs: Sequence[str]) -> str:
    return (
        f"These outputs were not checked, because they are constant in the reference: {', '.join(outputs)}. "
        f"{_GIVE_BETTER_INPUTS}."
    )


def many_nans(output: str, share: float) -> str:
    return (
        f"In the reference, {share:.0%} of the values of {output} are NaN, so the comparison proves little. "
        "Use input_ranges to keep the inputs where the model is defined."
    )


def random_outputs(outputs: Sequence[str]) -> str:
    return (
        "These outputs were compared only on an interpreter's first call, because LiteRT generates other random "
        f"numbers than the reference after that: {', '.join(outputs)}. If the model should not be random, dropout "
        "may still be in training mode."
    )


# The audit's run in float


def wrong_in_float(located: Sequence[str], finding: str) -> str:
    reason = "The model fails even in float, with the float model's constants, so rounding is not the cause."
    return "\n".join([*located, f"{reason} {finding}"])
