"""A delegate that takes no op. It opens every subgraph to us, where Python's interface shows the first alone."""

import ctypes

from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.subgraph import Subgraph


class Observer:
    """Apply it after the Flex delegate, and before the one whose ops are to be counted."""

    def __init__(self) -> None:
        self._subgraphs: dict[int, Subgraph] = {}
        self._plans_before: dict[int, list[int]] = {}
        self._struct = c_api.new_delegate(self._prepare)

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _prepare(self, context: int, delegate: int) -> int:
        subgraph = self._subgraphs[context] = Subgraph(context)
        self._plans_before[context] = subgraph.plan()
        return c_api.OK

    @property
    def subgraphs(self) -> list[Subgraph]:
        return list(self._subgraphs.values())

    def delegated_ops(self, op_counts: list[int]) -> set[tuple[int, int]]:
        """(Subgraph, index) of the model's own ops that have left the plans. `op_counts` has each subgraph's total."""
        return {
            (number, node)
            for number, subgraph in enumerate(self.subgraphs)
            for node in set(self._plans_before[subgraph.address]).difference(subgraph.plan())
            if node < op_counts[number]
        }
