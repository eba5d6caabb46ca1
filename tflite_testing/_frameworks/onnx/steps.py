"""Splits an ONNX model into steps that diagnosis can run one at a time.

A step is one node, and an If, Loop or Scan is one too. It runs as a small model of its own, which also has the nodes
that compute its constant operands, and any operand that cannot be an array, such as a sequence.
"""

import contextlib

import numpy as np
import onnx

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.tensors import dtype_name
from tflite_testing._frameworks.external.program import Step, StepOutput, Steps
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.interface import dtype_of
from tflite_testing._frameworks.onnx.runtime import OnnxSession

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_READS_SHAPES = ("Shape", "Size")


class OnnxStepRunner:
    """The steps of a model. `values` has the step and output that give each tensor, by the tensor's name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._producers = model, graphs.Producers(model.graph)
        self._steps: list[Step] = []
        self._ends: list[tuple[list[str], list[str]]] = []  # The tensors that each step takes and gives.
        self._sessions: dict[tuple[int, tuple[str, ...]], OnnxSession] = {}
        self.values: dict[str, StepOutput] = {}
        inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
        for name in inputs:
            self._add(Step(name, "Input"), [], [name])
        nodes, not_arrays = self._producers.needed_for(outputs), _not_arrays(model)
        read = {*outputs, *(name for node in nodes for name in graphs.operands(node))}
        for node in nodes:
            self._visit(node, [name for name in node.output if name in read and name not in not_arrays])
        constants = {}
        for name in (name for name in outputs if name not in self.values):
            self._add(Step(name, "Constant"), [], [name])
            try:
                (constants[self.values[name]],) = self.run(self.values[name].step, [])
            except InputsRejected as error:
                raise RequestError(f"ONNX Runtime cannot compute {name} on its own ({error})") from None
        starts, ends = ({name: self.values[name] for name in side} for side in (inputs, outputs))
        self.steps = Steps(self._steps, starts, ends, constants)

    def run(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        names, results = self._ends[index]
        key = index, tuple(map(dtype_name, operands))
        if key not in self._sessions:
            self._sessions[key] = OnnxSession(self._model_of(dict(zip(names, operands, strict=True)), results))
        return self._sessions[key].run(dict(zip(names, operands, strict=True)), results)

    def _visit(self, node: onnx.NodeProto, results: list[str]) -> None:
        """Adds a step for a node, unless it depends on no input or gives no array."""
        inside = self._producers.needed_for(results, self.values)
        operands = list(dict.fromkeys(name for part in inside for name in graphs.operands(part) if name in self.values))
        if operands:
            step = Step(
                node.name,
                node.op_type,
                tuple(self.values[name] for name in operands),
                f"an ONNX {node.op_type} node",
                outputs=len(results),
                only_reshapes=node.op_type in _RESHAPES and operands[0] == node.input[0],
                reads_only_shapes=node.op_type in _READS_SHAPES and operands == list(node.input),
            )
            self._add(step, operands, results)

    def _add(self, step: Step, operands: list[str], results: list[str]) -> None:
        self.values |= {name: StepOutput(len(self._steps), position) for position, name in enumerate(results)}
        self._steps.append(step)
        self._ends.append((operands, results))

    def _model_of(self, operands: dict[str, np.ndarray], results: list[str]) -> onnx.ModelProto:
        nodes, graph = self._producers.needed_for(results, operands), self._model.graph
        read = {*results, *(name for node in nodes for name in graphs.operands(node))}
        types = {name: onnx.helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in operands.items()}
        part = onnx.helper.make_graph(
            nodes,
            "step",
            [onnx.helper.make_tensor_value_info(name, code, None) for name, code in types.items()],
            [onnx.ValueInfoProto(name=name) for name in results],
            [tensor for tensor in graph.initializer if tensor.name in read],
            sparse_initializer=[tensor for tensor in graph.sparse_initializer if tensor.values.name in read],
        )
        return onnx.helper.make_model(part, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)


def _not_arrays(model: onnx.ModelProto) -> set[str]:
    """Returns the inner values that are known to be sequences, optionals, or tensors of a type that NumPy lacks."""
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    typed = (value for value in model.graph.value_info if value.type.WhichOneof("value"))
    return {value.name for value in typed if not dtype_of(value.type)}
