"""Writes every public name to tests/public_surface.txt, one per line. Run by `./run_tests refresh`."""

import ast
import importlib
import subprocess
import sys
from collections.abc import Iterator

from scripts.starlark_source import PUBLIC_FILES, ROOT, extension_attributes, parameters, public_macros
from tflite_testing._cli import flags
from tflite_testing._cli.main import SUBCOMMANDS
from tflite_testing._options.table import PRIVATE

LIST = ROOT / "tests/public_surface.txt"

# The tools, and one example of each way in which a macro names its targets.
_TARGETS = """
    //tools:all - //tools:reference - //tools:release - //tools:generate + //testing:generate_examples
    + //testing:simple_diff_test + tests(//testing:simple_diff_test)
    + filter(':tflite_simple_diff_test.*_model(.fb)?$', //testing:*)
    + filter(':zip_test_add(_(with-flex|forward-compat|mlir-quant))?(_xnnpack)?$', //testing:all)
"""


def _macros() -> Iterator[str]:
    for path in PUBLIC_FILES:
        for name, macro in public_macros(path).items():
            yield f"macro {path} {name}"
            for argument, default in parameters(macro).items():
                yield f"macro {path} {name} {argument}" + (f" = {default}" if default else "")
    for attribute in extension_attributes():
        yield f"extension tflite.environment {attribute}"


def _targets() -> Iterator[str]:
    command = [sys.executable, str(ROOT / "bazelw"), "query", _TARGETS]
    labels = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return (f"target {label}" for label in sorted(labels.split()))


def _flags() -> Iterator[str]:
    for subcommand in sorted(SUBCOMMANDS):
        defined = flags.new_flags()
        importlib.import_module(f"tflite_testing._cli.{subcommand}").define_flags(defined)
        yield from (f"flag {subcommand} --{name}" for name in sorted(defined) if defined[name].help != PRIVATE)


def _exported_names(module: ast.Module) -> list[str]:
    """Returns the names in the module's `__all__`, or else those that it defines without a leading underscore."""
    names = []
    for node in module.body:
        match node:
            case ast.Assign([ast.Name("__all__")], listed):
                return list(ast.literal_eval(listed))
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
                names.append(name)
            case ast.AnnAssign(ast.Name(name)):
                names.append(name)
    return [name for name in names if not name.startswith("_")]


def _python_names() -> Iterator[str]:
    yield from ("python tflite_testing.analyze", "python tflite_testing.diff")  # No statement defines these.
    for path in sorted((ROOT / "tflite_testing").rglob("*.py")):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            names = _exported_names(ast.parse(path.read_text(encoding="utf-8")))
            yield from (f"python {'.'.join(parts)}.{name}" for name in sorted(names))


def render() -> str:
    return "".join(f"{line}\n" for part in (_macros, _targets, _flags, _python_names) for line in part())


if __name__ == "__main__":
    LIST.write_text(render(), encoding="utf-8")
