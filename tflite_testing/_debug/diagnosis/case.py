"""What a diagnosis starts from: one sample on which the model is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tflite_testing._base.tensors import Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._model.flatbuffer import Flatbuffer


@dataclass(frozen=True)
class Budget:
    seconds: float = 120.0
    memory_bytes: int = 2 << 30
    """For the intermediate tensors of both sides together; weights do not count."""


@dataclass(frozen=True)
class FailingCase:
    """Tensors are real-valued (not quantized), and go by the reference's names."""

    model: Flatbuffer
    device: Device
    key: str
    """The signature's key in the TFLite model."""
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    wrong_outputs: tuple[str, ...]
    source_key: str | None = None
    """The signature's key in the source, where it is another."""
    input_names: Mapping[str, str] = field(default_factory=dict)
    """The TFLite model's name for each input, where it is another."""
    output_names: Mapping[str, str] = field(default_factory=dict)
    quantized: bool = False
    min_sqnr_db: float = 15.0
    """The floor that a quantized model's wrong outputs should reach."""
    right_when_fresh: bool = False
    """The sample passed on a new interpreter, and failed only after an earlier call."""
    budget: Budget = Budget()
