"""Runs every check on one file after another, against one recording of the source."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._llm import conversion
from tflite_testing._llm.checkpoint import TIMEOUT, Checkpoint
from tflite_testing._llm.checks.audit import audit, has_own_weights
from tflite_testing._llm.checks.chat import ChatCheck, ChatResult, Generate, SourceChat, engine_python
from tflite_testing._llm.checks.float_rule import judge_float
from tflite_testing._llm.checks.gates import QualityBaseline, limit_findings
from tflite_testing._llm.checks.graph import Decoder, Graphs, find_decoders
from tflite_testing._llm.checks.logits import Quality, compare_logits, greedy_answer, open_rollout, tie_margin
from tflite_testing._llm.checks.plan import plan_sequences
from tflite_testing._llm.checks.subject import FileResult, TestedFile
from tflite_testing._llm.checks.text import DEFAULT_TEXT, SampleText
from tflite_testing._llm.options import LanguageModelOptions
from tflite_testing._tflite import bundle
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

_MIN_TOKENS = 32  # The figures of a shorter text would be chance.


class LanguageTest:
    """Tests files against one checkpoint. `folder` is for temporary files."""

    def __init__(
        self, checkpoint: Checkpoint, options: LanguageModelOptions, text: SampleText, folder: Path, echo_logs: bool
    ) -> None:
        self._checkpoint, self._options, self._folder, self._echo_logs = checkpoint, options, folder, echo_logs
        self._facts = checkpoint.facts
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
            result.findings.append(Finding("mismatch", "bind", fact))
            return
        file = self._prepare(path, graphs, decoders, result)
        if is_quantized and self._options.audit:
            if not has_own_weights(file):
                return
            audit(file, self._options.reference_tflite_model)
        elif is_quantized:
            result.notes.append(Fact("graph_not_audited"))
        try:
            self._run(file, is_quantized)
        except ModelError as error:
            result.findings.append(Finding(error.kind, "run", error.message))
        except Crash as crash:
            result.findings.append(Finding("run", "run", f"LiteRT {crash} while it ran the model."))
        # The quality of a wrong graph says nothing more, and advice about bits would mislead.
        if result.quality and not any(finding.find("wrong_logits") for finding in result.findings):
            result.findings += limit_findings(result.quality, self._options.quality)
            result.findings += baseline.findings(result.label, result.quality, self.digest) if baseline else ()

    def _prepare(self, path: Path, graphs: Graphs, decoders: list[Decoder], result: FileResult) -> TestedFile:
        """Plans the calls, and records the source's logits for any sequence that no earlier file has had."""
        facts, expected = self._facts, []
        start = [] if facts.start_token is None else [facts.start_token]
        sequences = plan_sequences(decoders, self._tokens, start, self._options.quality.steps, facts.max_positions)
        for tokens, positions in (sequence.for_source for sequence in sequences):
            if (key := (tuple(tokens), *positions)) not in self._logits:
                self._logits[key] = self._folder / f"logits_{len(self._logits)}.npy"
                self._checkpoint.call("save_logits", tokens, positions, self._logits[key])
            expected.append(self._logits[key])
        self._checkpoint.release()
        called = {call.signature.key for sequence in sequences for call in sequence.calls}
        if others := [key for key in graphs.main.entries if key not in called]:
            result.notes.append(Fact("signatures_not_run", keys=others))
        if (facts.max_positions or np.inf) < (length := decoders[-1].decode.cache_length):
            result.notes.append(Fact("cache_past_positions", cache_length=length, positions=facts.max_positions))
        return TestedFile(path, graphs, decoders, self._checkpoint, sequences, expected, result, self._echo_logs)

    def _run(self, file: TestedFile, is_quantized: bool) -> None:
        """Runs the file itself: for its quality, for the rule for floats if that applies, and beside the engine."""
        result, rollout = file.result, WorkerObject(open_rollout, (file.graphs, file.pad_token))
        with Worker(echo_logs=self._echo_logs) as worker:
            steps = worker.call(compare_logits, rollout, file.sequences, file.expected, timeout=TIMEOUT)
            if not is_quantized:
                if not all(step.is_within_tolerance for step in steps):
                    worker.close()  # The diagnosis needs its memory.
                    if not has_own_weights(file):
                        return
                judge_float(file, file.graphs, steps)
            elif call := next((step.call for step in steps if not np.isfinite(step.error)), None):
                result.findings.append(Finding("mismatch", "compare", Fact("nonfinite_logits", step=call.place)))
            result.quality = Quality.of(steps)
            settings = self._facts.suppressed_tokens, tie_margin(steps)

            def generate(prompt: list[int], length: int, stops: frozenset[int]) -> list[list[int]]:
                return worker.call(greedy_answer, rollout, file.decoders[-1], prompt, length, stops, *settings)

            if bundle.is_bundle(file.path):
                self._check_bundle(file, generate)
            else:
                result.notes.append(Fact("no_bundle"))

    def _check_bundle(self, file: TestedFile, generate: Generate) -> None:
        """Checks the bundle in the engine. If its settings fail, tries those that `convert` would give it."""
        python = engine_python(self._options.checkpoint.framework_runtimes)

        def run(path: Path) -> ChatResult:
            with Worker(python=python, echo_logs=self._echo_logs) as worker:
                return ChatCheck(worker, path, self._chat, file.decoders[-1], generate).run()

        result, chat = file.result, run(file.path)
        result.findings += chat.findings
        if not chat.findings:
            is_chat = self._facts.chat_template is not None
            result.checks.append(Fact("bundle_works", texts=chat.texts, prompts=chat.prompts, has_template=is_chat))
            result.checks.append(Fact("answers_are_right", count=len(chat.answers), example=chat.answers[0]))
        elif chat.in_settings and bundle.Bundle(file.path).settings:
            conversion.repair(self._checkpoint, file.path, repaired := self._folder / f"repaired{bundle.SUFFIX}")
            self._checkpoint.release()
            if not run(repaired).findings:
                source = str(self._checkpoint.folder)
                result.workaround = Fact("repair_settings", checkpoint=source, path=str(file.path))
            repaired.unlink()
