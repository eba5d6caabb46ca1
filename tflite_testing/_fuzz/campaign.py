"""Runs `fuzz` from start to end: hands batches of random graphs to the jobs, and prints the progress and a summary."""

import textwrap
import time
from collections.abc import Iterator, Sequence

from tflite_testing._core.errors import Crash
from tflite_testing._core.prose import counted
from tflite_testing._fuzz.findings_index import OUTCOMES, FindingsIndex, FoundBug
from tflite_testing._fuzz.worker import FuzzRequest, FuzzWorker, GraphBatch
from tflite_testing._options.table import LONGEST_WAIT
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.pool import Workers, run_in_order

# A batch shares one call of the converter. A larger batch saves little more time, and more often fails to convert and
# has to be split. Batches are the same with any number of jobs or shards.
_GRAPHS_PER_BATCH = 16
_SECONDS_BETWEEN_LINES = 10


def run_campaign(request: FuzzRequest, index: FindingsIndex, jobs: int, shard: int = 0, shards: int = 1) -> None:
    """Checks this shard's random graphs on `jobs` workers, and adds the results to `index`.

    If it is interrupted, the index's folder still holds everything found so far.
    """

    def numbers(start: int) -> range:
        return range(start, min(start + _GRAPHS_PER_BATCH, request.graphs))

    starts = range(0, request.graphs, _GRAPHS_PER_BATCH)[shard::shards]
    total = _GRAPHS_PER_BATCH * (len(starts) - 1) + len(numbers(starts[-1])) if starts else 0
    batches = (GraphBatch(numbers(start), index.smallest_op_counts()) for start in starts)
    is_finished, shown_at = False, time.monotonic()
    try:
        with Workers(echo_logs=request.verbose) as workers:
            fuzz_worker = WorkerObject(FuzzWorker, (request,))
            for _, result in run_in_order(
                workers.pool(jobs), FuzzWorker.check_batch, batches, _raise_on_crash, LONGEST_WAIT, fuzz_worker
            ):
                first_seen = index.add(result)
                is_progress_due = time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES
                if first_seen or is_progress_due:
                    index.save(is_finished=False)
                for bug in first_seen:
                    print(f"Graph {bug.example.number:,}: {_label(bug)} {bug.example.name}", flush=True)
                if is_progress_due:
                    print(f"{index.counts.total():,} of {total:,} graphs: {_tally(index)}.", flush=True)
                    shown_at = time.monotonic()
        is_finished = True
    finally:
        index.save(is_finished)


def _raise_on_crash(_: GraphBatch, crash: Crash) -> Sequence[GraphBatch]:
    raise RuntimeError(f"A fuzz job {crash}. That should not happen, since a job runs native code only in its workers.")


def summary(index: FindingsIndex) -> Iterator[str]:
    """Yields the lines that end a run: how many graphs had each outcome, which ops ran, and the bugs found."""
    graphs = counted(index.counts.total(), "graph")
    counts = ", ".join(f"{index.counts[name]:,} {words}" for name, words in OUTCOMES.items() if index.counts[name])
    counts = counts.format(framework=index.framework)
    yield f"\n{graphs}: {counts}." if counts else f"\n{graphs}."
    if index.kernels:
        yield textwrap.fill(
            f"They covered {counted(len(index.kernels), 'builtin op')}: {', '.join(sorted(index.kernels))}.",
            120,
            subsequent_indent="  ",
        )
    if index.findings:
        yield f"\n{_tally(index)}. Each has a reproducer in {index.folder}."
    for bug in sorted(index.findings.values(), key=lambda bug: (bug.known is None, -bug.count)):
        yield f"{_label(bug):5} {bug.example.name} ({counted(bug.count, 'graph')}): {bug.title}"
        if bug.known is None:
            yield textwrap.indent("\n".join(bug.example.message.splitlines()[:2]), " " * 8)


def _label(bug: FoundBug) -> str:
    return "NEW" if bug.known is None else "known"


def _tally(index: FindingsIndex) -> str:
    return f"{counted(len(index.findings), 'bug')}, {len(index.unknown()):,} of them new"
