"""The options of `llm`, and those that `convert` has for a language model."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.conversion import Recipe
from tflite_testing._options.notations import NAMES, PATH, PATHS, SWITCH, Notation, integer, number, read_names
from tflite_testing._options.table import MAX_STEPS, PRIVATE, SourceOptions

FLOAT = "float"
DEFAULT_RECIPES = (FLOAT, "dynamic_wi8_afp32")
DEFAULT_PREFILL_LENGTH, DEFAULT_CACHE_LENGTH = 128, 1024
_MAX_LENGTH = 2**20
_RECIPE_ALIASES = {"none": FLOAT, "float32": FLOAT, "dynamic": DEFAULT_RECIPES[1]}
_LENGTH = number(2, _MAX_LENGTH, whole=True)
_LENGTHS = Notation("texts", lambda texts, flag: tuple(sorted({_LENGTH(word, flag) for word in read_names(texts)})), ())


@dataclass(frozen=True)
class ExportOptions:
    """The sizes with which a checkpoint is converted."""

    prefill_lengths: tuple[int, ...] = _LENGTHS.option(
        "For a language model, how many tokens each prefill signature takes, such as 32,128. "
        f"Default: {DEFAULT_PREFILL_LENGTH}, or half the cache if that is less."
    )
    cache_length: int | None = integer(4, _MAX_LENGTH).option(
        f"For a language model, how many tokens its cache holds. Default: {DEFAULT_CACHE_LENGTH}, or the model's "
        "limit if that is less."
    )

    def settled(self, max_positions: int | None) -> tuple[list[int], int]:
        """Returns the prefill lengths and the cache length, for a model that takes at most `max_positions` tokens."""
        cache = self.cache_length or min(DEFAULT_CACHE_LENGTH, max_positions or _MAX_LENGTH)
        if max(self.prefill_lengths, default=0) > cache:
            raise RequestError(
                f"prefill_lengths has {max(self.prefill_lengths)}, but the cache holds only {cache} tokens. "
                "Give a larger cache_length, or shorter prefill_lengths."
            )
        return list(self.prefill_lengths or [min(DEFAULT_PREFILL_LENGTH, cache // 2)]), cache


@dataclass(frozen=True)
class CheckpointOptions:
    """The source of a language model."""

    model: Path | None = PATH.option("The folder of a Hugging Face checkpoint, with its config.json and its tokenizer.")
    allow_unsafe_torch: bool = SWITCH.option("Load the checkpoint even if that runs Python code stored in it.")
    framework_python: Path | None = PATH.option(
        "The Python that has PyTorch, transformers and litert-torch. Default: this one if it has them, or else a "
        "pinned runtime, which is installed at first use."
    )
    framework_runtimes: tuple[Path, ...] = PATHS.option(PRIVATE)

    def as_source(self) -> SourceOptions:
        return SourceOptions(**vars(self))


@dataclass(frozen=True)
class QualityOptions:
    """The text on which quality is measured, and its limits."""

    text: Path | None = PATH.option(
        "A UTF-8 file with text like that of your users. Quality is measured on its start, and its first lines are "
        "also chat prompts. Default: a short English text."
    )
    steps: int = integer(8, MAX_STEPS).option("How many tokens of the text to predict.", 256)
    max_kl: float = Notation("text", number(0)).option(
        "The largest mean KL divergence from the source's predictions, in nats.", 1.0
    )
    min_top1_agreement: float | None = Notation("text", number(0, 1)).option(
        "The smallest fraction of tokens for which the model and the source have the same first choice, such as 0.9."
    )
    max_perplexity_increase: float | None = Notation("text", number(0)).option(
        "The largest rise of the perplexity over the source's, as a fraction, such as 0.05."
    )
    baseline: Path | None = PATH.option("A JSON file with recorded quality figures, which may not get worse.")
    update_baseline: bool = SWITCH.option("Write the --baseline file, if the test passes otherwise.")


@dataclass(frozen=True)
class LanguageModelOptions:
    """Everything that `llm` is asked to do."""

    tflite_model: tuple[Path, ...] = PATHS.option(
        "The .litertlm or .tflite files to test. Several are compared in one table. Default: convert the checkpoint."
    )
    quantization_recipe: tuple[str, ...] = NAMES.option(
        "The conversions to test and compare: float, or names or JSON files of ai-edge-quantizer's recipes, such as "
        f"dynamic_wi4b32_afp32. They start from a float --tflite_model, if given. "
        f"Default: {','.join(DEFAULT_RECIPES)}.",
        also=("quantization",),
    )
    reference_tflite_model: Path | None = PATH.option(
        "The float .litertlm or .tflite file that a quantized one was made from, for the audit. Default: the weights "
        "come from the checkpoint, or else from a new conversion."
    )
    audit: bool = SWITCH.option("Check that a quantized file differs from its float graph by rounding alone.", True)
    report_dir: Path | None = PATH.option("Where to write llm.json. Default: Bazel's folder for a test's outputs.")
    conversion_status: tuple[Path, ...] = PATHS.option(PRIVATE)  # Of the build actions that wrote `tflite_model`.
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    quality: QualityOptions = field(default_factory=QualityOptions)


def parse_recipe(text: str) -> Recipe | None:
    """Returns the recipe with a name or in a file, or None for float."""
    if (path := caller_path(text)).is_file():
        return Recipe(text, path.read_bytes())
    name = _RECIPE_ALIASES.get(text.lower(), text.lower())
    if re.fullmatch("static_.*|int8|int16x8", name):
        raise RequestError(
            f"{text} quantizes activations, which needs a calibration that language models do not have here. "
            f"Use a dynamic or weight-only recipe, such as {DEFAULT_RECIPES[1]} or dynamic_wi4b32_afp32."
        )
    return None if name == FLOAT else Recipe(name)
