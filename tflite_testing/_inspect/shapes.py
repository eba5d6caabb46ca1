"""Works out which of a model's stored shapes are correct for a batch size of 1, and what the others depend on.

A file stores 1 for every dynamic dimension, so a reshape to [batch * steps, width] is stored as [1, width]. Running the
model reveals such a shape. No run can settle a shape that depends on input values or on another dynamic dimension.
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

Dependency = str | None
"""What a tensor's real shape depends on, as words that follow "its shape depends on". None if it is as stored."""
NEEDS_RUN = "sizes that only a run of its subgraph would show"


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
# For builtin ops outside these three groups, the integer inputs after the first are assumed to set the output shape.
_SIZED_BY_NO_VALUE = ELEMENTWISE | _names("CONCATENATION DYNAMIC_UPDATE_SLICE GATHER GATHER_ND PACK SELECT")
_SIZED_BY_FIRST = _names("CONV_3D_TRANSPOSE SPLIT TRANSPOSE_CONV")
# The next two list prefixes of op names.
_SIZED_BY_ALL = tuple(
    _names("BUILTIN_ CUSTOM DELEGATE FILL NON_MAX_ RANDOM_ RANGE READ_VARIABLE SKIP_GRAM STABLEHLO_ UNIQUE WHERE")
)
_UNPREDICTABLE = ("BUILTIN_", "CUSTOM", "HASHTABLE", "MULTINOMIAL", "RANDOM_", "STABLEHLO_", "VAR_HANDLE")


def called_subgraphs(model: Flatbuffer, op: Op) -> list[int]:
    """Returns the indices of the subgraphs that an op calls, or an empty list if any of them does not exist."""
    options = op_options(model, op) if op.code.builtin in CALLING else None
    called: list[int] = []
    for value in subgraph_references(options).values():
        called += [value] if isinstance(value, int) else listed(value)
    return called if all(0 <= index < model.subgraph_count for index in called) else []


def has_batch(tensor: Tensor) -> bool:
    """Returns whether a tensor has a dynamic batch dimension. A vector does not: its one axis may be a length."""
    return len(tensor.shape) > 1 and tensor.shape[0] is None


class ShapeDependencies:
    """Finds the `Dependency` of each tensor's shape, following calls into subgraphs."""

    def __init__(self, model: InspectedModel) -> None:
        self._model = model
        self.of_tensors = functools.cache(self._of_tensors)

    def of_signature_inputs(self, entry: EntryPoint) -> tuple[Dependency, ...]:
        """Returns the dependency of each input of a signature's subgraph, in order."""
        names = {index: name for name, index in entry.inputs.items()}

        def dependency(tensor: Tensor) -> Dependency:
            name = names.get(tensor.index, tensor.name)
            if not tensor.shape and not self._is_fixed(entry.subgraph, tensor):
                return f"the input {name}, whose rank is not stated"
            if None in tensor.shape[has_batch(tensor) :]:
                return f"a dynamic dimension of the input {name}, {tensor.spec().describe()}"
            return None

        return tuple(map(dependency, self._subgraph_tensors(entry.subgraph, "inputs")))

    def of_callee_inputs(self, op: Op, dependencies: dict[int, Dependency], called: int) -> tuple[Dependency, ...]:
        """Returns the dependency of each input of the subgraph `called` when `op` calls it, in order."""
        parameters = self._subgraph_tensors(called, "inputs")
        arguments = self._model.tensors_of(op, op.inputs[1:] if op.code.builtin in BRANCHING else op.inputs)
        if op.code.builtin not in (*BRANCHING, *CALLING_ONCE) or len(arguments) != len(parameters):
            return tuple(
                None if self._is_fixed(called, tensor) else f"what {op.label} passes on" for tensor in parameters
            )
        pairs = zip(arguments, parameters, strict=True)
        return tuple(_across_call(sent, dependencies.get(sent.index), received) for sent, received in pairs)

    def _of_tensors(self, subgraph: int, for_inputs: tuple[Dependency, ...], depth: int) -> dict[int, Dependency]:
        """Returns the dependencies of a subgraph's shapes by tensor index, given those of its inputs.

        `depth` is the number of nested calls that lead to the subgraph.
        """
        dependencies = {
            tensor.index: dependency
            for tensor, dependency in zip(self._subgraph_tensors(subgraph, "inputs"), for_inputs, strict=True)
        }
        # The tensors whose values may differ between two calls.
        varying = {*dependencies, *(tensor.index for tensor in self._model.tensors(subgraph) if tensor.is_variable)}
        for op in self._model.ops(subgraph):
            for position, index in enumerate(op.outputs):
                if index != -1 and not self._is_fixed(subgraph, self._model.tensor(subgraph, index)):
                    dependencies[index] = self._of_output(op, position, dependencies, varying, depth)
            if op.code.builtin in ("SHAPE", "RANK"):
                varies = any(dependencies.get(index) not in (None, NEEDS_RUN) for index in op.inputs)
            else:
                varies = op.code.builtin.startswith(_UNPREDICTABLE) or not varying.isdisjoint(op.inputs)
            if varies or called_subgraphs(self._model, op):
                varying.update(index for index in op.outputs if index != -1)
        return dependencies

    def _of_output(
        self, op: Op, position: int, dependencies: dict[int, Dependency], varying: set[int], depth: int
    ) -> Dependency:
        """Returns the dependency of the op's output at `position`."""
        inputs, output = self._model.tensors_of(op, op.inputs), self._model.tensor(op.subgraph, op.outputs[position])
        inherited = _worst([dependencies.get(tensor.index) for tensor in inputs])
        if inherited not in (None, NEEDS_RUN):
            return inherited
        by_values = f"the values that reach {op.label}"
        if called := called_subgraphs(self._model, op):
            if op.code.builtin not in (*BRANCHING, *CALLING_ONCE) or depth >= MAX_DEPTH:
                return by_values
            returned = _worst([self._of_callee_output(op, position, dependencies, callee, depth) for callee in called])
            return by_values if returned == NEEDS_RUN and op.code.builtin in BRANCHING else returned
        if any(tensor.index in varying for tensor in _sizing_inputs(op, inputs)):
            return by_values
        return None if inherited is None and _confirms_stored_shape(op, inputs, output) else NEEDS_RUN

    def _of_callee_output(
        self, op: Op, position: int, dependencies: dict[int, Dependency], called: int, depth: int
    ) -> Dependency:
        results = self._subgraph_tensors(called, "outputs")
        if position >= len(results):
            return f"what {op.label} returns"
        dependency = self.of_tensors(called, self.of_callee_inputs(op, dependencies, called), depth + 1).get(
            results[position].index
        )
        return _across_call(results[position], dependency, self._model.tensor(op.subgraph, op.outputs[position]))

    def _subgraph_tensors(self, subgraph: int, side: str) -> list[Tensor]:
        """Returns a subgraph's "inputs" or "outputs"."""
        indices = listed(getattr(self._model.tables.subgraphs[subgraph], side))
        return [self._model.tensor(subgraph, index) for index in indices]

    def _is_fixed(self, subgraph: int, tensor: Tensor) -> bool:
        """Returns whether a tensor's shape is static. Only `hasRank` tells a scalar from a tensor of unknown rank."""
        if not tensor.shape:
            return bool(self._model.tables.subgraphs[subgraph].tensors[tensor.index].hasRank)
        return None not in tensor.shape


def _worst(dependencies: Sequence[Dependency]) -> Dependency:
    """Returns the dependency that is hardest to resolve: None is the easiest, and NEEDS_RUN the next."""
    return max(dependencies, key=lambda dependency: (dependency is not None, dependency != NEEDS_RUN), default=None)


def _across_call(sent: Tensor, dependency: Dependency, received: Tensor) -> Dependency:
    """Returns the dependency of `received`, which gets the value of `sent` on entry to or return from a subgraph."""
    return dependency or (None if sent.stored_shape == received.stored_shape else NEEDS_RUN)


def _sizing_inputs(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """Returns the op's inputs whose values may determine the shapes of its outputs."""
    if op.code.name in _SIZED_BY_NO_VALUE:
        return []
    if op.code.builtin.startswith(_SIZED_BY_ALL):
        return inputs
    if op.code.builtin in _SIZED_BY_FIRST:
        return inputs[:1]
    return [tensor for tensor in inputs[1:] if tensor.dtype in ("int16", "int32", "int64") and not tensor.is_quantized]


def _confirms_stored_shape(op: Op, inputs: list[Tensor], output: Tensor) -> bool:
    """Returns whether the output's stored shape must be correct, given that the inputs' shapes are.

    This lets common models be counted without a run.
    """
    if not inputs or output.shape.count(None) != 1:
        return False
    name, first = op.code.name, inputs[0]
    if name in ELEMENTWISE:
        axes = itertools.zip_longest(*(tensor.stored_shape[::-1] for tensor in inputs), fillvalue=1)
        return tuple(map(max, axes)) == output.stored_shape[::-1]
    if name in _KEEPING_BATCH:
        return first.shape.count(None) == 1 and has_batch(first) and has_batch(output)
    if name == "FULLY_CONNECTED":
        return first.stored_size * output.stored_shape[-1] == output.stored_size * _width(inputs[1:2])
    if name == "CONCATENATION":
        return sum(tensor.stored_size for tensor in inputs) == output.stored_size
    return name in _KEEPING_VALUES and first.stored_size == output.stored_size


def _width(weights: list[Tensor]) -> int:
    """Returns the last dimension of the first tensor that has a static shape, or 0 if there is none."""
    return next((tensor.stored_shape[-1] for tensor in weights if tensor.shape and None not in tensor.shape), 0)
