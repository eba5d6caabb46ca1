"""Grows one random graph from a seed and its number. This runs in a worker."""

import functools

import numpy as np

from tflite_testing._frameworks.tensorflow.random_graphs.builder import Operand, Size
from tflite_testing._frameworks.tensorflow.random_graphs.drawing import Draw
from tflite_testing._frameworks.tensorflow.random_graphs.drawn_graph import DrawnGraph
from tflite_testing._frameworks.tensorflow.random_graphs.op_table import FUSES_WITH, KINDS, SHARES, Kind
from tflite_testing._frameworks.tensorflow.random_graphs.replay import Unfit

_FEWEST_OPS, _MOST_OPS, _MOST_TRIES = 3, 9, 40
_FUSING, _DYNAMIC, _BRANCHING, _INNER_OUTPUT = 0.6, 0.2, 0.15, 0.15
_DULL = 0.03  # A result that is empty, or the same in every sample, hides the faults before it.
_FAMILIES = [family for family, share in SHARES.items() for _ in range(share)]


def draw_graph(seed: int, number: int) -> DrawnGraph | None:
    """None if TensorFlow has rejected every op."""
    g = Draw(f"{seed}/{number}")
    tip, family, results = _first_input(g), "", list[Operand]()
    wanted, count = g.random.randint(_FEWEST_OPS, _MOST_OPS), 0
    for _ in range(_MOST_TRIES):
        x = g.pick(*g.tensors) if g.chance(_BRANCHING) else tip
        fused = family and x is tip and g.chance(_FUSING)
        nodes, tensors = len(g.nodes), list(g.tensors)
        try:
            kinds = _kinds(g.pick(*FUSES_WITH[family] if fused else _FAMILIES), x.dtype.kind, x.rank)
            kind = g.pick(*kinds)
            made = _added(g, kind, x)
        except Unfit:
            g.tensors = tensors
            continue
        tip, family, count = g.pick(*made), kind.family, count + len(g.nodes) - nodes
        g.tensors += made
        results += made
        if count >= wanted:
            break
    read = {key for node in g.graph(results).nodes for key in node.inputs}
    outputs = [one for one in results if one.key not in read or g.chance(_INNER_OUTPUT / len(results))]
    return g.graph(outputs) if outputs else None


@functools.cache
def _kinds(family: str, dtype: str, rank: int) -> list[Kind]:
    return [kind for kind in KINDS if kind.family == family and dtype in kind.types and rank in kind.ranks]


def _first_input(g: Draw) -> Operand:
    shape: list[Size] = [g.size() for _ in range(g.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5))]
    if len(shape) >= 4:
        shape[0] = g.pick(1, 1, 2)
    elif shape:
        shape[-1] = g.width()
    if shape and g.chance(_DYNAMIC):
        usual, other = g.shuffled([1, 2, 3, 4])[:2]
        shape[g.pick(0, 0, g.axis(len(shape)))] = (usual, usual, other, usual)
    return g.fed(shape, g.pick(*[np.float32] * 16, np.int32, np.int32, np.int64, np.bool_))


def _added(g: Draw, kind: Kind, x: Operand) -> list[Operand]:
    made = kind.add(g, kind.name, x)
    made = made if isinstance(made, list) else [made]
    if not all(one.varies and len({array.ndim for array in one.arrays}) == 1 for one in made):
        raise Unfit("It does not follow the inputs, or its rank does.")
    if not made or (any(map(_is_dull, made)) and not g.chance(_DULL)):
        raise Unfit("It shows nothing.")
    return made


def _is_dull(value: Operand) -> bool:
    return not all(one.size for one in value.arrays) or len({one.tobytes() for one in value.arrays}) == 1
