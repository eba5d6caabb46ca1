"""docs/architecture.md and docs/contributing.md are true."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "tflite_testing"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_its_table_has_every_package_in_the_order_that_is_enforced():
    layers = re.search(r"layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    enforced = [name for line in reversed(layers.splitlines()) for name in re.findall(r"\b_[a-z][a-z_]+\b", line)]
    assert re.findall(r"^\| `(_[a-z_]+)` \|", ARCHITECTURE, re.MULTILINE) == enforced


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_files_that_it_names_exist(page):
    paths = re.findall(r"`([\w/]+/(?:\w+\.(?:py|bzl|txt))?)`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    assert len(paths) > 5
    assert [path for path in paths if not (ROOT / path).exists() and not list(LIBRARY.glob(f"**/{path}"))] == []


def test_each_class_name_has_one_meaning():
    # The agent finds each backend's class by one name.
    trees = (ast.parse(path.read_bytes()) for path in LIBRARY.rglob("*.py") if not path.name.endswith("backend.py"))
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
