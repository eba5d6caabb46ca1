"""The terms about what a model costs to ship and to run: its size, its float ops and its share on XNNPACK."""

import math
from operator import methodcaller

from tflite_testing._base.errors import ModelError
from tflite_testing._base.modes import XNNPACK
from tflite_testing._base.tensors import format_shape, is_inexact
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._inspect.analysis.model import InspectedModel, PlacedOp
from tflite_testing._inspect.analysis.sizes import bytes_by_kind, format_size
from tflite_testing._inspect.contract.listing import counted, none_of, op_lines, op_name
from tflite_testing._inspect.contract.terms import Contract, TermVerdict
from tflite_testing._model.flatbuffer import Tensor
from tflite_testing._process.child import Resident
from tflite_testing._process.pool import Workers
from tflite_testing._process.worker import Crash

_LARGEST_CONSTANTS_SHOWN = 5
_DELEGATION_TIMEOUT_SECONDS = 600


def max_size_bytes(model: InspectedModel, contract: Contract) -> TermVerdict:
    assert contract.max_size_bytes is not None
    headline = f"the model has {model.size:,} bytes, and the limit is {contract.max_size_bytes:,}"
    if model.size <= contract.max_size_bytes:
        return TermVerdict(True, headline)
    kinds = (f"{kind.replace('_', ' ')} {format_size(size)}" for kind, size in bytes_by_kind(model).items() if size)
    return TermVerdict(False, headline, (", ".join(kinds), *_largest_constants(model)))


def _largest_constants(model: InspectedModel) -> list[str]:
    first_readers: dict[int, tuple[Tensor, PlacedOp]] = {}
    for placed in model.ops:
        for tensor in model.flatbuffer.tensors_at(placed.subgraph, placed.op.inputs):
            first_readers.setdefault(tensor.buffer, (tensor, placed))
    by_size = sorted(first_readers.values(), key=lambda pair: -len(model.buffer(pair[0].buffer)))
    return [
        f"{format_size(size)}: {tensor.dtype}{format_shape(tensor.shape)} "
        f"of {placed.code.name} {placed.position}, layer {placed.layer}"
        for tensor, placed in by_size[:_LARGEST_CONSTANTS_SHOWN]
        if (size := len(model.buffer(tensor.buffer)))
    ]


def fully_quantized(model: InspectedModel, _: Contract) -> TermVerdict:
    in_float = [placed for placed in model.ops if _computes_in_float(model, placed)]
    if not in_float and not any(tensor.scales for tensor in model.flatbuffer.all_tensors()):
        return TermVerdict(False, "the model has no quantized tensor")
    return none_of(in_float, "left in float")


def _computes_in_float(model: InspectedModel, placed: PlacedOp) -> bool:
    """Quantizing a float input and dequantizing an output are the model's edges, and do not count."""
    op, subgraph = placed.op, placed.subgraph
    floats = {
        tensor.index
        for tensor in model.flatbuffer.tensors_at(subgraph, op.inputs + op.outputs)
        if is_inexact(tensor.dtype)
    }
    for entry in model.flatbuffer.entries.values():
        if entry.subgraph == subgraph and op.code.builtin == "QUANTIZE":
            floats -= set(entry.inputs.values()) & set(op.inputs)
        if entry.subgraph == subgraph and op.code.builtin == "DEQUANTIZE":
            floats -= set(entry.outputs.values()) & set(op.outputs)
    return bool(floats)


def min_delegated_fraction(model: InspectedModel, contract: Contract, workers: Workers) -> TermVerdict:
    assert contract.min_delegated_fraction is not None
    if not model.ops:
        return TermVerdict(False, "the model has no op for XNNPACK to take")
    try:
        loaded = Resident(Xnnpack().load, (model.flatbuffer,))
        positions = set(
            workers.worker(XNNPACK).call(methodcaller("undelegated_ops"), loaded, timeout=_DELEGATION_TIMEOUT_SECONDS)
        )
    except ModelError as finding:
        return TermVerdict(False, "the model does not load, so XNNPACK takes none of it", (finding.message,))
    except Crash as crash:
        return TermVerdict(False, f"the runtime {crash} while it loaded the model with XNNPACK")
    left = [placed for placed in model.ops if (placed.subgraph, placed.op.index) in positions]
    taken = len(model.ops) - len(left)
    share = taken / len(model.ops)
    headline = (
        f"XNNPACK takes {taken:,} of {counted(len(model.ops), 'op')} ({math.floor(share * 1000) / 1000:g}), "
        f"and the minimum is {contract.min_delegated_fraction:g}"
    )
    if share >= contract.min_delegated_fraction:
        return TermVerdict(True, headline)
    return TermVerdict(False, f"{headline}. It leaves", op_lines(left, op_name))
