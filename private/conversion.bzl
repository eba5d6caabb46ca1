"""The genrules that convert a model."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "choice")
load(":shipping.bzl", "offer_as_tflite")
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
    """Declares a model test's conversion in one mode, and the genrule that copies the result for shipping.

    The conversion records a converter error instead of failing the build, so that only this mode's tests fail.

    Args:
      name: The model test's name.
      mode: A conversion mode.
      arguments: The source model and the converter's flags.
      environment: The model test's environment.
      helper: Common attributes.

    Returns:
      A struct of labels: `model`, `status`, `log`, and `shipped` for the copy.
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
    return struct(model = files.model, status = files.status, log = files.log, shipped = shipped)
