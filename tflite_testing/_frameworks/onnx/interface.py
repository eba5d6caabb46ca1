"""The inputs and outputs of an ONNX model: their names, types and sizes."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import onnx

from tflite_testing._core.errors import RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks.external.program import Shapes

Size = int | str | None
"""A fixed size, the name of a dynamic one, or None for a dynamic one without a name."""

# The types that ONNX Runtime takes and returns as NumPy arrays.
_ARRAY_TYPES = re.compile(r"BOOL|U?INT(8|16|32|64)|FLOAT|FLOAT16|DOUBLE|STRING")
# For each set of shapes: the size of a first axis, and those that the other named sizes cycle through.
_SIZES = ((2, (7, 5, 6, 4)), (1, (16, 12, 8, 20)), (3, (9, 11, 13, 10)))


def dtype_of(value_type: onnx.TypeProto) -> str | None:
    """Returns the NumPy name of a tensor's type, or None if the value cannot be an array."""
    code = value_type.tensor_type.elem_type
    if not _ARRAY_TYPES.fullmatch(_type_name(code)):
        return None
    return "string" if code == onnx.TensorProto.STRING else onnx.helper.tensor_dtype_to_np_dtype(code).name


def sizes_of(value: onnx.ValueInfoProto) -> list[Size] | None:
    """Returns a tensor's sizes, or None if its rank is unknown. Some exporters write a dynamic size as -1 or "?"."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?") or None
        for dim in tensor.shape.dim
    ]


def converted_names(name: str) -> tuple[str, ...]:
    """Returns the names that onnx2tf gives a tensor or a node: by default, and with -osd or -oiqt."""
    plain = name.replace(":", "__")
    return tuple(dict.fromkeys([plain, re.sub("^/", "wa/", plain)]))


def tensor_outputs(graph: onnx.GraphProto, chosen: Collection[str]) -> list[onnx.ValueInfoProto]:
    """Returns the outputs that are arrays. Raises RequestError for any input or `chosen` output that is not one.

    If none is chosen, all are, so that no output goes unchecked in silence.
    """
    for value in (value for value in graph.input if not dtype_of(value.type)):
        raise RequestError(
            f"The input {value.name} is {_kind(value.type)}, which cannot be tested. "
            "Export the model with plain tensors as its inputs, such as float32 ones."
        )
    outputs = {value.name: value for value in graph.output if dtype_of(value.type)}
    for value in graph.output:
        if value.name not in outputs and (not chosen or value.name in chosen):
            others = f" Or test only the others, with --output_layer={','.join(outputs)}." if outputs else ""
            raise RequestError(
                f"The output {value.name} is {_kind(value.type)}, which cannot be compared. Export the model with "
                f"plain tensors as its outputs, such as float32 ones (in skl2onnx, set zipmap to False).{others}"
            )
    if not outputs:
        raise RequestError("The model has no output, so there is nothing to compare. Export it with its results.")
    return list(outputs.values())


def signature_of(graph: onnx.GraphProto, inferred: Mapping[str, Sequence[Size]]) -> Signature:
    """Returns a graph's signature. `inferred` has the outputs' shapes, which are empty if nothing is known."""
    inputs = {value.name: _spec(value, sizes_of(value)) for value in graph.input}
    outputs = {value.name: _spec(value, inferred[value.name] or sizes_of(value)) for value in graph.output}
    return Signature(DEFAULT_SIGNATURE, inputs, outputs)


def tied_shapes(graph: onnx.GraphProto) -> tuple[Shapes, ...]:
    """Returns input shapes in which sizes with one name are equal, and others differ.

    It returns none if each dynamic axis has one name in all inputs, since the usual guesses give each axis one size.
    """
    sizes = {value.name: sizes_of(value) or [] for value in graph.input}
    places = {(axis, size) for own in sizes.values() for axis, size in enumerate(own) if isinstance(size, str)}
    if len(places) == len({axis for axis, _ in places}) == len({size for _, size in places}):
        return ()
    return tuple(_shapes_at(sizes, first, later) for first, later in _SIZES)


def fix_sizes(graph: onnx.GraphProto, wanted: Signature) -> None:
    """Gives the inputs the sizes that `wanted` fixes, and with them every size of the same name."""
    fixed: dict[str, int] = {}
    for value in graph.input:
        if (shape := wanted.inputs[value.name].shape) is not None:
            pairs = list(zip(sizes_of(value) or [None] * len(shape), shape, strict=True))
            fixed |= {own: size for own, size in pairs if isinstance(own, str) and size is not None}
            set_sizes(value, [own if size is None else size for own, size in pairs])
    for value in (*graph.input, *graph.output, *graph.value_info):
        if sizes := sizes_of(value):
            set_sizes(value, [_evaluated(size, fixed) or size if isinstance(size, str) else size for size in sizes])


def set_sizes(value: onnx.ValueInfoProto, sizes: Sequence[Size]) -> None:
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))


def _shapes_at(sizes: Mapping[str, Sequence[Size]], first: int, later: Sequence[int]) -> Shapes:
    chosen: dict[str, int] = {}
    others = 0
    places = [(axis, size) for own in sizes.values() for axis, size in enumerate(own) if isinstance(size, str)]
    for axis, size in places:
        for name in (name for term in _terms(size) for name in term if not name.isdecimal() and name not in chosen):
            is_batch = axis == 0 and first not in chosen.values()
            chosen[name], others = (first, others) if is_batch else (later[others % len(later)], others + 1)

    def size_at(axis: int, size: Size) -> int:
        if size is None:
            return later[(axis - 1) % len(later)] if axis else first
        return size if isinstance(size, int) else _evaluated(size, chosen)

    return {name: tuple(size_at(*place) for place in enumerate(own)) for name, own in sizes.items()}


def _terms(size: str) -> list[list[str]]:
    """Returns the factors of each term of a size such as "past + 2*n". Any other text is one name."""
    if not re.fullmatch(r"\w+( *[+*] *\w+)*", size):
        return [[size]]
    return [[factor.strip() for factor in term.split("*")] for term in size.split("+")]


def _evaluated(size: str, known: Mapping[str, int]) -> int:
    """Returns the value of a named size, or 0 if it depends on a name that is not known."""
    terms = [[int(name) if name.isdecimal() else known.get(name, 0) for name in term] for term in _terms(size)]
    return known.get(size) or (sum(map(math.prod, terms)) if all(map(all, terms)) else 0)


def _spec(value: onnx.ValueInfoProto, sizes: Sequence[Size] | None) -> TensorSpec:
    shape = None if sizes is None else tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
    aliases = tuple(name for name in converted_names(value.name) if name != value.name)
    return TensorSpec(value.name, dtype_of(value.type) or "", shape, aliases=aliases)


def _type_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else f"type {code}"


def _kind(value_type: onnx.TypeProto) -> str:
    kind = (value_type.WhichOneof("value") or "untyped_value").removesuffix("_type").replace("_", " ")
    if kind == "tensor":
        return f"a tensor of {_type_name(value_type.tensor_type.elem_type).lower()}"
    return f"{'an' if kind[0] in 'ou' else 'a'} {kind}"
