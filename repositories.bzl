"""Python environments, for a WORKSPACE file. Under bzlmod, see `extensions.bzl`."""

load("//private:runtimes.bzl", "declare_runtimes")
load("//private/environment:repository.bzl", "DEFAULT_ENVIRONMENT", "declare_environment")

def rules_tflite_dependencies(**kwargs):
    """Declares the default environment, with the pinned TensorFlow and LiteRT, and the runtimes.

    The runtimes are those of the devices, PyTorch, ONNX and LiteRT-LM. Each is installed when a target first needs it.

    Args:
      **kwargs: Any attribute of `tflite_environment` except `name`, to make your own environment the default.
    """
    if not native.existing_rule(DEFAULT_ENVIRONMENT):
        tflite_environment(name = DEFAULT_ENVIRONMENT, **kwargs)
    declare_runtimes(native.existing_rule)

def tflite_environment(name, requirements = None, interpreter = None, python = None):
    """Declares a Python environment. Pass it as `"@<name>"` in the `environment` or `runtimes` of a macro.

    Args:
      name: The repository's name.
      requirements: The label of a pip requirements file, ideally a lock file with hashes. Without `interpreter`, it is
        installed into a new virtual environment. With `interpreter`, nothing is installed: the file lists the packages
        that the interpreter must have, and each tool verifies that when it starts.
      interpreter: A Python that already has the packages. Without `requirements`, this is a path on this machine,
        absolute or relative to the workspace. With `requirements`, it is a path on the machines that run the actions,
        or an executable target.
      python: The command or path of the Python to install `requirements` for. Default: `$RULES_TFLITE_PYTHON`, or
        else `python3`.
    """
    is_target = interpreter and str(interpreter).startswith(("@", "//", ":"))
    declare_environment(
        name = name,
        requirements = requirements,
        interpreter = None if is_target else interpreter,
        interpreter_target = interpreter if is_target else None,
        python = python,
    )
