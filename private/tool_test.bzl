"""A test that runs a tool with arguments, and programs that run several such tests."""

load(":arguments.bzl", "ARGUMENT_ATTRIBUTES", "argument_lines", "encode_arguments")
load(":checks.bzl", "refuse")
load(":placement.bzl", "requirements_of")
load(":shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")

_RUN_ATTRIBUTES = {
    "data": attr.label_list(allow_files = True),
    "env": attr.string_dict(),
    "env_inherit": attr.string_list(),
}

def _runnable(ctx, lines, targets, inherited_environment = []):
    environment = {name: ctx.expand_location(value, ctx.attr.data) for name, value in ctx.attr.env.items()}
    return [
        DefaultInfo(executable = write_launcher(ctx, lines), runfiles = merged_runfiles(ctx, targets + ctx.attr.data)),
        RunEnvironmentInfo(environment, inherited_environment),
    ]

def command_lines(ctx):
    """Returns the lines of a launcher that runs the tool of a rule with `COMMAND_ATTRIBUTES`.

    Args:
      ctx: The rule's context.

    Returns:
      A list of lines.
    """

    # With TEST_SRCDIR set, a tool looks for a path in the runfiles first, and otherwise in the caller's folder.
    lines = ['cd "$runfiles"/%s || exit' % quote(ctx.workspace_name), 'export TEST_SRCDIR="${TEST_SRCDIR:-$runfiles}"']
    lines += argument_lines(ctx, lambda file: file.short_path)

    # `<name>.shrink` gives the same arguments to another tool.
    lines.append("tool=%s" % runfile(ctx, ctx.executable.tool))
    return lines + ['exec "${RULES_TFLITE_OTHER_TOOL:-$tool}" "$@"']

def _tool_command_impl(ctx):
    targets = [ctx.attr.tool] + ctx.attr.argument_targets
    return _runnable(ctx, command_lines(ctx), targets, ctx.attr.env_inherit) + [testing.ExecutionInfo(requirements_of(targets))]

COMMAND_ATTRIBUTES = ARGUMENT_ATTRIBUTES | _RUN_ATTRIBUTES | {
    "tool": attr.label(executable = True, cfg = "target", mandatory = True),
}
_tool_test = rule(implementation = _tool_command_impl, test = True, attrs = COMMAND_ATTRIBUTES)
_tool_program = rule(implementation = _tool_command_impl, executable = True, attrs = COMMAND_ATTRIBUTES)

def tool_program(name, tool, arguments, **kwargs):
    """Declares a `bazel run` target that runs `tool` with `arguments`, as `tool_test` does for a test."""
    _tool_program(name = name, tool = tool, **(encode_arguments(arguments) | kwargs))

def tool_test(name, tool, arguments, **kwargs):
    """Declares a test that runs `tool`. Its `args` and any `--test_arg` come after `arguments`.

    Args:
      name: The test's name.
      tool: An executable, such as `tool_label("diff_test", environment)`.
      arguments: See arguments.bzl. The targets that they name reach the runfiles.
      **kwargs: `data`, `env`, `env_inherit` and the attributes of every test.
    """
    if " " in native.package_name() + name:
        refuse("name", "Bazel cannot start a test with a space in its label, as in %r. %s" % (
            "//%s:%s" % (native.package_name(), name),
            "Declare it under another name or in another package; its files may stay where they are.",
        ))
    _tool_test(name = name, tool = tool, **(encode_arguments(arguments) | kwargs))

def _baseline_update_impl(ctx):
    lines = [
        '[ -n "$BUILD_WORKSPACE_DIRECTORY" ] || { echo "error: Start this with bazel run." >&2; exit 2; }',
        'set -- "$@" --update_baseline --baseline="$BUILD_WORKSPACE_DIRECTORY"/%s' % quote(ctx.attr.baseline_path),

        # The tests' paths are relative to the runfiles, not to the caller's folder.
        "unset BUILD_WORKING_DIRECTORY",
        "status=0",
    ]
    for test in ctx.attr.tests:
        lines.append('%s "$@" || status=$?' % runfile(ctx, test[DefaultInfo].files_to_run.executable))
    return _runnable(ctx, lines + ['exit "$status"'], ctx.attr.tests)

baseline_update = rule(
    implementation = _baseline_update_impl,
    executable = True,
    doc = "Runs each test's command in turn, so that it records its quality in the source tree.",
    attrs = _RUN_ATTRIBUTES | {
        "baseline_path": attr.string(mandatory = True, doc = "Relative to the workspace root."),
        "tests": attr.label_list(mandatory = True),
    },
)

def _shrink_tests_impl(ctx):
    lines = ["export RULES_TFLITE_OTHER_TOOL=%s" % runfile(ctx, ctx.executable.tool)]
    for test in ctx.attr.tests:
        # Exit status 3 means that this test has nothing to shrink.
        lines.append('%s "$@"; status=$?; [ $status = 3 ] || exit $status' % runfile(ctx, test[DefaultInfo].files_to_run.executable))
    lines.append("echo %s >&2" % quote("error: There is nothing to shrink: no test fails, or --test is not one of %s." % ", ".join(ctx.attr.suffixes)))
    return _runnable(ctx, lines + ["exit 2"], ctx.attr.tests + [ctx.attr.tool])

shrink_tests = rule(
    implementation = _shrink_tests_impl,
    executable = True,
    doc = "Gives each test's arguments to the shrink tool in turn, until one fails.",
    attrs = _RUN_ATTRIBUTES | {
        "suffixes": attr.string_list(mandatory = True),
        "tests": attr.label_list(mandatory = True),
        "tool": attr.label(executable = True, cfg = "target", mandatory = True),
    },
)
