"""The forms in which one set is generated, and the names of their archives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tflite_testing._options.modes import MODES, XNNPACK, Mode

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
