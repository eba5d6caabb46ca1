"""Files that are written from the code, and facts that stand in two files."""

import ast
import re

import pytest
from workspaces import ROOT

import tflite_testing
from scripts import public_surface, rules_reference

REFRESH = "Run `./run_tests refresh`."


def test_rules_reference_is_current():
    assert rules_reference.PAGE.read_text(encoding="utf-8") == rules_reference.render(), REFRESH


def test_undocumented_argument_is_refused():
    (macro,) = ast.parse('def m(a, b):\n    """Text.\n\n    Args:\n      a: One.\n    """').body
    with pytest.raises(ValueError, match="does not describe b"):
        rules_reference._macro_section("m", macro)


def test_public_surface_is_the_listed_one():
    advice = f"A removed or changed line breaks users. If the change is meant: {REFRESH}"
    assert public_surface.LIST.read_text(encoding="utf-8") == public_surface.render(), advice


def test_module_and_wheel_have_one_version():
    assert f'version = "{tflite_testing.__version__}"' in (ROOT / "MODULE.bazel").read_text()


def test_wheel_pins_what_the_environment_pins():
    def pins(path):
        """The newest release of each package that the file allows."""
        pattern = r"((?:tensorflow|ai-edge-litert)[\w-]*)(?:==|>=[\d.]+,<=)([\d.]+)"
        return set(re.findall(pattern, (ROOT / path).read_text()))

    assert pins("pyproject.toml") == pins("private/environment/requirements.txt") != set()
