"""A run of random graphs from start to end: it shares batches among jobs, and shows how that goes."""

import textwrap
import time
from collections.abc import Iterator, Sequence

from tflite_testing._core.errors import Crash
from tflite_testing._core.prose import counted
from tflite_testing._fuzz.findings_index import OUTCOMES, FindingsIndex, FoundFault
from tflite_testing._fuzz.worker import FuzzRequest, FuzzWorker, GraphBatch
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.pool import Workers, run_in_order

# A larger one saves little more, and is halved more often. A batch is the same with any number of jobs or shards.
_BATCH_GRAPHS = 16
_SECONDS_BETWEEN_LINES = 10


def run_campaign(request: FuzzRequest, ledger: FindingsIndex, jobs: int, shard: int = 0, shards: int = 1) -> None:
    """When it is stopped, the ledger's folder holds all that it has found."""
    starts = range(0, request.graphs, _BATCH_GRAPHS)[shard::shards]
    total = sum(min(_BATCH_GRAPHS, request.graphs - start) for start in starts[-1:]) + _BATCH_GRAPHS * len(starts[:-1])
    batches = (
        GraphBatch(range(start, min(start + _BATCH_GRAPHS, request.graphs)), ledger.smallest()) for start in starts
    )
    is_finished, shown = False, time.monotonic()
    try:
        with Workers(echo_logs=request.verbose) as workers:
            examiner = WorkerObject(FuzzWorker, (request,))
            for _, examined in run_in_order(
                workers.pool(jobs), FuzzWorker.examine, batches, _reraise, LONGEST_WAIT, examiner
            ):
                news, is_due = ledger.add(examined), time.monotonic() - shown >= _SECONDS_BETWEEN_LINES
                if news or is_due:
                    ledger.save(is_finished=False)
                for finding in news:
                    print(f"Graph {finding.example.number:,}: {_mark(finding)} {finding.example.name}", flush=True)
                if is_due:
                    print(f"{ledger.counts.total():,} of {total:,} graphs: {_tally(ledger)}.", flush=True)
                    shown = time.monotonic()
        is_finished = True
    finally:
        ledger.save(is_finished)


def _reraise(_: GraphBatch, crash: Crash) -> Sequence[GraphBatch]:
    raise RuntimeError(f"A job {crash}, though it leaves all native code to workers of its own.")


def summary(ledger: FindingsIndex) -> Iterator[str]:
    counts = ", ".join(f"{ledger.counts[name]:,} {words}" for name, words in OUTCOMES.items() if ledger.counts[name])
    yield f"\n{counted(ledger.counts.total(), 'graph')}{': ' * bool(counts)}{counts}."
    if ledger.kernels:
        yield textwrap.fill(
            f"They reached {counted(len(ledger.kernels), 'builtin op')}: {', '.join(sorted(ledger.kernels))}.",
            120,
            subsequent_indent="  ",
        )
    if ledger.findings:
        yield f"\n{_tally(ledger).capitalize()}. Each has a reproducer in {ledger.folder}."
    for finding in sorted(ledger.findings.values(), key=lambda one: (one.known is None, -one.count)):
        yield f"{_mark(finding):5} {finding.example.name} ({counted(finding.count, 'graph')}): {finding.title}"
        if finding.known is None:
            yield textwrap.indent("\n".join(finding.example.message.splitlines()[:2]), " " * 8)


def _mark(finding: FoundFault) -> str:
    return "NEW" if finding.known is None else "known"


def _tally(ledger: FindingsIndex) -> str:
    return f"{counted(len(ledger.findings), 'fault')}, {len(ledger.unknown()):,} of them new"
