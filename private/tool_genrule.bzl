"""A genrule that runs a tool with arguments."""

load(":arguments.bzl", "ARGUMENT_ATTRIBUTES", "argument_lines", "encode_arguments")
load(":placement.bzl", "genrule_properties")

def _arguments_script_impl(ctx):
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(script, "\n".join(argument_lines(ctx, lambda file: file.path)) + "\n")
    return [DefaultInfo(files = depset([script]))]

_arguments_script = rule(implementation = _arguments_script_impl, attrs = ARGUMENT_ATTRIBUTES)

def tool_genrule(name, tool, arguments, outs, output_arguments, srcs = [], message = None, **kwargs):
    """Declares the genrule `name`, and `<name>_arguments`, which holds its quoted arguments.

    Args:
      name: The genrule's name.
      tool: An executable, such as `tool_label("convert", environment)`.
      arguments: See arguments.bzl. The targets that they name become inputs.
      outs: The files that the tool writes.
      output_arguments: More arguments, as `{prefix: file in outs}`; each is the prefix and then that file's path.
        With `None` for the file, it is the path of this package's output folder.
      srcs: More inputs.
      message: What Bazel shows while it runs.
      **kwargs: Attributes of every rule, for both targets.
    """
    encoded = encode_arguments(arguments)
    script = name + "_arguments"
    _arguments_script(name = script, **(encoded | kwargs | {"tags": depset(kwargs.get("tags", []) + ["manual"]).to_list()}))
    outputs = [
        prefix + ('"$$output_folder"' if out == None else "$(location %s)" % out)
        for prefix, out in output_arguments.items()
    ]
    folder = "output_folder=$(location :%s); output_folder=$${output_folder%%%s}; " % (script, "/*" * (script.count("/") + 1))
    native.genrule(
        name = name,
        srcs = depset([native.package_relative_label(src) for src in srcs + [script]] + encoded["argument_targets"]).to_list(),
        outs = outs,
        tools = [tool],
        cmd = (folder if None in output_arguments.values() else "") +
              '. $(location :%s) && $(location %s) "$$@" %s' % (script, tool, " ".join(outputs)),
        message = message,
        **(kwargs | {"exec_properties": genrule_properties(tool, arguments) | (kwargs.get("exec_properties") or {})})
    )
