"""Checks a bundle in the engine: its tokenizer, its special tokens, its chat template, and its greedy answers."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._llm.checkpoint import Checkpoint, CheckpointFacts
from tflite_testing._llm.checks.engine import LiteRtLm, Messages
from tflite_testing._llm.checks.graph import Decoder
from tflite_testing._llm.checks.text import TOKENIZER_PROBES, SampleText
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.runtimes import install
from tflite_testing._workers.worker import Worker

Generate = Callable[[list[int], int, frozenset[int]], list[list[int]]]
"""Returns the graph's choices, as `greedy_answer` does, given a prompt, a length and the stop tokens."""

_RUNTIME = "litert_lm"
_ANSWER_LENGTH = 24
_PROBED_CHARACTERS = 5000
_SHORT_PROMPT = "Hi!"  # For a cache that is too small for the others.


@dataclass(frozen=True)
class Prompt:
    """What the source reads for a conversation or, without `messages`, for a plain text.

    `forms` has the tokens by the text. A template may have two forms, since the engine may turn thinking off.
    """

    messages: Messages
    forms: dict[str, list[int]]


@dataclass(frozen=True)
class SourceChat:
    """What the checkpoint's tokenizer and chat template give: the tokens of some texts, and some prompts."""

    facts: CheckpointFacts
    tokens: dict[str, list[int]]
    prompts: list[Prompt]

    @classmethod
    def record(cls, checkpoint: Checkpoint, text: SampleText) -> "SourceChat":
        facts, questions = checkpoint.facts, [*text.prompts, _SHORT_PROMPT]
        texts = [*TOKENIZER_PROBES, text.content[:_PROBED_CHARACTERS], *questions]
        tokens = dict(zip(texts, checkpoint.call("encode", texts), strict=True))
        if facts.chat_template is None:
            start = [] if facts.start_token is None else [facts.start_token]
            return cls(facts, tokens, [Prompt([], {question: start + tokens[question]}) for question in questions])
        conversations = [[("user", question)] for question in questions]
        conversations.append([("system", "Answer briefly."), ("user", questions[0])])
        conversations.append([("user", questions[0]), ("assistant", "I do not know."), ("user", "Why not?")])
        prompts = []
        for conversation in conversations:
            messages = [{"role": role, "content": content} for role, content in conversation]
            forms = [checkpoint.call("render", messages), checkpoint.call("render", messages, enable_thinking=False)]
            if all(forms):
                prompts.append(Prompt(messages, dict(zip(forms, checkpoint.call("encode", forms), strict=True))))
        return cls(facts, tokens, prompts)


@dataclass
class ChatResult:
    """What the engine got wrong, and what it did. With `in_settings`, new settings might fix a finding."""

    findings: list[Finding] = field(default_factory=list)
    in_settings: bool = False
    texts: int = 0
    prompts: int = 0
    answers: list[tuple[str, str]] = field(default_factory=list)


def engine_python(markers: Sequence[Path]) -> Path:
    """Returns this Python if it has the engine, or else that of the pinned runtime, which is installed if need be."""
    if importlib.util.find_spec(_RUNTIME):
        return Path(sys.executable)
    return install.runtime_python(_RUNTIME, markers, "Run `pip install litert-lm-api`, or test a .tflite file.")


class ChatCheck:
    """Checks one bundle, in a worker in the engine's Python."""

    def __init__(self, worker: Worker, path: Path, source: SourceChat, decoder: Decoder, generate: Generate) -> None:
        self._worker, self._source, self._decoder, self._generate = worker, source, decoder, generate
        self._engine = WorkerObject(LiteRtLm, (path,))
        self._result = ChatResult()

    def run(self) -> ChatResult:
        result = self._result
        with self._as_finding():
            start, stops = self._call("special_tokens")
            self._add(self._tokenizer_failures())
            count = len(result.findings)
            self._add(self._stop_failures(stops))
            usable = []
            with self._as_finding():
                if not count:  # With another tokenizer, every prompt differs.
                    usable = self._check_prompts([] if start is None else [start])
            result.in_settings = len(result.findings) > count
            if not result.findings:
                self._add(self._answer_failures(usable, stops))
                if not result.answers:
                    fact = Fact("no_prompt_fits", cache_length=self._decoder.decode.cache_length)
                    result.findings.append(Finding("vacuous", "run", fact))
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._worker.call(methodcaller(method, *arguments), self._engine)

    def _add(self, failures: Iterator[Fact]) -> None:
        """Adds the first failure, since the others are mostly the same one again."""
        if failure := next(failures, None):
            self._result.findings.append(Finding("mismatch", "compare", failure))

    @contextlib.contextmanager
    def _as_finding(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self._result.findings.append(Finding("run", "run", error.message))
        except Crash as crash:
            self._result.findings.append(Finding("run", "run", f"LiteRT-LM {crash}."))

    def _tokenizer_failures(self) -> Iterator[Fact]:
        texts = list(self._source.tokens)
        for text, actual in zip(texts, self._call("encode", texts), strict=True):
            if actual != (expected := self._source.tokens[text]):
                yield Fact("wrong_tokenizer", text=text, difference=_difference(expected, actual))
            self._result.texts += 1

    def _stop_failures(self, stops: list[list[int]]) -> Iterator[Fact]:
        facts = self._source.facts
        for token in (token for token in facts.stop_tokens if [token] not in stops):
            yield Fact("missing_stop_token", token=token, text=self._call("decode", [[token]])[0])
        # A special token that the source does not stop at has no place in an answer either.
        for tokens in (tokens for tokens in stops if facts.added_tokens.union(facts.stop_tokens).isdisjoint(tokens)):
            yield Fact("stops_at_text", tokens=tokens, text=self._call("decode", [tokens])[0])

    def _check_prompts(self, start: list[int]) -> list[tuple[str, str, list[int]]]:
        """Compares the engine's prompts with the source's. Returns each single question, its prompt and the tokens."""
        usable = []
        for prompt in self._source.prompts:
            text = self._call("render", prompt.messages) if prompt.messages else next(iter(prompt.forms))
            (own,) = self._call("encode", [text])
            if start + own not in prompt.forms.values():
                self._add(self._prompt_failures(prompt, text, start, own))
                return []
            self._result.prompts += 1
            if len(prompt.messages) <= 1 and self._fits(len(start + own) + 1):
                usable.append((prompt.messages[0]["content"] if prompt.messages else text, text, start + own))
        if usable and self._source.facts.chat_template:
            question, _, tokens = min(usable, key=lambda entry: len(entry[2]))
            # A second turn fails if the template rewrites the first.
            self._call("chat", [question] * (2 if self._fits(2 * len(tokens) + _ANSWER_LENGTH) else 1))
        return usable

    def _prompt_failures(self, prompt: Prompt, text: str, start: list[int], own: list[int]) -> Iterator[Fact]:
        right_text, expected = next(iter(prompt.forms.items()))
        if own in prompt.forms.values():
            yield Fact("extra_start_token", token=start[0], text=self._call("decode", [start])[0])
        if own in [tokens[1:] for tokens in prompt.forms.values()]:
            yield Fact("missing_start_token", token=expected[0], actual=start[0] if start else None)
        if text in prompt.forms:
            yield Fact("wrong_tokenizer", text=text, difference=_difference(prompt.forms[text], own))
        text = self._call("decode", [start])[0] + text
        yield Fact("wrong_prompt", expected=right_text, actual=text, at=_common_length(right_text, text))

    def _fits(self, count: int) -> bool:
        """Returns whether the engine can prefill that many tokens, for which it needs room for its padding too."""
        chunk = max((prefill.length for prefill in self._decoder.prefills), default=1)
        return count + -count % chunk <= self._decoder.decode.cache_length

    def _answer_failures(self, prompts: list[tuple[str, str, list[int]]], stops: list[list[int]]) -> Iterator[Fact]:
        single = frozenset(tokens[0] for tokens in stops if len(tokens) == 1)
        for question, text, tokens in prompts[:2]:
            length = min(_ANSWER_LENGTH, self._decoder.decode.cache_length - len(tokens))
            actual, choices = self._call("answer", text, length), self._generate(tokens, length, single)
            self._result.answers.append((question, actual))
            if (expected := other_answer(actual, choices, single, partial(self._call, "decode"))) is not None:
                yield Fact("wrong_answer", question=question, expected=expected, actual=actual)


def other_answer(
    actual: str, choices: list[list[int]], stops: frozenset[int], decode: Callable[[list[list[int]]], list[str]]
) -> str | None:
    """Returns the graph's answer, unless the engine's is the same, or parts from it where two tokens nearly tie.

    The engine gives only text, so `decode` turns the graph's `choices` into texts too.
    """
    own = [tokens[0] for tokens in choices if tokens[0] not in stops]
    texts, actual = decode([own[:count] for count in range(len(own) + 1)]), _plain(actual)
    if _plain(texts[-1]) == actual:
        return None
    agreed = _common_length(_plain(texts[-1]), actual)
    for count, (_, *seconds) in enumerate(choices):
        if not actual.startswith(before := _plain(texts[count])):
            break
        if before == actual and not stops.isdisjoint(seconds):
            return None
        others = map(_plain, decode([[*own[:count], token] for token in seconds if token not in stops]))
        if any(actual.startswith(other) and len(other) >= agreed for other in others):
            return None
    return texts[-1]


def _plain(text: str) -> str:
    """Returns an answer without its leading space and its broken characters, which depend on how it was streamed."""
    return text.replace("\ufffd", "").lstrip(" ")


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two sequences have in common."""
    differences = (at for at, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))


def _difference(expected: list[int], actual: list[int]) -> Fact:
    at = _common_length(expected, actual)
    return Fact("differs_at_token", at=at, expected=expected[at : at + 4], actual=actual[at : at + 4])
