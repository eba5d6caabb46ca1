"""Writes docs/generated/rules.md from the macros' docstrings. Run by `./run_tests refresh`."""

import ast
import re

from scripts.starlark_source import PUBLIC_FILES, ROOT, extension_attributes, parameters, public_macros

PAGE = ROOT / "docs/generated/rules.md"
_HEADER = "# Bazel rules reference\n\n<!-- Generated from the docstrings by `./run_tests refresh`. -->"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _argument_table(name: str, defaults: dict[str, str | None], section: str) -> str:
    meanings = dict(re.findall(r"^  (\S+): (.*(?:\n    .*)*)", section, re.MULTILINE))
    rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
    for argument, default in defaults.items():
        if argument == "*":
            continue
        if argument not in meanings:
            raise ValueError(f"The docstring of {name} does not describe {argument}.")
        without_default = "" if argument.startswith("**") else "required"
        shown = f"`{default}`" if default else without_default
        rows.append(f"| `{argument}` | {shown} | {_cell(meanings[argument])} |")
    return "\n".join(rows)


def _macro_section(name: str, macro: ast.FunctionDef) -> list[str]:
    text, _, returns = (ast.get_docstring(macro) or "").partition("\nReturns:\n")
    description, _, arguments = text.partition("\nArgs:\n")
    blocks = [f"### `{name}`", description.strip()]
    if defaults := parameters(macro):
        blocks.append(_argument_table(name, defaults, arguments))
    if "*" in defaults:
        names = list(defaults)
        blocks.append(f"Arguments after `{names[names.index('*') - 1]}` are keyword-only.")
    if returns:
        blocks.append(f"Returns: {_cell(returns)}")
    return blocks


def render() -> str:
    blocks = [_HEADER]
    for path in PUBLIC_FILES:
        blocks.append(f"## `@rules_tflite//:{path}`")
        for name, macro in public_macros(path).items():
            blocks += _macro_section(name, macro)
    rows = [f"| `{name}` | {_cell(meaning)} |" for name, meaning in extension_attributes().items()]
    blocks += [
        "## `@rules_tflite//:extensions.bzl`",
        "### `tflite.environment`",
        "This tag of the `tflite` module extension declares an environment, as `tflite_environment` does.",
        "\n".join(["| Attribute | Meaning |", "|---|---|", *rows]),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
