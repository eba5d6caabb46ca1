"""The table of a model test's options, in groups by the stage that reads them.

A field made by `option` is a flag of the same name, and a keyword of `tflite_testing.diff`. A test holds the table in
private/model_test.bzl equal to this one. The converter's flags are apart: a macro passes them on unread.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tflite_testing._base.errors import FINDING_KINDS, RequestError
from tflite_testing._base.notations import (
    INTEGER,
    NAMES,
    PATH,
    PATHS,
    RANGES,
    SWITCH,
    TENSOR_NAMES,
    TEXT,
    TEXTS,
    TYPES,
    VALUE_LISTS,
    WHOLE_SHAPES,
    Notation,
    by_name,
    by_output,
    number,
    read_names,
    truth,
)
from tflite_testing._base.parsing import parse_choice, parse_number, parse_shapes, tensor_name
from tflite_testing._base.results import Finding

if TYPE_CHECKING:
    from tflite_testing._base.tensors import Signature

# The help of a flag that only the Bazel rules pass. Such a flag is private, and `--help` leaves it out.
PRIVATE = "(private)"
INPUT_KINDS = ("random", "edge", "nonfinite")

# Limits, each far above what a model for a device needs.
MAX_RUNS = 100_000
MAX_STEPS = 10_000
MAX_THREADS = 1024
MAX_RECORDED_SAMPLES = 1_000_000
MAX_TENSOR_BYTES = 2**31 - 1
_DEFAULT_STEPS = 10
_BY_OUTPUT = "One value, or name=value,... by output."


def option(notation: Notation, help_text: str, default: Any = None, flag: str | None = None) -> Any:
    metadata = {"notation": notation, "help": help_text, "default": default, "flag": flag}
    return field(default_factory=functools.partial(copy.copy, default), metadata=metadata)


@dataclass(frozen=True)
class InputRequest:
    """What the user says of one input. Without a name it means the model's only input."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class SourceOptions:
    """A source model, which may be a GraphDef's bytes, and the part to test. What is left out is found in the model."""

    tensorflow_model: Path | bytes | None = option(
        PATH, "The source: a binary or text GraphDef, a SavedModel, or a .keras or .h5 file."
    )
    input_layer: tuple[str, ...] = option(TENSOR_NAMES, "The inputs, as a,b. Default: those of the model.", ())
    input_layer_type: tuple[str, ...] = option(TYPES, "The type of each input, as float,int. It is only checked.", ())
    input_layer_shape: tuple[str, ...] = option(
        TEXTS, "The shape of each input, as 1,8,8,3:1,?. It fixes dynamic dimensions.", ()
    )
    output_layer: tuple[str, ...] = option(TENSOR_NAMES, "The outputs to keep, as x,y. Default: the model's own.", ())
    signatures: tuple[str, ...] = option(NAMES, "The signatures of a SavedModel to use. Default: all.", ())
    saved_model_tag_set: str | None = option(TEXT, "The tags of a SavedModel's graph. Default: its only one, or serve.")
    py_srcs: tuple[Path, ...] = option(PATHS, "Python files to import before the model is loaded.", ())
    custom_objects: dict[str, str] = option(
        by_name("MyLayer=my_layers:MyLayer"), "A Keras model's own layers and functions, as Name=module:attribute.", {}
    )
    allow_unsafe_keras: bool = option(SWITCH, "Load a Keras file even if that runs code stored in it.", False)
    keras_names: "Signature | None" = None  # Of the Keras model from which `tensorflow_model` was exported.

    def __post_init__(self) -> None:
        for flag, names in (("input_layer", self.input_layer), ("output_layer", self.output_layer)):
            for name in (name for name in names if names.count(name) > 1):
                raise RequestError(f"{flag} names {name} twice. Name each tensor once.")
        self.inputs()  # Refuses lists of unequal length.

    @property
    def name(self) -> str:
        if self.keras_names is not None:
            return f"the Keras model {self.keras_names.key}"
        return str(self.tensorflow_model) if isinstance(self.tensorflow_model, Path) else "a GraphDef in memory"

    def inputs(self) -> list[InputRequest]:
        names, dtypes, texts = self.input_layer, self.input_layer_type, self.input_layer_shape
        # Only for a single input can nothing at all be a scalar's shape.
        says_nothing = [text.strip() for text in texts] == [""] and len(names) != 1
        shapes = [shape for text in texts for shape in parse_shapes(text, "input_layer_shape") if not says_nothing]
        for flag, given, separator in (("input_layer_type", dtypes, "comma"), ("input_layer_shape", shapes, "colon")):
            if not names and len(given) > 1:
                raise RequestError(f"{flag} has {len(given)} entries. Name their inputs in input_layer, in that order.")
            if names and given and len(given) != len(names):
                raise RequestError(
                    f"input_layer names {len(names)} ({', '.join(names)}), but {flag} has {len(given)}. "
                    f"Give one for each input, with a {separator} between them."
                )
        return [InputRequest(*row) for row in itertools.zip_longest(names, dtypes, shapes)]


@dataclass(frozen=True)
class InputOptions:
    """What is drawn, for calibration and for tests. Dicts are keyed by `name` or `signature/name`."""

    input_ranges: dict[str, tuple[float, float]] = option(
        RANGES,
        "Bounds of the values drawn, as ids=0:30521,mask=0:1 (integers inclusive). "
        "Default: -1:1 for floats and 0:100 for integers.",
        {},
    )
    dim_sizes: dict[str, tuple[tuple[int, ...], ...]] = option(
        WHOLE_SHAPES,
        "Whole shapes for dynamic inputs, as ids=1,7:2,16,mask=1,7:2,16. The n-th of each input are taken together.",
        {},
    )
    input_values: dict[str, tuple[str, ...]] = option(
        VALUE_LISTS,
        'Values to draw an input from: words=FILE for the lines of a file, or words=["a","b"] for a JSON list.',
        {},
    )
    seed: int = option(Notation("integer", number(0, whole=True)), "Seed of the synthetic samples.", 0)
    calibration_data: tuple[Path, ...] = option(
        PATHS, "Real samples to calibrate on: .npz and .npy files, or folders.", ()
    )


def _input_kinds(texts: list[str], _: str) -> tuple[str, ...]:
    kinds = [parse_choice(kind.lower(), INPUT_KINDS, "input_kinds: there is no kind") for kind in read_names(texts)]
    return tuple(kind for kind in INPUT_KINDS if kind in ("random", *kinds))


@dataclass(frozen=True)
class RunOptions:
    """Which calls a model test makes."""

    input_data: tuple[Path, ...] = option(
        PATHS, "Real samples: .npz and .npy files, or folders, keyed by input name.", ()
    )
    num_runs: int = option(INTEGER, "How many samples each of the two passes runs.", 100, flag="num_runs_per_pass")
    input_kinds: tuple[str, ...] = option(
        Notation("texts", _input_kinds), "random, and the hard kinds to add to it: edge, nonfinite.", ("random",)
    )
    feedback: dict[str, str] = option(
        by_name("cache_out=cache", lambda _, fed: tensor_name(fed)),
        "Outputs to feed to the next call, as cache_out=cache.",
        {},
    )
    steps: int | None = option(INTEGER, f"The calls in a rollout. Default: {_DEFAULT_STEPS} with --feedback, else 1.")
    replay: Path | None = option(PATH, "Run only the failing sample that an earlier test saved.")
    repeats: bool = True  # Whether each interpreter is called a second time.
    split_batches: bool = True  # Whether a lone recorded batch may be cut into several samples.

    def __post_init__(self) -> None:
        runs, steps = self.num_runs, self.step_count
        if not 1 <= runs <= MAX_RUNS:
            raise RequestError(f"num_runs (--num_runs_per_pass) is {runs}. Give a number from 1 to {MAX_RUNS:,}.")
        if not (2 if self.feedback else 1) <= steps <= MAX_STEPS:
            raise RequestError(f"steps is {steps}. Give a number up to {MAX_STEPS:,}: from 1, or with feedback from 2.")
        if runs * steps > MAX_RUNS:
            raise RequestError(
                f"{runs:,} runs of {steps:,} steps pass the limit of {MAX_RUNS:,} calls. Lower num_runs."
            )

    @property
    def step_count(self) -> int:
        return (_DEFAULT_STEPS if self.feedback else 1) if self.steps is None else self.steps


@dataclass(frozen=True)
class ModelOptions:
    """The converted model, and the references that take TensorFlow's place."""

    tflite_model: Path | bytes | None = option(PATH, "The model to test. Without it, the source is converted first.")
    reference_tflite_model: Path | bytes | None = option(PATH, "Compare with this TFLite model, not with TensorFlow.")
    expected_outputs: tuple[Path, ...] = option(PATHS, "Compare with these recorded outputs of input_data.", ())


def _seconds(text: str, flag: str) -> float:
    if not 0 < (seconds := parse_number(text, flag)) <= 86_400:
        raise RequestError(f"{flag} is {text}. Give a number of seconds above 0, and up to a day.")
    return seconds


@dataclass(frozen=True)
class DeviceOptions:
    """Where and how a converted model runs, in a model test and in an op test."""

    delegate: str | None = option(
        TEXT, "none, xnnpack or a delegate library's path. Default: both of the first, or by an archive's name."
    )
    delegate_options: dict[str, str] = option(by_name("threads=2"), "A delegate library's, as name=value,...", {})
    num_threads: int | None = option(
        Notation("integer", number(1, MAX_THREADS, whole=True)), "The interpreter's threads. Default: one."
    )
    host_custom_ops: tuple[str, ...] = option(NAMES, "Custom ops to run on TensorFlow's kernel of the same name.", ())
    run_timeout: float = option(Notation("text", _seconds), "Seconds after which a run counts as hung.", 120)
    runtime_python: Path | None = option(PATH, PRIVATE)  # The interpreter of another environment.


@dataclass(frozen=True)
class Limits:
    """The user's verdict arguments for one output. None leaves the default."""

    rtol: float | None = option(
        by_output(number(0)), f"Replaces the default rule with atol + rtol * |reference|. {_BY_OUTPUT}"
    )
    atol: float | None = option(by_output(number(0)), f"The same rule's absolute part, for integers too. {_BY_OUTPUT}")
    min_sqnr_db: float | None = option(
        by_output(number()), f"The floor for a quantized output. Default: 35 for float16, else 15. {_BY_OUTPUT}"
    )
    top_k: int | None = option(
        by_output(number(1, whole=True)), f"Judge scores by whether their k largest are the same set. {_BY_OUTPUT}"
    )
    max_mismatch_fraction: float | None = option(
        by_output(number(0, 1)), f"The share of values, or of top-k sets, that may differ. {_BY_OUTPUT}"
    )
    allow_constant_outputs: bool | None = option(by_output(truth), f"Accept outputs that never move. {_BY_OUTPUT}")


@dataclass(frozen=True)
class VerdictOptions:
    """`limits` maps a field of Limits to its values, by `name`, `signature/name` or EVERY_OUTPUT."""

    ignore_outputs: tuple[str, ...] = option(TENSOR_NAMES, "Outputs to leave unjudged.", ())
    compare: str | None = option(TEXT, "Your own verdict, as module:function from --py_srcs.")
    compare_function: Callable[..., Any] | None = None  # What `compare` names.
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    quantized_by_mode: bool = False  # The user's own flags give a float model, which their tolerances were meant for.


def _expected_failure(text: str, _: str) -> Finding:
    kind, _, reason = (part.strip() for part in text.partition(":"))
    return Finding(parse_choice(kind, FINDING_KINDS, "expected_failures: there is no kind"), reason)


@dataclass(frozen=True)
class ResultOptions:
    """What becomes of the verdict."""

    report_dir: Path | None = option(PATH, "A folder for report.json, report.html and the failing sample.")
    baseline: Path | None = option(PATH, "A record of quantized outputs' quality, below which they may not fall.")
    update_baseline: bool = option(SWITCH, "Write this run's figures to --baseline.", False)
    diagnose: bool = option(SWITCH, "After a mismatch, look for the first wrong op.", True)
    expected_failure: Finding | None = option(Notation("text", _expected_failure), PRIVATE)

    def __post_init__(self) -> None:
        if self.update_baseline and not self.baseline:
            raise RequestError("--update_baseline needs the file to write. Give it as --baseline.")


@dataclass(frozen=True)
class BuildOptions:
    """What the Bazel rules have made ahead of the test, and the test's own names."""

    conversion_status: Path | None = option(PATH, PRIVATE)
    conversion_log: Path | None = option(PATH, PRIVATE)
    reference_cache: Path | None = option(PATH, PRIVATE)
    default_mode_model: Path | None = option(PATH, PRIVATE)
    test_label: str | None = option(TEXT, PRIVATE)
    test_suffix: str | None = option(TEXT, PRIVATE)
