"""Workarounds for a failed test, and the order in which to leave layers in float.

Each workaround is converted and tested before it is offered.
"""

import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._core.tensors import is_inexact
from tflite_testing._diagnose.case import FailingGraph, Lead
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT
from tflite_testing._options.conversion import FLEX_OPS, ConversionOptions
from tflite_testing._options.parsing import split_list
from tflite_testing._run.session import Check
from tflite_testing._tflite.constants import rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

_SECONDS = 120  # No further conversion starts after this long.
_FLEX_MODE = "with-flex"
_WITH_FLEX = f"--conversion_mode={_FLEX_MODE}"
_DROPPABLE = ("recipe", "stated_ranges", "float_layers")
_GENTLER = {"int8": ("int16x8", "dynamic", "float16"), "int16x8": ("dynamic", "float16"), "dynamic": ("float16",)}

_BYTES_OF_A_FLOAT = 4
_BYTES_AROUND_AN_OP = 300  # For the ops that convert its operands and its result.


@dataclass(frozen=True)
class Converter:
    """`retest` converts the source in another way, and checks that. It gives None unless that passes every gate.

    `options` are those of the failing model, or None if it was converted elsewhere. With `in_macro`, advice is
    given as the keywords of a BUILD file.
    """

    retest: Callable[[ConversionOptions], Check | None]
    options: ConversionOptions | None
    in_macro: bool = False


def with_advice(
    found: Diagnosis, float_layers: Iterable[tuple[str, ...]], check: Check, converter: Converter | None, has_data: bool
) -> Diagnosis:
    """`float_layers` are sets of layers that may cure it. `has_data` says that calibration_data was given."""
    if found.quantization == "clipping":
        return found.with_facts(Fact("calibrate_on_such_samples", has_data=has_data))
    layers, facts = tuple[str, ...](), list[Fact]()
    if converter and found.cause not in ("xnnpack", "delegate", "device"):
        layers, facts = _Advisor(check, converter).advice(float_layers)
    if found.noisiest_layers and found.noisiest_layers[0].index != INPUT and found.op is None and not layers:
        found = found.with_facts(Fact("noise_is_spread", has_data=has_data))
    return replace(found.with_facts(*facts), float_layers=layers)


def quantization_of(check: Check) -> str | None:
    """The coarsest in its model, as --quantization names it."""
    kinds = {one.numerics.quantization for one in check.comparison.criteria.values()}
    return next((kind for kind in (*_GENTLER, "float16") if kind in kinds), None)


class _Advisor:
    def __init__(self, check: Check, converter: Converter) -> None:
        self._check, self._converter, self._deadline = check, converter, time.monotonic() + _SECONDS
        self._options = converter.options or ConversionOptions(quantization=quantization_of(check))
        self._quantization = self._options.under_mode().quantization

    def advice(self, float_layers: Iterable[tuple[str, ...]]) -> tuple[tuple[str, ...], list[Fact]]:
        given, options = self._options.float_layers, self._options
        own = [f"--quantization={options.quantization}"] if options.quantization and not self._converter.options else []
        if not self._converter.options and (tried := self._passing(options)):
            return (), self._tried(Fact("new_conversion"), tried, own)
        for layers in float_layers if options.under_mode().takes_float_layers else ():
            layers = tuple(dict.fromkeys(split_list(",".join((*given, *layers)))))  # As the flag will be read.
            if layers != given and (tried := self._passing(replace(options, float_layers=layers))):
                left, total = _count_float_ops(tried.model)
                if left < total:
                    flags = [*own, f"--float_layers={','.join(layers)}"]
                    return layers, self._tried(Fact("ops_left_in_float", count=left, total=total), tried, flags)
        for flag, other in self._other_conversions():
            tried = self._passing(other)
            if tried and (is_rounded(tried.model) or not other.quantization):
                has_coded_ends = (options.input_type, options.output_type) != (other.input_type, other.output_type)
                without = [name for name in _DROPPABLE if getattr(options, name) != getattr(other, name)]
                what = Fact("other_conversion", without=without, float_io=has_coded_ends)
                return (), self._tried(what, tried, [flag, *_overrides(options, other)])
        return (), []

    def _other_conversions(self) -> Iterator[tuple[str, ConversionOptions]]:
        kinds = _GENTLER.get(self._quantization or "", ())
        if self._options.stated_ranges or self._options.recipe:
            kinds = ("int8",) if self._options.stated_ranges else ("dynamic", "float16")
        for kind in kinds:
            yield f"--quantization={kind}", replace(self._options.without_quantization(), quantization=kind)
        has_custom_ops = any(code.custom and not code.is_flex for code in self._check.model.op_codes)
        if has_custom_ops and not self._options.under_mode().allows_flex:
            with_flex = replace(self._options, target_ops=(*self._options.target_ops, FLEX_OPS))
            yield _WITH_FLEX, with_flex

    def _passing(self, options: ConversionOptions) -> Check | None:
        return self._converter.retest(options) if time.monotonic() < self._deadline else None

    def _tried(self, what: Fact, tried: Check, flags: list[str]) -> list[Fact]:
        wrong = {(one.signature, one.name) for one in self._check.comparison.wrong_outputs()}
        outputs = [one for one in tried.comparison.outputs if (one.signature, one.name) in wrong or not wrong]
        worst_db = min((one.sqnr_db for one in outputs if one.sqnr_db is not None), default=None)
        in_macro = self._converter.in_macro
        setting = "mode" if in_macro and flags == [_WITH_FLEX] else "flags" if flags else None
        passes = Fact("workaround_passes", what=what, sqnr_db=worst_db, in_macro=in_macro, setting=setting)
        if setting == "mode":
            return [passes, Fact("workaround_mode", mode=_FLEX_MODE)]
        return [passes, Fact("workaround_flags", flags=flags, in_macro=in_macro)] if flags else [passes]


def _overrides(given: ConversionOptions, tried: ConversionOptions) -> Iterator[str]:
    """Yields the flags that undo those of the user's flags which the tried conversion did without."""
    has_quantized_types = {given.input_type, given.output_type} != {"float32"} or given.stated_ranges
    if has_quantized_types and not tried.stated_ranges and {tried.input_type, tried.output_type} == {"float32"}:
        yield from (f"--inference_{part}type=FLOAT" for part in ("", "input_", "output_"))
    if given.recipe and not tried.recipe:
        yield "--quantization_recipe="
    if set(given.target_ops) - set(tried.target_ops):
        yield f"--target_ops={','.join(tried.target_ops)}"


def _count_float_ops(model: Flatbuffer) -> tuple[int, int]:
    """Of those that compute on real numbers."""
    results = [model.tensors_of(op, op.outputs) for op in model.all_ops() if op.code.name not in CONVERSIONS]
    in_float = sum(any(is_inexact(one.dtype) for one in tensors) for tensors in results)
    return in_float, in_float + sum(any(one.is_quantized for one in tensors) for tensors in results)


@dataclass(frozen=True)
class RecipeStep:
    layers: tuple[str, ...]
    added_bytes: int = 0  # An estimate.


def ladder_of(lead: Lead, graph: FailingGraph) -> list[RecipeStep]:
    """Ever larger sets of layers. A diagnosis without a ranking gives the op that it blames."""
    ops, model = [op for op in graph.ops if op.code.name not in CONVERSIONS], graph.flatbuffer
    growth = {
        index: _BYTES_OF_A_FLOAT * one.stored_size - len(model.data(one.buffer))
        for index, one in rounded_constants(model, graph.subgraph).items()
    }

    def rung(indices: set[int]) -> RecipeStep:
        chosen = [op for op in ops if op.index in indices]
        weights = sum(growth.get(index, 0) for index in {index for op in chosen for index in op.inputs})
        return RecipeStep(tuple(dict.fromkeys(map(graph.layer, chosen))), weights + _BYTES_AROUND_AN_OP * len(chosen))

    ranked = sorted(lead.noisy_ops, key=lambda noise: noise[1] + 10 * math.log10(rung(noise[0]).added_bytes or 1))
    steps = [indices for indices, _ in ranked] or ([{lead.diagnosis.op.index}] if lead.diagnosis.op else [])
    return [one for one in dict.fromkeys(map(rung, itertools.accumulate(steps, operator.or_))) if one.layers]
