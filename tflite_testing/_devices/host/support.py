"""Says which of a model's ops a runtime cannot run, and what to do about each."""

import json
from collections.abc import Iterable

from tflite_testing._devices.host.backend import Backend
from tflite_testing._model.flatbuffer import Flatbuffer, OpCode, schema
from tflite_testing._model.writing import one_code_model

_V1_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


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
