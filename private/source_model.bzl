"""The arguments that give a tool its source model, with the weights and the runtime that the model needs."""

load(":arguments.bzl", "input_argument", "optional_path_argument", "source_argument")
load(":frameworks.bzl", "FRAMEWORKS")
load(":source_files.bzl", "files_beside", "files_label")
load(":tools.bzl", "environment_label")

# What exporters add to an ONNX file's name to name its external weights.
_WEIGHT_ENDINGS = [".data", "_data", "_data_*"]

def source_arguments(argument, model, framework, data, environment, group_name, helper):
    """Returns the arguments for a source model.

    Args:
      argument: The macro's attribute, for messages.
      model: Its value.
      framework: From `source_framework`.
      data: The macro's `data`, or None. It may hold an ONNX model's external weights.
      environment: The macro's environment.
      group_name: The prefix of the names of any targets that this declares.
      helper: Their common attributes.

    Returns:
      A list of the kind that arguments.bzl takes.
    """
    label = files_label(argument, model, group_name, helper)
    arguments = [source_argument("--model=", label, framework)]
    if framework == "onnx":
        arguments += [input_argument(file) for file in files_beside(label, _WEIGHT_ENDINGS)]
        if data:
            native.filegroup(name = group_name + "_data", srcs = data, **helper)
            arguments.append(input_argument(":%s_data" % group_name))
    return arguments + runtime_arguments(framework, environment)

def runtime_arguments(framework, environment = None):
    """Returns the arguments that give a tool the pinned runtime of a framework, if it needs one."""
    if framework not in FRAMEWORKS:
        return []
    return [optional_path_argument(
        "--framework_runtimes=",
        environment_label(framework + "_runtime", environment),
        local_if = environment_label("needs_%s_runtime" % framework, environment),
    )]
