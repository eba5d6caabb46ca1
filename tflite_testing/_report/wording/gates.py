"""The sentences about accuracy and labels, baselines, expected failures, and the caveats of a verdict.

A parameter named `figures` is an output's summary: see `outputs.py`. One named `update` says how to update the
baseline, such as "add --update_baseline".
"""

from collections.abc import Sequence

from tflite_testing._core.findings import LOWER_IS_BETTER, QUALITY_FIGURES
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.results import FRACTION_METRICS, format_metric
from tflite_testing._report.phrases import about_output, capitalized, metric_name, split_advice


def _format_figure(name: str, value: float | None) -> str:
    if value is None:
        return "not recorded"
    if name == "instructions":
        return f"{value:,.0f}"
    return f"{value:.2%}" if name in FRACTION_METRICS else f"{value:g}"


# Accuracy


def low_accuracy(metric: str, model: float, reference: float, limits: Sequence[tuple[str, float]]) -> str:
    broken, is_error_metric = dict(limits), metric in LOWER_IS_BETTER
    name, score = capitalized(metric_name(metric)), format_metric(metric, model)
    shown_limits = []
    if (drop := broken.get("max_accuracy_drop")) is not None:
        shown_limits.append(
            f"limit: {_in_points(drop)}" if metric in FRACTION_METRICS else f"limit: a change of {drop:g}"
        )
    if (worst := broken.get("min_accuracy")) is not None:
        shown_limits.append(f"{'maximum' if is_error_metric else 'minimum'}: {format_metric(metric, worst)}")
    if drop is None:
        return f"{name} is {score} ({shown_limits[0]}). The reference scores {format_metric(metric, reference)}"
    change = "rose" if is_error_metric else "fell"
    return f"{name} {change} from {format_metric(metric, reference)} to {score} ({', '.join(shown_limits)})"


def _in_points(fraction: float) -> str:
    points = f"{100 * fraction:g}"
    return "1 point" if points == "1" else f"{points} points"


def reference_misses_limit(output: str, figures: str) -> str:
    return f"{about_output(output, figures)} The reference misses min_accuracy too, so check the labels and the inputs."


def reference_misses_min_accuracy(metric: str, score: float) -> str:
    return (
        f"The reference itself misses min_accuracy: its {metric_name(metric)} is {format_metric(metric, score)}. "
        "Check the labels and the inputs."
    )


def no_accuracy(error: str) -> str:
    return f"No accuracy was measured. {error}"


def folder_order(order: str) -> str:
    return f"{order}. Of the possible numberings, this one fits the reference's predictions best."


def folders_do_not_fit(problem: str) -> str:
    return f"The folder names were used as labels, but they do not fit the model. {problem}"


def accuracy_vacuous(problem: str) -> str:
    return f"The accuracy check proves nothing. {problem}"


def with_transparent_images(problem: str) -> str:
    return f"{problem} Some images have transparent areas. Save them on the background that the model was trained on."


def reference_score(metric: str, score: float, samples: int) -> str:
    return f"The reference's {metric_name(metric)} is {format_metric(metric, score)} on {counted(samples, 'sample')}"


def at_chance(score: str, metric: str, level: float, is_above: bool, cause: str) -> str:
    how = "little" if is_above else "no"
    return f"{score}, which is {how} better than chance ({format_metric(metric, level)}). {cause}"


def no_better_than_constant(score: str, metric: str, level: float, cause: str) -> str:
    return f"{score}, which is no better than a constant guess ({format_metric(metric, level)}). {cause}"


def too_few_for_chance(score: str, metric: str, level: float) -> str:
    return f"{score}, which is too few samples to tell this score from chance ({format_metric(metric, level)})."


def other_labels_fit_better(score: str, cause: str) -> str:
    return f"{score}. {cause}"


def labels_unrelated(may_be_weak: bool) -> str:
    text = (
        "The labels and the samples look unrelated. Check that they are in the same order, that the inputs are scaled "
        "as in training (input_ranges, for images), and that the model is trained."
    )
    return f"{text} If the model is just weak, give more samples." if may_be_weak else text


def metric_is_reversed() -> str:
    return "Shuffled labels score higher. A metric must be higher for a better model, so return 1 minus an error rate."


def labels_in_other_unit() -> str:
    return "The predictions correlate with the labels, so check that both have the same unit and scale."


def relabelling(
    shift: int | None, moves: Sequence[tuple[str | int, int]], by_folder: bool, metric: str, score: float
) -> str:
    if shift == -1:
        cause = "The labels seem to count from 1, and the model's classes from 0. Subtract 1 from each label."
    elif shift == 1:
        cause = "The model seems to have an extra class at index 0, such as a background. Add 1 to each label."
    else:
        kind = "folder" if by_folder else "label"
        listed = first_few([f"{kind} {old} is class {new}" for old, new in moves], 5)
        fix = "Name each folder after the index of its class." if by_folder else "Renumber the labels."
        cause = f"The labels seem to be in a different order from the model's classes: {listed}. {fix}"
    return f"{cause} The reference would then score {format_metric(metric, score)}."


# Baselines


def baseline_holds(figures: str, figure: str, recorded: float, update: str | None) -> str:
    which = "" if figure in QUALITY_FIGURES else f" for {figure}"
    text = f"{figures}. The baseline{which} is {_format_figure(figure, recorded)}"
    return f"{text}, which is too loose to catch a regression. To tighten it, {update}" if update else text


def below_baseline(falls: Sequence[tuple[str, float, float, float]], update: str) -> str:
    changes = (
        f"{name} is {_format_figure(name, new)} "
        f"(baseline: {_format_figure(name, old)}, limit: {_format_figure(name, limit)})"
        for name, new, old, limit in falls
    )
    return f"fell below its baseline: {', and '.join(changes)}. To accept these figures, {update}"


def reference_fell(output: str, figures: str, metric: str, score: float) -> str:
    summary, advice = split_advice(figures)
    cause = (
        f"The conversion is not the cause. The reference itself scores {_format_figure(metric, score)}, so the source "
        "model or the test data has changed."
    )
    return "\n".join([about_output(output, summary), cause, *advice])


def baseline_unchecked(output: str, figure: str, recorded: float, cause: str, update: str) -> str:
    return (
        f"This run could not check the baseline's {figure} of {_format_figure(figure, recorded)} for {output}. "
        f"{cause} To remove that figure from the baseline, {update}."
    )


def figure_not_measured() -> str:
    return "The output is no longer quantized, or it is compared by another rule."


def labels_missing() -> str:
    return "Give input_data with its labels, and do not ignore that output."


def metric_changed(metric: str) -> str:
    return f"The metric is now {metric}."


def labels_at_chance() -> str:
    return "The reference scores no better than chance, so check the labels."


def baseline_idle() -> str:
    return "The baseline checked nothing in this run, because no output has an SQNR, an agreement or an accuracy."


def baseline_of_other_name(model: str, other: str) -> str:
    return f"The baseline has no entry for {model}, so its only entry was used: {other}."


def baseline_of_other_samples(margins: dict[str, float], update: str) -> str:
    return (
        "An earlier release recorded the baseline on other synthetic samples, which can change its figures. "
        f"SQNR may therefore fall by {margins['sqnr_db']:g} dB before the test fails. "
        f"To restore the usual limits, {update}."
    )


def cost_rose(
    signature: str, count: int, old: int, limit: int, ops: Sequence[tuple[str, int, int | None]], update: str
) -> str:
    lines = [
        f"One call of {signature} takes {count:,} instructions, which is {count / max(old, 1) - 1:.1%} more than its "
        f"baseline (baseline: {old:,}, limit: {limit:,}). To accept this cost, {update}."
    ]
    for label, new, before in ops:
        change = f"is new, and takes {new:,}" if before is None else f"rose from {before:,} to {new:,}"
        lines.append(f"{label} {change} instructions.")
    return "\n".join(lines if ops else [*lines, "No single op accounts for that."])


def cost_fell(signature: str, count: int, old: int, update: str) -> str:
    return (
        f"One call of {signature} takes {count:,} instructions. The baseline is {old:,}, which is too loose to catch a "
        f"regression. To tighten it, {update}."
    )


def cost_not_recorded(signature: str, update: str) -> str:
    return f"The baseline has no instruction count for {signature} on this core. To record and check it, {update}."


def cost_not_checked(entries: Sequence[str]) -> str:
    return f"This run did not count these instructions of the baseline: {first_few(entries, 4)}."


def baseline_updated(path: str) -> str:
    return f"Updated the baseline {path}:"


def baseline_gains_model(other: str) -> str:
    return f"  This model is new to the baseline. The old figures belong to {other or 'an unnamed model'}, and stay."


def figure_updated(test: str, output: str, figure: str, old: float | None, new: float | None) -> str:
    return f"  {test}, {output}: {figure} was {_format_figure(figure, old)}, and is now {_format_figure(figure, new)}"


def nothing_to_record(test: str) -> str:
    return f"  {test}: no output has a figure to record"


# Expected failures. The texts in lower case are the `excesses` of the first.


def worse_than_expected(output: str, excesses: Sequence[str]) -> str:
    return f"Output {output} is worse than expected_failures accepts: {', and '.join(excesses)}."


def past_stated_bound(figure: str, value: float, bound: float) -> str:
    return f"{figure} is {_format_figure(figure, value)} (the entry's bound: {_format_figure(figure, bound)})"


def past_baseline_bound(figure: str, value: float) -> str:
    return f"{figure} is {_format_figure(figure, value)} (the entry states no bound, so the baseline applies)"


def past_near_miss(figure: str, value: float, bound: float) -> str:
    default = _format_figure(figure, bound)
    return f"{figure} is {_format_figure(figure, value)} (the entry states no bound, so the bound is {default})"


def bug_beside_bounds() -> str:
    return "the model has a bug (the entry's bounds accept only a loss from rounding)"


def bound_not_measured(figure: str) -> str:
    return f"its {figure} could not be measured"


# Caveats. Each format adds the capital letter and the full stop.


def baseline_not_updated(path: str) -> str:
    return f"the baseline {path} was not updated, because the test fails"


def compared_with_itself() -> str:
    return "the model was compared with itself on builtin kernels, which says nothing about its conversion"


def outputs_not_verified(outputs: Sequence[str]) -> str:
    return f"these outputs are not verified, because the samples gave nothing to compare: {first_few(outputs, 8)}"


def synthetic_calibration(signatures: Sequence[str], has_accuracy: bool) -> str:
    which = f" for {', '.join(signatures)}" if signatures else ""
    unknown = "" if has_accuracy else ", so its accuracy on real data is unknown"
    return f"the model was calibrated on synthetic samples{which}{unknown}"


def calibrated_on_test_data(shared: int, files: int) -> str:
    how_many = "" if shared == files else f" ({shared:,} of {files:,} test files)"
    return (
        f"the model was calibrated and tested on the same samples{how_many}, so it may do worse on new data. "
        "Keep calibration_data separate from input_data"
    )
