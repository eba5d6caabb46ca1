"""Reads the structure of a TFLite model through LiteRT's schema, without copying its weights."""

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
from tflite_testing._tflite import bundle, onnx_names
from tflite_testing._tflite.module_names import module_of_tensor
from tflite_testing._tflite.packing import ScratchFile, inline_weights, schema, unpack

BUILTIN_NAMES = {value: name for name, value in vars(schema.BuiltinOperator).items() if not name.startswith("_")}
DTYPE_NAMES = {value: name.lower() for name, value in vars(schema.TensorType).items() if not name.startswith("_")}

Self = TypeVar("Self", bound="Flatbuffer")
# The runtime's own verifier stops at this many tables, and a corrupt length would keep us reading for hours.
MAX_ITEMS = 1_000_000


class Corrupt(ValueError):
    """The file is inconsistent. The message says how, and `Flatbuffer.reading` adds the file's name."""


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
    """One operator of a model, identified by its subgraph and its index there."""

    subgraph: int
    index: int
    code: OpCode
    inputs: tuple[int, ...]  # Tensor indices. -1 is an omitted optional input.
    outputs: tuple[int, ...]
    layer: str  # A PyTorch module, an ONNX node, or else the first of the fused layers in the output's name.

    @property
    def position(self) -> str:
        """The op's number as TensorFlow's model analyzer prints it, such as "Op#4"."""
        return f"Subgraph#{self.subgraph} Op#{self.index}" if self.subgraph else f"Op#{self.index}"

    @property
    def label(self) -> str:
        return f"{self.position} {self.code.name}"


@dataclass(frozen=True)
class Tensor:
    """The metadata of one tensor of a subgraph. In `shape`, None is a dynamic dimension."""

    index: int
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    buffer: int
    is_variable: bool
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    has_scale_tensor: bool = False  # It is quantized blockwise, with its scales in another tensor.
    has_rank: bool = True  # If false, the rank is unknown and `shape` is empty, like a scalar's.
    external_buffer: int = 0  # The id of its buffer, if its values are in another file.

    @property
    def short_name(self) -> str:
        """Its name for messages. One from litert-torch has hundreds of characters, and says nothing more."""
        return "the tensor" if module_of_tensor(self.name) else self.name

    @property
    def is_quantized(self) -> bool:
        return (any(self.scales) or self.has_scale_tensor) and is_integer(self.dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape before any resizing, in which each dynamic dimension is 1."""
        return tuple(1 if size is None else size for size in self.shape)

    @property
    def stored_size(self) -> int:
        return math.prod(self.stored_shape)

    def spec(self, name: str = "") -> TensorSpec:
        """Returns the tensor as a TensorSpec called `name`. Only per-tensor quantization is included."""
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
    """Decodes a string field of the schema. An absent field gives "", and invalid UTF-8 is replaced."""
    return (value or b"").decode(errors="replace")


def checked_count(count: int, what: str) -> int:
    """Returns `count`, or raises Corrupt if it is too large for a valid model."""
    if count > MAX_ITEMS:
        raise Corrupt(f"it claims {count:,} {what}, but the limit is {MAX_ITEMS:,}")
    return count


def listed(values: Any) -> list[Any]:
    """Converts a vector field of a schema object, which may be None or a NumPy array, to a list."""
    if isinstance(values, np.ndarray):
        checked_count(len(values), "entries in one list")
        return values.tolist()
    return list(values or ())


def checked_index(index: int, count: int, what: str) -> int:
    """Returns `index`, or raises Corrupt if it is out of range. The schema's accessors do not check bounds."""
    if not 0 <= index < count:
        raise Corrupt(f"it refers to {what} {index}, but has only {count}")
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
    """A read-only view of a TFLite model. `root` is the schema's Model table, for anything not offered here."""

    inlines_weights = True
    weight_files: tuple[str, ...] = ()  # The model's external weight files. `content` includes their weights.
    other_bytes = 0  # The size of the rest of the .litertlm file that the model came from.
    scratch: ScratchFile | None = None  # Keeps the temporary file at `path` alive.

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
        """Opens a model from a path or from bytes, and raises RequestError if its ops or signatures are corrupt.

        Other tensors are checked when they are first read. For a model with external weight files, this returns a
        temporary copy that includes the weights. For a .litertlm file, it returns the model that prefills and decodes.
        """
        content: Any = model
        path = model if isinstance(model, Path) else None
        if path is not None:
            check_model_file(path, "TFLite model")
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if bundle.is_bundle(path):
                return cls.from_bundle(bundle.Bundle(path))
        if content[4:8] != b"TFL3":
            raise RequestError(
                f"{path or 'The model'} is not a TFLite model: it lacks the TFL3 identifier. Give a .tflite file."
            )
        flatbuffer = cls(content, path)
        with flatbuffer.reading():
            flatbuffer.check()
            if not (cls.inlines_weights and flatbuffer._has_external_weights()):
                return flatbuffer
            tables = unpack(content)
        weight_files = tuple(inline_weights(tables, path))
        scratch = ScratchFile(tables)
        inlined = cls(scratch.content, scratch.path)
        inlined.name, inlined.weight_files, inlined.scratch = flatbuffer.name, weight_files, scratch
        return inlined

    @classmethod
    def from_bundle(cls: type[Self], whole: bundle.Bundle, role: str = bundle.DECODER) -> Self:
        """Opens a temporary copy of one model of a .litertlm file, since the interpreter can map only a whole file."""
        if (content := whole.model(role))[4:8] != b"TFL3":
            raise RequestError(f"{whole.path} is corrupt: its {role} model lacks the TFL3 identifier. Export it again.")
        scratch = ScratchFile(content)
        model = cls(scratch.content, scratch.path)
        model.name, model.other_bytes, model.scratch = str(whole.path), whole.size - len(content), scratch
        with model.reading():
            model.check()
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the model as its path if it has one, so that its bytes are not sent to a worker."""
        origin = {"name": self.name, "weight_files": self.weight_files} if self.scratch else None
        return Flatbuffer.read, (self.path or self.content,), origin

    def as_model_arguments(self) -> dict[str, Any]:
        """Returns the `model_path` or `model_content` argument for the interpreter and TensorFlow's analyzer.

        Both accept a path only if it is valid UTF-8.
        """
        has_path = self.path is not None and str(self.path).isprintable()
        return {"model_path": str(self.path)} if has_path else {"model_content": bytes(self.content)}

    def has_bytes_of(self, other: Path | bytes) -> bool:
        """Returns whether `other` is the same model, byte for byte, including any external weights."""
        content = other.read_bytes() if isinstance(other, Path) else other
        if (self.weight_files or self.other_bytes) and isinstance(other, Path) and content:
            content = Flatbuffer.read(other).content
        return len(content) == len(self.content) and self.content[:] == content[:]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns the errors that the schema's accessors raise on a damaged file into a RequestError."""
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
    def is_from_onnx2tf(self) -> bool:
        return (self.root.Description() or b"").startswith(onnx_names.DESCRIPTION)

    @functools.cached_property
    def is_narrowed_to_half(self) -> bool:
        """Whether it is a float16 file of onnx2tf, in which the activations and the interface are float16 too."""
        dtypes = {tensor.dtype for tensor in self.all_tensors()} if self.is_from_onnx2tf else set()
        return "float16" in dtypes and "float32" not in dtypes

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
        """Returns the tensors at `indices` in the op's subgraph, skipping omitted optional ones (-1)."""
        return [self.tensor(op.subgraph, index) for index in indices if index != -1]

    def all_tensors(self) -> list[Tensor]:
        return [tensor for subgraph in range(self.subgraph_count) for tensor in self.tensors(subgraph)]

    def flex_ops(self) -> list[str]:
        """Returns the sorted names of the Flex op types that the model uses."""
        return sorted({op.code.name for op in self.all_ops() if op.code.is_flex})

    def tensor(self, subgraph: int, index: int) -> Tensor:
        if (subgraph, index) not in self._tensors:
            with self.reading():
                graph = self._graph(subgraph)
                table = graph.Tensors(checked_index(index, graph.TensorsLength(), "tensor"))
                self._tensors[subgraph, index] = _tensor(index, table, lambda: self._records_has_rank)
        return self._tensors[subgraph, index]

    def tensors(self, subgraph: int) -> list[Tensor]:
        with self.reading():
            return [self.tensor(subgraph, index) for index in _indices(self._graph(subgraph), "Tensors")]

    def constants(self, subgraph: int) -> dict[int, Tensor]:
        """Returns the tensors of a subgraph that have stored data, by tensor index."""
        if subgraph not in self._constants:
            with_data = (tensor for tensor in self.tensors(subgraph) if len(self.data(tensor.buffer)))
            self._constants[subgraph] = {tensor.index: tensor for tensor in with_data}
        return self._constants[subgraph]

    def data(self, buffer: int) -> np.ndarray:
        """Returns the bytes of a buffer, even if they are stored after the flatbuffer. An activation's are empty."""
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
        """The entry points by signature key. A model without signatures gets "serving_default", with tensor names.

        A signature that lists no inputs, or no outputs, gets those of its subgraph in the same way.
        """
        if not self.has_signatures:
            return {DEFAULT_SIGNATURE: EntryPoint(0, self._by_name(0, "Inputs"), self._by_name(0, "Outputs"))}
        entries = {}
        for index in _indices(self.root, "SignatureDefs"):
            table = self.root.SignatureDefs(index)
            subgraph = checked_index(table.SubgraphIndex(), self.subgraph_count, "subgraph")
            inputs, outputs = (
                {decode(item(i).Name()): item(i).TensorIndex() for i in _indices(table, side)}
                or self._by_name(subgraph, side)
                for item, side in ((table.Inputs, "Inputs"), (table.Outputs, "Outputs"))
            )
            entries[decode(table.SignatureKey())] = EntryPoint(subgraph, inputs, outputs)
        return entries

    def incomplete_signatures(self) -> list[str]:
        """Returns the keys of the signatures that list none of their subgraph's inputs, or none of its outputs."""
        found = []
        for table in map(self.root.SignatureDefs, _indices(self.root, "SignatureDefs")):
            entry = self.entries[key := decode(table.SignatureKey())]
            if (entry.inputs and not table.InputsLength()) or (entry.outputs and not table.OutputsLength()):
                found.append(key)
        return found

    def signatures(self) -> dict[str, Signature]:
        """Returns the specs of each signature's inputs and outputs, by signature key."""

        def specs(entry: EntryPoint, indices: dict[str, int]) -> dict[str, TensorSpec]:
            tensors = {name: self.tensor(entry.subgraph, index) for name, index in indices.items()}
            ranges = self._calibrated_ranges(entry) if indices is entry.inputs else {}
            # An interpreter's details list a tensor under its own name, as in serving_default_x:0.
            aliases = {name: tuple({tensor_name(tensor.name)} - {"", *tensors}) for name, tensor in tensors.items()}
            return {
                name: replace(
                    tensor.spec(name),
                    aliases=aliases[name],
                    calibrated_range=ranges.get(tensor.index),
                    is_narrowed=tensor.dtype == "float16" and self.is_narrowed_to_half,
                )
                for name, tensor in tensors.items()
            }

        return {
            key: Signature(key, specs(entry, entry.inputs), specs(entry, entry.outputs))
            for key, entry in self.entries.items()
        }

    def _calibrated_ranges(self, entry: EntryPoint) -> dict[int, tuple[float, float]]:
        """Returns the real range of each input that goes directly into a QUANTIZE op, by tensor index."""
        ranges = {}
        for op in self.ops(entry.subgraph):
            if op.code.name == "QUANTIZE" and op.outputs and set(op.inputs[:1]) & set(entry.inputs.values()):
                spec = self.tensor(op.subgraph, op.outputs[0]).spec()
                if spec.quantization and spec.dtype in ("int8", "uint8", "int16"):
                    ranges[op.inputs[0]] = spec.real_range()
        return ranges

    @functools.cached_property
    def _records_has_rank(self) -> bool:
        """Whether the file's first tensor with a shape sets `has_rank`. Files from before TensorFlow 2.10 do not."""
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
        if self.is_from_onnx2tf:
            weights = (decode(graph.Tensors(tensor).Name()) for tensor in inputs[1:] if tensor != -1)
            return Op(subgraph, index, code, inputs, outputs, onnx_names.node_of_op(code.name, name, weights))
        return Op(subgraph, index, code, inputs, outputs, module_of_tensor(name, code.name) or name.partition(";")[0])

    def check(self) -> None:
        """Reads every op and signature and checks the buffers' bounds, so that a corrupt file raises an error early."""
        self.all_ops()
        self.signatures()
        # A large model stores its weights after its structure, so a truncated file can pass the checks above.
        for index in _indices(self.root, "Buffers"):
            table = self.root.Buffers(index)
            if (offset := table.Offset()) > 1 and (end := offset + table.Size()) > len(self.content):
                raise Corrupt(f"its weights reach byte {end:,}, but it has only {len(self.content):,}")

    def _by_name(self, subgraph: int, side: str) -> dict[str, int]:
        """Returns a subgraph's "Inputs" or "Outputs" by the names of their tensors."""
        named: dict[str, int] = {}
        for position, index in enumerate(_vector(self._graph(subgraph), side)):
            name = tensor_name(self.tensor(subgraph, index).name)
            named[name if name and name not in named else f"{name}#{position}"] = index
        return named
