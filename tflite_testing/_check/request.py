"""The request for a model test: all of its options."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import BuildOptions, ResultOptions, VerdictOptions
from tflite_testing._reference.request import ReferenceRequest


@dataclass(frozen=True)
class ModelTestRequest:
    """All options of a model test, and two functions that write the commands which a failure suggests.

    `replay_line(device, sample)` returns the command that reruns the test on one device: on a saved sample, or on all
    samples for None. `shrink_line(device)` returns the command that shrinks the failure: on that device, or on the
    first failing one for None.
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
        """The label of the Bazel macro that generated this test, or None outside Bazel."""
        label = self.build.test_label
        return label and label.removesuffix(f"_{self.build.test_suffix}")

    @property
    def converts(self) -> bool:
        """Whether the tested model is our own conversion, made now or by a build action."""
        return self.reference.models.tflite_model is None or self.build.conversion_status is not None

    def converted_with(self, options: ConversionOptions) -> "ModelTestRequest":
        """Returns this request with other conversion options. It runs all samples, and writes no report or baseline."""
        reference, results = self.reference, self.results
        return replace(
            self,
            reference=replace(
                reference, models=replace(reference.models, tflite_model=None), run=replace(reference.run, replay=None)
            ),
            conversion=options,
            verdict=replace(self.verdict, quantized_by_mode=options.is_quantized_by_mode),
            results=ResultOptions(baseline=None if results.update_baseline else results.baseline),
        )
