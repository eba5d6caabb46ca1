"""Runs and exports a Hugging Face language model, in the framework's Python. Only plain data and arrays leave it."""

import contextlib
import functools
import importlib.util
import inspect
import io
import os
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # The checkpoint is a folder, and nothing in it may cause a download.

import numpy as np
import torch
import transformers

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._core.prose import first_few
from tflite_testing._options.table import SourceOptions


class LanguageModel:
    """A checkpoint of a causal language model. Its weights are loaded on first use, in float32."""

    def __init__(self, folder: Path, trusts_code: bool) -> None:
        self.folder, self.trusts_code = folder, trusts_code
        with self._loading("configuration"):
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
        with self._loading("tokenizer"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)

    def describe(self) -> dict[str, Any]:
        """Returns the fields of a `CheckpointFacts`."""
        tokenizer, config = self.tokenizer, self._config.get_text_config()
        with self._loading("generation settings"):
            generation = (
                transformers.GenerationConfig.from_pretrained(self.folder)
                if (self.folder / "generation_config.json").exists()
                else transformers.GenerationConfig.from_model_config(self._config)
            )
        stops = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
        adds_start = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        return {
            "architecture": self._config.model_type,
            "vocabulary": config.vocab_size,
            "max_positions": getattr(config, "max_position_embeddings", None),
            "start_token": tokenizer.bos_token_id if adds_start else None,
            "stop_tokens": () if stops is None else tuple(np.ravel(stops).tolist()),
            "pad_token": tokenizer.pad_token_id or 0,
            "suppressed_tokens": tuple(generation.suppress_tokens or ()),
            "added_tokens": frozenset([*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder]),
            "token_variables": {name: text for name, text in tokenizer.special_tokens_map.items() if type(text) is str},
            "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
            "versions": f"transformers {transformers.__version__}, PyTorch {torch.__version__}",
        }

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the tokens of each text, without a start token."""
        return self.tokenizer(list(texts), add_special_tokens=False).input_ids

    def render(self, messages: list[dict[str, str]], **variables: Any) -> str | None:
        """Returns the prompt for a conversation, or None if the chat template refuses it, as some do a system role."""
        import jinja2

        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)
        except jinja2.TemplateError:
            return None

    def save_logits(self, tokens: list[int], positions: list[int], path: Path) -> None:
        """Saves the logits at some positions of a sequence as a .npy file."""
        np.save(path, self._logits(tokens, positions))

    def sensitivity(self, tokens: list[int], positions: list[int], fraction: float) -> np.ndarray:
        """Returns the largest change of a logit at each position, if every product is perturbed by up to `fraction`."""
        generator = torch.Generator().manual_seed(0)

        def perturb(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            return output * (1 + fraction * (2 * torch.rand(output.shape, generator=generator) - 1))

        exact = self._logits(tokens, positions)
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(perturb))
            return np.abs(self._logits(tokens, positions) - exact).max(axis=-1)

    def trace(self, tokens: list[int]) -> tuple[list[tuple[str, str, np.ndarray]], list[list[np.ndarray]]]:
        """Returns what each module computes for the last token, in order, and each layer's cache of keys and values.

        A module's entry has its path, a kind and the values. The kind is "product" for the output of a module that
        has a matrix of weights, "operand" for the input of such a module, and "other" for any other output.
        """
        entries: list[tuple[str, str, np.ndarray]] = []

        def record(name: str, module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            is_product = getattr(getattr(module, "weight", None), "ndim", 0) == 2
            found = [("operand", *inputs[:1]), ("product", output)] if is_product and inputs else [("other", output)]
            for kind, values in found:
                if isinstance(values, torch.Tensor) and values.is_floating_point() and values.ndim == 3:
                    entries.append((name, kind, values[0, -1].numpy().copy()))

        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if not list(module.children()):
                    hooks.enter_context(module.register_forward_hook(functools.partial(record, name)))
            layers = getattr(self._forward(tokens, [len(tokens) - 1], True).past_key_values, "layers", ())
        pairs: Any = ([getattr(layer, name, None) for name in ("keys", "values")] for layer in layers)
        return entries, [[part[0].numpy() for part in pair if getattr(part, "ndim", 0) == 4] for pair in pairs]

    def export(self, folder: Path, prefill_lengths: list[int], cache_length: int) -> Path:
        """Converts the model with litert-torch, and returns the path of a float .litertlm file in `folder`."""
        self._load_weights()  # The exporter would convert random weights in place of missing ones.
        export = _import_exporter()
        try:
            export(
                str(self.folder),
                str(folder),
                trust_remote_code=self.trusts_code,
                prefill_lengths=prefill_lengths,
                cache_length=cache_length,
                quantization_recipe="none",
            )
        except (MemoryError, OSError):
            raise
        except Exception as error:  # The exporter has no list of architectures, and fails wherever it gets stuck.
            said = first_errors(f"{type(error).__name__}: {error}")
            raise ConversionFailed(
                f"litert-torch cannot export this {self._config.model_type} model: {said}\nIts exporter supports "
                "architectures such as Llama, Qwen, Gemma and Mistral. If you can convert the model in another way, "
                "give the result as tflite_model.",
                traceback.format_exc(),
                said=said,
            ) from None
        return folder / "model.litertlm"

    def edit_settings(self, settings: bytes, template: str | None, start: int | None, stops: list[int]) -> bytes:
        """Returns the settings of a .litertlm file with another chat template, start token and stop tokens."""
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        message = LlmMetadata.FromString(settings)
        for field in ("start_token", "stop_tokens", "jinja_prompt_template", "prompt_templates"):
            message.ClearField(field)
        if template:
            message.jinja_prompt_template = template
        if start is not None:
            message.start_token.token_ids.ids.append(start)
        for token in stops:
            message.stop_tokens.add().token_ids.ids.append(token)
        return message.SerializeToString(deterministic=True)

    def _logits(self, tokens: list[int], positions: list[int]) -> np.ndarray:
        logits = self._forward(tokens, positions, False).logits[0]
        return (logits if len(logits) == len(positions) else logits[positions]).numpy()

    def _forward(self, tokens: list[int], positions: list[int], use_cache: bool) -> Any:
        can_select = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        selection = {"logits_to_keep": torch.tensor(positions)} if can_select else {}
        with torch.no_grad():
            return self._model(input_ids=torch.tensor([tokens]), use_cache=use_cache, **selection)

    @functools.cached_property
    def _model(self) -> Any:
        return self._load_weights()

    def _load_weights(self) -> Any:
        with self._loading("weights"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.folder, dtype=torch.float32, trust_remote_code=self.trusts_code, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):  # These would be random.
            raise RequestError(
                f"{self.folder} lacks weights that {type(model).__name__} needs: {first_few(missing, 3)}. "
                "Give the whole checkpoint of a causal language model."
            )
        return model.eval()

    @contextlib.contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # transformers raises many exception types.
            if "trust_remote_code" in str(error) and not self.trusts_code:
                raise RequestError(
                    f"The {part} of {self.folder} needs Python code from the checkpoint, which was not run. If you "
                    "have read that code and trust it, set allow_unsafe_torch (--allow_unsafe_torch)."
                ) from None
            raise RequestError(
                f"transformers {transformers.__version__} cannot load the {part} of {self.folder}: "
                f"{first_errors(str(error))}\nGive the whole checkpoint of a causal language model. For one that "
                "needs a newer transformers, give --framework_python."
            ) from None


def _import_exporter() -> Any:
    """Returns litert-torch's function that exports a language model.

    It imports LiteRT's schema from TensorFlow, which it needs for nothing else and does not declare.
    """
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
    importlib.import_module("litert_torch")  # First, since it looks for the real TensorFlow.
    if not importlib.util.find_spec("tensorflow"):
        stand_in = sys.modules["tensorflow.lite.python"] = types.ModuleType("tensorflow.lite.python")
        vars(stand_in)["schema_py_generated"] = importlib.import_module("ai_edge_litert.schema_py_generated")
    return importlib.import_module("litert_torch.generative.export_hf.export").export


def load(options: SourceOptions) -> LanguageModel:
    assert isinstance(options.model, Path)
    transformers.logging.disable_progress_bar()
    sys.stdin = io.StringIO()  # transformers may ask whether to run a checkpoint's code.
    return LanguageModel(options.model, options.allow_unsafe_torch)
