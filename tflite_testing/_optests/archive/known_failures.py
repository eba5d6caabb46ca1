"""Faults of TensorFlow or LiteRT that a set is known to show."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# NumPy asks the CPU itself, as XNNPACK does. Under an emulator, /proc/cpuinfo describes the host.
from numpy._core._multiarray_umath import __cpu_features__

from tflite_testing._base.errors import RequestError, nearest
from tflite_testing._base.modes import BUILTIN, XNNPACK, parse_mode
from tflite_testing._base.parsing import parse_choice

SYMPTOMS = ("convert", "kernels", "run", "crash", "mismatch")


@dataclass(frozen=True)
class KnownFailure:
    """Every case that `pattern` matches must fail with `symptom`; one that passes is red.

    Attributes:
      pattern: A set's name, then any number of `parameter=value` terms, between spaces. A value is written as in the
        label, less its quotes. `*` stands for any text, and `|` separates alternatives.
      symptom: convert, kernels, run, crash or mismatch. Join with `|` those that bad memory makes alternate.
      reason: What is wrong, and where.
      mode: The conversion modes affected, such as "mlir-quant" or "default|with-flex".
      delegate: "none" or "xnnpack".
      runtime: The release at fault, such as "ai-edge-litert 2.4.*", or "tensorflow 2.22.*" for the converter.
      cpu: The instruction set that the CPU must have, such as "avx512f", or lack, as in "without avx512f".
    """

    pattern: str
    symptom: str
    reason: str
    mode: str = "*"
    delegate: str = "*"
    runtime: str = "*"
    cpu: str = "*"

    def __post_init__(self) -> None:
        for symptom in self.symptom.split("|"):
            parse_choice(symptom, SYMPTOMS, f"{self}: there is no symptom")
        if self.delegate not in ("*", BUILTIN, XNNPACK):
            raise RequestError(f'{self}: the delegate must be "none" or "xnnpack", or be left out for both.')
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
        return self.delegate in ("*", delegate) and self.holds_for(releases) and self._holds_on_this_cpu()

    def holds_for(self, releases: Iterable[str]) -> bool:
        return any(_matches(self.runtime, release) for release in releases)

    def explains(self, symptom: str) -> bool:
        return symptom in self.symptom.split("|")

    def record(self) -> dict[str, str]:
        """As an archive's metadata holds it. Without `cpu`, it is what the first release wrote."""
        return {name: value for name, value in vars(self).items() if (name, value) != ("cpu", "*")}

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
