"""The checks that a contract can set, and the parsers of their values.

The checks are independent, and one that is left out is not run. `--help` imports this module, so it avoids NumPy.
"""

import ast
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._options.notations import NAMES, PATH, SWITCH, Notation, by_name, integer
from tflite_testing._options.parsing import (
    Release,
    Shape,
    parse_dtype,
    parse_number,
    parse_release,
    parse_shape,
    split_list,
    tensor_name,
)

SIDES = ("inputs", "outputs")
EXAMPLE = '{"serving_default": {"inputs": {"x": "float32[?,8]"}, "outputs": {"y": "float32[?,2]"}}}'

UNKNOWN_RANK = "..."
_FLAG = "--expected_signatures"
# Types that a model can have as inputs or outputs, and that no other flag accepts.
_MODEL_ONLY_DTYPES = ("int2", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "resource", "variant")


@dataclass(frozen=True)
class ExpectedTensor:
    """The dtype and shape that an input or output must have. None accepts anything."""

    dtype: str | None
    shape: Shape | str | None  # The only string is UNKNOWN_RANK.


ExpectedSignature = dict[str, dict[str, ExpectedTensor]]
"""The expected tensors by side ("inputs" or "outputs"), then by name. A side that is left out is not checked."""


def parse_signatures(texts: Iterable[str], _: str = "") -> dict[str, ExpectedSignature]:
    """Parses the values of --expected_signatures. Each is a dict like EXAMPLE, or a list of signature keys."""
    signatures: dict[str, ExpectedSignature] = {}
    for text in texts:
        for key, sides in _as_dict(_literal(text.strip()), {}).items():
            signature = _signature(sides)
            if signatures.setdefault(key, signature) != signature:
                raise RequestError(f"{_FLAG} describes the signature {key!r} twice. Keep one.")
    return signatures


def _literal(text: str) -> Any:
    """Parses a Python literal, or splits plain comma-separated text into a list."""
    if not re.search(r"[][{}=]", text):
        return split_list(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise _malformed(text) from None


def _as_dict(value: Any, default: Any) -> dict[str, Any]:
    """Returns a dict as it is, and turns a list of names into a dict that maps each to `default`."""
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


def _op_version(name: str, text: str) -> int:
    version = parse_number(text, "--max_op_versions")
    if not isinstance(version, int) or version < 1:
        raise RequestError(f"--max_op_versions: {name}={text} is not a version. Versions are whole numbers from 1 up.")
    return version


def _release(text: str, flag: str) -> Release:
    if (release := parse_release(text)) is None:
        raise RequestError(f"{flag}: {text!r} is not a release. Write it as 2.14 or 2.14.0.")
    return release


def _size(size: int, flag: str) -> int:
    if size < 1:
        raise RequestError(f"{flag}: {size} is not a size. Write it as 5000000.")
    return size


def _milliseconds(text: str, flag: str) -> float:
    if not 0 < (milliseconds := parse_number(text.strip().lower().removesuffix("ms").strip(), flag)) < math.inf:
        raise RequestError(f"{flag}: {text} is not a time above 0. Write it in milliseconds, as 12.5.")
    return milliseconds


def _fraction(text: str, flag: str) -> float:
    fraction = parse_number(text.strip().removesuffix("%"), flag) / (100 if text.strip().endswith("%") else 1)
    if not 0 < fraction <= 1:
        raise RequestError(f"{flag}: {text} is not above 0 and at most 1. Write it as 0.9 or 90%.")
    return fraction


@dataclass(frozen=True)
class Contract:
    """The limits that a model must meet. Each field is one check, and one flag of the `contract` command."""

    allowed_ops: tuple[str, ...] = NAMES.option("The only ops that the model may use, as CONV_2D,FlexErf,custom:MyOp.")
    denied_ops: tuple[str, ...] = NAMES.option("Ops that the model must not use.")
    max_op_versions: dict[str, int] = by_name("CONV_2D=3,ADD=2", _op_version).option(
        "The highest version allowed for each listed op, as CONV_2D=3,ADD=2."
    )
    max_runtime_version: Release | None = Notation("text", _release).option(
        "The oldest runtime release that must be able to load the model, such as 2.14."
    )
    allow_flex: bool = SWITCH.option("Set to false to forbid Flex ops.", True)
    allow_custom_ops: bool = SWITCH.option("Set to false to forbid custom ops other than Flex ops.", True)
    max_size_bytes: int | None = Notation("integer", _size).option(
        "The maximum size of the model, including weights in external files."
    )
    expected_signatures: dict[str, ExpectedSignature] = Notation("texts", parse_signatures, {}).option(
        f"The exact signatures that the model must have: a list of keys, or a dict like {EXAMPLE}."
    )
    fully_quantized: bool = SWITCH.option("Forbid ops that compute in float. Float inputs and outputs are allowed.")
    min_delegated_fraction: float | None = Notation("text", _fraction).option(
        "The minimum fraction of ops that must be delegated to XNNPACK, such as 0.9."
    )
    devices: tuple[str, ...] = NAMES.option("Devices that must run every op: gpu, gpu_fp16, arm64 or micro.")
    max_arena_bytes: int | None = Notation("integer", _size).option("The maximum tensor arena size on TFLite Micro.")
    max_macs: int | None = integer(1).option("The maximum number of multiply-accumulates (MACs) in one call.")
    max_instructions: int | None = integer(1).option(
        "The maximum number of instructions in one call, on the emulated Arm CPU."
    )
    max_heap_bytes: int | None = Notation("integer", _size).option(
        "The maximum heap that the loaded model holds after a call, on the emulated Arm CPU."
    )
    max_latency_ms: float | None = Notation("text", _milliseconds).option(
        "The maximum median time of one call on your own machine (--device_command), in milliseconds."
    )
    summary: Path | None = PATH.option("A checked-in text summary that the model must match. See --update_summary.")

    def given(self) -> list[str]:
        """Returns the names of the checks that are set."""
        unlimited = vars(Contract())
        return [name for name, value in vars(self).items() if value != unlimited[name]]


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. `headline` says what was found, whether the check passed or not.

    `value` is the number that the check measured, if it measures one. For `devices`, that is the most ops that any
    device leaves to the CPU.
    """

    passed: bool
    headline: str
    details: tuple[str, ...] = ()
    value: float | None = None
