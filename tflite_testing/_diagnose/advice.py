"""Ways out of a red test. Each is converted and tested before it is printed, with what it gave."""

import json
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tflite_testing._core.results import Diagnosis
from tflite_testing._core.tensors import is_inexact
from tflite_testing._diagnose.noise_simulation import CONVERSIONS, INPUT
from tflite_testing._options.conversion import FLEX_OPS, ConversionOptions
from tflite_testing._options.parsing import split_list
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

_SECONDS = 120  # No further conversion starts after this long.
_WITH_FLEX = "--conversion_mode=with-flex"
_DROPPABLE = {"--quantization_recipe": "recipe", "the stated ranges": "stated_ranges", "--float_layers": "float_layers"}
_GENTLER = {"int8": ("int16x8", "dynamic", "float16"), "int16x8": ("dynamic", "float16"), "dynamic": ("float16",)}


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
        how = "Add such samples to calibration_data" if has_data else "Calibrate on such samples (calibration_data)"
        return replace(found, lines=(*found.lines, f"{how}, or scale the inputs as they were for calibration."))
    layers, lines = tuple[str, ...](), list[str]()
    if converter and found.cause not in ("xnnpack", "delegate", "device"):
        layers, lines = _Advisor(check, converter).advice(float_layers)
    if found.noisiest_layers and found.noisiest_layers[0].index != INPUT and found.op is None and not layers:
        real = "" if has_data else " Calibrating on real samples (calibration_data) may help."
        lines = [f"The noise is spread too widely for a few float layers to cure it.{real}", *lines]
    return replace(found, lines=(*found.lines, *lines), float_layers=layers)


def quantization_of(check: Check) -> str | None:
    """The coarsest in its model, as --quantization names it."""
    kinds = {one.numerics.quantization for one in check.judgement.criteria.values()}
    return next((kind for kind in (*_GENTLER, "float16") if kind in kinds), None)


class _Advisor:
    def __init__(self, check: Check, converter: Converter) -> None:
        self._check, self._converter, self._deadline = check, converter, time.monotonic() + _SECONDS
        self._options = converter.options or ConversionOptions(quantization=quantization_of(check))
        self._quantization = self._options.under_mode().quantization

    def advice(self, float_layers: Iterable[tuple[str, ...]]) -> tuple[tuple[str, ...], list[str]]:
        given, options = self._options.float_layers, self._options
        own = [f"--quantization={options.quantization}"] if options.quantization and not self._converter.options else []
        if not self._converter.options and (tried := self._passing(options)):
            return (), self._tried("A new conversion of the source", tried, own)
        for layers in float_layers if options.under_mode().takes_float_layers else ():
            layers = tuple(dict.fromkeys(split_list(",".join((*given, *layers)))))  # As the flag will be read.
            if layers != given and (tried := self._passing(replace(options, float_layers=layers))):
                left, total = _count_float_ops(tried.model)
                if left < total:
                    flags = [*own, f"--float_layers={','.join(layers)}"]
                    return layers, self._tried(f"Leaving {left} of its {total} ops in float", tried, flags)
        for flag, other in self._other_conversions():
            tried = self._passing(other)
            if tried and (is_rounded(tried.model) or not other.quantization):
                has_coded_ends = (options.input_type, options.output_type) != (other.input_type, other.output_type)
                names = [name for name, field in _DROPPABLE.items() if getattr(options, field) != getattr(other, field)]
                changes = f", without {' and '.join(names)}" if names else ""
                changes += ", with float inputs and outputs" if has_coded_ends else ""
                flags = [flag, *_overrides(options, other)]
                return (), self._tried(f"Another conversion{changes}{',' * bool(changes)}", tried, flags)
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

    def _tried(self, what: str, tried: Check, flags: list[str]) -> list[str]:
        wrong = {(one.signature, one.name) for one in self._check.judgement.wrong_outputs()}
        outputs = [one for one in tried.judgement.outputs if (one.signature, one.name) in wrong or not wrong]
        worst_db = min((one.sqnr_db for one in outputs if one.sqnr_db is not None), default=None)
        figure = "" if worst_db is None else f" at {worst_db:.1f} dB"
        line = f"{what} was tried, and passes{figure}."
        if self._converter.in_macro:  # A test has the runtime of no device but its own.
            line += " Of the macro's other tests, it was tried on builtin kernels and XNNPACK in this mode."
        if not flags or not self._converter.in_macro:
            return [f"{line} Convert with:", f"  {shlex.join(flags)}"] if flags else [line]
        if flags == [_WITH_FLEX]:
            return [f"{line} Set:", '  conversion_modes = ["with-flex"]']
        return [f"{line} Put this in extra_conversion_flags:", f"  {json.dumps(shlex.join(flags), ensure_ascii=False)}"]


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
