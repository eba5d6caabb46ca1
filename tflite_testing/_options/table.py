"""The options of a model test, grouped by the stage that reads them.

Each `option` is a flag of the same name, and an argument of `tflite_testing.diff`. `--help` lists a group's flags under
the name of its class. A test checks that the table in private/model_test.bzl matches this one. The converter's flags
are defined in `_cli`, since a macro passes them on without reading them.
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
from tflite_testing._core.results import FRACTION_METRICS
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

# Sanity limits, far above what an on-device model needs.
MAX_RUNS = 100_000
MAX_STEPS = 10_000
MAX_THREADS = 1024
MAX_RECORDED_SAMPLES = 1_000_000
MAX_TENSOR_BYTES = 2**31 - 1
LONGEST_WAIT = 24 * 86_400  # In seconds: the longest timeout that the operating system supports.
_DEFAULT_STEPS = 10


@dataclass(frozen=True)
class InputRequest:
    """The name, type and shape that the user gave for one input. Without a name, it means the model's only input."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    def check_dtype(self, name: str, dtype: str) -> None:
        """Raises RequestError if the user gave a type other than `dtype`, which the input has in the model."""
        if self.dtype not in (None, dtype):
            raise RequestError(
                f"input_layer_type says that {name} is {self.dtype}, but in the model it is {dtype}. "
                "Correct it, or leave input_layer_type out."
            )


@dataclass(frozen=True)
class SourceOptions:
    """The source model, as a path or as bytes, and which part of it to test. The defaults come from the model."""

    model: Path | bytes | None = PATH.option(
        "The source model: a .pt2 file from torch.export.save, an .onnx file, a SavedModel, a .keras or .h5 file, a "
        "binary or text GraphDef, or a float .tflite file for post-training quantization.",
        also=("tensorflow_model", "graph_def_file", "saved_model_dir", "keras_model_file"),
    )
    input_layer: tuple[str, ...] = notations.TENSOR_NAMES.option(
        "The names of the inputs, such as a,b. In a GraphDef, these can be any tensors. For PyTorch and ONNX, a "
        "list of all inputs gives their order in the TFLite model. Default: the model's inputs.",
        also=("input_arrays",),
    )
    input_layer_type: tuple[str, ...] = notations.TYPES.option(
        "The type of each input, such as float,int. It is checked against the model, and does not cast the "
        "input. A subclassed Keras model, which records no types, takes them from here.",
        also=("input_data_types",),
    )
    input_layer_shape: tuple[str, ...] = notations.TEXTS.option(
        "The shape of each input, with colons between shapes, such as 1,8,8,3:1,?. Use it to give dynamic dimensions "
        "a fixed size; ? leaves a dimension as it is.",
        also=("input_shapes",),
    )
    output_layer: tuple[str, ...] = notations.TENSOR_NAMES.option(
        "The names of the outputs to keep, such as x,y. Default: the model's outputs.", also=("output_arrays",)
    )
    signatures: tuple[str, ...] = NAMES.option(
        "The signatures to convert and test, such as encode,decode. Default: all.", also=("saved_model_signature_key",)
    )
    saved_model_tag_set: str | None = TEXT.option(
        "The tags that select a graph in a SavedModel. Default: the only graph, or else serve."
    )
    enable_v1_converter: bool = SWITCH.option(
        "Use only the serving_default signature of a SavedModel, as tflite_convert does with this flag."
    )
    py_srcs: tuple[Path, ...] = PATHS.option(
        "Python files to import before the model is loaded, such as those that define custom layers or a --compare "
        "function."
    )
    custom_objects: dict[str, str] = notations.by_name("MyLayer=my_layers:MyLayer").option(
        "The custom layers and functions of a Keras model, as Name=module:attribute."
    )
    allow_unsafe_keras: bool = SWITCH.option(
        "Load a Keras file even if that runs Python code stored in it, such as a Lambda layer."
    )
    allow_unsafe_torch: bool = SWITCH.option(
        "Load a .pt2 file even if that could run code stored in it, such as a pickled object."
    )
    channels_last: tuple[str, ...] = notations.TENSOR_NAMES.option(
        "The inputs and outputs of a PyTorch or ONNX model that have their channels last (NHWC) in the TFLite model. "
        "A conversion gives them that layout. Default: inferred from the shapes."
    )
    framework_python: Path | None = PATH.option(
        "The Python that has PyTorch and litert-torch, or ONNX Runtime and onnx2tf. Default: this one if it has them, "
        "or else a pinned runtime, which is installed at first use."
    )
    framework_runtimes: tuple[Path, ...] = PATHS.option(PRIVATE)  # Each marks a runtime that Bazel has installed.
    keras_names: "Signature | None" = None  # The signature of the Keras model from which `model` was exported.

    def __post_init__(self) -> None:
        for flag, names in (("input_layer", self.input_layer), ("output_layer", self.output_layer)):
            repeated = [name for name in names if names.count(name) > 1]
            if repeated and self.model:
                raise RequestError(f"{flag} names {repeated[0]} twice. Name each tensor once.")
        self.inputs()  # Raises RequestError for lists of unequal length.

    @property
    def name(self) -> str:
        """How messages refer to the source model."""
        if self.keras_names is not None:
            return f"the Keras model {self.keras_names.key}"
        if isinstance(self.model, Path):
            return str(self.model)
        return "a TFLite model in memory" if (self.model or b"")[4:8] == b"TFL3" else "a GraphDef in memory"

    def inputs(self) -> list[InputRequest]:
        """Combines input_layer, input_layer_type and input_layer_shape into one request for each input."""
        names, dtypes, texts = self.input_layer, self.input_layer_type, self.input_layer_shape
        # Empty text is a scalar's shape only if exactly one input is named. Otherwise it means that no shape is given.
        is_unset = [text.strip() for text in texts] == [""] and len(names) != 1
        shapes = [shape for text in texts for shape in parse_shapes(text, "input_layer_shape") if not is_unset]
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
    """How inputs are generated for tests and for calibration. Dicts are keyed by `name` or `signature/name`."""

    input_ranges: dict[str, tuple[float, float]] = notations.RANGES.option(
        "The range of the synthetic values of each input, such as ids=0:30521,mask=0:1. Integer ranges include both "
        "ends. Default: inferred from the model, or else -1:1 for floats and 0:100 for integers."
    )
    dim_sizes: dict[str, tuple[tuple[int, ...], ...]] = notations.FULL_SHAPES.option(
        "The full shapes at which to run inputs with dynamic dimensions, such as ids=1,7:2,16,mask=1,7:2,16. The n-th "
        "shapes of all inputs are used together."
    )
    input_values: dict[str, tuple[str, ...]] = notations.VALUE_LISTS.option(
        "The values from which to sample an input: words=FILE for a file with one value on each line, or "
        'words=["a","b"] for a JSON list.'
    )
    seed: int = notations.integer(0).option("The random seed for the synthetic samples.", 0)
    calibration_data: tuple[Path, ...] = PATHS.option(
        "The representative dataset for post-training quantization: a few hundred real samples, in any format that "
        "--input_data accepts. Default: synthetic samples."
    )


def _input_kinds(texts: list[str], _: str) -> tuple[str, ...]:
    kinds = [
        parse_choice(kind.lower(), INPUT_KINDS, "input_kinds: there is no kind") for kind in notations.read_names(texts)
    ]
    return tuple(kind for kind in INPUT_KINDS if kind in ("random", *kinds))


@dataclass(frozen=True)
class RunOptions:
    """Which samples a model test runs, and in what call sequences."""

    input_data: tuple[Path, ...] = PATHS.option(
        "Test data to run instead of synthetic samples: .npz and .npy files keyed by input name, images, WAV files, "
        "or folders of them."
    )
    labels: str | None = Notation("text", lambda text, _: tensor_name(text) or None).option(
        "The name of the array in --input_data that contains the ground-truth labels, for measuring accuracy. Images "
        "and WAV files are labelled by their folder names."
    )
    num_runs: int = INTEGER.option(
        "The number of random samples. Each runs twice: on a new interpreter, and on one that has been called before. "
        "With --input_data, every sample runs, and this many run twice.",
        100,
        flag="num_runs_per_pass",
        also=("num_runs",),
    )
    input_kinds: tuple[str, ...] = Notation("texts", _input_kinds).option(
        "The kinds of synthetic samples. Besides random, you can add edge (zeros, ties, range bounds and extreme "
        "magnitudes) and nonfinite (NaN, inf and huge values).",
        ("random",),
    )
    feedback: dict[str, str] = notations.by_name("cache_out=cache", lambda _, text: tensor_name(text)).option(
        "Outputs to feed back as inputs of the next call, written as output=input, such as cache_out=cache."
    )
    steps: int | None = INTEGER.option(
        "The number of consecutive calls in a rollout, for a stateful or autoregressive model. Default: "
        f"{_DEFAULT_STEPS} with --feedback, otherwise 1."
    )
    replay: Path | None = PATH.option(
        "Run only the sample in this failing_sample.npz, which an earlier failing test saved."
    )
    repeats: bool = True  # Whether each interpreter is called a second time.
    split_batches: bool = True  # Whether test data that is a single batch may be split into several samples.

    def __post_init__(self) -> None:
        runs, steps = self.num_runs, self.step_count
        if self.labels and not self.input_data:
            raise RequestError("labels needs input_data. Give input_data that contains the samples and their labels.")
        if not 1 <= runs <= MAX_RUNS:
            raise RequestError(f"num_runs (--num_runs_per_pass) is {runs}. Give a number from 1 to {MAX_RUNS:,}.")
        if not (2 if self.feedback else 1) <= steps <= MAX_STEPS:
            raise RequestError(f"steps is {steps}. Give a number from 1 (2 with feedback) to {MAX_STEPS:,}.")
        if runs * steps > MAX_RUNS:
            raise RequestError(
                f"{runs:,} runs of {steps:,} steps exceed the limit of {MAX_RUNS:,} calls. Lower num_runs."
            )

    @property
    def step_count(self) -> int:
        return (_DEFAULT_STEPS if self.feedback else 1) if self.steps is None else self.steps


@dataclass(frozen=True)
class ModelOptions:
    """The TFLite model to test, and the references that can replace the source model."""

    tflite_model: Path | bytes | None = PATH.option(
        "The TFLite model to test. Default: convert the source model, and test the result."
    )
    reference_tflite_model: Path | bytes | None = PATH.option(
        "A TFLite model to compare with, instead of the source model."
    )
    expected_outputs: tuple[Path, ...] = PATHS.option(
        "Saved outputs to compare with, instead of the source model: .npz or .npy files with the outputs for each "
        "sample of --input_data."
    )
    reference_function: str | None = Notation("text", lambda text, _: text.strip() or None).option(
        "A Python function to compare with, instead of the source model, as module:function from --py_srcs. It takes "
        "a dict of input arrays and returns a dict of output arrays."
    )

    def references(self) -> list[str]:
        """Returns the names of the reference options that the user has set."""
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
    """Which devices to test on besides this machine's CPU, and their settings."""

    devices: tuple[str, ...] = NAMES.option(
        "The devices to test on: any of gpu, gpu_fp16, arm64 and micro (TFLite Micro). Only these run, unless "
        "--delegate is also given.",
        flag="device",
        also=("devices",),
    )
    device_command: tuple[str, ...] = Notation("text", _command, ()).option(
        'Test on your own machine or board, through a command that starts Python on it, such as "ssh board python3".'
    )
    device_precision: str | None = _one_of("float32", "float16").option(
        "The precision in which the machine of --device_command computes: float32 or float16. Default: detected "
        "automatically."
    )
    gpu_driver: str = _one_of("lavapipe", "host").option(
        "The Vulkan driver for the GPU devices: lavapipe, which emulates a GPU on the CPU, or host for the driver of "
        "this machine.",
        "lavapipe",
    )
    arm_cpu: str | None = TEXT.option(
        "The CPU core that the arm64 device emulates, by its QEMU name. Default: cortex-a76."
    )
    device_samples: int | None = notations.integer(1, MAX_RECORDED_SAMPLES).option(
        "The number of samples to run on each device. Default: as many as it can run in about 15 seconds, or all of "
        "them if there is an accuracy limit."
    )
    device_file: tuple[Path, ...] = PATHS.option(PRIVATE)  # Each describes a tflite_device.
    device_runtimes: tuple[Path, ...] = PATHS.option(PRIVATE)  # Each marks a runtime that Bazel has installed.

    def __post_init__(self) -> None:
        if self.device_precision and not self.device_command:
            raise RequestError(
                "--device_precision applies only to --device_command. For a GPU, give --device=gpu_fp16."
            )


@dataclass(frozen=True)
class DeviceOptions:
    """Where and how a converted model runs, in a model test and in an op test."""

    delegate: str | None = TEXT.option(
        "The delegate to test: none (builtin kernels), xnnpack, both with a comma, or the path of a delegate library. "
        "Default: none,xnnpack; for an op test archive, the delegate in its name."
    )
    delegate_options: dict[str, str] = notations.by_name("threads=2").option(
        "Options for the delegate library, as name=value,..."
    )
    num_threads: int | None = notations.integer(1, MAX_THREADS).option(
        "The number of threads that the interpreter uses. Default: 1."
    )
    host_custom_ops: tuple[str, ...] = NAMES.option("Custom ops to run with the TensorFlow kernel of the same name.")
    run_timeout: float = Notation("text", _seconds).option("The time in seconds after which a run counts as hung.", 120)
    runtime_python: Path | None = PATH.option(PRIVATE)  # The interpreter of another environment.
    targets: TargetOptions = field(default_factory=TargetOptions)


@dataclass(frozen=True)
class Limits:
    """The user's tolerances for one output. None means the default."""

    rtol: float | None = by_output(number(0)).option(
        "Relative tolerance. Replaces the default comparison with |error| <= atol + rtol * |reference|."
    )
    atol: float | None = by_output(number(0)).option(
        "Absolute tolerance, in the same formula as --rtol. It can also apply to integer outputs."
    )
    min_sqnr_db: float | None = by_output(number()).option(
        "The minimum signal-to-quantization-noise ratio (SQNR) of a quantized output, in dB. Default: 35 for float16, "
        "otherwise 15."
    )
    top_k: int | None = by_output(number(1, whole=True)).option(
        "Compare scores only by whether the same k elements are the largest, in any order."
    )
    max_mismatch_fraction: float | None = by_output(number(0, 1)).option(
        "The fraction of values, or of top-k sets, that may differ, from 0 to 1."
    )
    allow_constant_outputs: bool | None = by_output(notations.boolean).option(
        "Accept outputs that are the same for every sample, which otherwise count as unchecked."
    )


def _metric(text: str, flag: str) -> str:
    name = re.sub(r"[-_ ]", "", text.lower())
    return (
        text.strip() if ":" in text else parse_choice(name, (*FRACTION_METRICS, "mae"), f"{flag}: there is no metric")
    )


@dataclass(frozen=True)
class AccuracyOptions:
    """How accuracy is measured on labelled samples, and its limits."""

    metric: str = Notation("text", _metric).option(
        "The accuracy metric for labelled samples: top1, top5, mae (mean absolute error), or your own module:function "
        "from --py_srcs.",
        "top1",
    )
    max_accuracy_drop: float | None = Notation("text", number(0)).option(
        "Fail if the model's metric is worse than the reference's by more than this. For top1, 0.01 is one percentage "
        "point."
    )
    min_accuracy: float | None = Notation("text", number()).option(
        "Fail if the model's metric is worse than this value, such as 0.95. For mae, worse means larger."
    )
    metric_function: Callable[..., Any] | None = None  # The user's function, if `metric` names one.

    def __post_init__(self) -> None:
        drop, minimum = self.max_accuracy_drop or 0, self.min_accuracy or 0
        if self.metric in FRACTION_METRICS and (drop >= 1 or not 0 <= minimum <= 1):
            name, value = ("max_accuracy_drop", drop) if drop >= 1 else ("min_accuracy", minimum)
            raise RequestError(f"{name} is {value:g}, but {self.metric} ranges from 0 to 1. For 1%, give 0.01.")

    @property
    def has_limits(self) -> bool:
        return self.max_accuracy_drop is not None or self.min_accuracy is not None

    @property
    def scores_whole_dataset(self) -> bool:
        """Whether the user's metric is marked with `tflite_testing.dataset_metric`."""
        return getattr(self.metric_function, "scores_whole_dataset", False)

    @property
    def is_asked(self) -> bool:
        """Whether the user has set an accuracy limit, or a metric other than the default."""
        return self.has_limits or self.metric != "top1"


@dataclass(frozen=True)
class VerdictOptions:
    """How the model's outputs are compared with the reference's.

    `limits` maps each field of Limits to its values, keyed by `name`, `signature/name` or EVERY_OUTPUT.
    """

    ignore_outputs: tuple[str, ...] = notations.TENSOR_NAMES.option("Outputs to leave out of the comparison.")
    compare: str | None = TEXT.option(
        "Your own comparison function, as module:function from --py_srcs. It takes dicts of the expected and the "
        "actual outputs, and returns whether they match."
    )
    audit: bool = SWITCH.option(
        "Check that a quantized model's constants, graph structure and ops differ from the float model's only by "
        "rounding.",
        True,
    )
    compare_function: Callable[..., Any] | None = None  # The function that `compare` names.
    accuracy: AccuracyOptions = field(default_factory=AccuracyOptions)
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    quantized_by_mode: bool = False  # Only the mode quantizes, so the user's tolerances were meant for a float model.


@dataclass(frozen=True)
class ResultOptions:
    """What happens after the comparison: reports, baselines, diagnosis and expected failures."""

    report_dir: Path | None = PATH.option(
        "The folder in which to write report.json, report.html and the failing sample."
    )
    report_samples: bool = SWITCH.option("Include your test data in the reports: its images, paths and labels.")
    baseline: Path | None = PATH.option(
        "A JSON file that records the quality (SQNR, agreement, accuracy) of quantized outputs. The test fails if "
        "they regress."
    )
    update_baseline: bool = SWITCH.option("Write the results of this run to the --baseline file.")
    diagnose: bool = SWITCH.option("After a mismatch, search for the first op that computes a wrong result.", True)
    expected_failure: ExpectedFailure | None = Notation("text", parse_expected_failure).option(PRIVATE)

    def __post_init__(self) -> None:
        if self.update_baseline and not self.baseline:
            raise RequestError("--update_baseline needs the file to write. Give it as --baseline.")


@dataclass(frozen=True)
class BuildOptions:
    """The files that the Bazel rules build before the test runs, and the test's label and suffix."""

    conversion_status: Path | None = PATH.option(PRIVATE)
    conversion_log: Path | None = PATH.option(PRIVATE)
    reference_cache: Path | None = PATH.option(PRIVATE)
    default_mode_model: Path | None = PATH.option(PRIVATE)
    float_model: Path | None = PATH.option(PRIVATE)  # Empty if the source does not convert.
    test_label: str | None = TEXT.option(PRIVATE)
    test_suffix: str | None = TEXT.option(PRIVATE)
