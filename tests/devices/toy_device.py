"""A whole device: it runs models of ADD, SUB and MUL with NumPy."""

import numpy as np

from tflite_testing._core.errors import Unrunnable
from tflite_testing._devices.protocol import Device, LoadedModel

KERNELS = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}


class Toy(Device):
    name, title = "toy", "The toy"
    runs_flex = False
    dtype = None  # To compute in, if not the operands'.

    def runtime(self):
        return f"numpy {np.__version__}"

    def load(self, model, keep_tensors=False):
        return ToyModel(self, model)


class ToyModel(LoadedModel):
    def reset(self):
        pass

    def compute(self, key, inputs):
        entry = self.model.entries[key]
        values = {index: inputs[name] for name, index in entry.inputs.items()}
        for op in self.model.ops(entry.subgraph):
            if op.code.name not in KERNELS:
                raise Unrunnable("run", f"The toy has no {op.code.name}.")
            operands = [values[index] for index in op.inputs]
            result = KERNELS[op.code.name](*operands, dtype=self.device.dtype)
            values[op.outputs[0]] = result.astype(operands[0].dtype)
        return {name: values[index] for name, index in entry.outputs.items()}
