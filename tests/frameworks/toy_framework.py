"""A whole framework in one file: chains of dense and tanh layers, stored as JSON and run on NumPy.

It shows all that a new framework must provide. A test adds `Toy()` to the table of frameworks.
"""

import functools
import json

import numpy as np

from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks.protocol import Edge, Framework, Graph, Node, Source
from tflite_testing._tflite.packing import pack, schema, table
from tflite_testing._tflite.writing import add_op_code, signature_def

MAGIC = b"TOY1\n"
KERNELS = {"MatMul": "FULLY_CONNECTED", "Tanh": "TANH"}


def save(path, layers):
    """`layers` maps each name to a matrix of weights, or to a NumPy function's name, such as "Tanh"."""
    rows = [
        {"name": name, "op": layer} if isinstance(layer, str) else {"name": name, "op": "MatMul", "w": layer.tolist()}
        for name, layer in layers.items()
    ]
    path.write_bytes(MAGIC + json.dumps(rows).encode())
    return path


class Toy(Framework):
    def recognizes(self, model):
        return not isinstance(model, bytes) and model.is_file() and model.read_bytes().startswith(MAGIC)

    def load(self, options, conversion=None):
        return ToySource(json.loads(options.model.read_bytes().removeprefix(MAGIC)))


class ToySource(Source):
    title = "Toy"

    def __init__(self, layers):
        self.layers_in_order = [
            layer | {"w": np.array(layer["w"], "float32")} if "w" in layer else layer for layer in layers
        ]
        self.widths = [len(layers[0]["w"])]
        for layer in self.layers_in_order:
            self.widths.append(layer["w"].shape[1] if "w" in layer else self.widths[-1])

    def signatures(self):
        x, y = TensorSpec("x", "float32", (1, self.widths[0])), TensorSpec("y", "float32", (1, self.widths[-1]))
        return {DEFAULT_SIGNATURE: Signature(DEFAULT_SIGNATURE, {"x": x}, {"y": y})}

    def run(self, key, inputs):
        values = [inputs["x"]]
        for layer in self.layers_in_order:
            values = compute(layer, values)
        return {"y": values[0]}

    def graph_of(self, key):
        return ToyGraph(self.layers_in_order)

    def convert(self, options):
        graph = table("SubGraph", tensors=[], operators=[])
        model = table("Model", version=3, operatorCodes=[], subgraphs=[graph], buffers=[table("Buffer")])

        def tensor(name, shape, values=None):
            model.buffers.append(table("Buffer", data=values if values is None else values.ravel().view("uint8")))
            graph.tensors.append(table("Tensor", name=name, shape=shape, buffer=len(model.buffers) - 1, hasRank=True))
            return len(graph.tensors) - 1

        first = last = tensor("x", [1, self.widths[0]])
        for layer, width in zip(self.layers_in_order, self.widths[1:], strict=True):
            if layer["op"] not in KERNELS:
                raise ConversionFailed(f"The toy converter has no kernel for {layer['op']}.")
            op = table("Operator", opcodeIndex=add_op_code(model, KERNELS[layer["op"]]), inputs=[last])
            if "w" in layer:
                op.inputs += [tensor(f"{layer['name']}/weights", list(layer["w"].T.shape), layer["w"].T), -1]
                op.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
                op.builtinOptions = table("FullyConnectedOptions")
            op.outputs = [last := tensor(layer["name"], [1, width])]
            graph.operators.append(op)
        graph.inputs, graph.outputs = [first], [last]
        model.signatureDefs = [signature_def(DEFAULT_SIGNATURE, {"x": first}, {"y": last})]
        return pack(model)


class ToyGraph(Graph):
    title = "the toy"

    def __init__(self, layers):
        self.nodes = [Node("x", "Input", (), (Edge(0, 0),))]
        for index, layer in enumerate(layers, 1):
            run = functools.partial(compute, layer)
            self.nodes.append(Node(layer["name"], layer["op"], (Edge(index - 1, 0),), (Edge(index, 0),), run))
        self.inputs, self.outputs, self.given = {"x": Edge(0, 0)}, {"y": Edge(len(layers), 0)}, {}


def compute(layer, values):
    return [values[0] @ layer["w"] if "w" in layer else getattr(np, layer["op"].lower())(values[0])]
