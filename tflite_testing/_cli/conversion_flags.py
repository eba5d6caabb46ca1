"""The flags that shape a conversion: ours, tflite_convert's, and its older spellings."""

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
# Today's converter ignores these.
_IGNORED_SWITCHES = ("drop_control_dependency", "reorder_across_fake_quant", "dump_graphviz_video")
_IGNORED_VALUES = ("change_concat_input_ranges", "conversion_summary_dir", "dump_graphviz_dir")


def define(flags: FlagValues) -> None:
    string, boolean = flag_tools.string, flag_tools.boolean
    with flag_tools.section(flags, "Converter options"):
        string(flags, "conversion_mode", "default, with-flex, forward-compat or mlir-quant.")
        string(flags, "target_ops", f"The op sets to use, among {', '.join(OP_SETS)}.", BUILTIN_OPS)
        string(flags, "experimental_select_user_tf_ops", "Your own TensorFlow ops, to be run as Flex ops.")
        boolean(flags, "allow_custom_ops", "Keep an op that TFLite lacks, as a custom op.")
        flag_tools.repeated(flags, "custom_opdefs", "Text OpDefs of the graph's custom ops.")
    with flag_tools.section(flags, "Quantization options"):
        string(flags, "quantization", "Quantize after training: dynamic, float16, int8 or int16x8.")
        string(flags, "quantization_recipe", "Quantize with ai-edge-quantizer: a recipe's name, or a JSON file.")
        boolean(flags, "synthetic_calibration", "Write a model even if it is calibrated without --calibration_data.")
        flag_tools.repeated(
            flags, "float_layers", "Layers that int8 or a recipe leaves in float: names, scopes or globs."
        )
        string(
            flags, "inference_type", "FLOAT; or UINT8 (also `quantized`) or INT8, by stated ranges or --quantization."
        )
        string(flags, "inference_input_type", "The type of real-valued inputs. Default: --inference_type.")
        string(flags, "inference_output_type", "The type of real-valued outputs under calibration. Default: the same.")
        boolean(flags, "experimental_new_quantizer", "Quantize to int8 with the MLIR quantizer.", True)
    with flag_tools.section(flags, "Quantization by stated ranges"):
        string(flags, "mean_values", "For each quantized input, the code of 0.0: real = (code - mean) / std_dev.")
        string(flags, "std_dev_values", "For each quantized input, the codes per unit.")
        string(flags, "default_ranges_min", "The lower bound of every tensor that no FakeQuant node gives a range.")
        string(flags, "default_ranges_max", "The upper bound of the same.")
    with flag_tools.section(flags, flag_tools.OTHER_NAMES):
        boolean(flags, "post_training_quantize", "The same as --quantization=dynamic.")
        boolean(flags, "quantize_to_float16", "With --post_training_quantize, the same as --quantization=float16.")
    flag_tools.accept_without_effect(flags, _IGNORED_SWITCHES, (*_IGNORED_VALUES, "input_format", "output_format"))
    with flag_tools.section(flags, flag_tools.NO_EFFECT):
        boolean(flags, "experimental_new_converter", "No effect.", True)
    boolean(flags, "quantize_weights", PRIVATE)
    for name in (name for names in _OLD_SPELLINGS.values() for name in names):
        string(flags, name, PRIVATE)


def read(flags: FlagValues) -> ConversionOptions:
    if (flags.output_format or "TFLITE").strip().upper() != "TFLITE":
        raise RequestError("--output_format can only be TFLITE. To look at a model, use `tflite-testing analyze`.")
    mode = parse_mode(flags.conversion_mode or "")
    notes = [f"--{name} has no effect in today's converter." for name in _ignored(flags)]
    target_ops = tuple(
        parse_choice(word.upper(), OP_SETS, "--target_ops cannot be") for word in split_list(flags.target_ops)
    )
    quantization = _quantization(flags, target_ops, notes)
    inference_type = _type(flags, "inference_type", "float32")
    input_type = _type(flags, "inference_input_type", inference_type)
    output_type = _type(flags, "inference_output_type", inference_type)
    stats, default_range = _input_stats(flags), _default_range(flags)

    stated_ranges = None
    quantized_ends = {input_type, output_type, inference_type} - {"float32"}
    recipe = _recipe(flags, bool(quantization or quantized_ends))
    if quantized_ends and not quantization and (stats or not mode.quantizes):
        stated_ranges = _stated_ranges(inference_type, input_type, stats, default_range)
        if output_type != inference_type:
            notes.append("--inference_output_type has no effect without --quantization=int8 or int16x8.")
    elif stats or default_range:
        notes.append("--mean_values, --std_dev_values and --default_ranges_* have no effect on this conversion.")
    if quantized_ends and quantization in ("dynamic", "float16"):
        notes.append(f"The inference types have no effect: {quantization} quantization keeps inputs and outputs float.")
    elif not stated_ranges and quantized_ends - ({"int16"} if quantization == "int16x8" else {"int8", "uint8"}):
        raise RequestError("Quantized inputs and outputs are INT16 under int16x8, and INT8 or UINT8 under int8.")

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
    _check_combination(options.under_mode())
    return options


def other_than_quantization(flags: FlagValues, options: ConversionOptions) -> list[str]:
    """The flags that give `options`, but for the mode, the kind of quantization and the layers in float."""
    kept = {"experimental_select_user_tf_ops", "allow_custom_ops", "custom_opdefs", "experimental_new_quantizer"}
    words = flag_tools.as_given(flags, without=tuple(set(flags) - kept))
    types = {"inference_input_type": options.input_type, "inference_output_type": options.output_type}
    words += [f"--{name}={dtype.upper()}" for name, dtype in types.items() if dtype != "float32"]
    return words + [f"--target_ops={','.join(options.target_ops)}"] * (options.target_ops != (BUILTIN_OPS,))


def _ignored(flags: FlagValues) -> list[str]:
    given = [name for name in (*_IGNORED_SWITCHES, *_IGNORED_VALUES) if flags[name].value]
    return given if flags.experimental_new_converter else [*given, "experimental_new_converter=false"]


def _quantization(flags: FlagValues, target_ops: tuple[str, ...], notes: list[str]) -> str | None:
    """The one kind of post-training quantization that the flags ask for, in whichever way."""
    asked = {}
    if word := (flags.quantization or "").strip().lower():
        asked[parse_choice(word, QUANTIZATIONS, "--quantization cannot be")] = f"--quantization={word}"
    for kind, op_set in INTEGER_OPS.items():
        if op_set in target_ops:
            asked[kind] = f"--target_ops={op_set}"
    weights = flags.post_training_quantize or flags.quantize_weights
    if weights and flags.quantize_to_float16:
        asked["float16"] = "--quantize_to_float16"
    elif flags.quantize_to_float16 and "float16" not in asked:
        notes.append("--quantize_to_float16 has no effect without --post_training_quantize.")
    if len(asked) > 1:
        raise RequestError(f"{' and '.join(asked.values())} ask for different quantizations. Keep one.")
    return next(iter(asked), "dynamic" if weights else None)


def _recipe(flags: FlagValues, is_quantized_already: bool) -> Recipe | None:
    if not (text := (flags.quantization_recipe or "").strip()):
        return None
    if is_quantized_already:
        raise RequestError(
            "--quantization_recipe says all about the quantization, the types of inputs and outputs too. "
            "Leave out --quantization and the inference types."
        )
    return Recipe(text, path.read_bytes()) if (path := caller_path(text)).is_file() else Recipe(text)


def _type(flags: FlagValues, name: str, default: str) -> str:
    word = (flags[name].value or default).strip().lower()
    dtype = "uint8" if word == "quantized" else parse_dtype(word, f"--{name}")
    if dtype not in ("float32", "uint8", "int8", "int16"):
        raise RequestError(f"--{name} cannot be {word}. Give FLOAT, UINT8 or INT8; for float16, use --quantization.")
    return dtype


def _numbers(flags: FlagValues, name: str) -> list[float]:
    texts = [flags[spelling].value for spelling in (name, *_OLD_SPELLINGS.get(name, ()))]
    return [float(parse_number(word, f"--{name}")) for word in split_list(next(filter(None, texts), ""))]


def _input_stats(flags: FlagValues) -> tuple[tuple[float, float], ...]:
    means, deviations = _numbers(flags, "mean_values"), _numbers(flags, "std_dev_values")
    if len(means) != len(deviations):
        raise RequestError(
            f"--mean_values has {len(means)} and --std_dev_values has {len(deviations)}. Give both for each input."
        )
    if any(deviation <= 0 for deviation in deviations):
        raise RequestError("--std_dev_values must be above 0: real = (code - mean) / std_dev.")
    return tuple(zip(means, deviations, strict=True))


def _default_range(flags: FlagValues) -> tuple[float, float] | None:
    low, high = _numbers(flags, "default_ranges_min"), _numbers(flags, "default_ranges_max")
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
