"""Reads and writes a case's text files, `_tests.txt` and `.inputs`, in the format of TensorFlow's `lite/testing`.

A tensor's values are flattened and joined by commas.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tflite_testing._core.tensors import dtype_name, is_inexact, numpy_dtype, pack_strings, unpack_strings
from tflite_testing._optests.archive.cases import ExampleCall
from tflite_testing._options.parsing import split_list

_TOKEN = re.compile(r'\s*(?:(\w+)\s*(?:(\{)|:\s*(?:"([^"]*)"|([^\s{}"]+)))|(\})|\Z)')
_MAX_DEPTH = 2

_Block = list[tuple[str, "str | _Block"]]

# The fewest digits that round-trip every value.
_FORMATS = {"float64": "%.17g,", "complex64": "%.9g%+.9gj,", "complex128": "%.17g%+.17gj,"}
_ZERO_DECIMALS = re.compile(r"\.0*(?=\s*(,|$))")


@dataclass
class Invocation:
    """One `invoke` block, with the input shapes that earlier `reshape` blocks set.

    Values stay as text, because only the model knows their types. `zeroed` names the inputs that `init_state` clears.
    """

    shapes: dict[str, tuple[int, ...]]
    zeroed: list[str]
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    output_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class Script:
    """A parsed `_tests.txt`: the model's file name, and the calls to make."""

    model: str
    invocations: list[Invocation]


def load_model_line(model_name: str) -> str:
    return f'load_model: "{model_name}"\n'


def format_calls(calls: Sequence[ExampleCall]) -> tuple[str, str]:
    """Returns the text of a case's `_tests.txt` without its first line, and the text of its `.inputs`."""
    steps, rows = [], [f"test_cases,{len(calls)}\n"]
    for call in calls:
        steps.append("reshape {\n")
        steps += [_pair("input", name, format_sizes(array.shape)) for name, array in call.inputs.items()]
        steps.append("}\ninvoke {\n")
        for side, tensors in (("input", call.inputs), ("output", call.outputs)):
            rows.append(f"{side}s,{len(tensors)}\n")
            for name, array in tensors.items():
                values, sizes = format_values(array), format_sizes(array.shape)
                rows.append(f"name,{name}\ndtype,{array.dtype}\nshape,{sizes}\nvalues,{values}\n")
                steps.append(_pair(side, name, values))
                if side == "output":
                    steps.append(_pair("output_shape", name, sizes))
        steps.append("}\n")
    return "".join(steps), "".join(rows)


def _pair(kind: str, key: str, value: str) -> str:
    return f'  {kind} {{\n    key: "{key}"\n    value: "{value}"\n  }}\n'


def parse_script(text: str) -> Script:
    """Parses the text of a `_tests.txt`. Raises ValueError if it is malformed."""
    models, invocations = [], []
    shapes: dict[str, tuple[int, ...]] = {}
    zeroed: list[str] = []
    for name, content in _parse_block(_tokens(text), depth=0):
        if name == "load_model" and isinstance(content, str):
            models.append(content)
        elif name == "init_state" and isinstance(content, str):
            zeroed = zeroed + split_list(content)
        elif name == "reshape" and isinstance(content, list):
            shapes = shapes | {key: parse_sizes(value) for _, key, value in _pairs(content, ("input",))}
        elif name == "invoke" and isinstance(content, list):
            invocations.append(_invocation(content, shapes, zeroed))
            zeroed = []
        else:
            raise ValueError(
                f"{name} is not one of load_model: ..., init_state: ..., reshape {{...}} and invoke {{...}}"
            )
    if len(models) != 1:
        raise ValueError(f"it must have one load_model, and has {len(models)}")
    if not any(invocation.outputs for invocation in invocations):
        raise ValueError("it has no invoke with an output, so nothing would be compared")
    return Script(models[0], invocations)


def _invocation(block: _Block, shapes: dict[str, tuple[int, ...]], zeroed: list[str]) -> Invocation:
    texts: dict[str, dict[str, str]] = {"input": {}, "output": {}, "output_shape": {}}
    for kind, key, value in _pairs([item for item in block if item[0] != "id"], tuple(texts)):
        if key in texts[kind]:
            raise ValueError(f"an invoke has the {kind} {key} twice")
        texts[kind][key] = value
    output_shapes = {key: parse_sizes(value) for key, value in texts["output_shape"].items()}
    return Invocation(shapes, zeroed, texts["input"], texts["output"], output_shapes)


def _pairs(block: _Block, kinds: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    for kind, content in block:
        fields = dict(content) if isinstance(content, list) else {}
        if kind not in kinds or fields.keys() != {"key", "value"}:
            raise ValueError(f"expected {' or '.join(kinds)} {{ key: ... value: ... }}, but found {kind}")
        yield kind, str(fields["key"]), str(fields["value"])


def _tokens(text: str) -> Iterator[re.Match[str]]:
    position = 0
    while token := _TOKEN.match(text, position):
        if token.lastindex is None:
            return
        yield token
        position = token.end()
    rest = text[position:].lstrip()
    line = text.count("\n", 0, len(text) - len(rest)) + 1
    raise ValueError(f"line {line} cannot be parsed: {rest[:40]!r}")


def _parse_block(tokens: Iterator[re.Match[str]], depth: int) -> _Block:
    block: _Block = []
    for token in tokens:
        name, opening, quoted, bare, closing = token.groups()
        if closing and depth:
            return block
        if closing or (opening and depth == _MAX_DEPTH):
            raise ValueError(f"it has a stray {closing or opening}")
        block.append((name, _parse_block(tokens, depth + 1) if opening else bare or quoted))
    if depth:
        raise ValueError("it ends inside a block")
    return block


def format_values(array: np.ndarray) -> str:
    """Returns the array's values as comma-separated text without loss of precision, or as hex for strings."""
    dtype = dtype_name(array)
    if dtype == "string":
        return pack_strings(array).hex()
    flat = array.ravel()
    if dtype.startswith("complex"):
        flat = np.stack([flat.real, flat.imag], axis=1).ravel()
    value_format = _FORMATS.get(dtype, "%.9g," if is_inexact(dtype) else "%d,")
    # One formatting call for the whole tensor is several times faster than one for each value.
    return (value_format * array.size % tuple(flat.tolist()))[:-1]


def parse_values(text: str, dtype: str) -> np.ndarray:
    """Parses comma-separated values into a flat array of `dtype`.

    The array is float64 if an integer or boolean `dtype` cannot hold the values. Raises ValueError for malformed text.
    """
    if dtype == "string":
        return unpack_strings(bytes.fromhex(text))
    if not text.strip():
        return np.empty(0, numpy_dtype(dtype))
    if dtype.startswith("complex"):
        return np.array([complex(word) for word in text.split(",")], dtype)
    if is_inexact(dtype):
        with np.errstate(over="ignore"):
            return np.array(text.split(","), np.float64).astype(numpy_dtype(dtype))
    integers = _parse_integers(text)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if integers is None or min(integers) < low or max(integers) > high:
        return np.array(text.split(","), np.float64)
    return np.array(integers, dtype)


def _parse_integers(text: str) -> list[int] | None:
    """Parses comma-separated integers, or returns None if a value is not an integer.

    It never goes through a float, which would lose the last digits of a 64-bit value.
    """
    try:
        return list(map(int, _ZERO_DECIMALS.sub("", text).split(",")))
    except ValueError:
        return None


def format_sizes(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


def parse_sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(int(word) for word in text.split(",")) if text.strip() else ()
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {text} has a negative size")
    return sizes
