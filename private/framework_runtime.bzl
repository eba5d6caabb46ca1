"""The rules through which an environment gets PyTorch or ONNX Runtime: its own packages, or else the pinned runtime."""

load(":placement.bzl", "LOCAL_ONLY", "PlacementInfo")
load(":shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")

_NOT_FOUND = """\
error: The %s runtime is not visible to this action. It exists only for Linux on x86-64, and is installed on the machine
that runs Bazel, where remote workers and the hermetic Linux sandbox cannot see it. Add the tag no-remote-exec to your
own rules that use it. If it was deleted, run `bazel clean --expunge`."""

def _framework_runtime_impl(ctx):
    return [DefaultInfo(files = depset(ctx.files.marker)), PlacementInfo(requirements = LOCAL_ONLY if ctx.files.marker else {})]

framework_runtime = rule(
    implementation = _framework_runtime_impl,
    doc = "Has the marker file of a pinned runtime, or no file if the environment has the framework's packages.",
    attrs = {"marker": attr.label(allow_single_file = True)},
)

def _framework_python_impl(ctx):
    if ctx.files.runtime:
        marker, target = ctx.files.runtime[0], ctx.attr.runtime
        name = marker.basename.removesuffix(".identity")
        lines = [
            "marker=$(readlink -f %s)" % runfile(ctx, marker),
            'python="${marker%%/*}"/%s/python/bin/python3' % name,
            '[ -x "$python" ] || { echo %s >&2; exit 2; }' % quote(_NOT_FOUND % name),
        ]
    else:
        lines, target = ["python=" + runfile(ctx, ctx.executable.environment)], ctx.attr.environment
    script = write_launcher(ctx, lines + ["unset PYTHONHOME", 'exec "$python" -s -B "$@"'])
    return [DefaultInfo(executable = script, runfiles = merged_runfiles(ctx, [target])), target[PlacementInfo]]

framework_python = rule(
    implementation = _framework_python_impl,
    executable = True,
    doc = "The Python in which an environment's tools run a framework, for the user's own scripts.",
    attrs = {
        "environment": attr.label(default = "@tflite_default_environment", executable = True, cfg = "target"),
        "runtime": attr.label(mandatory = True, providers = [PlacementInfo]),
    },
)
