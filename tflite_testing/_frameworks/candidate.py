"""The interface of a shrink candidate: a failing model with its samples, which `shrink` makes smaller."""

import abc
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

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
Part = TypeVar("Part", bound="SourceCandidate[Any]")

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

    def resized(self, old: int, new: int) -> "ShrinkCandidate | None":
        """Returns a copy with a new size in each setting that has the old, such as a reshape's, or None if none has."""
        resized = {
            key: np.where(values == old, new, values).astype(values.dtype)
            for key, values in self.constants().items()
            if values.dtype.kind == "i" and values.size <= MAX_SETTING_SIZE and old in values
        }
        return self.with_constants(resized) if resized else None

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


class SourceNode(Protocol):
    """One op of a source, with the keys of its operands and of its used outputs.

    An op without results writes to its first operand, which is a constant that keeps its value between calls.
    """

    @property
    def op(self) -> str: ...

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def results(self) -> tuple[str, ...]: ...


Node = TypeVar("Node", bound=SourceNode)


@dataclass(frozen=True)
class SourceCandidate(ShrinkCandidate, Generic[Node]):
    """A shrink candidate made of a source's ops, which is converted for each try.

    Attributes:
      nodes: The ops, in execution order.
      values: The constants.
      outputs: The keys of the outputs.
      open_axes: The dynamic axes of each input.
      varying: The keys of the tensors that depend on the inputs' values, not only on their shapes.
    """

    nodes: tuple[Node, ...]
    values: Tensors
    outputs: tuple[str, ...]
    open_axes: dict[str, tuple[int, ...]]
    varying: frozenset[str]

    @property
    def op_count(self) -> int:
        return len(self.nodes)

    def with_only_ops(self: Part, ops: Collection[int], worker: Worker) -> Part | None:
        nodes = [self.nodes[index] for index in sorted(ops)]
        read = {key for node in nodes for key in node.inputs}
        computed = [key for node in nodes for key in node.results]
        outputs = [key for key in computed if key in self.outputs or (key not in read and key in self.varying)]
        smaller = replace(self, nodes=tuple(nodes), outputs=tuple(outputs)).pruned()
        still_read = {key for node in smaller.nodes for key in node.inputs}
        still_computed = {key for node in smaller.nodes for key in node.results}
        if missing := sorted(still_read.difference(still_computed, self.inputs, self.values)):
            found = self.evaluated(missing, worker)
            if found is None:
                return None
            inputs, constants, open_axes = {}, {}, {}
            for key in missing:
                values, dynamic_axes = found[key]
                if key in self.varying:
                    inputs[key], open_axes[key] = values, dynamic_axes
                else:
                    constants[key] = values[len(self.calls) - 1]
            smaller = replace(
                smaller,
                inputs=smaller.inputs | inputs,
                values=smaller.values | constants,
                open_axes=self.open_axes | open_axes,
            )
        return smaller if smaller.inputs and outputs else None

    @abc.abstractmethod
    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        """Computes the tensors `keys` on every sample, or returns None if the framework rejects the model."""

    def pruned(self: Part) -> Part:
        """Returns a copy without the nodes, inputs and constants that the outputs do not need."""
        wanted, size = set(self.outputs), -1
        while size < (size := len(wanted)):  # A write that is needed may need more ops before it.
            nodes = []
            for node in reversed(self.nodes):
                if wanted.intersection(node.results or node.inputs[:1]):
                    wanted.update(node.inputs)
                    nodes.append(node)
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            inputs={key: values for key, values in self.inputs.items() if key in wanted},
            values={key: values for key, values in self.values.items() if key in wanted},
        )

    def constants(self) -> Tensors:
        return self.values

    def with_constants(self, values: Tensors) -> ShrinkCandidate:
        return replace(self, values=self.values | values)

    def sliced(self, windows: Windows) -> ShrinkCandidate:
        values = {key: self.values[key][window] for key, window in windows.items() if key in self.values}
        return replace(self, inputs=self._sliced_inputs(windows), values=self.values | values)

    def simpler(self) -> Sequence[ShrinkCandidate]:
        single_outputs = [replace(self, outputs=(key,)).pruned() for key in self.outputs if len(self.outputs) > 1]
        candidates = [candidate for candidate in single_outputs if candidate.inputs]
        is_dynamic = any(self.open_axes.get(key) for key in self.inputs)
        if is_dynamic and self.shapes().keys() >= self.inputs.keys():  # Each input has one shape in all samples.
            candidates.append(replace(self, open_axes={}))
        return candidates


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
