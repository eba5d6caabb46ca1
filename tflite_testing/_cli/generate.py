"""Writes op test archives, one for each test set, conversion mode and delegate.

usage: tflite-testing generate [DIR] [FLAGS]

The archives go into DIR, or by default into ./op_test_archives.
"""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import framework_flags
from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.files import caller_path
from tflite_testing._core.prose import counted, first_few
from tflite_testing._frameworks.tensorflow.importing import require_tensorflow
from tflite_testing._optests import failures
from tflite_testing._optests.archive.cases import MODE_SWITCHES, Variant, archive_stem, split_stem
from tflite_testing._options.conversion import DEFAULT_MODE, DELEGATES, MODES, XNNPACK, Mode, parse_mode
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import PRIVATE

if TYPE_CHECKING:
    from tflite_testing._optests.generate.generation import Summary
    from tflite_testing._optests.generate.tasks import Catalog

DEFAULT_DIRECTORY = "op_test_archives"
_SECONDS_BETWEEN_LOG_LINES = 5

_SWITCHES = {
    "run_with_flex": "Use the with-flex mode, which allows TensorFlow ops.",
    "make_forward_compat_test": "Use the forward-compat mode: trace 30 days past TensorFlow's compatibility horizon.",
    "mlir_quantizer": "Use the mlir-quant mode, which quantizes with the MLIR quantizer.",
    "skip_high_dimension_inputs": "Skip cases that have an input with more than four dimensions.",
    "known_bugs_are_errors": "Fail on a converter error even if it is a known bug.",
    "ignore_converter_errors": "Skip cases that do not convert, instead of failing.",
    "save_graphdefs": "Also store each case's GraphDef, as text.",
    "make_edgetpu_tests": "Generate only the int8 cases, with uint8 inputs and outputs.",
    "make_tf_ptq_tests": "Generate only the int8 cases and their float versions, with TF quantization turned on.",
    "hlo_aware_conversion": "With --make_tf_ptq_tests, target HLO.",
    "no_tests_limit": "Allow more than 500 cases in a set.",
}


# The flags that apply to PyTorch's op database too.
_SHARED_SWITCHES = ("known_bugs_are_errors", "ignore_converter_errors")
_TENSORFLOW_FLAGS = ("conversion_modes", "op_test_files", *sorted(_SWITCHES.keys() - _SHARED_SWITCHES))


def define_flags(flags: FlagValues) -> None:
    framework_flags.define(flags, "Whose ops to test: tensorflow, or torch for those of PyTorch's op database.")
    flag_tools.boolean(flags, "resume", "With --framework=torch, skip the ops whose archives are in DIR already.")
    flag_tools.string(flags, "shard", PRIVATE, "0/1")
    flag_tools.repeated(
        flags,
        "test_sets",
        "The test sets to write. With --zip_to_output, they are merged into one archive. Default: all.",
    )
    flag_tools.repeated(
        flags, "conversion_modes", "Any of default, with-flex, forward-compat and mlir-quant, or all. Default: all."
    )
    flag_tools.repeated(flags, "delegates", "Any of none and xnnpack, or all. Default: all.")
    flag_tools.repeated(
        flags, "op_test_files", "Your own Python files of op tests, to use instead of the built-in sets."
    )
    with flag_tools.section(flags, "Options of TensorFlow's generate_examples"):
        flag_tools.string(
            flags, "zip_to_output", "Write only this archive. Its name, <set>[_<mode>][_xnnpack].zip, selects the set."
        )
        for name, help_text in _SWITCHES.items():
            flag_tools.boolean(flags, name, help_text, default=name == "hlo_aware_conversion")
    flag_tools.integer(flags, "jobs", "The number of worker processes. Default: one per core.")
    flag_tools.boolean(
        flags, "all_failures", "List every failed case with its full log. Default: the first few of each kind."
    )
    flag_tools.boolean(flags, "quiet", "Print only failures.")
    flag_tools.boolean(
        flags, "reuse", "Trace and convert a case only once for all the modes in which it is identical.", True
    )
    flag_tools.accept_without_effect(flags)
    # A Bazel rule declares its outputs from --test_sets, so the files must register no other sets.
    flag_tools.boolean(flags, "exact_sets", PRIVATE)
    flag_tools.string(flags, "subfolder", PRIVATE, "")


def run(flags: FlagValues, arguments: list[str]) -> int:
    flag_tools.refuse_arguments(arguments[1:])
    directory = caller_path(arguments[0] if arguments else DEFAULT_DIRECTORY) / flags.subfolder
    if framework_flags.is_torch(flags, _TENSORFLOW_FLAGS, ["resume"]):
        return _generate_from_torch(flags, directory)
    if flags.zip_to_output and (flags.conversion_modes or flags.delegates):
        raise RequestError(
            "--zip_to_output writes one archive, whose name gives its mode. Leave it out, and name the sets with "
            "--test_sets, to use --conversion_modes and --delegates."
        )
    modes_and_delegates = [(mode, delegate) for mode in _modes(flags) for delegate in _delegates(flags)]

    from tflite_testing._core.errors import Crash
    from tflite_testing._optests.define import registry
    from tflite_testing._optests.generate import generation, tasks
    from tflite_testing._workers import pool

    files = tuple(dict.fromkeys(path.absolute() for path in flag_tools.paths(flags, "op_test_files")))
    for file in files:
        file.open("rb").close()  # Reports a wrong path before the slow import of TensorFlow.
    files = files or registry.shipped_files()
    require_tensorflow("Generating op tests")
    started = time.monotonic()
    with pool.Workers(share_tensorflow=True, echo_logs=flags.verbose) as all_workers:
        workers = all_workers.pool(pool.job_count(flags.jobs))
        try:
            catalog = workers[0].call(tasks.read_catalog, files, timeout=generation.TASK_TIMEOUT)
        except Crash as crash:
            raise RequestError(f"Loading the op test files {crash}. --verbose shows its log.") from None
        sets = (
            _single_archive_sets(flags, directory, catalog)
            if flags.zip_to_output
            else _matrix_sets(flags, directory, catalog, modes_and_delegates)
        )
        merged = bool(flags.zip_to_output and flags.test_sets)
        order = generation.Order(files, sets, merged, flags.reuse, bool(flags.zip_to_output or flags.exact_sets))
        summary = generation.generate(order, catalog, workers, _Progress(flags.quiet))
    return _report(flags, summary, _notes(flags, catalog, summary), directory, time.monotonic() - started)


def _generate_from_torch(flags: FlagValues, directory: Path) -> int:
    from tflite_testing._optests.torch_ops import generation
    from tflite_testing._workers import pool

    if flags.zip_to_output and (flags.delegates or flags.resume or not flags.zip_to_output.endswith(".zip")):
        raise RequestError("--zip_to_output names one .zip file for all the ops. Leave out --delegates and --resume.")
    shard, shards = map(int, flags.shard.split("/"))
    order = generation.TorchOrder(
        directory,
        delegates=_delegates(flags),
        ops=flag_tools.names(flags, "test_sets"),
        switches=frozenset(name for name in _SHARED_SWITCHES if flags[name].value),
        shard=(shard, shards),
        resume=flags.resume,
        merged=flags.zip_to_output,
        python=framework_flags.torch_python(flags),
    )
    started = time.monotonic()
    with pool.Workers(echo_logs=flags.verbose) as workers:
        summary = generation.generate(order, workers.pool(pool.job_count(flags.jobs)), _Progress(flags.quiet))
    return _report(flags, summary, [], directory, time.monotonic() - started)


def _report(flags: FlagValues, summary: "Summary", notes: list[str], directory: Path, seconds: float) -> int:
    """Prints the failures and the totals, and returns the exit status."""
    print(failures.describe(summary.failures, flags.all_failures), end="")
    if summary.failures or not flags.quiet:
        print("\n".join([*notes, _summary_line(summary, directory, seconds)]))
    return 1 if summary.failures else 0


def _modes(flags: FlagValues) -> list[Mode]:
    """Returns the requested conversion modes. The default mode is first, since the others reuse its conversions."""
    names = flag_tools.names(flags, "conversion_modes")
    switched = [mode for mode in MODES if mode.name and flags[MODE_SWITCHES[mode.name]].value]
    if names and switched:
        raise RequestError(
            f"--{MODE_SWITCHES[switched[0].name]} picks a mode. Give it or --conversion_modes, not both."
        )
    if switched:
        return switched[:1]
    if not names:
        return [DEFAULT_MODE] if flags.conversion_modes else sorted(MODES, key=lambda mode: mode.name)
    chosen = {mode for name in names for mode in (MODES if name.lower() == "all" else [parse_mode(name)])}
    return sorted(chosen, key=lambda mode: mode.name)


def _delegates(flags: FlagValues) -> list[str]:
    """Returns the requested delegates, with "" for none."""
    spellings = {"all": DELEGATES, "none": ("",), "default": ("",), XNNPACK: (XNNPACK,)}
    names = [name.lower() for name in flag_tools.names(flags, "delegates")] or ["none" if flags.delegates else "all"]
    chosen = [parse_choice(name, spellings, "--delegates: there is no delegate") for name in names]
    return sorted({delegate for name in chosen for delegate in spellings[name]})


def _variant_options(flags: FlagValues, path: Path, switches: dict[str, bool]) -> dict[str, Any]:
    """Returns the options that a set's function receives when it generates the archive at `path`."""
    given = {name: flags[name].value for name in _SWITCHES}
    return {**given, **switches, "output_path": str(path.parent), "zip_to_output": path.name}


def _known_set(name: str, catalog: "Catalog") -> str:
    """Returns the registered name of a test set. Raises RequestError if there is no such set."""
    if not catalog.families:
        raise RequestError("The op test files register no set. Use @op_test or @register_make_test_function().")
    for known in (name, name.lower()):
        if known in catalog.families:
            return known
    raise RequestError(f"There is no test set {name!r}. {nearest(name, sorted(catalog.families))}")


def _parse_stem(stem: str, catalog: "Catalog") -> tuple[str, dict[str, bool]]:
    """Splits an archive's name, without .zip, into the test set and the switches that its suffixes stand for."""
    name, switches = (stem, {}) if stem in catalog.families else split_stem(stem)
    return _known_set(name, catalog), switches


def _single_archive_sets(flags: FlagValues, directory: Path, catalog: "Catalog") -> list[dict[Path, Variant]]:
    """Returns, for each test set that goes into the --zip_to_output archive, its variant by archive path."""
    path = directory / flags.zip_to_output
    if path.suffix != ".zip":
        raise RequestError(f"--zip_to_output must end with .zip, as in {path.stem}.zip.")
    variants: dict[str, Variant] = {}
    for stem in flag_tools.names(flags, "test_sets") or [path.stem]:
        name, switches = _parse_stem(stem, catalog)
        if name in variants and variants[name].stem != stem:
            raise RequestError(f"--test_sets has {variants[name].stem} and {stem}. An archive holds a set in one mode.")
        variants[name] = Variant(name, stem, _variant_options(flags, path, switches))
    return [{path: variant} for variant in variants.values()]


def _matrix_sets(
    flags: FlagValues, directory: Path, catalog: "Catalog", modes_and_delegates: list[tuple[Mode, str]]
) -> list[dict[Path, Variant]]:
    """Returns, for each requested test set, its variant in every mode and delegate, by archive path."""
    wanted = flag_tools.names(flags, "test_sets") or sorted(catalog.families) or [""]
    names = list(dict.fromkeys(_known_set(name, catalog) for name in wanted))
    if flags.exact_sets and (unnamed := sorted(catalog.families.keys() - names)):
        raise RequestError(f"The files also register {', '.join(unnamed)}. Add each to test_sets.")
    sets: list[dict[Path, Variant]] = [{} for _ in names]
    for name, variants in zip(names, sets, strict=True):
        for mode, delegate in modes_and_delegates:
            path = directory / f"{archive_stem(name, mode, delegate)}.zip"
            switches = {MODE_SWITCHES[mode.name]: True} if mode.name else {}
            variants[path] = Variant(name, path.stem, _variant_options(flags, path, switches), delegate)
    return sets


class _Progress:
    """Prints progress: one updating line on a terminal, or a new line every few seconds in a log."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._last_print_time = -float("inf")

    def __call__(self, set_name: str, done: int, total: int) -> None:
        line = f"[{done}/{total}] {set_name}"
        if self._quiet:
            return
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line if done < total else ''}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._last_print_time > _SECONDS_BETWEEN_LOG_LINES:
            self._last_print_time = time.monotonic()
            print(line, file=sys.stderr, flush=True)


def _notes(flags: FlagValues, catalog: "Catalog", summary: "Summary") -> list[str]:
    notes = []
    if flags.make_forward_compat_test:
        notes.append(
            f"--make_forward_compat_test changes only code that calls tf.compat.forward_compatible with a date past "
            f"the horizon. No op of {catalog.converter} does."
        )
    if flags.make_tf_ptq_tests:
        notes.append(
            "--make_tf_ptq_tests picks the cases, and has no effect on the models: "
            f"{catalog.converter} ignores the TF quantization mode."
        )
    if flags["hlo_aware_conversion"].present:
        notes.append(f"--hlo_aware_conversion has no effect: {catalog.converter} ignores the TF quantization mode.")
    if summary.empty:
        notes.append(f"No case is left for {first_few(summary.empty, 5)}.")
    return [f"Note: {note}" for note in notes]


def _summary_line(summary: "Summary", directory: Path, seconds: float) -> str:
    line = (
        f"Wrote {counted(len(summary.archives), 'archive')} to {directory.absolute()} in {seconds:.0f} s: "
        f"{summary.cases} cases, {len(summary.digests)} distinct flatbuffers."
    )
    if summary.excused:
        line += f" Left out for converter errors that are known or ignored: {summary.excused}."
    if summary.failures:
        line += f" FAILED, with {len(summary.failures)} problems."
    return line
