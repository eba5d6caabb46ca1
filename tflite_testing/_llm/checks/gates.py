"""Compares a language model's quality with the user's limits and with a baseline, and writes that baseline."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._llm.checks.logits import Quality
from tflite_testing._llm.options import QualityOptions

_FORMAT, _VERSION = "tflite-testing llm baseline", 1
_FIGURES = ("kl", "top1_agreement", "perplexity_increase")
# A dynamic-range kernel rounds its inputs, so another CPU's round-off changes the noise, but hardly its size.
_KL_FACTOR, _KL_MARGIN, _AGREEMENT_MARGIN, _PERPLEXITY_MARGIN = 1.25, 1e-6, 0.03, 0.02


def limit_findings(quality: Quality, options: QualityOptions) -> Iterator[Finding]:
    limits = (options.max_kl, options.min_top1_agreement, options.max_perplexity_increase)
    for figure, value, limit in _beyond(quality, limits):
        yield Finding("mismatch", "accuracy", Fact("quality_past_limit", figure=figure, value=value, limit=limit))


def _beyond(quality: Quality, limits: tuple[float | None, ...]) -> Iterator[tuple[str, float, float]]:
    for figure, limit in zip(_FIGURES, limits, strict=True):
        value = getattr(quality, figure)
        if limit is not None and (value < limit if figure == "top1_agreement" else value > limit):
            yield figure, value, limit


class QualityBaseline:
    """A checked-in file with the quality of each model on the text that has the given digest."""

    def __init__(self, path: Path, will_update: bool) -> None:
        self.path, self._digest, self._models = path, "", dict[str, list[float]]()
        if not path.exists() and not will_update:
            raise RequestError(
                f"The baseline {path} does not exist. Write it with --update_baseline, or with `bazel run` on the "
                "test's .update target."
            )
        if not path.exists() or (will_update and not path.read_bytes().strip()):
            return
        try:
            stored = json.loads(path.read_bytes())
            if (stored["format"], stored["version"]) != (_FORMAT, _VERSION):
                raise ValueError
            self._digest = stored["text"]
            self._models = {name: [float(row[key]) for key in _FIGURES] for name, row in stored["models"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise RequestError(
                f"{path} is not a baseline of a language model, in version {_VERSION} of that format. "
                "Name another file, or delete it and write it again."
            ) from None

    def findings(self, label: str, quality: Quality, digest: str) -> Iterator[Finding]:
        if digest != self._digest or label not in self._models:
            fact = Fact("no_quality_baseline", path=str(self.path), has_other_text=digest != self._digest)
            yield Finding("vacuous", "baseline", fact)
            return
        recorded = dict(zip(_FIGURES, self._models[label], strict=True))
        kl, agreement, increase = recorded.values()
        limits = (kl * _KL_FACTOR + _KL_MARGIN, agreement - _AGREEMENT_MARGIN, max(increase, 0) + _PERPLEXITY_MARGIN)
        for figure, value, limit in _beyond(quality, limits):
            fact = Fact("quality_fell", figure=figure, value=value, recorded=recorded[figure], limit=limit)
            yield Finding("mismatch", "baseline", fact)

    def write(self, qualities: Mapping[str, Quality], digest: str) -> None:
        models = {
            label: {figure: round(getattr(quality, figure), 6) + 0.0 for figure in _FIGURES}
            for label, quality in qualities.items()
        }
        content = {"format": _FORMAT, "version": _VERSION, "text": digest, "models": models}
        write_text(self.path, json.dumps(content, indent=2) + "\n")
