"""The reference of a test: taken from the build's cache if that answers the request, and else computed now."""

import abc
import copy
import dataclasses
import functools
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tflite_testing._compare.profile import Profile, profile_of
from tflite_testing._core.calls import ALL_ZERO, Call, Slot
from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.names import spellings
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Tensors, TensorSpec
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.runner import has_random_ops, selected_signatures
from tflite_testing._inputs.ranges import Guess
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.schedule import Schedule, SomeSequences
from tflite_testing._reference import interface
from tflite_testing._reference.binding import Binding, Link
from tflite_testing._reference.recorder import record_reference
from tflite_testing._reference.repeatability import RandomOutput, explain_randomness
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.runners import FunctionRunner, ReferenceModelRunner
from tflite_testing._reference.sensitivity import unexplained
from tflite_testing._reference.store import StoreReader
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import keeps_state, rounds_alike, state_ops
from tflite_testing._workers.child import WorkerError, WorkerObject
from tflite_testing._workers.worker import Worker


class Reference(abc.ABC):
    """What a model should give. `schedule` is set only if the binding is runnable, and `source` only if it is that."""

    schedule: Schedule

    def __init__(self, binding: Binding, runner: WorkerObject[Runner], source: OpenSource | None = None) -> None:
        self.binding, self._runner, self.source = binding, runner, source
        self.stateless, self.rounds, self.rounds_as_the_model = True, False, False
        self.notes: list[str] = []
        self.versions: dict[str, str] = {}  # Of the framework that computed the outputs.
        self._is_recorded, self._has_round_off_alone = False, True
        self._zero_slack: dict[str, dict[str, float]] = {}
        self._profiles: dict[tuple[str, TensorSpec], Profile] = {}

    def narrowed(self, links: dict[str, Link], schedule: Schedule) -> "Reference":
        """For another form of the model, on a part of the plan. The profiles stay those of the whole."""
        other = copy.copy(self)
        other.binding, other.schedule = Binding(links), schedule
        other.profile = self.profile  # type: ignore[method-assign]
        return other

    def for_float_model(self, sequences: int) -> "Reference":
        """For the model rewritten to compute in float, on its first ordinary episodes."""
        links = {key: link.in_float() for key, link in self.binding.links.items()}
        return self.narrowed(links, SomeSequences(self.schedule, sequences))

    def for_conversion(self, request: ReferenceRequest, model: Flatbuffer, schedule: Schedule) -> "Reference":
        """For another conversion of the same source. Its binding tells whether the interfaces differ."""
        binding = interface.bind_request(request, self.binding.signatures, model.signatures())
        other = self.narrowed(binding.links, schedule)
        other.binding.differences = binding.differences
        return other

    @abc.abstractmethod
    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        """None if the call is not to be made, and no tensors if it is to be made but not judged."""

    def unexplained(
        self, worker: Worker, name: str, is_choice: bool, call: Call, actual: np.ndarray, wrong: np.ndarray
    ) -> np.ndarray:
        """The `wrong` places that the reference's own noise does not explain. Recorded outputs go by the model's."""
        if not self._has_round_off_alone:
            return wrong
        sides = ((self.expected(call, name) or {})[name], actual)[:: -1 if self._is_recorded else 1]
        try:
            return worker.call(unexplained, self._runner, self.schedule.up_to(call), name, sides, wrong, is_choice)
        except (Crash, WorkerError, ModelError, RequestError):
            return wrong

    def makes(self, call: Call) -> bool:
        return self.expected(call, only="") is not None

    def slack(self, call: Call) -> dict[str, float]:
        """By output, the error that the reference's own unsteadiness accounts for in this call."""
        return self._zero_slack.get(call.signature, {}) if call.kind == ALL_ZERO else {}

    def series(self, key: str, name: str, schedule: Schedule | None = None) -> Iterator[tuple[Call, np.ndarray]]:
        """Every distinct answer for one output."""
        for call in (schedule or self.schedule).calls():
            repeated = call.again and self.stateless and schedule is None
            if call.signature == key and not repeated and (outputs := self.expected(call, name)):
                yield call, outputs[name]

    def profile(self, key: str, spec: TensorSpec) -> Profile:
        """Of one output. It takes two passes over the samples, so every check shares it."""
        if (key, spec) not in self._profiles:
            self._profiles[key, spec] = profile_of(spec.dtype, functools.partial(self.series, key, spec.name))
        return self._profiles[key, spec]


def open_reference(
    worker: Worker,
    request: ReferenceRequest,
    model: Flatbuffer,
    source: OpenSource | None = None,
    ignored: tuple[str, ...] = (),
    cache: Path | None = None,
) -> Reference:
    """Returns the reference for a model. Raises ModelError if it differs from itself in an output not `ignored`.

    `source` saves loading it again. `ignored` outputs need not have been recorded either.
    """
    if request.models.expected_outputs:
        return _RecordedReference(request, model, ignored)
    reference = _computed_reference(worker, request, model, source, cache)
    links, random = reference.binding.links, dict[Slot, RandomOutput]()
    for output in reference.random_outputs:
        link = links.get(output.signature)
        # A model with state may draw the same seeded numbers.
        if link and output.name in link.outputs and not (output.seeded and keeps_state(model)):
            spec = link.reference.outputs[output.name]
            if not set(ignored).intersection(spellings(output.signature, spec)):
                random.setdefault((output.signature, output.name), output)
    if random:
        raise ModelError("mismatch", explain_randomness(list(random.values()), request, len(links) > 1))
    return reference


def _computed_reference(
    worker: Worker, request: ReferenceRequest, model: Flatbuffer, source: OpenSource | None, cache: Path | None
) -> "_StoredReference":
    runner: WorkerObject[Runner]
    if not request.is_source:
        if request.models.reference_function and state_ops(model):  # Only a first call has the function's answer.
            request = dataclasses.replace(request, run=dataclasses.replace(request.run, repeats=False))
        source, runner = None, _other_runner(request, model)
    else:
        source = source or OpenSource(request.source)
        runner, store = source.loaded, cache and StoreReader(cache.open("rb"))
        is_for_request = store and store.header.get("request") == request.identity()
        if store and is_for_request and (cached := _StoredReference(request, store, model, source)).is_for_model:
            return cached
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:  # The open file outlives its name.
        compute(worker, runner, Path(scratch, "reference"), request, model)
        return _StoredReference(request, StoreReader(Path(scratch, "reference").open("rb")), model, source)


def _other_runner(request: ReferenceRequest, model: Flatbuffer) -> WorkerObject[Runner]:
    if (other := request.models.reference_tflite_model) is not None:
        return WorkerObject(ReferenceModelRunner, (Flatbuffer.read(other), request))
    return WorkerObject(FunctionRunner, (model, request))


def compute(
    worker: Worker,
    runner: WorkerObject[Runner],
    path: Path,
    request: ReferenceRequest,
    model: Flatbuffer | None,
    for_cache: bool = False,
) -> bool:
    try:
        return worker.call(record_reference, runner, path, request, model and model.signatures(), for_cache)
    except Crash as crash:
        hung = crash.signal_number == signal.SIGALRM
        what = f"gave no answer in {request.device.run_timeout:g} seconds (--run_timeout)" if hung else str(crash)
        raise RequestError(
            f"The reference itself {what}, so there is nothing to compare with. "
            "Give inputs that it can run, with input_ranges, dim_sizes or input_data."
        ) from None


class _StoredReference(Reference):
    """Outputs that a worker or the build has recorded. `is_for_model` is false if they answer other inputs."""

    def __init__(
        self, request: ReferenceRequest, store: StoreReader, model: Flatbuffer, source: OpenSource | None
    ) -> None:
        self._store, header = store, store.header
        binding = interface.bind_request(
            request, interface.signatures_from_json(header["signatures"]), model.signatures()
        )
        super().__init__(binding, source.loaded if source else _other_runner(request, model), source)
        self.stateless, self.notes, self.versions = header["stateless"], header["notes"], header["versions"]
        self.rounds, self._zero_slack = header["rounds"], header["zero_slack"]
        self.random_outputs = [RandomOutput(**fields) for fields in header["random_outputs"]]
        other = request.models.reference_tflite_model
        self.rounds_as_the_model = other is not None and rounds_alike(model, Flatbuffer.read(other))
        self.is_for_model = interface.sampling_identity(self.binding) == header["interface"]
        if self.binding.runnable and self.is_for_model:
            self.schedule = interface.schedule_for(self.binding, request.inputs, request.run)
            for key, samples in self.schedule.samples.items():
                samples.shapes = [{name: tuple(shape) for name, shape in one.items()} for one in header["shapes"][key]]
                samples.take_guesses({name: Guess(*guess) for name, guess in header["guesses"][key].items()})
                self.is_for_model &= not samples.at_odds_with(self.binding.links[key].calibrated_ranges)
            self.schedule.long_rounds = header["long_rounds"]

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._store.get(interface.record_key(call, self.stateless), only)


class ReferenceInHand(Reference):
    """What a source without state has given for each call of a plan. It is loaded only to measure its noise."""

    def __init__(
        self, source: OpenSource, schedule: Schedule, answers: Mapping[Call, Tensors], binding: Binding
    ) -> None:
        super().__init__(binding, source.loaded, source)
        self.schedule, self._answers = schedule, answers

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._answers[call]


class _RecordedReference(Reference):
    """The n-th expected output belongs to the n-th sample of input_data."""

    def __init__(self, request: ReferenceRequest, model: Flatbuffer, ignored: tuple[str, ...]) -> None:
        signatures = selected_signatures(model, request.source)
        inputs = Recorded(
            request.run.input_data, signatures.values(), "inputs", "input_data", labels=request.run.labels
        )
        read_outputs = functools.partial(Recorded, request.models.expected_outputs, signatures.values(), "outputs")
        self._outputs = read_outputs("expected_outputs")
        fed = request.run.feedback.values()
        # What `predict` gives is one batch, with a row for each sample.
        if any(self._outputs.count(key) not in (0, inputs.count(key, fed)) for key in signatures):
            self._outputs = read_outputs("expected_outputs", "rows")
        tested = {
            key: signature for key, signature in signatures.items() if self._outputs.names(key) and inputs.names(key)
        }
        for key in (key for key in request.source.signatures if key not in tested):
            raise RequestError(
                f"signatures names {key}, which input_data or expected_outputs has nothing for. Record it."
            )
        for key, signature in tested.items():
            excused = [name for name in signature.outputs if {name, f"{key}/{name}"} & set(ignored)]
            self._outputs.require(signature, excused, "Record it, or name it in ignore_outputs.")
            counts = inputs.count(key, fed), self._outputs.count(key)
            if counts[0] != counts[1]:
                raise RequestError(
                    f"input_data holds {counts[0]} samples of {key}, and expected_outputs {counts[1]}. "
                    "Give as many of each."
                )
        super().__init__(
            interface.bind_request(request, tested, model.signatures()),
            WorkerObject(ReferenceModelRunner, (model, request)),
        )
        # The model's own noise stands in for the reference's, and its random numbers must not pass for that.
        self._is_recorded, self._has_round_off_alone = True, not has_random_ops(model)
        self.notes = [
            f"The signature {key} was skipped: no data is recorded for it." for key in signatures if key not in tested
        ]
        # With state, a second call has another answer than the recorded one.
        run = dataclasses.replace(request.run, repeats=not state_ops(model), split_batches=False)
        self.schedule = interface.schedule_for(self.binding, request.inputs, run)
        for samples in self.schedule.samples.values():
            samples.settle_shapes()

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._outputs.get(call.signature, call.sample, only) if call.kind == "recorded" else None
