"""The notes and caveats that help a reader weigh a verdict: on the samples, the audit and the calibration."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.calls import SEARCHED, Call
from tflite_testing._core.files import files_below
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.results import Diagnosis, OutputResult, RunResult, SampleError, SampleInfo
from tflite_testing._inputs.images import thumbnail
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._inputs.synthetic import takes_nonfinite
from tflite_testing._options.table import RunOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.comparison import Comparison
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer

_NOTABLE_NAN_FRACTION = 0.1
# A calibrated range that is this many times as wide as that of the first test samples costs three of its eight bits.
_WIDE_CALIBRATION, _SURVEYED_SAMPLES = 8, 200


def sample_info(reference: Reference, seed: int, check: Check) -> SampleInfo:
    """Describes a test's samples and what they reach. Searched samples count only if the check has compared them."""
    schedule, counts = reference.schedule, reference.schedule.count_samples()
    searched = sum(call.kind == SEARCHED and call.fresh and reference.includes_call(call) for call in schedule.calls())
    if check.used_searched_samples and searched:
        return SampleInfo(seed, counts | {SEARCHED: searched}, _synthetic_ranges(schedule), reference.searched_coverage)
    counts.pop(SEARCHED, None)
    return SampleInfo(seed, counts, _synthetic_ranges(schedule), reference.coverage)


def _synthetic_ranges(schedule: Schedule) -> dict[str, str]:
    """Describes the range of the synthetic values for each input, by the input's name.

    If a later signature has another range for the same name, that one is keyed as signature/name.
    """
    ranges: dict[str, str] = {}
    for key, samples in schedule.samples.items():
        if samples.recorded is not None:
            continue
        for name, given in samples.ranges.items():
            text = given.describe()
            is_ambiguous = ranges.get(name, text) != text
            ranges[f"{key}/{name}" if is_ambiguous else name] = text
    return ranges


def quantized_io(model: Flatbuffer) -> dict[str, Statement]:
    """Returns the type, scale and zero point of each quantized input and output, which an app needs to use them."""
    signatures, found = model.signatures(), dict[str, Statement]()
    for key, signature in signatures.items():
        prefix = f"{key}/" if len(signatures) > 1 else ""
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            for name, spec in specs.items():
                if quantization := spec.quantization:
                    text = Fact(
                        "quantized_end",
                        type=spec.describe(),
                        scale=quantization.scale,
                        zero_point=quantization.zero_point,
                    )
                    found[f"{side} {prefix}{name}"] = text
    return found


def sample_notes(comparison: Comparison, reference: Reference, run: RunOptions) -> list[Statement]:
    """Returns notes on how the samples were made or read, and on what they could not test."""
    schedule = reference.schedule
    notes = list(_test_data_notes(schedule))
    compared = [output for output in comparison.criteria.values() if output.profile is not None]
    constant = dict.fromkeys(output.blank.name for output in compared if output.unchecked)
    if constant and not comparison.vacuous and schedule.samples:
        notes.append(Fact("constant_outputs", outputs=list(constant)))
    notes += [
        Fact("many_nans", output=output.blank.name, share=output.profile.nans / output.profile.values)
        for output in compared
        if output.profile is not None and output.profile.nans > _NOTABLE_NAN_FRACTION * output.profile.values
    ]
    if random := [output.blank.name for output in compared if output.numerics.random]:
        notes.append(Fact("random_outputs", outputs=random))
    if depth := max(
        (call.depth for call in next(schedule.sequences(), []) if reference.includes_call(call)), default=0
    ):
        notes.append(Fact("long_call_sequence", calls=depth + 1))
    notes += _miscalibrations(reference)
    synthetic = [samples for samples in schedule.samples.values() if samples.recorded is None]
    if synthetic and any(output.numerics.quantization for output in compared):
        notes.append(Fact("quantized_on_synthetic_inputs"))
    kinds = [kind for kind in run.input_kinds if kind != "random"]
    if kinds and any(output.numerics.calibrated for output in compared):
        notes.append(Fact("edge_cases_saturate", kinds=kinds))
    ranges = [given for samples in schedule.samples.values() for given in samples.ranges.values()]
    if "nonfinite" in kinds and schedule.samples and not any(map(takes_nonfinite, ranges)):
        notes.append(Fact("no_nonfinite_sample"))
    for samples in (samples for samples in synthetic if len(samples.shapes) > 1 and run.step_count == 1):
        dynamic = [name for name in samples.ranges if len({shapes[name] for shapes in samples.shapes}) > 1]
        tried = [(name, [shapes[name] for shapes in samples.shapes]) for name in dynamic]
        notes.append(Fact("shapes_tried", inputs=tried, count=len(samples.shapes)))
    return list(dict.fromkeys(notes))


def _test_data_notes(schedule: Schedule) -> Iterator[Statement]:
    """Yields notes on how the user's test data was read."""
    if schedule.recorded is None:
        return
    yield from filter(None, [schedule.recorded.note])
    yield from schedule.recorded.file_notes()
    if names := list(schedule.recorded.left_out):
        yield Fact("unused_arrays", names=names, has_labels=bool(schedule.labels))
    for samples in schedule.samples.values():
        for name, layout in samples.image_layouts.items():
            scale, is_given = samples.ranges[name].describe(), samples.ranges[name].bounded
            yield Fact("image_scaling", name=name, layout=layout.describe(), scale=scale, is_given=is_given)


def _miscalibrations(reference: Reference) -> Iterator[Fact]:
    """Yields a note for each input that was calibrated on a far narrower range than the source model expects."""
    for key, samples in reference.schedule.samples.items():
        for name, (low, high) in reference.binding.links[key].calibrated_ranges.items():
            if (guess := samples.guesses.get(name)) and guess.is_far_wider_than(low, high):
                source = min(guess.low), max(guess.high)
                yield Fact("narrow_calibration", name=name, source=source, calibrated=(low, high))


def calibration_notes(check: Check) -> Iterator[Fact]:
    """Yields a note for each input of a failing model that was calibrated on a far wider range than its test data."""
    schedule = check.reference.schedule
    for key, link in check.reference.binding.links.items() if check.is_rounding_loss else ():
        for name, (low, high) in link.calibrated_ranges.items():
            calls = (
                call for call in schedule.calls() if (call.signature, call.kind, call.again) == (key, "recorded", False)
            )
            values = (schedule.inputs(call)[name] for call in itertools.islice(calls, _SURVEYED_SAMPLES))
            ends = [float(end) for value in values if value.size for end in (value.min(), value.max())]
            if ends and _WIDE_CALIBRATION * (max(0, *ends) - min(0, *ends)) < high - low:
                yield Fact("wide_calibration", name=name, calibrated=(low, high), seen=(min(ends), max(ends)))


def audit_notes(check: Check, diagnosis: Diagnosis | None) -> tuple[Fact, ...]:
    """Returns a note that rounding alone causes the failure, if outputs fail although the whole audit passed."""
    audit, wrong = check.audit, [output for output in check.comparison.outputs if output.verdict == "mismatch"]
    if any(finding.find("noisier_than_rounding") for finding in check.comparison.findings()):
        return ()
    inaccurate = {
        key for finding in check.comparison.findings() if finding.phase == "accuracy" for key in finding.outputs
    }
    wrong += [output for output in check.comparison.wrong_outputs() if output.key in inaccurate and output not in wrong]
    # The audit misses a wrong shape, which has no worst value, and a delegate's bug in ops that it fuses.
    may_be_rounding = all(output.evidence.worst_values for output in wrong) and (
        diagnosis is None or (diagnosis.cause in ("quantization", "unknown") and not diagnosis.known_fault)
    )
    suspects_weights = diagnosis and diagnosis.find("noisy_weights")
    if audit and audit.passed and audit.wiring and not audit.not_audited and wrong and may_be_rounding:
        return () if suspects_weights else (Fact("rounding_alone"),)
    return ()


def unverified_outputs(runs: Sequence[RunResult]) -> Iterator[Fact]:
    """Yields a caveat that names the outputs which the test could not check, if there are any."""
    if names := dict.fromkeys(output.name for run in runs for output in run.outputs if output.verdict == "unchecked"):
        yield Fact("outputs_not_verified", outputs=list(names))


def calibration_caveats(
    facts: ConversionFacts, calibration_data: tuple[Path, ...], schedule: Schedule, runs: tuple[RunResult, ...]
) -> Iterator[Fact]:
    """Yields a caveat if the model was calibrated on synthetic samples, and one if on its own test data."""
    if facts.synthetic_signatures:
        measured = {output.signature for run in runs for output in run.outputs if output.accuracy}
        which = facts.synthetic_signatures if "real" in facts.calibrated_on.values() else ()
        yield Fact("synthetic_calibration", signatures=which, has_accuracy=measured >= set(facts.synthetic_signatures))
    if "real" in facts.calibrated_on.values() and (recorded := schedule.recorded):
        tested = {file for key in schedule.samples if recorded.names(key) for file, _ in recorded.files(key)}
        if shared := _files_in_both(tested, calibration_data):
            yield Fact("calibrated_on_test_data", shared=shared, files=len(tested))


def _files_in_both(tested: set[Path], calibration_data: tuple[Path, ...]) -> int:
    """Counts the test files that are also calibration files, or copies of them."""
    by_size = defaultdict(list)
    for path in calibration_data:
        for file in files_below(path) if path.is_dir() else [path]:
            if file.is_file():
                by_size[file.stat().st_size].append(file)
    digests = functools.cache(lambda size: {_digest(file) for file in by_size[size]})
    return sum((size := file.stat().st_size) in by_size and _digest(file) in digests(size) for file in tested)


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.digest()


def with_sample_sources(output: OutputResult, schedule: Schedule) -> OutputResult:
    """Returns the output with the file, row and thumbnail of each of its worst samples.

    A synthetic sample gets a thumbnail only if the output is a mismatch.
    """
    calls = {(call.kind, call.sample): call for call in schedule.calls() if _is_among_worst(call, output)}

    def described(sample: SampleError) -> SampleError:
        call = calls[sample.kind, sample.index]
        if call.kind == "recorded" and schedule.recorded:
            file, row = schedule.recorded.origin(call.signature, call.sample)
            sample = replace(sample, place=file if row is None else f"{file}, row {row}")
        elif output.verdict != "mismatch":
            return sample
        return replace(sample, picture=next(filter(None, map(thumbnail, schedule.inputs(call).values())), None))

    worst_samples = tuple(map(described, output.evidence.worst_samples))
    return replace(output, evidence=replace(output.evidence, worst_samples=worst_samples))


def _is_among_worst(call: Call, output: OutputResult) -> bool:
    worst = ((sample.kind, sample.index) for sample in output.evidence.worst_samples)
    return call.signature == output.signature and (call.kind, call.sample) in worst
