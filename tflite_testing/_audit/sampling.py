"""Chooses the call sequences that the audit runs: the first normal ones, the worst ones, and those that add coverage.

The first ones find a bug that shows on most samples. The others find one on a path that few samples take.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tflite_testing._core.calls import Call, CallSequence
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.schedule import FirstSequences, FixedSchedule, Schedule
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer

# The kernels run each kind of sequence until its tensors hold this many values. A large model gets as few as one.
_MAX_VALUES = 4_000_000
_MAX_SEQUENCES = 20
_MAX_COVERING = 100
# The run in float exposes no tensors, and so affords more: all normal samples, unless the model or the data is large.
_MAX_FLOAT_VALUES = 16_000_000
_MAX_FLOAT_SEQUENCES = 10_000
_MAX_SHAPES = 10
_MAX_OF_WRONG_OUTPUTS = 12  # The worst samples of a failing test are audited whatever the model's size.


class AuditSamples:
    """Chooses the call sequences for each part of one model's audit."""

    def __init__(self, model: Flatbuffer) -> None:
        values = sum(tensor.stored_size for op in model.all_ops() for tensor in model.tensors_of(op, op.outputs)) or 1
        self._values, self._count = values, min(max(_MAX_VALUES // values, 1), _MAX_SEQUENCES)

    def for_float_run(self, check: Check) -> list[CallSequence]:
        """Returns the call sequences on which to audit the graph structure."""
        schedule = check.reference.schedule
        normal = list(FirstSequences(schedule, _MAX_FLOAT_SEQUENCES).sequences())
        further = self._affordable(check, map(_without_repeats, normal[self._count :]), _MAX_FLOAT_VALUES)
        covering = map(_without_repeats, schedule.covering_sequences())
        return _distinct(normal[: self._count], self._worst(check), further, covering)

    def for_kernels(self, check: Check) -> list[CallSequence]:
        """Returns the test's own call sequences on which to audit the kernels."""
        return _distinct(FirstSequences(check.reference.schedule, self._count).sequences(), self._worst(check))

    def covering_kernels(self, check: Check) -> list[CallSequence]:
        """Returns the call sequences that add coverage to the audit of the kernels.

        They would saturate integer activations, and may have shapes that a device other than the host cannot run.
        """
        is_calibrated = any(criteria.numerics.calibrated for criteria in check.comparison.criteria.values())
        if is_calibrated or not check.device.on_host:
            return []
        chosen, covering = self.for_kernels(check), map(_without_repeats, check.reference.schedule.covering_sequences())
        others = _distinct(chosen, covering)[len(chosen) :]
        return list(self._affordable(check, others[:_MAX_COVERING], max(_MAX_VALUES, self._values)))

    def _affordable(self, check: Check, sequences: Iterable[CallSequence], budget: float) -> Iterator[CallSequence]:
        """Yields the call sequences until their intermediate tensors would hold more than `budget` values."""
        for sequence in sequences:
            budget -= self._values * sum(_growth(check, call) for call in sequence if not call.depth)
            if budget < 0:
                return
            yield sequence

    def _worst(self, check: Check) -> list[CallSequence]:
        """Returns the call sequences of the outputs' worst samples. An edge case counts only for a wrong output."""
        wrong = check.comparison.wrong_outputs()
        ranked = []
        for output in check.comparison.outputs:
            worst = check.comparison.worst_samples.get((output.signature, output.name))
            calls = [worst.call] if worst and (worst.call.ordinary or output in wrong) else []
            samples = [(output.signature, sample.kind, sample.index) for sample in output.evidence.worst_samples[1:]]
            ranked += [(output not in wrong, rank, wanted) for rank, wanted in enumerate([*calls, *samples])]
        count = max(self._count, min(sum(not is_right for is_right, _, _ in ranked), _MAX_OF_WRONG_OUTPUTS))
        wanted = {wanted for _, _, wanted in sorted(ranked, key=lambda entry: entry[:2])[:count]}
        if call := check.comparison.first_rejected:
            wanted.add(call)
        return [
            sequence if any(call.again and call in wanted for call in sequence) else _without_repeats(sequence)
            for sequence in check.reference.schedule.sequences()
            if any(
                call in wanted or (not call.again and (call.signature, call.kind, call.sample) in wanted)
                for call in sequence
            )
        ]


def fixed_schedules(check: Check, sequences: Iterable[CallSequence]) -> Iterator[FixedSchedule]:
    """Yields each call sequence with its inputs, without the late calls of a stateful model's long sequence."""
    reference, schedule = check.reference, check.reference.schedule
    for sequence in sequences:
        calls = [call for call in sequence if not call.depth and reference.includes_call(call)]
        yield FixedSchedule({call: schedule.inputs(call) for call in calls}, schedule.feedback)


def samples_of_one_shape(schedule: Schedule, key: str, count: int) -> list[Tensors]:
    """Returns the inputs of up to `count` normal samples of a signature, which all have the same shapes.

    Of shapes that come equally often it takes the largest, since attention over one token has no signal to lose.
    """
    by_shapes = defaultdict(list)
    calls = (call for call in schedule.whole.calls() if call.signature == key and call.ordinary and not call.again)
    for call in itertools.islice(calls, count * _MAX_SHAPES):
        inputs = schedule.inputs(call)
        by_shapes[shapes := tuple(value.shape for value in inputs.values())].append(inputs)
        if len(by_shapes) == 1 and len(by_shapes[shapes]) == count:
            break
    groups = [samples[:count] for samples in by_shapes.values()]
    return max(groups, key=lambda samples: (len(samples), sum(value.size for value in samples[0].values())), default=[])


def _growth(check: Check, call: Call) -> float:
    """Returns how many times larger a call's inputs are than the file's, in which each dynamic dimension is 1."""
    specs = check.reference.binding.links[call.signature].inputs
    stored = {
        name: math.prod(size or 1 for size in spec.shape or ())
        for name, spec in specs.items()
        if spec.shape is None or None in spec.shape
    }
    inputs = check.reference.schedule.inputs(call) if stored else {}
    return max([1.0, *(inputs[name].size / size for name, size in stored.items() if name in inputs)])


def _without_repeats(sequence: CallSequence) -> CallSequence:
    """Returns a call sequence without the calls that repeat another sequence's sample, unless it is a long one."""
    return sequence if any(call.depth for call in sequence) else [call for call in sequence if not call.again]


def _distinct(*groups: Iterable[CallSequence]) -> list[CallSequence]:
    """Returns the call sequences of all groups in order. Of those that start alike, it keeps the longest."""
    by_start: dict[object, CallSequence] = {}
    for sequence in filter(None, itertools.chain(*groups)):
        by_start[sequence[0]] = max(by_start.get(sequence[0], []), sequence, key=len)
    return list(by_start.values())
