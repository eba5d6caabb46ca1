"""Finds the TFLite runtime that this Python environment holds, and says which ops it cannot run."""

import functools
import importlib
import importlib.util
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._tflite.flatbuffer import Flatbuffer, OpCode, schema
from tflite_testing._tflite.writing import one_code_model

_V1_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_STANDALONE_PACKAGES = ("ai_edge_litert", "tflite_runtime")


@dataclass(frozen=True)
class Backend:
    """`module` has Interpreter, OpResolverType and load_delegate. `name` is such as "ai-edge-litert 2.4.1"."""

    name: str
    module: Any


@functools.cache
def find_backend() -> Backend:
    for package in _STANDALONE_PACKAGES:
        if importlib.util.find_spec(package):
            name = f"{package.replace('_', '-')} {importlib.import_module(package).__version__}"
            return Backend(name, importlib.import_module(f"{package}.interpreter"))
    if not importlib.util.find_spec("tensorflow"):
        raise RequestError(
            "The runtime's Python environment holds no TFLite runtime. "
            "Add ai-edge-litert, tflite-runtime or tensorflow to it."
        )
    from tflite_testing._frameworks.tensorflow.private.private import private, tf

    return Backend(f"tensorflow {tf.__version__}", private("running a model", "lite.python.interpreter"))


def v1_control_flow(custom_codes: Iterable[str]) -> str | None:
    names = sorted({code for code in custom_codes if code.removeprefix("Flex").removeprefix("Ref") in _V1_CONTROL_FLOW})
    if not names:
        return None
    return (
        f"The model holds v1 control flow ({', '.join(names)}), which is unsupported: it cannot run as Flex or custom "
        "ops. Build the graph with control flow v2 (tf.cond and tf.while_loop in a tf.function), and convert it again."
    )


def missing_builtins(backend: Backend, flatbuffer: Flatbuffer) -> str | None:
    """Asks about each op apart: the runtime's own error stops at the first, and has no name for an op that is new."""
    lacking = []
    for code in flatbuffer.op_codes:
        if code.custom is not None or _has(backend, code, code.version):
            continue
        newest = next((version for version in range(min(code.version, 64), 0, -1) if _has(backend, code, version)), 0)
        has = f"it has versions up to {newest}" if newest else "it has no version of this op"
        lacking.append(f"{code.name} version {code.version} ({has})")
    if not lacking:
        return None
    return (
        f"{backend.name} lacks {', '.join(lacking)}. "
        "Use a newer runtime, or convert with an older TensorFlow or without what needs the op."
    )


def unresolved_custom_op(backend: Backend, name: str, host_custom_ops: Iterable[str]) -> str:
    names = [*sorted(host_custom_ops), name]
    return (
        f"{backend.name} has no kernel for the custom op {name}. If TensorFlow has an op of that name, run it on "
        f"TensorFlow's kernel with host_custom_ops = {json.dumps(names)} (--host_custom_ops={','.join(names)}). "
        "Otherwise give the external delegate that implements it (--delegate=<library>)."
    )


def _has(backend: Backend, code: OpCode, version: int) -> bool:
    number = getattr(schema.BuiltinOperator, code.builtin, None)
    if number is None:
        return False
    try:
        backend.module.Interpreter(model_content=one_code_model(number, version))
    except ValueError:
        return False
    return True
