"""Finds the ops that `--float_layers` names."""

import fnmatch
from collections.abc import Callable, Iterator

from tflite_testing._base.errors import RequestError, nearest
from tflite_testing._base.parsing import tensor_name
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._source.layers import source_layers
from tflite_testing._source.source import Source


def tensors_to_leave(model: Flatbuffer, entries: tuple[str, ...], source: Source) -> list[str]:
    """The whole names of the output tensors of those ops, which is how the quantizer knows them.

    An op goes by the source's nodes in it, and by its tensor's name.
    """
    layers = source_layers(source, model) if entries and not source.unknown_ops() else {}
    spellings = [
        (tensor.name, spelling)
        for op in model.all_ops()
        for tensor in model.tensors_of(op, op.outputs)
        for spelling in (tensor.name, ";".join(layers.get(op, [tensor.name])))
    ]
    return sorted({name for entry in entries for name in _matches(entry, spellings)})


def _layer(name: str) -> str:
    """A fused op's tensor joins the names of its source nodes with `;`. The first is its result."""
    return tensor_name(name.partition(";")[0])


def _matches(entry: str, spellings: list[tuple[str, str]]) -> list[str]:
    for test in _readings(entry):
        if found := [name for name, spelling in spellings if test(spelling)]:
            return found
    layers = sorted({_layer(spelling) for _, spelling in spellings})
    raise RequestError(f"--float_layers: the converted model has no layer {entry!r}. {nearest(entry, layers)}")


def _readings(entry: str) -> Iterator[Callable[[str], bool]]:
    """From the narrowest to the widest. The first that fits any op counts."""
    layer, scope = _layer(entry), f"/{entry.strip('/')}/"
    yield lambda name: ";" in entry and name == entry
    yield lambda name: _layer(name) == layer
    yield lambda name: fnmatch.fnmatchcase(_layer(name), entry)
    yield lambda name: scope in f"/{_layer(name)}/"
    # A layer whose op was fused into a later one, as a convolution is into its activation.
    yield lambda name: layer in name.split(";")
    # Keras traces the layer `dense` in the scope `dense_1`.
    yield lambda name: f"{scope[:-1]}_1/" in f"/{_layer(name)}/"
    yield lambda name: any(scope in f"/{part}/" for part in name.split(";"))
    # Quantizing adds a digit to a name that it needs for two tensors.
    yield lambda name: layer[-1:].isdigit() and _layer(name) == tensor_name(layer[:-1])
