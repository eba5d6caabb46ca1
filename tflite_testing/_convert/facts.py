"""What a conversion tells about the model that it made, and whether that model may be written as a file to ship."""

from dataclasses import dataclass, field
from typing import Literal

from tflite_testing._core.errors import RequestError

CalibratedOn = dict[str, Literal["real", "synthetic"]]


@dataclass(frozen=True)
class ConversionFacts:
    """`calibrated_on` gives the kind of samples for each signature whose activation ranges were calibrated."""

    notes: tuple[str, ...] = ()
    calibrated_on: CalibratedOn = field(default_factory=dict)
    may_ship_synthetic: bool = False

    @property
    def synthetic_signatures(self) -> list[str]:
        return [key for key, kind in self.calibrated_on.items() if kind == "synthetic"]

    def require_shippable(self) -> None:
        """Refuses ranges from random numbers: such a model can match on more random numbers, and fail on real data."""
        if not self.synthetic_signatures or self.may_ship_synthetic:
            return
        cause = "No calibration_data was given"
        if "real" in self.calibrated_on.values():
            cause = f"calibration_data has no sample for the signature {', '.join(self.synthetic_signatures)}"
        raise RequestError(
            f"{cause}, so the quantization ranges would come from random numbers, and real inputs may be clipped. "
            "No model was written. Give a representative dataset as calibration_data: a few hundred real samples. "
            "To write the model anyway, set synthetic_calibration."
        )
