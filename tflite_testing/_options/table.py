"""The table of a model test's options, in groups by the stage that reads them.

Each `option` is a flag of the same name, and a keyword of `tflite_testing.diff`. A test holds the table in
private/model_test.bzl equal to this one. The converter's flags are apart: a macro passes them on unread.
`--help` lists a group's flags under the name of its class.
"""

import itertools
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import ExpectedFailure
from tflite_testing._core.results import SHARE_METRICS
from tflite_testing._options import notations
from tflite_testing._options.notations import (
    INTEGER,
    NAMES,
    PATH,
    PATHS,
    SWITCH,
    TEXT,
    Notation,
    by_output,
    number,
    parse_expected_failure,
)
from tflite_testing._options.parsing import parse_choice, parse_number, parse_shapes, tensor_name

if TYPE_CHECKING:
    from tflite_testing._core.tensors import Signature

# The help of a flag that only the Bazel rules pass. Such a flag is private, and `--help` leaves it out.
PRIVATE = "(private)"
INPUT_KINDS = ("random", "edge", "nonfinite")

# Limits, each far above what a model for a device needs.
MAX_RUNS = 100_000
MAX_STEPS = 10_000
MAX_THREADS = 1024
MAX_RECORDED_SAMPLES = 1_000_000
MAX_TENSOR_BYTES = 2**31 - 1
LONGEST_WAIT = 24 * 86_400  # In seconds: as long as the system can wait.
_DEFAULT_STEPS = 10


@dataclass(frozen=True)
class InputRequest:
    """What the user says of one input. Without a name it means the model's only input."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    def check_dtype(self, name: str, dtype: str) -> None:
        """Refuses a stated type that is not the one that the input has in the model."""
        if self.dtype not in (None, dtype):
            raise RequestError(
                f"input_layer_type says that {name} is {self.dtype}, but in the model it is {dtype}. "
                "Correct it, or leave input_layer_type out."
            )


@dataclass(frozen=True)
class SourceOptions:
    """A source model, as a path or as bytes, and the part to test. What is left out is found in the model."""

    model: Path | bytes | None = PATH.option(
        "The source: a binary or text GraphDef, a SavedModel, a .keras or .h5 file, or a float .tflite to quantize.",
        also=("tensorflow_model", "graph_def_file", "saved_model_dir", "keras_model_file"),
    )
    input_layer: tuple[str, ...] = notations.TENSOR_NAMES.option(
        "The inputs, as a,b. Default: those of the model.", also=("input_arrays",)
    )
    input_layer_type: tuple[str, ...] = notations.TYPES.option(
        "The type of each input, as float,int. It is only checked.", also=("input_data_types",)
    )
    input_layer_shape: tuple[str, ...] = notations.TEXTS.option(
        "The shape of each input, as 1,8,8,3:1,?. It fixes dynamic dimensions.", also=("input_shapes",)
    )
    output_layer: tuple[str, ...] = notations.TENSOR_NAMES.option(
        "The outputs to keep, as x,y. Default: the model's own.", also=("output_arrays",)
    )
    signatures: tuple[str, ...] = NAMES.option(
        "The signatures to use. Default: all.", also=("saved_model_signature_key",)
    )
    saved_model_tag_set: str | None = TEXT.option("The tags of a SavedModel's graph. Default: its only one, or serve.")
    enable_v1_converter: bool = SWITCH.option("As in tflite_convert: of a SavedModel, take serving_default alone.")
    py_srcs: tuple[Path, ...] = PATHS.option("Python files to import before the model is loaded.")
    custom_objects: dict[str, str] = notations.by_name("MyLayer=my_layers:MyLayer").option(
        "A Keras model's own layers and functions, as Name=module:attribute."
    )
    allow_unsafe_keras: bool = SWITCH.option("Load a Keras file even if that runs code stored in it.")
    keras_names: "Signature | None" = None  # Of the Keras model from which `model` was exported.

    def __post_init__(self) -> None:
        for flag, names in (("input_layer", self.input_layer), ("output_layer", self.output_layer)):
            for name in (name for name in names if names.count(name) > 1 and self.model):
                raise RequestError(f"{flag} names {name} twice. Name each tensor once.")
        self.inputs()  # Refuses lists of unequal length.

    @property
    def name(self) -> str:
        if self.keras_names is not None:
            return f"the Keras model {self.keras_names.key}"
        if isinstance(self.model, Path):
            return str(self.model)
        return "a TFLite model in memory" if (self.model or b"")[4:8] == b"TFL3" else "a GraphDef in memory"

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

    input_ranges: dict[str, tuple[float, float]] = notations.RANGES.option(
        "Bounds of the values drawn, as ids=0:30521,mask=0:1 (integers inclusive). "
        "Default: -1:1 for floats and 0:100 for integers."
    )
    dim_sizes: dict[str, tuple[tuple[int, ...], ...]] = notations.WHOLE_SHAPES.option(
        "Whole shapes for dynamic inputs, as ids=1,7:2,16,mask=1,7:2,16. The n-th of each input are taken together."
    )
    input_values: dict[str, tuple[str, ...]] = notations.VALUE_LISTS.option(
        'Values to draw an input from: words=FILE for the lines of a file, or words=["a","b"] for a JSON list.'
    )
    seed: int = notations.integer(0).option("Seed of the synthetic samples.", 0)
    calibration_data: tuple[Path, ...] = PATHS.option("Real samples to calibrate on, in the forms of --input_data.")


def _input_kinds(texts: list[str], _: str) -> tuple[str, ...]:
    kinds = [
        parse_choice(kind.lower(), INPUT_KINDS, "input_kinds: there is no kind") for kind in notations.read_names(texts)
    ]
    return tuple(kind for kind in INPUT_KINDS if kind in ("random", *kinds))


@dataclass(frozen=True)
class RunOptions:
    """Which calls a model test makes."""

    input_data: tuple[Path, ...] = PATHS.option(
        "Real samples: .npz and .npy files keyed by input name, image files, or folders of either."
    )
    labels: str | None = Notation("text", lambda text, _: tensor_name(text) or None).option(
        "The array of --input_data that holds the true answers. Pictures go by their folders."
    )
    num_runs: int = INTEGER.option(
        "How many samples each of the two passes runs.", 100, flag="num_runs_per_pass", also=("num_runs",)
    )
    input_kinds: tuple[str, ...] = Notation("texts", _input_kinds).option(
        "random, and the hard kinds to add to it: edge, nonfinite.", ("random",)
    )
    feedback: dict[str, str] = notations.by_name("cache_out=cache", lambda _, fed: tensor_name(fed)).option(
        "Outputs to feed to the next call, as cache_out=cache."
    )
    steps: int | None = INTEGER.option(f"The calls in a rollout. Default: {_DEFAULT_STEPS} with --feedback, else 1.")
    replay: Path | None = PATH.option("Run only the failing sample that an earlier test saved.")
    repeats: bool = True  # Whether each interpreter is called a second time.
    split_batches: bool = True  # Whether a lone recorded batch may be cut into several samples.

    def __post_init__(self) -> None:
        runs, steps = self.num_runs, self.step_count
        if self.labels and not self.input_data:
            raise RequestError("labels names an array of input_data. Give the samples and their labels there.")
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
    """The converted model, and the references that take the source's place."""

    tflite_model: Path | bytes | None = PATH.option("The model to test. Without it, the source is converted first.")
    reference_tflite_model: Path | bytes | None = PATH.option("Compare with this TFLite model, not with the source.")
    expected_outputs: tuple[Path, ...] = PATHS.option("Compare with these recorded outputs of input_data.")
    reference_function: str | None = Notation("text", lambda text, _: text.strip() or None).option(
        "Compare with this module:function from --py_srcs, which takes a dict of arrays and gives one."
    )

    def references(self) -> list[str]:
        """The keywords of those that are given."""
        return [name for name, value in vars(self).items() if value and name != "tflite_model"]


def _seconds(text: str, flag: str) -> float:
    if not 0 < (seconds := parse_number(text, flag)) <= LONGEST_WAIT:
        raise RequestError(f"{flag} is {text}. Give a number of seconds above 0, and up to 24 days.")
    return seconds


def _command(text: str, flag: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise RequestError(f"{flag}: {error}. Quote its words as for a shell.") from None
    if not words:
        raise RequestError(f'{flag} is empty. Give a command that starts Python, as in "ssh board python3".')
    return tuple(words)


def _one_of(*choices: str) -> Notation:
    return Notation("text", lambda text, flag: parse_choice(text.strip().lower(), choices, f"{flag}: there is no"))


@dataclass(frozen=True)
class TargetOptions:
    """The devices other than this machine's CPU."""

    devices: tuple[str, ...] = NAMES.option(
        "Any of gpu, gpu_fp16, arm64 and micro. Only these run, unless --delegate is given too.",
        flag="device",
        also=("devices",),
    )
    device_command: tuple[str, ...] = Notation("text", _command, ()).option(
        'A machine of your own, by a command that starts its Python, such as "ssh board python3".'
    )
    device_precision: str | None = _one_of("float32", "float16").option(
        "What that machine computes floats in: float32 or float16. Default: measured."
    )
    gpu_driver: str = _one_of("lavapipe", "host").option("lavapipe, or host for this machine's own.", "lavapipe")
    arm_cpu: str | None = TEXT.option("The core that arm64 emulates, as QEMU names it. Default: cortex-a76.")
    device_samples: int | None = notations.integer(1, MAX_RECORDED_SAMPLES).option(
        "How many of the samples a device takes. Default: all that it can run in about 15 seconds."
    )
    device_file: tuple[Path, ...] = PATHS.option(PRIVATE)  # Each describes a tflite_device.
    device_runtimes: tuple[Path, ...] = PATHS.option(PRIVATE)  # Each marks a runtime that Bazel has installed.

    def __post_init__(self) -> None:
        if self.device_precision and not self.device_command:
            raise RequestError(
                "--device_precision describes the machine of --device_command. For a GPU, give --device=gpu_fp16."
            )


@dataclass(frozen=True)
class DeviceOptions:
    """Where and how a converted model runs, in a model test and in an op test."""

    delegate: str | None = TEXT.option(
        "none, xnnpack or a delegate library's path. Default: both of the first, or by an archive's name."
    )
    delegate_options: dict[str, str] = notations.by_name("threads=2").option("A delegate library's, as name=value,...")
    num_threads: int | None = notations.integer(1, MAX_THREADS).option("The interpreter's threads. Default: one.")
    host_custom_ops: tuple[str, ...] = NAMES.option("Custom ops to run on TensorFlow's kernel of the same name.")
    run_timeout: float = Notation("text", _seconds).option("Seconds after which a run counts as hung.", 120)
    runtime_python: Path | None = PATH.option(PRIVATE)  # The interpreter of another environment.
    targets: TargetOptions = field(default_factory=TargetOptions)


@dataclass(frozen=True)
class Limits:
    """The user's verdict arguments for one output. None leaves the default."""

    rtol: float | None = by_output(number(0)).option("Replaces the default rule with atol + rtol * |reference|.")
    atol: float | None = by_output(number(0)).option("The same rule's absolute part, for integers too.")
    min_sqnr_db: float | None = by_output(number()).option(
        "The floor for a quantized output. Default: 35 for float16, else 15."
    )
    top_k: int | None = by_output(number(1, whole=True)).option(
        "Judge scores by whether their k largest are the same set."
    )
    max_mismatch_fraction: float | None = by_output(number(0, 1)).option(
        "The share of values, or of top-k sets, that may differ."
    )
    allow_constant_outputs: bool | None = notations.by_output(notations.truth).option("Accept outputs that never move.")


def _metric(text: str, flag: str) -> str:
    name = re.sub(r"[-_ ]", "", text.lower())
    return text.strip() if ":" in text else parse_choice(name, (*SHARE_METRICS, "mae"), f"{flag}: there is no metric")


@dataclass(frozen=True)
class AccuracyOptions:
    """What is made of the labels."""

    metric: str = Notation("text", _metric).option("top1, top5, mae, or module:function from --py_srcs.", "top1")
    max_accuracy_drop: float | None = Notation("text", number(0)).option(
        "How much worse than the reference's the metric may be: 0.01 is one point of top1."
    )
    min_accuracy: float | None = Notation("text", number()).option("The worst that the metric may be, such as 0.95.")
    metric_function: Callable[..., Any] | None = None  # What `metric` names, if it is the user's own.

    def __post_init__(self) -> None:
        drop, least = self.max_accuracy_drop or 0, self.min_accuracy or 0
        if self.metric in SHARE_METRICS and (drop >= 1 or not 0 <= least <= 1):
            name, value = ("max_accuracy_drop", drop) if drop >= 1 else ("min_accuracy", least)
            raise RequestError(f"{name} is {value:g}, and {self.metric} runs from 0 to 1. For 1%, give 0.01.")

    @property
    def has_limits(self) -> bool:
        return self.max_accuracy_drop is not None or self.min_accuracy is not None

    @property
    def is_asked(self) -> bool:
        return self.has_limits or self.metric != "top1"


@dataclass(frozen=True)
class VerdictOptions:
    """`limits` maps a field of Limits to its values, by `name`, `signature/name` or EVERY_OUTPUT."""

    ignore_outputs: tuple[str, ...] = notations.TENSOR_NAMES.option("Outputs to leave unjudged.")
    compare: str | None = TEXT.option("Your own verdict, as module:function from --py_srcs.")
    audit: bool = SWITCH.option("Check a quantized model's constants, wiring and ops to within rounding.", True)
    compare_function: Callable[..., Any] | None = None  # What `compare` names.
    accuracy: AccuracyOptions = field(default_factory=AccuracyOptions)
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    quantized_by_mode: bool = False  # The user's own flags give a float model, which their tolerances were meant for.


@dataclass(frozen=True)
class ResultOptions:
    """What becomes of the verdict."""

    report_dir: Path | None = PATH.option("A folder for report.json, report.html and the failing sample.")
    report_samples: bool = SWITCH.option("Let the reports show real samples: their images, paths and labels.")
    baseline: Path | None = PATH.option("A record of quantized outputs' quality, below which they may not fall.")
    update_baseline: bool = SWITCH.option("Write this run's figures to --baseline.")
    diagnose: bool = SWITCH.option("After a mismatch, look for the first wrong op.", True)
    expected_failure: ExpectedFailure | None = Notation("text", parse_expected_failure).option(PRIVATE)

    def __post_init__(self) -> None:
        if self.update_baseline and not self.baseline:
            raise RequestError("--update_baseline needs the file to write. Give it as --baseline.")


@dataclass(frozen=True)
class BuildOptions:
    """What the Bazel rules have made ahead of the test, and the test's own names."""

    conversion_status: Path | None = PATH.option(PRIVATE)
    conversion_log: Path | None = PATH.option(PRIVATE)
    reference_cache: Path | None = PATH.option(PRIVATE)
    default_mode_model: Path | None = PATH.option(PRIVATE)
    float_model: Path | None = PATH.option(PRIVATE)  # Empty if the source does not convert.
    test_label: str | None = TEXT.option(PRIVATE)
    test_suffix: str | None = TEXT.option(PRIVATE)
