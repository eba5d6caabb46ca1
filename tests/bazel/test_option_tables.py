"""The macro's table of options is the library's."""

import ast

import pytest

from scripts.starlark_source import constant, parameters, public_macros
from tflite_testing._cli.option_flags import options_of
from tflite_testing._devices.table import DEVICES
from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.table import FRAMEWORKS
from tflite_testing._options import table as options

MACRO = public_macros("tflite_rules.bzl")["tflite_model_test"]
# The library's groups that each of the macro's may draw on. A flag in another would reach a tool that lacks it.
GROUPS = {
    "source": [options.SourceOptions, options.InputOptions],
    "calibration": [options.InputOptions],
    "samples": [options.RunOptions],
    "other_reference": [options.ModelOptions],
    "comparison": [
        options.DeviceOptions,
        options.VerdictOptions,
        options.AccuracyOptions,
        options.Limits,
        options.ResultOptions,
    ],
}
# Flags for a terminal, and those that the rules set from the keywords that choose targets.
COMMAND_ONLY = {
    *("delegate", "delegate_options", "diagnose", "replay", "report_dir", "run_timeout", "saved_model_tag_set"),
    *("enable_v1_converter", "report_samples", "framework_python", "framework_runtimes"),
    *("baseline", "expected_failure", "runtime_python", "tflite_model", "update_baseline"),
}


def starlark_table():
    """By keyword: the name of its value, its group and its flag."""
    (table,) = (node.value for node in MACRO.body if isinstance(node, ast.Assign) and node.targets[0].id == "options")
    rows = {}
    for keyword, row in zip(table.keys, table.values, strict=True):
        value, group, writer = row.elts
        named = [node.value for node in ast.walk(writer) if isinstance(node, ast.Constant) and node.value in FLAGS]
        flag = "model" if ast.unparse(writer) == "write_source" else named[0] if named else keyword.value
        rows[keyword.value] = (value.id, group.value, flag)
    return rows


FLAGS = {flag for groups in GROUPS.values() for group in groups for flag in options_of(group)}
TABLE = starlark_table()


def test_the_devices_are_the_librarys():
    in_starlark = ast.literal_eval(constant("private/devices.bzl", "DEVICES"))
    assert set(in_starlark) == {name for name, device in DEVICES.items() if not device.on_host}


def test_the_frameworks_with_runtimes_are_the_librarys():
    in_starlark = ast.literal_eval(constant("private/frameworks.bzl", "FRAMEWORKS"))
    toolchains = [framework.tools for framework in FRAMEWORKS if isinstance(framework, ExternalFramework)]
    assert in_starlark == {
        tools.title.lower(): {
            "packages": [module.replace("_", "-") for module in tools.modules],
            "runtime": tools.runtime,
            "suffix": tools.suffix,
            "title": tools.title,
        }
        for tools in toolchains
    }


def test_every_keyword_has_a_row_with_its_own_value():
    target_keywords = ast.literal_eval(constant("private/model_test.bzl", "_TARGET_ATTRIBUTES"))
    assert sorted([*TABLE, *target_keywords]) == sorted(set(parameters(MACRO)) - {"name", "size", "*", "**kwargs"})
    assert [keyword for keyword, (value, _, _) in TABLE.items() if value != keyword] == []


def test_the_tables_have_the_same_options():
    assert {flag for _, group, flag in TABLE.values() if group != "conversion"} == FLAGS - COMMAND_ONLY


@pytest.mark.parametrize("keyword", [keyword for keyword, row in TABLE.items() if row[1] != "conversion"])
def test_an_option_reaches_only_tools_that_have_it(keyword):
    _, group, flag = TABLE[keyword]
    assert any(flag in options_of(one) for one in GROUPS[group])
