"""Finds the first module that a float graph gets wrong at one step, by looking for the source's values in the graph."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tflite_testing._compare.thresholds import RELATIVE_TOLERANCE
from tflite_testing._compare.values import absolute_error, largest
from tflite_testing._core.findings import Fact
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._llm.checks.graph import Graphs, Rollout, TokenCall

Entry = tuple[str, str, np.ndarray]  # From `LanguageModel.trace`.


def locate(
    graphs: Graphs,
    pad_token: int,
    tokens: list[int],
    calls: list[TokenCall],
    entries: list[Entry],
    source_caches: list[list[np.ndarray]],
) -> Fact:
    """Runs the calls on builtin kernels, and returns where the last one first differs from the source's trace.

    A converter may fuse any module but one with a matrix of weights. So only such a module counts as wrong, along with
    the modules just before it whose values are missing too.
    """
    loaded = [BuiltinKernels().load(model, keep_tensors=model is graphs.main) for model in graphs.models]
    rollout = Rollout(graphs, pad_token, *(model.invoke for model in loaded))
    list(rollout.steps(tokens, calls))
    subgraph, by_size = graphs.main.entries[calls[-1].signature.key].subgraph, defaultdict(list)
    sizes, constants = {values.size for _, _, values in entries}, graphs.main.constants(subgraph)
    used = {index for op in graphs.main.ops(subgraph) for index in op.inputs + op.outputs} - {-1, *constants}
    for tensor in (graphs.main.tensor(subgraph, index) for index in sorted(used)):
        if tensor.dtype == "float32" and tensor.stored_size in sizes:
            by_size[tensor.stored_size].append(loaded[0].tensor(subgraph, tensor.index).ravel())
    first_missing = None
    for name, kind, values in entries:
        if any(_is_close(values, own) for own in by_size[values.size]):
            first_missing = None
            continue
        first_missing = first_missing or (name, kind)
        if kind == "product":
            return _cause(*first_missing, rollout.cache, source_caches, calls)
    return Fact("wrong_after_last_module", module=entries[-1][0] if entries else "")


def _is_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    return bool(absolute_error(expected, actual).max() <= RELATIVE_TOLERANCE * largest(np.abs(expected)))


def _cause(name: str, kind: str, cache: Tensors, source_caches: list[list[np.ndarray]], calls: list[TokenCall]) -> Fact:
    if kind != "operand":
        return Fact("first_wrong_module", module=name, cause=Fact("module_is_wrong"))
    parent, number = name.rpartition(".")[0] or name, re.search(r"\.(\d+)\.", name)
    layer = int(number[1]) if number else len(source_caches)
    causes: tuple[Fact, ...] = ()
    if re.search("att(n|ention)", parent) and len(source_caches[layer:] and source_caches[layer]) == 2:
        causes = tuple(_attention_causes(layer, cache, source_caches[layer], calls))
    return Fact("first_wrong_module", module=parent, cause=causes[0] if causes else Fact("operand_is_wrong", of=name))


def _attention_causes(layer: int, cache: Tensors, expected: list[np.ndarray], calls: list[TokenCall]) -> Iterator[Fact]:
    """Yields what a layer's caches say about its wrong attention, best first. Its projections are right."""
    step, length = calls[-1], calls[-1].signature.cache_length
    names = [name for kind in "kv" for name in cache if re.search(rf"(^|_){kind}[a-z]*_(cache_)?{layer}$", name)]
    if len(names) != 2:
        return
    # For each of the source's two caches, and each of the graph's, which positions are right.
    keys, values = (
        {name: _right_positions(part, cache[name], length, step.start) for name in cache} for part in expected
    )
    for own, what, found in ((names[0], "keys", keys), (names[1], "values", values)):
        if not found[own][-1] and (other := next((name for name in found if found[name][-1]), None)):
            yield Fact("swapped_caches", what=what, cache=own, other=other)
    if not values[names[1]][-1]:
        yield Fact("cache_not_written", cache=names[1], position=step.start)
    if not keys[names[0]][-1]:
        yield Fact("wrong_rotation", cache=names[0])
    for own, right in ((names[0], keys[names[0]]), (names[1], values[names[1]])):
        position = step.start + 1 - len(right) + int(right.argmin())
        if not right.all():
            writer = next(call for call in calls if call.start <= position < call.start + call.count)
            yield Fact("wrong_cache_entry", cache=own, position=position, signature=writer.signature.key)
    yield Fact("wrong_attention")


def _right_positions(expected: np.ndarray, actual: np.ndarray, length: int, last: int) -> np.ndarray:
    """Returns whether a cache is right at each position that the source's has, of which `last` is the last.

    `expected` has the axes heads, positions and features. The graph's may have its positions on any axis.
    """
    expected = np.moveaxis(expected, 1, 0).reshape(expected.shape[1], -1)
    best = np.zeros(len(expected), bool)
    for axis in (axis for axis, size in enumerate(actual.shape) if size == length):
        rows = np.moveaxis(actual, axis, 0)[last + 1 - len(expected) : last + 1].reshape(len(expected), -1)
        if rows.shape == expected.shape:
            right = absolute_error(expected, rows).max(axis=1) <= RELATIVE_TOLERANCE * largest(np.abs(expected))
            best = max(best, right, key=np.count_nonzero)
    return best
