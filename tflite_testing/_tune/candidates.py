"""The quantizations to try, and what is known of each that was."""

from dataclasses import dataclass, replace
from functools import cached_property

from tflite_testing._core.accuracy import Accuracy
from tflite_testing._core.errors import RequestError
from tflite_testing._core.results import OutputResult
from tflite_testing._options.conversion import QUANTIZATIONS, ConversionOptions, Recipe
from tflite_testing._options.modes import DEFAULT_MODE
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import stored_macs

# Those that TensorFlow's converter has no match for. None of them calibrates, or changes weights beyond rounding.
_RECIPES = (
    "dynamic_wi4_afp32",
    "dynamic_wi4b32_afp32",
    "dynamic_wi8_afp32",
    "weight_only_wi4_afp32",
    "weight_only_wi8_afp32",
)


def starting_points(given: ConversionOptions) -> tuple[ConversionOptions, list[ConversionOptions]]:
    """The conversion in float, and each kind of quantization that keeps the types of the inputs and outputs."""
    if given.stated_ranges:
        raise RequestError(
            "With stated ranges there is nothing to choose. Leave out --mean_values, --std_dev_values and "
            "--default_ranges_*, and give --quantization=int8."
        )
    own = replace(given.under_mode(), mode=DEFAULT_MODE) if given.mode.quantizes else given
    plain = own.without_quantization()
    if own.calibrates and {own.input_type, own.output_type} != {"float32"}:
        kinds = [replace(own, float_layers=())]
    else:
        kinds = [replace(plain, quantization=kind) for kind in QUANTIZATIONS]
        kinds += [replace(plain, recipe=Recipe(name)) for name in _RECIPES]
    return plain, list(dict.fromkeys(kinds + [own] * bool(own.quantization or own.recipe)))


def quantization_flags(options: ConversionOptions) -> list[str]:
    kind = (
        f"--quantization_recipe={options.recipe.name}" if options.recipe else f"--quantization={options.quantization}"
    )
    return [kind, *(f"--float_layers={layer}" for layer in options.float_layers)]


@dataclass(frozen=True)
class Candidate:
    """A conversion, checked on each device up to the first that fails it. Without a `model`, `error` says why."""

    options: ConversionOptions
    model: Flatbuffer | None = None
    checks: tuple[Check, ...] = ()
    error: str = ""

    @property
    def size(self) -> int:
        return len(self.model.content) if self.model else 0

    @cached_property
    def outputs(self) -> list[OutputResult]:
        return [output for check in self.checks for output in check.judgement.outputs]

    @property
    def sqnr_db(self) -> float | None:
        return min((one.sqnr_db for one in self.outputs if one.sqnr_db is not None), default=None)

    @property
    def accuracy(self) -> Accuracy | None:
        return max((one.accuracy for one in self.outputs if one.accuracy), key=lambda one: one.drop, default=None)

    @property
    def problem(self) -> str | None:
        """None if it meets the limits."""
        if self.error:
            return self.error
        check = self.checks[-1]
        for finding in (*check.reference.binding.differences, *check.judgement.findings()):
            return f"{check.device.title}: {describe(finding.fact).splitlines()[0]}"
        if check.judgement.vacuous:
            return describe(check.judgement.vacuous.fact).splitlines()[0]
        # A test passes such a model as rightly converted. That does not make it good enough.
        for output in (one for one in self.outputs if one.unmeasured):
            return f"The samples move {output.name} too little to measure it. Give real ones as input_data."
        return None

    @property
    def quantized_share(self) -> float | None:
        """Of the multiply-accumulates, at the stored shapes: those with integer weights."""
        if (model := self.model) is None:
            return None
        macs = {True: 0, False: 0}
        for op in model.all_ops():
            macs[any(one.is_quantized for one in model.tensors_of(op, op.inputs))] += stored_macs(model, op)
        return macs[True] / total if (total := sum(macs.values())) else None
