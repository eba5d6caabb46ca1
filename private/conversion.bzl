"""The genrules that convert a model."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "choice")
load(":common_attributes.bzl", "common_attributes")
load(":shell_words.bzl", "shell_arguments")
load(":shipping.bzl", "offer_as_tflite")
load(":source_files.bzl", "files_label")
load(":tool_genrule.bzl", "tool_genrule")
load(":tools.bzl", "tool_label")

_INFERENCE_FLAGS = {
    "float": [],
    "int8": ["--quantization=int8", "--inference_type=INT8"],
    "quantized": ["--inference_type=QUANTIZED_UINT8", "--inference_input_type=QUANTIZED_UINT8"],
}

def inference_flags(inference_type):
    """Returns the converter's flags for a macro's `inference_type`. Float is the converter's default."""
    return _INFERENCE_FLAGS[choice("inference_type", inference_type, _INFERENCE_FLAGS.keys())]

def mode_conversion(name, mode, arguments, environment, helper):
    """Declares a model test's conversion in one mode, and the genrule that ships its bytes.

    The first records a converter's error in place of failing, so that only this mode's tests turn red.

    Args:
      name: The model test's name.
      mode: A conversion mode.
      arguments: The source model and the converter's flags.
      environment: The model test's environment.
      helper: Common attributes.

    Returns:
      A struct of labels: `model`, `status` and `log`.
    """
    stem = "%s_%s_conversion" % (name, mode or "default")
    files = struct(model = stem + ".fb", status = stem + ".status", log = stem + ".log")
    tool_genrule(
        name = stem,
        tool = tool_label("convert", environment),
        arguments = arguments + ["--conversion_mode=" + mode],
        outs = [files.model, files.status, files.log],
        output_arguments = {"--log_file=": files.log, "--output_file=": files.model, "--status_file=": files.status},
        message = "Converting to TFLite",
        **helper
    )
    shipped = "tflite_%s%s_model" % (name, "_" + mode if mode else "")
    tool_genrule(
        name = shipped,
        tool = tool_label("convert", environment),
        arguments = [path_argument("--ship=", files.model), path_argument("--status_file=", files.status)],
        outs = [shipped + ".fb"],
        output_arguments = {"--output_file=": shipped + ".fb"},
        message = "Copying the tested model",
        **helper
    )
    offer_as_tflite(shipped, helper)
    return files

def make_tflite_files(target_name, model_file, conversion_flags = [], inference_type = "float", *, environment = None, tags = [], **kwargs):
    """Converts a model, and tests nothing. A converter's error fails the build.

    Makes the genrule `<target_name>`, which writes `<target_name>.fb`. The label `<target_name>.tflite` has the same bytes.

    Args:
      target_name: The genrule's name.
      model_file: The source model, as `tensorflow_model_file` of `tflite_model_test`.
      conversion_flags: Flags of `//tools:convert`, as `extra_conversion_flags` of `tflite_model_test`.
      inference_type: As for `tflite_model_test`.
      environment: The `tflite_environment` that converts, such as `"@tf2_19"`.
      tags: The genrule's tags.
      **kwargs: `visibility`, `testonly`, `target_compatible_with` and the other attributes of every rule.

    Returns:
      The label of the `.fb` file.
    """
    helper = common_attributes(tags, kwargs, keywords = ["conversion_flags", "inference_type"], has_tests = False).helper
    model = files_label("model_file", model_file, target_name + "_source", helper)
    tool_genrule(
        name = target_name,
        tool = tool_label("convert", environment),
        arguments = [path_argument("--tensorflow_model=", model)] + inference_flags(inference_type) +
                    shell_arguments("conversion_flags", conversion_flags),
        outs = [target_name + ".fb"],
        output_arguments = {"--output_file=": target_name + ".fb"},
        message = "Converting to TFLite",
        **(helper | {"tags": tags})
    )
    offer_as_tflite(target_name, helper)
    return ":%s.fb" % target_name
