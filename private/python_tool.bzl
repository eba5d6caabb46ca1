"""A Python program that runs in one of our environments. Bazel 9 has no such rule built in."""

load(":placement.bzl", "PlacementInfo", "requirements_of")
load(":shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")

def _path_in_repository(file):
    return file.short_path.split("/", 2)[2] if file.short_path.startswith("../") else file.short_path

def _bundle(ctx):
    bundle = ctx.actions.declare_directory(ctx.label.name + ".bundle")
    sources = depset([ctx.file.main] + ctx.files.srcs).to_list()
    ctx.actions.run(
        executable = ctx.attr.environment[DefaultInfo].files_to_run,
        arguments = ["-I", ctx.file._bundler.path, bundle.path] + [
            word
            for source in sources
            for word in (source.path, _path_in_repository(source))
        ],
        inputs = sources + [ctx.file._bundler],
        outputs = [bundle],
        mnemonic = "TfliteBundle",
        progress_message = "Compiling the Python sources of %{label}",
        use_default_shell_env = True,
        execution_requirements = requirements_of([ctx.attr.environment]),
    )
    return bundle

def _python_tool_impl(ctx):
    bundle = _bundle(ctx)
    script = write_launcher(ctx, [
        "unset PYTHONHOME PYTHONPYCACHEPREFIX",
        "export PYTHONPATH=%s" % runfile(ctx, bundle),
        "export PYTHONNOUSERSITE=1 PYTHONSAFEPATH=1 PYTHONDONTWRITEBYTECODE=1 PYTHONUTF8=1",

        # Bazel gives an action or a test one core. Only `bazel run` may use all of them.
        '[ -n "$BUILD_WORKING_DIRECTORY" ] || export TF_NUM_INTRAOP_THREADS="${TF_NUM_INTRAOP_THREADS:-1}"',
        'exec %s "$PYTHONPATH"/%s "$@"' % (runfile(ctx, ctx.executable.environment), quote(_path_in_repository(ctx.file.main))),
    ])
    return [
        DefaultInfo(executable = script, runfiles = merged_runfiles(ctx, [ctx.attr.environment], [bundle])),
        ctx.attr.environment[PlacementInfo],
    ]

python_tool = rule(
    implementation = _python_tool_impl,
    executable = True,
    attrs = {
        "environment": attr.label(default = "@tflite_default_environment", executable = True, cfg = "target"),
        "main": attr.label(allow_single_file = [".py"], mandatory = True),
        "srcs": attr.label_list(allow_files = True, doc = "Modules and their data, importable by their path in the repository."),
        "_bundler": attr.label(allow_single_file = True, default = ":bundle.py"),
    },
)
