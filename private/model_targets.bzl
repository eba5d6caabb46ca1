"""The targets of one `tflite_model_test`: conversions, the reference, the tests, their suite and the release."""

load(":arguments.bzl", "path_argument")
load(":checks.bzl", "expect", "refuse")
load(":conversion.bzl", "mode_conversion")
load(":devices.bzl", "device_modes", "on_devices")
load(":expected_failures.bzl", "expected_failure_by_suffix")
load(":release.bzl", "declare_contracts_on", "declare_gate", "declare_release")
load(":source_files.bzl", "is_missing_source_file")
load(":tool_genrule.bzl", "tool_genrule")
load(":tool_test.bzl", "baseline_update", "shrink_tests", "tool_program", "tool_test")
load(":tools.bzl", "tool_label")

def _variants(modes, delegates, devices, runtimes):
    """Returns a struct for each test, by suffix: its `mode`, its `devices`, and the `arguments` that say where it runs."""
    example = '{"litert1": "@litert_1_0"}'
    for suffix, runtime in expect("runtimes", runtimes, ["dict"], example).items():
        expect("runtimes", runtime, ["string", "Label"], example)
        if expect("runtimes", suffix, ["string"], example) in ("", "xnnpack", "conversion") or suffix.startswith("xnnpack_"):
            refuse("runtimes", "the suffix %r would give two targets one name. Write it as %s." % (suffix, example))
    variants = {
        "_".join([part for part in (mode or "default", delegate, suffix) if part]): struct(
            mode = mode,
            devices = [],
            arguments = ["--delegate=" + (delegate or "none")] + ([path_argument("--runtime_python=", runtime)] if runtime else []),
        )
        for mode in modes
        for delegate in delegates
        for suffix, runtime in [("", None)] + runtimes.items()
    }
    for mode in device_modes(devices, modes):
        for device in devices:
            suffix = "%s_%s" % (mode or "default", device.name)
            if suffix in variants:
                refuse("devices", "%r is a suffix in runtimes too, which would give two tests one name. Rename one." % device.name)
            variants[suffix] = struct(mode = mode, devices = [device], arguments = device.arguments)
    return variants

def _model_arguments(mode, conversions, given_model):
    if given_model:
        return [path_argument("--tflite_model=", given_model)]
    arguments = [
        "--conversion_mode=" + mode,
        path_argument("--tflite_model=", conversions[mode].model),
        path_argument("--conversion_status=", conversions[mode].status),
        path_argument("--conversion_log=", conversions[mode].log),
    ]
    if mode and "" in conversions:
        arguments.append(path_argument("--default_mode_model=", conversions[""].model))
    return arguments

def _reference_arguments(name, flags, facts, typed_model, environment, helper):
    """Returns the arguments that give the tests their reference.

    If that is the source, this declares an action that runs it once for all the tests.
    """
    if flags.other_reference or not facts.has_source:
        return flags.other_reference
    cache = name + "_reference.bin"
    tool_genrule(
        name = name + "_reference",
        tool = tool_label("reference", environment),
        arguments = flags.source + flags.conversion + flags.samples +
                    ([path_argument("--tflite_model=", typed_model)] if typed_model else []),
        outs = [cache],
        output_arguments = {"--output_file=": cache},
        message = "Running the reference",
        **helper
    )
    return [path_argument("--reference_cache=", cache)]

def _float_model_arguments(name, flags, facts, models, environment, helper):
    """Declares the float conversion that the audit needs, and returns the arguments that pass it to the tests.

    The action does nothing unless one of `models` is quantized.
    """
    if not facts.audits or facts.has_reference_model or not facts.has_source:
        return []
    out = name + "_float_form.fb"
    tool_genrule(
        name = name + "_float_form",
        tool = tool_label("convert", environment),
        arguments = flags.source + flags.conversion + [path_argument("--float_form_of=", model) for model in models],
        outs = [out],
        output_arguments = {"--output_file=": out},
        message = "Converting to TFLite in float, for the audit",
        **helper
    )
    return [path_argument("--float_model=", out)]

def _display_label(name):
    """Returns the label of a target in this package, as a user would type it."""
    label = native.package_relative_label(":" + name)
    return str(label) if label.workspace_name else "//%s:%s" % (label.package, name)

def baseline_path(baseline):
    """Returns the path of a baseline, relative to the workspace root."""
    label = native.package_relative_label(expect("baseline", baseline, ["string", "Label"], '":model.baseline.json"'))
    return (label.package + "/" + label.name).lstrip("/")

def baseline_arguments(baseline):
    """Returns the arguments that give a test its baseline.

    Args:
      baseline: A label or None.

    Returns:
      A list of the kind that arguments.bzl takes.
    """
    if baseline == None:
        return []
    path = baseline_path(baseline)

    # Until `<name>.update` has written the file, it cannot be an input. The test then says that it is missing.
    return ["--baseline=" + path if is_missing_source_file(baseline) else path_argument("--baseline=", baseline)]

def program_attributes(common):
    """Returns the attributes for a `bazel run` target that runs the tests' commands."""
    return common.helper | {key: common.test[key] for key in ("args", "data", "env") if key in common.test} | {"testonly": True}

def declare_model_targets(name, flags, facts, given_model, modes, delegates, devices, runtimes, expected_failures, baseline, contracts, environment, common):
    """Declares every target of a `tflite_model_test`.

    Args:
      name: The macro's name.
      flags: Lists of arguments, grouped by the tools that read them, so that a change reruns as little as possible.
        Tests get every group. Conversions get `source`, `conversion` and `calibration`. The reference action gets
        `source`, `conversion` and `samples`, and is not declared if there is an `other_reference`.
      facts: Whether the test `has_source`, `has_reference_model` (a `reference_tflite_model`), and `audits`.
      given_model: The label of `tflite_model_file`, or None.
      modes: The conversion modes.
      delegates: The delegates.
      devices: From `parse_devices`.
      runtimes: Environments by test suffix.
      expected_failures: Expected failures by test suffix or glob.
      baseline: A label or None.
      contracts: The labels of contracts that the release needs, besides those on its file in this package.
      environment: A label or None.
      common: From `common_attributes`.
    """
    variants = _variants(modes, delegates, devices, runtimes)
    expected = expected_failure_by_suffix(expected_failures, variants.keys())
    converting = flags.source + flags.conversion + flags.calibration
    conversions = {mode: mode_conversion(name, mode, converting, environment, common.helper) for mode in modes if not given_model}

    shared = converting + flags.samples + flags.comparison + baseline_arguments(baseline)

    # The reference action learns the inputs from one model, and searches it for more. Calibration sets their ranges.
    is_calibrated_by_mode = flags.calibration and not flags.conversion and "mlir-quant" in conversions
    typed_model = given_model or conversions.get("mlir-quant" if is_calibrated_by_mode else "", conversions.values()[0]).model
    shared += _reference_arguments(name, flags, facts, typed_model, environment, common.helper)
    models = [given_model] if given_model else [conversion.model for conversion in conversions.values()]
    shared += _float_model_arguments(name, flags, facts, models, environment, common.helper)

    tests, gates = [], []
    released_mode = "" if "" in modes else modes[0]
    for suffix, variant in variants.items():
        test = "%s_%s" % (name, suffix)
        arguments = shared + _model_arguments(variant.mode, conversions, given_model) + variant.arguments + [
            "--test_label=" + _display_label(test),
            "--test_suffix=" + suffix,
        ]
        if suffix in expected:
            arguments.append("--expected_failure=" + expected[suffix])
        tool_test(name = test, tool = tool_label("diff_test", environment), arguments = arguments, **on_devices(common.test, variant.devices))
        tests.append(":" + test)
        if variant.mode == released_mode:
            gates.append(declare_gate(test, tool_label("diff_test", environment), arguments, variant.devices, common))
    native.test_suite(name = name, tests = tests, **common.suite)
    if baseline != None:
        baseline_update(name = name + ".update", tests = tests, baseline_path = baseline_path(baseline), **program_attributes(common))

    conversion = conversions.get(released_mode)
    all_contracts = declare_contracts_on(name, given_model or conversion.shipped, contracts, common.helper)
    declare_release(
        name = name,
        tool = tool_label("release", environment),
        model = given_model or conversion.model,
        status = conversion and conversion.status,
        gates = gates,
        contracts = all_contracts,
        arguments = converting + flags.samples + flags.other_reference + baseline_arguments(baseline),
        helper = common.helper,
    )

    if not given_model:
        where = ["--delegate=" + ",".join([delegate or "none" for delegate in delegates])] + [word for device in devices for word in device.arguments]
        tool_program(
            name = name + ".tune",
            tool = tool_label("tune", environment),
            arguments = converting + flags.samples + flags.comparison + flags.other_reference + where + [
                path_argument("--contracts_file=", all_contracts),
                "--test_label=" + _display_label(name),
            ],
            **program_attributes(common)
        )

    # Tests with an expected failure go last, so that an unexpected failure is shrunk first.
    suffixes = sorted(variants, key = lambda suffix: suffix in expected)
    shrink_tests(
        name = name + ".shrink",
        tests = [":%s_%s" % (name, suffix) for suffix in suffixes],
        suffixes = suffixes,
        tool = tool_label("shrink", environment),
        **program_attributes(common)
    )
