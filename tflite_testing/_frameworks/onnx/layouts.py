"""Makes onnx2tf give an input or an output a certain layout.

By default it moves the channels of nearly every input with three to five axes, and those of an output if that saves a
transpose. It records neither, so only the shapes in its file can tell.
"""

from collections.abc import Collection

import onnx

from tflite_testing._core.tensors import Signature, shapes_conflict
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.interface import Size, converted_names, set_sizes, sizes_of

_MOVED_RANKS = (3, 4, 5)
_RECURRENT = ("LSTM", "GRU", "RNN")


def settle_layouts(graph: onnx.GraphProto, wanted: Signature, channels_last: Collection[str] | None) -> list[str]:
    """Edits a graph for its layouts, and returns the inputs whose shapes onnx2tf must be told to keep.

    Exactly the tensors in `channels_last` get that layout. If it is None, onnx2tf decides, but a tensor whose shape
    would hide the decision keeps ONNX's layout.
    """
    taken, kept = graphs.tensor_names(graph) | {node.name for node in graph.node}, []
    for value in graph.input:
        shape = [size if isinstance(size, int) else None for size in sizes_of(value) or ()]
        if channels_last is None:
            is_kept = shape == _moved(shape)
        elif value.name not in channels_last:
            is_kept = True
        elif is_kept := not _is_moved_by_default(graph, value.name, len(shape)):
            _move_input(graph, value, graphs.unused_name(f"{value.name}_channels_first", taken))
        if is_kept:
            kept.append(converted_names(value.name)[0])
    for value in graph.output:
        own = wanted.outputs[value.name].shape
        is_hidden = own is None or (len(own) > 2 and not shapes_conflict(own, _moved(list(own))))
        if is_hidden or (channels_last is not None and len(own or ()) > 2):
            _pin_output(graph, value, len(own or ()) if value.name in (channels_last or ()) else 0, taken)
    return kept


def _moved(sizes: list) -> list:
    return [*sizes[:1], *sizes[2:], *sizes[1:2]]


def _is_moved_by_default(graph: onnx.GraphProto, name: str, rank: int) -> bool:
    return rank in _MOVED_RANKS and not any(name in node.input and node.op_type in _RECURRENT for node in graph.node)


def _move_input(graph: onnx.GraphProto, value: onnx.ValueInfoProto, inner: str) -> None:
    sizes: list[Size] = sizes_of(value) or []
    graphs.rename_tensor(graph, value.name, inner)
    order = [0, len(sizes) - 1, *range(1, len(sizes) - 1)]
    graph.node.insert(0, onnx.helper.make_node("Transpose", [value.name], [inner], inner, perm=order))
    set_sizes(value, _moved(sizes))


def _pin_output(graph: onnx.GraphProto, value: onnx.ValueInfoProto, moved_rank: int, taken: set[str]) -> None:
    """Puts an Identity before an output, and before that a transpose to channels last if `moved_rank` is not 0."""
    if any(value.name == other.name for other in graph.input):
        return
    inner = graphs.unused_name(f"{value.name}_channels_first", taken)
    graphs.rename_tensor(graph, value.name, inner)
    if moved_rank:
        first, inner = inner, graphs.unused_name(f"{value.name}_channels_last", taken)
        order = _moved(list(range(moved_rank)))
        graph.node.append(onnx.helper.make_node("Transpose", [first], [inner], inner, perm=order))
        if sizes := sizes_of(value):
            set_sizes(value, _moved(sizes))
    graph.node.append(onnx.helper.make_node("Identity", [inner], [value.name], graphs.unused_name(value.name, taken)))
