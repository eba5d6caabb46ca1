"""Builds some cases of one set in all of its variants. This module runs in a worker.

The set's function is called once for each variant, as in upstream, so whatever it sets or wraps takes effect. It calls
`collect`, which builds only the requested cases, and reuses whatever cannot differ from an earlier variant.
"""

import contextlib
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.op_test_cases import CaseConverter, ConvertedCase
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility, watching_dates
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import BuiltCase, Variant, active_modes
from tflite_testing._optests.define import registry
from tflite_testing._optests.define.case import SEED, Case, Rejected, TracedCase, output_dtypes, track_reads, untracked
from tflite_testing._optests.define.declaration import format_parameter
from tflite_testing._optests.generate.tasks import Listing, Task
from tflite_testing._optests.upstream import MultiGenState, Options


@dataclass
class TaskCache:
    """The conversions and traces that the variants of one task share."""

    directory: Path
    converter: CaseConverter = field(default_factory=CaseConverter)
    traces: dict[str, list[tuple[dict[str, Any], TracedCase | Rejected]]] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)


@dataclass
class SetCall:
    """One call of a set's function, for one variant, with the cases that the call lists or builds."""

    test_set: registry.TestSet
    variant: Variant
    task: Task
    cache: TaskCache
    start: dict[str, Any] = field(default_factory=dict)  # The options that the function was given.
    reads: set[str] = field(default_factory=set)  # The options that it has read.
    listing: Listing = field(default_factory=Listing)
    built: list[BuiltCase] = field(default_factory=list)


@contextlib.contextmanager
def new_cache() -> Iterator[TaskCache]:
    """Yields an empty cache, whose temporary directory is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="op_tests_") as directory:
        yield TaskCache(Path(directory))


def run_task(task: Task) -> list[SetCall]:
    """Calls the set's function once for each of the task's variants, and returns those calls with their results."""
    test_set = registry.load(task.files)[task.set_name]
    calls = []
    with new_cache() as shared:
        for variant in task.variants:
            cache = shared if task.reuse else TaskCache(shared.directory, numbers=shared.numbers)
            calls.append(SetCall(test_set, variant, task, cache))
            _call_set(calls[-1])
    return calls


def _call_set(call: SetCall) -> None:
    call.start = dict(call.variant.options)
    # Sets in upstream's style skip high-rank inputs for XNNPACK. Declared sets keep all of their cases.
    if call.variant.delegate and not call.test_set.is_declared:
        call.start["skip_high_dimension_inputs"] = True
    options = Options(**call.start)
    if call.task.merged:
        options.multi_gen_state = MultiGenState(None, call.test_set.name, f"{call.variant.stem}.zip")
    np.random.seed(SEED)
    dates = watching_dates(lambda: call.reads.add("make_forward_compat_test"))
    token = registry.current_call.set(call)
    try:
        with forward_compatibility(options.make_forward_compat_test), dates:
            call.test_set.make_tests(track_reads(options, call.reads))
    except (RequestError, OSError):
        raise
    except Exception as error:
        raise RequestError(f"The set {call.test_set.name} raised an error:\n{registry.explain(error)}") from None
    finally:
        registry.current_call.reset(token)


def collect(call: SetCall, options: Options, cases: Sequence[Case], expected_rejections: int) -> None:
    """Adds the cases to the listing of `call`, and builds those that its task asks for."""
    listing = call.listing
    listing.take_settings(untracked(options), expected_rejections)
    for case in cases:
        if case.key in listing.numbers:
            listing.duplicates += 1
            continue
        listing.numbers[case.key] = len(listing.numbers) + 1
        if call.task.keys is None:
            parameters = _formatted_parameters(case)
            known = call.test_set.known_failures
            listing.matched.update(entry for entry in known if entry.matches(call.test_set.name, parameters))
        elif case.key in call.task.keys and (built := build(call, options, case, listing.numbers[case.key])):
            call.built.append(built)


def build(call: SetCall, options: Options, case: Case, number: int) -> BuiltCase | None:
    """Traces and converts one case. Returns None if the case is not part of this variant."""
    settings = untracked(options)
    built = BuiltCase(case.key, number, _formatted_parameters(case))
    built.known_failures = tuple(
        entry
        for entry in call.test_set.known_failures
        if entry.matches(call.test_set.name, built.parameters) and entry.applies_in_modes(active_modes(settings))
    )
    label = f"{call.variant.stem}_{case.key}"
    bugs = (str(bug) for pattern, bug in settings["known_bugs"].items() if re.search(pattern, label))
    built.known_bug = next(bugs, None)

    crashes = call.task.crashes
    trace = Rejected(f"TensorFlow {crashes[1]}.") if len(crashes) > 1 else _trace(call, case)
    if isinstance(trace, Rejected):
        built.rejection = str(trace)
        return built
    if not trace.belongs(settings):
        return None
    if settings["save_graphdefs"]:
        built.graph_text = text_format.MessageToString(trace.graph_def())
    if crashes:
        conversion = ConvertedCase(None, f"The converter {crashes[0]}.")
    else:
        conversion = trace.convert(options, case.convert_options)
    built.model, built.converter_log, built.checks = conversion.model, conversion.log, trace.checks
    if built.model and settings["make_edgetpu_tests"]:
        calls = trace.requantize(built.model)
        built.checks = dataclasses.replace(trace.checks, output_dtypes=output_dtypes(calls))
        built.steps_text, built.inputs_text = grammar.format_calls(calls)
    elif built.model:
        built.steps_text, built.inputs_text = trace.texts
    return built


def _formatted_parameters(case: Case) -> dict[str, str]:
    return {name: format_parameter(value) for name, value in case.point.items()}


def _trace(call: SetCall, case: Case) -> TracedCase | Rejected:
    """Runs a case in TensorFlow, or reuses an earlier trace if the options that the set read have the same values."""
    earlier = call.cache.traces.setdefault(case.key, [])
    for options_read, trace in earlier:
        if all(call.start.get(name) == value for name, value in options_read.items()):
            return trace
    try:
        trace = case.trace(call.cache.directory / str(next(call.cache.numbers)))
    except Rejected as rejection:
        trace = rejection
    if isinstance(trace, Rejected) or trace.reusable:
        earlier.append(({name: call.start.get(name) for name in call.reads}, trace))
    return trace
