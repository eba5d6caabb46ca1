"""Parses the lists, dicts, shapes, types and numbers in flag values, and accepts their common spellings."""

import re
from collections.abc import Collection, Iterable

from tflite_testing._core.errors import RequestError, nearest

Shape = tuple[int | None, ...]
Release = tuple[int, int, int]

DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_DTYPE_WORDS = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "int": "int32",
    "str": "string",
    "quantized_uint8": "uint8",
}
_UNKNOWN_DIMENSION = ("none", "-1", "?")


def split_list(text: str) -> list[str]:
    """Splits text at commas, and drops spaces and empty items: `a, b,` gives ["a", "b"]."""
    return [item.strip() for item in text.split(",") if item.strip()]


def tensor_name(text: str) -> str:
    """Normalizes a tensor's name by removing a `:0` suffix: `x:0` becomes `x`, while `x:1` is unchanged."""
    return text.strip().removesuffix(":0")


def parse_dtype(word: str, flag: str) -> str:
    """Returns the NumPy name (or "string") of a type written as `float`, `DT_FLOAT`, `tf.float32` or similar."""
    name = re.sub(r"^(dt_|tf\.|np\.)", "", word.strip().lower())
    name = _DTYPE_WORDS.get(name, name)
    if name not in DTYPES:
        raise RequestError(f"{flag}: {word.strip()!r} is not a type. {nearest(name, DTYPES)}")
    return name


def parse_shape(text: str, flag: str) -> Shape:
    """Parses a shape: `1, ?, 3` gives (1, None, 3). Brackets are allowed, and empty text is a scalar's shape."""
    dimensions: list[int | None] = []
    for word in split_list(text.strip().strip("[]()")):
        if word.lower() in _UNKNOWN_DIMENSION:
            dimensions.append(None)
        elif word.isdecimal():
            dimensions.append(int(word))
        else:
            raise RequestError(
                f"{flag}: {word!r} in the shape {text.strip()!r} is not a size. Write a shape as 1,8,8,3, "
                "with None, -1 or ? for a dynamic dimension, and a colon between shapes."
            )
    return tuple(dimensions)


def parse_shapes(text: str, flag: str) -> list[Shape]:
    """Parses shapes that are separated by colons, such as `1,8:1,?`."""
    return [parse_shape(part, flag) for part in text.split(":")]


def parse_dict(texts: Iterable[str], flag: str, example: str) -> dict[str, str]:
    """Parses `name=value,name=value` from each use of a flag into one dict. A value may contain commas."""
    entries: dict[str, str] = {}
    for text in texts:
        for entry in re.split(r",(?=[^,=]*=)", text.strip().rstrip(",")) if text.strip() else ():
            written_name, equals, value = entry.partition("=")
            name = tensor_name(written_name)
            if not equals or not name:
                raise RequestError(f"{flag}: {entry.strip()!r} is not name=value. Write it as {flag}={example}.")
            if entries.setdefault(name, value.strip()) != value.strip():
                raise RequestError(f"{flag} gives {name!r} two values, {entries[name]} and {value.strip()}. Keep one.")
    return entries


def parse_number(text: str, flag: str) -> int | float:
    """Parses a finite number. An integer is returned as an int, so that a 64-bit value loses no digits."""
    word = text.strip()
    if re.fullmatch(r"[+-]?\d+", word):
        return int(word)
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", word) and abs(float(word)) != float("inf"):
        return float(word)
    raise RequestError(f"{flag}: {word!r} is not a finite number. Write it as 3, -0.5 or 1e-4.")


def parse_choice(word: str, choices: Collection[str], what: str) -> str:
    """Returns `word` if it is one of `choices`, and otherwise raises RequestError with a suggestion.

    `what` starts the message, as in "--format: there is no format".
    """
    if word not in choices:
        raise RequestError(f"{what} {word!r}. {nearest(word, choices)}")
    return word


def parse_release(text: str | None) -> Release | None:
    """Parses a version number, or returns None. `2.14`, `v2.14.0` and `2.14.0-rc1` all give (2, 14, 0)."""
    match = re.fullmatch(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?(?:[-.]?[a-z][\w.]*)?", (text or "").strip().lower())
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None
