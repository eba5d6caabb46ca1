"""Opens a Hugging Face checkpoint: checks its folder, and reaches its model in a worker in the framework's Python."""

import contextlib
import json
import re
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._frameworks.external.program import missing_modules, open_program
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

TIMEOUT = 6 * 3600.0  # Exporting billions of weights takes hours.
_SMALL_BYTES = 50_000_000
_DOWNLOAD = (
    "Download it with `hf download {name} --local-dir FOLDER`. If the model is gated, first accept its licence on its "
    "page, and run `hf auth login`."
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "*.tiktoken")


@dataclass(frozen=True)
class CheckpointFacts:
    """What a checkpoint's configuration and tokenizer say.

    Attributes:
      start_token: The token that the tokenizer puts before a plain text, if it does.
      added_tokens: The special and other added tokens, which ordinary text does not have.
      token_variables: The text of the tokens that a chat template can name, such as eos_token.
    """

    architecture: str
    vocabulary: int
    max_positions: int | None
    start_token: int | None
    stop_tokens: tuple[int, ...]
    pad_token: int
    suppressed_tokens: tuple[int, ...]
    added_tokens: frozenset[int]
    token_variables: dict[str, str]
    chat_template: str | None
    versions: str


def is_language_model(path: object) -> bool:
    """Returns whether `path` is a folder whose config.json names a model that generates text."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        names = json.loads(Path(path, "config.json").read_bytes())["architectures"]  # type: ignore[arg-type]
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return False


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """A language model in a folder. Creating it raises RequestError if the folder is no whole checkpoint."""

    def __init__(self, options: SourceOptions, echo_logs: bool = False) -> None:
        if not isinstance(options.model, Path):
            raise RequestError("--model is missing. Set it to the folder of a Hugging Face checkpoint.")
        self.folder = options.model.parent if options.model.name == "config.json" else options.model
        self.stays_loaded = _check_folder(self.folder) <= _SMALL_BYTES
        PyTorch().set_up(options, "A language model needs PyTorch")
        python = PyTorch().python(options)
        self.worker = Worker(python=python, echo_logs=echo_logs)
        source = SourceOptions(self.folder, allow_unsafe_torch=options.allow_unsafe_torch)
        self._model: WorkerObject[Any] = WorkerObject(
            open_program, ("tflite_testing._frameworks.torch.language_model", source)
        )
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(self.worker)
            if missing := self.worker.call(missing_modules, ("numpy", "torch", "transformers")):
                raise RequestError(f"{python} lacks {', '.join(missing)}. Run `pip install litert-torch` there.")
            self.facts = CheckpointFacts(**self.call("describe"))
            on_error.pop_all()

    def __exit__(self, *_: object) -> None:
        self.worker.close()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method of the `LanguageModel` in the worker."""
        try:
            return self.worker.call(methodcaller(method, *arguments, **keywords), self._model, timeout=TIMEOUT)
        except Crash as crash:
            if method == "export":
                raise
            raise RequestError(f"PyTorch {crash} while it ran {self.folder}. Check the checkpoint.") from None

    def release(self) -> None:
        """Frees the model's memory, if that is worth the time in which the next call loads it again."""
        if not self.stays_loaded:
            self.worker.close()


def _check_folder(folder: Path) -> int:
    """Returns the size of a checkpoint's weights in bytes. Raises RequestError if a part of it is missing."""
    if not folder.exists():
        is_hub_name = (
            re.fullmatch(r"[\w.-]+/[\w.-]+", name := "/".join(folder.parts[-2:])) and not folder.parent.exists()
        )
        advice = _DOWNLOAD.format(name=name if is_hub_name else "NAME")
        raise RequestError(f"There is no folder {folder}. --model takes a checkpoint on this machine. {advice}")
    if not folder.is_dir():
        raise RequestError(f"{folder} is a file. Give the checkpoint's whole folder, which has its config.json.")
    advice = _DOWNLOAD.format(name="NAME")
    try:
        json.loads((folder / "config.json").read_bytes())["model_type"]
    except FileNotFoundError:
        raise RequestError(f"{folder} has no config.json, so it is not a whole checkpoint. {advice}") from None
    except (ValueError, TypeError, KeyError):
        raise RequestError(
            f"{folder / 'config.json'} is not a model's configuration: it is no JSON with a model_type. A refused "
            f"download leaves an error message in its place. {advice}"
        ) from None
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not weights:
        raise RequestError(f"{folder} has no weights: no .safetensors file, and no pytorch_model.bin. {advice}")
    for path in weights:
        check_model_file(path, "weights file")
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise RequestError(f"{folder} has no tokenizer. Add its files, as with `tokenizer.save_pretrained(FOLDER)`.")
    return sum(path.stat().st_size for path in weights)
