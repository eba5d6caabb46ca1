"""What a reader must know to weigh a verdict: notes on the samples and the audit, and caveats."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.calls import Call
from tflite_testing._core.files import files_below
from tflite_testing._core.findings import Fact, Statement
from tflite_testing._core.results import Diagnosis, OutputResult, RunResult, SampleError
from tflite_testing._inputs.images import thumbnail
from tflite_testing._inputs.schedule import Schedule
from tflite_testing._inputs.synthetic import takes_nonfinite
from tflite_testing._options.table import RunOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.comparison import Comparison
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer

_NOTABLE_NAN_SHARE = 0.1


def drawn_ranges(schedule: Schedule) -> dict[str, str]:
    """By input. One that several signatures draw differently has its signature's key before it."""
    ranges: dict[str, str] = {}
    for key, samples in schedule.samples.items():
        for name, given in samples.ranges.items() if samples.recorded is None else ():
            ranges[name if ranges.get(name, given.describe()) == given.describe() else f"{key}/{name}"] = (
                given.describe()
            )
    return ranges


def quantized_ends(model: Flatbuffer) -> dict[str, Statement]:
    """What an app must know to feed and read the model."""
    signatures, found = model.signatures(), dict[str, Statement]()
    for key, signature in signatures.items():
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            for name, spec in specs.items():
                if grid := spec.quantization:
                    text = Fact("quantized_end", type=spec.describe(), scale=grid.scale, zero_point=grid.zero_point)
                    found[f"{side} {f'{key}/' * (len(signatures) > 1)}{name}"] = text
    return found


def sample_notes(comparison: Comparison, reference: Reference, run: RunOptions) -> list[Statement]:
    schedule = reference.schedule
    notes = list(_on_real_samples(schedule))
    judged = [one for one in comparison.criteria.values() if one.profile is not None]
    constant = dict.fromkeys(one.blank.name for one in judged if one.unchecked)
    if constant and not comparison.vacuous and schedule.samples:
        notes.append(Fact("constant_outputs", outputs=list(constant)))
    notes += [
        Fact("many_nans", output=one.blank.name, share=one.profile.nans / one.profile.values)
        for one in judged
        if one.profile is not None and one.profile.nans > _NOTABLE_NAN_SHARE * one.profile.values
    ]
    if random := [one.blank.name for one in judged if one.numerics.random]:
        notes.append(Fact("random_outputs", outputs=random))
    if depth := max((call.depth for call in next(schedule.sequences(), []) if reference.makes(call)), default=0):
        notes.append(Fact("long_call_sequence", calls=depth + 1))
    notes += _miscalibrations(reference)
    synthetic = [samples for samples in schedule.samples.values() if samples.recorded is None]
    if synthetic and any(one.numerics.quantization for one in judged):
        notes.append(Fact("quantized_on_synthetic_inputs"))
    kinds = [kind for kind in run.input_kinds if kind != "random"]
    if kinds and any(one.numerics.calibrated for one in judged):
        notes.append(Fact("edge_cases_saturate", kinds=kinds))
    ranges = [given for samples in schedule.samples.values() for given in samples.ranges.values()]
    if "nonfinite" in kinds and schedule.samples and not any(map(takes_nonfinite, ranges)):
        notes.append(Fact("no_nonfinite_sample"))
    for samples in (samples for samples in synthetic if len(samples.shapes) > 1 and run.step_count == 1):
        dynamic = [name for name in samples.ranges if len({shapes[name] for shapes in samples.shapes}) > 1]
        tried = [(name, [shapes[name] for shapes in samples.shapes]) for name in dynamic]
        notes.append(Fact("shapes_tried", inputs=tried, count=len(samples.shapes)))
    return list(dict.fromkeys(notes))


def _on_real_samples(schedule: Schedule) -> Iterator[Statement]:
    if schedule.recorded is None:
        return
    yield from filter(None, [schedule.recorded.note])
    yield from schedule.recorded.file_notes()
    if names := list(schedule.recorded.left_out):
        yield Fact("unused_arrays", names=names, has_labels=bool(schedule.labels))
    for samples in schedule.samples.values():
        for name, layout in samples.pictures.items():
            scale, is_given = samples.ranges[name].describe(), samples.ranges[name].bounded
            yield Fact("image_scaling", name=name, layout=layout.describe(), scale=scale, is_given=is_given)


def _miscalibrations(reference: Reference) -> Iterator[Fact]:
    for key, samples in reference.schedule.samples.items():
        for name, (low, high) in reference.binding.links[key].calibrated_ranges.items():
            if (guess := samples.guesses.get(name)) and guess.dwarfs(low, high):
                source = min(guess.low), max(guess.high)
                yield Fact("narrow_calibration", name=name, source=source, calibrated=(low, high))


def audit_notes(check: Check, diagnosis: Diagnosis | None) -> tuple[Fact, ...]:
    """What the audit, or the lack of a whole one, means for the outputs' figures."""
    audit, wrong = check.audit, [one for one in check.comparison.outputs if one.verdict == "mismatch"]
    inaccurate = {key for one in check.comparison.findings() if one.phase == "accuracy" for key in one.outputs}
    wrong += [one for one in check.comparison.wrong_outputs() if one.key in inaccurate and one not in wrong]
    # A wrong shape has no worst value, and a delegate may go wrong only in ops that it fuses.
    may_be_rounding = all(one.evidence.worst_values for one in wrong) and (
        diagnosis is None or diagnosis.cause in ("quantization", "unknown")
    )
    if audit and audit.passed and not audit.not_audited and wrong and may_be_rounding:
        return (Fact("rounding_alone"),)
    return ()


def unverified_outputs(runs: Sequence[RunResult]) -> Iterator[Fact]:
    """Yields a caveat if a passing test says nothing about some of its outputs."""
    if names := dict.fromkeys(output.name for run in runs for output in run.outputs if output.verdict == "unchecked"):
        yield Fact("outputs_not_verified", outputs=list(names))


def calibration_caveats(
    facts: ConversionFacts, calibration_data: tuple[Path, ...], schedule: Schedule, runs: tuple[RunResult, ...]
) -> Iterator[Fact]:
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
    """A synthetic sample is worth a picture only where it shows a mismatch."""
    calls = {call.sample: call for call in schedule.calls() if _is_among_worst(call, output)}

    def described(sample: SampleError) -> SampleError:
        call = calls[sample.index]
        if call.kind == "recorded" and schedule.recorded:
            file, row = schedule.recorded.origin(call.signature, call.sample)
            sample = replace(sample, place=file if row is None else f"{file}, row {row}")
        elif output.verdict != "mismatch":
            return sample
        return replace(sample, picture=next(filter(None, map(thumbnail, schedule.inputs(call).values())), None))

    return replace(
        output, evidence=replace(output.evidence, worst_samples=tuple(map(described, output.evidence.worst_samples)))
    )


def _is_among_worst(call: Call, output: OutputResult) -> bool:
    is_own = call.ordinary and not call.again and call.signature == output.signature
    return is_own and any(call.sample == one.index for one in output.evidence.worst_samples)
