"""What a reader must know to weigh a verdict."""

from tflite_testing._base.options import RunOptions
from tflite_testing._base.tensors import format_shape
from tflite_testing._check.judging import REAL_SAMPLES, Judgement
from tflite_testing._inputs.plan import Plan
from tflite_testing._inputs.synthetic import takes_nonfinite

_NOTABLE_NAN_SHARE = 0.1


def caveats(judgement: Judgement, plan: Plan, run: RunOptions) -> list[str]:
    notes = [plan.recorded.note] if plan.recorded and plan.recorded.note else []
    judged = [one for one in judgement.criteria.values() if one.profile is not None]
    constant = dict.fromkeys(one.blank.name for one in judged if one.unchecked)
    if constant and not judgement.vacuous and plan.samples:
        notes.append(f"Unchecked, since the reference stayed constant: {', '.join(constant)}. {REAL_SAMPLES}.")
    notes += [
        f"{one.profile.nans / one.profile.values:.0%} of the reference's values of {one.blank.name} are NaN, and check "
        "little. Keep the inputs where the model is defined, with input_ranges."
        for one in judged
        if one.profile is not None and one.profile.nans > _NOTABLE_NAN_SHARE * one.profile.values
    ]
    if random := [one.blank.name for one in judged if one.numerics.random]:
        notes.append(
            f"Judged on first calls alone, since LiteRT goes on with other random numbers: {', '.join(random)}."
        )
    synthetic = [samples for samples in plan.samples.values() if samples.recorded is None]
    if synthetic and any(one.numerics.quantization for one in judged):
        notes.append("This is a quantized verdict on synthetic inputs. Real ones (input_data) would say more.")
    kinds = [kind for kind in run.input_kinds if kind != "random"]
    if kinds and any(one.numerics.calibrated for one in judged):
        notes.append(
            f"Integer activations saturate by design, so {' and '.join(kinds)} samples were "
            "checked only for NaN and inf."
        )
    ranges = [given for samples in plan.samples.values() for given in samples.ranges.values()]
    if "nonfinite" in kinds and plan.samples and not any(map(takes_nonfinite, ranges)):
        notes.append("No nonfinite sample was drawn: the model has no float input without a range.")
    notes += [
        f"The input {given.spec.name} is quantized, and was drawn from {given.low:.3g} to {given.high:.3g}."
        for samples in synthetic
        for given in samples.ranges.values()
        if given.grid is not None
    ]
    for samples in (samples for samples in synthetic if len(samples.shapes) > 1 and run.step_count == 1):
        dynamic = [name for name in samples.ranges if len({shapes[name] for shapes in samples.shapes}) > 1]
        tried = "; ".join(
            f"{name} {' '.join(format_shape(shapes[name]) for shapes in samples.shapes[:6])}" for name in dynamic
        )
        notes.append(f"Shapes: {tried}{' and more' if len(samples.shapes) > 6 else ''}.")
    return list(dict.fromkeys(notes))
