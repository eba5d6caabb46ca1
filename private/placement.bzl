"""Keeps actions that use a Python environment or a runtime on this machine off remote workers, which cannot see it."""

LOCAL_ONLY = {"no-remote-exec": "1"}

# A config_setting in each environment's repository. It matches unless the environment is an interpreter with a lock file.
ON_THIS_MACHINE = "on_this_machine"

PlacementInfo = provider("Says where an environment's Python, or a tool that uses it, can run.", fields = {"requirements": "Execution requirements."})

def requirements_of(targets):
    """Returns the execution requirements of an action that starts those targets."""
    return {key: value for target in targets if PlacementInfo in target for key, value in target[PlacementInfo].requirements.items()}

def genrule_properties(tool, arguments):
    """Returns the execution requirements of a genrule that runs `tool` with `arguments`, as `exec_properties`.

    Tags cannot carry them, because tags are fixed before any environment is known.
    """
    repository = tool if tool.name.startswith("tools/") else Label("@tflite_default_environment")
    conditions = [repository.same_package_label(ON_THIS_MACHINE)] + [argument.local_if for argument in arguments if hasattr(argument, "local_if")]
    return select({condition: LOCAL_ONLY for condition in conditions} | {"//conditions:default": {}})
