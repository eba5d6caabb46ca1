"""Learns from a TFLite model what its inputs are: ids of a table, masks, words of a vocabulary, or sizes.

It also finds the lengths and the numbers of calls at which the model starts to behave differently. All of that is read
from the graph, without running it, so it works for a model from any converter.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tflite_testing._core.runner import SpecialValues
from tflite_testing._core.tensors import is_integer, unpack_strings
from tflite_testing._inputs.boundaries import boundaries_of, exact_values_of, thresholds_of
from tflite_testing._inputs.ranges import FLOAT_RANGE, INTEGER_RANGE, Guess
from tflite_testing._tflite.dataflow import (
    COMPARISONS,
    EQUALITIES,
    LOOKUP_OPS,
    PASSING_OPS,
    SHAPE_OPS,
    Dataflow,
    Place,
    Read,
)
from tflite_testing._tflite.flatbuffer import Op
from tflite_testing._tflite.macs import op_options

# A large value makes these ops run long, or take much memory.
_SIZED_BY_ANY_OPERAND = ("FILL", "POW", "RANGE", "SCATTER_ND", "SEGMENT_SUM", "SPARSE_TO_DENSE", "WHILE")
_SIZED_BY_LATER_OPERANDS = ("BROADCAST_TO", "ONE_HOT", "PAD", "PADV2", "RESIZE_", "TILE", "UNSORTED_SEGMENT_")
_MASK_FILL = 1000  # A mask is multiplied by a constant of at least this magnitude, to drown the scores that it hides.
_MAX_FLOAT_BOUNDARY = 1e6  # A larger constant stands for infinity.
_MAX_SIZE_BOUNDARY = 1100  # A larger size may take too long.
_MIN_WINDOW = 32  # Every search has inputs that are longer than a shorter one.
_MAX_FILTER_SIZE = 1 << 20
_KEYS, _VALUES = 1, 2  # The operands of HASHTABLE_IMPORT.
_UNKNOWN_WORDS = 0.1  # This fraction of the words in a sample is not in the vocabulary.


class Use(NamedTuple):
    """A read that computes with an input's values, after the integer `offset` was added to them.

    `columns` are the elements of the input's last axis that get there, or None for all of them.
    """

    read: Read
    offset: int = 0
    columns: tuple[int, ...] | None = None


@dataclass(frozen=True)
class InputUse:
    """What a model does with one input.

    `guess` says which values suit it, if the model shows that. `lookups` are the ops that it indexes. `numbers` are the
    integer constants that it is compared or computed with, and `boundaries` its values at which the model changes its
    behaviour. With `is_closed`, other values than the guessed ones may be invalid, or make the model run for very long.
    `exact_values` are the boundaries of a float input that it can equal without any round-off.
    """

    guess: Guess | None = None
    lookups: Mapping[Op, Use] = field(default_factory=dict)
    numbers: tuple[int, ...] = ()
    boundaries: tuple[float, ...] = ()
    is_closed: bool = False
    exact_values: tuple[float, ...] = ()


def learn_input(flow: Dataflow, place: Place, name: str) -> InputUse:
    """Returns what the model does with the input `name`, which is the tensor at `place`."""
    tensor = flow.model.tensor(*place)
    if tensor.is_quantized or tensor.dtype == "bool":
        return InputUse()
    if tensor.dtype == "string":
        return InputUse(_vocabulary(flow, flow.downstream([place])), is_closed=True)
    uses, is_integral = list(_uses(flow, place)), is_integer(tensor.dtype)
    if words := _vocabulary(flow, [use.read for use in uses if not use.offset]):
        return InputUse(words, is_closed=True)

    def keeps_integers(read: Read) -> bool:
        return read.op.code.name not in SHAPE_OPS and _gives_integers(flow, read.op)

    reads = flow.downstream([place], keeps_integers) if is_integral else []
    is_size = any(map(_is_size, reads))
    largest = _MAX_SIZE_BOUNDARY if is_size else 2**31 - 2 if is_integral else _MAX_FLOAT_BOUNDARY
    boundaries = boundaries_of(flow, place, largest)
    if lookups := {use.read.op: use for use in uses if _index_limit(flow, use.read) > max(use.offset, 0)}:
        return InputUse(_valid_ids(flow, place, list(lookups.values())), lookups, (), boundaries, is_closed=True)
    mask = Guess([0], [1], "the model uses it as a mask", pattern="mask")
    if _is_mask(flow, [use.read for use in uses], is_integral, name):
        return InputUse(mask, is_closed=True)
    numbers = sorted({int(number) for read in reads if (number := flow.other_number(read)) and abs(number) < 2**31})
    # Such an input may also be a count, so a search may still try larger values.
    is_factor = is_integral and any(_multiplies_floats(flow, use.read) for use in uses)
    exact = () if is_integral else exact_values_of(flow, place, _MAX_FLOAT_BOUNDARY)
    return InputUse(mask if is_factor else None, {}, tuple(numbers), boundaries, is_size, exact)


def filters_of(flow: Dataflow, place: Place) -> np.ndarray | None:
    """Returns the weights of the first dense layer that reads an input's last axis: the patterns that it looks for."""
    width = flow.model.tensor(*place).shape[-1:]
    for op, position in (use.read for use in _uses(flow, place)):
        if (op.code.name, position) == ("FULLY_CONNECTED", 0) and (weights := flow.operand(op, 1)).shape[1:] == width:
            return flow.constant(op, 1) if weights.stored_size <= _MAX_FILTER_SIZE else None
    return None


def _valid_ids(flow: Dataflow, place: Place, lookups: list[Use]) -> Guess:
    """Returns the ids that fit every table that an input indexes, by column if its columns differ in that."""
    tensor, sizes = flow.model.tensor(*place), [_index_limit(flow, use.read) for use in lookups]
    count = tensor.stored_shape[-1] if any(use.columns for use in lookups) else 1
    low, high = np.zeros(count), np.full(count, np.inf)
    for use, size in zip(lookups, sizes, strict=True):
        columns = list(use.columns or range(count))
        low[columns] = np.maximum(low[columns], -use.offset)
        high[columns] = np.minimum(high[columns], size - 1 - use.offset)
    if count == 1 and low[0] > high[0]:  # Each table serves another range of ids, as in an adaptive embedding.
        ends = [end - use.offset for use, size in zip(lookups, sizes, strict=True) for end in (0, size - 1)]
        low[0], high[0], sizes = min(ends), max(ends), [max(ends) - min(ends) + 1]
    is_id, pattern = np.isfinite(high), "whole"
    if not is_id.all() and not is_integer(tensor.dtype):  # The model cuts off the fractions of the ids.
        high, pattern = high + 0.99, ""
    default = INTEGER_RANGE if pattern else FLOAT_RANGE
    low, high = np.where(is_id, np.minimum(low, high), default[0]), np.where(is_id, high, default[1])
    if np.ptp(low) or np.ptp(high):
        return Guess(low.tolist(), high.tolist(), "some of its columns index tables", pattern=pattern)
    return Guess(low[:1].tolist(), high[:1].tolist(), f"it indexes a table of {min(sizes):,} rows", pattern=pattern)


def learned_guesses(flow: Dataflow, key: str, names: Mapping[str, str]) -> dict[str, Guess]:
    """Returns the values that suit each input of the signature `key`, where the model shows them.

    `names` maps the names under which to return them to the model's own names.
    """
    entry = flow.model.entries[key]
    uses = {name: learn_input(flow, (entry.subgraph, entry.inputs[own]), name) for name, own in names.items()}
    return {name: use.guess for name, use in uses.items() if use.guess}


def length_hints(flow: Dataflow, thresholds: Iterable[float] = ()) -> list[int]:
    """Returns the lengths at which a model may change its behaviour: its tables of positions, windows and thresholds.

    A length may also be compared with any of the given `thresholds`.
    """
    lengths, numbers = set(), list(thresholds)
    for read in _reads_of_lengths(flow):
        op, name = read.op, read.op.code.name
        if name in (*COMPARISONS, "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM"):
            numbers.append(flow.other_number(read) or 0)
        elif size := _index_limit(flow, read):
            lengths |= {size, size - 2}  # Some models count their positions from 2.
        elif is_table_slice(flow, op):
            lengths |= set(flow.operand(op, 0).stored_shape[:-1] or flow.operand(op, 0).stored_shape)
    for number in (int(number) for number in numbers if 1 < number < 2**20):
        lengths |= {number - 1, number, number + 1, 2 * number + 1}
    return sorted(lengths | {2 * window + 1 for window in _windows(flow) if _MIN_WINDOW <= window < 2**20})


def has_costly_lengths(flow: Dataflow) -> bool:
    """Returns whether a long input may cost far more than its size suggests, as in attention or in a loop."""
    model = flow.model
    inputs = (
        model.tensor(entry.subgraph, index) for entry in model.entries.values() for index in entry.inputs.values()
    )
    dynamic_axes = max((tensor.shape.count(None) for tensor in inputs), default=0)
    is_quadratic = any(
        not tensor.has_rank or tensor.shape.count(None) > dynamic_axes or tensor.shape[1:].count(None) > 1
        for tensor in model.all_tensors()
    )
    return is_quadratic or any(flow.callees(op) or op.code.custom for op in model.all_ops())


def _windows(flow: Dataflow) -> Iterator[int]:
    """Yields the constant bounds and paddings of the ops that slice or pad a tensor of varying length."""
    for op in flow.model.all_ops():
        if op.code.name in ("PAD", "PADV2", "SLICE", "STRIDED_SLICE") and None in (shape := flow.operand(op, 0).shape):
            for values in (flow.constant(op, position) for position in range(1, len(op.inputs))):
                if values is not None and values.dtype.kind == "i" and values.shape[:1] == (len(shape),):
                    yield from np.abs(values[[size is None for size in shape]]).ravel().tolist()


def is_table_slice(flow: Dataflow, op: Op) -> bool:
    """Returns whether an op takes a varying part of a constant, as from a table of position embeddings."""
    is_slice = op.code.name in ("SLICE", "STRIDED_SLICE")
    return is_slice and flow.is_constant(op, 0) and None in flow.result(op).shape


def longest_period(flow: Dataflow, thresholds: Iterable[float] = ()) -> int:
    """Returns after how many calls a model's state has shown all that it does, as far as the graph tells, or 0.

    That is twice the largest number that its state is compared with, or the length of its longest buffer. The state
    may also be compared with any of the `thresholds`.
    """
    periods, numbers = [0], list(thresholds)
    for read in flow.downstream(flow.results_of("READ_VARIABLE"), lambda read: read.op.code.name not in SHAPE_OPS):
        op, name = read.op, read.op.code.name
        if name in (*COMPARISONS, "FLOOR_MOD", "MINIMUM") and (number := flow.other_number(read)):
            numbers.append(number)
        elif name == "CONCATENATION":
            axis = op_options(flow.model, op).axis
            sizes = [flow.operand(op, position).stored_shape[axis:][:1] for position in range(len(op.inputs))]
            periods.append(sum(map(sum, sizes)) // max(min(map(sum, sizes)), 1) + 2)
    return max(periods + [2 * int(number) + 2 for number in numbers if 0 < number < 2**20 and number == round(number)])


def _uses(flow: Dataflow, place: Place) -> Iterator[Use]:
    """Yields the reads that compute with a tensor's values."""
    # Each tensor comes with its offset, its columns, and whether its own last axis still consists of those columns.
    pending: list[tuple[Place, int, tuple[int, ...] | None, bool]] = [(place, 0, None, True)]
    seen = {place}
    while pending:
        place, offset, columns, is_aligned = pending.pop(0)
        for read in flow.reads(place):
            op, name, added = read.op, read.op.code.name, 0
            if name in SHAPE_OPS or flow.callees(op):
                continue
            if name == "CAST" and flow.result(op).dtype == "bool":
                yield Use(read, offset, columns)
                continue
            if read.position not in PASSING_OPS.get(name, ()):
                yield Use(read, offset, columns)
                number = flow.other_number(read) if name == "ADD" or (name, read.position) == ("SUB", 0) else None
                if number is None or not _gives_integers(flow, op):
                    continue
                added = int(number if name == "ADD" else -number)
            taken, shape = flow.columns_taken(read) if is_aligned else None, flow.operand(op, read.position).shape
            for at, result in enumerate((op.subgraph, index) for index in op.outputs):
                # A negative index is wrapped by adding the table's size and selecting. The direct way comes first.
                if result in seen or (added and _feeds_a_select(flow, result)):
                    continue
                own, own_shape = columns, flow.model.tensor(*result).shape
                stays_aligned = is_aligned and own_shape == shape and name not in ("REVERSE_V2", "TRANSPOSE")
                if taken:
                    own = tuple(columns[column] if columns else column for column in taken[at].tolist())
                    stays_aligned = own_shape[-1:] == (len(own),) and (len(own) > 1 or len(own_shape) == len(shape))
                seen.add(result)
                pending.append((result, offset + added, own, stays_aligned))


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
        """Returns whether the op tells 0 from 1, and needs no other value to give both results."""
        name, number = read.op.code.name, flow.other_number(read)
        if name not in COMPARISONS or name in EQUALITIES:
            return name == "CAST" or (name in COMPARISONS and number in (0, 1))
        is_above = name.startswith("GREATER") == (read.position == 0)
        return number == (1 if is_above == name.endswith("EQUAL") else 0)

    inverted = ((read.op.subgraph, read.op.outputs[0]) for read in filter(is_inverted, reads))
    later = (use.read for place in inverted for use in _uses(flow, place))
    if any(is_scaled_to_fill(read) or (is_integral and _multiplies_floats(flow, read)) for read in later):
        return True
    is_named = re.search("masks?(?![a-z])", name.lower())
    if is_named and (is_integral or any(_multiplies_floats(flow, read) for read in reads)):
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
    """Returns the reads of the whole numbers that are computed from the shapes of tensors."""
    return flow.downstream(
        flow.results_of("SHAPE"), lambda read: _gives_integers(flow, read.op) or read.op.code.name == "CAST"
    )


def _vocabulary(flow: Dataflow, reads: list[Read]) -> Guess | None:
    """Returns the keys of the hash tables in which these reads look up, plus a few keys that are in none."""
    tables = {_table_id(flow, read.op) for read in reads if (read.op.code.name, read.position) == ("HASHTABLE_FIND", 1)}
    keys = list(dict.fromkeys(key for table in sorted(tables) for key in _imported(flow, table)))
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


def special_values(flow: Dataflow) -> SpecialValues:
    """Returns the thresholds of a model, and the entries of its hash tables."""
    tables = sorted({_table_id(flow, op) for op in flow.model.all_ops() if op.code.name == "HASHTABLE_IMPORT"})
    entries = (zip(_imported(flow, table), _imported(flow, table, _VALUES), strict=False) for table in tables)
    return SpecialValues(thresholds_of(flow), tuple(itertools.chain(*entries)))


def lookup_keys(flow: Dataflow, find: Op) -> list[bytes | int]:
    """Returns the keys of the hash table that a HASHTABLE_FIND op reads."""
    return _imported(flow, _table_id(flow, find))


def keys_of_rows(flow: Dataflow, lookup: Op, rows: Collection[int]) -> Iterator[bytes | int]:
    """Yields the keys that a hash table turns into the given rows of the table that `lookup` reads."""
    for find in (op for op in flow.model.all_ops() if op.code.name == "HASHTABLE_FIND"):
        for use in (use for use in _uses(flow, (find.subgraph, find.outputs[0])) if use.read.op == lookup):
            pairs = zip(lookup_keys(flow, find), _imported(flow, _table_id(flow, find), _VALUES), strict=False)
            yield from (key for key, value in pairs if isinstance(value, int) and value + use.offset in rows)


def _imported(flow: Dataflow, table: int, position: int = _KEYS) -> list[bytes | int]:
    """Returns the constant keys or values that the model imports into the hash table with that id."""
    keys: list[bytes | int] = []
    for op in flow.model.all_ops():
        if op.code.name == "HASHTABLE_IMPORT" and _table_id(flow, op) == table and flow.is_constant(op, position):
            tensor = flow.operand(op, position)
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
