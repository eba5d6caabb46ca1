"""Runs every check on one file after another, against one recording of the source."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tflite_testing._audit.omissions import omit_on_error
from tflite_testing._compare.thresholds import NOISE_ALLOWANCE, PERTURBATION
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._llm import conversion
from tflite_testing._llm.checkpoint import TIMEOUT, Checkpoint
from tflite_testing._llm.checks import audit
from tflite_testing._llm.checks.chat import ChatCheck, ChatResult, Generate, SourceChat, engine_python
from tflite_testing._llm.checks.gates import QualityBaseline, limit_findings
from tflite_testing._llm.checks.graph import Decoder, Graphs, TokenCall, find_decoders
from tflite_testing._llm.checks.locate import locate
from tflite_testing._llm.checks.logits import Quality, StepResult, compare_logits, greedy_answer, open_rollout
from tflite_testing._llm.checks.plan import TokenSequence, plan_sequences
from tflite_testing._llm.checks.text import DEFAULT_TEXT, SampleText
from tflite_testing._llm.options import ExportOptions, LanguageModelOptions
from tflite_testing._tflite import bundle
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

T = TypeVar("T")

_MIN_TOKENS = 32  # The figures of a shorter text would be chance.
_MIN_OWN_WEIGHTS = 0.1  # A converter may fold other constants into weights, but not into nearly all of them.
# The engine's kernels round differently, so it may pick a token whose logit trails by this many times the typical error
# against the source. Much of that error comes from the weights, which both share, so the lead also has a fixed limit.
_TIE_FACTOR, _MAX_TIE = 4, 2.0
_MAX_SLACK = 10  # The source's own round-off adds at most this many tolerances, or it could hide any bug.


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
class _Subject:
    """A file under test, with the sequences for it and the files that hold the source's logits for those."""

    path: Path
    graphs: Graphs
    decoders: list[Decoder]
    sequences: list[TokenSequence]
    expected: list[Path]
    result: FileResult


class LanguageTest:
    """Tests files against one checkpoint. `folder` is for temporary files."""

    def __init__(
        self, checkpoint: Checkpoint, options: LanguageModelOptions, text: SampleText, folder: Path, echo_logs: bool
    ) -> None:
        self._checkpoint, self._options, self._folder, self._echo_logs = checkpoint, options, folder, echo_logs
        self._facts, self._text = checkpoint.facts, text
        (self._tokens,) = checkpoint.call("encode", [text.content])
        self.is_text_extended = len(self._tokens) < _MIN_TOKENS
        if self.is_text_extended:
            (self._tokens,) = checkpoint.call("encode", [f"{text.content}\n{DEFAULT_TEXT}"])
        self._chat = SourceChat.record(checkpoint, text)
        self._logits: dict[tuple[Any, ...], Path] = {}

    @property
    def digest(self) -> str:
        """Identifies the tokens on which quality is measured."""
        return hashlib.sha256(str(self._tokens[: self._options.quality.steps + 1]).encode()).hexdigest()[:16]

    def check(self, result: FileResult, path: Path, baseline: QualityBaseline | None) -> None:
        """Runs every check on a file, and fills in its `result`."""
        graphs = Graphs.read(path)
        decoders, result.size = find_decoders(graphs), path.stat().st_size
        is_quantized, decode = any(map(is_rounded, graphs.models)), decoders[0].decode
        size = (graphs.main.signatures()[decode.key].outputs[decode.logits or ""].shape or (0,))[-1]
        if size != self._facts.vocabulary:
            fact = Fact("other_vocabulary", size=size, expected=self._facts.vocabulary)
            return result.findings.append(Finding("mismatch", "bind", fact))
        subject = self._prepare(path, graphs, decoders, result)
        try:
            if is_quantized and self._options.audit and not self._has_own_weights(subject):
                return None
            if is_quantized:
                self._audit(subject)
            self._check_file(subject, is_quantized)
        except ModelError as error:
            result.findings.append(Finding(error.kind, "run", error.message))
        except Crash as crash:
            result.findings.append(Finding("run", "run", f"LiteRT {crash} while it ran the model."))
        if result.quality:
            result.findings += limit_findings(result.quality, self._options.quality)
            result.findings += baseline.findings(result.label, result.quality, self.digest) if baseline else ()
        return None

    def _prepare(self, path: Path, graphs: Graphs, decoders: list[Decoder], result: FileResult) -> _Subject:
        """Plans the calls, and records the source's logits for any sequence that no earlier file has had."""
        facts, expected = self._facts, []
        start = [] if facts.start_token is None else [facts.start_token]
        sequences = plan_sequences(decoders, self._tokens, start, self._options.quality.steps, facts.max_positions)
        for sequence in sequences:
            positions = [call.start for call in sequence.steps]
            if (key := (sequence.tokens, *positions)) not in self._logits:
                self._logits[key] = self._folder / f"logits_{len(self._logits)}.npy"
                self._checkpoint.call(
                    "save_logits", list(sequence.tokens[: positions[-1] + 1]), positions, self._logits[key]
                )
            expected.append(self._logits[key])
        self._checkpoint.release()
        called = {call.signature.key for sequence in sequences for call in sequence.calls}
        if others := [key for key in graphs.main.entries if key not in called]:
            result.notes.append(Fact("signatures_not_run", keys=others))
        if (facts.max_positions or np.inf) < (length := decoders[-1].decode.cache_length):
            result.notes.append(Fact("cache_past_positions", cache_length=length, positions=facts.max_positions))
        return _Subject(path, graphs, decoders, sequences, expected, result)

    def _in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        with Worker(echo_logs=self._echo_logs) as worker:
            return worker.call(function, *arguments, timeout=TIMEOUT)

    def _has_own_weights(self, subject: _Subject) -> bool:
        """Returns False, and adds a finding, if hardly any of the file's weights are those of the checkpoint."""
        own = count = 0
        with contextlib.suppress(Unauditable):
            own, count = self._in_worker(audit.count_own_weights, subject.graphs, self._checkpoint.folder)
        if own < _MIN_OWN_WEIGHTS * count:
            fact = Fact("other_checkpoint", own=own, count=count, checkpoint=str(self._checkpoint.folder))
            subject.result.findings.append(Finding("mismatch", "audit", fact))
        return own >= _MIN_OWN_WEIGHTS * count

    def _check_file(self, subject: _Subject, is_quantized: bool) -> None:
        """Runs the file itself, for its quality, for the rule for floats if that applies, and beside the engine."""
        result, rollout = subject.result, WorkerObject(open_rollout, (subject.graphs, self._facts.pad_token))
        with Worker(echo_logs=self._echo_logs) as worker:
            steps = worker.call(compare_logits, rollout, subject.sequences, subject.expected, timeout=TIMEOUT)
            result.quality = Quality.of(steps)
            if not is_quantized and not _are_within_tolerance(steps):
                worker.close()
                if not self._has_own_weights(subject):
                    return
            if not is_quantized:
                self._judge_float(subject, subject.graphs, steps)
            elif call := next((step.call for step in steps if not np.isfinite(step.error)), None):
                result.findings.append(Finding("mismatch", "compare", Fact("nonfinite_logits", step=_position(call))))
            if not bundle.is_bundle(subject.path):
                return result.notes.append(Fact("no_bundle"))
            typical = float(np.sqrt(np.mean([step.lead_error**2 for step in steps])))
            margin = max(min(_TIE_FACTOR * typical, _MAX_TIE), *(step.tolerance for step in steps))
            suppressed, decoder = self._facts.suppressed_tokens, subject.decoders[-1]

            def generate(prompt: list[int], length: int, stops: frozenset[int]) -> list[list[int]]:
                return worker.call(greedy_answer, rollout, decoder, prompt, length, stops, suppressed, margin)

            self._check_bundle(subject, generate)
        return None

    def _judge_float(self, subject: _Subject, graphs: Graphs, steps: list[StepResult]) -> None:
        """Applies the rule for floats to the steps of a float graph, and adds a check or a located finding."""
        result, steps = subject.result, self._with_sensitivity(subject, steps)
        wrong = [step for step in steps if not step.error <= step.tolerance]
        if not wrong:
            self._checkpoint.release()
            worst = max(steps, key=lambda step: step.error / (step.tolerance or 1))
            keys = list(dict.fromkeys(call.signature.key for part in subject.sequences for call in part.calls))
            fact = Fact(
                "logits_are_right",
                in_float=graphs is not subject.graphs,
                steps=len(steps),
                signatures=keys,
                positions=max(step.call.start for step in steps) + 1,
                error=worst.error,
                tolerance=worst.tolerance,
            )
            return result.checks.append(fact)
        first = wrong[0]
        # The clearest step shows the cause best. A small error may pass through several layers before it counts.
        worst = max((step for step in wrong if step.sequence == first.sequence), key=lambda step: step.error)
        sequence, cause = subject.sequences[worst.sequence], None
        tokens, calls = list(sequence.tokens[: worst.call.start + 1]), list(sequence.calls)
        trace = self._checkpoint.call("trace", tokens)
        self._checkpoint.release()
        with omit_on_error("the cause", []):
            arguments = tokens, calls[: calls.index(worst.call) + 1], *trace
            cause = self._in_worker(locate, graphs, self._facts.pad_token, *arguments)
        fact = Fact(
            "wrong_logits",
            in_float=graphs is not subject.graphs,
            wrong=len(wrong),
            steps=len(steps),
            first=_position(first.call),
            after=next(
                (call.signature.key for call in reversed(calls[: calls.index(first.call)]) if not call.is_step), None
            ),
            error=first.error,
            tolerance=first.tolerance,
            cause=cause,
        )
        return result.findings.append(Finding("mismatch", "compare", fact))

    def _with_sensitivity(self, subject: _Subject, steps: list[StepResult]) -> list[StepResult]:
        """Returns the steps with tolerances that allow for the source's own round-off, in sequences that need it."""
        for index in sorted({step.sequence for step in steps if not step.error <= step.tolerance}):
            sequence = subject.sequences[index]
            positions = [call.start for call in sequence.steps]
            tokens = list(sequence.tokens[: positions[-1] + 1])
            changes = iter(self._checkpoint.call("sensitivity", tokens, positions, PERTURBATION).tolist())
            steps = [
                replace(
                    step, tolerance=step.tolerance + min(NOISE_ALLOWANCE * next(changes), _MAX_SLACK * step.tolerance)
                )
                if step.sequence == index
                else step
                for step in steps
            ]
        return steps

    def _audit(self, subject: _Subject) -> None:
        """Audits a quantized file: its constants, its graph structure, and its kernels."""
        result, omissions = subject.result, list[Fact]()
        if not self._options.audit:
            return result.notes.append(Fact("graph_not_audited"))
        try:
            self._audit_graph(subject)
        except (Unauditable, ConversionFailed) as reason:
            fact = Fact("graph_not_verified", reason=str(reason).partition("\n")[0].rstrip("."))
            result.findings.append(Finding("vacuous", "audit", fact))
        with omit_on_error("the ops", omissions):
            covering = [sequence for sequence in subject.sequences if not sequence.measures_quality]
            count, failures, left_out = self._in_worker(
                audit.audit_kernels, subject.graphs, covering, self._facts.pad_token
            )
            omissions += left_out
            if failures:
                result.findings.append(
                    Finding("mismatch", "audit", Fact("first_of", first=failures[0], count=len(failures)))
                )
            else:
                result.checks.append(Fact("kernels_are_right", count=count))
        result.notes += [Fact("left_out_of_audit", omission=omission) for omission in omissions]
        return None

    def _audit_graph(self, subject: _Subject) -> None:
        """Audits the constants and the graph structure, against the first source of float weights that can decide.

        The checkpoint's own weights need no conversion. But a converter may change weights, as by folding a norm into
        them. So if the constants differ from those, and the graph does not work with them either, that proves nothing.
        """
        result = subject.result
        for reference in self._references(subject):
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                arguments = subject.graphs, reference, self._checkpoint.folder, Path(folder)
                if (constants := self._in_worker(audit.audit_constants, *arguments)) is None:
                    continue
                if constants.unpaired:
                    raise Unauditable(f"the float model has other ops, and lacks {constants.unpaired} of its constants")
                graphs = Graphs(*map(Flatbuffer.read, constants.float_graphs))
                steps: list[StepResult] = []
                if not (reference and constants.failures):
                    rollout = WorkerObject(open_rollout, (graphs, self._facts.pad_token))
                    steps = self._in_worker(compare_logits, rollout, subject.sequences, subject.expected)
                if not constants.failures:
                    result.checks.append(Fact("weights_are_right", count=constants.count, worst=constants.worst))
                    return self._judge_float(subject, graphs, steps)
                if reference or _are_within_tolerance(steps):
                    first = constants.failures[0].statement()
                    fact = Fact("first_of", first=first, count=len(constants.failures))
                    return result.findings.append(Finding("mismatch", "audit", fact))
        return None

    def _references(self, subject: _Subject) -> Iterator[Graphs | None]:
        """Yields the float models to audit against, where None stands for the checkpoint's own weights."""
        if self._options.reference_tflite_model:
            yield Graphs.read(self._options.reference_tflite_model)
            return
        yield None
        decoder = subject.decoders[0]
        options = ExportOptions(tuple(prefill.length for prefill in decoder.prefills), decoder.decode.cache_length)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield Graphs.read(conversion.export(self._checkpoint, options, Path(folder)))

    def _check_bundle(self, subject: _Subject, generate: Generate) -> None:
        """Checks the bundle in the engine. If its settings fail, tries those that `convert` would give it."""

        def run(path: Path) -> ChatResult:
            python = engine_python(self._options.checkpoint.framework_runtimes)
            with Worker(python=python, echo_logs=self._echo_logs) as worker:
                return ChatCheck(worker, path, self._chat, subject.decoders[-1], generate).run()

        result, chat = subject.result, run(subject.path)
        result.findings += chat.findings
        if not chat.findings:
            has_template = self._facts.chat_template is not None
            result.checks.append(
                Fact("bundle_works", texts=chat.texts, prompts=chat.prompts, has_template=has_template)
            )
            result.checks.append(Fact("answers_are_right", count=len(chat.answers), example=chat.answers[0]))
        elif chat.in_settings and bundle.Bundle(subject.path).settings:
            conversion.repair(self._checkpoint, subject.path, repaired := self._folder / f"repaired{bundle.SUFFIX}")
            self._checkpoint.release()
            if not run(repaired).findings:
                result.workaround = Fact(
                    "repair_settings", checkpoint=str(self._checkpoint.folder), path=str(subject.path)
                )
            repaired.unlink()


def _are_within_tolerance(steps: list[StepResult]) -> bool:
    return all(step.error <= step.tolerance for step in steps)


def _position(call: TokenCall) -> Fact:
    return Fact("at_position", position=call.start, signature=call.signature.key)
