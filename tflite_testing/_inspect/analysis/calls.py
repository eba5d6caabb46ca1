"""The ops that run other subgraphs."""

from tflite_testing._model.flatbuffer import Flatbuffer, Op, listed
from tflite_testing._model.macs import op_options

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
    called = []
    for name, value in vars(options).items() if options else ():
        if name.endswith("SubgraphIndices"):
            called += listed(value)
        elif name.endswith("SubgraphIndex") or name == "subgraph":
            called.append(value)
    return called if all(0 <= index < model.subgraph_count for index in called) else []
