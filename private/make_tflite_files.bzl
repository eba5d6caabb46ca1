"""`make_tflite_files`: a conversion without a test."""

load(":common_attributes.bzl", "common_attributes")
load(":frameworks.bzl", "source_framework")
load(":model_flags.bzl", "flags_by_group", "write")
load(":shipping.bzl", "offer_as_tflite")
load(":source_model.bzl", "source_arguments")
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
        framework = None,
        channels_last = None,
        allow_unsafe_torch = False,
        data = None,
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
      framework: The source model's framework, if its label does not show it, as in `tflite_model_test`.
      channels_last: The inputs and outputs of a PyTorch or ONNX model to give the layout NHWC.
      allow_unsafe_torch: Load a `.pt2` file even if that could run code stored in it.
      data: The external weights of an ONNX model, as in `tflite_model_test`.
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
        "channels_last": (channels_last, "conversion", write.joined_names),
        "allow_unsafe_torch": (allow_unsafe_torch, "conversion", write.switch),
    }
    helper = common_attributes(tags, kwargs, own_attributes = options.keys() + ["data", "environment", "framework"], has_tests = False).helper
    source = source_arguments("model_file", model_file, source_framework(model_file, framework), data, environment, target_name + "_source", helper)
    tool_genrule(
        name = target_name,
        tool = tool_label("convert", environment),
        arguments = source + flags_by_group(options, target_name, helper).conversion,
        outs = [target_name + ".fb"],
        output_arguments = {"--output_file=": target_name + ".fb"},
        message = "Converting to TFLite",
        **(helper | {"tags": tags})
    )
    offer_as_tflite(target_name, helper)
    return ":%s.fb" % target_name
