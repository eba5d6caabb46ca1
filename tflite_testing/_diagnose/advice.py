"""Finds a workaround for a failed test, and chooses the order in which to leave layers in float.

Each workaround is converted and tested on the same samples, and the first that passes is offered. They are tried in
this order: a plain new conversion, if the user converted the file; some layers left in float; a more precise
quantization; and Flex ops in place of custom ops.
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
from tflite_testing._diagnose.case import DetailedDiagnosis, FailingGraph
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT
from tflite_testing._options.conversion import FLEX_OPS, ConversionOptions
from tflite_testing._options.parsing import split_list
from tflite_testing._run.session import Check
from tflite_testing._tflite.constants import rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

_TIME_LIMIT_SECONDS = 120  # No further conversion starts after this long.
_FLEX_MODE = "with-flex"
_WITH_FLEX = f"--conversion_mode={_FLEX_MODE}"
_DROPPABLE_OPTIONS = ("recipe", "stated_ranges", "float_layers")
_MORE_PRECISE = {"int8": ("int16x8", "dynamic", "float16"), "int16x8": ("dynamic", "float16"), "dynamic": ("float16",)}

_BYTES_OF_A_FLOAT = 4
_BYTES_AROUND_AN_OP = 300  # For the DEQUANTIZE and QUANTIZE ops around an op that stays in float.


@dataclass(frozen=True)
class Converter:
    """The means to try a workaround, by converting the source again with other options."""

    retest: Callable[[ConversionOptions], Check | None]
    """Converts the source with these options, and returns the check if the result passes the whole test."""
    options: ConversionOptions | None
    """The options of the failing model, or None if the user converted it."""
    in_macro: bool = False
    """Whether to give the workaround as attributes for a BUILD file, instead of flags."""


def with_advice(
    found: Diagnosis,
    float_layer_sets: Iterable[tuple[str, ...]],
    check: Check,
    converter: Converter | None,
    has_calibration_data: bool,
) -> Diagnosis:
    """Returns the diagnosis with advice added: a workaround that passes the test, or a hint about calibration.

    `float_layer_sets` are the sets of layers to try leaving in float.
    """
    if found.quantization == "clipping":
        return found.with_facts(Fact("calibrate_on_such_samples", has_data=has_calibration_data))
    layers, facts = tuple[str, ...](), list[Fact]()
    if converter and found.cause not in ("xnnpack", "delegate", "device"):
        layers, facts = _WorkaroundSearch(check, converter).run(float_layer_sets)
    if found.noisiest_layers and found.noisiest_layers[0].index != INPUT and found.op is None and not layers:
        found = found.with_facts(Fact("noise_is_spread", has_data=has_calibration_data))
    return replace(found.with_facts(*facts), float_layers=layers)


def quantization_of(check: Check) -> str | None:
    """Returns the coarsest quantization among the checked model's outputs, as a value for --quantization."""
    kinds = {criterion.numerics.quantization for criterion in check.comparison.criteria.values()}
    return next((kind for kind in (*_MORE_PRECISE, "float16") if kind in kinds), None)


class _WorkaroundSearch:
    def __init__(self, check: Check, converter: Converter) -> None:
        self._check, self._converter, self._deadline = check, converter, time.monotonic() + _TIME_LIMIT_SECONDS
        self._options = converter.options or ConversionOptions(quantization=quantization_of(check))
        self._quantization = self._options.with_mode_applied().quantization

    def run(self, float_layer_sets: Iterable[tuple[str, ...]]) -> tuple[tuple[str, ...], list[Fact]]:
        """Returns the float layers of the first workaround that passes, and the facts that describe the workaround."""
        options, base_flags = self._options, []
        if not self._converter.options:
            base_flags = [f"--quantization={options.quantization}"] if options.quantization else []
            if passing := self._retest(options):
                return (), [
                    Fact("file_is_not_from_source"),
                    *self._describe(Fact("new_conversion"), passing, base_flags),
                ]
        for layers in float_layer_sets if options.with_mode_applied().takes_float_layers else ():
            # The user's own float layers stay. Split the names as --float_layers will be split.
            layers = tuple(dict.fromkeys(split_list(",".join((*options.float_layers, *layers)))))
            if layers != options.float_layers and (passing := self._retest(replace(options, float_layers=layers))):
                in_float, total = _count_float_ops(passing.model)
                if in_float < total:
                    what = Fact("ops_left_in_float", count=in_float, total=total)
                    return layers, self._describe(what, passing, [*base_flags, f"--float_layers={','.join(layers)}"])
        for flag, other in self._other_conversions():
            passing = self._retest(other)
            if passing and (is_rounded(passing.model) or not other.quantization):
                changes_io_types = (options.input_type, options.output_type) != (other.input_type, other.output_type)
                without = [name for name in _DROPPABLE_OPTIONS if getattr(options, name) != getattr(other, name)]
                what = Fact("other_conversion", without=without, float_io=changes_io_types)
                return (), self._describe(what, passing, [flag, *_overrides(options, other)])
        return (), []

    def _other_conversions(self) -> Iterator[tuple[str, ConversionOptions]]:
        """Yields the flag and the options of each other quantization to try, and then of a conversion with Flex."""
        if self._options.stated_ranges:
            kinds: tuple[str, ...] = ("int8",)
        elif self._options.recipe:
            kinds = ("dynamic", "float16")
        else:
            kinds = _MORE_PRECISE.get(self._quantization or "", ())
        for kind in kinds:
            yield f"--quantization={kind}", replace(self._options.without_quantization(), quantization=kind)
        has_custom_ops = any(code.custom and not code.is_flex for code in self._check.model.op_codes)
        if has_custom_ops and not self._options.with_mode_applied().allows_flex:
            yield _WITH_FLEX, replace(self._options, target_ops=(*self._options.target_ops, FLEX_OPS))

    def _retest(self, options: ConversionOptions) -> Check | None:
        """Returns the check of a conversion with these options, or None if it fails or the time is up."""
        return self._converter.retest(options) if time.monotonic() < self._deadline else None

    def _describe(self, what: Fact, passing: Check, flags: list[str]) -> list[Fact]:
        """Returns the facts that say that a workaround passes, with what SQNR, and how to apply it."""
        wrong = {output.key for output in self._check.comparison.wrong_outputs()}
        outputs = [output for output in passing.comparison.outputs if output.key in wrong or not wrong]
        worst_db = min((output.sqnr_db for output in outputs if output.sqnr_db is not None), default=None)
        in_macro = self._converter.in_macro
        if in_macro and flags == [_WITH_FLEX]:
            setting, how = "mode", [Fact("workaround_mode", mode=_FLEX_MODE)]
        elif flags:
            setting, how = "flags", [Fact("workaround_flags", flags=flags, in_macro=in_macro)]
        else:
            setting, how = None, []
        if flags and not self._converter.options:
            how.append(Fact("drop_own_file"))
        return [Fact("workaround_passes", what=what, sqnr_db=worst_db, in_macro=in_macro, setting=setting), *how]


def _overrides(given: ConversionOptions, tried: ConversionOptions) -> Iterator[str]:
    """Yields flags that cancel the user's own flags, where the workaround was `tried` without them."""
    has_quantized_types = {given.input_type, given.output_type} != {"float32"} or given.stated_ranges
    if has_quantized_types and not tried.stated_ranges and {tried.input_type, tried.output_type} == {"float32"}:
        yield from (f"--inference_{part}type=FLOAT" for part in ("", "input_", "output_"))
    if given.recipe and not tried.recipe:
        yield "--quantization_recipe="
    if set(given.target_ops) - set(tried.target_ops):
        yield f"--target_ops={','.join(tried.target_ops)}"


def _count_float_ops(model: Flatbuffer) -> tuple[int, int]:
    """Returns the number of ops with a float output, and the number with a float or a quantized output."""
    outputs = [model.tensors_of(op, op.outputs) for op in model.all_ops() if op.code.name not in CONVERSIONS]
    in_float = sum(any(is_inexact(tensor.dtype) for tensor in tensors) for tensors in outputs)
    quantized = sum(any(tensor.is_quantized for tensor in tensors) for tensors in outputs)
    return in_float, in_float + quantized


@dataclass(frozen=True)
class FloatLayerSet:
    """Layers to leave in float, with an estimate of how many bytes that adds to the model."""

    layers: tuple[str, ...]
    added_bytes: int = 0


def growing_float_layer_sets(found: DetailedDiagnosis, graph: FailingGraph) -> list[FloatLayerSet]:
    """Returns ever larger sets of layers to leave in float, adding first those with the most noise per added byte.

    If the diagnosis has no noise ranking, the only set holds the op that it names.
    """
    ops, model = [op for op in graph.ops if op.code.name not in CONVERSIONS], graph.flatbuffer
    growth = {
        index: _BYTES_OF_A_FLOAT * constant.stored_size - len(model.data(constant.buffer))
        for index, constant in rounded_constants(model, graph.subgraph).items()
    }

    def layer_set(op_indices: set[int]) -> FloatLayerSet:
        chosen = [op for op in ops if op.index in op_indices]
        weight_bytes = sum(growth.get(index, 0) for index in {index for op in chosen for index in op.inputs})
        layers = tuple(dict.fromkeys(map(graph.layer, chosen)))
        return FloatLayerSet(layers, weight_bytes + _BYTES_AROUND_AN_OP * len(chosen))

    def bytes_per_noise_db(source: tuple[set[int], float]) -> float:
        op_indices, sqnr_db = source
        return sqnr_db + 10 * math.log10(layer_set(op_indices).added_bytes or 1)

    additions = [op_indices for op_indices, _ in sorted(found.noise_sources, key=bytes_per_noise_db)]
    if not additions and found.diagnosis.op:
        additions = [{found.diagnosis.op.index}]
    sets = dict.fromkeys(map(layer_set, itertools.accumulate(additions, operator.or_)))
    return [chosen for chosen in sets if chosen.layers]
