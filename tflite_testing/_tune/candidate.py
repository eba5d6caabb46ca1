"""A candidate of `tune`: a converted model in a temporary file, and the figures from its checks.

It holds neither the model nor a check, so only the candidate that is being converted or checked takes memory.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tflite_testing._convert.job import Conversion
from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.findings import Finding, Statement
from tflite_testing._core.results import Accuracy
from tflite_testing._diagnose.advice import FloatLayerSet
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.macs import stored_macs
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tflite.packing import ScratchFile


@dataclass(frozen=True)
class Candidate:
    """One conversion of the source. `file` is None if the conversion failed, or the model's cost is unknown.

    `problem` is one line that says why it misses the limits. `sqnr_db` and `accuracy` are the worst of any output on
    any device. `instructions` are counted only if the search minimizes them.
    """

    options: ConversionOptions
    file: ScratchFile | None = None
    facts: ConversionFacts | None = None
    digest: bytes = b""
    size: int = 0
    is_quantized: bool = False
    integer_mac_fraction: float | None = None
    instructions: int | None = None
    problem: str | None = None
    was_run: bool = False
    failed_to_run: bool = False
    samples: int = 0
    sqnr_db: float | None = None
    accuracy: Accuracy | None = None
    vacuous: Finding | None = None

    @classmethod
    def of(cls, options: ConversionOptions, conversion: Conversion) -> "Candidate":
        """Saves a conversion's model, and returns it as a candidate that is not checked yet."""
        content, model = conversion.model, Flatbuffer.read(conversion.model)
        saved = cls(options, ScratchFile(content), conversion.facts, hashlib.sha256(content).digest(), len(content))
        return replace(saved, is_quantized=is_rounded(model), integer_mac_fraction=_integer_mac_fraction(model))

    @property
    def cost(self) -> int:
        """What the search minimizes."""
        return self.size if self.instructions is None else self.instructions

    def least_cost_with(self, layer_set: FloatLayerSet) -> float:
        """Returns a lower bound on the cost with more layers in float. Those add bytes, but may save instructions."""
        return self.size + layer_set.added_bytes if self.instructions is None else 0

    def open(self) -> Flatbuffer:
        """Returns the model, which stays in memory for as long as the caller keeps it."""
        assert self.file is not None
        model = Flatbuffer.read(self.file.path)
        model.name, model.scratch = "The model", self.file
        return model

    def with_checks(self, checks: Sequence[Check]) -> "Candidate":
        """Returns the candidate with the figures of its checks, of which only the last may have failed."""
        outputs, last = [output for check in checks for output in check.comparison.outputs], checks[-1]
        accuracies = (output.accuracy for output in outputs if output.accuracy)
        counts = checks[0].reference.schedule.count_samples()
        return replace(
            self,
            problem=problem_of(last),
            was_run=True,
            failed_to_run=bool(last.device_run.failure),
            samples=counts.get("recorded") or counts.get("random", 0),
            sqnr_db=min((output.sqnr_db for output in outputs if output.sqnr_db is not None), default=None),
            accuracy=max(accuracies, key=lambda accuracy: accuracy.drop, default=None),
            vacuous=last.comparison.vacuous,
        )


def first_line(statement: Statement) -> str:
    """Returns the first line of a fact's message."""
    return describe(statement).splitlines()[0]


def problem_of(check: Check) -> str | None:
    """Returns one line that says why a check misses the limits, or None if it meets them."""
    if findings := (*check.reference.binding.differences, *check.comparison.findings()):
        return f"{check.device.title}: {first_line(findings[0].fact)}"
    if check.comparison.vacuous:
        return first_line(check.comparison.vacuous.fact)
    # A model test passes such an output as correctly converted, but its quality is unknown.
    if inconclusive := [output.name for output in check.comparison.outputs if output.unmeasured]:
        return f"Output {inconclusive[0]} varies too little to measure its SQNR. Give real samples as input_data."
    return None


def _integer_mac_fraction(model: Flatbuffer) -> float | None:
    """Returns the fraction of multiply-accumulates, at the stored shapes, that are in ops with quantized inputs.

    A weight-only model dequantizes its weights first, so it has none.
    """
    integer = total = 0
    for op in model.all_ops():
        macs = stored_macs(model, op)
        total += macs
        if any(tensor.is_quantized for tensor in model.tensors_of(op, op.inputs)):
            integer += macs
    return integer / total if total else None
