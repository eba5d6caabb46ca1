"""Opens a test's reference: from the build's cache if that fits the request, and otherwise by computing it."""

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
from tflite_testing._core.binding import Binding, Link
from tflite_testing._core.calls import ALL_ZERO, SEARCHED, Call, Slot
from tflite_testing._core.coverage import Coverage
from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.names import spellings
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Tensors, TensorSpec
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.runner import has_random_ops, selected_signatures
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.schedule import FirstSequences, Schedule
from tflite_testing._reference import interface
from tflite_testing._reference.choices import SampleChoices, explore_model
from tflite_testing._reference.recorder import choose_samples, record_reference
from tflite_testing._reference.repeatability import RandomOutput, explain_randomness
from tflite_testing._reference.request import ReferenceRequest, UnrunnableReference
from tflite_testing._reference.runners import FunctionRunner, ReferenceModelRunner
from tflite_testing._reference.sensitivity import unexplained
from tflite_testing._reference.store import StoreReader
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import have_same_weight_rounding, keeps_state, state_ops
from tflite_testing._workers.child import WorkerError, WorkerObject
from tflite_testing._workers.worker import Worker


class Reference(abc.ABC):
    """The outputs that a converted model is expected to give.

    Attributes:
      binding: Pairs the reference's names with the model's.
      schedule: The calls of the test. It is set only if the binding is runnable.
      source: The source model, if that is the reference.
      stateless: The reference's outputs do not depend on earlier calls.
      variables: The names of the state that its outputs depend on, if the source tells them.
      too_large_examples: By input, a value of the source's own example that the model's int32 cannot hold.
      rounds: The reference itself quantizes some of its weights or results.
      rounds_as_the_model: The reference is a TFLite model that is quantized in the same way as the tested one.
      notes: Sentences for the report, such as which samples were skipped.
      versions: The version of each framework that computed the outputs.
      coverage: What the normal samples reach in the model, if that was measured.
      searched_coverage: What they reach together with the searched samples.
    """

    schedule: Schedule

    def __init__(self, binding: Binding, runner: WorkerObject[Runner], source: OpenSource | None = None) -> None:
        self.binding, self._runner, self.source = binding, runner, source
        self.stateless, self.rounds, self.rounds_as_the_model = True, False, False
        self.variables: list[str] = []
        self.too_large_examples: dict[str, int] = {}
        self.notes: list[str] = []
        self.versions: dict[str, str] = {}
        self.coverage: Coverage | None = None
        self.searched_coverage: Coverage | None = None
        self._is_recorded, self._can_measure_sensitivity = False, True
        self._zero_slack: dict[str, dict[str, float]] = {}
        self._profiles: dict[tuple[str, TensorSpec], Profile] = {}

    def narrowed(self, links: dict[str, Link], schedule: Schedule) -> "Reference":
        """Returns a copy of the reference for another version of the model, and for a part of the schedule.

        The copy's output profiles still cover the whole schedule.
        """
        other = copy.copy(self)
        other.binding, other.schedule = Binding(links), schedule
        other.profile = self.profile  # type: ignore[method-assign]
        return other

    def for_float_model(self, sequences: int) -> "Reference":
        """Returns a copy for the model rewritten in float, limited to the first `sequences` normal call sequences."""
        links = {key: link.in_float() for key, link in self.binding.links.items()}
        return self.narrowed(links, FirstSequences(self.schedule, sequences))

    def for_conversion(self, request: ReferenceRequest, model: Flatbuffer, schedule: Schedule) -> "Reference":
        """Returns a copy for another conversion of the same source. Its binding lists any interface differences."""
        binding = interface.bind_request(request, self.binding.signatures, model.signatures())
        other = self.narrowed(binding.links, schedule)
        other.binding.differences = binding.differences
        return other

    @abc.abstractmethod
    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        """Returns the expected outputs of a call, or just the output named `only`.

        None means that the model should skip the call. An empty result means that the model should make the call, but
        its outputs are not compared.
        """

    def unexplained(
        self, worker: Worker, name: str, is_choice: bool, call: Call, actual: np.ndarray, wrong: np.ndarray
    ) -> np.ndarray:
        """Returns the mask of the `wrong` elements of an output that numerical sensitivity does not explain.

        It measures the reference's sensitivity in the worker. Recorded outputs cannot be rerun, so for those it
        measures the model's instead.
        """
        if not self._can_measure_sensitivity:
            return wrong
        expected = (self.expected(call, name) or {})[name]
        sides = (actual, expected) if self._is_recorded else (expected, actual)
        try:
            return worker.call(unexplained, self._runner, self.schedule.up_to(call), name, sides, wrong, is_choice)
        except (Crash, WorkerError, ModelError, RequestError):
            return wrong

    def includes_call(self, call: Call) -> bool:
        """Says whether the model should make this call. It skips those that the reference has no outputs for."""
        return self.expected(call, only="") is not None

    def slack(self, call: Call) -> dict[str, float]:
        """Returns the extra error to allow in each output of a call, because the reference is unstable there."""
        return self._zero_slack.get(call.signature, {}) if call.kind == ALL_ZERO else {}

    def series(self, key: str, name: str, schedule: Schedule | None = None) -> Iterator[tuple[Call, np.ndarray]]:
        """Yields each call of the signature `key` with the expected value of its output `name`.

        Without a `schedule`, it uses the reference's own, and skips a stateless reference's repeated samples.
        """
        for call in (schedule or self.schedule).calls():
            repeated = call.again and self.stateless and schedule is None
            if call.signature == key and not repeated and (outputs := self.expected(call, name)):
                yield call, outputs[name]

    def profile(self, key: str, spec: TensorSpec) -> Profile:
        """Returns an output's scale and variation over all samples. It is cached, since it takes two passes."""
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
    """Returns the reference to compare a model with, computing it in the worker unless `cache` holds it already.

    Passing `source` avoids loading the source again. Raises ModelError if an output of the reference is not
    deterministic. The `ignored` outputs are exempt from that, and may be missing from expected_outputs.
    """
    if request.models.expected_outputs:
        return _RecordedReference(request, model, ignored)
    reference = _computed_reference(worker, request, model, source, cache)
    links, random_outputs = reference.binding.links, dict[Slot, RandomOutput]()
    for output in reference.random_outputs:
        link = links.get(output.signature)
        # A stateful model may reproduce the same seeded sequence of numbers.
        if link and output.name in link.outputs and not (output.seeded and keeps_state(model)):
            spec = link.reference.outputs[output.name]
            if not set(ignored).intersection(spellings(output.signature, spec)):
                random_outputs.setdefault((output.signature, output.name), output)
    if random_outputs:
        raise ModelError("mismatch", explain_randomness(list(random_outputs.values()), request, len(links) > 1))
    return reference


def _computed_reference(
    worker: Worker, request: ReferenceRequest, model: Flatbuffer, source: OpenSource | None, cache: Path | None
) -> "_StoredReference":
    runner: WorkerObject[Runner]
    if not request.is_source:
        if request.models.reference_function and state_ops(model):  # Only a first call can match the function.
            request = dataclasses.replace(request, run=dataclasses.replace(request.run, repeats=False))
        source, runner = None, _other_runner(request, model)
    else:
        source = source or OpenSource(request.source)
        runner, store = source.loaded, cache and StoreReader(cache.open("rb"))
        if store and store.header.get("request") == request.identity():
            cached = _StoredReference(request, store, model, source)
            if cached.is_for_model:
                return cached
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:  # The open file survives deletion.
        compute(worker, runner, Path(scratch, "reference"), request, model)
        return _StoredReference(request, StoreReader(Path(scratch, "reference").open("rb")), model, source)


def _other_runner(request: ReferenceRequest, model: Flatbuffer) -> WorkerObject[Runner]:
    """Returns the runner for a reference that is not the source: another TFLite model, or a Python function."""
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
    """Chooses the samples, writes the reference's outputs for them to a store at `path`, and says whether it did.

    It returns False only `for_cache`, when the outputs are too large. Raises RequestError if the reference crashes or
    hangs.
    """
    try:
        choices = worker.call(choose_samples, runner, request, model)
        exploration = explore_model(model, request, choices) if model else None
        signatures = model and model.signatures()
        return worker.call(record_reference, runner, path, request, signatures, choices, exploration, for_cache)
    except Crash as crash:
        hung = crash.signal_number == signal.SIGALRM
        what = f"did not finish in {request.device.run_timeout:g} seconds (--run_timeout)" if hung else str(crash)
        if request.models.reference_tflite_model is not None and not hung:
            raise UnrunnableReference(f"The interpreter {what}.") from None
        raise RequestError(
            f"The reference itself {what}, so there is nothing to compare with. "
            "Give inputs that it can run, with input_ranges, dim_sizes or input_data."
        ) from None


class _StoredReference(Reference):
    """Outputs read from a store. `is_for_model` is false if they were recorded for other samples than this model's."""

    def __init__(
        self, request: ReferenceRequest, store: StoreReader, model: Flatbuffer, source: OpenSource | None
    ) -> None:
        self._store, header = store, store.header
        choices = SampleChoices.from_json(header["choices"])
        binding = interface.bind_request(request, choices.signatures, model.signatures())
        super().__init__(binding, source.loaded if source else _other_runner(request, model), source)
        self.stateless, self.notes, self.versions = header["stateless"], choices.notes, header["versions"]
        self.rounds, self.variables, self._zero_slack = header["rounds"], header["variables"], header["zero_slack"]
        self.too_large_examples = header["too_large_examples"]
        self.random_outputs = [RandomOutput(**fields) for fields in header["random_outputs"]]
        other = request.models.reference_tflite_model
        self.rounds_as_the_model = other is not None and have_same_weight_rounding(model, Flatbuffer.read(other))
        self._beyond_calibration: set[tuple[str, int]] = set()  # The searched samples that the model cannot represent.
        self.is_for_model = interface.sampling_identity(self.binding) == header["interface"]
        if header["coverage"]:
            self.coverage, self.searched_coverage = map(Coverage.from_json, header["coverage"])
        if not self.binding.runnable or not self.is_for_model:
            return
        self.schedule = interface.schedule_for(self.binding, request.inputs, request.run)
        choices.apply_to(self.schedule)
        for key, samples in self.schedule.samples.items():
            samples.searched = choices.searched_inputs(key, store)
            # A build action explores one mode's conversion, which may have failed or been calibrated differently.
            calibrated = self.binding.links[key].calibrated_ranges
            self.is_for_model &= bool(self.coverage) and not samples.inputs_calibrated_differently(calibrated)
            self._beyond_calibration |= {
                (key, index) for index, calls in enumerate(samples.searched) if not _are_within(calls, calibrated)
            }

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        if call.kind == SEARCHED and (call.signature, call.sample) in self._beyond_calibration:
            return None
        return self._store.get(interface.record_key(call, self.stateless), only)


def _are_within(calls: list[Tensors], calibrated: Mapping[str, tuple[float, float]]) -> bool:
    """Returns whether the model can represent these inputs. A quantizer may drop any op that its ranges make idle."""
    return all(
        np.abs(inputs[name] - (low + high) / 2).max(initial=0) <= 0.51 * (high - low)
        for inputs in calls
        for name, (low, high) in calibrated.items()
    )


class InMemoryReference(Reference):
    """A stateless source's outputs for each call, held in memory. The source is loaded only to measure sensitivity."""

    def __init__(
        self, source: OpenSource, schedule: Schedule, outputs_by_call: Mapping[Call, Tensors], binding: Binding
    ) -> None:
        super().__init__(binding, source.loaded, source)
        self.schedule, self._outputs_by_call = schedule, outputs_by_call

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._outputs_by_call[call]


class _RecordedReference(Reference):
    """The outputs that the user gave as expected_outputs. The n-th belongs to the n-th sample of input_data."""

    def __init__(self, request: ReferenceRequest, model: Flatbuffer, ignored: tuple[str, ...]) -> None:
        signatures = selected_signatures(model, request.source)
        inputs = Recorded(
            request.run.input_data, signatures.values(), "inputs", "input_data", labels=request.run.labels
        )
        read_outputs = functools.partial(Recorded, request.models.expected_outputs, signatures.values(), "outputs")
        self._outputs = read_outputs("expected_outputs")
        fed = request.run.feedback.values()
        # If the counts differ, try reading the outputs as Keras's `predict` gives them: one batch, a row per sample.
        if any(self._outputs.count(key) not in (0, inputs.count(key, fed)) for key in signatures):
            self._outputs = read_outputs("expected_outputs", "rows")
        tested = {
            key: signature for key, signature in signatures.items() if self._outputs.names(key) and inputs.names(key)
        }
        for key in (key for key in request.source.signatures if key not in tested):
            raise RequestError(
                f"signatures names {key}, but input_data or expected_outputs has no data for that signature. "
                "Record data for it in both."
            )
        for key, signature in tested.items():
            optional = [name for name in signature.outputs if {name, f"{key}/{name}"} & set(ignored)]
            self._outputs.require(signature, optional, "Record it, or name it in ignore_outputs.")
            counts = inputs.count(key, fed), self._outputs.count(key)
            if counts[0] != counts[1]:
                raise RequestError(
                    f"input_data holds {counts[0]} samples of {key}, but expected_outputs holds {counts[1]}. "
                    "Give one expected output for each sample."
                )
        super().__init__(
            interface.bind_request(request, tested, model.signatures()),
            WorkerObject(ReferenceModelRunner, (model, request)),
        )
        # The model's sensitivity stands in for the reference's, unless random ops would be mistaken for round-off.
        self._is_recorded, self._can_measure_sensitivity = True, not has_random_ops(model)
        self.notes = [
            f"The signature {key} was skipped: no data is recorded for it." for key in signatures if key not in tested
        ]
        # A stateful model's second call would not give the recorded outputs.
        run = dataclasses.replace(request.run, repeats=not state_ops(model), split_batches=False)
        self.schedule = interface.schedule_for(self.binding, request.inputs, run)
        for samples in self.schedule.samples.values():
            samples.settle_shapes()
        shapes = {key: samples.shapes for key, samples in self.schedule.samples.items()}
        if exploration := explore_model(
            model, dataclasses.replace(request, run=run), SampleChoices(tested, shapes=shapes)
        ):
            self.coverage = self.searched_coverage = exploration.coverage([])
            self.schedule.notable = frozenset(exploration.notable)

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._outputs.get(call.signature, call.sample, only) if call.kind == "recorded" else None
