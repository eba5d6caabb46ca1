"""Matches the tensors of two models by graph structure. A match is a guess, which their values must confirm."""

import functools
from collections import defaultdict
from collections.abc import Mapping

from tflite_testing._tflite.constants import rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import original_names

# These only change how a tensor is stored. A model rewritten to compute in float has CAST in place of the other two.
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")
_SAME_NAME, _SIMILAR_NAME, _OTHER_NAME = 2, 1, 0


def counterparts(
    models: tuple[Flatbuffer, Flatbuffer], subgraphs: tuple[int, int], inputs: Mapping[int, int]
) -> dict[int, int]:
    """Maps tensor indices of the first model to the matching ones of the second, starting from `inputs`.

    Two ops match if they have the same type and matching operands. Tensor names break ties, and are the fallback when
    no op has matching operands. An op that is still left matches one of its type that feeds a matching op.
    """
    first_ops, first_sources = _ops_after_inputs(models[0], subgraphs[0], set(inputs))
    second_ops, second_sources = _ops_after_inputs(models[1], subgraphs[1], set(inputs.values()))
    unmatched_by_type = defaultdict(list)
    for op in second_ops:
        unmatched_by_type[op.code.name].append(op)
    found, matches = dict(inputs), dict[Op, Op]()
    for op in first_ops:
        operands = {found.get(first_sources[index]) for index in op.inputs if index in first_sources}
        unmatched = unmatched_by_type[op.code.name]
        with_same_operands = [
            other
            for other in unmatched
            if operands == {second_sources[index] for index in other.inputs if index in second_sources}
        ]
        names = [tensor.name for tensor in models[0].tensors_of(op, op.outputs)]
        similarity = functools.partial(_name_similarity, names, models[1])
        with_same_name = (other for other in unmatched if similarity(other) == _SAME_NAME)
        match = max(with_same_operands, key=similarity, default=None) or next(with_same_name, None)
        if match is not None:
            unmatched.remove(matches.setdefault(op, match))
            found |= _paired_outputs(models, op, match)
    first_producers, second_producers = (
        {index: op for op in ops for index in op.outputs} for ops in (first_ops, second_ops)
    )
    for op in (op for op in reversed(first_ops) if op in matches):
        for index, other_index in zip(op.inputs, matches[op].inputs, strict=False):
            earlier = first_producers.get(first_sources.get(index, -1))
            match = second_producers.get(second_sources.get(other_index, -1))
            if earlier and match and earlier not in matches and match in unmatched_by_type[earlier.code.name]:
                unmatched_by_type[earlier.code.name].remove(matches.setdefault(earlier, match))
                found |= _paired_outputs(models, earlier, match)
    return {index: found[source] for index, source in first_sources.items() if source in found}


def _paired_outputs(models: tuple[Flatbuffer, Flatbuffer], op: Op, match: Op) -> dict[int, int]:
    names = [tensor.name for tensor in models[0].tensors_of(op, op.outputs)]
    by_name = {tensor.name: tensor.index for tensor in models[1].tensors_of(match, match.outputs)}
    if len(by_name) == len(op.outputs) and by_name.keys() == set(names):
        return dict(zip(op.outputs, (by_name[name] for name in names), strict=False))
    # Converters give an op's outputs increasing indices.
    return dict(zip(sorted(op.outputs), sorted(match.outputs), strict=False))


def _name_similarity(names: list[str], model: Flatbuffer, op: Op) -> int:
    """Rates how well the op's output names match `names`, to which a quantizer may have appended digits."""
    outputs = [tensor.name for tensor in model.tensors_of(op, op.outputs) if tensor.name]
    if set(names) & set(outputs):
        return _SAME_NAME
    is_similar = any(output in original_names(name) for name in names for output in outputs)
    return _SIMILAR_NAME if is_similar else _OTHER_NAME


def _ops_after_inputs(model: Flatbuffer, subgraph: int, inputs: set[int]) -> tuple[list[Op], dict[int, int]]:
    """Returns the ops that depend on the inputs, without type conversions, and a map from tensors to their sources.

    The source of a tensor is the tensor that it was converted from, or else the tensor itself.
    """
    ops, sources = [], {index: index for index in inputs}
    for op in model.ops(subgraph):
        types = {tensor.dtype for tensor in model.tensors_of(op, op.inputs + op.outputs)}
        if op.code.name in _CONVERSIONS and (op.code.name != "CAST" or len(types) == 1):
            if op.inputs[0] in sources:
                sources[op.outputs[0]] = sources[op.inputs[0]]
        elif not sources.keys().isdisjoint(op.inputs):
            ops.append(op)
            sources.update({index: index for index in op.outputs})
    return ops, sources


def constant_counterparts(
    models: tuple[Flatbuffer, Flatbuffer], subgraphs: tuple[int, int], results: Mapping[int, int]
) -> dict[int, int]:
    """Maps the first model's constants to the second's, by tensor index. `results` comes from `counterparts`.

    Two constants match if they have the same shape, and matching ops read them at the same input position.
    """
    first, second = (
        model.constants(graph) | rounded_constants(model, graph) for model, graph in zip(models, subgraphs, strict=True)
    )
    producers, found = {index: op for op in models[1].ops(subgraphs[1]) for index in op.outputs}, {}
    for op in models[0].ops(subgraphs[0]):
        other = producers.get(results.get(op.outputs[0], -1)) if op.outputs else None
        if other is None or other.code.name != op.code.name:
            continue
        for index, other_index in zip(op.inputs, other.inputs, strict=False):
            if index in first and other_index in second and first[index].shape == second[other_index].shape:
                found[first[index].index] = second[other_index].index
    return found
