"""Draws and checks a batch of graphs, and shrinks those that fail. Each job has one examiner, with its own session.

Names the fault behind a shrunk graph. Failures that get one name count as one fault.
"""

import os
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import DEVICES
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import RandomGraph
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate
from tflite_testing._fuzz.trials import CONVERTING_SECONDS, IN_FLOAT, GraphTrial, NoFinding, prepare
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in, slight_bugs_of
from tflite_testing._known_bugs.known_bug import FileCondition, FileConditions, Sighting
from tflite_testing._options.conversion import BUILTIN, XNNPACK, ConversionOptions
from tflite_testing._options.table import VerdictOptions
from tflite_testing._run.session import Session
from tflite_testing._shrink.readme import op_names
from tflite_testing._shrink.reproducer import write_reproducer
from tflite_testing._shrink.search import Shrinker
from tflite_testing._shrink.trial import FailingCandidate, FailureSignature, InterestingnessTest, source_of

_MOST_WORDS = 6
# They stand around a quantized op, whichever is at fault.
_WRAPPERS = ("QUANTIZE", "DEQUANTIZE")


def name_of(session: Session, failure: FailingCandidate, device: Device) -> str:
    """A known fault's name, or else one that is made of where and how it fails, and of its error or its ops."""
    symptom, graph = failure.symptom, failure.candidate
    sighting = Sighting(symptom.kind, device.name, symptom.error, symptom.is_crash, symptom.findings)
    assert isinstance(graph, GraphCandidate)
    assert failure.graph is not None
    # Without its last op it passes, so a pattern that ends before that is not the cause, unless an error names it.
    source, inner = source_of(graph, failure.graph), [node.name_at(n) for n, node in enumerate(graph.nodes)]
    last = inner if sighting.symptom == "convert" else source.options.output_layer
    known = session.worker().call(_faults_in_source, source.loaded, sighting, last)
    if failure.model:
        known += bugs_in(sighting, _suspects(failure, FileConditions(failure.model), len(graph.nodes)))
    if not known and sighting.symptom == "mismatch" and device.name in (BUILTIN, XNNPACK):
        read = {key for node in graph.nodes for key in node.inputs}
        is_in_float = failure.symptom.kind == "wiring"  # Then the last op's own lost digits count too.
        known = slight_bugs_of([node.op for node in graph.nodes if is_in_float or read.intersection(node.results)])
    if known:
        return min(known, key=list(KNOWN_BUGS).index)
    where = (
        "" if device.name == BUILTIN else device.name if device.name in DEVICES or not device.on_host else "delegate"
    )
    quantization = failure.conversion and failure.conversion.quantization
    words = [where, quantization or "", sighting.symptom, *_particulars(failure, graph, sighting, bool(where))]
    return re.sub(r"[^\w]+", "-", " ".join(words).strip().lower())


def _faults_in_source(*arguments: Any) -> list[str]:
    from tflite_testing._frameworks.tensorflow.bug_patterns import bugs_in_source

    return bugs_in_source(*arguments)


def _suspects(failure: FailingCandidate, terms: FileConditions, op_count: int) -> list[FileCondition]:
    """One op of the source may be several in the file."""
    if failure.check and (fault := failure.check.audit_failure) and fault.part == "kernel":
        return terms.results([fault.op])
    named = [op for op in terms.ops if op_count == 1 or f"({op.code.name}) failed" in failure.symptom.error]
    return terms.last_results() + terms.results(named)


def _particulars(
    failure: FailingCandidate, graph: GraphCandidate, sighting: Sighting, is_in_kernels: bool
) -> list[str]:
    if sighting.symptom in ("convert", "run") and not sighting.is_crash:
        gist = re.sub(r"\S+\.(cc|h):\d+", "", sighting.error.partition("\n")[0])
        ops = re.findall(r"'tfl?\.(\w+)' op|\(([A-Z][A-Z_\d]+)\) failed", gist)
        words = [word for word in dict.fromkeys(re.findall(r"\w{3,}", gist)) if word in failure.symptom.marks]
        shown = [*dict.fromkeys(["".join(one) for one in ops[:1]] + words)][:_MOST_WORDS]
        if shown:
            return [*shown, f"{zlib.crc32(' '.join(words).encode()) % 2**16:04x}"]
    if failure.symptom.kind in ("kernel", "constant"):
        return sorted(failure.symptom.marks)
    if failure.model and (is_in_kernels or sighting.symptom == "crash"):
        kernels = {op.code.name for op in failure.model.ops(0)}
        return sorted(kernels.difference(_WRAPPERS) or kernels)
    return sorted({node.op for node in graph.nodes})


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


class FuzzWorker:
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

    def _drawn(self, numbers: range) -> Iterator[tuple[int, RandomGraph | None]]:
        try:
            graphs = self._session.worker().call(_draw, self._request.seed, numbers, timeout=CONVERTING_SECONDS)
            yield from zip(numbers, graphs, strict=True)
        except Crash:  # Of TensorFlow itself, which is one way to reject a graph.
            for number in numbers if len(numbers) > 1 else ():
                yield from self._drawn(range(number, number + 1))

    def _fitted(self, graph: RandomGraph) -> RandomGraph:
        graph = graph if all(device.resizes for device in self._request.devices) else graph.at_fixed_shapes()
        return graph.with_calibration() if self._request.conversion.calibrates else graph

    def _outcome(self, number: int, trial: GraphTrial) -> GraphFailure | NoFinding:
        outcomes = []
        for device in self._request.devices:
            if isinstance(outcome := trial.on(self._request.conversion, device), FailingCandidate):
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
            failure = GraphFailure(number, name_of(self._session, first, bench.device), first.candidate.op_count)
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
    ) -> tuple["_QuickBench", FailingCandidate]:
        """The plainest way in which it fails: in float before quantized, and on builtin kernels before a device."""
        ways = ((one, on) for one in (IN_FLOAT, conversion) for on in (BuiltinKernels(device.options), device))
        return next(
            (_QuickBench(self._session, self._folder, on, one), outcome)
            for one, on in ways
            if isinstance(outcome := trial.on(one, on), FailingCandidate)
        )

    def _confirmed(self, bench: "_QuickBench", form: FailingCandidate, name: str) -> FailingCandidate | None:
        """By the whole converter and TensorFlow's own session, and on a device that no earlier graph has spoilt."""
        self._session.worker_for(bench.device).close()
        whole = InterestingnessTest(
            self._session, self._folder, bench.device, bench.conversion, VerdictOptions(), form.symptom
        )
        found = whole.failing(form.candidate)
        return found if found and name_of(self._session, found, bench.device) == name else None

    def _with_reproducer(self, failure: GraphFailure, found: FailingCandidate, device: Device) -> GraphFailure:
        graph = replace(found.candidate, synthetic=frozenset([*found.candidate.inputs, *found.candidate.constants()]))
        with tempfile.TemporaryDirectory() as folder:
            write_reproducer(
                Path(folder), replace(found, candidate=graph), found.check.device if found.check else device, True
            )
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        assert isinstance(graph, RandomGraph)
        shown = tuple(op_names(found)), found.symptom.message, tuple(graph.listing())
        return GraphFailure(failure.number, failure.name, failure.op_count, *shown, files)


@dataclass
class _QuickBench:
    """Without a `symptom`, any failure counts. `latest` is the last trial that failed."""

    session: Session
    folder: Path
    device: Device
    conversion: ConversionOptions
    symptom: FailureSignature | None = None
    latest: GraphTrial | None = None
    _passing: set[Hashable] = field(default_factory=set)

    def failing(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        assert isinstance(candidate, RandomGraph)
        if (key := candidate.identity()) in self._passing:
            return None
        trial = GraphTrial(self.session, self.folder, candidate, *prepare(self.session, [candidate]))
        outcome = trial.on(self.conversion, self.device)
        if isinstance(outcome, FailingCandidate) and outcome.symptom.is_like(self.symptom or outcome.symptom):
            self.latest = trial
            return outcome
        self._passing.add(key)
        return None


def _draw(seed: int, numbers: range) -> Any:
    from tflite_testing._frameworks.tensorflow.random_graphs.op_table import draw_graph

    return [draw_graph(seed, number) for number in numbers]
