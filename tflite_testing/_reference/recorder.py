"""Chooses a test's samples, runs them on the reference, and writes the outputs to a store. This runs in a worker."""

import contextlib
import dataclasses
import functools
import itertools
import math
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tflite_testing._core.calls import ALL_ZERO, Call, CallSequence
from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.runner import ExpectedRange, Runner
from tflite_testing._core.tensors import Signature, Tensors, dtype_name, format_shape
from tflite_testing._inputs.learning import learned_guesses, longest_period
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.samples import choose_accepted_shapes, guess_ranges, try_sample
from tflite_testing._inputs.schedule import FixedSchedule, Schedule, searched_calls
from tflite_testing._inputs.shapes import Shapes
from tflite_testing._reference import interface
from tflite_testing._reference.choices import SampleChoices, searched_key
from tflite_testing._reference.repeatability import RandomOutput, Reruns
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.search.explorer import Exploration
from tflite_testing._reference.search.lost import lost_values
from tflite_testing._reference.search.screening import differing
from tflite_testing._reference.search.selection import Found
from tflite_testing._reference.search.sequences import Phase, inputs_by_call
from tflite_testing._reference.search.tables import suspect_rows
from tflite_testing._reference.sensitivity import is_comparable, rerun, zero_slack
from tflite_testing._reference.store import StoreWriter, TooLarge
from tflite_testing._tflite.dataflow import Dataflow
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import rough_macs

MAX_CACHED_BYTES = 256 << 20
# A stateful model is called at least this often in a row, which is more than the memory of most streaming filters. A
# longer period that its graph shows is covered too, up to these numbers of calls and multiply-accumulates.
_MIN_LONG_ROUNDS, _MAX_LONG_ROUNDS, _LONG_SEQUENCE_MACS = 64, 4096, 10**10
_WARM_UP_SECONDS = 30  # Added to --run_timeout, since a first call may have to load the model.
_CALLS_IN_A_ROW = 20  # How many samples are run twice without a reset, to find seeded randomness.


def choose_samples(runner: Runner, request: ReferenceRequest, model: Flatbuffer | None) -> SampleChoices:
    """Decides which signatures to test, and the shapes and ranges of their samples."""
    signatures, notes = _tested_signatures(runner, request)
    choices = SampleChoices(signatures, notes)
    binding = interface.bind_request(request, signatures, model.signatures() if model else None)
    if not binding.runnable:
        return choices
    schedule, timed = interface.schedule_for(binding, request.inputs, request.run), _TimeLimited(runner, request)
    flow, run = Dataflow(model) if model else None, request.run
    for key, samples in schedule.samples.items():
        link = binding.links[key]
        if flow and samples.recorded is None:
            samples.learn(
                learned_guesses(flow, link.model_key, {name: spec.name for name, spec in link.inputs.items()})
            )
        if samples.recorded is not None and not run.feedback and run.input_kinds == ("random",):
            samples.settle_shapes()  # No synthetic samples will be generated.
        else:
            choose_accepted_shapes(samples, timed)
        guess_ranges(samples, timed)
        calibrated = {
            name: Guess([low], [high], "the model was calibrated on that range", calibration=(low, high))
            for name, (low, high) in link.calibrated_ranges.items()
            if name in samples.inputs_calibrated_differently(link.calibrated_ranges)
        }
        choices.shapes[key], choices.learned[key] = samples.shapes, samples.learned
        choices.guesses[key] = samples.guesses | calibrated
        if flow and samples.recorded is None:
            choices.lost[key] = lost_values(runner.special_values(key), flow)
    traits = [runner.traits(key) for key in signatures]
    if any(trait.stateful for trait in traits) and not any(trait.random_ops for trait in traits):
        choices.long_rounds = _long_rounds(
            flow, [number for lost in choices.lost.values() for number in lost.thresholds]
        )
    if flow and schedule.samples:
        choices.suspects = suspect_rows(runner, flow)
    return choices


def record_reference(
    runner: Runner,
    path: Path,
    request: ReferenceRequest,
    model: Mapping[str, Signature] | None,
    choices: SampleChoices,
    exploration: Exploration | None,
    for_cache: bool,
) -> bool:
    """Runs the chosen samples on the reference, writes the outputs to a store at `path`, and says whether it did.

    It returns False only `for_cache`, when the outputs are too large to be worth keeping in a build cache.
    """
    with path.open("wb") as file, contextlib.suppress(TooLarge):
        writer = StoreWriter(file, MAX_CACHED_BYTES if for_cache else math.inf)
        _Recorder(runner, request, writer).record(
            model, choices, exploration, request.identity() if for_cache else None
        )
        runner.reset()
        return True
    return False


def _tested_signatures(runner: Runner, request: ReferenceRequest) -> tuple[dict[str, Signature], list[str]]:
    """Returns the signatures to test, and a note for each that is skipped: one with file ops, unless it was named."""
    tested, notes = {}, []
    for key, signature in runner.signatures().items():
        file_ops = runner.traits(key).file_ops
        if file_ops and key not in request.source.signatures:
            notes.append(
                f"The signature {key} was skipped, since it reads or writes files ({', '.join(file_ops)}). "
                "To test it, name it in `signatures` and give its paths as input_values."
            )
        else:
            tested[key] = signature
    return tested, notes


def _long_rounds(flow: Dataflow | None, lost_thresholds: list[float]) -> int:
    """Returns how many rounds of calls a stateful model gets in a row: enough for its longest period, if affordable."""
    if flow is None:
        return _MIN_LONG_ROUNDS
    affordable = min(_LONG_SEQUENCE_MACS // max(rough_macs(flow.model), 1), _MAX_LONG_ROUNDS)
    return max(min(longest_period(flow, lost_thresholds), affordable), _MIN_LONG_ROUNDS)


class _TimeLimited(Runner):
    """Wraps a runner, and ends the worker with SIGALRM if a call hangs. It forwards only what trying samples needs."""

    def __init__(self, runner: Runner, request: ReferenceRequest) -> None:
        self._runner, self._seconds = runner, math.ceil(request.device.run_timeout) + _WARM_UP_SECONDS

    def signatures(self) -> dict[str, Signature]:
        return self._runner.signatures()

    def expected_ranges(self, key: str, sample: Tensors) -> dict[str, ExpectedRange]:
        return self._runner.expected_ranges(key, sample)

    def example(self, key: str) -> Tensors | None:
        return self._runner.example(key)

    def valid_shapes(self, key: str) -> Iterable[Shapes]:
        return self._runner.valid_shapes(key)

    def reset(self) -> None:
        self._runner.reset()

    def run(self, key: str, inputs: Tensors) -> Tensors:
        signal.alarm(self._seconds)
        try:
            return self._runner.run(key, inputs)
        finally:
            signal.alarm(0)


class _Recorder:
    """Runs the samples, stores the outputs, and checks that the reference is deterministic."""

    def __init__(self, runner: Runner, request: ReferenceRequest, writer: StoreWriter) -> None:
        self._runner = runner
        self._timed = _TimeLimited(runner, request)
        self._request = request
        self._writer = writer
        self._notes: list[str] = []
        self._not_compared: Counter[tuple[str, str, str]] = Counter()  # By signature, kind and reason.
        self._random_nodes = functools.cache(runner.random_nodes)
        self._reruns = Reruns(self._random_nodes)

    def record(
        self,
        model: Mapping[str, Signature] | None,
        choices: SampleChoices,
        exploration: Exploration | None,
        identity: str | None,
    ) -> None:
        """Writes the whole store. `identity` goes in its header, so a test can tell whether a cached store fits."""
        signatures, self._notes = choices.signatures, choices.notes
        traits = [self._runner.traits(key) for key in signatures]
        stateless = not any(trait.stateful or trait.random_ops for trait in traits)
        binding = interface.bind_request(self._request, signatures, model)
        slack, too_large, random_outputs, coverage = {}, {}, list[RandomOutput](), None
        if binding.runnable:
            schedule = interface.schedule_for(binding, self._request.inputs, self._request.run)
            choices.apply_to(schedule)
            self._record_calls(schedule, stateless)
            random_outputs = self._reruns.random_outputs() + self._seeded_outputs(schedule)
            slack, too_large = self._zero_slack(schedule), self._too_large_examples(schedule)
        if exploration:
            accepted = {
                key: self._record_searched(key, [*found, *self._screened(key, exploration)])
                for key, found in exploration.found.items()
            }
            choices.searched = {
                key: [[phase.rounds for phase in sample.phases] for sample in found] for key, found in accepted.items()
            }
            coverage = [exploration.coverage([]), exploration.coverage([*itertools.chain(*accepted.values())])]
        for (key, kind, reason), count in self._not_compared.items():
            what = "The all-zero sample was" if kind == ALL_ZERO else f"{count} {kind} samples were"
            where = f" in {key}" if len(signatures) > 1 else ""
            self._notes.append(f"{what} not compared{where}: the reference {reason}.")
        self._writer.finish(
            {
                "choices": choices.to_json(),
                "coverage": coverage and list(map(dataclasses.asdict, coverage)),
                "interface": interface.sampling_identity(binding),
                "stateless": stateless,
                "rounds": any(trait.rounds for trait in traits),
                "variables": [name for trait in traits for name in trait.variables],
                "zero_slack": slack,
                "too_large_examples": too_large,
                "random_outputs": [dataclasses.asdict(output) for output in random_outputs],
                "versions": self._runner.versions(),
                "request": identity,
            }
        )

    def _screened(self, key: str, exploration: Exploration) -> list[Found]:
        """Returns the spare draws on which the model clearly differs from the reference."""

        def run(found: Found) -> Iterator[Tensors]:
            calls = searched_calls(key, 0, len(inputs_by_call(found.phases)))
            return (outputs for _, outputs in self._while_defined(calls, found))

        return differing([] if self._reruns.differ else exploration.spares[key], run, exploration.is_rounded)

    def _record_searched(self, key: str, candidates: list[Found]) -> list[Found]:
        """Stores the inputs and outputs of the draws that are valid inputs of the reference, and returns those draws.

        A draw is invalid if the reference rejects it, or gives no value or NaN. Random outputs cannot be compared.
        """
        accepted: list[Found] = []
        for found in () if self._reruns.differ else candidates:
            calls = searched_calls(key, len(accepted), len(inputs_by_call(found.phases)))
            recorded, phases, start = list(self._while_defined(calls, found)), list[Phase](), 0
            for call, outputs in recorded:
                self._writer.put(interface.record_key(call, stateless=False), outputs)
            for inputs, rounds in found.phases:
                if start < len(recorded):
                    self._writer.put(searched_key(key, len(accepted), len(phases)), inputs)
                    phases.append(Phase(inputs, min(rounds, len(recorded) - start)))
                start += rounds
            if phases:
                accepted.append(dataclasses.replace(found, phases=tuple(phases)))
        return accepted

    def _while_defined(self, calls: CallSequence, found: Found) -> Iterator[tuple[Call, Tensors]]:
        """Yields the calls of a searched sample with the reference's outputs, up to the first that is invalid."""
        self._runner.reset()
        with contextlib.suppress(InputsRejected):
            for call, inputs in zip(calls, inputs_by_call(found.phases), strict=True):
                outputs = self._timed.run(call.signature, inputs)
                is_defined = all(_is_defined(output, found.is_extreme) for output in outputs.values())
                if not is_defined or not any(output.size for output in outputs.values()):
                    return
                yield call, outputs

    def _too_large_examples(self, schedule: Schedule) -> dict[str, int]:
        """Returns a value of each input's example that does not fit int32, where the converter narrowed it to that.

        The user's own data or range says what an input takes, and then the example does not count.
        """
        found = {}
        for key, samples in schedule.samples.items():
            example = self._runner.example(key) if samples.recorded is None else None
            for name, given in samples.ranges.items():
                is_open = given.spec.dtype == "int32" and not given.bounded and given.values is None
                if example and is_open and (unfit := example[name][example[name] != example[name].astype("i4")]).size:
                    found[name] = int(unfit[0])
        return found

    def _zero_slack(self, schedule: Schedule) -> dict[str, dict[str, float]]:
        """Returns the extra error to allow on the all-zero sample, by signature and output, and notes it."""
        slack = {}
        for key, samples in schedule.samples.items():
            was_recorded = interface.record_key(Call(key, ALL_ZERO), stateless=True) in self._writer
            if was_recorded and not self._runner.traits(key).random_ops:
                slack[key] = zero_slack(samples, self._timed)
        allowed = [f"{name} may be off by {error:.2g}" for errors in slack.values() for name, error in errors.items()]
        if allowed:
            self._notes.append(
                f"The reference is numerically unstable on the all-zero sample, so on that sample {', '.join(allowed)}."
            )
        return slack

    def _record_calls(self, schedule: Schedule, stateless: bool) -> None:
        """Runs and stores every call of the schedule, and repeats some to detect randomness."""
        for number, sequence in enumerate(schedule.sequences()):
            self._runner.reset()
            latest: dict[str, Tensors] = {}
            # Randomness may show in only some samples, so run each twice unless the reference is known to have none.
            may_differ = self._reruns.differ or any(self._runner.may_be_random(call.signature) for call in sequence)
            first_inputs, first_outputs = {}, {}
            for call in sequence:
                key = interface.record_key(call, stateless)
                inputs = None if key in self._writer else schedule.fed_inputs(call, latest)
                if inputs is not None and (outputs := self._run_call(latest, call, inputs, schedule)) is not None:
                    self._writer.put(key, outputs)
                    if (may_differ or not number) and not call.depth:
                        first_inputs[call], first_outputs[call] = inputs, outputs
                elif call.depth:
                    break
            for call, again in rerun(self._timed, FixedSchedule(first_inputs, {})):
                self._reruns.add(call, first_outputs[call], again or {})

    def _seeded_outputs(self, schedule: Schedule) -> list[RandomOutput]:
        """Returns the outputs that a random op changes from one call to the next, with no reset between them."""
        reruns = Reruns(self._random_nodes, seeded=True)
        for key in dict.fromkeys(call.signature for call in schedule.calls()):
            names = [name for name, ops in self._random_nodes(key).items() if ops]
            calls = (call for call in schedule.calls() if call.signature == key and call.ordinary and call.fresh)
            self._runner.reset()
            for call in itertools.islice(calls, _CALLS_IN_A_ROW if names else 0):
                with contextlib.suppress(InputsRejected):
                    first, second = (self._timed.run(key, schedule.inputs(call)) for _ in range(2))
                    reruns.add(call, {name: first[name] for name in names}, second)
        return reruns.random_outputs()

    def _run_call(self, latest: dict[str, Tensors], call: Call, inputs: Tensors, schedule: Schedule) -> Tensors | None:
        """Runs one call on the reference, records its outputs in `latest`, and returns the outputs to store.

        Returns None if the model should skip the call, and no outputs if it should make the call without a comparison.
        Raises RequestError if the reference rejects a normal sample.
        """
        try:
            outputs = latest[call.signature] = self._timed.run(call.signature, inputs)
        except InputsRejected as rejection:
            if call.depth:  # Deep into the long sequence, its state may be full, as a KV cache can be.
                return None
            if call.ordinary:
                raise RequestError(_explain_rejection(call, inputs, str(rejection), schedule, self._accepts)) from None
            self._not_compared[call.signature, call.kind, "rejects such inputs"] += 1
            return None
        if call.kind == ALL_ZERO and not all(map(is_comparable, outputs.values())):
            self._not_compared[call.signature, call.kind, "gives no finite output for it"] += 1
            # A stateful model still makes the call, so that its state changes as the reference's did.
            return {} if self._runner.traits(call.signature).stateful else None
        return outputs

    def _accepts(self, key: str, inputs: Tensors) -> bool:
        return try_sample(self._timed, key, inputs) is not None


def _is_defined(output: np.ndarray, is_extreme: bool) -> bool:
    """Returns whether an output has neither NaN nor an overflow.

    Minus infinity is a mask. On an extreme draw it may instead be the logarithm of a value that has underflowed.
    """
    has_overflow = output.dtype.kind == "f" and (np.isinf if is_extreme else np.isposinf)(output).any()
    return is_comparable(output) and not has_overflow


def _explain_rejection(
    call: Call, inputs: Tensors, cause: str, schedule: Schedule, accepts: Callable[[str, Tensors], bool]
) -> str:
    """Returns the error message for a sample that the reference rejects, with advice on its values or shapes."""
    shapes = ", ".join(f"{name} {format_shape(value.shape)}" for name, value in inputs.items())
    message = f"The reference rejects {call.describe()} of {call.signature} ({shapes}): {cause}"
    samples = schedule.samples.get(call.signature)
    if samples is None or call.kind == "recorded":
        return f"{message}\nCorrect that sample in input_data."
    zeros = samples.draw(ALL_ZERO, 0, {name: value.shape for name, value in inputs.items()})
    # If zeros are accepted, the values are the cause. Name each input that is rejected even when the others are zero.
    if accepts(call.signature, zeros):
        culprits = [name for name in inputs if not accepts(call.signature, zeros | {name: inputs[name]})] or [*inputs]
        return f"{message}\n{_values_advice(culprits, inputs)}"
    dynamic = [name for name, spec in samples.signature.inputs.items() if spec.shape is None or None in spec.shape]
    if not dynamic:
        return f"{message}\n{_values_advice([*inputs], inputs)}"
    example = format_shape(inputs[dynamic[0]].shape).strip("[]")
    return (
        f"{message}\nGive valid shapes for {', '.join(dynamic)} with dim_sizes, in the form "
        f'dim_sizes = {{"{dynamic[0]}": ["{example}"]}}. In a rollout, step n uses the n-th shape. '
        "If the shapes are right, narrow the values with input_ranges."
    )


def _values_advice(names: list[str], inputs: Tensors) -> str:
    if not names:
        return "The signature has no inputs, so the cause is in the model itself."
    if all(dtype_name(inputs[name]) == "string" for name in names):
        return f"The values of {', '.join(names)} are the cause. Give real values with input_values or input_data."
    return (
        f"The values of {', '.join(names)} are the cause. Give a range that the model accepts, in the form "
        f'input_ranges = {{"{names[0]}": (0, 9)}} or --input_ranges={names[0]}=0:9.'
    )
