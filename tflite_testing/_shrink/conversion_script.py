"""Writes the script of a reproducer that converts a PyTorch or ONNX model.

It is `reproduce_conversion.py` with the framework's code at the top, and with a copy of all that it imports from
`reproduce.py`, since it has to run without this package.
"""

import ast
import pprint
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._devices.protocol import Device
from tflite_testing._shrink.trial import FailingCandidate

_CODE_PLACEHOLDER = "run_source: Any = None\nconvert: Any = None\n"
_SETTINGS_PLACEHOLDER = "SETTINGS: dict[str, Any] = {}"
_SHARED_IMPORT = re.compile(r"from tflite_testing\._shrink\.reproduce import (.*)\n\n")


def conversion_script(
    outcome: FailingCandidate, device: Device, tolerances: Mapping[str, float], timeout: float
) -> str:
    """Returns the text of reproduce.py. `tolerances` has the absolute tolerance of each wrong output."""
    assert outcome.written is not None
    settings: dict[str, Any] = {
        "failure": outcome.failure.kind if outcome.failure.kind in ("convert", "run") else "outputs",
        "inputs": list(outcome.candidate.samples()[0]),
        "calls": len(outcome.candidate.calls),
        "delegate": device.name,
        "delegate_options": device.options.delegate_options,
        "num_threads": device.options.num_threads,
        "timeout": timeout,
    }
    if outcome.check:
        link = outcome.check.reference.binding.links[DEFAULT_SIGNATURE]
        indices = {name: index for index, name in enumerate(link.reference.outputs)}
        settings |= {
            "model_inputs": {name: (spec.name, ("inputs", name) in link.moved) for name, spec in link.inputs.items()},
            "model_outputs": {
                indices[name]: (spec.name, ("outputs", name) in link.moved) for name, spec in link.outputs.items()
            },
            "tolerances": {indices[name]: tolerance for name, tolerance in tolerances.items()},
        }
    template = re.sub(r"  # noqa.*", "", _text_of("reproduce_conversion.py"))
    imported = _SHARED_IMPORT.search(template)
    assert imported is not None
    constants, functions = _definitions(_text_of("reproduce.py"), {"HERE", *imported[1].split(", ")})
    filled = f"SETTINGS = \\\n{pprint.pformat(settings, width=110, sort_dicts=False)}"
    template = template.replace(imported[0], "").replace(_SETTINGS_PLACEHOLDER, f"{filled}\n\n\n{functions}")
    return template.replace(_CODE_PLACEHOLDER, f"{constants}\n\n{outcome.written.code}\n")


def _text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _definitions(module: str, names: set[str]) -> tuple[str, str]:
    """Returns the assignments and the functions in a module's text that define any of the names."""
    constants, functions, lines = [], [], module.splitlines()
    for statement in ast.parse(module).body:
        text = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
        if isinstance(statement, ast.FunctionDef) and statement.name in names:
            functions.append(text)
        elif isinstance(statement, ast.Assign) and names.intersection(re.findall(r"\w+", text.partition("=")[0])):
            constants.append(text)
    return "\n".join(constants), "\n\n\n".join(functions)
