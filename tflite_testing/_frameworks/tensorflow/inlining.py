"""Copies the bodies of a graph's loops and conditionals into the graph, so that patterns can be matched in them."""

from collections.abc import Iterator
from typing import Any

from tflite_testing._frameworks.tensorflow.graph_walk import CALL_OPS, data_inputs, node_name, spread_arguments
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def
from tflite_testing._frameworks.tensorflow.private.private import tf

# For each op that calls functions: the attributes that name them, and its first operand that they get.
_CALLERS = {
    **dict.fromkeys(("While", "StatelessWhile"), (("cond", "body"), 0)),
    **dict.fromkeys(("If", "StatelessIf"), (("then_branch", "else_branch"), 1)),
    **dict.fromkeys(CALL_OPS, (("f",), 0)),
}


def with_bodies_copied(graph_def: Any, nodes: list[Any]) -> tuple[Any, dict[str, str]]:
    """Returns a GraphDef that also has the nodes that `nodes` call, and each added node's name in its function.

    An argument stands for the caller's operand, so that a constant stays one. One that a loop changes is a placeholder.
    Nothing reads the added nodes, so the graph computes what it did.
    """
    library = {function.signature.name: function for function in graph_def.library.function}
    copy, names, pending = tf.compat.v1.GraphDef(), dict[str, str](), list(nodes)
    copy.CopyFrom(graph_def)
    for caller in pending:  # The list grows, so nested functions are copied too.
        attributes, first = _CALLERS.get(caller.op, ((), 0))
        for attribute in attributes:
            function, scope = library[caller.attr[attribute].func.name], f"{caller.name}/_{attribute}/"
            changed = set(_changed_arguments(library[caller.attr["body"].func.name])) if "body" in attributes else ()
            edges = {}
            for at, argument in enumerate(function.signature.input_arg):
                edges[argument.name] = scope + argument.name if at in changed else data_inputs(caller)[first + at]
                if at in changed:
                    placeholder = copy.node.add(name=scope + argument.name, op="Placeholder")
                    placeholder.attr["dtype"].type = argument.type
                    for shape in caller.attr["output_shapes"].list.shape[at : at + 1]:
                        placeholder.attr["shape"].shape.CopyFrom(shape)
            for node in function.node_def:
                results = spread_arguments((find_op_def(node.op) or library[node.op].signature).output_arg, node)
                edges |= {f"{node.name}:{name}": f"{scope}{node.name}:{at}" for at, (name, _) in enumerate(results)}
            for node in function.node_def:
                inputs = [edges[edge] for edge in data_inputs(node)]
                pending.append(added := copy.node.add(name=scope + node.name, op=node.op, input=inputs))
                for name in (name for name in node.attr if name != "_class"):
                    added.attr[name].CopyFrom(node.attr[name])
                names[added.name] = node.name
    return copy, names


def _changed_arguments(body: Any) -> Iterator[int]:
    """Yields the positions of the arguments that a loop's body does not return as they are."""
    aliases = {node.name: node.input[0] for node in body.node_def if node.op == "Identity"}
    for at, (argument, result) in enumerate(zip(body.signature.input_arg, body.signature.output_arg, strict=True)):
        origin = node_name(body.ret[result.name])
        while origin in aliases:
            origin = node_name(aliases[origin])
        if origin != argument.name:
            yield at
