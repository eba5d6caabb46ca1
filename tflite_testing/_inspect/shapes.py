"""Says which stored shapes are true for a batch of one, which a run would show, and which nothing can tell.

A file stores 1 for every dynamic dimension, so a reshape to [batch * steps, width] is stored as [1, width].
"""

import functools
import itertools
from collections.abc import Sequence

from tflite_testing._inspect.model import InspectedModel
from tflite_testing._tflite.cutting import subgraph_references
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op, Tensor, listed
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

Doubt = str | None
"""None if the stored shape is true. Else it ends the sentence "Its shape depends on"."""
A_RUN = "sizes that only a run of its subgraph would show"


def called_subgraphs(model: Flatbuffer, op: Op) -> list[int]:
    """Empty if the op calls none, or names one that does not exist."""
    options = op_options(model, op) if op.code.builtin in CALLING else None
    called: list[int] = []
    for value in subgraph_references(options).values():
        called += [value] if isinstance(value, int) else listed(value)
    return called if all(0 <= index < model.subgraph_count for index in called) else []


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    "ABS ADD ADD_N ATAN2 CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FAKE_QUANT FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER "
    "GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT "
    "LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW PRELU QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 "
    "ROUND RSQRT SELECT_V2 SIGN SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE SUB TANH "
    "FlexAcos FlexAcosh FlexAsin FlexAsinh FlexAtan FlexAtanh FlexCosh FlexDigamma FlexErf FlexErfc FlexExpm1 "
    "FlexIsFinite FlexIsInf FlexIsNan FlexLgamma FlexLog1p FlexSelu FlexSinh FlexSoftplus FlexSoftsign FlexTan"
)
_KEEPING_BATCH = _names(
    "AVERAGE_POOL_2D CONV_2D CONV_3D DEPTHWISE_CONV_2D MAX_POOL_2D MEAN RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
)
_KEEPING_VALUES = _names("EXPAND_DIMS RESHAPE SQUEEZE TRANSPOSE")
# Any other builtin op is taken to be sized by the values of its integer inputs after the first, such as a new shape.
_SIZED_BY_NO_VALUE = ELEMENTWISE | _names("CONCATENATION DYNAMIC_UPDATE_SLICE GATHER GATHER_ND PACK SELECT")
_SIZED_BY_FIRST = _names("CONV_3D_TRANSPOSE SPLIT TRANSPOSE_CONV")
# These two hold the starts of names.
_SIZED_BY_ALL = tuple(
    _names("BUILTIN_ CUSTOM DELEGATE FILL NON_MAX_ RANDOM_ RANGE READ_VARIABLE SKIP_GRAM STABLEHLO_ UNIQUE WHERE")
)
_UNPREDICTABLE = ("BUILTIN_", "CUSTOM", "HASHTABLE", "MULTINOMIAL", "RANDOM_", "STABLEHLO_", "VAR_HANDLE")


def has_batch(tensor: Tensor) -> bool:
    """The only axis of a vector is as likely to be its length."""
    return len(tensor.shape) > 1 and tensor.shape[0] is None


class ShapeDoubts:
    """`fed` is the doubt about each input of a subgraph, in order, and `depth` is how many calls lead to it."""

    def __init__(self, model: InspectedModel) -> None:
        self._model = model
        self.within = functools.cache(self._within)

    def fed_by_caller(self, entry: EntryPoint) -> tuple[Doubt, ...]:
        names = {index: name for name, index in entry.inputs.items()}

        def doubt(tensor: Tensor) -> Doubt:
            name = names.get(tensor.index, tensor.name)
            if not tensor.shape and not self._is_fixed(entry.subgraph, tensor):
                return f"the input {name}, whose rank is not stated"
            if None in tensor.shape[has_batch(tensor) :]:
                return f"a dynamic dimension of the input {name}, {tensor.spec().describe()}"
            return None

        return tuple(map(doubt, self._edge(entry.subgraph, "inputs")))

    def fed_by(self, op: Op, doubts: dict[int, Doubt], called: int) -> tuple[Doubt, ...]:
        inner = self._edge(called, "inputs")
        given = self._model.tensors_of(op, op.inputs[op.code.builtin in BRANCHING :])
        if op.code.builtin not in (*BRANCHING, *CALLING_ONCE) or len(given) != len(inner):
            return tuple(None if self._is_fixed(called, one) else f"what {op.label} passes on" for one in inner)
        return tuple(_passed(one, doubts.get(one.index), other) for one, other in zip(given, inner, strict=True))

    def _within(self, subgraph: int, fed: tuple[Doubt, ...], depth: int) -> dict[int, Doubt]:
        """By tensor."""
        doubts = {one.index: doubt for one, doubt in zip(self._edge(subgraph, "inputs"), fed, strict=True)}
        # The tensors whose values may differ between two calls.
        varying = {*doubts, *(one.index for one in self._model.tensors(subgraph) if one.is_variable)}
        for op in self._model.ops(subgraph):
            for place, index in enumerate(op.outputs):
                if index != -1 and not self._is_fixed(subgraph, self._model.tensor(subgraph, index)):
                    doubts[index] = self._doubt(op, place, doubts, varying, depth)
            if op.code.builtin in ("SHAPE", "RANK"):
                varies = any(doubts.get(index) not in (None, A_RUN) for index in op.inputs)
            else:
                varies = op.code.builtin.startswith(_UNPREDICTABLE) or not varying.isdisjoint(op.inputs)
            if varies or called_subgraphs(self._model, op):
                varying.update(index for index in op.outputs if index != -1)
        return doubts

    def _doubt(self, op: Op, place: int, doubts: dict[int, Doubt], varying: set[int], depth: int) -> Doubt:
        inputs, output = self._model.tensors_of(op, op.inputs), self._model.tensor(op.subgraph, op.outputs[place])
        inherited = _worst([doubts.get(one.index) for one in inputs])
        if inherited not in (None, A_RUN):
            return inherited
        by_values = f"the values that reach {op.label}"
        if called := called_subgraphs(self._model, op):
            if op.code.builtin not in (*BRANCHING, *CALLING_ONCE) or depth >= MAX_DEPTH:
                return by_values
            returned = _worst([self._returned(op, place, doubts, one, depth) for one in called])
            return by_values if returned == A_RUN and op.code.builtin in BRANCHING else returned
        if any(one.index in varying for one in _sizing_inputs(op, inputs)):
            return by_values
        return None if inherited is None and _bears_out(op, inputs, output) else A_RUN

    def _returned(self, op: Op, place: int, doubts: dict[int, Doubt], called: int, depth: int) -> Doubt:
        results = self._edge(called, "outputs")
        if place >= len(results):
            return f"what {op.label} returns"
        doubt = self.within(called, self.fed_by(op, doubts, called), depth + 1).get(results[place].index)
        return _passed(results[place], doubt, self._model.tensor(op.subgraph, op.outputs[place]))

    def _edge(self, subgraph: int, side: str) -> list[Tensor]:
        indices = listed(getattr(self._model.tables.subgraphs[subgraph], side))
        return [self._model.tensor(subgraph, index) for index in indices]

    def _is_fixed(self, subgraph: int, tensor: Tensor) -> bool:
        """An unknown rank is stored as a scalar is, but for a mark."""
        if not tensor.shape:
            return bool(self._model.tables.subgraphs[subgraph].tensors[tensor.index].hasRank)
        return None not in tensor.shape


def _worst(doubts: Sequence[Doubt]) -> Doubt:
    return max(doubts, key=lambda doubt: (doubt is not None, doubt != A_RUN), default=None)


def _passed(given: Tensor, doubt: Doubt, taken: Tensor) -> Doubt:
    return doubt or (None if given.stored_shape == taken.stored_shape else A_RUN)


def _sizing_inputs(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Those whose values may decide the shape of its outputs."""
    if op.code.name in _SIZED_BY_NO_VALUE:
        return []
    if op.code.builtin.startswith(_SIZED_BY_ALL):
        return inputs
    if op.code.builtin in _SIZED_BY_FIRST:
        return inputs[:1]
    return [one for one in inputs[1:] if one.dtype in ("int16", "int32", "int64") and not one.is_quantized]


def _bears_out(op: Op, inputs: list[Tensor], output: Tensor) -> bool:
    """Whether true shapes of its inputs prove the stored one of its output. That spares common models a run."""
    if not inputs or output.shape.count(None) != 1:
        return False
    name, first = op.code.name, inputs[0]
    if name in ELEMENTWISE:
        axes = itertools.zip_longest(*(one.stored_shape[::-1] for one in inputs), fillvalue=1)
        return tuple(map(max, axes)) == output.stored_shape[::-1]
    if name in _KEEPING_BATCH:
        return first.shape.count(None) == 1 and has_batch(first) and has_batch(output)
    if name == "FULLY_CONNECTED":
        return first.stored_size * output.stored_shape[-1] == output.stored_size * _width(inputs[1:2])
    if name == "CONCATENATION":
        return sum(one.stored_size for one in inputs) == output.stored_size
    return name in _KEEPING_VALUES and first.stored_size == output.stored_size


def _width(weights: list[Tensor]) -> int:
    return next((one.stored_shape[-1] for one in weights if one.shape and None not in one.shape), 0)
