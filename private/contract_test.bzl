"""`tflite_contract_test`, and the program that refreshes its summary."""

load(":arguments.bzl", "ARGUMENT_ATTRIBUTES", "argument_lines", "encode_arguments", "path_argument")
load(":checks.bzl", "expect", "refuse", "whole_number", "words")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "DEVICES", "on_devices", "parse_devices", "runtime_argument")
load(":release.bzl", "add_contract", "declare_gate")
load(":shell.bzl", "merged_runfiles", "quote", "runfile", "write_launcher")
load(":tool_test.bzl", "tool_test")
load(":tools.bzl", "tool_label")

def _summary_update_impl(ctx):
    script = write_launcher(ctx, [
        '[ -n "$BUILD_WORKSPACE_DIRECTORY" ] || { echo "error: Start this with bazel run." >&2; exit 2; }',

        # The model's path is relative to the runfiles, not to the caller's folder.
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
        "summary_path": attr.string(mandatory = True, doc = "Relative to the workspace root."),
        "tool": attr.label(executable = True, cfg = "target", mandatory = True),
    },
)

def _allowed_ops(check, value):
    return words(check, value) or refuse(check, "an empty list would allow no op. Name the ops, or leave it out.")

def _op_versions(check, value):
    versions = expect(check, value, ["dict"], '{"CONV_2D": 3}')
    return ["%s=%d" % (op, whole_number(check, version, 1)) for op, version in versions.items()]

def _release(check, value):
    return [expect(check, value, ["string"], '"2.14"')]

def _flag_if_false(check, value):
    return [] if expect(check, value, ["bool"], "True or False") else ["false"]

def _flag_if_true(check, value):
    return ["true"] if expect(check, value, ["bool"], "True or False") else []

def _size(check, value):
    return [whole_number(check, value, 1)]

def _signatures(check, value):
    expect(check, value, ["dict", "list", "tuple"], '{"serving_default": {"inputs": {"x": "float32[?,8]"}}}')
    return [json.encode(value)] if value else []

def _fraction(check, value):
    return [expect(check, value, ["float", "int", "string"], "0.9")]

def _milliseconds(check, value):
    return [expect(check, value, ["float", "int"], "12.5")]

# For each check, a function that returns the values of its flag. It returns none if the check is turned off.
_FLAG_VALUES = {
    "allow_custom_ops": _flag_if_false,
    "allow_flex": _flag_if_false,
    "allowed_ops": _allowed_ops,
    "denied_ops": words,
    "expected_signatures": _signatures,
    "fully_quantized": _flag_if_true,
    "max_arena_bytes": _size,
    "max_heap_bytes": _size,
    "max_instructions": _size,
    "max_latency_ms": _milliseconds,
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
        max_instructions = None,
        max_heap_bytes = None,
        max_latency_ms = None,
        **kwargs):
    """Checks a TFLite model against limits on its ops, size, cost, signatures and devices. Set at least one limit.

    Declares the test `<name>`. With `summary`, it also declares `<name>.update`, which writes that file. If `model`
    is the file to ship of a `tflite_model_test` in this package, that test's release builds only if the contract passes.

    Args:
      name: The test's name.
      model: A TFLite file, checked in or generated, such as the label that `make_tflite_files` returns.
      allowed_ops: The only ops that the model may use, such as `["CONV_2D", "FlexErf", "custom:MyOp"]`.
      denied_ops: Ops that the model must not use, named as in `allowed_ops`.
      max_op_versions: The highest version allowed for each listed op, such as `{"CONV_2D": 3}`.
      max_runtime_version: The oldest runtime release that must be able to load the model, such as `"2.14"`.
      allow_flex: Set to `False` to forbid Flex ops.
      allow_custom_ops: Set to `False` to forbid custom ops other than Flex ops.
      max_size_bytes: The maximum size of the model, including weights in external files.
      expected_signatures: The exact signatures that the model must have. Either a list of keys, or a dict such as
        `{"key": {"inputs": {"x": "float32[?,8]"}, "outputs": {...}}}`.
      fully_quantized: Set to `True` to forbid ops that compute in float. Float inputs and outputs are allowed.
      min_delegated_fraction: The minimum fraction of ops that must be delegated to XNNPACK, such as `0.9`.
      summary: A checked-in text summary that the model must match. `bazel run :<name>.update` writes it.
      environment: The `tflite_environment` that runs the checks. Its runtime decides which ops XNNPACK supports.
      tags: The test's tags.
      size: The test's size.
      devices: Devices that must run every op: any of `gpu`, `gpu_fp16`, `arm64` and `micro`, and labels of
        `tflite_device` targets.
      max_arena_bytes: The maximum tensor arena size on TFLite Micro.
      max_macs: The maximum number of multiply-accumulates (MACs) in one call.
      max_instructions: The maximum number of instructions in one call, on the emulated Arm CPU.
      max_heap_bytes: The maximum heap that the loaded model holds after a call, on the emulated Arm CPU.
      max_latency_ms: The maximum median time of one call, in milliseconds, on each `tflite_device` in `devices`.
      **kwargs: Common test attributes, such as `visibility` and `timeout`.
    """
    checks = {
        "allow_custom_ops": allow_custom_ops,
        "allow_flex": allow_flex,
        "allowed_ops": allowed_ops,
        "denied_ops": denied_ops,
        "expected_signatures": expected_signatures,
        "fully_quantized": fully_quantized,
        "max_arena_bytes": max_arena_bytes,
        "max_heap_bytes": max_heap_bytes,
        "max_instructions": max_instructions,
        "max_latency_ms": max_latency_ms,
        "max_macs": max_macs,
        "max_op_versions": max_op_versions,
        "max_runtime_version": max_runtime_version,
        "max_size_bytes": max_size_bytes,
        "min_delegated_fraction": min_delegated_fraction,
    }
    common = common_attributes(tags, kwargs | {"size": size}, checks.keys() + ["devices", "summary", "environment"], shards = False)
    flags = [
        "--%s=%s" % (check, text)
        for check, value in checks.items()
        if value != None
        for text in _FLAG_VALUES[check](check, value)
    ]
    used_devices = parse_devices(devices)
    flags += [argument for device in used_devices for argument in device.arguments]
    if max_arena_bytes != None:
        flags.append(runtime_argument("micro"))
        used_devices += parse_devices("micro")
    if max_instructions != None or max_heap_bytes != None:
        flags.append(runtime_argument("arm64"))
        used_devices += parse_devices("arm64")
    if max_latency_ms != None and all([device.name in DEVICES for device in used_devices]):
        refuse("max_latency_ms", "it needs real hardware. Add a tflite_device to devices, or limit max_instructions instead.")
    if not flags and summary == None:
        refuse(name, "the contract has no checks. Set at least one limit, such as allow_flex = False.")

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
    add_contract(model, declare_gate(name, tool, [label] + flags, used_devices, common, summary), common.helper)
