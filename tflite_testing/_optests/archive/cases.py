"""The data that an archive stores for each case, including its checks and known failures, and the names of archives."""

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
# An archive omits these fields of a known failure at their defaults, as the first release's archives do.
_OMITTED_DEFAULTS = {"cpu": "*", "device": ""}

# For each conversion mode, the flag that turns it on, which is also an attribute of upstream's Options.
MODE_SWITCHES = {
    "with-flex": "run_with_flex",
    "forward-compat": "make_forward_compat_test",
    "mlir-quant": "mlir_quantizer",
}
_SUFFIX = re.compile(rf"(?:_({'|'.join(mode.name for mode in MODES)}|edgetpu))?(?:_{XNNPACK})?$")


@dataclass(frozen=True)
class KnownFailure:
    """An expected failure: every case that `pattern` matches must fail with `symptom`, or else the test fails.

    Attributes:
      pattern: A set's name, followed by any number of `parameter=value` terms, separated by spaces. Write a value as in
        the case's label, without quotes. `*` matches any text, and `|` separates alternatives.
      symptom: convert, kernels, run, crash or mismatch. Join several with `|` if the symptom varies, as with memory
        corruption. With `device`, refused is allowed too: the device does not support the case, and a run in which it
        supports no case still passes.
      reason: What is wrong, and where.
      mode: The affected conversion modes, such as "mlir-quant" or "default|with-flex".
      delegate: "none" or "xnnpack".
      runtime: The release with the bug, such as "ai-edge-litert 2.4.*", or "tensorflow 2.22.*" for the converter.
      cpu: The instruction set that the CPU must have, such as "avx512f", or lack, as in "without avx512f".
      device: The devices on which the cases fail, such as "micro" or "gpu|arm64". If empty, the cases must fail on the
        host, and may either fail or pass on a device.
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
            raise RequestError(
                f"{self} names a device, so it cannot have a delegate, or the symptom convert or kernels."
            )
        if {BUILTIN, XNNPACK} & set(self.device.split("|")):
            raise RequestError(f'{self}: "none" and "xnnpack" are not devices. Give one of them as `delegate`.')
        if self.explains("refused") and not self.device:
            raise RequestError(f'{self}: the symptom "refused" needs a device. Name it, as in device="micro".')
        if not self.pattern.split() or not all("=" in term for term in self.pattern.split()[1:]):
            raise RequestError(f'{self}: write the pattern as "add dtype=tf.int16 shape=[2,*]", with no other spaces.')
        if not self.reason.strip():
            raise RequestError(f"{self} needs a reason.")
        self.applies_in_modes(())  # Raises for an unknown mode.
        self._applies_to_this_cpu()  # Raises for an unknown instruction set.

    def __str__(self) -> str:
        return f"The known failure {self.pattern!r}"

    def names_set(self, set_name: str) -> bool:
        return _matches(self.pattern.split()[0], set_name)

    def matches(self, set_name: str, parameters: Mapping[str, str]) -> bool:
        """Returns whether the pattern matches the case that has these parameters, written as in its label.

        A parameter that the case lacks matches the value None.
        """
        terms = (term.split("=", 1) for term in self.pattern.split()[1:])
        return self.names_set(set_name) and all(
            _matches(values.replace("'", ""), parameters.get(name, "None").replace("'", "")) for name, values in terms
        )

    def applies_in_modes(self, modes: Iterable[str]) -> bool:
        """Returns whether this failure is expected in any of the named conversion modes."""
        return self.mode == "*" or not {parse_mode(mode).name for mode in self.mode.split("|")}.isdisjoint(modes)

    def applies_on_host(self, delegate: str, releases: Iterable[str]) -> bool:
        """Returns whether this failure is expected on this host's CPU, with that delegate and one of those releases."""
        delegate_fits = not self.device and self.delegate in ("*", delegate)
        return delegate_fits and self.applies_to_release(releases) and self._applies_to_this_cpu()

    def applies_on_device(self, name: str, releases: Iterable[str]) -> bool:
        """Returns whether this failure is expected on the named device, with one of those releases."""
        return _matches(self.device, name) and self.applies_to_release(releases) and self._applies_to_this_cpu()

    def applies_to_release(self, releases: Iterable[str]) -> bool:
        return any(_matches(self.runtime, release) for release in releases)

    def explains(self, symptom: str) -> bool:
        return symptom in self.symptom.split("|")

    def record(self) -> dict[str, str]:
        """Returns the fields of this known failure as an archive's metadata stores them."""
        return {name: value for name, value in vars(self).items() if _OMITTED_DEFAULTS.get(name) != value}

    def _applies_to_this_cpu(self) -> bool:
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
    # fnmatch would read the brackets of a shape as a character class.
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\|", "|"))


@dataclass(frozen=True)
class ExampleCall:
    """The inputs and the expected outputs of one call of a case's model."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Checks:
    """What a case must satisfy in order to pass. The archive's metadata stores it.

    Attributes:
      rule: How outputs are compared: strict, elementwise, explicit (by `rtol` and `atol`), quantized, distribution,
        distribution_by_row or upstream.
      spans: For the quantized rule, the width of each output's range in TensorFlow.
      kernels: The ops that the model must contain. None skips this check, and an empty list allows no op at all.
      absent: The ops that the model must not contain.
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
    """A case built in one conversion mode. `model` is None if TensorFlow rejected the case or the converter failed."""

    key: str  # The label without the archive's stem.
    number: int
    parameters: dict[str, str]
    known_failures: tuple[KnownFailure, ...] = ()
    known_bug: str | None = None  # The entry of upstream's `known_bugs` that tolerates a converter error.
    rejection: str | None = None  # TensorFlow's error, if it could not build or run the case.
    converter_log: str = ""
    model: bytes | None = None
    checks: Checks = field(default_factory=Checks)
    steps_text: str = ""  # `_tests.txt` without its first line.
    inputs_text: str = ""
    graph_text: str | None = None


@dataclass(frozen=True)
class Variant:
    """One set as generated for one archive. `options` holds the attributes of upstream's Options for the set."""

    set_name: str
    stem: str  # The prefix of its cases' labels.
    options: Mapping[str, Any]
    delegate: str = ""


def archive_stem(set_name: str, mode: Mode, delegate: str) -> str:
    """Returns an archive's file name without `.zip`, such as `add_mlir-quant_xnnpack`."""
    return "_".join(filter(None, [set_name, mode.name, delegate]))


def split_stem(stem: str) -> tuple[str, dict[str, bool]]:
    """Returns the set that an archive's stem names, and the generator option that the stem's suffix turns on."""
    suffix = _SUFFIX.search(stem)
    assert suffix is not None
    switch = {**MODE_SWITCHES, "edgetpu": "make_edgetpu_tests"}.get(suffix[1])
    return stem[: suffix.start()], {switch: True} if switch else {}


def active_modes(options: Mapping[str, Any]) -> list[str]:
    """Returns the conversion modes that the generator's options turn on, or [""] for the default mode."""
    return [mode for mode, switch in MODE_SWITCHES.items() if options.get(switch)] or [""]
