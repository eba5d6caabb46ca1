"""The targets of an environment's repository: its Python, its frameworks' runtimes, and every tool built for it."""

load("//private:framework_runtime.bzl", "framework_runtime")
load("//private:frameworks.bzl", "FRAMEWORKS")
load("//private:placement.bzl", "LOCAL_ONLY", "ON_THIS_MACHINE", "PlacementInfo")
load("//private:runtimes.bzl", "runtime_marker")
load("//private:shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")
load("//private:tools.bzl", "declare_tools")

_NOT_FOUND = """\
error: The Python environment %s is not visible to this action. It is installed on the machine that runs Bazel,
where remote workers and the hermetic Linux sandbox cannot see it. Add the tag no-remote-exec to your own rules that
use it, or declare it with requirements and the interpreter of the workers' image. If it was deleted, run
`bazel clean --expunge`."""

def _beside_marker(ctx):
    return [
        "marker=$(readlink -f %s)" % runfile(ctx, ctx.file.marker),
        'python="${marker%/*}/start_python"',
        '[ -x "$python" ] || { echo %s >&2; exit 2; }' % quote(_NOT_FOUND % ctx.label.name),
    ]

def _checked_against_lock(ctx):
    if ctx.attr.interpreter_target:
        python = runfile(ctx, ctx.executable.interpreter_target)
    else:
        python = quote(ctx.attr.interpreter)
    missing = "error: The interpreter of the environment %s is not on this machine:" % ctx.label.name
    return [
        "python=" + python,
        'command -v "$python" >/dev/null || { echo %s "$python" >&2; exit 2; }' % quote(missing),
        '"$python" -I %s check %s || exit' % (runfile(ctx, ctx.file._identity), runfile(ctx, ctx.file.marker)),
    ]

def _environment_python_impl(ctx):
    has_lock_file = ctx.attr.interpreter or ctx.attr.interpreter_target
    lines = _checked_against_lock(ctx) if has_lock_file else _beside_marker(ctx)
    script = write_launcher(ctx, lines + ['exec "$python" "$@"'])
    files = [ctx.file.marker] + ([ctx.file._identity] if has_lock_file else [])
    targets = [ctx.attr.interpreter_target] if ctx.attr.interpreter_target else []
    return [
        DefaultInfo(executable = script, runfiles = merged_runfiles(ctx, targets, files)),
        PlacementInfo(requirements = {} if has_lock_file else LOCAL_ONLY),
    ]

_environment_python = rule(
    implementation = _environment_python_impl,
    executable = True,
    attrs = {
        "interpreter": attr.string(),
        "interpreter_target": attr.label(allow_files = True, executable = True, cfg = "target"),
        "marker": attr.label(allow_single_file = True, mandatory = True),
        "_identity": attr.label(allow_single_file = True, default = ":identity.py"),
    },
)

_switch = rule(implementation = lambda _ctx: [], build_setting = config.bool())

def _constant_setting(name, matches):
    _switch(name = name + "_switch", build_setting_default = matches)
    native.config_setting(name = name, flag_values = {":%s_switch" % name: "true"}, visibility = ["//visibility:public"])

def _has_packages(packages, wanted):
    """Returns whether `packages` has each of `wanted`, or a variant such as onnxruntime-gpu or litert-torch-nightly."""
    return all([any([(package + "-").startswith(name + "-") for package in packages]) for name in wanted])

def environment_targets(name, marker, packages, interpreter, interpreter_target):
    """Declares `name`, an executable that is the environment's Python, and the tools under `tools/`.

    Args:
      name: The repository's apparent name, so that `@name` is the label of its Python.
      marker: The file that holds the environment's identity.
      packages: The normalized names of its packages. A framework that is among them needs no runtime.
      interpreter: The interpreter's path, if the environment is an existing interpreter with a lock file.
      interpreter_target: The interpreter's label, as an alternative to `interpreter`.
    """
    _environment_python(
        name = name,
        marker = marker,
        interpreter = interpreter,
        interpreter_target = interpreter_target,
        visibility = ["//visibility:public"],
    )
    _constant_setting(ON_THIS_MACHINE, not (interpreter or interpreter_target))
    for framework, facts in FRAMEWORKS.items():
        needs_runtime = not _has_packages(packages, facts["packages"])
        _constant_setting("needs_%s_runtime" % framework, needs_runtime)
        framework_runtime(
            name = framework + "_runtime",
            marker = runtime_marker(facts["runtime"]) if needs_runtime else None,
            tags = ["manual"],
            visibility = ["//visibility:public"],
        )
    declare_tools(prefix = "tools/", environment = ":" + name)
