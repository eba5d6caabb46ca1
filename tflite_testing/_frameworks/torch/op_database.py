"""Reads samples from the installed PyTorch's op database, runs them and converts them. This runs in its Python."""

import contextlib
import functools
import gc
import importlib.metadata
import itertools
import random
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._frameworks.external.saved_node import SavedNode
from tflite_testing._frameworks.torch import batches
from tflite_testing._frameworks.torch.interface import to_array, to_tensor
from tflite_testing._frameworks.torch.op_sample import SAMPLES_PER_TYPE, OpSample, SampleValues
from tflite_testing._frameworks.torch.saved_nodes import saved_nodes

_MAX_VALUES = 50_000
_CANDIDATES_OF_OTHER_TYPES = 12  # Building a sample takes time, and an op's options are tested in float32.
_MAY_GROW = ("resize_", "resize_as_")  # The new elements are uninitialized.
_ROUNDED_ZERO = 1e-7  # What float32 gives for a result that is exactly 0, such as sin(pi).
_JUMP = 0.01  # Of an output's magnitude.
_NARROWED = {"int64": "int32", "float64": "float32"}


class _LeftOut(Exception):
    """A sample has no outputs that a model could be compared with. The message says why."""


@functools.cache
def database() -> dict[str, Any]:
    """Returns the entries of the database by name."""
    batches.prepare_process()
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise RequestError(f"PyTorch's op database needs {error.name}. Install that in --framework_python.") from None
    gc.freeze()
    return {op.full_name: op for op in op_db}


def catalog() -> tuple[str, list[str]]:
    """Returns the releases of the converter and PyTorch, and the names of the ops."""
    names, torch_release = sorted(database()), torch.__version__.partition("+")[0]
    return f"litert-torch {importlib.metadata.version('litert-torch')} with torch {torch_release}", names


def converted_samples(op: str, only: Collection[int] | None = None) -> list[OpSample]:
    """Returns an op's chosen samples. Each gets its model or the reason why it has none, or `only` those positions."""
    chosen = list(chosen_samples(op))
    samples = [sample for sample, _ in chosen]
    wanted = {place: each for place, (_, each) in enumerate(chosen) if each and (only is None or place in only)}
    for place, model in zip(wanted, batches.convert_each(list(wanted.values())), strict=True):
        if isinstance(model, InputsRejected):
            samples[place] = replace(samples[place], left_out=f"torch.export fails: {model}")
        else:
            samples[place] = replace(samples[place], model=model)
    return samples


def nodes_of_samples(op: str, wanted: Collection[tuple[str, int]]) -> dict[tuple[str, int], list[SavedNode]]:
    """Returns what the patterns of known bugs see of some samples, by their type and number."""
    return {
        key: saved_nodes(torch.export.export(*batches.as_module([function])))
        for sample, function in chosen_samples(op)
        if function and (key := (sample.dtype, sample.number)) in wanted
    }


def chosen_samples(op: str) -> Iterator[tuple[OpSample, batches.Function | None]]:
    """Yields the samples to test, and for a type that has none, the first that is left out, without a function."""
    entry = database()[op]
    taken = [name for name in SAMPLES_PER_TYPE if getattr(torch, name) in entry.supported_dtypes("cpu")]
    if not taken:
        yield OpSample(op, "float32", 0, left_out="It takes none of the tested types on a CPU."), None
    for dtype in [name for name in taken if name != "complex64"] or taken:
        usable, left_out = [], []
        for number, given in _candidates(entry, dtype):
            sample = OpSample(op, dtype, number, _described(given))
            try:
                usable.append(_with_values(sample, entry, given))
            except _LeftOut as reason:
                left_out.append(replace(sample, left_out=str(reason)))
            if len(usable) == SAMPLES_PER_TYPE[dtype]:
                break
        left_out.append(OpSample(op, dtype, 0, left_out="The database has no sample for a CPU."))
        yield from sorted(usable, key=lambda pair: pair[0].number)
        if not usable:
            yield left_out[0], None


def _candidates(entry: Any, dtype: str) -> list[tuple[int, Any]]:
    """Returns an op's numbered samples in a fixed random order, but with those of at most one value last."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    found: list[Any] = []
    with contextlib.suppress(Exception):  # A few entries cannot build all their samples here.
        limit = None if dtype == "float32" else _CANDIDATES_OF_OTHER_TYPES
        found.extend(itertools.islice(entry.sample_inputs("cpu", getattr(torch, dtype)), limit))

    def rank(pair: tuple[int, Any]) -> tuple[bool, int]:
        number, given = pair
        is_tiny = torch.is_tensor(given.input) and given.input.numel() < 2
        return is_tiny, zlib.crc32(f"{entry.full_name} {dtype} {number}".encode())

    return sorted(enumerate(found), key=rank)


def _with_values(sample: OpSample, entry: Any, given: Any) -> tuple[OpSample, batches.Function]:
    """Runs a sample, and returns it with its values, and as a function. Raises _LeftOut if it cannot be tested.

    The tensors after the first are inputs in an even sample, and constants in an odd one, unless the op changes them.
    """
    if entry.has_nondeterministic_output or entry.name in _MAY_GROW:
        raise _LeftOut("Its result is uninitialized or unspecified by definition.")
    if entry.name == "topk" and given.input.unique().numel() < given.input.numel():
        raise _LeftOut("It has equal values, whose order is unspecified.")
    leaves, tree = pytree.tree_flatten((given.input, given.args, given.kwargs))
    places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    tensors = [_copied(leaves[index]) for index in places]

    def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        arguments = list(leaves)
        for index, tensor in zip(places, [*inputs, *tensors[len(inputs) :]], strict=True):
            arguments[index] = tensor
        first, others, keywords = pytree.tree_unflatten(arguments, tree)
        return [leaf for leaf in pytree.tree_leaves(entry(first, *others, **keywords)) if torch.is_tensor(leaf)]

    used = [tensor.clone() for tensor in tensors]
    outputs = _outputs(call, used)
    arrays = [_array(tensor) for tensor in tensors]
    if sum(array.size for array in (*arrays, *outputs)) > _MAX_VALUES:
        raise _LeftOut(f"It has more than {_MAX_VALUES:,} values.")
    is_changed = any(_array(tensor).tobytes() != array.tobytes() for tensor, array in zip(used, arrays, strict=True))
    count = 1 if sample.number % 2 and not is_changed else len(tensors)
    rounded = None
    if sample.dtype == "float32" and all(np.isfinite(array).all() for array in arrays):
        levelled = [*map(_on_256_levels, arrays[:count]), *arrays[count:]]
        with contextlib.suppress(_LeftOut):
            rounded = SampleValues(levelled[:count], _outputs(call, list(map(to_tensor, levelled))))
    inputs = [_narrowed(array.copy()) for array in arrays[:count]]
    function = batches.Function(call, tuple(tensors[:count]), len(outputs))
    noise = _noise(call, arrays, outputs[0]) if [output.dtype for output in outputs] == [np.float32] else 0.0
    return replace(sample, values=SampleValues(inputs, outputs), rounded=rounded, noise=noise), function


def _noise(call: Any, arrays: list[np.ndarray], output: np.ndarray) -> float:
    """Returns how far an output moves with the last bit of the first operand, unless it jumps, as `floor` does."""
    is_finite = np.isfinite(output)
    magnitude = float(np.abs(output[is_finite]).max(initial=0))
    if 0 < magnitude < _ROUNDED_ZERO:
        return _ROUNDED_ZERO
    if not arrays or arrays[0].dtype != np.float32:
        return 0.0
    try:
        (moved,) = _outputs(call, list(map(to_tensor, [np.nextafter(arrays[0], np.float32(np.inf)), *arrays[1:]])))
    except _LeftOut:
        return 0.0
    change = float(np.abs(moved[is_finite] - output[is_finite]).max(initial=0)) if moved.shape == output.shape else 0.0
    return change if change < _JUMP * magnitude else 0.0


def _outputs(call: Any, inputs: list[torch.Tensor]) -> list[np.ndarray]:
    try:
        with torch.no_grad(), _RandomWatch() as watch:
            results = call(*inputs)
    except Exception as error:
        raise _LeftOut(f"PyTorch rejects it: {str(error).partition(chr(10))[0][:200]}") from None
    if watch.drew_numbers:
        raise _LeftOut("Its result is random by definition.")
    if not any(result.numel() for result in results):
        raise _LeftOut("It returns no tensor with any value.")
    return [_narrowed(_array(_copied(result))) for result in results]


class _RandomWatch(TorchDispatchMode):
    """Notices an op that draws random numbers. Seeds cannot tell, since the database seeds such ops itself."""

    drew_numbers = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.drew_numbers |= not before.equal(torch.get_rng_state())
        return result


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise _LeftOut("It has a sparse tensor.")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _array(tensor: torch.Tensor) -> np.ndarray:
    try:
        return to_array(tensor)
    except TypeError:
        raise _LeftOut(f"It has a tensor of {tensor.dtype}, which TFLite lacks.") from None


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Returns an array with the type that litert-torch documents for it."""
    with np.errstate(over="ignore"):
        narrow = array.astype(_NARROWED.get(array.dtype.name, array.dtype), copy=False)
    if array.dtype == np.int64 and (narrow != array).any():
        raise _LeftOut("It has int64 values that do not fit in int32, to which litert-torch narrows them.")
    return narrow


def _on_256_levels(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float32 or not array.any():
        return array
    step = (max(float(array.max()), 0) - min(float(array.min()), 0)) / 255
    return np.asarray(np.round(array / step) * step, np.float32)


def _described(given: Any) -> str:
    def short(value: Any) -> str:
        if torch.is_tensor(value):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if isinstance(value, tuple | list):
            return f"({', '.join(map(short, value))})"
        return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)

    keywords = (f"{name}={short(value)}" for name, value in given.kwargs.items())
    return ", ".join([*map(short, (given.input, *given.args)), *keywords])
