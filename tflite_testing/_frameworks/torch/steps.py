"""Splits an exported program into steps that diagnosis can run one at a time.

The steps are PyTorch's core ops. A saved program has larger ones, such as a whole attention, inside which few tensors
of a converted model have a counterpart. Core ops also change nothing in place.
"""

import operator
import re
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._frameworks.external.program import Step, StepOutput, Steps
from tflite_testing._frameworks.torch import effects
from tflite_testing._frameworks.torch.interface import Interface, to_array, to_tensor

_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "alias")
_READS_SHAPES = ("sym_size", "sym_numel", "sym_stride")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_INSIDE_PYTORCH = re.compile(r"(^|[\\/])torch[\\/]|^<")


def _topk_in_order(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Computes a `topk` that always sorts, and takes the first of equal values, as LiteRT does."""
    ordered = torch.sort(x, dim=dim, descending=largest, stable=True)
    return tuple(part.narrow(dim, 0, k).contiguous() if x.dim() else part for part in ordered)


REFERENCE_OPS = {torch.ops.aten.topk.default: _topk_in_order}
"""What the reference runs in place of ops whose result PyTorch leaves partly open."""


class StepRunner:
    """The steps of a program. `nodes` has each step's node in `functional`, the program as core ops.

    `carried` are the buffers through which one call affects the outputs of the next.
    """

    def __init__(self, exported: ExportedProgram, interface: Interface) -> None:
        try:
            self.functional = functional = exported.run_decompositions()
        except Exception as error:
            raise RequestError(f"PyTorch cannot split the model into its ops ({first_errors(str(error))})") from None
        self.nodes: list[fx.Node] = []
        self._steps: list[Step] = []
        self._values: dict[fx.Node, StepOutput] = {}
        self._constants: dict[fx.Node, Any] = {}
        outputs, updates = interface.output_nodes(functional), effects.updates(functional)
        placeholders = [node for node in functional.graph.nodes if node.op == "placeholder"]
        specs = dict(zip(placeholders, functional.graph_signature.input_specs, strict=True))
        stored = {spec.target: node for node, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
        needed, state = effects.ancestors(outputs.values()), dict[str, fx.Node]()
        while new := {name: stored[name] for name in updates.keys() - state.keys() if stored[name] in needed}:
            state |= new
            needed |= effects.ancestors(updates[name] for name in new)
        self.carried = [name for name in sorted(state) if not effects.is_scratch(state[name], updates[name])]
        tensors = {**functional.state_dict, **functional.constants}
        self._constants = {node: tensors[name] for name, node in stored.items() if name not in state}
        fed = [node for node in placeholders if node not in stored.values() and torch.is_tensor(node.meta.get("val"))]
        inputs = {
            name: self._add(node, Step(name, "Input"))
            for name, node in zip(interface.signature.inputs, fed, strict=True)
        }
        variables = {
            name: (self._add(state[name], Step(name, "Buffer")), to_array(tensors[name]).copy())
            for name in sorted(state)
        }
        for node in (node for node in functional.graph.nodes if node in needed and node.op != "placeholder"):
            self._visit(node)
        constants = {}
        for node in (*outputs.values(), *(updates[name] for name in state)):
            if node not in self._values:
                constants[self._add(node, Step(node.name, "Constant"))] = to_array(self._constant(node))
        ends = {name: self._values[node] for name, node in outputs.items()}
        new_values = {name: self._values[updates[name]] for name in variables}
        self.steps = Steps(self._steps, inputs, ends, constants, variables, new_values)

    def run(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        node = self.nodes[index]
        given = {
            operand: to_tensor(value) if torch.is_tensor(operand.meta.get("val")) else value.item()
            for operand, value in zip(self._operands(node), operands, strict=True)
        }
        try:
            result = self._compute(node, given)
        except Exception as error:
            raise InputsRejected(first_errors(str(error))) from None
        results = result if isinstance(result, tuple | list) else [result]
        return [to_array(value) if torch.is_tensor(value) else np.asarray(value or 0) for value in results]

    def _visit(self, node: fx.Node) -> None:
        """Adds a step for a node, unless it depends on no input or only picks one output of another."""
        operands = self._operands(node)
        if node.op != "call_function" or not operands:
            return
        if node.target is operator.getitem:
            self._values[node] = StepOutput(self._values[operands[0]].step, node.args[1])
            return
        op, result = effects.op_name(node), node.meta.get("val")
        step = Step(
            effects.module_path(node) or saved_name(node),
            op,
            tuple(self._values[operand] for operand in operands),
            origin_of_trace(node.meta.get("stack_trace") or ""),
            outputs=len(result) if isinstance(result, tuple | list) else 1,
            only_reshapes=op in _RESHAPES and operands[0] is node.args[0],
            reads_only_shapes=op in _READS_SHAPES,
        )
        self._add(node, step)

    def _add(self, node: fx.Node, step: Step) -> StepOutput:
        self._values[node] = StepOutput(len(self.nodes))
        self.nodes.append(node)
        self._steps.append(step)
        return self._values[node]

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        return [
            operand for operand in node.all_input_nodes if operand in self._values and operand not in self._constants
        ]

    def _constant(self, node: fx.Node) -> Any:
        if node not in self._constants:
            # In graph order, so that a long chain of constants needs no deep recursion.
            missing = effects.ancestors([node]) - self._constants.keys()
            for other in (other for other in node.graph.nodes if other in missing):
                is_subgraph = other.op == "get_attr"
                self._constants[other] = (
                    getattr(self.functional.graph_module, other.target) if is_subgraph else self._compute(other, {})
                )
        return self._constants[node]

    def _compute(self, node: fx.Node, given: dict[fx.Node, Any]) -> Any:
        arguments, keywords = fx.node.map_arg(
            (node.args, node.kwargs), lambda operand: given[operand] if operand in given else self._constant(operand)
        )
        with torch.no_grad():
            return REFERENCE_OPS.get(node.target, node.target)(*arguments, **keywords)


def saved_name(node: fx.Node) -> str:
    """Returns the name of the node in the saved program that a core op is a part of."""
    name, history = node.name, node.meta.get("from_node")
    while history and hasattr(history[0], "from_node"):
        name, history = history[0].name, history[0].from_node
    return name


def origin_of_trace(stack_trace: str) -> str:
    """Returns the innermost line of the user's code in a stack trace, as "model.py:12", or else PyTorch's own."""
    frames = _FRAME.findall(stack_trace)
    own = [(path, line) for path, line in frames if not _INSIDE_PYTORCH.search(path)] or frames
    return f"{PureWindowsPath(own[-1][0]).name}:{own[-1][1]}" if own else ""
