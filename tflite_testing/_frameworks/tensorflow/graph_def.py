"""Loads a frozen GraphDef, binary or text, as a source."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks import selection
from tflite_testing._frameworks.tensorflow.graph_walk import (
    needed_nodes,
    node_name,
    op_types,
    shape_tuple,
    spread_arguments,
    with_output_index,
)
from tflite_testing._frameworks.tensorflow.loaded import LoadedSource
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import Endpoint, Setup, import_graph
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import SourceOptions

_PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2")
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_TABLE_FILLING_OPS = ("InitializeTable", "LookupTableImport")
# If nothing reads one of these, it is a leftover from building the graph, not an output.
_LEFTOVER_OPS = (*_PLACEHOLDER_OPS, "PlaceholderWithDefault", "Const", "NoOp", "Switch", "Exit")


class GraphSource(LoadedSource):
    """A frozen graph. It has one signature, whose inputs and outputs are named after their tensors, without `:0`."""

    def graph_to_convert(self, key: str) -> Any:
        """Returns the GraphDef with a control edge from each lookup table's initializer to the table's users.

        A TFLite model has no setup step, so its tables would otherwise stay empty.
        """
        if not self.setup.nodes:
            return self.graph_def
        graph_def = copy.deepcopy(self.graph_def)
        fillers = [node for node in graph_def.node if node.name in self.setup.nodes]
        running = {node.name for node in self.nodes(DEFAULT_SIGNATURE)}
        for node in graph_def.node:
            if node.name in running:
                used = set(map(node_name, node.input))
                node.input.extend(f"^{filler.name}" for filler in fillers if node_name(filler.input[0]) in used)
        return graph_def


def load_graph_def(model: Path | bytes, options: SourceOptions) -> GraphSource:
    """Loads a frozen GraphDef, cut at the tensors that `input_layer` and `output_layer` name.

    By default, the outputs are the tensors that no node reads, and the inputs are the placeholders that those need.
    """
    selection.select_keys([DEFAULT_SIGNATURE], options)
    graph_def = _parse(model.read_bytes() if isinstance(model, Path) else model, options.name)
    known = {node.name: None for node in graph_def.node}
    for flag in ("input_layer", "output_layer"):
        for name in getattr(options, flag):
            parse_choice(node_name(name), known, f"{flag}: the graph has no tensor")

    fed = [with_output_index(name) for name in options.input_layer]
    fetched = [with_output_index(name) for name in options.output_layer] or _find_outputs(graph_def)
    nodes = needed_nodes(graph_def, fetched, fed)
    _require_frozen(options.name, nodes)
    fed = _complete_inputs(fed, nodes)
    table_fillers = _table_fillers(graph_def, nodes)
    _keep_only(graph_def, [*fetched, *fed, *table_fillers])

    # Ops that TensorFlow lacks can still be converted as custom ops. Only the inputs can be imported in that case.
    runnable = all(find_op_def(op) for op in op_types(graph_def, list(graph_def.node)))
    graph = import_graph(graph_def if runnable else _subgraph_for(graph_def, fed))
    signature = Signature(
        DEFAULT_SIGNATURE, _specs(graph, fed, "input_layer"), _specs(graph, fetched, "output_layer") if runnable else {}
    )
    endpoint = Endpoint(selection.fit_inputs(signature, options), _by_short_name(fed), _by_short_name(fetched))
    source = GraphSource(graph_def, {DEFAULT_SIGNATURE: endpoint}, Setup(tuple(table_fillers)), options)
    if runnable:
        source.graph = graph
    return source


def _parse(content: bytes, name: str) -> Any:
    with contextlib.suppress(message.DecodeError):
        if _has_nodes(graph_def := tf.compat.v1.GraphDef.FromString(content)):
            return graph_def
    try:
        if _has_nodes(graph_def := text_format.Parse(content.decode("utf-8-sig"), tf.compat.v1.GraphDef())):
            return graph_def
        detail = "It has no nodes, or one without an op."
    except UnicodeDecodeError:
        detail = "It is neither a whole binary GraphDef nor UTF-8 text."
    except text_format.ParseError as error:
        detail = f"Read as text, it fails at {ascii(str(error)[:200])[1:-1]}"
    raise RequestError(
        f"{name} is not a GraphDef, or is truncated. {detail}\n"
        "The source model must be a binary or text GraphDef, a SavedModel's folder, or a .keras or .h5 file."
    )


def _has_nodes(graph_def: Any) -> bool:
    return bool(graph_def.node) and all(node.op for node in graph_def.node)


def _find_outputs(graph_def: Any) -> list[str]:
    """Returns the output tensors of the nodes that no other node reads."""
    ops = {node.name: node.op for node in graph_def.node}
    used = {node_name(edge) for node in graph_def.node if node.op != "NoOp" for edge in node.input}
    unread = [
        node
        for node in graph_def.node
        if node.name not in used
        and node.op not in _LEFTOVER_OPS
        and not (node.op == "Identity" and node.input and ops.get(node_name(node.input[0])) == "Switch")
    ]
    functions = {function.signature.name: function.signature for function in graph_def.library.function}
    outputs = [
        f"{node.name}:{index}"
        for node in unread
        for index, dtype in enumerate(_output_types(node, functions.get(node.op) or find_op_def(node.op)))
        if dtype not in (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
    ]
    if not outputs:
        raise RequestError("No output was found in the graph. Name one in output_layer.")
    return outputs


def _output_types(node: Any, op_def: Any) -> list[int]:
    """Returns the dtypes of a node's outputs. Reading them from the OpDef avoids importing a large graph twice."""
    if op_def is None:
        raise RequestError(
            f"TensorFlow has no op {node.op}, so the outputs of {node.name} cannot be found. Name them in output_layer."
        )
    return [dtype for _, dtype in spread_arguments(op_def.output_arg, node)]


def _require_frozen(name: str, nodes: list[Any]) -> None:
    if variables := [node.name for node in nodes if node.op in _VARIABLE_OPS]:
        raise RequestError(
            f"{name} is not frozen: it has variables ({', '.join(variables[:3])}), and a GraphDef "
            "does not hold their values. Name the SavedModel instead, or freeze the graph with "
            "tf.compat.v1.graph_util.convert_variables_to_constants."
        )


def _complete_inputs(fed: list[str], nodes: list[Any]) -> list[str]:
    """Returns the named inputs, or else the placeholders among `nodes`. Raises RequestError if there are both."""
    placeholders = [node.name for node in nodes if node.op in _PLACEHOLDER_OPS]
    if fed and placeholders:
        raise RequestError(
            f"The outputs also depend on {', '.join(placeholders)}. Add that to input_layer, or leave input_layer out."
        )
    return fed or [with_output_index(name) for name in placeholders]


def _table_fillers(graph_def: Any, nodes: list[Any]) -> list[str]:
    """Returns the names of the nodes that initialize the lookup tables among `nodes`, unless they are among them."""
    names = {node.name for node in nodes}
    return [
        node.name
        for node in graph_def.node
        if node.op.startswith(_TABLE_FILLING_OPS) and node.name not in names and node_name(node.input[0]) in names
    ]


def _keep_only(graph_def: Any, wanted: list[str]) -> None:
    """Removes the nodes that `wanted` does not need. It works in place, since a copy would duplicate the weights."""
    kept = {node.name for node in needed_nodes(graph_def, wanted)}
    for index in reversed(range(len(graph_def.node))):
        node = graph_def.node[index]
        if node.name not in kept:
            del graph_def.node[index]
        elif "_class" in node.attr:
            del node.attr["_class"]  # This colocation constraint may name a removed node.


def _subgraph_for(graph_def: Any, wanted: list[str]) -> Any:
    return tf.compat.v1.GraphDef(node=needed_nodes(graph_def, wanted), versions=graph_def.versions)


def _by_short_name(tensors: list[str]) -> dict[str, str]:
    return {tensor.removesuffix(":0"): tensor for tensor in tensors}


def _specs(graph: Any, tensors: list[str], flag: str) -> dict[str, TensorSpec]:
    specs = {}
    for name, full_name in _by_short_name(tensors).items():
        try:
            tensor = graph.get_tensor_by_name(full_name)
        except (KeyError, ValueError):
            op = graph.get_operation_by_name(node_name(name))
            known = ", ".join(output.name for output in op.outputs) or "no tensor"
            raise RequestError(f"{flag}: the graph has no tensor {name!r}. That {op.type} gives {known}.") from None
        specs[name] = TensorSpec(name, tensor.dtype.base_dtype.name, shape_tuple(tensor.shape))
    return specs
