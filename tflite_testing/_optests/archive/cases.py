"""A case as the generator hands it to an archive and the runner takes it back, with its checks and known failures.

The forms in which one set is generated, and the names of their archives.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._core.tensors import Tensors
from tflite_testing._options.conversion import BUILTIN, MODES, XNNPACK, Mode, parse_mode
from tflite_testing._options.parsing import parse_choice

SYMPTOMS = ("convert", "kernels", "run", "crash", "mismatch", "refused")
_LATER_FIELDS = {"cpu": "*", "device": ""}


@dataclass(frozen=True)
class KnownFailure:
    """Every case that `pattern` matches must fail with `symptom`; one that passes is red.

    Attributes:
      pattern: A set's name, then any number of `parameter=value` terms, between spaces. A value is written as in the
        label, less its quotes. `*` stands for any text, and `|` separates alternatives.
      symptom: convert, kernels, run, crash or mismatch. Join with `|` those that bad memory makes alternate.
        With a device also refused, which excuses a run in which it takes no case.
      reason: What is wrong, and where.
      mode: The conversion modes affected, such as "mlir-quant" or "default|with-flex".
      delegate: "none" or "xnnpack".
      runtime: The release at fault, such as "ai-edge-litert 2.4.*", or "tensorflow 2.22.*" for the converter.
      cpu: The instruction set that the CPU must have, such as "avx512f", or lack, as in "without avx512f".
      device: The devices on which it fails, such as "micro" or "gpu|arm64". Without any, it is about the host, and
        a device may share the failure or not.
    """

    pattern: str
    symptom: str
    reason: str
    mode: str = "*"
    delegate: str = "*"
    runtime: str = "*"
    cpu: str = "*"
    device: str = ""

    def __post_init__(self) -> None:
        for symptom in self.symptom.split("|"):
            parse_choice(symptom, SYMPTOMS, f"{self}: there is no symptom")
        if self.delegate not in ("*", BUILTIN, XNNPACK):
            raise RequestError(
                f'{self}: the delegate must be "none" or "xnnpack", or be left out for both. A device goes in `device`.'
            )
        if self.device and (self.delegate != "*" or self.explains("convert") or self.explains("kernels")):
            raise RequestError(f"{self} names a device, and so takes no delegate, nor the symptom convert or kernels.")
        if {BUILTIN, XNNPACK} & set(self.device.split("|")):
            raise RequestError(f'{self}: "none" and "xnnpack" are no devices. Give one of them as `delegate`.')
        if self.explains("refused") and not self.device:
            raise RequestError(f'{self}: only a device refuses a case. Name it, as in device="micro".')
        if not self.pattern.split() or not all("=" in term for term in self.pattern.split()[1:]):
            raise RequestError(f'{self}: write the pattern as "add dtype=tf.int16 shape=[2,*]", with no other spaces.')
        if not self.reason.strip():
            raise RequestError(f"{self} needs a reason.")
        self.holds_in(())  # Refuses an unknown mode.
        self._holds_on_this_cpu()  # And an unknown instruction set.

    def __str__(self) -> str:
        return f"The known failure {self.pattern!r}"

    def names_set(self, set_name: str) -> bool:
        return _matches(self.pattern.split()[0], set_name)

    def matches(self, set_name: str, parameters: Mapping[str, str]) -> bool:
        """`parameters` are spelled as in the label. One that the case lacks is None."""
        terms = (term.split("=", 1) for term in self.pattern.split()[1:])
        return self.names_set(set_name) and all(
            _matches(values.replace("'", ""), parameters.get(name, "None").replace("'", "")) for name, values in terms
        )

    def holds_in(self, modes: Iterable[str]) -> bool:
        return self.mode == "*" or not {parse_mode(mode).name for mode in self.mode.split("|")}.isdisjoint(modes)

    def holds_on(self, delegate: str, releases: Iterable[str]) -> bool:
        is_meant = not self.device and self.delegate in ("*", delegate)
        return is_meant and self.holds_for(releases) and self._holds_on_this_cpu()

    def holds_on_device(self, name: str, releases: Iterable[str]) -> bool:
        return _matches(self.device, name) and self.holds_for(releases) and self._holds_on_this_cpu()

    def holds_for(self, releases: Iterable[str]) -> bool:
        return any(_matches(self.runtime, release) for release in releases)

    def explains(self, symptom: str) -> bool:
        return symptom in self.symptom.split("|")

    def record(self) -> dict[str, str]:
        """As an archive's metadata holds it. Without the later fields, it is what the first release wrote."""
        return {name: value for name, value in vars(self).items() if _LATER_FIELDS.get(name) != value}

    def _holds_on_this_cpu(self) -> bool:
        if self.cpu == "*":
            return True
        name, without = re.subn(r"^WITHOUT\s+", "", self.cpu.strip().upper().replace("-", ""))
        if name not in __cpu_features__:
            raise RequestError(f"{self}: {self.cpu!r} names no instruction set. {nearest(name, __cpu_features__)}")
        return __cpu_features__[name] != bool(without)


def _matches(pattern: str, text: str) -> bool:
    return _compiled(pattern).fullmatch(text) is not None


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # fnmatch would read the brackets of a shape as a class of characters.
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\|", "|"))


@dataclass(frozen=True)
class ExampleCall:
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Checks:
    """What the runner holds a case to. The archive's metadata stores it.

    `rule` is strict, elementwise, explicit (by `rtol` and `atol`), quantized, distribution, distribution_by_row or
    upstream. `kernels` of None leaves the ops free, and an empty list allows none. `spans` has, for the quantized rule,
    the width of each output's range in TensorFlow.
    """

    rule: str = "strict"
    rtol: float = 0.0
    atol: float = 0.0
    quantize: str | None = None
    spans: dict[str, float] = field(default_factory=dict)
    kernels: list[str] | None = None
    absent: list[str] = field(default_factory=list)
    custom_ops: list[str] = field(default_factory=list)
    output_dtypes: dict[str, str] = field(default_factory=dict)


@dataclass
class BuiltCase:
    """A case in one mode. It has a model unless TensorFlow rejected it, or the converter failed."""

    key: str  # The label, less the archive's stem.
    number: int
    parameters: dict[str, str]
    known_failures: tuple[KnownFailure, ...] = ()
    known_bug: str | None = None  # Upstream's excuse for a converter error.
    rejection: str | None = None
    converter_log: str = ""
    model: bytes | None = None
    checks: Checks = field(default_factory=Checks)
    steps_text: str = ""  # `_tests.txt`, less its first line.
    inputs_text: str = ""
    graph_text: str | None = None


# The attribute of upstream's Options, and so the flag, that turns each mode on.
MODE_SWITCHES = {
    "with-flex": "run_with_flex",
    "forward-compat": "make_forward_compat_test",
    "mlir-quant": "mlir_quantizer",
}
_SUFFIX = re.compile(rf"(?:_({'|'.join(mode.name for mode in MODES)}|edgetpu))?(?:_{XNNPACK})?$")


@dataclass(frozen=True)
class Variant:
    """One set on its way into one archive. `options` are the attributes of upstream's Options that it is given."""

    set_name: str
    stem: str  # What its labels start with.
    options: Mapping[str, Any]
    delegate: str = ""


def archive_stem(set_name: str, mode: Mode, delegate: str) -> str:
    return "_".join(filter(None, [set_name, mode.name, delegate]))


def split_stem(stem: str) -> tuple[str, dict[str, bool]]:
    """The set that an archive's stem names, and the switch that its suffix stands for."""
    suffix = _SUFFIX.search(stem)
    assert suffix is not None
    switch = {**MODE_SWITCHES, "edgetpu": "make_edgetpu_tests"}.get(suffix[1])
    return stem[: suffix.start()], {switch: True} if switch else {}


def modes_in_force(options: Mapping[str, Any]) -> list[str]:
    return [mode for mode, switch in MODE_SWITCHES.items() if options.get(switch)] or [""]
