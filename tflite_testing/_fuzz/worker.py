"""Generates and checks a batch of random graphs, shrinks those that fail, and names the bug behind each failure."""

import itertools
import os
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import DEVICES
from tflite_testing._frameworks.candidate import ShrinkCandidate
from tflite_testing._frameworks.random_candidate import RandomCandidate
from tflite_testing._fuzz.generators import Generator, TensorFlowGraphs
from tflite_testing._fuzz.trials import IN_FLOAT, GraphTrial, NoFinding
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in, precision_loss_bugs_of
from tflite_testing._known_bugs.known_bug import ModelGraph, ModelNode, ObservedFailure
from tflite_testing._options.conversion import BUILTIN, XNNPACK, ConversionOptions
from tflite_testing._options.table import VerdictOptions
from tflite_testing._run.session import Session
from tflite_testing._shrink.readme import op_names
from tflite_testing._shrink.reproducer import write_reproducer
from tflite_testing._shrink.search import Shrinker
from tflite_testing._shrink.trial import FailingCandidate, FailureSignature, InterestingnessTest

# TensorFlow caches a kernel for each op that it has run, so the session's workers are replaced after this many batches.
_BATCHES_PER_SESSION = 50
# If a graph has different outcomes on different devices, the earliest of these counts.
_PRECEDENCE: tuple[NoFinding, ...] = ("rejected", "flex", "ill_conditioned", "sound", "refused")
_MAX_WORDS_IN_NAME = 6
# These ops surround every quantized op, so they are left out of a bug's name.
_WRAPPERS = ("QUANTIZE", "DEQUANTIZE")


@dataclass(frozen=True)
class FuzzRequest:
    """The options of a run of `fuzz`. `graphs` is the number of graphs to check."""

    generator: Generator
    graphs: int
    seed: int
    conversion: ConversionOptions
    devices: tuple[Device, ...]
    verbose: bool = False


@dataclass(frozen=True)
class GraphBatch:
    """The numbers of the graphs to check, and the op count of each bug's smallest example so far, by the bug's name."""

    numbers: range
    smallest_op_counts: Mapping[str, int]


@dataclass(frozen=True)
class GraphFailure:
    """A graph that failed, with the `name` of its bug and its op count after shrinking.

    The remaining fields describe a reproducer. They are empty if the bug has one that is as small already, or if the
    failure did not reproduce.
    """

    number: int
    name: str
    op_count: int
    ops: tuple[str, ...] = ()
    message: str = ""
    listing: tuple[str, ...] = ()
    files: dict[str, bytes] | None = None


@dataclass
class BatchResult:
    """A batch's failures, how many of its other graphs had each outcome, and the builtin ops that ran."""

    counts: Counter[str] = field(default_factory=Counter)
    kernels: set[str] = field(default_factory=set)
    failures: list[GraphFailure] = field(default_factory=list)


class FuzzWorker:
    """Checks batches of graphs in one job's process, with a session of workers of its own."""

    def __init__(self, request: FuzzRequest) -> None:
        os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
        self._request, self._folder = request, Path(tempfile.mkdtemp())
        self._generator = request.generator
        self._session = Session(
            share_tensorflow=isinstance(self._generator, TensorFlowGraphs), echo_logs=request.verbose
        )
        self._smallest_op_counts: dict[str, int] = {}
        self._batches = 0

    def check_batch(self, batch: GraphBatch) -> BatchResult:
        """Generates and checks the graphs of a batch, and shrinks and names each failure."""
        self._batches += 1
        if self._batches % _BATCHES_PER_SESSION == 0:
            self._session.__exit__()
        for name, count in batch.smallest_op_counts.items():
            self._smallest_op_counts[name] = min(count, self._smallest_op_counts.get(name, count))
        graphs = {number: self._adapted(graph) for number, graph in self._generate(batch.numbers) if graph}
        result = BatchResult(Counter(rejected=len(batch.numbers) - len(graphs)))
        all_prepared = self._generator.prepare(self._session, [*graphs.values()])
        for (number, graph), prepared in zip(graphs.items(), all_prepared, strict=True):
            trial = GraphTrial(self._session, self._folder, self._generator, graph, prepared)
            if isinstance(outcome := self._check_graph(number, trial), GraphFailure):
                result.failures.append(outcome)
            else:
                result.counts[outcome] += 1
            result.kernels |= trial.kernels
        return result

    def _generate(self, numbers: range) -> Iterator[tuple[int, RandomCandidate | None]]:
        """Yields each number with its graph. A graph that crashes its framework is left out, and counts as rejected."""
        try:
            yield from zip(numbers, self._generator.draw(self._session, self._request.seed, numbers), strict=True)
        except Crash:
            if len(numbers) > 1:
                for number in numbers:
                    yield from self._generate(range(number, number + 1))

    def _adapted(self, graph: RandomCandidate) -> RandomCandidate:
        """Returns the graph with static shapes if a device needs them, and with calibration samples if needed."""
        graph = graph if all(device.resizes for device in self._request.devices) else graph.at_fixed_shapes()
        return graph.with_calibration() if self._request.conversion.calibrates else graph

    def _check_graph(self, number: int, trial: GraphTrial) -> GraphFailure | NoFinding:
        outcomes = []
        for device in self._request.devices:
            if isinstance(outcome := trial.check(self._request.conversion, device), FailingCandidate):
                return self._shrink_and_name(number, trial, device)
            outcomes.append(outcome)
        return min(outcomes, key=_PRECEDENCE.index)

    def _shrink_and_name(self, number: int, trial: GraphTrial, device: Device) -> GraphFailure | NoFinding:
        """Shrinks a failing graph and names its bug. Adds a reproducer if this is the bug's smallest example so far."""
        test, outcome = self._simplest_failure(trial, self._request.conversion, device)
        # Any failure counts here, so that a wrong shape is found in place of the error that it causes in a later op.
        if Shrinker(test, outcome).fewest_ops() is not outcome:
            assert test.last_failing is not None
            test, outcome = self._simplest_failure(test.last_failing, test.conversion, test.device)
        try:
            failure = GraphFailure(
                number, _bug_name(self._session, self._generator, outcome, test.device), outcome.candidate.op_count
            )
        except RequestError:  # TensorFlow ran the ops one by one, but rejects them as a graph.
            return "rejected"
        if failure.op_count >= self._smallest_op_counts.get(failure.name, failure.op_count + 1):
            return failure
        fully_shrunk = Shrinker(replace(test, target=outcome.failure), outcome).run()
        for example in (fully_shrunk, outcome):
            if confirmed := self._confirm(test, example, failure.name):
                self._smallest_op_counts[failure.name] = failure.op_count
                return self._with_reproducer(failure, confirmed, test.device)
        # Only --verbose shows what a worker prints.
        print(f"Graph {number} failed as {failure.name}, but that did not reproduce: {outcome.failure.message}")
        return failure

    def _simplest_failure(
        self, trial: GraphTrial, conversion: ConversionOptions, device: Device
    ) -> tuple["_QuickTest", FailingCandidate]:
        """Returns the simplest setup in which the graph fails, as an interestingness test, and the failure there.

        Float comes before quantized, and builtin kernels before `device`, so a bug is attributed to a quantization or
        to a device only if the graph passes without it.
        """
        setups = itertools.product((IN_FLOAT, conversion), (BuiltinKernels(device.options), device))
        return next(
            (_QuickTest(self._session, self._folder, self._generator, kernels, options), outcome)
            for options, kernels in setups
            if isinstance(outcome := trial.check(options, kernels), FailingCandidate)
        )

    def _confirm(self, test: "_QuickTest", example: FailingCandidate, name: str) -> FailingCandidate | None:
        """Tests the example again without shortcuts, and returns the failure if it still gets the same bug name.

        This uses the ordinary converter, the whole source, and a new worker that no earlier graph has corrupted.
        """
        self._session.worker_for(test.device).close()
        full_test = InterestingnessTest(
            self._session, self._folder, test.device, test.conversion, VerdictOptions(), example.failure
        )
        outcome = full_test.try_candidate(example.candidate)
        return outcome if outcome and _bug_name(self._session, self._generator, outcome, test.device) == name else None

    def _with_reproducer(self, failure: GraphFailure, outcome: FailingCandidate, device: Device) -> GraphFailure:
        candidate = outcome.candidate
        graph = replace(candidate, synthetic=frozenset([*candidate.inputs, *candidate.constants()]))
        device = outcome.check.device if outcome.check else device
        with tempfile.TemporaryDirectory() as folder:
            write_reproducer(Path(folder), replace(outcome, candidate=graph), device, is_final=True)
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        assert isinstance(graph, RandomCandidate)
        ops, listing = tuple(op_names(outcome)), tuple(graph.listing())
        return replace(failure, ops=ops, message=outcome.failure.message, listing=listing, files=files)


@dataclass
class _QuickTest:
    """A fast interestingness test for random graphs. Without a `target`, any failure is interesting."""

    session: Session
    folder: Path
    generator: Generator
    device: Device
    conversion: ConversionOptions
    target: FailureSignature | None = None
    last_failing: GraphTrial | None = None
    _uninteresting: set[Hashable] = field(default_factory=set)

    def try_candidate(self, candidate: ShrinkCandidate) -> FailingCandidate | None:
        assert isinstance(candidate, RandomCandidate)
        if (key := candidate.identity()) in self._uninteresting:
            return None
        trial = GraphTrial(
            self.session, self.folder, self.generator, candidate, *self.generator.prepare(self.session, [candidate])
        )
        outcome = trial.check(self.conversion, self.device)
        if isinstance(outcome, FailingCandidate) and outcome.failure.is_like(self.target or outcome.failure):
            self.last_failing = trial
            return outcome
        self._uninteresting.add(key)
        return None


def _bug_name(session: Session, generator: Generator, outcome: FailingCandidate, device: Device) -> str:
    """Returns the name of the known bug that a shrunk graph matches, or else builds a name such as gpu-mismatch-add.

    A new name says where and how the graph fails, and ends with words of its error or with its ops. Users list these
    names in --known_faults, so the same failure must keep the same name.
    """
    failure, graph = outcome.failure, outcome.candidate
    sighting = ObservedFailure(
        failure.kind, device.name, failure.error, failure.is_crash, failure.findings, generator.converter
    )
    assert isinstance(graph, RandomCandidate)
    known = generator.known_bugs(session, outcome, sighting)
    if outcome.model:
        known += bugs_in(sighting, _suspects(outcome, ModelGraph(outcome.model), len(graph.nodes)))
    if not known and sighting.symptom == "mismatch" and device.name in (BUILTIN, XNNPACK):
        read = {key for node in graph.nodes for key in node.inputs}
        is_in_float = failure.kind == "wiring"  # Then a loss of precision in the last op counts too.
        known = precision_loss_bugs_of(
            [node.op for node in graph.nodes if is_in_float or read.intersection(node.results)]
        )
    if known:
        return min(known, key=list(KNOWN_BUGS).index)
    if device.name == BUILTIN:
        where = ""
    else:
        where = device.name if device.name in DEVICES or not device.on_host else "delegate"
    quantization = outcome.conversion and outcome.conversion.quantization
    words = [where, quantization or "", sighting.symptom, *_distinguishing_words(outcome, graph, sighting, bool(where))]
    return re.sub(r"[^\w]+", "-", " ".join(words).strip().lower())


def _suspects(outcome: FailingCandidate, conditions: ModelGraph, source_op_count: int) -> list[ModelNode]:
    """Returns the op outputs in the converted model at which to look for a known bug's pattern."""
    if outcome.check and (audited := outcome.check.audit_failure) and audited.part == "kernel":
        return conditions.results([audited.op])
    # A single op of the source may have become several, and then each of them is a suspect.
    ops = [op for op in conditions.ops if source_op_count == 1 or f"({op.code.name}) failed" in outcome.failure.error]
    return conditions.last_results() + conditions.results(ops)


def _distinguishing_words(
    outcome: FailingCandidate, graph: RandomCandidate, sighting: ObservedFailure, is_on_device: bool
) -> list[str]:
    """Returns the end of a new bug's name: the first words of its error with a hash of them all, or else its ops."""
    if sighting.symptom in ("convert", "run") and not sighting.is_crash:
        first_line = re.sub(r"\S+\.(cc|h):\d+", "", sighting.error.partition("\n")[0])
        ops = ["".join(groups) for groups in re.findall(r"'tfl?\.(\w+)' op|\(([A-Z][A-Z_\d]+)\) failed", first_line)]
        words = [word for word in dict.fromkeys(re.findall(r"\w{3,}", first_line)) if word in outcome.failure.tokens]
        if shown := [*dict.fromkeys(ops[:1] + words)][:_MAX_WORDS_IN_NAME]:
            return [*shown, f"{zlib.crc32(' '.join(words).encode()) % 2**16:04x}"]
    if outcome.failure.kind in ("kernel", "constant"):
        return sorted(outcome.failure.tokens)
    if outcome.model and (is_on_device or sighting.symptom == "crash"):
        kernels = {op.code.name for op in outcome.model.ops(0)}
        return sorted(kernels.difference(_WRAPPERS) or kernels)
    return sorted({node.op for node in graph.nodes})
