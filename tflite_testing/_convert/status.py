"""The outcome of a conversion, and the status file in which a build action passes it to the tests."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tflite_testing._core.converter_log import scrub
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._core.files import write_text

CalibratedOn = dict[str, Literal["real", "synthetic"]]

VERSION = 3


@dataclass(frozen=True)
class ConversionFacts:
    """What a conversion records besides the model.

    `calibrated_on` says, for each signature with calibrated activations, whether the samples were real or synthetic.
    """

    notes: tuple[str, ...] = ()
    calibrated_on: CalibratedOn = field(default_factory=dict)
    may_ship_synthetic: bool = False

    @property
    def synthetic_signatures(self) -> list[str]:
        return [key for key, kind in self.calibrated_on.items() if kind == "synthetic"]

    def require_shippable(self) -> None:
        """Raises RequestError if the model was calibrated on synthetic samples and the user has not allowed that.

        Such a model can pass on more random inputs, and still fail on real data.
        """
        if not self.synthetic_signatures or self.may_ship_synthetic:
            return
        cause = "No calibration_data was given"
        if "real" in self.calibrated_on.values():
            cause = f"calibration_data has no sample for the signature {', '.join(self.synthetic_signatures)}"
        raise RequestError(
            f"{cause}, so the quantization ranges would come from random numbers, and real inputs may be clipped. "
            "No model was written. Give a representative dataset as calibration_data: a few hundred real samples. "
            "To write the model anyway, set synthetic_calibration (--synthetic_calibration)."
        )


def record_success(path: Path, facts: ConversionFacts) -> None:
    """Writes the status file of a conversion that succeeded."""
    _write(path, outcome="converted", **vars(facts))


def record_failure(path: Path, error: ConversionFailed | RequestError) -> None:
    """Writes the status file of a conversion that failed, from which `read_status` raises the same error."""
    if isinstance(error, ConversionFailed):
        _write(path, outcome="failed", message=scrub(error.message), said=scrub(error.said), crashed=error.crashed)
    else:
        _write(path, outcome="refused", message=scrub(str(error)))


def read_status(path: Path) -> ConversionFacts:
    """Reads a status file, and returns the facts of a successful conversion or raises the error of a failed one."""
    try:
        status = json.loads(path.read_bytes())
        if status["version"] != VERSION:
            raise ValueError(f"it has version {status['version']}, not {VERSION}")
        if status["outcome"] == "converted":
            return ConversionFacts(tuple(status["notes"]), status["calibrated_on"], status["may_ship_synthetic"])
        error: Exception = RequestError(status["message"])
        if status["outcome"] != "refused":
            error = ConversionFailed(status["message"], crashed=status["crashed"], said=status["said"])
    except (OSError, ValueError, KeyError, TypeError) as cause:
        raise RequestError(f"Cannot read the conversion's status {path}: {cause}. Convert again.") from None
    raise error


def _write(path: Path, **fields: object) -> None:
    write_text(path, json.dumps({"version": VERSION, **fields}, indent=2) + "\n")
