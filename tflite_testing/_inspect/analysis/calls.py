"""The ops that run other subgraphs."""

from tflite_testing._tflite.cutting import subgraph_references
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, listed
from tflite_testing._tflite.macs import op_options

BRANCHING = ("IF", "STABLEHLO_CASE")  # The first input chooses one subgraph, which takes the others.
CALLING_ONCE = ("CALL", "CALL_ONCE", "STABLEHLO_COMPOSITE")
REPEATING = (
    "STABLEHLO_REDUCE",
    "STABLEHLO_REDUCE_WINDOW",
    "STABLEHLO_SCATTER",
    "STABLEHLO_SORT",
    "STABLEHLO_WHILE",
    "WHILE",
)
CALLING = frozenset((*BRANCHING, *CALLING_ONCE, *REPEATING))
MAX_DEPTH = 32  # Only a subgraph that calls itself goes deeper.


def called_subgraphs(model: Flatbuffer, op: Op) -> list[int]:
    """Empty if the op calls none, or names one that does not exist."""
    options = op_options(model, op) if op.code.builtin in CALLING else None
    called: list[int] = []
    for value in subgraph_references(options).values():
        called += [value] if isinstance(value, int) else listed(value)
    return called if all(0 <= index < model.subgraph_count for index in called) else []
