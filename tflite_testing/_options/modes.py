"""The conversion modes and delegates of the test matrix, as data."""

from dataclasses import dataclass

from tflite_testing._core.errors import RequestError
from tflite_testing._options.parsing import parse_choice


@dataclass(frozen=True)
class Mode:
    """What a conversion mode changes about a conversion."""

    name: str
    allows_flex: bool = False
    forward_compatible: bool = False
    quantizes: bool = False

    @property
    def label(self) -> str:
        return self.name or "default"


DEFAULT_MODE = Mode("")
MODES = (
    Mode("with-flex", allows_flex=True),
    Mode("forward-compat", forward_compatible=True),
    DEFAULT_MODE,
    Mode("mlir-quant", quantizes=True),
)
BUILTIN, XNNPACK = "none", "xnnpack"
DELEGATES = ("", XNNPACK)  # As the names of targets and archives have them.

_MODE_ALIASES = {"flex": "with-flex", "default": "", "none": ""}


def parse_mode(text: str) -> Mode:
    name = text.strip().lower().replace("_", "-")
    name = _MODE_ALIASES.get(name, name)
    if name == XNNPACK:
        raise RequestError("xnnpack is a delegate, not a conversion mode. Give it as a delegate.")
    modes = {mode.label: mode for mode in MODES}
    return modes[parse_choice(name or DEFAULT_MODE.label, modes, "There is no conversion mode")]
