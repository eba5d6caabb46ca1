"""The repository rule behind `tflite_environment`.

An environment's 20,000 files are not inputs of any action. One marker file stands for them. It identifies the
environment and contains no path, so cached results can be shared between machines. An environment on this machine is
started by the script `start_python`, which launchers find next to the marker's real path.
"""

load("//private:shell.bzl", "quote")
load(":install.bzl", "execute", "find_python", "install")
load(":requirements.bzl", "pinned_names", "read_requirements")

DEFAULT_ENVIRONMENT = "tflite_default_environment"

ENVIRONMENT_ATTRIBUTES = {
    "interpreter": attr.string(doc = "The path of a Python that already has the packages."),
    "interpreter_target": attr.label(doc = "An executable target that is a Python which already has the packages. Needs `requirements`."),
    "python": attr.string(doc = "The command or path of the Python to install `requirements` for."),
    "requirements": attr.label(doc = "A pip requirements file to install. With an interpreter, it lists the packages that the interpreter must have."),
}

_BUILD = """\
load({targets_bzl}, "environment_targets")

environment_targets(
    name = {name},
    marker = {marker},
    packages = {packages},
    interpreter = {interpreter},
    interpreter_target = {interpreter_target},
)
"""

_START_PYTHON = """\
#!/bin/sh
[ -x {python} ] && exec {python} "$@"
echo error: Cannot see {python}. "If it is under /tmp, which Bazel's sandbox hides, add --sandbox_add_mount_pair=/tmp." >&2
exit 2
"""

def _describe(repository_ctx, interpreter, watch):
    """Writes the marker and `start_python` for an interpreter on this machine, and returns its packages' names."""
    command = [interpreter, "-I", repository_ctx.attr._identity, "describe"]
    description = json.decode(execute(repository_ctx, "use the interpreter %s" % interpreter, command))
    repository_ctx.file("identity.json", json.encode_indent(description["identity"]) + "\n", executable = False)
    repository_ctx.file("start_python", _START_PYTHON.format(python = quote(str(interpreter))), legacy_utf8 = False)

    # If packages changed without Bazel noticing, it would keep stale cached passes.
    if watch:
        for name in description["places"]:
            place = repository_ctx.path(name)
            repository_ctx.watch(place)
            if place.is_dir:
                place.readdir(watch = "yes")
    return sorted(description["identity"]["packages"])

def _write_build_file(repository_ctx, marker, packages, interpreter = None, interpreter_target = None):
    repository_ctx.file("BUILD", _BUILD.format(
        targets_bzl = repr(str(Label(":targets.bzl"))),
        name = repr(repository_ctx.attr.apparent_name),
        marker = repr(marker),
        packages = repr(packages),
        interpreter = repr(interpreter),
        interpreter_target = repr(interpreter_target and str(interpreter_target)),
    ), executable = False, legacy_utf8 = False)

def _environment_impl(repository_ctx):
    attributes = repository_ctx.attr
    requirements, interpreter = attributes.requirements, attributes.interpreter
    if requirements and (interpreter or attributes.interpreter_target):
        lock, _ = read_requirements(repository_ctx, repository_ctx.path(requirements))
        repository_ctx.file("requirements.txt", lock, executable = False, legacy_utf8 = False)
        _write_build_file(repository_ctx, "requirements.txt", pinned_names(lock), interpreter or None, attributes.interpreter_target)
        return

    # Looking a label up can restart this function, so that comes before any work.
    repository_ctx.watch(attributes._identity)
    if attributes.apparent_name == DEFAULT_ENVIRONMENT:
        interpreter = repository_ctx.getenv("RULES_TFLITE_INTERPRETER") or interpreter
    if interpreter:
        packages = _describe(repository_ctx, find_python(repository_ctx, interpreter), watch = True)
    else:
        packages = _describe(repository_ctx, install(repository_ctx), watch = False)
    _write_build_file(repository_ctx, "identity.json", packages)

_environment = repository_rule(
    implementation = _environment_impl,
    attrs = ENVIRONMENT_ATTRIBUTES | {
        "apparent_name": attr.string(mandatory = True),
        "_add_ons": attr.label(default = "//tflite_testing:_workers/add_ons.txt"),
        "_default_requirements": attr.label(default = ":requirements.txt"),
        "_identity": attr.label(default = ":identity.py"),
        "_installer_requirements": attr.label(default = ":installer.txt"),
    },
)

def declare_environment(name, requirements = None, interpreter = None, interpreter_target = None, python = None):
    """Checks the arguments of an environment, and declares its repository.

    Args:
      name: The repository's name.
      requirements: See `ENVIRONMENT_ATTRIBUTES`, as for the rest.
      interpreter: A path.
      interpreter_target: A label.
      python: A command or a path.
    """
    problem = None
    if interpreter and interpreter.startswith(("@", "//", ":")):
        problem = "interpreter is a path. Give the label %r as interpreter_target." % interpreter
    elif interpreter and interpreter_target:
        problem = "give interpreter or interpreter_target, not both."
    elif python and (interpreter or interpreter_target):
        problem = "python selects the Python to install requirements for, but with an interpreter nothing is installed. Remove one."
    elif interpreter_target and not requirements:
        problem = "an interpreter that is a target needs requirements, a lock file that lists its packages."
    elif not (requirements or interpreter or name == DEFAULT_ENVIRONMENT):
        problem = "give requirements, a file to install from, or interpreter, a Python that has the packages."
    if problem:
        fail("tflite_environment %s: %s" % (name, problem))
    _environment(
        name = name,
        apparent_name = name,
        requirements = requirements,
        interpreter = interpreter,
        interpreter_target = interpreter_target,
        python = python,
    )
