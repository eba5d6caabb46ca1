"""Reads `expected_signatures`, which is written alike in a BUILD file and on a command line."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._options.parsing import Shape, parse_dtype, parse_shape, split_list, tensor_name

SIDES = ("inputs", "outputs")
EXAMPLE = '{"serving_default": {"inputs": {"x": "float32[?,8]"}, "outputs": {"y": "float32[?,2]"}}}'

UNKNOWN_RANK = "..."
_FLAG = "--expected_signatures"
# Types that a model can have at its edge, and that no other flag takes.
_MODEL_ONLY_DTYPES = ("int2", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "resource", "variant")


@dataclass(frozen=True)
class ExpectedTensor:
    """None accepts anything."""

    dtype: str | None
    shape: Shape | str | None  # The text is UNKNOWN_RANK.


ExpectedSignature = dict[str, dict[str, ExpectedTensor]]
"""By side ("inputs", "outputs"), then by name. A side that is left out is not checked."""


def parse_signatures(texts: Iterable[str], _: str = "") -> dict[str, ExpectedSignature]:
    """Each text is a dict like EXAMPLE, or a list of keys."""
    signatures: dict[str, ExpectedSignature] = {}
    for text in texts:
        for key, sides in _as_dict(_literal(text.strip()), {}).items():
            signature = _signature(sides)
            if signatures.setdefault(key, signature) != signature:
                raise RequestError(f"{_FLAG} describes the signature {key!r} twice. Keep one.")
    return signatures


def _literal(text: str) -> Any:
    if not re.search(r"[][{}=]", text):
        return split_list(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise _malformed(text) from None


def _as_dict(value: Any, default: Any) -> dict[str, Any]:
    """A list of names is short for a dict that says no more about them."""
    if not isinstance(value, dict | list | tuple) or not all(isinstance(name, str) for name in value):
        raise _malformed(value)
    return value if isinstance(value, dict) else dict.fromkeys(value, default)


def _signature(sides: Any) -> ExpectedSignature:
    if not isinstance(sides, dict) or not all(side in SIDES for side in sides):
        raise _malformed(sides)
    return {
        side: {tensor_name(name): _tensor(text) for name, text in _as_dict(tensors, "").items()}
        for side, tensors in sides.items()
    }


def _tensor(text: Any) -> ExpectedTensor:
    match = re.fullmatch(r"([^][]*)(\[[^][]*\])?", text.strip()) if isinstance(text, str) else None
    if not match:
        raise _malformed(text)
    dtype = match[1].strip().lower()
    if dtype and dtype not in _MODEL_ONLY_DTYPES:
        dtype = parse_dtype(dtype, _FLAG)
    shape = match[2] and (UNKNOWN_RANK if match[2][1:-1].strip() == UNKNOWN_RANK else parse_shape(match[2], _FLAG))
    return ExpectedTensor(dtype or None, shape)


def _malformed(value: Any) -> RequestError:
    return RequestError(f"{_FLAG}: cannot read {value!r}. Write a list of keys, or a dict like {EXAMPLE}.")
