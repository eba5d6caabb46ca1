"""The terms about what a model costs to ship and to run: its size, its arithmetic and its share on XNNPACK."""

import math
from operator import methodcaller

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.prose import counted
from tflite_testing._core.tensors import format_shape, is_inexact
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._inspect.analysis import mac_report
from tflite_testing._inspect.analysis.mac_count import count_macs
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.sizes import bytes_by_kind, format_size
from tflite_testing._inspect.contract.listing import TermVerdict, none_of, op_lines, op_name
from tflite_testing._options.modes import XNNPACK
from tflite_testing._tflite.flatbuffer import Op, Tensor
from tflite_testing._workers.child import Resident
from tflite_testing._workers.pool import Workers

_LARGEST_CONSTANTS_SHOWN = 5
_DELEGATION_TIMEOUT_SECONDS = 600


def max_size_bytes(model: InspectedModel, limit: int) -> TermVerdict:
    outside = f" ({model.size - len(model.content):,} in external buffers)" * bool(model.external_buffers)
    headline = f"the model has {model.size:,} bytes{outside}, and the limit is {limit:,}"
    if model.size <= limit:
        return TermVerdict(True, headline)
    kinds = (f"{kind.replace('_', ' ')} {format_size(size)}" for kind, size in bytes_by_kind(model).items() if size)
    return TermVerdict(False, headline, (", ".join(kinds), *_largest_constants(model)))


def _largest_constants(model: InspectedModel) -> list[str]:
    first_readers: dict[tuple[int, int], tuple[Tensor, Op]] = {}
    for op in model.all_ops():
        for tensor in model.tensors_of(op, op.inputs):
            first_readers.setdefault((tensor.buffer, tensor.external_buffer), (tensor, op))
    by_size = sorted(first_readers.values(), key=lambda pair: -model.constant_size(pair[0]))
    return [
        f"{format_size(size)}: {tensor.dtype}{format_shape(tensor.shape)} "
        f"of {op.code.name} {op.position}, layer {op.layer}"
        for tensor, op in by_size[:_LARGEST_CONSTANTS_SHOWN]
        if (size := model.constant_size(tensor))
    ]


def max_macs(model: InspectedModel, limit: int, workers: Workers) -> TermVerdict:
    count = count_macs(model, workers, distrust=True)
    cost = count.largest
    headline = f"the count is {mac_report.amount(cost)} for {mac_report.one_call(count)}, and the limit is {limit:,}"
    details = [f"Cannot count {line}" for line in mac_report.unknown_lines(model, cost)]
    if cost.at_least > limit:
        details += mac_report.heaviest_lines(model, cost)
    return TermVerdict(cost.total is not None and cost.total <= limit, headline, tuple(details))


def fully_quantized(model: InspectedModel, _: bool) -> TermVerdict:
    in_float = [op for op in model.all_ops() if _computes_in_float(model, op)]
    if not in_float and not any(tensor.is_quantized for tensor in model.all_tensors()):
        return TermVerdict(False, "the model has no quantized tensor")
    return none_of(in_float, "left in float")


def _computes_in_float(model: InspectedModel, op: Op) -> bool:
    """Quantizing a float input and dequantizing an output are the model's edges, and do not count."""
    floats = {tensor.index for tensor in model.tensors_of(op, op.inputs + op.outputs) if is_inexact(tensor.dtype)}
    for entry in model.entries.values():
        if entry.subgraph == op.subgraph and op.code.builtin == "QUANTIZE":
            floats -= set(entry.inputs.values()) & set(op.inputs)
        if entry.subgraph == op.subgraph and op.code.builtin == "DEQUANTIZE":
            floats -= set(entry.outputs.values()) & set(op.outputs)
    return bool(floats)


def min_delegated_fraction(model: InspectedModel, least: float, workers: Workers) -> TermVerdict:
    if not model.all_ops():
        return TermVerdict(False, "the model has no op for XNNPACK to take")
    worker, loaded = workers.worker(XNNPACK), Resident(Xnnpack().load, (model,))
    try:
        left = worker.call(methodcaller("undelegated_ops"), loaded, timeout=_DELEGATION_TIMEOUT_SECONDS)
    except ModelError as finding:
        return TermVerdict(
            False, "the model does not load, so XNNPACK takes none of it", tuple(finding.message.splitlines())
        )
    except Crash as crash:
        return TermVerdict(False, f"the runtime {crash} while it loaded the model with XNNPACK")
    taken = len(model.all_ops()) - len(left)
    share = taken / len(model.all_ops())
    headline = (
        f"XNNPACK takes {taken:,} of {counted(len(model.all_ops()), 'op')} ({math.floor(share * 1000) / 1000:g}), "
        f"and the minimum is {least:g}"
    )
    if share >= least:
        return TermVerdict(True, headline)
    return TermVerdict(False, f"{headline}. It leaves", op_lines(left, op_name))
