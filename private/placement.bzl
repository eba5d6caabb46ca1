"""Keeps the actions that need an environment on this machine away from remote workers, which cannot see it."""

LOCAL_ONLY = {"no-remote-exec": "1"}

# In each environment's repository. It holds unless the environment is stated by a lock.
ON_THIS_MACHINE = "on_this_machine"

PlacementInfo = provider("Of an environment's Python, and of a tool that runs in it.", fields = {"requirements": "Execution requirements."})

def requirements_of(targets):
    """Returns the execution requirements of an action that starts those targets."""
    return {key: value for one in targets if PlacementInfo in one for key, value in one[PlacementInfo].requirements.items()}

def genrule_properties(tool):
    """Returns the same for a genrule, as `exec_properties`. Its tags are fixed before any environment is known."""
    repository = tool if tool.name.startswith("tools/") else Label("@tflite_default_environment")
    return select({repository.same_package_label(ON_THIS_MACHINE): LOCAL_ONLY, "//conditions:default": {}})
