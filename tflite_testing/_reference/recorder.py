"""Runs a test's plan on the reference, and writes the outputs to a store. All this runs in a worker."""

import contextlib
import dataclasses
import functools
import itertools
import math
import signal
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from tflite_testing._core.calls import ALL_ZERO, Call
from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.runner import ExpectedRange, Runner
from tflite_testing._core.tensors import Signature, Tensors, dtype_name, format_shape
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.samples import Samples, guess_ranges, try_sample
from tflite_testing._inputs.schedule import FixedSchedule, Schedule
from tflite_testing._reference import interface
from tflite_testing._reference.repeatability import RandomOutput, Reruns
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.sensitivity import is_an_answer, rerun, zero_slack
from tflite_testing._reference.store import StoreWriter, TooLarge

MAX_CACHED_BYTES = 256 << 20
_LOOKUP_SAMPLES = 100
_LONG_ROUNDS = 64  # Longer than the memory of most streaming filters.
_WARM_UP_SECONDS = 30
_CALLS_IN_A_ROW = 20


def record_reference(
    runner: Runner, path: Path, request: ReferenceRequest, model: Mapping[str, Signature] | None, for_cache: bool
) -> bool:
    """Says whether the outputs were stored. For a cache, they must be small enough to be worth sending around."""
    with path.open("wb") as file, contextlib.suppress(TooLarge):
        writer = StoreWriter(file, MAX_CACHED_BYTES if for_cache else math.inf)
        _Recorder(runner, request, writer).record(model, request.identity() if for_cache else None)
        runner.reset()
        return True
    return False


class _TimeLimited(Runner):
    """Ends the worker with SIGALRM if a call hangs. It offers only what is needed to try samples."""

    def __init__(self, runner: Runner, seconds: int) -> None:
        self._runner, self._seconds = runner, seconds

    def signatures(self) -> dict[str, Signature]:
        return self._runner.signatures()

    def expected_ranges(self, key: str, sample: Tensors) -> dict[str, ExpectedRange]:
        return self._runner.expected_ranges(key, sample)

    def reset(self) -> None:
        self._runner.reset()

    def run(self, key: str, inputs: Tensors) -> Tensors:
        signal.alarm(self._seconds)
        try:
            return self._runner.run(key, inputs)
        finally:
            signal.alarm(0)


class _Recorder:
    def __init__(self, runner: Runner, request: ReferenceRequest, writer: StoreWriter) -> None:
        self._runner = runner
        self._timed = _TimeLimited(runner, math.ceil(request.device.run_timeout) + _WARM_UP_SECONDS)
        self._request = request
        self._writer = writer
        self._notes: list[str] = []
        self._unjudged: Counter[tuple[str, str, str]] = Counter()
        self._random_nodes = functools.cache(runner.random_nodes)
        self._reruns = Reruns(self._random_nodes)

    def record(self, model: Mapping[str, Signature] | None, identity: str | None) -> None:
        signatures = self._tested_signatures()
        traits = [self._runner.traits(key) for key in signatures]
        stateless = not any(trait.stateful or trait.random_ops for trait in traits)
        binding = interface.bind_request(self._request, signatures, model)
        shapes, guesses, slack, long_rounds = {}, {}, {}, 0
        random_outputs: list[RandomOutput] = []
        if binding.runnable:
            schedule = interface.schedule_for(binding, self._request.inputs, self._request.run)
            for key, samples in schedule.samples.items():
                self._settle_shapes(key, samples)
                self._settle_ranges(key, samples, binding.links[key].calibrated_ranges)
                shapes[key], guesses[key] = samples.shapes, samples.guesses
            has_state = any(trait.stateful for trait in traits) and not any(trait.random_ops for trait in traits)
            schedule.long_rounds = long_rounds = _LONG_ROUNDS if has_state else 0
            self._play(schedule, stateless)
            random_outputs = self._reruns.random_outputs() + self._seeded_outputs(schedule)
            slack = self._zero_slack(schedule)
            self._note_missed_lookups(schedule, signatures)
        for (key, kind, reason), count in self._unjudged.items():
            what = "The all-zero sample was" if kind == ALL_ZERO else f"{count} {kind} samples were"
            self._notes.append(
                f"{what} not judged{f' in {key}' if len(signatures) > 1 else ''}: the reference {reason}."
            )
        self._writer.finish(
            {
                "signatures": interface.signatures_to_json(signatures),
                "interface": interface.sampling_identity(binding),
                "stateless": stateless,
                "rounds": any(trait.rounds for trait in traits),
                "shapes": shapes,
                "guesses": guesses,
                "long_rounds": long_rounds,
                "zero_slack": slack,
                "random_outputs": [dataclasses.asdict(output) for output in random_outputs],
                "notes": self._notes,
                "versions": self._runner.versions(),
                "request": identity,
            }
        )

    def _tested_signatures(self) -> dict[str, Signature]:
        tested = {}
        for key, signature in self._runner.signatures().items():
            file_ops = self._runner.traits(key).file_ops
            if file_ops and key not in self._request.source.signatures:
                self._notes.append(
                    f"The signature {key} was skipped, since it reads or writes files ({', '.join(file_ops)}). "
                    "To test it, name it in `signatures` and give its paths as input_values."
                )
            else:
                tested[key] = signature
        return tested

    def _settle_shapes(self, key: str, samples: Samples) -> None:
        """Prefers sizes that give an answer: audio too short for one frame gives an empty one."""
        run = self._request.run
        if samples.recorded is not None and not run.feedback and run.input_kinds == ("random",):
            samples.settle_shapes()  # Nothing will be drawn.
            return
        filled: list[bool] = []

        def gives_values(inputs: Tensors) -> bool:
            outputs = try_sample(self._timed, key, inputs) or {}
            filled.append(any(output.size for output in outputs.values()))
            return filled[-1]

        samples.settle_shapes(gives_values)
        if filled and not any(filled):
            samples.settle_shapes(functools.partial(self._accepts, key))

    def _settle_ranges(self, key: str, samples: Samples, calibrated: dict[str, tuple[float, float]]) -> None:
        guess_ranges(samples, self._timed)
        stated = {
            name: Guess([calibrated[name][0]], [calibrated[name][1]], "the model was calibrated on that range")
            for name in samples.at_odds_with(calibrated)
        }
        samples.take_guesses(samples.guesses | stated)

    def _zero_slack(self, schedule: Schedule) -> dict[str, dict[str, float]]:
        slack = {}
        for key, samples in schedule.samples.items():
            if (
                interface.record_key(Call(key, ALL_ZERO), True) in self._writer
                and not self._runner.traits(key).random_ops
            ):
                slack[key] = zero_slack(samples, self._timed)
        if unsteady := [
            f"{name} may be off by {error:.2g}" for errors in slack.values() for name, error in errors.items()
        ]:
            self._notes.append(f"On the all-zero sample the reference is unsteady, so there {', '.join(unsteady)}.")
        return slack

    def _play(self, schedule: Schedule, stateless: bool) -> None:
        for number, sequence in enumerate(schedule.sequences()):
            self._runner.reset()
            latest: dict[str, Tensors] = {}
            # Randomness may show in only some samples, so all run twice unless the reference is known to have none.
            may_differ = self._reruns.differ or any(self._runner.may_be_random(call.signature) for call in sequence)
            first_inputs, first_outputs = {}, {}
            for call in sequence:
                key = interface.record_key(call, stateless)
                inputs = None if key in self._writer else schedule.fed_inputs(call, latest)
                if inputs is not None and (outputs := self._answer(latest, call, inputs, schedule)) is not None:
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

    def _answer(self, latest: dict[str, Tensors], call: Call, inputs: Tensors, schedule: Schedule) -> Tensors | None:
        try:
            outputs = latest[call.signature] = self._timed.run(call.signature, inputs)
        except InputsRejected as rejection:
            if call.depth:  # Its state is full, as a cache can be.
                return None
            if call.ordinary:
                raise RequestError(explain_rejection(call, inputs, str(rejection), schedule, self._accepts)) from None
            self._unjudged[call.signature, call.kind, "rejects such inputs"] += 1
            return None
        if call.kind == ALL_ZERO and not all(map(is_an_answer, outputs.values())):
            self._unjudged[call.signature, call.kind, "gives no finite answer for it"] += 1
            # A call that changed the reference's state must change the model's, too.
            return {}
        return outputs

    def _accepts(self, key: str, inputs: Tensors) -> bool:
        return try_sample(self._timed, key, inputs) is not None

    def _note_missed_lookups(self, schedule: Schedule, signatures: Mapping[str, Signature]) -> None:
        for key in (key for key in signatures if self._runner.traits(key).lookup_ops):
            calls = (call for call in schedule.calls() if call.signature == key)
            ordinary = (schedule.inputs(call) for call in calls if call.ordinary and not call.again)
            if missed := self._runner.missed_lookups(key, itertools.islice(ordinary, _LOOKUP_SAMPLES)):
                self._notes.append(
                    f"Every lookup in {', '.join(missed)} missed, so what the table holds is unchecked. "
                    "Give real keys with input_values."
                )


def explain_rejection(
    call: Call, inputs: Tensors, cause: str, schedule: Schedule, accepts: Callable[[str, Tensors], bool]
) -> str:
    shapes = ", ".join(f"{name} {format_shape(value.shape)}" for name, value in inputs.items())
    message = f"The reference rejects {call.describe()} of {call.signature} ({shapes}): {cause}"
    samples = schedule.samples.get(call.signature)
    if samples is None or call.kind == "recorded":
        return f"{message}\nCorrect that sample in input_data."
    quiet = samples.draw(ALL_ZERO, 0, {name: value.shape for name, value in inputs.items()})
    # If all is well with zeros, the values are at fault: those of each input that zeros for the others do not excuse.
    if accepts(call.signature, quiet):
        culprits = [name for name in inputs if not accepts(call.signature, quiet | {name: inputs[name]})] or [*inputs]
        return f"{message}\n{_values_advice(culprits, inputs)}"
    dynamic = [name for name, spec in samples.signature.inputs.items() if spec.shape is None or None in spec.shape]
    if not dynamic:
        return f"{message}\n{_values_advice([*inputs], inputs)}"
    example = format_shape(inputs[dynamic[0]].shape).strip("[]")
    return (
        f"{message}\nGive shapes that it takes for {', '.join(dynamic)} with dim_sizes, in the form "
        f'dim_sizes = {{"{dynamic[0]}": ["{example}"]}}; in a rollout, step n takes the n-th. '
        "If the shapes are right, narrow the values with input_ranges."
    )


def _values_advice(names: list[str], inputs: Tensors) -> str:
    if not names:
        return "It takes no input, so the fault lies in the model itself."
    if all(dtype_name(inputs[name]) == "string" for name in names):
        return f"The values of {', '.join(names)} are at fault. Give real ones with input_values or input_data."
    return (
        f"The values of {', '.join(names)} are at fault. Give a range that it takes, in the form "
        f'input_ranges = {{"{names[0]}": (0, 9)}} or --input_ranges={names[0]}=0:9.'
    )
