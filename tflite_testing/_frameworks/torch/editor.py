"""Builds a Piece as the source code of a small nn.Module. `shrink` tests the very code that a reproducer shows."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.external.piece import Piece, Written, installed_versions
from tflite_testing._frameworks.torch.interface import to_array, to_tensor
from tflite_testing._frameworks.torch.pieces import NUMBER
from tflite_testing._frameworks.torch.program import OP_MODULES
from tflite_testing._frameworks.torch.spelling import literal

_CONSTANTS = "constants.npz"
_MAX_VALUES_IN_CODE = 16
_IMPORTS = {"math.": "import math", "operator.": "import operator", "torch": "import torch"}
_IMPORTS |= {f"torch.ops.{namespace}.": f"import {module}" for namespace, module in OP_MODULES.items()}
_IMPORTS |= {"F.": "import torch.nn.functional as F"}
_FUNCTIONS = """

def run_source(calls):
    model, results = Model().eval(), []
    for call in calls:
        outputs = model(*(torch.tensor(value, dtype=like.dtype) for value, like in zip(call.values(), EXAMPLE)))
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        results.append([(output.float() if output.dtype == torch.bfloat16 else output).numpy() for output in outputs])
    return results


def convert():
    import litert_torch

    return bytes(litert_torch.convert(Model().eval(), EXAMPLE{dynamic}).model_content())
"""


def module_of(piece: Piece) -> torch.nn.Module:
    return _defined(piece, _module_code(piece))["Model"]()


def run(piece: Piece, samples: list[Tensors]) -> list[Tensors]:
    model, rows = module_of(piece), []
    for sample in samples:
        outputs = model(*map(to_tensor, sample.values()))
        values = outputs if isinstance(outputs, tuple) else [outputs]
        arrays = (to_array(value) if torch.is_tensor(value) else np.asarray(value) for value in values)
        rows.append(dict(zip(piece.outputs, arrays, strict=True)))
    return rows


def write(piece: Piece, samples: list[Tensors], path: Path) -> Written:
    example, dynamic = [], []
    for key, value in zip(piece.inputs.values(), samples[0].values(), strict=True):
        axes = piece.open_axes.get(key, ())
        # PyTorch fixes a size that is 0 or 1 in the example.
        shape = [max(size, 2) if axis in axes else size for axis, size in enumerate(value.shape)]
        example.append(f"torch.zeros({shape}{_dtype_argument(value)})")
        dynamic.append(f"{{{', '.join(f'{axis}: torch.export.Dim.AUTO' for axis in axes)}}}")
    code = f"{_module_code(piece)}\n\nEXAMPLE = {_tuple(example)}\n"
    if piece.open_axes:
        code += f"DYNAMIC = {_tuple(dynamic)}\n"
    names = _defined(piece, code)
    exported = torch.export.export(names["Model"]().eval(), names["EXAMPLE"], dynamic_shapes=names.get("DYNAMIC"))
    torch.export.save(exported, path)
    files = {}
    if stored := _stored_constants(piece):
        np.savez(content := io.BytesIO(), **stored)
        files[_CONSTANTS] = content.getvalue()
    loading = f'CONSTANTS = np.load(HERE / "{_CONSTANTS}")\n' if stored else ""
    functions = _FUNCTIONS.format(dynamic=", dynamic_shapes=DYNAMIC" if piece.open_axes else "")
    versions = installed_versions("torch", "litert-torch", "litert-converter")
    return Written(code, code + loading + functions, files, versions)


def _defined(piece: Piece, code: str) -> dict[str, Any]:
    """Runs code that was written for a piece, and returns the names that it defines."""
    names = {"__name__": "reproducer", "CONSTANTS": _stored_constants(piece)}
    exec(compile(code, "<Model>", "exec"), names)
    return names


def _module_code(piece: Piece) -> str:
    """Returns the imports and the class Model. Its tensors have neutral names."""
    names, buffers, lines = {key: name for name, key in piece.inputs.items()}, list[str](), list[str]()
    for number, (key, value) in enumerate(piece.constants.items()):
        name = f"constant_{number}"
        names[key] = literal(value.item()) if key.startswith(NUMBER) else f"self.{name}"
        if not key.startswith(NUMBER):
            values = f'CONSTANTS["{name}"]' if _is_stored(value) else _values(value)
            buffers.append(f'self.register_buffer("{name}", torch.tensor({values}{_dtype_argument(value)}))')
    for number, op in enumerate(piece.ops):
        expression = op.definition[0].format(*(names[key] for key in op.inputs), s=op.sizes)
        lines.append(f"t{number} = {expression}" if op.results else expression)
        names |= {key: f"t{number}{''.join(key.partition('[')[1:])}" for key in op.results}
    lines.append(f"return {', '.join(names[key] for key in piece.outputs.values())}")
    methods = [_method("__init__(self)", ["super().__init__()", *buffers])] if buffers else []
    methods.append(_method(f"forward({', '.join(['self', *piece.inputs])})", lines))
    functions = "".join(dict.fromkeys(op.definition[1] for op in piece.ops))
    code = f"{functions}class Model(torch.nn.Module):\n" + "\n".join(methods)
    imports = [line for start, line in _IMPORTS.items() if re.search(rf"\b{re.escape(start)}", code)]
    return "\n".join([*dict.fromkeys(imports), "", "", code])


def _method(head: str, lines: list[str]) -> str:
    return f"    def {head}:\n" + "".join(f"        {line}\n" for line in lines)


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _is_stored(value: np.ndarray) -> bool:
    return not 0 < value.size <= _MAX_VALUES_IN_CODE


def _stored_constants(piece: Piece) -> dict[str, Any]:
    constants = enumerate(piece.constants.values())
    return {f"constant_{number}": _portable(value) for number, value in constants if _is_stored(value)}


def _portable(value: np.ndarray) -> np.ndarray:
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def _values(value: np.ndarray) -> str:
    """Returns nested lists with the fewest digits that give the same values."""
    if value.dtype == np.float32:
        value = value.astype(str).astype(np.float64)
    return literal(_portable(value).tolist())


def _dtype_argument(value: np.ndarray) -> str:
    return "" if value.dtype == np.float32 else f", dtype=torch.{value.dtype.name}"
