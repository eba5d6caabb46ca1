"""A contract: what a model may hold. Each term stands alone, and one that is left out checks nothing."""

from dataclasses import dataclass
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._inspect.contract.signature_notation import EXAMPLE, ExpectedSignature, parse_signatures
from tflite_testing._options.notations import NAMES, PATH, SWITCH, Notation, by_name, integer
from tflite_testing._options.parsing import Release, parse_number, parse_release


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


def _fraction(text: str, flag: str) -> float:
    fraction = parse_number(text.strip().removesuffix("%"), flag) / (100 if text.strip().endswith("%") else 1)
    if not 0 < fraction <= 1:
        raise RequestError(f"{flag}: {text} is not above 0 and at most 1. Write it as 0.9 or 90%.")
    return fraction


@dataclass(frozen=True)
class Contract:
    allowed_ops: tuple[str, ...] = NAMES.option("The only ops that the model may hold: CONV_2D,FlexErf,custom:MyOp.")
    denied_ops: tuple[str, ...] = NAMES.option("Ops that the model must not hold.")
    max_op_versions: dict[str, int] = by_name("CONV_2D=3,ADD=2", _op_version).option(
        "The newest version of some ops: CONV_2D=3,ADD=2."
    )
    max_runtime_version: Release | None = Notation("text", _release).option(
        "The oldest runtime that must load the model: 2.14."
    )
    allow_flex: bool = SWITCH.option("With =false, the model must hold no Flex op.", True)
    allow_custom_ops: bool = SWITCH.option("With =false, the model must hold no other custom op.", True)
    max_size_bytes: int | None = Notation("integer", _size).option(
        "The largest that the file may be, with its external buffers."
    )
    expected_signatures: dict[str, ExpectedSignature] = Notation("texts", parse_signatures, {}).option(
        f"A list of keys, or a dict: {EXAMPLE}."
    )
    fully_quantized: bool = SWITCH.option("No op computes in float. Float inputs and outputs are allowed.")
    min_delegated_fraction: float | None = Notation("text", _fraction).option(
        "The least share of the ops that XNNPACK must take: 0.9."
    )
    devices: tuple[str, ...] = NAMES.option("Devices that must run every op: gpu, gpu_fp16, arm64 or micro.")
    max_arena_bytes: int | None = Notation("integer", _size).option("The largest arena that TFLite Micro may need.")
    max_macs: int | None = integer(1).option("The most multiply-accumulates that one call may take.")
    summary: Path | None = PATH.option("A file that holds the model's summary, which must match.")

    def given(self) -> list[str]:
        """The names of the terms that limit anything."""
        unlimited = vars(Contract())
        return [name for name, value in vars(self).items() if value != unlimited[name]]
