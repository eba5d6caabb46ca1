"""Python environments, for a WORKSPACE file. Under bzlmod, see `extensions.bzl`."""

load("//private:device_runtimes.bzl", "declare_device_runtimes")
load("//private/environment:repository.bzl", "DEFAULT_ENVIRONMENT", "declare_environment")

def rules_tflite_dependencies(**kwargs):
    """Declares the default environment: the pinned TensorFlow and LiteRT. It and each device's runtime are installed on first use.

    Args:
      **kwargs: Any argument of `tflite_environment` but `name`, to make your own environment the default.
    """
    if not native.existing_rule(DEFAULT_ENVIRONMENT):
        tflite_environment(name = DEFAULT_ENVIRONMENT, **kwargs)
    declare_device_runtimes(native.existing_rule)

def tflite_environment(name, requirements = None, interpreter = None, python = None):
    """Declares a Python environment, which `environment` and `runtimes` then name as `"@<name>"`.

    Args:
      name: The repository's name.
      requirements: The label of a pip requirements file, best a hashed lock. Alone, it is installed into a new
        virtual environment. With `interpreter` nothing is installed: it states what that interpreter holds, and each
        tool checks so when it starts.
      interpreter: A Python that already has the packages. Either a path on this machine, absolute or relative to the
        workspace; or, with `requirements`, a path on the machines that run the actions or an executable target.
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
