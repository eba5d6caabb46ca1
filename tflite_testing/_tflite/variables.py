"""Rewrites a model so that its variables are inputs and outputs, which makes each call a function of its inputs."""

import copy
from dataclasses import replace
from typing import Any

from tflite_testing._tflite.cutting import called_subgraphs
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op, decode, listed
from tflite_testing._tflite.writing import add_op_code, editable, pack_used

_READ, _ASSIGN = "READ_VARIABLE", "ASSIGN_VARIABLE"
_LOOPS = ("WHILE", "STABLEHLO_WHILE")

Handles = dict[int, str]  # The name of the variable that each resource tensor of a subgraph refers to.


def has_variables(model: Flatbuffer) -> bool:
    return any(op.code.name == _ASSIGN for op in model.all_ops())


class ExplicitState(Flatbuffer):
    """A copy of a model in which one subgraph takes every variable as an input, and returns it as an output.

    Every op keeps its index, and every tensor too. An op that reads or assigns a variable keeps its name, but only
    copies a tensor. Loops and conditionals pass the variables on to their subgraphs.

    `state` has the tensors of the variables before and after a call, by name. `initializers` has the op that gives each
    variable its first value in the original model.
    """

    def __init__(self, original: Flatbuffer, subgraph: int) -> None:
        rewriter = _Rewriter(original)
        self.state, self.initializers = rewriter.rewrite(subgraph, {}, returns_state=True), rewriter.initializers
        packed = pack_used(rewriter.tables)
        super().__init__(packed.content, packed.path)
        self.scratch = packed.scratch
        for index in range(self.subgraph_count):
            pairs = zip(self.ops(index), original.ops(index), strict=True)
            self._ops[index] = [replace(op, code=before.code) for op, before in pairs]


class _Rewriter:
    def __init__(self, model: Flatbuffer) -> None:
        self._model, self.tables = model, editable(model)
        self._copy_code = add_op_code(self.tables, "CAST")
        self._rewritten: dict[int, EntryPoint] = {}
        self._templates: dict[str, Any] = {}  # A tensor with each variable's type and shape.
        self.initializers: dict[str, Op] = {}
        run_once = {index for op in model.all_ops() if op.code.name == "CALL_ONCE" for index in self._called(op)}
        for subgraph in range(model.subgraph_count):
            handles = self._own_handles(subgraph)
            for op in model.ops(subgraph):
                if op.code.name == _ASSIGN and (name := handles.get(op.inputs[0])):
                    self._templates.setdefault(name, self.tables.subgraphs[subgraph].tensors[op.inputs[1]])
                    if subgraph in run_once:
                        self.initializers[name] = op

    def rewrite(self, subgraph: int, given: Handles, returns_state: bool) -> EntryPoint:
        """Rewrites a subgraph, and returns its new inputs and outputs. `given` has the handles among its inputs."""
        if subgraph in self._rewritten:
            return self._rewritten[subgraph]
        graph, handles = self.tables.subgraphs[subgraph], given | self._own_handles(subgraph)
        before = self._new_tensors(graph)
        current = dict(before)
        for op, operator in zip(self._model.ops(subgraph), graph.operators or (), strict=True):
            if op.code.name in (_READ, _ASSIGN) and (name := handles.get(op.inputs[0], "")) in current:
                operator.opcodeIndex, operator.builtinOptionsType, operator.builtinOptions = self._copy_code, 0, None
                if op.code.name == _READ:
                    operator.inputs = [current[name]]
                else:
                    current[name] = self._new_tensor(graph, name)
                    operator.inputs, operator.outputs = [op.inputs[1]], [current[name]]
            elif op.code.name != "CALL_ONCE" and self._uses_variables(op):
                self._rewrite_called(op, handles)
                operator.inputs = [*(index for index in op.inputs if index not in handles), *current.values()]
                current = self._new_tensors(graph)
                operator.outputs = [*(index for index in op.outputs if index not in handles), *current.values()]
        graph.inputs = [*(index for index in listed(graph.inputs) if index not in handles), *before.values()]
        graph.outputs = [index for index in listed(graph.outputs) if index not in handles]
        if returns_state:
            graph.outputs += current.values()
        self._rewritten[subgraph] = EntryPoint(subgraph, before, current)
        return self._rewritten[subgraph]

    def _rewrite_called(self, op: Op, handles: Handles) -> None:
        """Rewrites the subgraphs that an op calls, and adds to `handles` those that a loop passes through."""
        is_loop = op.code.name in _LOOPS
        for position, subgraph in enumerate(self._called(op)):
            inputs = listed(self.tables.subgraphs[subgraph].inputs)
            pairs = zip(reversed(op.inputs), reversed(inputs), strict=False)  # A conditional's selector is not passed.
            given = {inner: handles[outer] for outer, inner in pairs if outer in handles}
            self.rewrite(subgraph, given, returns_state=not is_loop or position > 0)
        if is_loop:
            pairs = zip(op.inputs, op.outputs, strict=True)
            handles.update({output: handles[operand] for operand, output in pairs if operand in handles})

    def _uses_variables(self, op: Op) -> bool:
        """Returns whether an op calls a subgraph that uses a variable, at any depth."""
        called = self._called(op)
        if called and any(tensor.dtype == "resource" for tensor in self._model.tensors_of(op, op.inputs)):
            return True
        inner = (other for subgraph in called for other in self._model.ops(subgraph))
        return any(other.code.name in (_READ, _ASSIGN) or self._uses_variables(other) for other in inner)

    def _called(self, op: Op) -> list[int]:
        return called_subgraphs(self.tables.subgraphs[op.subgraph].operators[op.index])

    def _own_handles(self, subgraph: int) -> Handles:
        operators = self.tables.subgraphs[subgraph].operators
        return {
            op.outputs[0]: decode(operators[op.index].builtinOptions.sharedName)
            for op in self._model.ops(subgraph)
            if op.code.name == "VAR_HANDLE"
        }

    def _new_tensors(self, graph: Any) -> dict[str, int]:
        return {name: self._new_tensor(graph, name) for name in self._templates}

    def _new_tensor(self, graph: Any, name: str) -> int:
        tensor = copy.copy(self._templates[name])
        tensor.name, tensor.buffer = name, 0
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1
