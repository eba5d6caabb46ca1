"""The reference of a test: taken from the build's cache if that answers the request, and else computed now."""

import abc
import dataclasses
import functools
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._base.calls import ALL_ZERO, Call
from tflite_testing._base.errors import RequestError
from tflite_testing._base.tensors import Signature, Tensors, TensorSpec
from tflite_testing._compare.profile import Profile, profile_of
from tflite_testing._inputs.plan import Plan
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.numerics import keeps_state
from tflite_testing._process.child import Resident
from tflite_testing._process.worker import Crash, Worker
from tflite_testing._reference.interface import Interface, record_key, signatures_from_json
from tflite_testing._reference.recorder import record_reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.store import StoreReader
from tflite_testing._reference.tflite_oracle import TfliteOracle, selected_signatures
from tflite_testing._source.load import OpenSource


class Reference(abc.ABC):
    """`plan` is set only if the interface is runnable, and `source` only if the answers are TensorFlow's."""

    interface: Interface
    plan: Plan
    stateless: bool
    notes: list[str]
    tensorflow_version: str | None = None
    source: OpenSource | None = None

    @abc.abstractmethod
    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        """None if the call is not to be made, and no tensors if it is to be made but not judged."""

    def slack(self, call: Call) -> dict[str, float]:
        """By output, the error that the reference's own unsteadiness accounts for in this call."""
        return {}

    def series(self, key: str, name: str, plan: Plan | None = None) -> Iterator[tuple[Call, np.ndarray]]:
        """Every distinct answer for one output."""
        for call in (plan or self.plan).calls():
            repeated = call.again and self.stateless and plan is None
            if call.signature == key and not repeated and (outputs := self.expected(call, name)):
                yield call, outputs[name]

    @functools.cached_property
    def profile(self) -> Callable[[str, TensorSpec], Profile]:
        """Of an output of a signature. It takes two passes over the samples, so every check shares it."""
        return functools.cache(lambda key, spec: profile_of(spec.dtype, functools.partial(self.series, key, spec.name)))


def open_reference(
    worker: Worker,
    request: ReferenceRequest,
    model: Flatbuffer,
    source: OpenSource | None = None,
    ignored: tuple[str, ...] = (),
    cache: Path | None = None,
) -> Reference:
    """`source` saves loading it again. `ignored` are outputs that need not have been recorded."""
    if request.models.expected_outputs:
        return _RecordedReference(request, model, ignored)
    signatures = model.signatures()
    if (other_model := request.models.reference_tflite_model) is not None:
        source, arguments = None, (Flatbuffer.read(other_model), request.source, request.device.host_custom_ops)
        oracle: Resident[Any] = Resident(TfliteOracle, arguments)
    else:
        source = source or OpenSource(request.source)
        oracle = source.loaded
        if cache is not None and (store := StoreReader(cache.open("rb"))).header.get("request") == request.identity():
            interface = Interface.settle(request, signatures_from_json(store.header["signatures"]), signatures)
            if interface.identity() == store.header["interface"]:
                return _StoredReference(request, store, signatures, source)
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:  # The open file outlives its name.
        compute(worker, oracle, Path(scratch, "reference"), request, signatures)
        return _StoredReference(request, StoreReader(Path(scratch, "reference").open("rb")), signatures, source)


def compute(
    worker: Worker,
    oracle: Resident[Any],
    path: Path,
    request: ReferenceRequest,
    model: Mapping[str, Signature] | None,
    for_cache: bool = False,
) -> bool:
    try:
        return worker.call(record_reference, oracle, path, request, model, for_cache)
    except Crash as crash:
        hung = crash.signal_number == signal.SIGALRM
        what = f"gave no answer in {request.device.run_timeout:g} seconds (--run_timeout)" if hung else str(crash)
        raise RequestError(
            f"The reference itself {what}, so there is nothing to compare with. "
            "Give inputs that it can run, with input_ranges, dim_sizes or input_data."
        ) from None


class _StoredReference(Reference):
    def __init__(
        self, request: ReferenceRequest, store: StoreReader, model: Mapping[str, Signature], source: OpenSource | None
    ) -> None:
        self._store, self.source = store, source
        header = store.header
        self.interface = Interface.settle(request, signatures_from_json(header["signatures"]), model)
        self.stateless, self.notes = header["stateless"], header["notes"]
        self.tensorflow_version = header["tensorflow"]
        if self.interface.binding.runnable:
            self.plan = self.interface.plan(request)
            for key, samples in self.plan.samples.items():
                samples.shapes = [{name: tuple(shape) for name, shape in one.items()} for one in header["shapes"][key]]

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._store.get(record_key(call, self.stateless), only)

    def slack(self, call: Call) -> dict[str, float]:
        return self._store.header["zero_slack"].get(call.signature, {}) if call.kind == ALL_ZERO else {}


class _RecordedReference(Reference):
    """The n-th expected output belongs to the n-th sample of input_data."""

    def __init__(self, request: ReferenceRequest, model: Flatbuffer, ignored: tuple[str, ...]) -> None:
        signatures = selected_signatures(model, request.source)
        inputs = Recorded(request.run.input_data, signatures.values(), "inputs", "input_data")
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
        self.stateless = True
        self.notes = [
            f"The signature {key} was skipped: no data is recorded for it." for key in signatures if key not in tested
        ]
        self.interface = Interface.settle(request, tested, model.signatures())
        # With state, a second call has another answer than the recorded one.
        run = dataclasses.replace(request.run, repeats=not keeps_state(model), split_batches=False)
        self.plan = self.interface.plan(dataclasses.replace(request, run=run))
        for samples in self.plan.samples.values():
            samples.settle_shapes()

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._outputs.get(call.signature, call.sample, only) if call.kind == "recorded" else None
