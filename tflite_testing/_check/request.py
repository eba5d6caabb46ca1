"""Everything that a model test is asked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import BuildOptions, ResultOptions, VerdictOptions
from tflite_testing._reference.request import ReferenceRequest


@dataclass(frozen=True)
class ModelTestRequest:
    """`replay_line` tells the user how to run it again on one device: on a saved sample, or with None on them all.

    `shrink_line` tells how to shrink it: on one device, or with None on the first that fails.
    """

    reference: ReferenceRequest
    conversion: ConversionOptions
    verdict: VerdictOptions
    results: ResultOptions
    build: BuildOptions
    replay_line: Callable[[str, Path | None], str]
    shrink_line: Callable[[str | None], str]

    @property
    def macro_label(self) -> str | None:
        label = self.build.test_label
        return label and label.removesuffix(f"_{self.build.test_suffix}")

    @property
    def converts(self) -> bool:
        """Whether the tested model is our own conversion, made now or by a build action."""
        return self.reference.models.tflite_model is None or self.build.conversion_status is not None

    def converted_with(self, options: ConversionOptions) -> "ModelTestRequest":
        """Returns the test that the user would get with other conversion options: on all samples, with no reports."""
        asked, results = self.reference, self.results
        return replace(
            self,
            reference=replace(
                asked, models=replace(asked.models, tflite_model=None), run=replace(asked.run, replay=None)
            ),
            conversion=options,
            verdict=replace(self.verdict, quantized_by_mode=options.is_quantized_by_mode),
            results=ResultOptions(baseline=None if results.update_baseline else results.baseline),
        )
