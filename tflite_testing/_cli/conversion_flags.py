"""The flags that control a conversion: this project's, and tflite_convert's with their older spellings."""

import re

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.conversion import (
    BUILTIN_OPS,
    INTEGER_OPS,
    OP_SETS,
    QUANTIZATIONS,
    ConversionOptions,
    Recipe,
    StatedRanges,
    parse_mode,
)
from tflite_testing._options.parsing import parse_choice, parse_dtype, parse_number, split_list
from tflite_testing._options.table import PRIVATE

# Users of TensorFlow's macro still write these in `extra_conversion_flags`.
_OLD_SPELLINGS = {"mean_values": ("mean_value",), "std_dev_values": ("std_values", "std_value")}
# The current converter ignores these flags.
_IGNORED_SWITCHES = ("drop_control_dependency", "reorder_across_fake_quant", "dump_graphviz_video")
_IGNORED_VALUES = ("change_concat_input_ranges", "conversion_summary_dir", "dump_graphviz_dir")


def define(flags: FlagValues) -> None:
    """Defines the converter and quantization flags on `flags`."""
    string, boolean = flag_tools.string, flag_tools.boolean
    with flag_tools.section(flags, "Converter options"):
        string(flags, "conversion_mode", "The conversion mode: default, with-flex, forward-compat or mlir-quant.")
        string(flags, "target_ops", f"The op sets that the model may use: any of {', '.join(OP_SETS)}.", BUILTIN_OPS)
        string(flags, "experimental_select_user_tf_ops", "Your own TensorFlow ops, to be run as Flex ops.")
        boolean(flags, "allow_custom_ops", "Convert ops that TFLite does not support to custom ops.")
        flag_tools.repeated(flags, "custom_opdefs", "The OpDefs of the graph's custom ops, in text format.")
    with flag_tools.section(flags, "Quantization options"):
        string(flags, "quantization", "Apply post-training quantization: dynamic, float16, int8 or int16x8.")
        string(flags, "quantization_recipe", "Quantize with ai-edge-quantizer, using this recipe name or JSON file.")
        boolean(
            flags,
            "synthetic_calibration",
            "Write the model even if it was calibrated on synthetic samples, for lack of --calibration_data.",
        )
        flag_tools.repeated(
            flags,
            "float_layers",
            "Layers to keep in float when quantizing to int8 or by a recipe: names, scopes or globs.",
        )
        string(
            flags,
            "inference_type",
            "FLOAT, UINT8 (also written `quantized`) or INT8. Integer types need --quantization or explicit ranges.",
        )
        string(flags, "inference_input_type", "The type of real-valued inputs. Default: --inference_type.")
        string(
            flags,
            "inference_output_type",
            "The type of real-valued outputs of a calibrated model. Default: --inference_type.",
        )
        boolean(flags, "experimental_new_quantizer", "Use the MLIR quantizer for int8.", True)
    with flag_tools.section(flags, "Quantization with explicit ranges"):
        string(flags, "mean_values", "For each quantized input, the mean in real = (quantized - mean) / std_dev.")
        string(flags, "std_dev_values", "For each quantized input, the std_dev in real = (quantized - mean) / std_dev.")
        string(flags, "default_ranges_min", "The lower bound for tensors that get no range from a FakeQuant node.")
        string(flags, "default_ranges_max", "The upper bound for tensors that get no range from a FakeQuant node.")
    with flag_tools.section(flags, flag_tools.OTHER_NAMES):
        boolean(flags, "post_training_quantize", "The same as --quantization=dynamic.")
        boolean(flags, "quantize_to_float16", "With --post_training_quantize, the same as --quantization=float16.")
    flag_tools.accept_without_effect(flags, _IGNORED_SWITCHES, (*_IGNORED_VALUES, "input_format", "output_format"))
    with flag_tools.section(flags, flag_tools.NO_EFFECT):
        boolean(flags, "experimental_new_converter", "No effect.", True)
    boolean(flags, "quantize_weights", PRIVATE)
    for spellings in _OLD_SPELLINGS.values():
        for name in spellings:
            string(flags, name, PRIVATE)


def read(flags: FlagValues) -> ConversionOptions:
    """Returns the conversion options that the parsed flags specify. Raises RequestError if the flags conflict."""
    if (flags.output_format or "TFLITE").strip().upper() != "TFLITE":
        raise RequestError("--output_format can only be TFLITE. To look at a model, use `tflite-testing analyze`.")
    mode = parse_mode(flags.conversion_mode or "")
    notes = [f"--{name} has no effect in the current converter." for name in _ignored_flags(flags)]
    target_ops = tuple(
        parse_choice(word.upper(), OP_SETS, "--target_ops cannot be") for word in split_list(flags.target_ops)
    )
    quantization = _quantization(flags, target_ops, notes)
    inference_type = _inference_type(flags, "inference_type", "float32")
    input_type = _inference_type(flags, "inference_input_type", inference_type)
    output_type = _inference_type(flags, "inference_output_type", inference_type)
    stats, default_range = _input_stats(flags), _default_range(flags)

    stated_ranges = None
    quantized_types = {input_type, output_type, inference_type} - {"float32"}
    recipe = _recipe(flags, bool(quantization or quantized_types))
    if quantized_types and not quantization and (stats or not mode.quantizes):
        stated_ranges = _stated_ranges(inference_type, input_type, stats, default_range)
        if output_type != inference_type:
            notes.append("--inference_output_type has no effect without --quantization=int8 or int16x8.")
    elif stats or default_range:
        notes.append("--mean_values, --std_dev_values and --default_ranges_* have no effect on this conversion.")
    if quantized_types and quantization in ("dynamic", "float16"):
        notes.append(f"The inference types have no effect: {quantization} quantization keeps inputs and outputs float.")
    elif not stated_ranges and quantized_types - ({"int16"} if quantization == "int16x8" else {"int8", "uint8"}):
        raise RequestError("Quantized inputs and outputs must be INT16 under int16x8, and INT8 or UINT8 under int8.")

    options = ConversionOptions(
        mode=mode,
        quantization=quantization,
        recipe=recipe,
        stated_ranges=stated_ranges,
        input_type=input_type,
        output_type=output_type,
        float_layers=flag_tools.names(flags, "float_layers"),
        mlir_quantizer=flags.experimental_new_quantizer,
        target_ops=target_ops or (BUILTIN_OPS,),
        select_user_tf_ops=tuple(split_list(flags.experimental_select_user_tf_ops or "")),
        allow_custom_ops=flags.allow_custom_ops,
        custom_opdefs=tuple(part for text in flags.custom_opdefs for part in re.split(r",(?=\s*name\s*:)", text)),
        synthetic_calibration=flags.synthetic_calibration,
        notes=tuple(notes),
    )
    _check_combination(options.with_mode_applied())
    return options


def other_than_quantization(flags: FlagValues, options: ConversionOptions) -> list[str]:
    """Returns the command-line flags that reproduce `options`, except its mode, quantization and float layers."""
    kept = {"experimental_select_user_tf_ops", "allow_custom_ops", "custom_opdefs", "experimental_new_quantizer"}
    words = flag_tools.as_given(flags, without=tuple(set(flags) - kept))
    types = {"inference_input_type": options.input_type, "inference_output_type": options.output_type}
    words += [f"--{name}={dtype.upper()}" for name, dtype in types.items() if dtype != "float32"]
    if options.target_ops != (BUILTIN_OPS,):
        words.append(f"--target_ops={','.join(options.target_ops)}")
    return words


def _ignored_flags(flags: FlagValues) -> list[str]:
    """Returns the names of the flags that the user set and the converter ignores."""
    given = [name for name in (*_IGNORED_SWITCHES, *_IGNORED_VALUES) if flags[name].value]
    return given if flags.experimental_new_converter else [*given, "experimental_new_converter=false"]


def _quantization(flags: FlagValues, target_ops: tuple[str, ...], notes: list[str]) -> str | None:
    """Returns the kind of post-training quantization that the flags request, or None.

    Several flags can request one, and they must agree. A flag that has no effect adds a line to `notes`.
    """
    flag_by_kind = {}
    if word := (flags.quantization or "").strip().lower():
        flag_by_kind[parse_choice(word, QUANTIZATIONS, "--quantization cannot be")] = f"--quantization={word}"
    for kind, op_set in INTEGER_OPS.items():
        if op_set in target_ops:
            flag_by_kind[kind] = f"--target_ops={op_set}"
    quantizes_weights = flags.post_training_quantize or flags.quantize_weights
    if quantizes_weights and flags.quantize_to_float16:
        flag_by_kind["float16"] = "--quantize_to_float16"
    elif flags.quantize_to_float16 and "float16" not in flag_by_kind:
        notes.append("--quantize_to_float16 has no effect without --post_training_quantize.")
    if len(flag_by_kind) > 1:
        raise RequestError(f"{' and '.join(flag_by_kind.values())} ask for different quantizations. Keep one.")
    return next(iter(flag_by_kind), "dynamic" if quantizes_weights else None)


def _recipe(flags: FlagValues, is_quantized_already: bool) -> Recipe | None:
    if not (text := (flags.quantization_recipe or "").strip()):
        return None
    if is_quantized_already:
        raise RequestError(
            "--quantization_recipe defines the whole quantization, including the input and output types. "
            "Leave out --quantization and the inference types."
        )
    return Recipe(text, path.read_bytes()) if (path := caller_path(text)).is_file() else Recipe(text)


def _inference_type(flags: FlagValues, name: str, default: str) -> str:
    word = (flags[name].value or default).strip().lower()
    dtype = "uint8" if word == "quantized" else parse_dtype(word, f"--{name}")
    if dtype not in ("float32", "uint8", "int8", "int16"):
        raise RequestError(f"--{name} cannot be {word}. Give FLOAT, UINT8 or INT8; for float16, use --quantization.")
    return dtype


def _number_list(flags: FlagValues, name: str) -> list[float]:
    """Returns the numbers in a comma-separated flag, under its current or an older spelling."""
    texts = [flags[spelling].value for spelling in (name, *_OLD_SPELLINGS.get(name, ()))]
    return [float(parse_number(word, f"--{name}")) for word in split_list(next(filter(None, texts), ""))]


def _input_stats(flags: FlagValues) -> tuple[tuple[float, float], ...]:
    """Returns the (mean, standard deviation) pair of each quantized input."""
    means, deviations = _number_list(flags, "mean_values"), _number_list(flags, "std_dev_values")
    if len(means) != len(deviations):
        raise RequestError(
            f"--mean_values has {len(means)} and --std_dev_values has {len(deviations)}. Give both for each input."
        )
    if any(deviation <= 0 for deviation in deviations):
        raise RequestError("--std_dev_values must be above 0: real = (quantized - mean) / std_dev.")
    return tuple(zip(means, deviations, strict=True))


def _default_range(flags: FlagValues) -> tuple[float, float] | None:
    low, high = _number_list(flags, "default_ranges_min"), _number_list(flags, "default_ranges_max")
    if not low and not high:
        return None
    if len(low) != 1 or len(high) != 1 or low >= high:
        raise RequestError("Give one --default_ranges_min, and one --default_ranges_max above it.")
    return low[0], high[0]


def _stated_ranges(
    inference_type: str,
    input_type: str,
    stats: tuple[tuple[float, float], ...],
    default_range: tuple[float, float] | None,
) -> StatedRanges:
    if "int16" in (inference_type, input_type):
        raise RequestError("An inference type of INT16 needs --quantization=int16x8.")
    if not stats:
        raise RequestError(
            "A quantized inference type needs ranges. Give --mean_values and --std_dev_values (and, without "
            "FakeQuant nodes, --default_ranges_min and --default_ranges_max), or calibrate with --quantization=int8."
        )
    return StatedRanges(inference_type, stats, default_range)


def _check_combination(options: ConversionOptions) -> None:
    if options.select_user_tf_ops and not options.allows_flex:
        raise RequestError("--experimental_select_user_tf_ops needs SELECT_TF_OPS in --target_ops.")
    if options.float_layers and options.quantization and not options.takes_float_layers:
        raise RequestError(
            "--float_layers works only with --quantization=int8 and the MLIR quantizer, mlir-quant, or a recipe."
        )
