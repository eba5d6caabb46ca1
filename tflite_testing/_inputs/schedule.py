"""Decides which calls a model test makes, in what order, and with what inputs.

A call sequence is a list of calls on one new interpreter, and a round is one call of each signature. A rollout is a
sequence of `steps` rounds, in which `feedback` may pass outputs on to the inputs of the next call.
"""

import abc
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tflite_testing._core.calls import ALL_ZERO, SEARCHED, Call, CallSequence, Slot
from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import check_names, matches
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec
from tflite_testing._inputs.labels import Labels, find_labels
from tflite_testing._inputs.ranges import check_input_names
from tflite_testing._inputs.recorded import Batches, Recorded
from tflite_testing._inputs.samples import Samples
from tflite_testing._inputs.synthetic import EDGE_PATTERNS, NONFINITE_VALUES, takes_nonfinite
from tflite_testing._options.table import InputOptions, RunOptions


def resolve_feedback(pairs: Mapping[str, str], signatures: Mapping[str, Signature]) -> dict[Slot, Slot]:
    """Resolves the user's {output name: input name} pairs into a map from each fed input to its output.

    If several signatures have an output of that name, the one in the input's own signature is used.
    """
    check_names(pairs, signatures.values(), "outputs", "feedback (written output=input)")
    check_names(pairs.values(), signatures.values(), "inputs", "feedback (written output=input)")
    feedback: dict[Slot, Slot] = {}
    for output_name, input_name in pairs.items():
        outputs = dict(matches(output_name, signatures.values(), "outputs"))
        for key, fed in matches(input_name, signatures.values(), "inputs"):
            if key not in outputs and len(outputs) > 1:
                raise RequestError(f"feedback: several signatures have an output {output_name}. Write signature/name.")
            source_key = key if key in outputs else next(iter(outputs))
            source = outputs[source_key]
            if source.dtype != fed.dtype:
                raise RequestError(
                    f"feedback: the output {source.name} is {source.dtype}, and the input {fed.name} is {fed.dtype}. "
                    "Feed an output to an input of the same dtype."
                )
            if feedback.setdefault((key, fed.name), (source_key, source.name)) != (source_key, source.name):
                raise RequestError(f"feedback: two outputs feed the input {fed.name}. Keep one.")
    return feedback


class Schedule(abc.ABC):
    """The calls of a test, and their inputs.

    `feedback` maps an input to the output that feeds it. Until that output exists, the input comes from a sample.
    """

    feedback: dict[Slot, Slot]
    samples: dict[str, Samples]  # By signature. Empty if the inputs are fixed.
    recorded: Recorded | None = None
    labels: Mapping[str, Labels] = {}  # By signature.
    notable: frozenset[Call] = frozenset()  # The normal calls that reached something that no earlier one had.
    long_rounds = 0  # If over 2, the rounds of calls in the first sequence, which is longer for a stateful model.

    @abc.abstractmethod
    def sequences(self) -> Iterator[CallSequence]: ...

    @abc.abstractmethod
    def inputs(self, call: Call) -> Tensors: ...

    def fed_inputs(self, call: Call, latest: Mapping[str, Tensors]) -> Tensors:
        """Returns a call's inputs, with the fed ones replaced by earlier outputs if the call is part of a rollout.

        `latest` has each signature's latest outputs in this sequence. The reference and the model are each fed their
        own outputs, so errors build up as they would in an app.
        """
        fed = {
            name: latest[source_key][source_name]
            for (key, name), (source_key, source_name) in self.feedback.items()
            if key == call.signature and source_name in latest.get(source_key, ()) and call.step is not None
        }
        return self.inputs(call) | fed

    @property
    def whole(self) -> "Schedule":
        """The full schedule that these calls were chosen from, or this schedule if it is not a selection."""
        return self

    def covering_sequences(self) -> Iterator[CallSequence]:
        """Yields the call sequences that add coverage: the searched ones, and normal ones that reach something new."""
        whole = self.whole
        for sequence in whole.sequences():
            if sequence[0].kind == SEARCHED or not whole.notable.isdisjoint(sequence):
                yield sequence

    def calls(self) -> Iterator[Call]:
        return itertools.chain.from_iterable(self.sequences())

    def up_to(self, last: Call) -> "FixedSchedule":
        """Returns a schedule of the one call sequence that contains `last`, cut off after that call."""
        sequences = itertools.chain(self.sequences(), self.covering_sequences())  # The audit runs both.
        sequence = next(sequence for sequence in sequences if last in sequence)
        return FixedSchedule({call: self.inputs(call) for call in sequence[: sequence.index(last) + 1]}, self.feedback)

    def count_samples(self) -> dict[str, int]:
        """Returns the number of samples of each kind, for the signature that has the most of that kind."""
        counts = Counter((call.signature, call.kind) for call in self.calls() if not call.again)
        return {kind: max(count for (_, other), count in counts.items() if other == kind) for _, kind in counts}


def searched_calls(key: str, index: int, rounds: int) -> CallSequence:
    """Returns the call sequence of a searched sample that has `rounds` calls."""
    later = (Call(key, SEARCHED, index, fresh=False, again=True, depth=at if at > 1 else 0) for at in range(1, rounds))
    return [Call(key, SEARCHED, index), *later]


class FixedSchedule(Schedule):
    """A single call sequence whose inputs are held in memory."""

    def __init__(self, inputs: dict[Call, Tensors], feedback: dict[Slot, Slot]) -> None:
        self.sequence = list(inputs)
        self.feedback = feedback
        self.samples = {}
        self._inputs = inputs

    def sequences(self) -> Iterator[CallSequence]:
        yield self.sequence

    def inputs(self, call: Call) -> Tensors:
        return self._inputs[call]


class ChosenSequences(Schedule):
    """A selection of the calls of another schedule."""

    def __init__(self, schedule: Schedule, sequences: Iterable[CallSequence]) -> None:
        self._schedule, self._sequences = schedule, list(sequences)
        self.feedback, self.samples, self.recorded = schedule.feedback, schedule.samples, schedule.recorded
        self.labels = schedule.labels

    @property
    def whole(self) -> Schedule:
        return self._schedule.whole

    def sequences(self) -> Iterator[CallSequence]:
        return iter(self._sequences)

    def inputs(self, call: Call) -> Tensors:
        return self._schedule.inputs(call)


class FirstSequences(ChosenSequences):
    """The first `count` call sequences of another schedule that have random or recorded samples."""

    def __init__(self, schedule: Schedule, count: int) -> None:
        super().__init__(
            schedule, itertools.islice((sequence for sequence in schedule.sequences() if sequence[0].ordinary), count)
        )


class SampledSchedule(Schedule):
    """The full schedule of a model test.

    Each sample runs on a new interpreter. For the first `num_runs` samples, that interpreter is then called again with
    the next sample, which exposes bugs in state and resizing.

    The signatures share one interpreter and take turns at going first, so training is tested together with inference.
    """

    def __init__(
        self,
        signatures: Mapping[str, Signature],
        grids: Mapping[str, Mapping[str, TensorSpec]],
        options: InputOptions,
        run: RunOptions,
    ) -> None:
        check_input_names(signatures.values(), options)
        self._run = run
        self._has_given_shapes = bool(options.dim_sizes)
        self.feedback = resolve_feedback(run.feedback, signatures)
        if run.input_data:
            split = run.split_batches and run.step_count == 1
            batches: Batches = "split" if split else "whole"
            self.recorded = Recorded(run.input_data, signatures.values(), "inputs", "input_data", batches, run.labels)
        self.samples = {
            key: Samples(signature, options, grids.get(key), self.recorded) for key, signature in signatures.items()
        }
        self._recorded_counts = {}
        for key, samples in self.samples.items():
            if samples.recorded is not None:
                fed = [name for fed_key, name in self.feedback if fed_key == key]
                samples.recorded.require(samples.signature, fed, "Record every input that feedback does not supply.")
                self._recorded_counts[key] = count = samples.recorded.count(key, may_be_single=fed)
                if count < run.step_count:
                    raise RequestError(
                        f"input_data holds {count} samples, and steps is {run.step_count}. Record one for each step."
                    )
                if labels := find_labels(samples.recorded, key, run.labels):
                    self.labels = {**self.labels, key: labels}

    def count_samples(self) -> dict[str, int]:
        rows = [self.recorded.count_rows(key) for key in self._recorded_counts if self.recorded]
        return super().count_samples() | ({"recorded": max(rows)} if rows else {})

    def sequences(self) -> Iterator[CallSequence]:
        # Normal samples come first, since they set the scale against which the other kinds are compared.
        if self._run.step_count > 1:
            yield from self._rollouts()
        else:
            yield from self._normal_sequences()
        for kind, count in self._special_counts().items():
            for index in range(count):
                keys = [key for key, samples in self.samples.items() if self._gets_kind(samples, kind)]
                if keys:
                    yield [Call(key, kind, index) for key in keys]
        for key, samples in self.samples.items():
            yield from (searched_calls(key, index, len(calls)) for index, calls in enumerate(samples.searched))

    def inputs(self, call: Call) -> Tensors:
        samples = self.samples[call.signature]
        if call.kind == SEARCHED:
            return samples.searched[call.sample][call.depth or call.again]
        if call.step is None:
            return samples.get(call.kind, call.sample)
        # The user's shapes change with each step, and the last one repeats. Guessed shapes change with each rollout.
        variant = (
            min(call.step, len(samples.shapes) - 1) if self._has_given_shapes else call.sample // self._run.step_count
        )
        return samples.get(call.kind, call.sample, variant)

    def _normal_samples(self, key: str) -> tuple[str, int]:
        """Returns the kind ("recorded" or "random") and the number of a signature's normal samples.

        Outside rollouts there is a random sample for every shape, even if that takes more than `num_runs`.
        """
        if key in self._recorded_counts:
            return "recorded", self._recorded_counts[key]
        shapes = len(self.samples[key].shapes) if self._run.step_count == 1 else 1
        return "random", max(self._run.num_runs, shapes) * self._run.step_count

    def _normal_sequences(self) -> Iterator[CallSequence]:
        series = [(key, *self._normal_samples(key)) for key in self.samples]
        for index in range(max(count for _, _, count in series)):
            turn = index % len(series)
            order = [(key, kind, count) for key, kind, count in series[turn:] + series[:turn] if index < count]
            sequence = [Call(key, kind, index) for key, kind, _ in order]
            if self._run.repeats and index < self._run.num_runs:
                sequence += [
                    Call(key, kind, (index + 1) % count, fresh=False, again=True) for key, kind, count in order
                ]
                if index == 0:
                    sequence += [
                        Call(key, kind, depth % count, fresh=False, again=True, depth=depth)
                        for depth in range(2, self.long_rounds)
                        for key, kind, count in order
                    ]
            yield sequence

    def _rollouts(self) -> Iterator[CallSequence]:
        steps = self._run.step_count
        series = [(key, *self._normal_samples(key)) for key in self.samples]
        for start in range(0, max(count for _, _, count in series), steps):
            yield [
                Call(key, kind, start + step, fresh=step == 0, step=step)
                for step in range(steps)
                for key, kind, count in series
                if start + step < count
            ]

    def _special_counts(self) -> dict[str, int]:
        """Returns the number of samples of each kind, other than the normal ones, that the test asks for."""
        counts = {ALL_ZERO: 1, "edge": len(EDGE_PATTERNS), "nonfinite": len(NONFINITE_VALUES)}
        return {kind: count for kind, count in counts.items() if kind == ALL_ZERO or kind in self._run.input_kinds}

    def _gets_kind(self, samples: Samples, kind: str) -> bool:
        """Checks whether a signature gets the all-zero, edge or nonfinite samples that `kind` names."""
        if kind == "nonfinite":
            return any(map(takes_nonfinite, samples.ranges.values()))
        # Real samples also replace the all-zero sample, since they show what the model will see.
        return bool(samples.ranges) and (kind == "edge" or samples.recorded is None)
