"""What each part of the audit finds."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tflite_testing._base.calls import Call
from tflite_testing._base.errors import ModelError
from tflite_testing._base.results import Diagnosis, WrongOp
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import side_of
from tflite_testing._model.constants import Unauditable
from tflite_testing._model.flatbuffer import Op, Tensor
from tflite_testing._model.layer_names import layer_name
from tflite_testing._process.child import WorkerError
from tflite_testing._process.worker import Crash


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

    def describe(self) -> str:
        return f"{self.op.label}, from the layer {self.layer or layer_name(self.op.layer)}, {self.text}"

    def diagnosis(self, device: Device) -> Diagnosis:
        op, layer = self.op, self.layer or layer_name(self.op.layer)
        where = (
            f"It goes wrong as it runs, on {device.title.replace('Builtin', 'builtin')}"
            if self.part == "kernel"
            else "The fault is in the file"
        )
        return Diagnosis(
            side_of(device) if self.part == "kernel" else "conversion",
            (f"The first wrong op is {op.label}, from the layer {layer}. {where}.",),
            WrongOp(op.subgraph, op.index, op.code.name, layer, 0.0, self.error),
        )


def describe_omissions(omissions: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a thing and a reason, one phrase for each reason."""
    by_reason = defaultdict(list)
    for thing, reason in dict.fromkeys(omissions):
        by_reason[reason].append(thing)
    return [
        f"{', '.join(things[:3])}{f' and {len(things) - 3} more' * (len(things) > 3)}, since {reason}"
        for reason, things in by_reason.items()
    ]


@contextlib.contextmanager
def omitting(what: str, omissions: list[str]) -> Iterator[None]:
    """What keeps a part of the audit from running says nothing about the model, so it is told and not judged."""
    try:
        yield
    except (Unauditable, ModelError) as reason:
        omissions.append(f"{what}, since {str(reason).rstrip('.')}")
    except WorkerError as error:
        omissions.append(f"{what}, since the audit failed ({str(error).strip().splitlines()[-1]})")
    except Crash as crash:
        omissions.append(f"{what}, since the runtime {crash} on the audit's model")


def time_for(device: Device, calls: int) -> float:
    """Seconds. Loading may have to import TensorFlow for Flex ops."""
    return min(device.options.run_timeout * (calls + 1) + 120, 86_400)
