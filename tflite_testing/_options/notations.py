"""Defines how the value of each kind of option is written and parsed.

That includes the entries of expected_failures, such as `mismatch(logits sqnr_db>=9.5, boxes): why`.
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
from tflite_testing._core.results import FRACTION_METRICS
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
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_FIGURES = (*QUALITY_FIGURES, *FRACTION_METRICS, "mae", OWN_METRIC)
_BOUND = re.compile(r"(?:^|\s)([\w-]+)\s*([<>]=?|=)\s*(\S*)")

Reader = Callable[[Any, str], Any]  # Takes the flag's raw value, and the flag's name for error messages.


@dataclass(frozen=True)
class Notation:
    """How the value of an option is written on the command line, and the function that parses it.

    `form` is the type of flag. A "texts" flag can be repeated. So can a "switches" flag, whose value is optional.
    """

    form: Literal["text", "texts", "switch", "switches", "integer"]
    read: Reader = lambda value, _: value
    empty: Any = None  # The value of an option that is not given and has no default.
    hint: str = ""  # Appended to the help of every option with this notation.

    def option(self, help_text: str, default: Any = None, flag: str | None = None, also: tuple[str, ...] = ()) -> Any:
        """Declares a dataclass field that is also a flag. The flag has the field's name, unless `flag` is given.

        `also` lists aliases, such as the macro's or tflite_convert's name for the flag. An alias takes precedence.
        """
        definition = (self.form, help_text + self.hint, default)
        metadata = {"notation": self, "flag": flag, "also": also, "definition": definition}
        return field(default_factory=lambda: copy.copy(self.empty) if default is None else default, metadata=metadata)


def read_names(texts: list[str], _: str = "") -> tuple[str, ...]:
    """Returns the comma-separated names from all uses of a flag."""
    return tuple(item for text in texts for item in split_list(text))


def read_paths(texts: list[str], _: str = "") -> tuple[Path, ...]:
    """Returns the paths from all uses of a flag. Commas separate paths, unless the whole text is an existing path."""
    paths: list[Path] = []
    for text in filter(None, texts):
        if "," not in text or caller_path(text).exists():
            paths.append(caller_path(text))
        else:
            paths += map(caller_path, split_list(text))
    return tuple(paths)


def number(low: float = -math.inf, high: float = math.inf, whole: bool = False) -> Reader:
    """Returns a parser for a number from `low` to `high`, inclusive. With `whole`, it accepts only integers."""

    def read(text: str | int, flag: str) -> float:
        value = parse_number(str(text), flag)
        if not low <= value <= high or (whole and not isinstance(value, int)):
            bounds = f"from {low:g} up" if high == math.inf else f"from {low:g} to {high:g}"
            raise RequestError(f"{flag} is {text}. Give a {'whole ' if whole else ''}number {bounds}.")
        return value

    return read


def integer(low: int, high: float = math.inf) -> Notation:
    """Returns the notation of an integer from `low` to `high`, inclusive."""
    return Notation("integer", number(low, high, whole=True))


def boolean(text: str, flag: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise RequestError(f"{flag} is {text}. Give true or false, or name=true for one output.")
    return _BOOLEANS[text.strip().lower()]


def by_output(read_value: Reader) -> Notation:
    """Returns the notation of an option that takes either one value for all outputs, or `name=value,...`.

    A later use of the flag wins, so that --test_arg can override the macro.
    """

    def read(uses: list[str], flag: str) -> dict[str, Any]:
        texts: dict[str, str] = {}
        for text in uses:
            texts |= parse_dict([text], flag, "boxes=1") if "=" in text else {EVERY_OUTPUT: text}
        return {output: read_value(text, flag) for output, text in texts.items()}

    return Notation(
        "switches" if read_value is boolean else "texts",
        read,
        hint=" Give one value for all outputs, or name=value,... for each.",
    )


def by_name(example: str, read_value: Callable[[str, str], Any] = lambda name, text: text) -> Notation:
    """Returns the notation of a `name=value,...` option. `read_value(name, text)` parses each value."""

    def read(texts: list[str], flag: str) -> dict[str, Any]:
        return {name: read_value(name, text) for name, text in parse_dict(texts, flag, example).items()}

    return Notation("texts", read, {})


def _range(name: str, text: str) -> tuple[float, float]:
    bounds = [parse_number(word, "--input_ranges") for word in re.split(r"[:,]", text.strip("[]()"))]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise RequestError(f"--input_ranges: {name}={text} is not a range. Write low:high, as in {name}=0:255.")
    return bounds[0], bounds[1]


def _full_shapes(name: str, text: str) -> tuple[tuple[int | None, ...], ...]:
    shapes = parse_shapes(text, "--dim_sizes")
    if any(None in shape for shape in shapes):
        raise RequestError(f"--dim_sizes: {name}={text} has a dynamic dimension. Give a size for every dimension.")
    return tuple(shapes)


def _value_lists(texts: list[str], flag: str) -> dict[str, tuple[str, ...]]:
    """Parses --input_values. A JSON list may contain commas and equals signs, so it needs its own use of the flag."""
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
        raise RequestError(f"--input_values: {text} contains no values. {advice}")
    return values


TEXT, SWITCH, INTEGER = Notation("text"), Notation("switch", empty=False), Notation("integer")
TEXTS = Notation("texts", lambda texts, _: tuple(texts), ())
PATH = Notation("text", lambda text, _: caller_path(text) if text else None)
PATHS = Notation("texts", read_paths, ())
NAMES = Notation("texts", read_names, ())
TENSOR_NAMES = Notation("texts", lambda texts, _: tuple(map(tensor_name, read_names(texts))), ())
TYPES = Notation("texts", lambda texts, flag: tuple(parse_dtype(word, flag[2:]) for word in read_names(texts)), ())
RANGES = by_name("ids=0:30521", _range)
FULL_SHAPES = by_name("ids=1,7:2,16", _full_shapes)
VALUE_LISTS = Notation("texts", _value_lists, {})


def parse_expected_failure(text: str, _: str = "") -> ExpectedFailure:
    """Parses an entry of expected_failures, such as `mismatch(logits sqnr_db>=9.5, boxes): why`."""
    kind, listed, reason = re.fullmatch(r"([^(:]*)(?:\(([^)]*)\))?\s*:?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
    kind = parse_choice(kind.strip().lower(), FINDING_KINDS, "expected_failures: there is no kind")
    names, bounds = list[str](), list[Bound]()
    for item in split_list(listed or ""):
        if name := tensor_name(_BOUND.sub("", item)):
            names.append(name)
        # After a comma, a bound without a name belongs to the previous output.
        bounds += [_parse_bound(names[-1] if names else None, *parts) for parts in _BOUND.findall(item)]
    if "(" in text.partition(":")[0] and (kind != "mismatch" or not (names or bounds)):
        raise RequestError(
            f'expected_failures: {text!r}: write outputs as in "mismatch(a, b): why"; only a mismatch names outputs.'
        )
    return ExpectedFailure(kind, reason.strip(), tuple(names), tuple(bounds))


def _parse_bound(output: str | None, figure: str, comparison: str, number: str) -> Bound:
    figure = parse_choice(figure.lower().replace("-", ""), _FIGURES, "expected_failures: there is no metric")
    operator = "<=" if figure in LOWER_IS_BETTER else ">="
    if comparison not in operator and comparison != "=":
        raise RequestError(
            f"expected_failures: a bound gives the worst value to accept, as in {figure}{operator}{number}."
        )
    if number.lower().lstrip("+-") == "inf":
        return Bound(output, figure, float(number))
    value = parse_number(number.removesuffix("%"), "expected_failures") / (100 if number.endswith("%") else 1)
    if figure in (*FRACTION_METRICS, "agreement") and value > 1:
        raise RequestError(f"expected_failures: {figure} ranges from 0 to 1. For 95%, give {figure}>=0.95.")
    return Bound(output, figure, value)


def describe_kind(kind: str, outputs: Sequence[str], bounds: Iterable[Bound], with_signatures: bool) -> str:
    """Formats the part of an expected_failures entry before its reason, such as `mismatch(logits sqnr_db>=9.5)`.

    `outputs` are given as signature/name. If there are none, the entry covers every output. Of two bounds on the same
    metric of an output, the looser one is kept.
    """
    names = {output: output if with_signatures else output.partition("/")[2] or output for output in outputs}
    bounds_by_name: dict[str | None, dict[str, Bound]] = {name: {} for name in names.values()}
    for bound in bounds:
        loosest = bounds_by_name.setdefault(names.get(bound.output or ""), {})
        sign = -1 if bound.figure in LOWER_IS_BETTER else 1
        loosest[bound.figure] = min(bound, loosest.get(bound.figure, bound), key=lambda other: sign * other.value)
    items = [
        " ".join([*filter(None, [name]), *(_format_bound(bound) for bound in bounds_by_name[name].values())])
        for name in sorted(bounds_by_name, key=lambda name: name is not None)
    ]
    return f"{kind}({', '.join(items)})" if items else kind


def _format_bound(bound: Bound) -> str:
    return f"{bound.figure}{'<=' if bound.figure in LOWER_IS_BETTER else '>='}{bound.value:.12g}"
