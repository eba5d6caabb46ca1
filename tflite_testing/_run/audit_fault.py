"""A wrong op that the audit found, as a check carries it to the diagnosis."""

from dataclasses import dataclass
from typing import Literal

from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._tflite.flatbuffer import Op, Tensor
from tflite_testing._tflite.layer_names import layer_name


@dataclass(frozen=True)
class AuditFault:
    """A wrong op. `error` is relative to the tensor's size. `call` is one that shows it."""

    part: Literal["constant", "wiring", "kernel"]
    op: Op
    fact: Fact
    error: float
    call: Call | None = None
    tensor: Tensor | None = None  # A wrong constant.
    layer: str | None = None  # If it is known better than from the op's result.
    device: Device | None = None  # Whose kernel is wrong.

    @property
    def layer_name(self) -> str:
        return self.layer or layer_name(self.op.layer)

    def statement(self) -> Fact:
        return Fact("audit_fault", op=self.op.label, layer=self.layer_name, fault=self.fact)

    def wrong_op(self) -> WrongOp:
        return WrongOp(self.op.subgraph, self.op.index, self.op.code.name, self.layer_name, 0.0, self.error)

    def diagnosis(self) -> Diagnosis:
        device = self.device
        fact = Fact("audited_op_is_wrong", op=self.op.label, layer=self.layer_name, device=device and device.phrase)
        return Diagnosis(side_of(device) if device else "conversion", (fact,), self.wrong_op())
