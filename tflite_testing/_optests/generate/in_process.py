"""Generates archives without workers, for a program that calls `generate_examples_lib` or a set's function directly."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
from tflite_testing._optests import failures
from tflite_testing._optests.archive.cases import Variant, split_stem
from tflite_testing._optests.archive.zip_file import ArchiveWriter, new_archive
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.case import Case, untracked
from tflite_testing._optests.generate import building
from tflite_testing._optests.generate.building import SetCall, TaskCache
from tflite_testing._optests.generate.tasks import Task, VariantOutcomes, check_size, converter_release
from tflite_testing._optests.upstream import MultiGenState, Options


@dataclass(eq=False)
class _MergedState(MultiGenState):
    writer: ArchiveWriter | None = None


def collect(options: Options, cases: Sequence[Case], expected_rejections: int = 0) -> None:
    """Passes a set's cases to the generator that is running the set, or else writes them to an archive directly."""
    if call := registry.current_call.get():
        building.collect(call, options, cases, expected_rejections)
    else:
        _write_cases(options, cases, expected_rejections)


def generate_set(options: Options) -> None:
    """Generates the one set that `options` names, through `multi_gen_state` or else `zip_to_output`."""
    state = options.multi_gen_state
    name, switches = (state.test_name or "", {}) if state else split_stem(_archive_path(options).stem)
    test_set = registry.find(f"make_{name}_tests")
    if test_set is None:
        raise RuntimeError(f"There is no test set {name!r}. {nearest(name, registry.known_names())}")
    if switches:
        options = copy.copy(options)
        vars(options).update(switches)
    with forward_compatibility(options.make_forward_compat_test):
        test_set.make_tests(options)


def generate_merged(options: Options, test_sets: Sequence[str]) -> None:
    """Generates several sets into the one archive that `options` names."""
    with new_archive(_archive_path(options), converter_release()) as writer:
        state = _MergedState(writer.archive, zip_manifest=writer.manifest, writer=writer)
        for stem in dict.fromkeys(test_sets):
            state.test_name, switches = split_stem(stem)
            state.label_base_path = str(_archive_path(options).with_name(f"{stem}.zip"))
            own_options = copy.copy(options)
            vars(own_options).update(switches, multi_gen_state=state)
            generate_set(own_options)


def _write_cases(options: Options, cases: Sequence[Case], expected_rejections: int) -> None:
    state = options.multi_gen_state
    stem = Path(state.label_base_path or "").stem if state else _archive_path(options).stem
    name = (state and state.test_name) or split_stem(stem)[0]
    test_set = registry.registered(f"make_{name}_tests") or registry.TestSet(name, lambda options: None)
    variant = Variant(name, stem, untracked(options))

    listing_call = SetCall(test_set, variant, Task((), (variant,)), TaskCache(Path()))
    building.collect(listing_call, options, cases, expected_rejections)
    listing = listing_call.listing
    try:
        check_size(variant, listing)
    except RequestError as error:
        raise RuntimeError(str(error)) from None
    outcomes = VariantOutcomes(variant, listing, converter_release())
    with _writer(options) as writer:
        for case in {case.key: case for case in cases}.values():
            with building.new_cache() as cache:
                built = building.build(replace(listing_call, cache=cache), options, case, listing.numbers[case.key])
            if built:
                writer.add(stem, built)
                outcomes.add(built)
        report_name = f"report_{name}.html" if state else "report.html"
        writer.end_set(stem, None if options.no_conversion_report else report_name)
    if state:
        state.parameter_count += len(cases)
    if outcomes.failures():
        raise RuntimeError(failures.describe(outcomes.failures()))


@contextlib.contextmanager
def _writer(options: Options) -> Iterator[ArchiveWriter]:
    state = options.multi_gen_state
    if state is None or state.archive is None:
        with new_archive(_archive_path(options), converter_release()) as writer:
            yield writer
    else:  # A caller that opened the archive itself also writes its manifest.
        yield getattr(state, "writer", None) or ArchiveWriter(state.archive, state.zip_manifest)


def _archive_path(options: Options) -> Path:
    if options.output_path is None or not options.zip_to_output:
        raise RuntimeError("Set options.output_path to a folder, and options.zip_to_output to a name such as add.zip.")
    return Path(options.output_path) / options.zip_to_output
