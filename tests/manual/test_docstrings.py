"""The rules for docstrings that ruff cannot hold."""

import ast
import re
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "tflite_testing"
NO_VERBS = {"As", "Its", "This", "Unless", "Always", "Besides", "Less", "Is", "Has", "Was", "Across", "Perhaps"}


def starts_with_a_verb(docstring):
    word = re.match(r"[\w-]*", docstring)[0]
    return word[:1].isupper() and word.endswith("s") and word not in NO_VERBS


def is_property(function):
    return any("property" in ast.unparse(decorator) for decorator in function.decorator_list)


@pytest.mark.parametrize("docstring", ["Or the reason why there is none.", "Its size.", "`model` is not changed."])
def test_a_docstring_that_continues_the_name_is_found(docstring):
    assert not starts_with_a_verb(docstring)


def test_each_docstring_of_a_function_starts_with_a_verb():
    wrong = [
        f"{path.relative_to(LIBRARY)}:{node.lineno} {node.name}"
        for path in sorted(LIBRARY.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) and not is_property(node)
        if not starts_with_a_verb(ast.get_docstring(node))
    ]
    assert wrong == []


def test_each_top_package_says_more_than_its_job():
    docstrings = {
        path.parent.name: ast.get_docstring(ast.parse(path.read_bytes())) for path in LIBRARY.glob("*/__init__.py")
    }
    assert [name for name, docstring in docstrings.items() if "\n\n" not in docstring] == []
