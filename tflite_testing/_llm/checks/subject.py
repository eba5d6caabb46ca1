"""One file under test, with what every check needs to know about it, and its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._llm.checkpoint import TIMEOUT, Checkpoint
from tflite_testing._llm.checks.graph import Decoder, Graphs
from tflite_testing._llm.checks.logits import Quality, StepResult, compare_logits, open_rollout
from tflite_testing._llm.checks.plan import TokenSequence
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

T = TypeVar("T")


@dataclass
class FileResult:
    """The result for one file. `checks` says what passed, and `notes` what else the user should know."""

    label: str
    size: int = 0
    quality: Quality | None = None
    checks: list[Fact] = field(default_factory=list)
    notes: list[Statement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    workaround: Fact | None = None


@dataclass(frozen=True)
class TestedFile:
    """A file under test. `expected` has, for each of the `sequences`, a file with the source's logits."""

    path: Path
    graphs: Graphs
    decoders: list[Decoder]
    checkpoint: Checkpoint
    sequences: list[TokenSequence]
    expected: list[Path]
    result: FileResult
    echo_logs: bool

    @property
    def pad_token(self) -> int:
        return self.checkpoint.facts.pad_token

    def in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function in a worker of its own, whose memory is free again afterwards."""
        with Worker(echo_logs=self.echo_logs) as worker:
            return worker.call(function, *arguments, timeout=TIMEOUT)

    def steps_of(self, graphs: Graphs) -> list[StepResult]:
        """Runs the sequences on a graph with the file's signatures, and compares its logits with the source's."""
        rollout = WorkerObject(open_rollout, (graphs, self.pad_token))
        return self.in_worker(compare_logits, rollout, self.sequences, self.expected)
