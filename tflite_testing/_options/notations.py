"""The ways in which the values of options are written, and how each is read.

Reads and writes an entry of expected_failures, such as `mismatch(logits sqnr_db>=9.5, boxes): why`.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tflite_testing._core.errors import FINDING_KINDS, RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._core.findings import LOWER_IS_BETTER, OWN_METRIC, QUALITY_FIGURES, Bound, ExpectedFailure
from tflite_testing._core.results import SHARE_METRICS
from tflite_testing._options.parsing import (
    parse_choice,
    parse_dict,
    parse_dtype,
    parse_number,
    parse_shapes,
    split_list,
    tensor_name,
)

EVERY_OUTPUT = "*"
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

Reader = Callable[[Any, str], Any]  # Takes what was given, and the flag to name in an error.


@dataclass(frozen=True)
class Notation:
    """`form` is that of the flag. One of "texts" may be given several times, and "switches" may also stand alone."""

    form: Literal["text", "texts", "switch", "switches", "integer"]
    read: Reader = lambda value, _: value
    empty: Any = None  # What an option is unless it is given.
    hint: str = ""

    def option(self, help_text: str, default: Any = None, flag: str | None = None, also: tuple[str, ...] = ()) -> Any:
        """Declares a field of a dataclass that is also a flag, by default of the same name.

        `also` lists other names for the flag, such as the macro's or tflite_convert's. They outrank its own name.
        """
        definition = (self.form, help_text + self.hint, default)
        metadata = {"notation": self, "flag": flag, "also": also, "definition": definition}
        return field(default_factory=lambda: copy.copy(self.empty) if default is None else default, metadata=metadata)


def read_names(texts: list[str], _: str = "") -> tuple[str, ...]:
    return tuple(item for text in texts for item in split_list(text))


def read_paths(texts: list[str], _: str = "") -> tuple[Path, ...]:
    """A comma separates paths, unless it is part of a file's name."""
    found: list[Path] = []
    for text in filter(None, texts):
        whole = caller_path(text)
        found += [whole] if "," not in text or whole.exists() else map(caller_path, split_list(text))
    return tuple(found)


def number(low: float = -math.inf, high: float = math.inf, whole: bool = False) -> Reader:
    def read(text: str | int, flag: str) -> float:
        value = parse_number(str(text), flag)
        if not low <= value <= high or (whole and not isinstance(value, int)):
            bounds = f"from {low:g} up" if high == math.inf else f"from {low:g} to {high:g}"
            raise RequestError(f"{flag} is {text}. Give a {'whole ' if whole else ''}number {bounds}.")
        return value

    return read


def integer(low: int, high: float = math.inf) -> Notation:
    return Notation("integer", number(low, high, whole=True))


def truth(text: str, flag: str) -> bool:
    if text.strip().lower() not in _TRUTHS:
        raise RequestError(f"{flag} is {text}. Give true or false, or name=true for one output.")
    return _TRUTHS[text.strip().lower()]


def by_output(read_one: Reader) -> Notation:
    """One value for every output, or name=value,... A later use wins, so that --test_arg can override the macro."""

    def read(uses: list[str], flag: str) -> dict[str, Any]:
        texts: dict[str, str] = {}
        for text in uses:
            texts |= parse_dict([text], flag, "boxes=1") if "=" in text else {EVERY_OUTPUT: text}
        return {output: read_one(text, flag) for output, text in texts.items()}

    return Notation("switches" if read_one is truth else "texts", read, hint=" One value, or name=value,... by output.")


def by_name(example: str, read_one: Callable[[str, str], Any] = lambda name, text: text) -> Notation:
    def read(texts: list[str], flag: str) -> dict[str, Any]:
        return {name: read_one(name, text) for name, text in parse_dict(texts, flag, example).items()}

    return Notation("texts", read, {})


def _range(name: str, text: str) -> tuple[float, float]:
    bounds = [parse_number(word, "--input_ranges") for word in re.split(r"[:,]", text.strip("[]()"))]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise RequestError(f"--input_ranges: {name}={text} is not a range. Write low:high, as in {name}=0:255.")
    return bounds[0], bounds[1]


def _whole_shapes(name: str, text: str) -> tuple[tuple[int | None, ...], ...]:
    shapes = parse_shapes(text, "--dim_sizes")
    if any(None in shape for shape in shapes):
        raise RequestError(f"--dim_sizes: {name}={text} leaves a dimension open. Give a size for each.")
    return tuple(shapes)


def _value_lists(texts: list[str], flag: str) -> dict[str, tuple[str, ...]]:
    """A JSON list may hold commas and equals signs, so it takes a use of the flag to itself."""
    entries = {}
    for text in texts:
        name, _, value = text.partition("=")
        if value.lstrip().startswith("["):
            entries[tensor_name(name)] = value.strip()
        else:
            entries |= parse_dict([text], flag, "words=vocabulary.txt")
    return {name: _values(name, text) for name, text in entries.items()}


def _values(name: str, text: str) -> tuple[str, ...]:
    advice = f'Give a UTF-8 file with a value on each line, or a JSON list as {name}=["a","b"].'
    try:
        if text.startswith("["):
            values = tuple(map(str, json.loads(text)))
        else:
            lines = caller_path(text).read_text(encoding="utf-8-sig").split("\n")
            values = tuple(filter(None, lines))  # A token may start with a space, or be one.
    except (OSError, ValueError) as error:
        raise RequestError(f"--input_values: cannot read {text}: {error}. {advice}") from None
    if not "".join(values).strip() and not (text.startswith("[") and values):
        raise RequestError(f"--input_values: {text} holds no values. {advice}")
    return values


TEXT, SWITCH, INTEGER = Notation("text"), Notation("switch", empty=False), Notation("integer")
TEXTS = Notation("texts", lambda texts, _: tuple(texts), ())
PATH = Notation("text", lambda text, _: caller_path(text) if text else None)
PATHS = Notation("texts", read_paths, ())
NAMES = Notation("texts", read_names, ())
TENSOR_NAMES = Notation("texts", lambda texts, _: tuple(map(tensor_name, read_names(texts))), ())
TYPES = Notation("texts", lambda texts, flag: tuple(parse_dtype(word, flag[2:]) for word in read_names(texts)), ())
RANGES = by_name("ids=0:30521", _range)
WHOLE_SHAPES = by_name("ids=1,7:2,16", _whole_shapes)
VALUE_LISTS = Notation("texts", _value_lists, {})


_FIGURES = (*QUALITY_FIGURES, *SHARE_METRICS, "mae", OWN_METRIC)
_BOUND = re.compile(r"(?:^|\s)([\w-]+)\s*([<>]=?|=)\s*(\S*)")


def parse_expected_failure(text: str, _: str = "") -> ExpectedFailure:
    kind, listed, reason = re.fullmatch(r"([^(:]*)(?:\(([^)]*)\))?\s*:?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    kind = parse_choice(kind.strip().lower(), FINDING_KINDS, "expected_failures: there is no kind")
    names, bounds = list[str](), list[Bound]()
    for item in split_list(listed or ""):
        if name := tensor_name(_BOUND.sub("", item)):
            names.append(name)
        # After a comma, a bound without a name goes on with the output before it.
        bounds += [_bound(names[-1] if names else None, *parts) for parts in _BOUND.findall(item)]
    if "(" in text.partition(":")[0] and (kind != "mismatch" or not (names or bounds)):
        raise RequestError(
            f'expected_failures: {text!r}: write outputs as in "mismatch(a, b): why"; only a mismatch names outputs.'
        )
    return ExpectedFailure(kind, reason.strip(), tuple(names), tuple(bounds))


def _bound(output: str | None, figure: str, comparison: str, number: str) -> Bound:
    figure = parse_choice(figure.lower().replace("-", ""), _FIGURES, "expected_failures: there is no figure")
    wanted = "<=" if figure in LOWER_IS_BETTER else ">="
    if comparison not in wanted and comparison != "=":
        raise RequestError(
            f"expected_failures: a bound gives the worst value to accept, as in {figure}{wanted}{number}."
        )
    if number.lower().lstrip("+-") == "inf":
        return Bound(output, figure, float(number))
    value = parse_number(number.removesuffix("%"), "expected_failures") / (100 if number.endswith("%") else 1)
    if figure in (*SHARE_METRICS, "agreement") and value > 1:
        raise RequestError(f"expected_failures: {figure} runs from 0 to 1. For 95%, give {figure}>=0.95.")
    return Bound(output, figure, value)


def describe_kind(kind: str, outputs: Sequence[str], bounds: Iterable[Bound], with_signatures: bool) -> str:
    """Writes the part of an entry before its reason. Outputs are signature/name, and with none it covers them all."""
    names = {output: output if with_signatures else output.partition("/")[2] or output for output in outputs}
    by_name: dict[str | None, dict[str, Bound]] = {name: {} for name in names.values()}
    for bound in bounds:
        stated = by_name.setdefault(names.get(bound.output or ""), {})
        sign = -1 if bound.figure in LOWER_IS_BETTER else 1
        stated[bound.figure] = min(bound, stated.get(bound.figure, bound), key=lambda one: sign * one.value)
    items = [
        " ".join([*filter(None, [name]), *(_written(bound) for bound in by_name[name].values())])
        for name in sorted(by_name, key=lambda name: name is not None)
    ]
    return f"{kind}({', '.join(items)})" if items else kind


def _written(bound: Bound) -> str:
    return f"{bound.figure}{'<=' if bound.figure in LOWER_IS_BETTER else '>='}{bound.value:.12g}"
