"""Accuracy and labels, baselines, the bounds of expected failures, and the caveats of a verdict."""

from collections.abc import Sequence

from tflite_testing._core.findings import QUALITY_FIGURES
from tflite_testing._core.prose import counted, first_few
from tflite_testing._core.results import SHARE_METRICS, format_metric


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return "not recorded"
    return f"{value:.2%}" if name in SHARE_METRICS else f"{value:g}"


# Accuracy


def low_accuracy(metric: str, model: float, reference: float, limits: Sequence[tuple[str, float]]) -> str:
    broken = (
        f"{name} is {format_metric(metric, limit) if name == 'min_accuracy' else f'{limit:g}'}"
        for name, limit in limits
    )
    return (
        f"has a {metric} of {format_metric(metric, model)} against the reference's "
        f"{format_metric(metric, reference)}, where {' and '.join(broken)}"
    )


def reference_misses_limit(output: str, figures: str) -> str:
    return f"Output {output} {figures}. The reference is past that limit too, so check the labels and the inputs."


def reference_misses_min_accuracy(metric: str, score: float) -> str:
    return (
        f"The reference's own {metric} is {format_metric(metric, score)}, which misses min_accuracy. "
        "Check the labels and the inputs."
    )


def no_accuracy(error: str) -> str:
    return f"No accuracy was measured. {error}"


def folder_order(order: str) -> str:
    return f"{order}. Of the ways to number them, that fits the reference best."


def folders_do_not_fit(problem: str) -> str:
    return f"The folders were taken as labels, but do not fit. {problem}"


def accuracy_vacuous(problem: str) -> str:
    return f"The test of accuracy is vacuous. {problem}"


def with_transparent_images(problem: str) -> str:
    return f"{problem} Images have transparent areas: save them on the background that the model was trained on."


def reference_score(metric: str, score: float, samples: int) -> str:
    return f"The reference's {metric} is {format_metric(metric, score)} on {counted(samples, 'sample')}"


def at_chance(score: str, metric: str, level: float, is_above: bool, cause: str) -> str:
    how = "little" if is_above else "no"
    return f"{score}, which is {how} better than chance ({format_metric(metric, level)}). {cause}"


def no_better_than_constant(score: str, metric: str, level: float, cause: str) -> str:
    return f"{score}, which is no better than a constant guess ({format_metric(metric, level)}). {cause}"


def too_few_for_chance(score: str, metric: str, level: float) -> str:
    return f"{score}, which are too few to tell that from chance ({format_metric(metric, level)})."


def other_labels_fit_better(score: str, cause: str) -> str:
    return f"{score}. {cause}"


def labels_unrelated(may_be_weak: bool) -> str:
    return (
        "The labels and the samples look unrelated. Check that they are in the same order, that the inputs are scaled "
        "as in training (input_ranges, for images), and that the model is trained."
    ) + (" If the model is only weak, give more samples." if may_be_weak else "")


def labels_in_other_unit() -> str:
    return "The answers follow the labels, so check that both have the same unit and scale."


def relabelling(
    shift: int | None, moves: Sequence[tuple[str | int, int]], by_folder: bool, metric: str, score: float
) -> str:
    if shift == -1:
        cause = "The labels seem to count from 1, and the model's classes from 0. Subtract 1 from each label."
    elif shift == 1:
        cause = "The model seems to have one more class at index 0, such as a background. Add 1 to each label."
    else:
        listed = first_few([f"{'folder' if by_folder else 'label'} {old} is class {new}" for old, new in moves], 5)
        fix = "Name each folder by its class's index." if by_folder else "Renumber the labels."
        cause = f"The labels seem to be in another order than the model's classes: {listed}. {fix}"
    return f"{cause} It would then be {format_metric(metric, score)}."


# Baselines. `update` finishes the sentence "To record it, ...".


def baseline_holds(figures: str, figure: str, recorded: float, update: str | None) -> str:
    which = "" if figure in QUALITY_FIGURES else f" of {figure}"
    advice = f", so far below that it guards little: to raise it, {update}" if update else ""
    return f"{figures}; its baseline{which} is {_figure(figure, recorded)}{advice}"


def below_baseline(falls: Sequence[tuple[str, float, float, float]], update: str) -> str:
    each = (
        f"{name} is {_figure(name, new)}, was {_figure(name, old)} (limit: {_figure(name, limit)})"
        for name, new, old, limit in falls
    )
    return f"fell below its baseline: {', and '.join(each)}; to accept these figures, {update}"


def reference_fell(output: str, figures: str, metric: str, score: float) -> str:
    return (
        f"Output {output} {figures}.\nThe reference itself scores {_figure(metric, score)}, so the source model or "
        "the test data has changed. The conversion is not the cause."
    )


def baseline_unchecked(output: str, figure: str, recorded: float, cause: str, update: str) -> str:
    return (
        f"The baseline has a {figure} of {_figure(figure, recorded)} for {output}, which this run could not check. "
        f"{cause} To drop the figure, {update}."
    )


def figure_not_measured() -> str:
    return "The output is no longer quantized, or another rule compares it."


def labels_missing() -> str:
    return "Give input_data with its labels, and do not ignore that output."


def metric_changed(metric: str) -> str:
    return f"The metric is now {metric}."


def labels_at_chance() -> str:
    return "The reference scores no better than chance, so check the labels."


def baseline_idle() -> str:
    return "The baseline checked nothing here: no output has a figure of quality."


def baseline_of_other_name(model: str, other: str) -> str:
    return f"The baseline has no entry for {model}, so its only one was used: {other}."


def baseline_of_other_samples(margins: dict[str, float], update: str) -> str:
    return (
        "An earlier release recorded the baseline on other synthetic samples, which can change its figures. "
        f"SQNR may therefore fall by {margins['sqnr_db']:g} dB before the test fails. "
        f"To restore the usual limits, {update}."
    )


def baseline_updated(path: str) -> str:
    return f"Updated the baseline {path}:"


def baseline_gains_model(other: str) -> str:
    return f"  This model is new. The old figures are those of {other or 'the unnamed one'}, which stay."


def figure_updated(test: str, output: str, figure: str, old: float | None, new: float | None) -> str:
    return f"  {test}, {output}: {figure} was {_figure(figure, old)}, and is now {_figure(figure, new)}"


def nothing_to_record(test: str) -> str:
    return f"  {test}: no output has a figure to record"


# Expected failures


def worse_than_expected(output: str, excesses: Sequence[str]) -> str:
    return f"Output {output} is worse than expected_failures accepts: {', and '.join(excesses)}."


def past_stated_bound(figure: str, value: float, bound: float) -> str:
    return f"{figure} is {_figure(figure, value)} (the entry's bound: {_figure(figure, bound)})"


def past_baseline_bound(figure: str, value: float) -> str:
    return f"{figure} is {_figure(figure, value)} (the entry states no bound, so the baseline applies)"


def past_near_miss(figure: str, value: float, bound: float) -> str:
    accepted = _figure(figure, bound)
    return f"{figure} is {_figure(figure, value)} (the entry states no bound, so it accepts only {accepted})"


def bug_beside_bounds() -> str:
    return "the model has a bug (the entry's bounds accept only a loss from rounding)"


def bound_not_measured(figure: str) -> str:
    return f"its {figure} could not be measured"


# Caveats, which are clauses


def baseline_not_updated(path: str) -> str:
    return f"the baseline {path} was not updated, since the test fails"


def compared_with_itself() -> str:
    return "the model is compared with itself on builtin kernels, which says nothing about its conversion"


def outputs_not_verified(outputs: Sequence[str]) -> str:
    return f"not verified, since the reference stayed constant: {first_few(outputs, 8)}"


def synthetic_calibration(signatures: Sequence[str], has_accuracy: bool) -> str:
    which = f" in {', '.join(signatures)}" if signatures else ""
    unknown = "" if has_accuracy else ", so its accuracy on real data is unknown"
    return f"the model was calibrated on synthetic samples{which}{unknown}"


def calibrated_on_test_data(shared: int, files: int) -> str:
    where = "" if shared == files else f" ({shared:,} of {files:,} test files)"
    return (
        f"the model was calibrated and tested on the same samples{where}, so it may do worse on new data: "
        "keep calibration_data apart from input_data"
    )
