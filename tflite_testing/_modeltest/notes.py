"""What a reader must know to weigh a verdict."""

from collections.abc import Iterator, Sequence

from tflite_testing._core.prose import first_few
from tflite_testing._core.results import Diagnosis, RunResult
from tflite_testing._core.tensors import format_shape
from tflite_testing._inputs.plan import Plan
from tflite_testing._inputs.synthetic import takes_nonfinite
from tflite_testing._options.table import RunOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.judging import REAL_SAMPLES, Judgement
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer

_NOTABLE_NAN_SHARE = 0.1
_ROUNDING_ALONE = (
    "Rounding alone, with each tensor's clipping to its range, does this: "
    "the constants, the wiring and the ops are right."
)


def drawn_ranges(plan: Plan) -> dict[str, str]:
    """By input. One that several signatures draw differently has its signature's key before it."""
    ranges: dict[str, str] = {}
    for key, samples in plan.samples.items():
        for name, given in samples.ranges.items() if samples.recorded is None else ():
            ranges[name if ranges.get(name, given.describe()) == given.describe() else f"{key}/{name}"] = (
                given.describe()
            )
    return ranges


def quantized_ends(model: Flatbuffer) -> dict[str, str]:
    """What an app must know to feed and read the model."""
    signatures, found = model.signatures(), {}
    for key, signature in signatures.items():
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            for name, spec in specs.items():
                if grid := spec.quantization:
                    text = f"{spec.describe()}, scale {grid.scale:.7g}, zero point {grid.zero_point}"
                    found[f"{side} {f'{key}/' * (len(signatures) > 1)}{name}"] = text
    return found


def caveats(judgement: Judgement, reference: Reference, run: RunOptions) -> list[str]:
    plan = reference.plan
    notes = list(_on_real_samples(plan))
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
    if depth := max((call.depth for call in next(plan.episodes(), []) if reference.makes(call)), default=0):
        notes.append(f"The reference keeps state, so one interpreter was called {depth + 1} times in a row.")
    notes += _miscalibrations(reference)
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
    for samples in (samples for samples in synthetic if len(samples.shapes) > 1 and run.step_count == 1):
        dynamic = [name for name in samples.ranges if len({shapes[name] for shapes in samples.shapes}) > 1]
        tried = "; ".join(
            f"{name} {' '.join(format_shape(shapes[name]) for shapes in samples.shapes[:6])}" for name in dynamic
        )
        notes.append(f"Shapes: {tried}{' and more' if len(samples.shapes) > 6 else ''}.")
    return list(dict.fromkeys(notes))


def _on_real_samples(plan: Plan) -> Iterator[str]:
    if plan.recorded is None:
        return
    yield from filter(None, [plan.recorded.note])
    yield from plan.recorded.file_notes()
    if names := list(plan.recorded.left_out):
        hint = " If one holds the true answers, name it as labels." * (not plan.labels)
        yield f"These arrays of input_data are for no input, and were left out: {first_few(names, 8)}.{hint}"
    for samples in plan.samples.values():
        for name, layout in samples.pictures.items():
            hint = " To change that, give input_ranges." * (not samples.ranges[name].bounded)
            yield (
                f"Each picture went into {name} {layout.describe()}, and from black to white it was scaled to "
                f"{samples.ranges[name].describe()}.{hint}"
            )


def _miscalibrations(reference: Reference) -> Iterator[str]:
    for key, samples in reference.plan.samples.items():
        for name, (low, high) in reference.binding.links[key].calibrated_ranges.items():
            if (guess := samples.guesses.get(name)) and guess.dwarfs(low, high):
                yield (
                    f"The source takes {name} from {min(guess.low):.5g} to {max(guess.high):.5g}, but the TFLite model "
                    f"was calibrated on only {low:.3g} to {high:.3g}. If that is meant, say so with input_ranges."
                )


def audit_notes(check: Check, diagnosis: Diagnosis | None) -> tuple[str, ...]:
    """What the audit, or the lack of a whole one, means for the outputs' figures."""
    audit, outputs = check.audit, check.judgement.outputs
    wrong = [one for one in outputs if one.verdict == "mismatch"]
    # A wrong shape has no worst value, and a delegate may go wrong only in ops that it fuses.
    may_be_rounding = all(one.worst_values for one in wrong) and (
        diagnosis is None or diagnosis.cause in ("quantization", "unknown")
    )
    if audit and audit.passed and not audit.not_audited and wrong and may_be_rounding:
        return (_ROUNDING_ALONE,)
    return ()


def unverified_outputs(runs: Sequence[RunResult]) -> Iterator[str]:
    """Yields a caveat if a passing test says nothing about some of its outputs."""
    if names := dict.fromkeys(output.name for run in runs for output in run.outputs if output.verdict == "unchecked"):
        yield f"not verified, since the reference stayed constant: {first_few(list(names), 8)}"
