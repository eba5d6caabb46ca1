"""Checks that a converted model holds the ops that its case is about, so that it cannot pass by testing others."""

from collections.abc import Iterator

from tflite_testing._optests.archive.cases import Checks
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

_ACTIVATION_TYPES = {"int8": "int8", "int16x8": "int16"}
_WEIGHT_TYPES = {"dynamic": ("int8", "int4"), "float16": ("float16",)}
_BOUNDARY_OPS = {"QUANTIZE", "DEQUANTIZE"}


def ops_with_dtypes(model: Flatbuffer) -> Iterator[tuple[Op, list[str]]]:
    """Each op, with the types of its inputs and then its outputs."""
    for op in model.all_ops():
        yield op, [tensor.dtype for tensor in model.tensors_of(op, (*op.inputs, *op.outputs))]


def kernel_faults(model: Flatbuffer, checks: Checks) -> list[str]:
    if checks.kernels is None:
        return []
    present = {op.code.name for op in model.all_ops()}
    faults = [f"it has no {kernel}" for kernel in checks.kernels if present.isdisjoint(_spellings(kernel, checks))]
    faults += [f"it still has {kernel}" for kernel in checks.absent if present & _spellings(kernel, checks)]
    if not checks.kernels and present - (_BOUNDARY_OPS if checks.quantize else set()):
        faults.append("it was to be folded")
    if checks.quantize and checks.kernels and not faults:
        faults = _unquantized(model, checks)
    return [f"The model has {', '.join(sorted(present)) or 'no op'}: {'; '.join(faults)}."] if faults else []


def _spellings(kernel: str, checks: Checks) -> set[str]:
    names = set(kernel.split("|"))
    return names | {f"Flex{name}" for name in names if name in checks.custom_ops}


def _unquantized(model: Flatbuffer, checks: Checks) -> list[str]:
    ops = list(ops_with_dtypes(model))
    if narrow := _WEIGHT_TYPES.get(str(checks.quantize)):
        has_narrow_weights = any(dtype in narrow for _, dtypes in ops for dtype in dtypes)
        return [] if has_narrow_weights else [f"no weights are {' or '.join(narrow)}"]
    dtype = _ACTIVATION_TYPES[str(checks.quantize)]
    quantized = {op.code.name for op, dtypes in ops if dtype in dtypes}
    return [
        f"its {kernel} has no {dtype} tensor"
        for kernel in checks.kernels or ()
        if quantized.isdisjoint(_spellings(kernel, checks))
    ]
