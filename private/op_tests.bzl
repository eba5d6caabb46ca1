"""Matrices of op tests: one genrule writes all the archives of some files, and each archive has a test."""

load(":arguments.bzl", "each_path_argument", "path_argument")
load(":checks.bzl", "expect", "refuse", "words")
load(":common_attributes.bzl", "common_attributes")
load(":devices.bzl", "device_modes", "on_devices", "parse_devices")
load(":modes.bzl", "CONVERSION_MODES", "DELEGATES", "parse_delegates", "parse_modes")
load(":op_tests_list.bzl", "SETS_BY_FAMILY")
load(":source_model.bzl", "runtime_arguments")
load(":tool_genrule.bzl", "tool_genrule")
load(":tool_test.bzl", "tool_test")
load(":tools.bzl", "tool_label")

# The forms of the built-in cases to run on each device: those whose failures there are all known.
_SHIPPED_FORMS = {"gpu": "float", "micro": "float,int8"}
_SHARDS_ON_A_DEVICE = 4

def archive_stem(*parts):
    """Joins the non-empty parts with underscores, as in the names of archives and tests."""
    return "_".join([part for part in parts if part])

def archive_test(name, archive, delegate, environment = None, arguments = [], **kwargs):
    """Declares the test that runs one archive."""
    tool_test(
        name = name,
        tool = tool_label("zip_test", environment),
        arguments = [path_argument("--zip_file_path=", archive), "--use_xnnpack=%s" % bool(delegate)] + arguments,
        **kwargs
    )

def _archives_test(name, archives, attributes, environment = None, arguments = []):
    tool_test(
        name = name,
        tool = tool_label("zip_test", environment),
        arguments = [path_argument("--zip_file_path=", archive) for archive in archives] + arguments,
        **attributes
    )

def _device_test(name, archives, device, attributes, environment = None, arguments = []):
    _archives_test(name, archives, on_devices(attributes, [device]), environment, device.arguments + arguments)

def _matrix(name, test_prefix, folder, srcs, helpers, test_sets, modes, delegates, common, environment = None, arguments = []):
    """Declares the genrule `name` and the tests, and returns a struct for each test."""
    cells = [
        struct(
            test_set = test_set,
            mode = mode,
            delegate = delegate,
            test = archive_stem(test_prefix, test_set, mode, delegate),
            archive = "%s%s.zip" % (folder + "/" if folder else "", archive_stem(test_set, mode, delegate)),
        )
        for test_set in test_sets
        for mode in modes
        for delegate in delegates
    ]
    tool_genrule(
        name = name,
        tool = tool_label("generate", environment),
        arguments = [each_path_argument("--op_test_files=", src) for src in srcs] + [
            "--test_sets=" + ",".join(test_sets),
            "--conversion_modes=" + ",".join([mode or "default" for mode in modes]),
            "--delegates=" + ",".join([delegate or "none" for delegate in delegates]),
            "--subfolder=" + folder,
            "--exact_sets",
            "--quiet",

            # Bazel gives an action one core.
            "--jobs=1",
        ],
        srcs = helpers,
        outs = [cell.archive for cell in cells],
        output_arguments = {"": None},
        message = "Generating op tests",
        **common.helper
    )
    for cell in cells:
        archive_test(cell.test, cell.archive, cell.delegate, environment, arguments, **common.test)
    return cells

def tflite_op_test_suite(
        name,
        srcs,
        test_sets,
        conversion_modes = None,
        delegates = None,
        *,
        devices = None,
        helpers = [],
        host_custom_ops = [],
        environment = None,
        tags = [],
        size = "medium",
        **kwargs):
    """Runs your own op tests in every conversion mode and under every delegate.

    Declares a test `<name>_<set>[_<mode>][_xnnpack]` for each combination, and the suite `<name>` of all the tests. The
    genrule `<name>_archives` writes their archives, `<name>_zips/<set>[_<mode>][_xnnpack].zip`. Each of `devices` adds
    the tests `<name>_<set>[_mlir-quant]_<device>`, which run the same archives.

    Args:
      name: The name of the test suite, and the prefix of the other targets.
      srcs: Python files that define op tests, with `@op_test` or in the style of TensorFlow's `lite/testing`.
      test_sets: The names of all the test sets that `srcs` register. Generation fails if they register any other.
      conversion_modes: The modes to convert in: any of `""`, `"with-flex"`, `"forward-compat"` and `"mlir-quant"`.
        Default: all four.
      delegates: The delegates to test: any of `""`, for the builtin kernels, and `"xnnpack"`. Default: both.
      devices: Devices to test on as well: any of `"gpu"`, `"gpu_fp16"`, `"arm64"` and `"micro"`, and labels of
        `tflite_device` targets. A case that a device does not support is skipped, and a test fails if the device
        supports none of its cases. Default: none.
      helpers: Other files that `srcs` import or read.
      host_custom_ops: Custom ops to run with the TensorFlow kernel of the same name.
      environment: The `tflite_environment` that generates and runs the tests, such as one that has `tf-keras`.
      tags: Tags for the tests. Execution tags apply to the genrule too.
      size: The size of the tests.
      **kwargs: Common rule and test attributes, such as `visibility` and `timeout`.
    """
    own_attributes = ["conversion_modes", "delegates", "devices", "environment", "helpers", "host_custom_ops", "srcs", "test_sets"]
    common = common_attributes(tags, kwargs | {"size": size}, own_attributes)
    if not expect("srcs", srcs, ["list", "tuple"], '["my_ops.py"]'):
        refuse("srcs", 'it is empty. Name your op test files, as in ["my_ops.py"].')
    test_sets = {test_set: None for test_set in words("test_sets", test_sets)}.keys()
    if not test_sets:
        refuse("test_sets", "an empty list would test nothing. Name each set that srcs register.")
    modes, delegates, devices = parse_modes(conversion_modes), parse_delegates(delegates), parse_devices(devices)
    modes_on_devices = device_modes(devices, modes)
    cells = _matrix(
        name = name + "_archives",
        test_prefix = name,
        folder = name + "_zips",
        srcs = srcs,
        helpers = list(expect("helpers", helpers, ["list", "tuple"], '["shapes.py"]')),
        test_sets = test_sets,
        modes = modes,
        delegates = delegates,
        common = common,
        environment = environment,
        arguments = ["--host_custom_ops=" + op for op in words("host_custom_ops", host_custom_ops)],
    )
    tests = [cell.test for cell in cells]
    for cell in cells:
        if cell.mode in modes_on_devices and cell.delegate == delegates[0]:
            for device in devices:
                tests.append(archive_stem(name, cell.test_set, cell.mode, device.name))
                _device_test(tests[-1], [cell.archive], device, common.test, environment)
    native.test_suite(name = name, tests = tests, **common.suite)

def shipped_op_tests(name):
    """Declares the tests of the built-in op test sets, in every conversion mode and under every delegate.

    Args:
      name: The suite of all its tests. `<name>_<family>` and `<name>_<mode>` are parts of it, and `<name>_archives`
        has its files. `<name>_gpu`, `<name>_micro` and `<name>_quick` are manual, and not in the suite.
    """
    common = common_attributes([], {"size": "medium", "visibility": ["//visibility:public"]})
    cells = []
    for family, test_sets in SETS_BY_FAMILY.items():
        family_cells = _matrix(
            name = family + "_archives",
            test_prefix = "zip_test",
            folder = "",
            srcs = ["op_tests/%s.py" % family],
            helpers = native.glob(["op_tests/_*.py"], allow_empty = True),
            test_sets = test_sets,
            modes = CONVERSION_MODES,
            delegates = DELEGATES,
            common = common,
        )
        native.test_suite(name = "%s_%s" % (name, family), tests = [cell.test for cell in family_cells], **common.suite)
        cells += family_cells
    for mode in CONVERSION_MODES:
        tests = [cell.test for cell in cells if cell.mode == mode]
        native.test_suite(name = "%s_%s" % (name, mode or "default"), tests = tests, **common.suite)
    native.test_suite(name = name, tests = [cell.test for cell in cells], **common.suite)
    native.filegroup(name = name + "_archives", srcs = [cell.archive for cell in cells], **common.helper)

    # One test for many archives, since starting Python takes most of the time of a single archive's test.
    _archives_test(
        name = name + "_quick",
        archives = [cell.archive for cell in cells if not cell.mode or cell.test_set in SETS_BY_FAMILY["activations"]],
        attributes = common.test | {"shard_count": 2, "tags": ["manual"], "timeout": "long"},
    )

    # One test for all sets, since a device supports no case at all of many sets. mlir-quant changes only int8 cases.
    for device in parse_devices(_SHIPPED_FORMS.keys()):
        forms = _SHIPPED_FORMS[device.name]
        modes = ["", "mlir-quant"] if "int8" in forms else [""]
        _device_test(
            name = "%s_%s" % (name, device.name),
            archives = [cell.archive for cell in cells if cell.mode in modes and not cell.delegate],
            device = device,
            attributes = common.test | {"shard_count": _SHARDS_ON_A_DEVICE, "tags": ["manual"], "timeout": "eternal"},
            arguments = ["--forms=" + forms, "--run_timeout=10"],  # Some loops never end on TFLite Micro.
        )

def torch_op_tests(name, shards, quick_ops):
    """Declares the tests of PyTorch's op database. All are manual, so that `//...` fetches no runtime.

    The ops are known only when the database is read, so each shard has one archive with every n-th op.

    Args:
      name: The suite of the tests `<name>_<shard>[_xnnpack]`. `<name>_archives` has their files.
      shards: The number of archives.
      quick_ops: The ops of the suite `<name>_quick`.
    """
    common = common_attributes(["manual"], {"size": "medium", "visibility": ["//visibility:public"]})
    parts = {"%s_%d" % (name, shard): "--shard=%d/%d" % (shard, shards) for shard in range(shards)}
    quick = name + "_few"
    for part, selection in (parts | {quick: "--test_sets=" + ",".join(quick_ops)}).items():
        tool_genrule(
            name = part + "_archive",
            tool = tool_label("generate"),
            arguments = ["--framework=torch", selection, "--zip_to_output=%s.zip" % part, "--quiet", "--jobs=1"] +
                        runtime_arguments("pytorch"),
            outs = [part + ".zip"],
            output_arguments = {"": None},
            message = "Generating op tests",
            **common.helper
        )
        for delegate in DELEGATES:
            archive_test(archive_stem(part, delegate), part + ".zip", delegate, **common.test)
    for suite, stems in {name: parts.keys(), name + "_quick": [quick]}.items():
        tests = [archive_stem(stem, delegate) for stem in stems for delegate in DELEGATES]
        native.test_suite(name = suite, tests = tests, **common.suite)
    native.filegroup(name = name + "_archives", srcs = [part + ".zip" for part in parts], **common.helper)
