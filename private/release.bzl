"""`<name>.release`: the file to ship with its sign-off, which builds only if its gates hold.

A build action cannot depend on a test's result. So each test and each contract also declares a *gate*: its command as
a program, which the release action runs.

A macro cannot see the contracts that are declared after it. They therefore form a linked list, whose names follow from
their model: each contract takes the first free name, and refers to the next. Bazel takes the last name, which nothing
declares, for a source file, and no action reads it.
"""

load(":arguments.bzl", "ARGUMENT_ATTRIBUTES", "argument_words", "encode_arguments", "files_by_flag")
load(":placement.bzl", "requirements_of")
load(":runtimes.bzl", "runtime_marker")
load(":shell.bzl", "merged_runfiles", "quote", "write_launcher")
load(":source_files.bzl", "is_missing_source_file")
load(":tool_test.bzl", "COMMAND_ATTRIBUTES", "command_lines")

_MAX_CONTRACTS = 1000  # Starlark has no unbounded loop.
_MAX_ALIASES = 10
_MICRO_FILES = ["%s_model.c", "%s_model.h", "%s_ops.h"]

_GateInfo = provider("The command of a test or a contract.", fields = {
    "flags": "Its flags, with paths in the runfiles.",
    "flag_targets": "The targets that those flags need, except a contract's summary.",
    "micro_runtime": "The marker file of TFLite Micro's runtime if it runs there, or else None.",
    "requirements": "The execution requirements of an action that runs it.",
})
_ContractsInfo = provider("The contracts on one model.", fields = {"gates": "Their gates, as targets."})

def _gate_impl(ctx):
    # As for a test's `args`, $(location) is a path in the runfiles.
    texts = [ctx.expand_location(text.replace("$(location", "$(rootpath"), ctx.attr.data) for text in ctx.attr.test_args]
    args = [word for text in texts for word in ctx.tokenize(ctx.expand_make_variables("args", text, {}))]
    lines = ["export " + quote("%s=%s" % (name, ctx.expand_location(value, ctx.attr.data))) for name, value in ctx.attr.env.items()]
    lines.append(" ".join(["set --"] + [quote(word) for word in args] + ['"$@"']))
    targets = [ctx.attr.tool] + ctx.attr.argument_targets
    return [
        DefaultInfo(executable = write_launcher(ctx, lines + command_lines(ctx)), runfiles = merged_runfiles(ctx, targets + ctx.attr.data)),
        _GateInfo(
            flags = argument_words(ctx, lambda file: file.short_path) + args,
            flag_targets = [target for target in ctx.attr.argument_targets if target != ctx.attr.summary] + ctx.attr.data,
            micro_runtime = ([file for file in ctx.files.argument_targets if file.owner == runtime_marker("micro")] or [None])[0],
            requirements = requirements_of(targets) | {tag: "1" for tag in ctx.attr.device_tags},
        ),
    ]

_gate = rule(
    implementation = _gate_impl,
    executable = True,
    attrs = COMMAND_ATTRIBUTES | {
        "device_tags": attr.string_list(),
        "summary": attr.label(allow_files = True),
        "test_args": attr.string_list(),
    },
)

def declare_gate(test, tool, arguments, devices, common, summary = None):
    """Declares the gate of a test or a contract, and returns its label.

    Args:
      test: The test's name.
      tool: Its tool.
      arguments: Its arguments. Those of a contract leave out the model, which the release adds.
      devices: The devices that it uses, from `parse_devices`.
      common: From `common_attributes`.
      summary: A contract's summary.
    """
    _gate(
        name = test + "_gate",
        tool = tool,
        data = common.test.get("data"),
        device_tags = [tag for device in devices for tag in device.tags],
        env = common.test.get("env"),
        summary = summary,
        test_args = common.test.get("args"),
        **(encode_arguments(arguments) | common.helper)
    )
    return ":%s_gate" % test

def _contracts_impl(ctx):
    later = ctx.attr.next[_ContractsInfo].gates if _ContractsInfo in ctx.attr.next else []
    gates = {gate.label: gate for gate in ctx.attr.gates + later}.values()

    # `<name>.tune` reads this file.
    flags = ctx.actions.declare_file(ctx.label.name + ".json")
    ctx.actions.write(flags, json.encode([gate[_GateInfo].flags for gate in gates]))
    runfiles = merged_runfiles(ctx, [target for gate in gates for target in gate[_GateInfo].flag_targets])
    return [DefaultInfo(files = depset([flags]), runfiles = runfiles), _ContractsInfo(gates = gates)]

_contracts = rule(
    implementation = _contracts_impl,
    attrs = {"gates": attr.label_list(providers = [_GateInfo]), "next": attr.label(allow_files = True, mandatory = True)},
)

def _only_file_of(rule):
    """Returns the label that an alias, or a filegroup or genrule of one file, stands for. Otherwise returns None."""
    value = rule.get({"alias": "actual", "filegroup": "srcs", "genrule": "outs"}.get(rule["kind"], ""))
    value = value[0] if type(value) in ("list", "tuple") and len(value) == 1 else value
    return value if type(value) == "string" else None

def _list_name(model, position):
    """Returns the name of an entry in the list of contracts on `model`, which is the same for each of its labels."""
    label = native.package_relative_label(model)
    for _ in range(_MAX_ALIASES):
        is_here = label.same_package_label("x") == native.package_relative_label(":x")
        rule = native.existing_rule(label.name) if is_here else None
        if not rule or not _only_file_of(rule):
            break
        label = native.package_relative_label(_only_file_of(rule))
    if is_missing_source_file(label):  # A converted model is a rule, its .fb file and its .tflite file.
        label = label.same_package_label(label.name.removesuffix(".fb").removesuffix(".tflite"))
    return "contracts_on_%x_%d" % (hash(str(label)) & 0xFFFFFFFF, position)

def add_contract(model, gate, helper):
    """Adds a contract's gate to the list of contracts on `model` in this package."""
    for position in range(_MAX_CONTRACTS):
        if not native.existing_rule(_list_name(model, position)):
            _contracts(name = _list_name(model, position), gates = [gate], next = _list_name(model, position + 1), **helper)
            return
    fail("model: %s has over %d contracts." % (model, _MAX_CONTRACTS))

def declare_contracts_on(name, model, others, helper):
    """Declares the list of all the contracts on a model test's file, and returns its label.

    Args:
      name: The model test's name.
      model: The label of its file to ship.
      others: The labels of more contracts.
      helper: Common attributes.
    """
    labels = [native.package_relative_label(other) for other in others]
    gates = {label.same_package_label(label.name + "_gate"): None for label in labels}.keys()
    _contracts(name = name + "_contracts", gates = gates, next = _list_name(model, 0), **helper)
    return ":%s_contracts" % name

def _release_impl(ctx):
    tests, contracts = ctx.attr.tests, ctx.attr.contracts[_ContractsInfo].gates
    micro_runtimes = [gate[_GateInfo].micro_runtime for gate in tests + contracts if gate[_GateInfo].micro_runtime]
    stem = ctx.outputs.out.basename.removesuffix(".tflite")
    names = ["sign_off.html", "sign_off.json"] + [pattern % stem for pattern in _MICRO_FILES if micro_runtimes]
    outputs = [ctx.outputs.out] + [ctx.actions.declare_file(name, sibling = ctx.outputs.out) for name in names]
    hashed = [entry for entry in files_by_flag(ctx) if entry[0] != "framework_runtimes"]
    plan = ctx.actions.declare_file(ctx.label.name + "_plan.json")
    ctx.actions.write(plan, json.encode({
        "contracts": [gate[DefaultInfo].files_to_run.executable.path for gate in contracts],
        "inputs": [
            {"flag": flag, "label": "//%s:%s" % (label.package, label.name), "paths": [file.path for file in files]}
            for flag, label, files in hashed
        ],
        "micro_runtime": micro_runtimes[0].path if micro_runtimes else None,
        "model": ctx.file.model.path,
        "name": "//%s:%s" % (ctx.label.package, ctx.label.name),
        "output": ctx.outputs.out.path,
        "status": ctx.file.status.path if ctx.file.status else None,
        "tests": [gate[DefaultInfo].files_to_run.executable.path for gate in tests],
    }))
    requirements = [requirements_of([ctx.attr.tool])] + [gate[_GateInfo].requirements for gate in tests + contracts]
    ctx.actions.run(
        executable = ctx.attr.tool[DefaultInfo].files_to_run,
        arguments = [plan.path],
        inputs = [plan, ctx.file.model] + ctx.files.status + micro_runtimes + [file for _, _, files in hashed for file in files],
        tools = [gate[DefaultInfo].files_to_run for gate in tests + contracts],
        outputs = outputs,
        mnemonic = "TfliteRelease",
        progress_message = "Checking the gates of %{label}",
        use_default_shell_env = True,
        execution_requirements = {key: value for found in requirements for key, value in found.items()},
    )
    return [DefaultInfo(files = depset(outputs))]

_release = rule(
    implementation = _release_impl,
    attrs = ARGUMENT_ATTRIBUTES | {
        "contracts": attr.label(providers = [_ContractsInfo]),
        "model": attr.label(allow_single_file = True),
        "out": attr.output(),
        "status": attr.label(allow_single_file = True),
        "tests": attr.label_list(providers = [_GateInfo]),
        "tool": attr.label(executable = True, cfg = "target", mandatory = True),
    },
)

def declare_release(name, tool, model, status, gates, contracts, arguments, helper):
    """Declares `<name>.release`.

    Args:
      name: The model test's name.
      tool: The release tool.
      model: The label of the tested file.
      status: The label of its conversion's status file, or None.
      gates: The gates of the tests of that file.
      contracts: From `declare_contracts_on`.
      arguments: The arguments that name the source and the data, whose files the sign-off lists.
      helper: Common attributes.
    """
    _release(
        name = name + ".release",
        contracts = contracts,
        model = model,
        out = "%s.release/%s.tflite" % (name, name.rpartition("/")[2]),
        status = status,
        tests = gates,
        tool = tool,
        **(encode_arguments(arguments) | helper)
    )
