"""A check on a device other than the host's CPU: on the calls that suit it, and with the ops that it refuses."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tflite_testing._core.calls import Call, CallSequence
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import UnsupportedOp, describe_unsupported
from tflite_testing._devices.protocol import Device
from tflite_testing._inputs.schedule import ChosenSequences, FixedSchedule
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.headroom import survey
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import rough_macs
from tflite_testing._tflite.numerics import count_kernels, keeps_state

_SURVEYED_PER_SAMPLE = 10  # The host has time to look for overflow in this many samples for each that a device takes.

_SECONDS, _LEAST_CALL_SECONDS = 15, 0.01
_FEWEST_SAMPLES = 3


def check_on_device(
    session: Session,
    model: Flatbuffer,
    reference: Reference,
    device: Device,
    rules: VerdictOptions,
    shapes_are_given: bool,
) -> Check:
    device, notes, warnings = session.ready(device, model), list[Fact](), list[Fact]()
    if not isinstance(reference.schedule, FixedSchedule):
        thinning = Thinning(device, model, reference, not shapes_are_given)
        if rules.accuracy.has_limits and not device.options.targets.device_samples:
            thinning.count = len(thinning.candidates)  # A few samples would pass or break a limit by chance.
        nearest: list[CallSequence] = []
        if device.precision:
            surveyed = thinning.candidates[: _SURVEYED_PER_SAMPLE * thinning.count]
            warnings, nearest = survey(session, device, model, reference, surveyed)
        reference, notes = thinning.chosen(nearest)
    check = session.compare(model, reference, device, rules)
    check = _with_refusals(session, replace(check, notes=tuple(notes), warnings=tuple(warnings)))
    is_dynamic = any(None in tensor.shape for tensor in model.all_tensors())
    if is_dynamic and not device.resizes and not check.refused and not check.passed:
        return replace(check, notes=(*check.notes, Fact("shapes_from_file", device=device.title)))
    return check


def _with_refusals(session: Session, check: Check) -> Check:
    device, facts, failure = check.device, check.device_run.facts, check.device_run.failure
    refused: list[UnsupportedOp] = []
    if facts.delegated_ops < facts.total_ops if device.falls_back else failure:
        with contextlib.suppress(ModelError, Crash):  # The failure is known already.
            refused = session.worker_for(device).call(type(device).refusals, device, check.model)
    check = replace(check, refused=tuple(refused))
    if device.falls_back or not refused:
        return check
    fact = Fact(
        "unsupported_ops",
        device=device.title,
        kernels=[op.kernel for op in refused],
        reasons=describe_unsupported(refused),
        has_packed_weights=any(kind.endswith("weights)") for kind in count_kernels(check.model)[1]),
    )
    whole = Finding("run", "run", fact)
    findings = tuple(whole if one == failure else one for one in check.comparison.other_findings)
    return replace(check, comparison=replace(check.comparison, other_findings=findings))


class Thinning:
    """`candidates` are the ordinary episodes that the device can make, and `count` how many it has time for."""

    def __init__(self, device: Device, model: Flatbuffer, reference: Reference, shapes_are_guessed: bool) -> None:
        self._device, self._reference, self._notes = device, reference, list[Fact]()
        self._has_state = keeps_state(model) or not reference.stateless or bool(reference.schedule.feedback)
        sequences = [[call for call in one if reference.makes(call)] for one in reference.schedule.sequences()]
        if not self._has_state:  # It is never loaded anew, so each call is a repeated one already.
            sequences = [[call for call in one if not call.again] for one in sequences]
        sequences = self._at_fitting_shapes(sequences) if shapes_are_guessed else sequences
        self.candidates = [one for one in sequences if one and one[0].ordinary]
        self._special = [one for one in sequences if one and not one[0].ordinary]
        self.count = device.options.targets.device_samples or self._affordable(model)

    def chosen(self, wanted: Iterable[CallSequence] = ()) -> tuple[Reference, list[Fact]]:
        """With the notes that say what was left out. The `wanted` episodes are taken in any case."""
        taken = self.candidates[: self.count]
        taken += [one for one in wanted if one not in taken]
        self._add_variety(taken)
        notes = list(self._notes)
        if len(taken) < len(self.candidates):
            asked = bool(self._device.options.targets.device_samples)
            notes.append(Fact("fewer_samples", taken=len(taken), total=len(self.candidates), asked=asked))
        schedule = ChosenSequences(self._reference.schedule, [*taken, *self._special])
        return self._reference.narrowed(self._reference.binding.links, schedule), notes

    def _affordable(self, model: Flatbuffer) -> int:
        if self._device.macs_per_second is None:
            return len(self.candidates)
        seconds = max(rough_macs(model) / self._device.macs_per_second, _LEAST_CALL_SECONDS)
        totals = itertools.accumulate(sum(seconds * self._growth(call) for call in one) for one in self.candidates)
        return max(sum(1 for _ in itertools.takewhile(lambda total: total <= _SECONDS, totals)), _FEWEST_SAMPLES)

    def _add_variety(self, taken: list[CallSequence]) -> None:
        """An output that stays the same in the samples that are taken would match a model that is stuck."""
        reference, rest = self._reference, self.candidates[self.count :]
        for key, link in reference.binding.links.items() if rest else ():
            for name in link.outputs:
                answers = list(self._answers(taken, key, name))
                if answers and all(np.array_equal(answers[0], other) for other in answers):
                    for sequence in (one for one in rest if one not in taken):
                        if any(not np.array_equal(answers[0], one) for one in self._answers([sequence], key, name)):
                            taken.append(sequence)
                            break

    def _answers(self, sequences: list[CallSequence], key: str, name: str) -> Iterator[np.ndarray]:
        for call in itertools.chain.from_iterable(sequences):
            if call.signature == key and name in (outputs := self._reference.expected(call, name) or {}):
                yield outputs[name]

    def _at_fitting_shapes(self, sequences: list[CallSequence]) -> list[CallSequence]:
        device = self._device
        if device.resizes and (self._has_state or not device.prefers_one_batch):
            return sequences
        keep = itertools.takewhile if self._has_state else filter
        fitting = [list(keep(self._fits, one)) for one in sequences]
        signatures = [
            {call.signature for one in some for call in one if call.ordinary} for some in (sequences, fitting)
        ]
        if fitting == sequences or signatures[0] != signatures[1]:
            return sequences
        self._notes.append(Fact("fewer_shapes", resizes=device.resizes))
        return fitting

    def _fits(self, call: Call) -> bool:
        axes = 1 if self._device.resizes else None
        return call.kind == "recorded" or all(set(sizes[:axes]) <= {1} for sizes in self._dynamic_sizes(call))

    def _growth(self, call: Call) -> int:
        return max(map(math.prod, self._dynamic_sizes(call)), default=1)

    def _dynamic_sizes(self, call: Call) -> Iterator[list[int]]:
        """Of each input that has any, with 1 for the axes that are fixed."""
        for name, spec in self._reference.binding.links[call.signature].inputs.items():
            if spec.shape and None in spec.shape:
                sizes = zip(self._reference.schedule.inputs(call)[name].shape, spec.shape, strict=False)
                yield [size if fixed is None else 1 for size, fixed in sizes]
