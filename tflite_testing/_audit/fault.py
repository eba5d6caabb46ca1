"""What a part of the audit finds."""

from dataclasses import dataclass
from typing import Literal

from tflite_testing._core.calls import Call
from tflite_testing._core.findings import WrongOp
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._tflite.flatbuffer import Op, Tensor
from tflite_testing._tflite.layer_names import layer_name


@dataclass(frozen=True)
class AuditFault:
    """`text` goes on from the op's name. `error` is relative to the tensor's size. `call` is one that shows it."""

    part: Literal["constant", "wiring", "kernel"]
    op: Op
    text: str
    error: float
    call: Call | None = None
    tensor: Tensor | None = None  # A wrong constant.
    layer: str | None = None  # If it is known better than from the op's result.
    device: Device | None = None  # Whose kernel is wrong.

    @property
    def layer_name(self) -> str:
        return self.layer or layer_name(self.op.layer)

    def describe(self) -> str:
        return f"{self.op.label}, from the layer {self.layer_name}, {self.text}"

    def wrong_op(self) -> WrongOp:
        return WrongOp(self.op.subgraph, self.op.index, self.op.code.name, self.layer_name, 0.0, self.error)

    def diagnosis(self) -> Diagnosis:
        op, layer = self.op, self.layer_name
        where = f"It goes wrong as it runs, on {self.device.phrase}" if self.device else "The fault is in the file"
        return Diagnosis(
            side_of(self.device) if self.device else "conversion",
            (f"The first wrong op is {op.label}, from the layer {layer}. {where}.",),
            self.wrong_op(),
        )
