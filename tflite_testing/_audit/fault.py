"""What a part of the audit finds, and what it leaves out."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact, WrongOp
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Op, Tensor
from tflite_testing._tflite.layer_names import layer_name
from tflite_testing._workers.child import WorkerError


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


def omitted(omissions: Iterable[tuple[str, str]]) -> list[Fact]:
    """Returns one fact for each reason, from pairs of a thing and the reason why it was not audited."""
    by_reason = defaultdict(list)
    for thing, reason in dict.fromkeys(omissions):
        by_reason[reason].append(thing)
    return [Fact("not_audited", things=things, reason=reason) for reason, things in by_reason.items()]


@contextlib.contextmanager
def omitting(what: str, omissions: list[Fact]) -> Iterator[None]:
    """Records why a part of the audit could not run. That says nothing about the model, so it is no finding."""
    try:
        yield
    except (Unauditable, ModelError) as reason:
        omissions += omitted([(what, re.sub("^The ", "the ", str(reason)).rstrip("."))])
    except WorkerError as error:
        omissions += omitted([(what, f"the audit failed ({str(error).strip().splitlines()[-1]})")])
    except Crash as crash:
        omissions += omitted([(what, f"the runtime {crash} on the audit's model")])


def time_for(device: Device, calls: int) -> float:
    """Seconds. Loading may have to import TensorFlow for Flex ops."""
    return min(device.patience * (calls + 1) + 120, 86_400)
