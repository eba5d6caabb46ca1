"""What `fuzz` needs of a random graph of any framework, besides that it can be shrunk."""

import abc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import Tensors, TensorSpec
from tflite_testing._frameworks.candidate import SourceCandidate

Self = TypeVar("Self", bound="RandomCandidate")


class RandomCandidate(SourceCandidate[Any]):
    """A generated graph, with its constants and its samples."""

    @abc.abstractmethod
    def listing(self) -> Iterator[str]:
        """Yields the graph as readable code, with one line for each input and each op."""

    @property
    def is_dynamic(self) -> bool:
        return any(self.open_axes.get(key) for key in self.inputs)

    def identity(self) -> Hashable:
        """Returns a hashable value that is equal for graphs with the same nodes, constants and samples."""
        arrays = [*self.values.values(), *(array for values in self.inputs.values() for array in values)]
        return self.nodes, self.outputs, self.is_dynamic, tuple((array.shape, array.tobytes()) for array in arrays)

    def input_specs(self) -> dict[str, TensorSpec]:
        """Returns the dtype and shape of each input, under the names x0, x1 and so on."""
        specs = {}
        for number, (key, (first, *_)) in enumerate(self.inputs.items()):
            shape = tuple(
                None if axis in self.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)
            )
            specs[f"x{number}"] = TensorSpec(f"x{number}", first.dtype.name, shape)
        return specs

    def at_fixed_shapes(self: Self) -> Self:
        """Returns a copy with static input shapes, which keeps only the samples that have the first one's shapes."""
        return replace(self.with_calls(self._rows_like_the_first()), open_axes={})

    def with_calibration(self: Self) -> Self:
        """Returns a copy that also uses its samples for calibration, if they have the first sample's shapes."""
        rows = self._rows_like_the_first()
        inputs = {key: [*values, *(values[row] for row in rows)] for key, values in self.inputs.items()}
        return replace(self, inputs=inputs)

    def _rows_like_the_first(self) -> list[int]:
        rows = range(len(self.calls))
        return [row for row in rows if all(values[row].shape == values[0].shape for values in self.inputs.values())]


@dataclass(frozen=True)
class PreparedGraph:
    """A random graph that is ready to test, with its framework's outputs for each call, and its float conversion.

    `model` is the error if the conversion failed, and None if the graph needs Flex ops. `graph_def` is TensorFlow's.
    """

    answers: dict[Call, Tensors]
    model: bytes | ConversionFailed | None
    graph_def: bytes | None = None
