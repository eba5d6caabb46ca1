"""A model with its samples, in a form that can be made smaller. Each change gives a new one."""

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
Evaluated = dict[str, tuple[list[np.ndarray], tuple[int, ...]]]
"""For each tensor, its value in every sample and its axes of unknown size."""
Self = TypeVar("Self", bound="ShrinkCandidate")

# An integer constant with more values than this is no shape, axis or the like.
MOST_SETTINGS = 8

# The operands that are shapes, axes or the like, by the name of a TensorFlow or TFLite op without case or underscores.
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
    """Inputs and constants go by keys that last through every change.

    Each input has a value for each of the `calls`, which share one interpreter, and then any to calibrate on.
    `synthetic` are the keys whose values are no longer the user's. `fed` are the inputs of the original model.
    """

    calls: tuple[Call, ...]
    inputs: dict[str, list[np.ndarray]]
    synthetic: frozenset[str]
    fed: frozenset[str] = field(default=frozenset(), kw_only=True)

    @property
    @abc.abstractmethod
    def op_count(self) -> int: ...

    @abc.abstractmethod
    def keeping(self, ops: Collection[int], worker: Worker) -> "ShrinkCandidate | None":
        """Only those ops. What they read from the others becomes an input. None if they cannot stand alone."""

    @abc.abstractmethod
    def constants(self) -> Tensors:
        """As real values."""

    @abc.abstractmethod
    def with_constants(self, values: Tensors) -> "ShrinkCandidate":
        """Of the same shapes."""

    @abc.abstractmethod
    def sliced(self, windows: Windows) -> "ShrinkCandidate":
        """Of some inputs and constants."""

    @abc.abstractmethod
    def hidden_weights(self) -> str | None:
        """Where there may be weights that `constants` does not show."""

    @abc.abstractmethod
    def data_operands(self) -> set[str]:
        """Returns the keys of the tensors that some op takes as values, and not as a shape, an axis or the like."""

    def simpler(self) -> Sequence["ShrinkCandidate"]:
        """Forms with the same ops and values that are plainer in some other way."""
        return ()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the constants, and of the inputs that have one shape in all samples."""
        inputs = {
            key: values[0].shape for key, values in self.inputs.items() if len({one.shape for one in values}) == 1
        }
        return inputs | {key: values.shape for key, values in self.constants().items()}

    @property
    def value_count(self) -> int:
        return sum(values[0].size for values in self.inputs.values()) + sum(
            one.size for one in self.constants().values()
        )

    def samples(self) -> list[Tensors]:
        """By the model's names, which are x0, x1 and so on."""
        return [{f"x{n}": value for n, value in enumerate(row)} for row in zip(*self.inputs.values(), strict=True)]

    def schedule(self) -> FixedSchedule:
        return FixedSchedule(dict(zip(self.calls, self.samples(), strict=False)), {})

    def with_calls(self: Self, kept: Sequence[int]) -> Self:
        rows = [*kept, *range(len(self.calls), len(self.samples()))]
        inputs = {key: [values[row] for row in rows] for key, values in self.inputs.items()}
        return replace(self, calls=tuple(self.calls[row] for row in kept), inputs=inputs)

    def own_weights(self) -> Tensors:
        """The constants that may still say something of the user's model."""
        return {
            key: values
            for key, values in self.constants().items()
            if key not in self.synthetic and (values.dtype.kind not in "iub" or values.size > MOST_SETTINGS)
        }

    def possible_weights(self) -> list[str]:
        """Returns the places, other than `own_weights`, from which a weight of the user's might be worked out."""
        places = list(filter(None, [self.hidden_weights()]))
        if self.data_operands() & (self.constants().keys() - self.synthetic - self.own_weights().keys()):
            places.append("its small integer constants")
        if self.inputs.keys() - self.synthetic - self.fed:
            places.append("its inputs, which the original model computed or looked up")
        return places

    def _sliced_inputs(self, windows: Windows) -> dict[str, list[np.ndarray]]:
        return {
            key: [one[windows[key]] for one in values] if key in windows else values
            for key, values in self.inputs.items()
        }


def data_operands(ops: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """Returns the tensors that some op computes with, given each op's name and operands."""
    found = set()
    for name, operands in ops:
        keys = list(operands)
        rows = (places for pattern, places in _SETTING_OPERANDS.items() if re.fullmatch(pattern, _plain(name)))
        settings = {place if place >= 0 else len(keys) + place for place in next(rows, ())}
        found |= {key for place, key in enumerate(keys) if place not in settings}
    return found


def has_trained_attributes(op_name: str) -> bool:
    """Says whether the op's attributes may come from training or from data, as the range of a fake quantizer does."""
    return bool(_TRAINED_ATTRIBUTES.fullmatch(_plain(op_name))) and "Vars" not in op_name


def _plain(op_name: str) -> str:
    return op_name.lower().replace("_", "")
