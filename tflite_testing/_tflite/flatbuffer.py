"""A converted model's structure, read through LiteRT's schema. Weights stay in the file."""

import contextlib
import functools
import math
import mmap
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Quantization, Signature, TensorSpec, is_integer
from tflite_testing._options.parsing import tensor_name
from tflite_testing._tflite.packing import ScratchFile, inline_weights, schema, unpack


def _names_by_value(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


BUILTIN_NAMES = _names_by_value(schema.BuiltinOperator)
DTYPE_NAMES = {value: name.lower() for value, name in _names_by_value(schema.TensorType).items()}

Self = TypeVar("Self", bound="Flatbuffer")
# The runtime's own verifier stops at this many tables, and a corrupt length would keep us reading for hours.
MAX_ITEMS = 1_000_000


class Corrupt(ValueError):
    """The file contradicts itself. The message says how, and `Flatbuffer.reading` adds the file's name."""


@dataclass(frozen=True)
class OpCode:
    """An entry of the operator table."""

    builtin: str
    custom: str | None
    version: int

    @property
    def name(self) -> str:
        return self.custom or self.builtin

    @property
    def is_flex(self) -> bool:
        return self.name.startswith("Flex")


@dataclass(frozen=True)
class Op:
    subgraph: int
    index: int
    code: OpCode
    inputs: tuple[int, ...]  # -1 is an optional input that is left out.
    outputs: tuple[int, ...]
    layer: str  # A fused op's output bears the names of all its source ops, joined by semicolons. This is the first.

    @property
    def position(self) -> str:
        """As TensorFlow's analyzer numbers it."""
        return f"Subgraph#{self.subgraph} Op#{self.index}" if self.subgraph else f"Op#{self.index}"

    @property
    def label(self) -> str:
        return f"{self.position} {self.code.name}"


@dataclass(frozen=True)
class Tensor:
    index: int
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    buffer: int
    is_variable: bool
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    has_scale_tensor: bool = False  # Its scales, one for each block of values, are in another tensor.
    has_rank: bool = True  # Else its shape is empty, as a scalar's is.
    external_buffer: int = 0  # The id of its values, if they are in another file.

    @property
    def is_quantized(self) -> bool:
        return (any(self.scales) or self.has_scale_tensor) and is_integer(self.dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """A dynamic dimension is 1 until the model is resized."""
        return tuple(1 if size is None else size for size in self.shape)

    @property
    def stored_size(self) -> int:
        return math.prod(self.stored_shape)

    def spec(self, name: str = "") -> TensorSpec:
        quantization = None
        if len(self.scales) == 1 and self.scales[0] > 0 and is_integer(self.dtype):
            quantization = Quantization(self.scales[0], self.zero_points[0] if self.zero_points else 0)
        return TensorSpec(name, self.dtype, self.shape if self.has_rank else None, quantization)


@dataclass(frozen=True)
class EntryPoint:
    """Where a signature's inputs and outputs are: a subgraph, and a tensor index for each name."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


def decode(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def checked_count(count: int, what: str) -> int:
    if count > MAX_ITEMS:
        raise Corrupt(f"it claims {count:,} {what}, and the limit is {MAX_ITEMS:,}")
    return count


def listed(values: Any) -> list[Any]:
    """A list of the schema's, which is None where it is absent and an array where it holds numbers."""
    if isinstance(values, np.ndarray):
        checked_count(len(values), "entries in one list")
        return values.tolist()
    return list(values or ())


def checked_index(index: int, count: int, what: str) -> int:
    """The schema's accessors check no index: past a list's end they read whatever lies there."""
    if not 0 <= index < count:
        raise Corrupt(f"it refers to {what} {index}, and has only {count}")
    return index


def _indices(table: Any, field: str) -> range:
    return range(checked_count(getattr(table, f"{field}Length")(), f"entries of {field}"))


def _vector(table: Any, field: str) -> tuple[Any, ...]:
    values = getattr(table, f"{field}AsNumpy")()
    if isinstance(values, int):  # The schema gives 0 for a list that is absent.
        return ()
    checked_count(len(values), f"entries of {field}")
    return tuple(values.tolist())


def _tensor(index: int, table: Any, may_lack_rank: Callable[[], bool]) -> Tensor:
    shape = _vector(table, "ShapeSignature") or _vector(table, "Shape")
    quantization = table.Quantization()
    dtype = table.Type()
    return Tensor(
        index=index,
        name=decode(table.Name()),
        dtype=DTYPE_NAMES.get(dtype, f"type_{dtype}"),
        shape=tuple(None if size < 0 else size for size in shape),
        buffer=table.Buffer(),
        is_variable=bool(table.IsVariable()),
        scales=_vector(quantization, "Scale") if quantization else (),
        zero_points=_vector(quantization, "ZeroPoint") if quantization else (),
        has_scale_tensor=bool(quantization)
        and quantization.DetailsType() > schema.QuantizationDetails.CustomQuantization,
        has_rank=bool(shape or table.HasRank() or not may_lack_rank()),
        external_buffer=table.ExternalBuffer() if hasattr(table, "ExternalBuffer") else 0,  # Older schemas lack it.
    )


class Flatbuffer:
    """`root` is the schema's own Model table, for whatever is not offered here."""

    inlines_weights = True
    weight_files: tuple[str, ...] = ()  # The files in which the user's model keeps weights. `content` holds those too.
    scratch: ScratchFile | None = None  # It keeps the file at `path` from being removed.

    def __init__(self, content: Any, path: Path | None = None) -> None:
        self.content = content
        self.path = path
        self.name = str(path or "The model")
        self.root = schema.Model.GetRootAs(content, 0)
        self._ops: dict[int, list[Op]] = {}
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._constants: dict[int, dict[int, Tensor]] = {}

    @classmethod
    def read(cls: type[Self], model: Path | bytes) -> Self:
        """Checks the ops and signatures. A fault in another tensor raises RequestError when that tensor is read.

        Of a model with weights in other files it returns a temporary copy that holds them.
        """
        content: Any = model
        path = model if isinstance(model, Path) else None
        if path is not None:
            check_model_file(path, "TFLite model")
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if content[4:8] != b"TFL3":
            raise RequestError(
                f"{path or 'The model'} is not a TFLite model: it lacks the TFL3 mark. Give the converter's output."
            )
        flatbuffer = cls(content, path)
        with flatbuffer.reading():
            flatbuffer.check()
            if not (cls.inlines_weights and flatbuffer._has_external_weights()):
                return flatbuffer
            tables = unpack(content)
        weight_files = tuple(inline_weights(tables, path))
        scratch = ScratchFile(tables)
        whole = cls(scratch.content, scratch.path)
        whole.name, whole.weight_files, whole.scratch = flatbuffer.name, weight_files, scratch
        return whole

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets a file by its path."""
        origin = {"name": self.name, "weight_files": self.weight_files} if self.weight_files else None
        return Flatbuffer.read, (self.path or self.content,), origin

    def as_keywords(self) -> dict[str, Any]:
        """For the interpreter and TensorFlow's analyzer, which take a path only if it is UTF-8."""
        has_path = self.path is not None and str(self.path).isprintable()
        return {"model_path": str(self.path)} if has_path else {"model_content": bytes(self.content)}

    def has_bytes_of(self, other: Path | bytes) -> bool:
        content = other.read_bytes() if isinstance(other, Path) else other
        if self.weight_files and isinstance(other, Path) and content:
            content = Flatbuffer.read(other).content
        return len(content) == len(self.content) and self.content[:] == content[:]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns whatever the schema's accessors raise on a damaged file into one RequestError."""
        try:
            yield
        except (struct.error, IndexError, TypeError, ValueError, AttributeError) as error:
            cause = error if isinstance(error, Corrupt) else f"it points outside its {len(self.content):,} bytes"
            raise RequestError(
                f"{self.name} is a truncated or corrupt TFLite model: {cause}. Convert or copy it again."
            ) from None

    @functools.cached_property
    def subgraph_count(self) -> int:
        return len(_indices(self.root, "Subgraphs"))

    @functools.cached_property
    def op_codes(self) -> list[OpCode]:
        codes = []
        for index in _indices(self.root, "OperatorCodes"):
            table = self.root.OperatorCodes(index)
            number = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
            builtin = BUILTIN_NAMES.get(number, f"BUILTIN_{number}")
            custom = decode(table.CustomCode()) if builtin == "CUSTOM" else None
            codes.append(OpCode(builtin, custom, table.Version()))
        return codes

    def ops(self, subgraph: int) -> list[Op]:
        if subgraph not in self._ops:
            graph = self._graph(subgraph)
            self._ops[subgraph] = [self._op(graph, subgraph, index) for index in _indices(graph, "Operators")]
        return self._ops[subgraph]

    def all_ops(self) -> list[Op]:
        return [op for subgraph in range(self.subgraph_count) for op in self.ops(subgraph)]

    def tensors_of(self, op: Op, indices: Iterable[int]) -> list[Tensor]:
        """Some of its inputs and outputs, less those that are left out."""
        return [self.tensor(op.subgraph, index) for index in indices if index != -1]

    def all_tensors(self) -> list[Tensor]:
        return [tensor for subgraph in range(self.subgraph_count) for tensor in self.tensors(subgraph)]

    def flex_ops(self) -> list[str]:
        return sorted({op.code.name for op in self.all_ops() if op.code.is_flex})

    def tensor(self, subgraph: int, index: int) -> Tensor:
        if (subgraph, index) not in self._tensors:
            with self.reading():
                graph = self._graph(subgraph)
                table = graph.Tensors(checked_index(index, graph.TensorsLength(), "tensor"))
                self._tensors[subgraph, index] = _tensor(index, table, lambda: self._marks_ranks)
        return self._tensors[subgraph, index]

    def tensors(self, subgraph: int) -> list[Tensor]:
        with self.reading():
            return [self.tensor(subgraph, index) for index in _indices(self._graph(subgraph), "Tensors")]

    def constants(self, subgraph: int) -> dict[int, Tensor]:
        """By index."""
        if subgraph not in self._constants:
            self._constants[subgraph] = {one.index: one for one in self.tensors(subgraph) if len(self.data(one.buffer))}
        return self._constants[subgraph]

    def data(self, buffer: int) -> np.ndarray:
        """Its bytes, which a large model keeps behind the flatbuffer. An activation's buffer has none."""
        with self.reading():
            table = self.root.Buffers(checked_index(buffer, self.root.BuffersLength(), "buffer"))
            if table.Offset() > 1:
                return np.frombuffer(self.content, np.uint8, table.Size(), table.Offset())
            return table.DataAsNumpy() if table.DataLength() else np.empty(0, np.uint8)

    @property
    def has_signatures(self) -> bool:
        return self.root.SignatureDefsLength() > 0

    @functools.cached_property
    def entries(self) -> dict[str, EntryPoint]:
        """By signature key. A model without signatures has one, "serving_default", under its tensors' names."""
        if not self.has_signatures:
            graph = self._graph(0)
            inputs, outputs = (self._by_name(_vector(graph, side)) for side in ("Inputs", "Outputs"))
            return {DEFAULT_SIGNATURE: EntryPoint(0, inputs, outputs)}
        entries = {}
        for index in _indices(self.root, "SignatureDefs"):
            table = self.root.SignatureDefs(index)
            inputs, outputs = (
                {decode(item(i).Name()): item(i).TensorIndex() for i in _indices(table, side)}
                for item, side in ((table.Inputs, "Inputs"), (table.Outputs, "Outputs"))
            )
            subgraph = checked_index(table.SubgraphIndex(), self.subgraph_count, "subgraph")
            entries[decode(table.SignatureKey())] = EntryPoint(subgraph, inputs, outputs)
        return entries

    def signatures(self) -> dict[str, Signature]:
        def specs(entry: EntryPoint, indices: dict[str, int]) -> dict[str, TensorSpec]:
            tensors = {name: self.tensor(entry.subgraph, index) for name, index in indices.items()}
            ranges = self._calibrated_ranges(entry) if indices is entry.inputs else {}
            # An interpreter's details list a tensor under its own name, as in serving_default_x:0.
            aliases = {name: tuple({tensor_name(one.name)} - {"", *tensors}) for name, one in tensors.items()}
            return {
                name: replace(one.spec(name), aliases=aliases[name], calibrated_range=ranges.get(one.index))
                for name, one in tensors.items()
            }

        return {
            key: Signature(key, specs(entry, entry.inputs), specs(entry, entry.outputs))
            for key, entry in self.entries.items()
        }

    def _calibrated_ranges(self, entry: EntryPoint) -> dict[int, tuple[float, float]]:
        """Of the inputs that it quantizes at once."""
        ranges = {}
        for op in self.ops(entry.subgraph):
            if op.code.name == "QUANTIZE" and op.outputs and set(op.inputs[:1]) & set(entry.inputs.values()):
                spec = self.tensor(op.subgraph, op.outputs[0]).spec()
                if spec.quantization and spec.dtype in ("int8", "uint8", "int16"):
                    ranges[op.inputs[0]] = spec.real_range()
        return ranges

    @functools.cached_property
    def _marks_ranks(self) -> bool:
        """A file from before TensorFlow 2.10 does not, as its first tensor with a shape shows."""
        graphs = map(self._graph, range(self.subgraph_count))
        tables = (graph.Tensors(index) for graph in graphs for index in _indices(graph, "Tensors"))
        return next((table.HasRank() for table in tables if table.HasRank() or table.ShapeLength()), True)

    def _has_external_weights(self) -> bool:
        has_list = hasattr(self.root, "ExternalBuffersLength") and self.root.ExternalBuffersLength() > 0
        return has_list and any(tensor.external_buffer for tensor in self.all_tensors())

    def _graph(self, subgraph: int) -> Any:
        return self.root.Subgraphs(checked_index(subgraph, self.subgraph_count, "subgraph"))

    def _op(self, graph: Any, subgraph: int, index: int) -> Op:
        table, tensor_count = graph.Operators(index), graph.TensorsLength()
        code = self.op_codes[checked_index(table.OpcodeIndex(), len(self.op_codes), "operator code")]
        inputs, outputs = _vector(table, "Inputs"), _vector(table, "Outputs")
        for tensor in (tensor for tensor in (*inputs, *outputs) if tensor != -1):
            checked_index(tensor, tensor_count, "tensor")
        name = next((decode(graph.Tensors(tensor).Name()) for tensor in outputs if tensor != -1), "")
        return Op(subgraph, index, code, inputs, outputs, name.partition(";")[0])

    def check(self) -> None:
        self.all_ops()
        self.signatures()
        # A large model keeps its weights after its structure, which a cut then leaves whole.
        for index in _indices(self.root, "Buffers"):
            table = self.root.Buffers(index)
            if (offset := table.Offset()) > 1 and (end := offset + table.Size()) > len(self.content):
                raise Corrupt(f"its weights reach byte {end:,}, and it has only {len(self.content):,}")

    def _by_name(self, indices: tuple[int, ...]) -> dict[str, int]:
        named: dict[str, int] = {}
        for position, index in enumerate(indices):
            name = tensor_name(self.tensor(0, index).name)
            named[name if name and name not in named else f"{name}#{position}"] = index
        return named
