"""Reads the public macros' signatures and docstrings. Starlark's syntax is a subset of Python's."""

import ast
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
PUBLIC_FILES = ("tflite_rules.bzl", "build_def.bzl", "repositories.bzl")


def parse(path: str) -> ast.Module:
    return ast.parse((ROOT / path).read_text(encoding="utf-8"))


def constant(path: str, name: str) -> ast.expr:
    """Returns the expression that a Starlark file assigns to a top-level name."""
    assignments = (node for node in parse(path).body if isinstance(node, ast.Assign))
    return next(node.value for node in assignments if ast.unparse(node.targets[0]) == name)


def public_macros(path: str) -> dict[str, ast.FunctionDef]:
    """Returns the functions that a Starlark file defines or re-exports, by their public names."""
    loaded: dict[str, tuple[str, str]] = {}
    macros = {}
    for node in parse(path).body:
        match node:
            case ast.Expr(ast.Call(ast.Name("load"), [ast.Constant(str(label)), *_], aliases)):
                source = label.removeprefix("//").replace(":", "/").lstrip("/")
                loaded |= {str(alias.arg): (source, ast.literal_eval(alias.value)) for alias in aliases}
            case ast.FunctionDef(name) if not name.startswith("_"):
                macros[name] = node
            case ast.Assign([ast.Name(name)], ast.Name(alias)) if alias in loaded:
                source, original = loaded[alias]
                macros[name] = public_macros(source)[original]
    return macros


def parameters(macro: ast.FunctionDef) -> dict[str, str | None]:
    """Returns each parameter's default as Starlark text, in order. The key `*` precedes the keyword-only ones."""
    signature = macro.args
    defaults: list[ast.expr | None] = [None] * (len(signature.args) - len(signature.defaults))
    named = dict(zip((argument.arg for argument in signature.args), [*defaults, *signature.defaults], strict=True))
    if signature.kwonlyargs:
        named["*"] = None
        named |= zip((argument.arg for argument in signature.kwonlyargs), signature.kw_defaults, strict=True)
    if signature.kwarg:
        named[f"**{signature.kwarg.arg}"] = None
    return {name: ast.unparse(default).replace("'", '"') if default else None for name, default in named.items()}


def extension_attributes() -> dict[str, str]:
    """Returns the documentation of each attribute of the tag `tflite.environment`."""
    shared = constant("private/environment/repository.bzl", "ENVIRONMENT_ATTRIBUTES")
    assert isinstance(shared, ast.Dict)
    calls = {"name": constant("extensions.bzl", "_NAME")}
    calls |= {ast.literal_eval(key): call for key, call in zip(shared.keys, shared.values, strict=True) if key}
    return {
        name: next(ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg == "doc")
        for name, call in calls.items()
        if isinstance(call, ast.Call)
    }
