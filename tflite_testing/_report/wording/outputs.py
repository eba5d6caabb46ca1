"""How an output compares with its reference. Most of these go on from the output's name."""

from collections.abc import Sequence

_REAL_SAMPLES = "Give real samples with input_data, or better ranges with input_ranges or input_values"


def wrong_output(output: str, signature: str | None, figures: str, worst: str | None, details: Sequence[str]) -> str:
    return "\n".join(filter(None, [f"Output {output}{_of(signature)} {figures}.", worst, *details]))


def worst_value(sample: str, index: Sequence[int], expected: str, actual: str) -> str:
    return f"Worst: {sample}, index {list(index)}: expected {expected}, got {actual}."


def first_wrong_sample(sample: str) -> str:
    return f"First on {sample}."


def _of(signature: str | None) -> str:
    return "" if signature is None else f" of {signature}"


# Tolerances and exact values


def equal() -> str:
    return "equal in every value"


def always_empty() -> str:
    return "is empty in every sample, as its reference is"


def ignored() -> str:
    return "is not judged (ignore_outputs)"


def share_of_values(differing: int, compared: int) -> str:
    return f"{differing:,} of {compared:,} values"


def within_tolerance(error: float, share: float, tolerance: float) -> str:
    return f"worst error {error:.2g}, {share:.1%} of its tolerance {tolerance:.2g}"


def past_tolerance(counts: str, error: float, tolerance: float, needed: float | None) -> str:
    advice = "" if needed is None else f"; atol={needed:g} would pass"
    return f"differs in {counts}; worst error {error:.3g} against a tolerance of {tolerance:.3g}{advice}"


def differs_in_nonfinite_values(counts: str) -> str:
    return f"differs in {counts}; NaN and inf must match, and no tolerance would pass"


def not_exact(counts: str) -> str:
    return f"differs in {counts}, and must be exact"


def mismatch_fraction(counts: str, allowed: float, holds: bool) -> str:
    return f"{counts} differ, {'within' if holds else 'beyond'} max_mismatch_fraction {allowed:g}"


def with_tolerated_values(figures: str, count: int) -> str:
    return f"{figures}, but for {count:,} that differ by no more than the reference's own noise at their places"


def drowned_in_noise(lost: int, samples: int, db: float) -> str:
    return (
        f"could not be compared: in {lost:,} of {samples:,} samples its values are far from the "
        f"reference's (SQNR {db:.1f} dB), but round-off moves those as far"
    )


def too_sensitive(output: str, figures: str) -> str:
    return (
        f"Output {output} {figures}.\nThe reference is chaotic or ill-conditioned on these inputs, so a wrong model "
        "would look the same. Give real samples with input_data, test an earlier tensor with output_layer or fewer "
        "steps, or leave the output out with ignore_outputs."
    )


# Quantized outputs


def sqnr(db: float, minimum: float, with_offset: float | None, top_1: float | None) -> str:
    offset = "" if with_offset is None else f" ({with_offset:.1f} dB if its offset counted)"
    agreeing = "" if top_1 is None else f"; top-1 agrees in {top_1:.1%}"
    return f"{db:.1f} dB against a floor of {minimum:g} dB{offset}{agreeing}"


def low_sqnr(figures: str) -> str:
    return f"has only {figures}"


def low_sqnr_in_part(db: float, part: str, minimum: float, whole_db: float) -> str:
    return (
        f"has only {db:.1f} dB {part}, against a floor of {minimum:g} dB for such a part, "
        f"though {whole_db:.1f} dB as a whole"
    )


def on_calls(fresh: bool) -> str:
    return "on fresh interpreters" if fresh else "on repeated calls"


def on_kind(kind: str) -> str:
    return f"on {kind} inputs"


def on_sample(sample: str) -> str:
    return f"on {sample}"


def at_shape(shape: Sequence[int]) -> str:
    return f"at shape {list(shape)}"


def at_step(step: int) -> str:
    return f"at step {step}"


def at_index(index: int, axis: int) -> str:
    return f"at index {index} of axis {axis}"


def in_small_slices(count: int, axis: int) -> str:
    return f"in the {count} small slices of axis {axis}"


def unmeasured(figures: str) -> str:
    return f"its quality is unmeasured, since the synthetic samples move it too little: {figures}"


def noisier_than_rounding(db: float, minimum: float) -> str:
    return f"has only {db:.1f} dB against a floor of {minimum:g} dB, with more noise than its rounding explains"


def not_verified(output: str, db: float) -> str:
    return (
        f"Output {output} is not verified: the synthetic samples vary it so little that rounding drowns it "
        f"(SQNR {db:.1f} dB), and the graph was not compared with the float model.\n"
        "Give real samples with input_data. Or let the audit run: it needs the source, or the float file as "
        "reference_tflite_model."
    )


def nonfinite_difference(sample: str | None) -> str:
    return "and its reference differ in NaN or inf" + (f" on {sample}" if sample else "")


def stuck(figures: str) -> str:
    return f"is the same for every sample while its reference varies ({figures})"


def agreement(share: float, compared: int, top_k: int | None, minimum: float) -> str:
    what = "places" if top_k is None else f"top-{top_k} sets"
    return f"agrees in {share:.1%} of {compared:,} {what}, against a floor of {minimum:.1%}"


def agrees_only_in_background(overall: str, share: float) -> str:
    return f"{overall}, but in only {share:.1%} of those off its background"


def top_k_and_sqnr(top_k: str, db: float, minimum: float) -> str:
    low = f", which is under the floor of {minimum:g} dB that top_k replaces" if db < minimum else ""
    return f"{top_k}; {db:.1f} dB{low}"


def rounding_alone() -> str:
    return (
        "Rounding alone, with each tensor's clipping to its range, does this: "
        "the constants, the wiring and the ops are right."
    )


# The user's own compare function


def compare_result(function: str, rejected: int, calls: int, said: str) -> str:
    count = f"rejected {rejected} of" if rejected else "accepted all"
    return f"{function} {count} {calls} calls{f': {said}' if said else ''}"


def compare_rejected(outputs: Sequence[str], signature: str | None, figures: str, sample: str) -> str:
    return f"On {', '.join(outputs)}{_of(signature)}, {figures} (first on {sample})."


def compare_not_called(output: str, difference: str) -> str:
    return f"it was not asked, since {output} {difference}"


def holds_nonfinite(output: str) -> str:
    return f"{output} holds NaN or inf where its reference is finite"


# Comparisons that show nothing


def nothing_for_compare() -> str:
    return (
        "The test is vacuous: the compare function found nothing to compare in any sample. "
        "Give real ones with input_data."
    )


def nothing_compared() -> str:
    return "The test is vacuous: it compared nothing, since every output is ignored or every signature skipped."


def constant_reference(is_empty: bool) -> str:
    return (
        f"The test is vacuous: every output of the reference is {'empty' if is_empty else 'the same'} for every "
        f"sample, so agreeing with it shows nothing. Is the model trained? {_REAL_SAMPLES}. "
        "If it is meant to be constant, set allow_constant_outputs."
    )


def constant_outputs(outputs: Sequence[str]) -> str:
    return f"Unchecked, since the reference stayed constant: {', '.join(outputs)}. {_REAL_SAMPLES}."


def many_nans(output: str, share: float) -> str:
    return (
        f"{share:.0%} of the reference's values of {output} are NaN, and check little. "
        "Keep the inputs where the model is defined, with input_ranges."
    )


def random_outputs(outputs: Sequence[str]) -> str:
    return f"Judged on first calls alone, since LiteRT goes on with other random numbers: {', '.join(outputs)}."


# The audit


def wrong_in_float(located: Sequence[str], finding: str) -> str:
    rest = finding[:1].lower() + finding[1:]
    return "\n".join([*located, f"This is no rounding: in float, with the float model's constants, {rest}"])
