"""A model's accuracy on labelled samples, beside its reference's, as plain data."""

from dataclasses import dataclass

SHARE_METRICS = ("top1", "top5")


def format_metric(metric: str, value: float) -> str:
    return f"{value:.2%}" if metric in SHARE_METRICS else f"{value:.4g}"


@dataclass(frozen=True)
class FlippedSample:
    """One that the model gets more wrong than the reference. The sides are classes if it has a `label`, else scores."""

    file: str
    row: int | None
    label: str | None
    reference: str
    model: str

    @property
    def place(self) -> str:
        return self.file if self.row is None else f"{self.file}, row {self.row}"


@dataclass(frozen=True)
class ClassLoss:
    """How many of a class's samples each side gets right."""

    label: str
    samples: int
    reference: int
    model: int


@dataclass(frozen=True)
class Accuracy:
    """The mean of a metric over the labelled samples.

    `uncertainty` is that of the sides' difference, at 95%. It is None if the samples give no way to estimate it.
    """

    metric: str
    samples: int
    reference: float
    model: float
    uncertainty: float | None
    lost: int = 0
    gained: int = 0
    classes: tuple[ClassLoss, ...] = ()
    flipped: tuple[FlippedSample, ...] = ()
    at_chance: bool = False  # The reference does no better than a guess, so these figures say nothing.

    @property
    def is_an_error(self) -> bool:
        return self.metric == "mae"

    @property
    def is_a_share(self) -> bool:
        return self.metric in SHARE_METRICS

    @property
    def drop(self) -> float:
        return self.model - self.reference if self.is_an_error else self.reference - self.model

    def show(self, value: float) -> str:
        return format_metric(self.metric, value)
