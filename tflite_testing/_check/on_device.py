"""Checks a model on a device other than the host's CPU: picks the samples to run, and lists unsupported ops."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tflite_testing._check.cost import with_instructions
from tflite_testing._core.calls import SEARCHED, Call, CallSequence
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import UnsupportedOp, describe_unsupported
from tflite_testing._devices.protocol import Device
from tflite_testing._inputs.schedule import ChosenSequences, FixedSchedule
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.headroom import find_overflow_risk
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import rough_macs
from tflite_testing._tflite.numerics import count_kernels, keeps_state

_SURVEYED_PER_SAMPLE = 10  # The host looks for float16 overflow in this many samples for each one that the device runs.
_BUDGET_SECONDS = 15  # A slow device runs as many samples as fit in this time, estimated from the model's MACs.
_MIN_CALL_SECONDS = 0.01
_MIN_SAMPLES = 3


def check_on_device(
    session: Session,
    model: Flatbuffer,
    reference: Reference,
    device: Device,
    rules: VerdictOptions,
    shapes_are_given: bool,
) -> Check:
    """Runs a model on a device with the samples that suit it, and compares the outputs with the reference's.

    The check also lists the device's unsupported ops, and has a warning if a float16 device may overflow. With
    `shapes_are_given`, no sample is dropped for its shape.
    """
    device, notes, warnings = session.ready(device, model), list[Fact](), list[Fact]()
    if not isinstance(reference.schedule, FixedSchedule):
        subsampler = _Subsampler(device, model, reference, not shapes_are_given)
        if (
            rules.accuracy.has_limits or rules.accuracy.scores_whole_dataset
        ) and not device.options.targets.device_samples:
            subsampler.count = len(subsampler.candidates)  # A few samples would meet or miss the limit by chance.
        nearest_to_overflow: list[CallSequence] = []
        if device.precision:
            surveyed = subsampler.candidates[: _SURVEYED_PER_SAMPLE * subsampler.count]
            warnings, nearest_to_overflow = find_overflow_risk(session, device, model, reference, surveyed)
        reference, notes = subsampler.chosen(nearest_to_overflow)
    check = session.compare(model, reference, device, rules)
    check = _with_unsupported_ops(session, replace(check, notes=tuple(notes), warnings=tuple(warnings)))
    if device.counts_instructions:
        check = with_instructions(session, check)
    is_dynamic = any(None in tensor.shape for tensor in model.all_tensors())
    if is_dynamic and not device.resizes and not check.refused and not check.passed:
        return replace(check, notes=(*check.notes, Fact("shapes_from_file", device=device.title)))
    return check


def _with_unsupported_ops(session: Session, check: Check) -> Check:
    """Adds the device's unsupported ops to a check. Without a CPU fallback, they replace the failure to run."""
    device, facts, failure = check.device, check.device_run.facts, check.device_run.failure
    unsupported: list[UnsupportedOp] = []
    may_have_unsupported = facts.delegated_ops < facts.total_ops if device.falls_back else failure is not None
    if may_have_unsupported:
        with contextlib.suppress(ModelError, Crash):  # The run has reported any failure already.
            unsupported = session.worker_for(device).call(type(device).list_unsupported_ops, device, check.model)
    check = replace(check, refused=tuple(unsupported))
    if device.falls_back or not unsupported:
        return check
    fact = Fact(
        "unsupported_ops",
        device=device.title,
        kernels=[op.kernel for op in unsupported],
        reasons=describe_unsupported(unsupported),
        has_packed_weights=any(kind.endswith("weights)") for kind in count_kernels(check.model)[1]),
    )
    unsupported_finding = Finding("run", "run", fact)
    findings = tuple(
        unsupported_finding if finding == failure else finding for finding in check.comparison.other_findings
    )
    return replace(check, comparison=replace(check.comparison, other_findings=findings))


class _Subsampler:
    """Chooses the call sequences that a device runs.

    `candidates` are the normal call sequences that the device can run, and `count` is how many it has time for. Those
    of the all-zero sample and the edge cases are always added.
    """

    def __init__(self, device: Device, model: Flatbuffer, reference: Reference, shapes_are_guessed: bool) -> None:
        self._device, self._reference, self._notes = device, reference, list[Fact]()
        self._has_state = keeps_state(model) or not reference.stateless or bool(reference.schedule.feedback)
        sequences = [
            [call for call in sequence if call.kind != SEARCHED and reference.includes_call(call)]
            for sequence in reference.schedule.sequences()
        ]
        if not self._has_state:  # A stateless model is never reloaded, so every call is already a repeated call.
            sequences = [[call for call in sequence if not call.again] for sequence in sequences]
        sequences = self._at_fitting_shapes(sequences) if shapes_are_guessed else sequences
        self.candidates = [sequence for sequence in sequences if sequence and sequence[0].ordinary]
        self._special = [sequence for sequence in sequences if sequence and not sequence[0].ordinary]
        self.count = device.options.targets.device_samples or self._affordable_count(model)

    def chosen(self, wanted: Iterable[CallSequence] = ()) -> tuple[Reference, list[Fact]]:
        """Returns the reference narrowed to the chosen call sequences, and notes on what was left out.

        The `wanted` call sequences are always included.
        """
        taken = self.candidates[: self.count]
        taken += [sequence for sequence in wanted if sequence not in taken]
        self._add_variety(taken)
        notes = list(self._notes)
        if len(taken) < len(self.candidates):
            asked = bool(self._device.options.targets.device_samples)
            notes.append(Fact("fewer_samples", taken=len(taken), total=len(self.candidates), asked=asked))
        schedule = ChosenSequences(self._reference.schedule, [*taken, *self._special])
        return self._reference.narrowed(self._reference.binding.links, schedule), notes

    def _affordable_count(self, model: Flatbuffer) -> int:
        """Returns how many of the candidates the device can run within the time budget."""
        if self._device.macs_per_second is None:
            return len(self.candidates)
        seconds = max(rough_macs(model) / self._device.macs_per_second, _MIN_CALL_SECONDS)
        totals = itertools.accumulate(
            sum(seconds * self._growth(call) for call in sequence) for sequence in self.candidates
        )
        return max(sum(1 for _ in itertools.takewhile(lambda total: total <= _BUDGET_SECONDS, totals)), _MIN_SAMPLES)

    def _add_variety(self, taken: list[CallSequence]) -> None:
        """Adds to `taken` a call sequence that changes each output which would otherwise be constant.

        A constant reference would match a model whose output is stuck.
        """
        reference, rest = self._reference, self.candidates[self.count :]
        if not rest:
            return
        for key, link in reference.binding.links.items():
            for name in link.outputs:
                answers = list(self._answers(taken, key, name))
                if answers and all(np.array_equal(answers[0], other) for other in answers):
                    for sequence in (other for other in rest if other not in taken):
                        if any(not np.array_equal(answers[0], other) for other in self._answers([sequence], key, name)):
                            taken.append(sequence)
                            break

    def _answers(self, sequences: list[CallSequence], key: str, name: str) -> Iterator[np.ndarray]:
        """Yields the reference's values for one output in those call sequences."""
        for call in itertools.chain.from_iterable(sequences):
            if call.signature == key and name in (outputs := self._reference.expected(call, name) or {}):
                yield outputs[name]

    def _at_fitting_shapes(self, sequences: list[CallSequence]) -> list[CallSequence]:
        """Drops the synthetic calls whose shapes do not suit the device, unless that leaves a signature untested."""
        device = self._device
        if device.resizes and (self._has_state or not device.prefers_batch_size_one):
            return sequences
        keep = itertools.takewhile if self._has_state else filter
        fitting = [list(keep(self._fits, sequence)) for sequence in sequences]
        if fitting == sequences or _tested_signatures(fitting) != _tested_signatures(sequences):
            return sequences
        self._notes.append(Fact("fewer_shapes", resizes=device.resizes))
        return fitting

    def _fits(self, call: Call) -> bool:
        """Returns whether a call's shapes suit the device.

        Test data always does. A synthetic call needs a batch of 1, or every dynamic dimension at 1 if the device cannot
        resize.
        """
        axes = 1 if self._device.resizes else None
        return call.kind == "recorded" or all(set(sizes[:axes]) <= {1} for sizes in self._dynamic_sizes(call))

    def _growth(self, call: Call) -> int:
        """Returns how many times larger the call's inputs are than with every dynamic dimension at 1, at most."""
        return max(map(math.prod, self._dynamic_sizes(call)), default=1)

    def _dynamic_sizes(self, call: Call) -> Iterator[list[int]]:
        """Yields the call's shape for each input with a dynamic dimension, with 1 in place of each fixed dimension."""
        link = self._reference.binding.links[call.signature]
        for name, spec in link.inputs.items():
            if spec.shape and None in spec.shape:
                value = link.layout_to_model("inputs", name, self._reference.schedule.inputs(call)[name])
                sizes = zip(value.shape, spec.shape, strict=False)
                yield [size if fixed is None else 1 for size, fixed in sizes]


def _tested_signatures(sequences: list[CallSequence]) -> set[str]:
    return {call.signature for sequence in sequences for call in sequence if call.ordinary}
