"""The interface of a shrink candidate: a failing model with its samples, which `shrink` makes smaller."""

import abc
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Tensors
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._workers.worker import Worker

Windows = Mapping[str, tuple[slice, ...]]
"""For each tensor to slice, the slice to keep along each axis."""
TensorValues = dict[str, tuple[list[np.ndarray], tuple[int, ...]]]
"""For each tensor, its value in every sample and its dynamic axes."""
Self = TypeVar("Self", bound="ShrinkCandidate")

# A setting is an operand such as a shape or an axis. An integer constant with more elements than this is not one.
MAX_SETTING_SIZE = 8

# The positions of each op's settings. The keys match TensorFlow and TFLite op names, in lower case without underscores.
_SETTING_OPERANDS = {
    "reshape|transpose|(mirror)?pad|(strided)?slice|tile|reverse|expanddims|broadcastto|cumsum|topk|splitv": (1, 2, 3),
    "mean|sum|(reduce)?(max|min|prod|any|all)|arg(max|min)|resize.*|spacetobatchnd|batchtospacend": (1, 2),
    "padv2|reversev2|topkv2|onehot": (1,),
    "split|fill|transposeconv|conv2dbackpropinput": (0,),
    "gatherv2": (2,),
    "concatv2": (-1,),
}
_TRAINED_ATTRIBUTES = re.compile(r"fakequant.*|quantizeanddequantize|bucketize")


@dataclass(frozen=True)
class ShrinkCandidate(abc.ABC):
    """A model with its samples. It is immutable: each change returns a new candidate.

    Inputs and constants are identified by keys that stay the same through every change.

    Attributes:
      calls: The calls to make, all on one interpreter.
      inputs: Each input's value for each of the calls, followed by any calibration samples.
      synthetic: The keys of the tensors whose values are synthetic, and so reveal nothing of the user's.
      fed: The keys of the original model's inputs.
    """

    calls: tuple[Call, ...]
    inputs: dict[str, list[np.ndarray]]
    synthetic: frozenset[str]
    fed: frozenset[str] = field(default=frozenset(), kw_only=True)

    @property
    @abc.abstractmethod
    def op_count(self) -> int: ...

    @abc.abstractmethod
    def with_only_ops(self, ops: Collection[int], worker: Worker) -> "ShrinkCandidate | None":
        """Returns a candidate with only the ops at these indices, or None if those ops cannot run by themselves.

        A tensor that they read from a removed op becomes an input or a constant.
        """

    @abc.abstractmethod
    def constants(self) -> Tensors:
        """Returns the model's constants by key, dequantized."""

    @abc.abstractmethod
    def with_constants(self, values: Tensors) -> "ShrinkCandidate":
        """Returns a copy in which the given constants have new values of the same shapes."""

    @abc.abstractmethod
    def sliced(self, windows: Windows) -> "ShrinkCandidate":
        """Returns a copy in which the inputs and constants that `windows` names are sliced."""

    @abc.abstractmethod
    def hidden_weights(self) -> str | None:
        """Describes where the model may hold weights other than in its constants, or returns None."""

    @abc.abstractmethod
    def data_operands(self) -> set[str]:
        """Returns the keys of the tensors that an op reads as data, rather than as a shape or an axis."""

    def simpler(self) -> Sequence["ShrinkCandidate"]:
        """Returns candidates with the same values that are simpler in another way, such as having fewer outputs."""
        return ()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each constant, and of each input whose shape is the same in all samples."""
        inputs = {
            key: values[0].shape for key, values in self.inputs.items() if len({value.shape for value in values}) == 1
        }
        return inputs | {key: values.shape for key, values in self.constants().items()}

    @property
    def value_count(self) -> int:
        """The number of elements in the constants and in the first sample."""
        input_elements = sum(values[0].size for values in self.inputs.values())
        return input_elements + sum(constant.size for constant in self.constants().values())

    def samples(self) -> list[Tensors]:
        """Returns the inputs of each call and each calibration sample, under the names x0, x1 and so on."""
        return [{f"x{n}": value for n, value in enumerate(row)} for row in zip(*self.inputs.values(), strict=True)]

    def schedule(self) -> FixedSchedule:
        return FixedSchedule(dict(zip(self.calls, self.samples(), strict=False)), {})

    def with_calls(self: Self, kept: Sequence[int]) -> Self:
        """Returns a copy with only the calls at the indices `kept`, and with all the calibration samples."""
        rows = [*kept, *range(len(self.calls), len(self.samples()))]
        inputs = {key: [values[row] for row in rows] for key, values in self.inputs.items()}
        return replace(self, calls=tuple(self.calls[row] for row in kept), inputs=inputs)

    def user_weights(self) -> Tensors:
        """Returns the constants that still hold the user's values, except small integer and boolean ones."""
        return {
            key: values
            for key, values in self.constants().items()
            if key not in self.synthetic and (values.dtype.kind not in "iub" or values.size > MAX_SETTING_SIZE)
        }

    def possible_weights(self) -> list[str]:
        """Describes the less obvious places from which someone could work out the user's weights."""
        places = list(filter(None, [self.hidden_weights()]))
        if self.data_operands() & (self.constants().keys() - self.synthetic - self.user_weights().keys()):
            places.append("its small integer constants")
        if self.inputs.keys() - self.synthetic - self.fed:
            places.append("its inputs, which the original model computed or looked up")
        return places

    def _sliced_inputs(self, windows: Windows) -> dict[str, list[np.ndarray]]:
        return {
            key: [value[windows[key]] for value in values] if key in windows else values
            for key, values in self.inputs.items()
        }


def data_operands(ops: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """Returns the operands that are data rather than shapes or axes, given each op's name and its operands' keys."""
    found = set()
    for name, operands in ops:
        keys = list(operands)
        settings = {position if position >= 0 else len(keys) + position for position in _setting_positions(name)}
        found |= {key for position, key in enumerate(keys) if position not in settings}
    return found


def has_trained_attributes(op_name: str) -> bool:
    """Says whether an op's attributes may be learned from data, as the range of a FakeQuant op is."""
    return bool(_TRAINED_ATTRIBUTES.fullmatch(_normalized(op_name))) and "Vars" not in op_name


def _setting_positions(op_name: str) -> tuple[int, ...]:
    for pattern, positions in _SETTING_OPERANDS.items():
        if re.fullmatch(pattern, _normalized(op_name)):
            return positions
    return ()


def _normalized(op_name: str) -> str:
    return op_name.lower().replace("_", "")
