"""`tflite_contract_test`, and the program that refreshes its summary."""

load(":arguments.bzl", "ARGUMENT_ATTRIBUTES", "argument_lines", "encode_arguments", "path_argument")
load(":checks.bzl", "expect", "refuse", "whole_number", "words")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "on_devices", "parse_devices", "runtime_argument")
load(":shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")
load(":tool_test.bzl", "tool_test")
load(":tools.bzl", "tool_label")

def _summary_update_impl(ctx):
    script = write_launcher(ctx, [
        '[ -n "$BUILD_WORKSPACE_DIRECTORY" ] || { echo "error: Start this with bazel run." >&2; exit 2; }',

        # The model's path is from the runfiles, and not from the caller's folder.
        "unset BUILD_WORKING_DIRECTORY",
        'cd "$runfiles"/%s || exit' % quote(ctx.workspace_name),
    ] + argument_lines(ctx, lambda file: file.short_path) + [
        'exec %s "$@" --update_summary --summary="$BUILD_WORKSPACE_DIRECTORY"/%s' % (
            runfile(ctx, ctx.executable.tool),
            quote(ctx.attr.summary_path),
        ),
    ])
    return [DefaultInfo(executable = script, runfiles = merged_runfiles(ctx, [ctx.attr.tool] + ctx.attr.argument_targets))]

# The summary is a path here and not a label, so that the first update can create the file.
_summary_update = rule(
    implementation = _summary_update_impl,
    executable = True,
    attrs = ARGUMENT_ATTRIBUTES | {
        "summary_path": attr.string(mandatory = True, doc = "From the workspace's root."),
        "tool": attr.label(executable = True, cfg = "target", mandatory = True),
    },
)

def _allowed_ops(term, value):
    return words(term, value) or refuse(term, "an empty list would allow no op. Name the ops, or leave it out.")

def _op_versions(term, value):
    versions = expect(term, value, ["dict"], '{"CONV_2D": 3}')
    return ["%s=%d" % (op, whole_number(term, version, 1)) for op, version in versions.items()]

def _release(term, value):
    return [expect(term, value, ["string"], '"2.14"')]

def _permission(term, value):
    return [] if expect(term, value, ["bool"], "True or False") else ["false"]

def _demand(term, value):
    return ["true"] if expect(term, value, ["bool"], "True or False") else []

def _size(term, value):
    return [whole_number(term, value, 1)]

def _signatures(term, value):
    expect(term, value, ["dict", "list", "tuple"], '{"serving_default": {"inputs": {"x": "float32[?,8]"}}}')
    return [json.encode(value)] if value else []

def _fraction(term, value):
    return [expect(term, value, ["float", "int", "string"], "0.9")]

# How each term becomes the values of its flag. A term that limits nothing has none.
_FLAG_VALUES = {
    "allow_custom_ops": _permission,
    "allow_flex": _permission,
    "allowed_ops": _allowed_ops,
    "denied_ops": words,
    "expected_signatures": _signatures,
    "fully_quantized": _demand,
    "max_arena_bytes": _size,
    "max_macs": _size,
    "max_op_versions": _op_versions,
    "max_runtime_version": _release,
    "max_size_bytes": _size,
    "min_delegated_fraction": _fraction,
}

def tflite_contract_test(
        name,
        model,
        allowed_ops = None,
        denied_ops = None,
        max_op_versions = None,
        max_runtime_version = None,
        allow_flex = True,
        allow_custom_ops = True,
        max_size_bytes = None,
        expected_signatures = None,
        fully_quantized = False,
        min_delegated_fraction = None,
        summary = None,
        environment = None,
        tags = [],
        size = "small",
        *,
        devices = None,
        max_arena_bytes = None,
        max_macs = None,
        **kwargs):
    """Holds a TFLite model to limits on its ops, size, cost, signatures and devices. Give at least one.

    Declares the test `<name>` and, with `summary`, the program `<name>.update`.

    Args:
      name: The test's name.
      model: A TFLite file, checked in or generated, such as the label that `make_tflite_files` returns.
      allowed_ops: The only ops that the model may hold: `["CONV_2D", "FlexErf", "custom:MyOp"]`.
      denied_ops: Ops that the model must not hold.
      max_op_versions: The newest version of some ops: `{"CONV_2D": 3}`.
      max_runtime_version: The oldest runtime that must load the model: `"2.14"`.
      allow_flex: With `False`, the model must hold no Flex op.
      allow_custom_ops: With `False`, the model must hold no other custom op.
      max_size_bytes: The largest that the file may be, with its external buffers.
      expected_signatures: A list of keys, or `{"key": {"inputs": {"x": "float32[?,8]"}, "outputs": {...}}}`.
      fully_quantized: With `True`, no op may compute in float. Float inputs and outputs are allowed.
      min_delegated_fraction: The least share of the ops that XNNPACK must take: `0.9`.
      summary: A checked-in text file that describes the model. `bazel run :<name>.update` writes it.
      environment: The Python environment whose runtime decides what XNNPACK takes.
      tags: For the test.
      size: The test's size.
      devices: Devices that must run every op: any of `gpu`, `gpu_fp16`, `arm64`, `micro`, and labels of `tflite_device`.
      max_arena_bytes: The largest arena that TFLite Micro may need.
      max_macs: The most multiply-accumulates that one call may take.
      **kwargs: The attributes of every test, such as `visibility` and `timeout`.
    """
    terms = {
        "allow_custom_ops": allow_custom_ops,
        "allow_flex": allow_flex,
        "allowed_ops": allowed_ops,
        "denied_ops": denied_ops,
        "expected_signatures": expected_signatures,
        "fully_quantized": fully_quantized,
        "max_arena_bytes": max_arena_bytes,
        "max_macs": max_macs,
        "max_op_versions": max_op_versions,
        "max_runtime_version": max_runtime_version,
        "max_size_bytes": max_size_bytes,
        "min_delegated_fraction": min_delegated_fraction,
    }
    common = common_attributes(tags, kwargs | {"size": size}, terms.keys() + ["devices", "summary", "environment"], shards = False)
    flags = [
        "--%s=%s" % (term, text)
        for term, value in terms.items()
        if value != None
        for text in _FLAG_VALUES[term](term, value)
    ]
    used_devices = parse_devices(devices)
    flags += [argument for device in used_devices for argument in device.arguments]
    if max_arena_bytes != None:
        flags.append(runtime_argument("micro"))
        used_devices += parse_devices("micro")
    if not flags and summary == None:
        refuse(name, "the contract has no terms, so it would check nothing. Give at least one, such as allow_flex = False.")

    tool = tool_label("contract_test", environment)
    model_path = path_argument("", model)
    if summary != None:
        flags.append(path_argument("--summary=", summary))
        summary_label = native.package_relative_label(summary)
        _summary_update(
            name = name + ".update",
            tool = tool,
            summary_path = (summary_label.package + "/" + summary_label.name).lstrip("/"),
            **(encode_arguments([model_path]) | common.helper)
        )
    label = "--test_label=//%s:%s" % (native.package_name(), name)
    tool_test(name = name, tool = tool, arguments = [model_path, label] + flags, **on_devices(common.test, used_devices))
