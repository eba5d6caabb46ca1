"""Converts an ONNX model with onnx2tf, as its command does by default, and shortens its errors."""

import contextlib
import functools
import io
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import onnx

from tflite_testing._core.converter_log import SCRATCH_PREFIX, first_errors, scrub
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.prose import first_few
from tflite_testing._core.tensors import Signature
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.interface import converted_names, fix_sizes
from tflite_testing._frameworks.onnx.layouts import settle_layouts

_SIMPLIFIER_RUNS = 3  # As in onnx2tf.
_MAX_RECURSION = 100_000  # onnx2tf lifts the limit, so a bug in it would use up all memory.
_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
_COLOR = re.compile(r"\x1b\[[\d;]*m")
_CUSTOM_OPS = re.compile(r"Custom ops lowered: .* onnx_ops=\[(.*?)\](?: onnx_nodes=\[(.*)\])?")
_offline: list[bool] = []  # Not empty during a conversion.


def convert(source: onnx.ModelProto, wanted: Signature, channels_last: Collection[str] | None) -> bytes:
    """Converts a copy of a model to float32 TFLite, or raises ConversionFailed."""
    printed = io.StringIO()
    nodes = {converted_names(node.name)[0]: node for node in graphs.all_nodes(source.graph.node)}
    # onnx2tf rewrites the file that it is given. It prints progress bars and times.
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch, without_network():
        path = Path(scratch, "model.onnx")
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
                kept = write_copy(source, wanted, channels_last, path)
                _converter()(
                    str(path),
                    output_folder_path=scratch,
                    keep_shape_absolutely_input_names=kept or None,
                    not_use_onnxsim=True,
                    verbosity="info",
                )
            model = Path(scratch, "model_float32.tflite").read_bytes()
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(error, _COLOR.sub("", printed.getvalue()), nodes) from None
    if custom := _CUSTOM_OPS.search(_COLOR.sub("", printed.getvalue())):
        named = [_describe(nodes[name]) for name in (custom[2] or "").split(", ") if name in nodes]
        raise ConversionFailed(
            f"onnx2tf cannot convert {first_few(named, 3) if named else custom[1]} to builtin ops. It wrote a custom "
            "op instead, for which LiteRT has no kernel. Replace that op in the model, and export it again.",
            custom[0],
            said=custom[0],
        )
    return model


@contextlib.contextmanager
def without_network() -> Iterator[None]:
    """Makes every connection from Python fail. Some releases of onnx2tf download sample images."""
    _watch_sockets()
    _offline.append(True)
    try:
        yield
    finally:
        _offline.pop()


@functools.cache
def _watch_sockets() -> None:
    def refuse(event: str, _: tuple[Any, ...]) -> None:
        if _offline and event in _NETWORK_EVENTS:
            raise RuntimeError("It tried to reach the network, which a conversion may not. Use onnx2tf 2.6 or later.")

    sys.addaudithook(refuse)


def _converter() -> Callable[..., Any]:
    from onnx2tf.onnx2tf import convert as convert_file

    sys.setrecursionlimit(_MAX_RECURSION)
    return convert_file


def write_copy(
    source: onnx.ModelProto, wanted: Signature, channels_last: Collection[str] | None, path: Path
) -> list[str]:
    """Writes the model that onnx2tf is to convert, and returns the inputs whose layout it must keep."""
    model = graphs.copy_of(source)
    outputs = {value.name: value for value in model.graph.output}
    graphs.replace_all(model.graph.output, (outputs[name] for name in wanted.outputs))
    graphs.replace_all(model.graph.node, graphs.Producers(model.graph).needed_for(wanted.outputs))
    fix_sizes(model.graph, wanted)
    model = _simplified(model, path)
    graphs.name_nodes(model.graph)
    kept = settle_layouts(model.graph, wanted, channels_last)
    path.write_bytes(model.SerializeToString())
    return kept


def _simplified(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Returns the model after onnxsim, or as it is if that fails, as onnx2tf does.

    onnx2tf would look for the command on PATH, and so give another file on another machine. onnxsim can crash, so it
    runs in a child process.
    """
    import onnxsim

    if child := os.fork():
        return onnx.ModelProto.FromString(path.read_bytes()) if os.waitpid(child, 0)[1] == 0 else model
    try:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        for _ in range(_SIMPLIFIER_RUNS):
            before, model = model, onnxsim.simplify(model)[0]
            if model == before:
                break
        path.write_bytes(model.SerializeToString())
        os._exit(0)
    finally:
        os._exit(1)


def _failure(error: BaseException, printed: str, nodes: dict[str, onnx.NodeProto]) -> ConversionFailed:
    """Shortens an error of onnx2tf to its first cause, and the node that it was at."""
    while error.__cause__:
        error = error.__cause__
    errors = "\n".join(re.findall(r"(?m)^ERROR: *(.*)", printed))
    text = errors or f"It called sys.exit({error})." if isinstance(error, SystemExit) else _text_of(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    node = next(filter(None, (nodes.get(_node_argument(frame)) for frame, _ in reversed(frames))), None)
    stack = [f"  {frame.f_globals['__name__']}, line {line}, in {frame.f_code.co_name}" for frame, line in frames]
    said, where = first_errors(text), f" at {_describe(node)}" if node else ""
    return ConversionFailed(f"onnx2tf failed{where}: {said}", scrub("\n".join([*stack, text])), said=said)


def _text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _node_argument(frame: FrameType) -> str:
    """Returns the name of the node that a function was called with, or "". A loop's variable outlives its loop."""
    code = frame.f_code
    is_argument = "node" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return str(getattr(frame.f_locals.get("node"), "name", "")) if is_argument else ""


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.name} (an ONNX {node.op_type} node)"
