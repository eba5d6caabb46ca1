"""The lists and macros of TensorFlow's lite/testing/build_def.bzl, for the built-in test sets."""

load(":checks.bzl", "did_you_mean", "expect", "refuse")
load(":common_attributes.bzl", "common_attributes")
load(":modes.bzl", "CONVERSION_MODES", "DELEGATES", "parse_delegates", "parse_modes")
load(":op_tests.bzl", "archive_stem", "archive_test")
load(":op_tests_list.bzl", "SETS_BY_FAMILY")
load(":shell_words.bzl", "shell_arguments")
load(":tool_genrule.bzl", "tool_genrule")

_SETS = sorted([test_set for test_sets in SETS_BY_FAMILY.values() for test_set in test_sets])
_MERGED = "merged_models"
_SETS_IN_A_MERGED_ARCHIVE = 5
_MERGED_SETS = [_SETS[start:start + _SETS_IN_A_MERGED_ARCHIVE] for start in range(0, len(_SETS), _SETS_IN_A_MERGED_ARCHIVE)]
_MODE_FLAGS = {
    "": [],
    "forward-compat": ["--make_forward_compat_test"],
    "mlir-quant": ["--mlir_quantizer"],
    "with-flex": ["--run_with_flex"],
}

# TensorFlow's test is a cc_test, so its callers pass these.
_CC_ATTRIBUTES = ["copts", "deps", "linkopts", "srcs"]

def generated_test_conversion_modes():
    """Returns the conversion modes, with `""` for the default mode."""
    return list(CONVERSION_MODES)

def generated_test_delegates():
    """Returns the delegates, with `""` for the builtin kernels."""
    return list(DELEGATES)

def delegate_suffix(delegate):
    """Returns the suffix that a delegate adds to the names of archives and tests: `"_xnnpack"`, or `""` for none.

    Args:
      delegate: One of `generated_test_delegates()`.
    """
    return "_" + delegate if delegate else ""

def generated_test_models():
    """Returns the names of the built-in test sets."""
    return list(_SETS)

def generated_test_models_all():
    """Returns a tuple of (mode, delegate, test name, tags, args) for each built-in test set, mode and delegate.

    The test name is `<set>[_<mode>]`.
    """
    return [
        (mode, delegate, archive_stem(test_set, mode), [], [])
        for mode in CONVERSION_MODES
        for delegate in DELEGATES
        for test_set in _SETS
    ]

def merged_test_models():
    """Returns tuples like those of `generated_test_models_all()`, for archives that merge up to five test sets each.

    The test name is `merged_models[_<mode>]_<n>`.
    """
    return [
        (mode, delegate, archive_stem(_MERGED, mode, str(number)), [], [])
        for mode in CONVERSION_MODES
        for delegate in DELEGATES
        for number in range(len(_MERGED_SETS))
    ]

def _zipped_file(name, file, arguments, common):
    tool_genrule(
        name = file + ".files",
        tool = Label("//testing:generate_examples"),
        arguments = ["--zip_to_output=" + file, "--quiet", "--jobs=1"] + arguments,
        outs = [file],
        output_arguments = {"": None},
        message = "Generating op tests",
        **common.helper
    )
    native.filegroup(name = name, srcs = [file], **common.helper)

def gen_zipped_test_file(name, file, flags = "", *, tags = [], **kwargs):
    """Generates one archive of built-in test sets. Declares the filegroup `<name>` and the genrule `<file>.files`.

    Args:
      name: The name of the filegroup that holds the archive.
      file: The archive's name, `<set>[_<mode>][_xnnpack].zip`. With `--test_sets` in `flags`, any `.zip` name works.
      flags: Flags for `generate_examples`, as one string or a list.
      tags: Execution tags for the genrule.
      **kwargs: Common rule attributes, such as `visibility`.
    """
    if not expect("file", file, ["string"], '"add.zip"').endswith(".zip"):
        refuse("file", "%r must end with .zip." % file)
    _zipped_file(name, file, shell_arguments("flags", flags), common_attributes(tags, kwargs, ["flags"], has_tests = False))

def _set_arguments(test_name, mode):
    if test_name.startswith(_MERGED + "_"):
        number = test_name.rpartition("_")[2]
        if not number.isdigit() or int(number) >= len(_MERGED_SETS):
            refuse("test_name", "there is no %r. Take the name from merged_test_models()." % test_name)
        return ["--test_sets=" + ",".join(_MERGED_SETS[int(number)])]
    test_set = test_name.removesuffix("_" + mode)
    if test_set not in _SETS:
        refuse("test_name", "there is no set %r. %s" % (test_set, did_you_mean(test_set, _SETS)))
    return []

def gen_zip_test(name, test_name, conversion_mode, tags, args, delegate, **kwargs):
    """Generates one archive of built-in test sets, and declares the test that runs it.

    Declares the test `<name>`, and the filegroup `zip_<test_name>[_xnnpack]` that holds the archive.

    Args:
      name: The test's name.
      test_name: A name from `generated_test_models_all()` or `merged_test_models()`.
      conversion_mode: One of `generated_test_conversion_modes()`.
      tags: The test's tags.
      args: Extra flags for `//tools:zip_test`.
      delegate: One of `generated_test_delegates()`.
      **kwargs: Common rule and test attributes. Those specific to a `cc_test`, such as `srcs` and `deps`, are ignored.
    """
    mode, delegate = parse_modes([conversion_mode])[0], parse_delegates([delegate])[0]
    attributes = {key: value for key, value in kwargs.items() if key not in _CC_ATTRIBUTES}
    common = common_attributes(tags, attributes | {"args": args})
    stem = archive_stem(expect("test_name", test_name, ["string"], '"add"'), delegate)
    _zipped_file("zip_" + stem, stem + ".zip", _MODE_FLAGS[mode] + _set_arguments(test_name, mode), common)
    archive_test(name, stem + ".zip", delegate, **common.test)
