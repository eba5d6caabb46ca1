"""Draws and checks a batch of graphs, and shrinks those that fail. Each job has one examiner, with its own session."""

import os
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.specimen import Specimen
from tflite_testing._frameworks.tensorflow.random_graphs.drawn_graph import DrawnGraph
from tflite_testing._fuzz.naming import name_of
from tflite_testing._fuzz.trials import CONVERTING_SECONDS, IN_FLOAT, GraphTrial, NoFinding, prepare
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import VerdictOptions
from tflite_testing._run.session import Session
from tflite_testing._shrink.readme import op_names
from tflite_testing._shrink.reproducer import write_reproducer
from tflite_testing._shrink.search import Shrinker
from tflite_testing._shrink.trial import Bench, FailingSpecimen, Symptom

# TensorFlow keeps a kernel for each op that it has run, so new workers take over after this many.
_BATCHES_PER_SESSION = 50
# If its devices make different things of a graph, it counts as the first of these.
_PRECEDENCE: tuple[NoFinding, ...] = ("rejected", "flex", "ill_conditioned", "sound", "refused")


@dataclass(frozen=True)
class FuzzRequest:
    graphs: int
    seed: int
    conversion: ConversionOptions
    devices: tuple[Device, ...]
    verbose: bool = False


@dataclass(frozen=True)
class GraphBatch:
    """`smallest` gives, for each fault that has a reproducer already, the number of its ops."""

    numbers: range
    smallest: Mapping[str, int]


@dataclass(frozen=True)
class GraphFailure:
    """The `files` of a reproducer come with it, unless there is one as small."""

    number: int
    name: str
    op_count: int
    ops: tuple[str, ...] = ()
    message: str = ""
    listing: tuple[str, ...] = ()
    files: dict[str, bytes] | None = None


@dataclass
class Examined:
    counts: Counter[str] = field(default_factory=Counter)
    kernels: set[str] = field(default_factory=set)
    failures: list[GraphFailure] = field(default_factory=list)


class Examiner:
    def __init__(self, request: FuzzRequest) -> None:
        os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
        self._request, self._folder = request, Path(tempfile.mkdtemp())
        self._session = Session(share_tensorflow=True, echo_logs=request.verbose)
        self._smallest: dict[str, int] = {}
        self._batches = 0

    def examine(self, batch: GraphBatch) -> Examined:
        self._batches += 1
        if self._batches % _BATCHES_PER_SESSION == 0:
            self._session.__exit__()
        self._smallest |= {name: min(count, self._smallest.get(name, count)) for name, count in batch.smallest.items()}
        graphs = {number: self._fitted(graph) for number, graph in self._drawn(batch.numbers) if graph}
        examined = Examined(Counter(rejected=len(batch.numbers) - len(graphs)))
        for (number, graph), prepared in zip(graphs.items(), prepare(self._session, [*graphs.values()]), strict=True):
            trial = GraphTrial(self._session, self._folder, graph, prepared)
            if isinstance(outcome := self._outcome(number, trial), GraphFailure):
                examined.failures.append(outcome)
            else:
                examined.counts[outcome] += 1
            examined.kernels |= trial.kernels
        return examined

    def _drawn(self, numbers: range) -> Iterator[tuple[int, DrawnGraph | None]]:
        try:
            graphs = self._session.worker().call(_draw, self._request.seed, numbers, timeout=CONVERTING_SECONDS)
            yield from zip(numbers, graphs, strict=True)
        except Crash:  # Of TensorFlow itself, which is one way to reject a graph.
            for number in numbers if len(numbers) > 1 else ():
                yield from self._drawn(range(number, number + 1))

    def _fitted(self, graph: DrawnGraph) -> DrawnGraph:
        graph = graph if all(device.resizes for device in self._request.devices) else graph.at_fixed_shapes()
        return graph.with_calibration() if self._request.conversion.calibrates else graph

    def _outcome(self, number: int, trial: GraphTrial) -> GraphFailure | NoFinding:
        outcomes = []
        for device in self._request.devices:
            if isinstance(outcome := trial.on(self._request.conversion, device), FailingSpecimen):
                return self._failure(number, trial, device)
            outcomes.append(outcome)
        return min(outcomes, key=_PRECEDENCE.index)

    def _failure(self, number: int, trial: GraphTrial, device: Device) -> GraphFailure | NoFinding:
        bench, first = self._blamed(trial, self._request.conversion, device)
        # Any failure will do here: a wrong shape is the cause, and the error that a later op makes of it is not.
        if Shrinker(bench, first).fewest_ops() is not first:
            assert bench.latest is not None
            bench, first = self._blamed(bench.latest, bench.conversion, bench.device)
        try:
            failure = GraphFailure(number, name_of(self._session, first, bench.device), first.specimen.op_count)
        except RequestError:  # TensorFlow has run its ops one by one, and rejects them as a graph.
            return "rejected"
        if failure.op_count >= self._smallest.get(failure.name, failure.op_count + 1):
            return failure
        for form in (Shrinker(replace(bench, symptom=first.symptom), first).run(), first):
            if confirmed := self._confirmed(bench, form, failure.name):
                self._smallest[failure.name] = failure.op_count
                return self._with_reproducer(failure, confirmed, bench.device)
        print(f"Graph {number} did not fail again, as {failure.name}: {first.symptom.message}")  # For --verbose.
        return failure

    def _blamed(
        self, trial: GraphTrial, conversion: ConversionOptions, device: Device
    ) -> tuple["_QuickBench", FailingSpecimen]:
        """The plainest way in which it fails: in float before quantized, and on builtin kernels before a device."""
        ways = ((one, on) for one in (IN_FLOAT, conversion) for on in (BuiltinKernels(device.options), device))
        return next(
            (_QuickBench(self._session, self._folder, on, one), outcome)
            for one, on in ways
            if isinstance(outcome := trial.on(one, on), FailingSpecimen)
        )

    def _confirmed(self, bench: "_QuickBench", form: FailingSpecimen, name: str) -> FailingSpecimen | None:
        """By the whole converter and TensorFlow's own session, and on a device that no earlier graph has spoilt."""
        self._session.worker_for(bench.device).close()
        whole = Bench(self._session, self._folder, bench.device, bench.conversion, VerdictOptions(), form.symptom)
        found = whole.failing(form.specimen)
        return found if found and name_of(self._session, found, bench.device) == name else None

    def _with_reproducer(self, failure: GraphFailure, found: FailingSpecimen, device: Device) -> GraphFailure:
        graph = replace(found.specimen, made_up=frozenset([*found.specimen.inputs, *found.specimen.constants()]))
        with tempfile.TemporaryDirectory() as folder:
            write_reproducer(
                Path(folder), replace(found, specimen=graph), found.check.device if found.check else device, True
            )
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        assert isinstance(graph, DrawnGraph)
        shown = tuple(op_names(found)), found.symptom.message, tuple(graph.listing())
        return GraphFailure(failure.number, failure.name, failure.op_count, *shown, files)


@dataclass
class _QuickBench:
    """Without a `symptom`, any failure counts. `latest` is the last trial that failed."""

    session: Session
    folder: Path
    device: Device
    conversion: ConversionOptions
    symptom: Symptom | None = None
    latest: GraphTrial | None = None
    _passing: set[Hashable] = field(default_factory=set)

    def failing(self, specimen: Specimen) -> FailingSpecimen | None:
        assert isinstance(specimen, DrawnGraph)
        if (key := specimen.identity()) in self._passing:
            return None
        trial = GraphTrial(self.session, self.folder, specimen, *prepare(self.session, [specimen]))
        outcome = trial.on(self.conversion, self.device)
        if isinstance(outcome, FailingSpecimen) and outcome.symptom.is_like(self.symptom or outcome.symptom):
            self.latest = trial
            return outcome
        self._passing.add(key)
        return None


def _draw(seed: int, numbers: range) -> Any:
    from tflite_testing._frameworks.tensorflow.random_graphs.growing import draw_graph

    return [draw_graph(seed, number) for number in numbers]
