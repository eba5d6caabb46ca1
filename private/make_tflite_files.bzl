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
    """Converts a model, and tests nothing. A converter's error fails the build.

    Makes the genrule `<target_name>`, which writes `<target_name>.fb`. The label `<target_name>.tflite` has the same bytes.

    Args:
      target_name: The genrule's name.
      model_file: The source model, as for `tflite_model_test`.
      conversion_flags: Flags of `//tools:convert`, as `extra_conversion_flags` of `tflite_model_test`.
      inference_type: As for `tflite_model_test`.
      calibration_data: As for `tflite_model_test`.
      synthetic_calibration: As for `tflite_model_test`.
      environment: The `tflite_environment` that converts, such as `"@tf2_19"`.
      tags: The genrule's tags.
      **kwargs: `visibility`, `testonly`, `target_compatible_with` and the other attributes of every rule.

    Returns:
      The label of the `.fb` file.
    """
    options = {
        "inference_type": (inference_type, "conversion", write.inference_type),
        "conversion_flags": (conversion_flags, "conversion", write.shell_words),
        "calibration_data": (calibration_data, "conversion", write.arrays),
        "synthetic_calibration": (synthetic_calibration, "conversion", write.switch),
    }
    helper = common_attributes(tags, kwargs, keywords = options.keys(), has_tests = False).helper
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
