"""`make_tflite_files`: a conversion without a test."""

load(":arguments.bzl", "path_argument")
load(":common_attributes.bzl", "common_attributes")
load(":model_flags.bzl", "flags_by_group", "write")
load(":shipping.bzl", "offer_as_tflite")
load(":source_files.bzl", "files_label")
load(":tool_genrule.bzl", "tool_genrule")
load(":tools.bzl", "tool_label")

def make_tflite_files(
        target_name,
        model_file,
        conversion_flags = [],
        inference_type = "float",
        *,
        calibration_data = None,
        synthetic_calibration = False,
        environment = None,
        tags = [],
        **kwargs):
    """Converts a model to TFLite without testing it. A converter error fails the build.

    Declares the genrule `<target_name>`, which writes `<target_name>.fb`. The label `<target_name>.tflite` is the same
    file with the usual extension.

    Args:
      target_name: The genrule's name.
      model_file: The source model, in any format that `tflite_model_test` accepts.
      conversion_flags: Flags for `//tools:convert`, written like `extra_conversion_flags` of `tflite_model_test`.
      inference_type: `"float"`, `"int8"` or `"quantized"`, as in `tflite_model_test`.
      calibration_data: The representative dataset for post-training quantization, as in `tflite_model_test`.
      synthetic_calibration: Build an int8 or int16x8 model even if it is calibrated on synthetic samples, for lack of
        `calibration_data`.
      environment: The `tflite_environment` that converts the model, such as `"@tf2_19"`.
      tags: The genrule's tags.
      **kwargs: Common rule attributes, such as `visibility`, `testonly` and `target_compatible_with`.

    Returns:
      The label of the `.fb` file.
    """
    options = {
        "inference_type": (inference_type, "conversion", write.inference_type),
        "conversion_flags": (conversion_flags, "conversion", write.shell_words),
        "calibration_data": (calibration_data, "conversion", write.arrays),
        "synthetic_calibration": (synthetic_calibration, "conversion", write.switch),
    }
    helper = common_attributes(tags, kwargs, own_attributes = options.keys(), has_tests = False).helper
    model = files_label("model_file", model_file, target_name + "_source", helper)
    tool_genrule(
        name = target_name,
        tool = tool_label("convert", environment),
        arguments = [path_argument("--model=", model)] + flags_by_group(options, target_name, helper).conversion,
        outs = [target_name + ".fb"],
        output_arguments = {"--output_file=": target_name + ".fb"},
        message = "Converting to TFLite",
        **(helper | {"tags": tags})
    )
    offer_as_tflite(target_name, helper)
    return ":%s.fb" % target_name
