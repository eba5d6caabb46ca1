"""Tells PyTorch's file formats apart, and reads a .pt2 archive without PyTorch, so that no code in it runs.

`torch.export.load` trusts a file. It unpickles objects, loads compiled libraries, evaluates size expressions and guards
as Python, imports the modules that it names, and pastes its names into generated code. So PyTorch gets only a copy with
the parts that it needs, and each text in that copy has been checked.
"""

import ast
import contextlib
import enum
import io
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tflite_testing._core.errors import RequestError
from tflite_testing._core.names import as_identifier
from tflite_testing._core.prose import one_line

EXPORT = 'torch.export.save(torch.export.export(model.eval(), (example_input,)), "model.pt2")'

_PROGRAMS = ("models/model.json", "serialized_exported_program.json")  # The second is that of PyTorch 2.7 and older.
_OTHER_PARTS = re.compile(
    r"archive_(format|version)|byteorder|version|\.data/\w+|serialized_\w+\.pt|"
    r"data/(weights|constants|sample_inputs)/[\w.]+"
)
_EXAMPLE = re.compile(r"data/sample_inputs/.*|serialized_example_inputs\.pt")
_FREE_TEXT = ("metadata", "as_string", "as_strings", "torch_version", "treespec_namedtuple_fields")
# Under the first two keys any word can be a name. Under the others, a string argument is pasted into a guard.
_WITHOUT_FREE_TEXT = ("config", "tensor_values", "inputs", "value")
_IDENTIFIERS = ("name", "as_name", "forward_arg_names", "user_input_name")
PLAIN_TEXT = re.compile(r"[^'\"\\(){}\r\n]*")
_OPERATOR = re.compile(
    r"torch\.ops\.(?!_|load_library|import_module)\w+\.\w+(\.\w+)?|torch\.sym_\w+|(_operator|math)\.\w+"
)
_USES_FILES = re.compile(r"torch\.ops\.aten\.(from_file|save)\b.*")
_CONTROL_FLOW = re.compile(
    r"cond|while_loop|map_impl|(associative_)?scan|wrap_with_(set_grad_enabled|autocast)|flex_attention|"
    r"auto_functionalized(_v2)?|invoke_subgraph|out_dtype"
)
# What a size expression or a guard may call or read. SymPy's own names start with a capital letter.
_FUNCTIONS = re.compile(r"[A-Z]\w*|floor|ceiling|min|max|abs|int|float|round|sym_\w+")
_ATTRIBUTES = ("size", "stride", "storage_offset", "item", "floor", "ceil", "trunc")
_EXPRESSIONS = (ast.Expression, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Tuple)
_OTHER_SYNTAX = (*_EXPRESSIONS, ast.keyword, ast.operator, ast.boolop, ast.unaryop, ast.cmpop, ast.Load)


class TorchFormat(enum.Enum):
    """A file format of PyTorch. The value says what it lacks, and ends in the code that gives a `model` to export."""

    EXPORTED = ""
    STATE_DICT = (
        "holds only weights, such as a state_dict, and no graph. Build the model, load the weights, and export it:\n"
        "  model.load_state_dict(torch.load({path}))"
    )
    SAFETENSORS = STATE_DICT.replace("torch.load", "safetensors.torch.load_file")
    MODULE = (
        "is a pickled module, which has no graph and runs code when loaded. Export it where its class is defined:\n"
        "  model = torch.load({path}, weights_only=False)"
    )
    TORCHSCRIPT = (
        "is TorchScript, which litert-torch does not convert. Export the nn.Module that it was made from:\n"
        "  model = YourModule()  # With its weights."
    )
    CHECKPOINT = (
        "is a Hugging Face checkpoint, which has weights and no graph. If it generates text, use `llm`, or "
        "tflite_llm_test. Otherwise load it, and export it:\n"
        "  model = transformers.AutoModel.from_pretrained({path})"
    )


def format_of(model: Path | bytes) -> TorchFormat | None:
    """Returns the format of a PyTorch file or folder, or None if it belongs to another framework."""
    if isinstance(model, Path) and model.is_dir():
        has_weights = any(model.glob("*.safetensors")) or any(model.glob("pytorch_model*.bin"))
        return TorchFormat.CHECKPOINT if has_weights and not (model / "saved_model.pb").exists() else None
    with io.BytesIO(model) if isinstance(model, bytes) else model.open("rb") as file:
        head = file.read(1 << 16)
        if head[:1] == b"\x80" and head[2:4] == b"\x8a\x0a":  # Before PyTorch 1.6, a pickle of a magic number.
            return _format_of_pickle(head)
        if head[6:10] == b'\0\0{"':  # A safetensors file starts with the length of its JSON header.
            return TorchFormat.SAFETENSORS
        with contextlib.suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(file) as archive:
            parts = _parts(archive)
            if "archive_format" in parts or _PROGRAMS[1] in parts:
                return TorchFormat.EXPORTED
            if "constants.pkl" in parts:
                return TorchFormat.TORCHSCRIPT
            return _format_of_pickle(archive.read(parts["data.pkl"])) if "data.pkl" in parts else None
    is_named_so = isinstance(model, Path) and model.suffix.lower() in (".pt2", ".pt", ".pth", ".ptl")
    return TorchFormat.EXPORTED if is_named_so else None  # It is damaged, as reading it will say.


class ProgramArchive:
    """A .pt2 file. The constructor raises RequestError if it is something else, or if it would run code unasked.

    `program` is its graph as JSON data, with the user's own containers of inputs and outputs replaced by dicts and
    tuples, so that their classes are not needed.
    """

    def __init__(self, path: Path, allows_code: bool) -> None:
        self._path, kind = path, format_of(path)
        if kind and kind is not TorchFormat.EXPORTED:
            reason = kind.value.format(path=repr(str(path)))
            raise RequestError(f"{path} {reason}\n  {EXPORT}\nThen give model.pt2 as the model.")
        try:
            with zipfile.ZipFile(path) as archive:
                parts = _parts(archive)
                if (name := next((name for name in _PROGRAMS if name in parts), None)) is None:
                    raise RequestError(
                        f"{path} holds no exported program: it may have only code compiled by AOTInductor. "
                        f"Save the program itself:\n  {EXPORT}"
                    )
                self._program_name, self.program = name, json.loads(archive.read(parts[name]))
                configs = [json.loads(archive.read(parts[name])) for name in parts if name.endswith("_config.json")]
            _use_builtin_containers(self.program)
            code = None if allows_code else next(_code_in([self.program, *configs]), None)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise RequestError(
                f"{path} is not a .pt2 file, or is damaged: {error}. Save it again:\n  {EXPORT}"
            ) from None
        if code:
            raise RequestError(
                f"Loading {path} could run code from it, since it has {code}. If you trust the file, set "
                "allow_unsafe_torch (--allow_unsafe_torch)."
            )

    @property
    def torch_version(self) -> str:
        """The release of PyTorch that saved the file."""
        return one_line(str(self.program.get("torch_version", "")))

    def op_namespaces(self) -> set[str]:
        """Returns the namespaces of the program's ops, such as "aten"."""
        targets = (text for key, text in _texts(self.program) if key == "target" and text.startswith("torch.ops."))
        return {target.split(".")[2] for target in targets}

    def write_copy(self, path: Path, keeps_example: Callable[[BinaryIO], bool]) -> None:
        """Writes an archive with only the checked program, its tensors, and its example if that is to be kept."""
        root = "model/" if self._program_name == _PROGRAMS[0] else ""
        with zipfile.ZipFile(self._path) as archive, zipfile.ZipFile(path, "w") as copy:
            copy.writestr(root + self._program_name, json.dumps(self.program))
            for name, entry in _parts(archive).items():
                if _EXAMPLE.fullmatch(name) and not keeps_example(io.BytesIO(archive.read(entry))):
                    copy.writestr(root + name, b"")
                elif _OTHER_PARTS.fullmatch(name):
                    with archive.open(entry) as part, copy.open(root + name, "w", force_zip64=True) as new_part:
                        shutil.copyfileobj(part, new_part, 1 << 20)


def _parts(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns an archive's files by their names below its one top folder, if it has one."""
    return {entry.filename.split("/", 1)[-1]: entry for entry in archive.infolist()}


def _format_of_pickle(content: bytes) -> TorchFormat:
    return TorchFormat.MODULE if b"_forward_hooks" in content else TorchFormat.STATE_DICT


def _use_builtin_containers(program: dict[str, Any]) -> None:
    named_tuples = program["graph_module"].get("treespec_namedtuple_fields") or {}

    def builtin(spec: dict[str, Any]) -> dict[str, Any]:
        if spec["type"] is None:
            return {"type": None, "context": None, "children_spec": []}
        children, keys = [builtin(child) for child in spec["children_spec"]], spec["context"]
        if isinstance(keys, dict):  # A defaultdict.
            keys = keys.get("dict_context")
        elif spec["type"] == "collections.namedtuple":
            keys = named_tuples.get(keys, {}).get("field_names")
        elif isinstance(keys, str):
            with contextlib.suppress(ValueError):
                keys = json.loads(keys)
        if isinstance(keys, list) and keys and isinstance(keys[0], list):  # A dataclass lists its empty fields too.
            keys = keys[0]
        if isinstance(keys, list) and len(keys) == len(children):
            names = [key if isinstance(key, int) else as_identifier(str(key)) for key in keys]
            return {"type": "builtins.dict", "context": json.dumps(names), "children_spec": children}
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}

    for call in program["graph_module"]["module_call_graph"]:
        for side in ("in_spec", "out_spec") if call["signature"] else ():
            version, spec = json.loads(call["signature"][side])
            call["signature"][side] = json.dumps([version, builtin(spec)])


def _texts(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string in JSON data that PyTorch may interpret, with its key. A key itself has the key ""."""
    if isinstance(data, str):
        yield key, data
    elif isinstance(data, list):
        for item in data:
            yield from _texts(item, key)
    elif isinstance(data, dict):
        for name, value in data.items():
            yield ("expr_str" if key == "range_constraints" else ""), name
            if name == "use_pickle":
                yield name, str(bool(value))
            elif name not in _FREE_TEXT or key in _WITHOUT_FREE_TEXT:
                yield from _texts(value, name)


def _code_in(data: Any) -> Iterator[str]:
    """Yields a description of each part of a program or a list of tensors through which code could run."""
    for key, text in _texts(data):
        if key == "use_pickle":
            if text == "True":
                yield "a pickled object among its weights"
        elif key == "path_name" and not re.fullmatch(r"(weight|tensor)_\d+", text):
            yield "a pickled object among its constants"
        elif key in ("target", "as_operator"):
            _, is_control_flow, name = text.partition("torch.ops.higher_order.")
            is_safe = _CONTROL_FLOW.fullmatch(name) if is_control_flow else _OPERATOR.fullmatch(text)
            if not is_safe or _USES_FILES.fullmatch(text) or (key == "as_operator" and "torch.ops." not in text):
                yield f"the op {text[:80]!r}"
        elif key in ("expr_str", "guards_code"):
            if not _is_arithmetic(text):
                yield f"the expression {text[:80]!r}"
        elif key not in ("in_spec", "out_spec"):  # Those have been rewritten.
            allowed = r"\w*" if key in _IDENTIFIERS else PLAIN_TEXT
            if not re.fullmatch(allowed, text):
                yield f"the name {text[:80]!r}"


def _is_arithmetic(text: str) -> bool:
    """Says whether a Python expression only computes with sizes."""

    def is_safe(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id=name)):
                return bool(_FUNCTIONS.fullmatch(name))
            case ast.Call(func=function):
                return isinstance(function, ast.Attribute)
            case ast.Attribute(attr=name):
                return name in _ATTRIBUTES
            case ast.Name(id=name):
                return bool(
                    _FUNCTIONS.fullmatch(name) or re.fullmatch(r"[a-z]{1,3}\d+|math|inf|true|false|int_oo|oo", name)
                )
            case ast.Constant(value=value):
                return not isinstance(value, str | bytes) or bool(re.fullmatch(r"\w*|[-+.e\d]+", str(value)))
        return isinstance(node, _OTHER_SYNTAX)

    try:
        tree = ast.parse(text, mode="eval")
        keys = [node.slice for node in ast.walk(tree) if isinstance(node, ast.Subscript)]
        plain = {key for key in keys if isinstance(key, ast.Constant) and PLAIN_TEXT.fullmatch(str(key.value))}
        return "#" not in text and "\n" not in text and all(is_safe(node) or node in plain for node in ast.walk(tree))
    except SyntaxError:
        return False
