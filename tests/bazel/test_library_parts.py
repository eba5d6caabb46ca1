"""A tool holds only part of the library. An import that only an error would reach must be in that part too."""

import ast
import subprocess
import sys

import pytest
from workspaces import ROOT

ENTRY_POINTS = {
    "analysis": ["_cli.analyze", "_cli.contract"],
    "conversion": ["_cli.convert"],
    "model_tests": ["_cli.diff", "_cli.llm", "_cli.shrink", "_cli.summary", "detections"],
    "op_tests": ["_cli.generate", "_cli.run", "generate_examples_lib", "op_test", "zip_test_utils"],
    "reference": ["_cli.reference"],
    "sign_off": ["_cli.release", "_cli.tune", "detections"],
}


# Every tool starts with these, or imports them by name.
SHARED = ["_cli.main", "_frameworks.tensorflow.preload", "_frameworks.onnx.program", "_frameworks.torch.program"]


def imported_files(modules):
    """The library's files that these modules import, at any depth and in any function."""
    found = set()
    while modules:
        stem = ROOT / modules.pop().replace(".", "/")
        for file in {stem.with_suffix(".py"), stem / "__init__.py"} - found:
            if file.is_file():
                found.add(file)
                for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                    if isinstance(node, ast.ImportFrom) and node.module.startswith("tflite_testing"):
                        modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return {file.relative_to(ROOT).as_posix() for file in found}


@pytest.mark.parametrize("part", ENTRY_POINTS)
def test_part_holds_all_that_it_imports(part):
    query = [sys.executable, ROOT / "bazelw", "query", f"labels(srcs, //tflite_testing:{part})"]
    held = {label[2:].replace(":", "/") for label in subprocess.check_output(query, cwd=ROOT, text=True).split()}
    needed = imported_files([f"tflite_testing.{module}" for module in [*SHARED, *ENTRY_POINTS[part]]])
    assert len(needed) > 10
    assert needed - held == set()
    assert not {"onnx.json", "torch.json"} & {path.rpartition("/")[2] for path in held}, "An action could download."
