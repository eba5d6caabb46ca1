"""Learns from a TFLite model what its inputs are: ids of a table, masks, words of a vocabulary, or sizes.

It also finds the lengths and the numbers of calls at which the model starts to behave differently. All of that is read
from the graph, without running it, so it works for a model from any converter.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tflite_testing._core.tensors import is_integer, unpack_strings
from tflite_testing._inputs.ranges import Guess
from tflite_testing._tflite.dataflow import COMPARISONS, LOOKUP_OPS, SHAPE_OPS, Dataflow, Place, Read
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.macs import op_options

# The ops that pass values on unchanged, or clamped, each with the positions of the operands that they pass on.
_PASSING_OPS: dict[str, range] = {
    **dict.fromkeys(("BROADCAST_TO", "CAST", "DEQUANTIZE", "EXPAND_DIMS", "GATHER", "PAD", "PADV2"), range(1)),
    **dict.fromkeys(("QUANTIZE", "RELU", "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT_V", "SQUEEZE"), range(1)),
    **dict.fromkeys(("STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"), range(1)),
    **dict.fromkeys(("CONCATENATION", "MAXIMUM", "MINIMUM", "PACK"), range(1 << 20)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), range(1, 3)),
    "SPLIT": range(1, 2),
}
# A large value makes these ops run long, or take much memory.
_SIZED_BY_ANY_OPERAND = ("FILL", "POW", "RANGE", "SCATTER_ND", "SEGMENT_SUM", "SPARSE_TO_DENSE", "WHILE")
_SIZED_BY_LATER_OPERANDS = ("BROADCAST_TO", "ONE_HOT", "PAD", "PADV2", "RESIZE_", "TILE", "UNSORTED_SEGMENT_")
_MASK_FILL = 1000  # A mask is multiplied by a constant of at least this magnitude, to drown the scores that it hides.
_UNKNOWN_WORDS = 0.1  # This fraction of the words in a sample is not in the vocabulary.


@dataclass(frozen=True)
class InputUse:
    """What a model does with one input.

    `guess` says which values suit it, if the model shows that. `lookups` are the ops that it indexes, each with the
    number that is added to it first. `numbers` are the integer constants that it is compared or computed with. With
    `is_closed`, other values than the guessed ones are invalid, or could make the model run for very long.
    """

    guess: Guess | None = None
    lookups: tuple[tuple[Op, int], ...] = ()
    numbers: tuple[int, ...] = ()
    is_closed: bool = False


def learn_input(flow: Dataflow, place: Place, name: str) -> InputUse:
    """Returns what the model does with the input `name`, which is the tensor at `place`."""
    tensor = flow.model.tensor(*place)
    if tensor.is_quantized or tensor.dtype == "bool":
        return InputUse()
    if tensor.dtype == "string":
        return InputUse(_vocabulary(flow, flow.downstream([place])), is_closed=True)
    uses = list(_uses(flow, place))
    if words := _vocabulary(flow, [read for read, offset in uses if not offset]):
        return InputUse(words, is_closed=True)
    limits = [(read.op, offset, size) for read, offset in uses if (size := _index_limit(flow, read)) > max(offset, 0)]
    if limits:
        low, high = max(-offset for _, offset, _ in limits), min(size - 1 - offset for _, offset, size in limits)
        why = f"it indexes a table of {min(size for _, _, size in limits):,} rows"
        guess = Guess([min(max(low, 0), high)], [high], why, pattern="whole")
        return InputUse(guess, tuple((op, offset) for op, offset, _ in limits), is_closed=True)
    mask = Guess([0], [1], "the model uses it as a mask", pattern="mask")
    if _is_mask(flow, [read for read, _ in uses], is_integer(tensor.dtype), name):
        return InputUse(mask, is_closed=True)
    if not is_integer(tensor.dtype):
        return InputUse()
    reads = flow.downstream([place], lambda read: _gives_integers(flow, read.op))
    numbers = sorted({int(number) for read in reads if (number := flow.other_number(read)) and abs(number) < 2**31})
    # Such an input may also be a count, so a search may still try larger values.
    is_factor = any(_multiplies_floats(flow, read) for read, _ in uses)
    return InputUse(mask if is_factor else None, (), tuple(numbers), any(map(_is_size, reads)))


def learned_guesses(flow: Dataflow, key: str, names: Mapping[str, str]) -> dict[str, Guess]:
    """Returns the values that suit each input of the signature `key`, where the model shows them.

    `names` maps the names under which to return them to the model's own names.
    """
    entry = flow.model.entries[key]
    uses = {name: learn_input(flow, (entry.subgraph, entry.inputs[own]), name) for name, own in names.items()}
    return {name: use.guess for name, use in uses.items() if use.guess}


def length_hints(flow: Dataflow) -> list[int]:
    """Returns the lengths at which a model may change its behaviour: its tables of positions, and its thresholds."""
    lengths = set()
    for read in _reads_of_lengths(flow):
        op, name = read.op, read.op.code.name
        if name in (*COMPARISONS, "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM"):
            if (number := flow.other_number(read)) and 1 < number < 2**20:
                lengths |= {int(number), int(number) + 1, 2 * int(number) + 1}
        elif size := _index_limit(flow, read):
            lengths |= {size, size - 2}  # Some models count their positions from 2.
        elif is_table_slice(flow, op):
            lengths |= set(flow.operand(op, 0).stored_shape[:-1] or flow.operand(op, 0).stored_shape)
    return sorted(lengths)


def is_table_slice(flow: Dataflow, op: Op) -> bool:
    """Returns whether an op takes a varying part of a constant, as from a table of position embeddings."""
    is_slice = op.code.name in ("SLICE", "STRIDED_SLICE")
    return is_slice and flow.is_constant(op, 0) and None in flow.result(op).shape


def longest_period(flow: Dataflow) -> int:
    """Returns after how many calls a model's state has shown all that it does, as far as the graph tells, or 0.

    That is twice the largest number that its state is compared with, or the length of its longest buffer.
    """
    periods = [0]
    for read in flow.downstream(flow.results_of("READ_VARIABLE"), lambda read: read.op.code.name not in SHAPE_OPS):
        op, name = read.op, read.op.code.name
        if name in (*COMPARISONS, "FLOOR_MOD", "MINIMUM") and (number := flow.other_number(read)):
            periods.append(2 * int(number) + 2 if 0 < number < 2**20 and number == round(number) else 0)
        elif name == "CONCATENATION":
            axis = op_options(flow.model, op).axis
            sizes = [flow.operand(op, position).stored_shape[axis:][:1] for position in range(len(op.inputs))]
            periods.append(sum(map(sum, sizes)) // max(min(map(sum, sizes)), 1) + 2)
    return max(periods)


def _uses(flow: Dataflow, place: Place) -> Iterator[tuple[Read, int]]:
    """Yields the reads that compute with a tensor's values, each with the integer that was added on the way."""
    pending, seen = [(place, 0)], {place}
    while pending:
        place, offset = pending.pop(0)
        for read in flow.reads(place):
            op, name, added = read.op, read.op.code.name, 0
            if name in SHAPE_OPS or flow.callees(op):
                continue
            if name == "CAST" and flow.result(op).dtype == "bool":
                yield read, offset
                continue
            if read.position not in _PASSING_OPS.get(name, ()):
                yield read, offset
                number = flow.other_number(read) if name == "ADD" or (name, read.position) == ("SUB", 0) else None
                if number is None or not _gives_integers(flow, op):
                    continue
                added = int(number if name == "ADD" else -number)
            # A negative index is wrapped by adding the table's size and selecting. The direct way comes first.
            for result in sorted({(op.subgraph, index) for index in op.outputs} - seen):
                if not added or not _feeds_a_select(flow, result):
                    seen.add(result)
                    pending.append((result, offset + added))


def _feeds_a_select(flow: Dataflow, place: Place) -> bool:
    return all(read.op.code.name.startswith("SELECT") for read in flow.reads(place))


def _index_limit(flow: Dataflow, read: Read) -> int:
    """Returns how many values are valid for an operand that is an index, or 0 if it is none or the size varies."""
    op, name = read.op, read.op.code.name
    if name in LOOKUP_OPS and read.position == LOOKUP_OPS[name][1]:
        shape = flow.operand(op, LOOKUP_OPS[name][0]).shape
        if name == "GATHER_ND":
            return min((size or 0 for size in shape[: flow.operand(op, 1).stored_shape[-1]]), default=0)
        axis = getattr(op_options(flow.model, op), "axis", 0)
        return (shape[axis] or 0) if shape else 0
    if (name, read.position) == ("ONE_HOT", 0) and (depth := flow.constant(op, 1)) is not None:
        return int(depth.flat[0])
    if (name, read.position) == ("DYNAMIC_UPDATE_SLICE", 2):  # A position in a cache.
        sizes = zip(flow.operand(op, 0).stored_shape, flow.operand(op, 1).stored_shape, strict=False)
        return min((whole - part + 1 for whole, part in sizes if whole > part), default=0)
    return 0


def _is_mask(flow: Dataflow, reads: list[Read], is_integral: bool, name: str) -> bool:
    """Returns whether an input that is read in these ways can only be a mask of 0 and 1."""

    def is_scaled_to_fill(read: Read) -> bool:
        return read.op.code.name == "MUL" and abs(flow.other_number(read) or 0) >= _MASK_FILL

    def is_inverted(read: Read) -> bool:
        one = {"SUB": 1, "ADD": -1}.get(read.op.code.name)
        return one is not None and abs((flow.other_number(read) or 0) - one) < 0.02  # The constant may be quantized.

    def is_tested(read: Read) -> bool:
        return read.op.code.name == "CAST" or (read.op.code.name in COMPARISONS and flow.other_number(read) in (0, 1))

    later = (
        use for read in filter(is_inverted, reads) for use, _ in _uses(flow, (read.op.subgraph, read.op.outputs[0]))
    )
    if any(is_scaled_to_fill(read) or (is_integral and _multiplies_floats(flow, read)) for read in later):
        return True
    if "mask" in name.lower() and (is_integral or any(_multiplies_floats(flow, read) for read in reads)):
        return True
    return is_integral and bool(reads) and all(map(is_tested, reads))


def _multiplies_floats(flow: Dataflow, read: Read) -> bool:
    """Returns whether the op multiplies its operand by computed floats, as when it zeroes the padded positions."""
    op = read.op
    is_product = op.code.name in ("MUL", "BATCH_MATMUL") and not _gives_integers(flow, op)
    return is_product and op.inputs[0] != op.inputs[1] and not flow.is_constant(op, 1 - read.position)


def _gives_integers(flow: Dataflow, op: Op) -> bool:
    results = flow.model.tensors_of(op, op.outputs)
    return any(is_integer(tensor.dtype) and not tensor.is_quantized for tensor in results)


def _is_size(read: Read) -> bool:
    code = read.op.code
    is_later_operand = read.position > 0 and code.name.startswith(_SIZED_BY_LATER_OPERANDS)
    return bool(code.custom) or code.name in _SIZED_BY_ANY_OPERAND or is_later_operand


def _reads_of_lengths(flow: Dataflow) -> list[Read]:
    """Returns the reads of the integers that are computed from the shapes of tensors."""
    return flow.downstream(flow.results_of("SHAPE"), lambda read: _gives_integers(flow, read.op))


def _vocabulary(flow: Dataflow, reads: list[Read]) -> Guess | None:
    """Returns the keys of the hash tables in which these reads look up, plus a few keys that are in none."""
    tables = {_table_id(flow, read.op) for read in reads if (read.op.code.name, read.position) == ("HASHTABLE_FIND", 1)}
    keys = list(dict.fromkeys(key for table in sorted(tables) for key in table_keys(flow, table)))
    if not keys:
        return None
    count = max(round(_UNKNOWN_WORDS * len(keys)), 1)
    if isinstance(keys[0], bytes):
        words = [key.decode("latin-1") for key in keys if isinstance(key, bytes)]
        values: list[str | int] = [*words, *(f"unknown{number}" for number in range(count))]
    else:
        numbers = [int(key) for key in keys if not isinstance(key, bytes)]
        values = [*numbers, *[min(set(range(len(numbers) + 1)).difference(numbers))] * count]
    return Guess([0], [0], f"the model's vocabulary of {len(keys):,} entries", values=values)


def lookup_keys(flow: Dataflow, find: Op) -> list[bytes | int]:
    """Returns the keys of the hash table that a HASHTABLE_FIND op reads."""
    return table_keys(flow, _table_id(flow, find))


def table_keys(flow: Dataflow, table: int) -> list[bytes | int]:
    """Returns the constant keys that the model imports into the hash table with that id."""
    keys: list[bytes | int] = []
    for op in flow.model.all_ops():
        if op.code.name == "HASHTABLE_IMPORT" and _table_id(flow, op) == table and flow.is_constant(op, 1):
            tensor = flow.operand(op, 1)
            with contextlib.suppress(ValueError):
                stored = flow.model.data(tensor.buffer)
                keys += (
                    unpack_strings(stored.tobytes()) if tensor.dtype == "string" else stored.view(np.int64)
                ).tolist()
    return keys


def _table_id(flow: Dataflow, reader: Op) -> int:
    """Returns the id of the hash table that is an op's first operand, or -1 if another subgraph passed it in."""
    makers = (op for op in flow.model.ops(reader.subgraph) if op.code.name == "HASHTABLE")
    return next((op_options(flow.model, op).tableId for op in makers if op.outputs[0] == reader.inputs[0]), -1)
