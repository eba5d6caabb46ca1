"""Runs a bundle in LiteRT-LM. This module is imported in the engine's Python, which has nothing but that package."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tflite_testing._core.errors import ModelError

Messages = list[dict[str, str]]


class LiteRtLm:
    """The engine, on the CPU, with a bundle loaded. It always picks the likeliest token."""

    def __init__(self, path: Path) -> None:
        api = importlib.import_module("litert_lm")
        self._greedy = api.SamplerConfig(top_k=1)
        link = Path(tempfile.mkdtemp(), "model.litertlm")  # The engine goes by the suffix.
        link.symlink_to(path.absolute())
        with _as_model_error("load the bundle"):
            self._engine = api.Engine(str(link), backend=api.Backend.CPU(thread_count=1), cache_dir=":nocache")

    def special_tokens(self) -> tuple[int | None, list[list[int]]]:
        """Returns the start token, and the sequences of tokens that end an answer."""
        return self._engine.bos_token_id, self._engine.eos_token_ids

    def encode(self, texts: list[str]) -> list[list[int]]:
        with _as_model_error("tokenize a text"):
            return list(map(self._engine.tokenize, texts))

    def decode(self, sequences: list[list[int]]) -> list[str]:
        with _as_model_error("turn tokens into text"):
            return [self._engine.detokenize(tokens) if tokens else "" for tokens in sequences]

    def render(self, messages: Messages) -> str:
        """Returns the prompt for a conversation, without the start token that the engine puts before it."""
        with (
            _as_model_error("apply the chat template"),
            self._engine.create_conversation(messages=messages[:-1]) as chat,
        ):
            return chat.render_message_to_string(messages[-1])

    def chat(self, questions: list[str]) -> None:
        """Asks the questions in one conversation, as an app does, and takes one token of each answer."""
        settings = {"sampler_config": self._greedy, "max_output_tokens": 1}
        with _as_model_error("chat"), self._engine.create_conversation(**settings) as chat:
            for question in questions:
                chat.send_message(question)

    def answer(self, prompt: str, length: int) -> str:
        """Returns the text that follows a prompt, up to a stop token or `length` tokens."""
        settings = {"apply_prompt_template": False, "sampler_config": self._greedy, "max_output_tokens": length}
        with _as_model_error("generate text"), self._engine.create_session(**settings) as session:
            session.run_prefill([prompt])
            return "".join(session.run_decode().texts)


@contextlib.contextmanager
def _as_model_error(action: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).rpartition("INTERNAL: ")[2].split())[:300]
        raise ModelError("run", f"LiteRT-LM could not {action}: {said}", said) from None
