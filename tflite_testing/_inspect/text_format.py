"""The `text` format of `analyze`. Its lines keep the notation of TensorFlow's analyzer, which users search for."""

import re

import numpy as np

from tflite_testing._core.prose import one_line
from tflite_testing._core.tensors import numpy_dtype
from tflite_testing._inspect.macs import count_macs, render_macs
from tflite_testing._inspect.model import InspectedModel, bytes_by_kind
from tflite_testing._inspect.shapes import CALLING
from tflite_testing._tflite.cutting import subgraph_references
from tflite_testing._tflite.flatbuffer import Op, Tensor, decode, listed
from tflite_testing._tflite.macs import op_options
from tflite_testing._workers.pool import Workers

_VALUES_SHOWN = 5
_PLAIN_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def render(model: InspectedModel, workers: Workers) -> str:
    """Formats each subgraph's ops and tensors, then the model's signatures, sizes and multiply-accumulates."""
    sections = [[f"=== {model.name} ==="]]
    with model.reading():
        for subgraph in range(model.subgraph_count):
            sections += [_op_lines(model, subgraph), _tensor_lines(model, subgraph)]
        sections += [*_signature_sections(model), _size_lines(model)]
    texts = ["\n".join(map(one_line, lines)) for lines in sections]
    return "\n\n".join([*texts, render_macs(model, count_macs(model, workers))])


def _label(subgraph: int, index: int) -> str:
    return f"T#{subgraph}_{index}" if subgraph and index != -1 else f"T#{index}"


def _op_lines(model: InspectedModel, subgraph: int) -> list[str]:
    def labels(indices: list[int] | tuple[int, ...]) -> str:
        return ", ".join(_label(subgraph, index) for index in indices)

    graph = model.tables.subgraphs[subgraph]
    title = f"Subgraph#{subgraph} {decode(graph.name)}".rstrip()
    lines = [f"{title}({labels(listed(graph.inputs))}) -> [{labels(listed(graph.outputs))}]"]
    for op in model.ops(subgraph):
        operands = [*(_operand(model, subgraph, index) for index in op.inputs), *_callees(model, op)]
        lines.append(f"  Op#{op.index} {op.code.name}({', '.join(operands)}) -> [{labels(op.outputs)}]")
    return lines


def _operand(model: InspectedModel, subgraph: int, index: int) -> str:
    """Returns an operand's label, with its values if it is an int32 constant such as a shape, axes or paddings."""
    if index != -1 and (tensor := model.tensor(subgraph, index)).dtype == "int32":
        return _label(subgraph, index) + _first_values(model, tensor)
    return _label(subgraph, index)


def _callees(model: InspectedModel, op: Op) -> list[str]:
    """Names the subgraphs that an op calls, as in "Cond: Subgraph#1"."""
    callees = []
    for option, value in subgraph_references(op_options(model, op) if op.code.builtin in CALLING else None).items():
        role = re.split("[A-Z]", option)[0].capitalize()
        callees += [f"{role}: Subgraph#{index}" for index in ([value] if isinstance(value, int) else listed(value))]
    return callees


def _tensor_lines(model: InspectedModel, subgraph: int) -> list[str]:
    lines = [f"Tensors of Subgraph#{subgraph}"]
    for tensor in model.tensors(subgraph):
        field = "shape_signature" if None in tensor.shape else "shape"
        shape = [-1 if size is None else size for size in tensor.shape] if tensor.has_rank else "unknown"
        line = f"  {_label(subgraph, tensor.index)}({tensor.name}) {field}:{shape}, type:{tensor.dtype.upper()}"
        if size := model.constant_size(tensor):
            line += f" RO {size} bytes, " + (
                "in another file" if tensor.external_buffer else f"buffer: {tensor.buffer}"
            )
        if values := _first_values(model, tensor):
            line += f", data:{values}"
        lines.append(line)
    return lines


def _first_values(model: InspectedModel, tensor: Tensor) -> str:
    """Formats the first values of a constant. Returns "" for other tensors, and for packed types and strings."""
    content = model.buffer(tensor.buffer)
    if not content or not _PLAIN_NUMBERS.fullmatch(tensor.dtype):
        return ""
    dtype = numpy_dtype(tensor.dtype)
    count = len(content) // dtype.itemsize
    words = [str(value) for value in np.frombuffer(content, dtype, min(count, _VALUES_SHOWN))]
    if count > _VALUES_SHOWN:
        words.append("...")
    return f"[{', '.join(words)}]"


def _signature_sections(model: InspectedModel) -> list[list[str]]:
    sections = []
    for number, (key, entry) in enumerate(model.entries.items() if model.has_signatures else ()):
        lines = [f"Signature#{number} key: '{key}'", f"- Subgraph: Subgraph#{entry.subgraph}"]
        for side, indices in (("Inputs", entry.inputs), ("Outputs", entry.outputs)):
            lines.append(f"- {side}:")
            lines += [f"    '{name}' : {_label(entry.subgraph, index)}" for name, index in indices.items()]
        sections.append(lines)
    return sections


def _size_lines(model: InspectedModel) -> list[str]:
    sizes = {kind.replace("_", " "): size for kind, size in bytes_by_kind(model).items()}
    constants = map(model.buffer, {tensor.buffer for tensor in model.all_tensors()})
    sizes["constants that are all zeros"] = sum(len(content) for content in constants if not np.any(content))
    width = len(str(model.size))
    rows = (f"  {size:>{width}}  {size / model.size:>4.0%}  {kind}" for kind, size in sizes.items() if size)
    return [f"Model size: {model.size} bytes", *rows]
