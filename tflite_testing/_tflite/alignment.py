"""Guesses which tensor of one model stands for which of another, from how they are wired. Values must confirm it."""

from collections import defaultdict
from collections.abc import Mapping

from tflite_testing._tflite.constants import rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import original_names

# They change how a tensor is stored, and a model that is rewritten to compute in float has the last for the others.
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")


def counterparts(
    models: tuple[Flatbuffer, Flatbuffer], subgraphs: tuple[int, int], inputs: Mapping[int, int]
) -> dict[int, int]:
    """From the first model's tensors to the second's, starting at the `inputs`.

    An op's counterpart is of its kind, and reads the counterparts of its operands. Names decide among several, and
    find the thread again where it is lost.
    """
    ours, own_sources = _computing(models[0], subgraphs[0], set(inputs))
    theirs, other_sources = _computing(models[1], subgraphs[1], set(inputs.values()))
    by_kind = defaultdict(list)
    for op in theirs:
        by_kind[op.code.name].append(op)
    found = dict(inputs)
    for op in ours:
        operands = {found.get(own_sources[index]) for index in op.inputs if index in own_sources}
        free = by_kind[op.code.name]
        fitting = [one for one in free if operands == {other_sources[i] for i in one.inputs if i in other_sources}]
        names = [tensor.name for tensor in models[0].tensors_of(op, op.outputs)]

        def likeness(other: Op, names: list[str] = names) -> int:
            """A quantizer adds digits to some names."""
            others = [tensor.name for tensor in models[1].tensors_of(other, other.outputs) if tensor.name]
            return 2 if set(names) & set(others) else any(b in original_names(a) for a in names for b in others)

        other = max(fitting, key=likeness, default=None) or next((one for one in free if likeness(one) == 2), None)
        if other is not None:
            free.remove(other)
            by_name = {tensor.name: tensor.index for tensor in models[1].tensors_of(other, other.outputs)}
            has_names = len(by_name) == len(op.outputs) and by_name.keys() == set(names)
            # Without names, by number: converters number an op's results in their order.
            sides = (
                (op.outputs, map(by_name.__getitem__, names))
                if has_names
                else (sorted(op.outputs), sorted(other.outputs))
            )
            found.update(zip(*sides, strict=False))
    return {index: found[source] for index, source in own_sources.items() if source in found}


def _computing(model: Flatbuffer, subgraph: int, inputs: set[int]) -> tuple[list[Op], dict[int, int]]:
    """The ops that compute from the inputs, and for each tensor of theirs the one that it is a mere conversion of."""
    ops, sources = [], {index: index for index in inputs}
    for op in model.ops(subgraph):
        types = {tensor.dtype for tensor in model.tensors_of(op, op.inputs + op.outputs)}
        if op.code.name in _CONVERSIONS and (op.code.name != "CAST" or len(types) == 1):
            sources.update({op.outputs[0]: sources[op.inputs[0]]} if op.inputs[0] in sources else {})
        elif not sources.keys().isdisjoint(op.inputs):
            ops.append(op)
            sources.update({index: index for index in op.outputs})
    return ops, sources


def constant_counterparts(
    models: tuple[Flatbuffer, Flatbuffer], subgraphs: tuple[int, int], results: Mapping[int, int]
) -> dict[int, int]:
    """The stored constants of one shape that ops read in one place, given the `counterparts` of those ops' results."""
    ours, theirs = (
        model.constants(graph) | rounded_constants(model, graph) for model, graph in zip(models, subgraphs, strict=True)
    )
    producers, found = {index: op for op in models[1].ops(subgraphs[1]) for index in op.outputs}, {}
    for op in models[0].ops(subgraphs[0]):
        other = producers.get(results.get(op.outputs[0], -1)) if op.outputs else None
        for one, two in zip(op.inputs, other.inputs if other and other.code.name == op.code.name else (), strict=False):
            if one in ours and two in theirs and ours[one].shape == theirs[two].shape:
                found[ours[one].index] = theirs[two].index
    return found
