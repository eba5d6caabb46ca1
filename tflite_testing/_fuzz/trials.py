"""Checks one random graph as a model test would, reusing the outputs and the float model from its batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._compare.thresholds import PERTURBATION
from tflite_testing._compare.values import structure_difference
from tflite_testing._core.binding import bind
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._devices.host.devices import DelegateLibrary
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.random_candidate import PreparedGraph, RandomCandidate
from tflite_testing._fuzz.generators import Generator
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.reference import InMemoryReference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check, Session
from tflite_testing._shrink.trial import (
    FailingCandidate,
    calibration_of,
    failure_signature_of,
    signature_of_conversion_error,
)
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

# The outcomes of a graph that shows no bug, as findings.json spells them:
#   sound            It passed.
#   flex             An op has no builtin kernel for its types.
#   rejected         The framework does not run or export the graph.
#   ill_conditioned  The error is within the source's numerical sensitivity, or too small to matter.
#   refused          The device does not support one of the ops, or none of them was delegated.
#   unconfirmed      It failed, but the failure did not reproduce when the graph was converted and run alone.
NoFinding = Literal["sound", "flex", "rejected", "ill_conditioned", "refused", "unconfirmed"]
IN_FLOAT = ConversionOptions()


class GraphTrial:
    """The checks of one graph. Each conversion and each check is done only once. `kernels` are the ops that ran."""

    def __init__(
        self,
        session: Session,
        folder: Path,
        generator: Generator,
        graph: RandomCandidate,
        prepared: PreparedGraph | None,
    ) -> None:
        self._session, self._folder, self._generator = session, folder, generator
        self.graph, self._prepared = graph, prepared
        self._conversions: dict[ConversionOptions, _Converted | ConversionFailed] = {}
        self._outcomes: dict[tuple[ConversionOptions, str], FailingCandidate | NoFinding] = {}
        self.kernels: set[str] = set()

    def check(self, conversion: ConversionOptions, device: Device) -> FailingCandidate | NoFinding:
        """Converts the graph with these options and checks it on `device`. Returns the failure or other outcome."""
        if (conversion, device.name) not in self._outcomes:
            self._outcomes[conversion, device.name] = self._outcome(conversion, device)
        return self._outcomes[conversion, device.name]

    def _outcome(self, conversion: ConversionOptions, device: Device) -> FailingCandidate | NoFinding:
        if self._prepared is None:
            return "rejected"
        if self._prepared.model is None:
            return "flex"
        if isinstance(converted := self._converted(conversion), ConversionFailed):
            return FailingCandidate(
                self.graph, signature_of_conversion_error(converted), conversion, self._prepared.graph_def
            )
        model = converted.model
        check = converted.pipeline.check(model, converted.reference, device)
        if _is_unsupported(check):
            return "refused"
        self.kernels.update(code.name for code in model.op_codes)
        if failure := failure_signature_of(_without_rounding_errors(check)):
            # Rounding can change the size of a data-dependent shape, and a later op may then be right to reject it.
            if is_rounded(model) and _has_data_dependent_shapes(model) and "failed to prepare" in failure.error:
                return "ill_conditioned"
            return FailingCandidate(self.graph, failure, conversion, self._prepared.graph_def, model, check=check)
        is_noisy = any(output.excused_values or output.verdict == "mismatch" for output in check.comparison.outputs)
        return "ill_conditioned" if is_noisy else "sound"

    def _converted(self, conversion: ConversionOptions) -> "_Converted | ConversionFailed":
        if conversion not in self._conversions:
            try:
                self._conversions[conversion] = self._convert(conversion)
            except ConversionFailed as failure:
                self._conversions[conversion] = failure
        return self._conversions[conversion]

    def _convert(self, conversion: ConversionOptions) -> "_Converted":
        prepared = self._prepared
        assert prepared is not None
        if isinstance(prepared.model, ConversionFailed):
            raise prepared.model
        source, model = self._generator.source(self.graph, prepared, self._folder), Flatbuffer(prepared.model)
        float_model, rules = model, VerdictOptions(audit=bool(conversion.quantization))
        pipeline = Pipeline(
            self._session, ReferenceRequest(source.options), rules, lambda _: float_model, subsamples=False
        )
        if conversion.quantization:
            inputs = calibration_of(self.graph, conversion, self._folder)
            model = Flatbuffer.read(self._session.convert(source, conversion, inputs).model)
        signature = self._generator.signature(self.graph, prepared.answers[self.graph.calls[0]])
        binding = bind({DEFAULT_SIGNATURE: signature}, model.signatures())
        if not binding.runnable:
            raise ConversionFailed(describe(binding.differences[0].fact))
        return _Converted(model, InMemoryReference(source, self.graph.schedule(), prepared.answers, binding), pipeline)


@dataclass(frozen=True)
class _Converted:
    model: Flatbuffer
    reference: InMemoryReference
    pipeline: Pipeline


def _is_unsupported(check: Check) -> bool:
    """Returns whether the device rejected the model, or ran it without a single op being delegated."""
    device_run = check.device_run
    can_fall_back = check.device.falls_back or isinstance(check.device, DelegateLibrary)
    return bool(device_run.refused) or (can_fall_back and not device_run.failure and not device_run.facts.delegated_ops)


def _has_data_dependent_shapes(model: Flatbuffer) -> bool:
    return any(code.name in ("WHERE", "UNIQUE") for code in model.op_codes)


def _without_rounding_errors(check: Check) -> Check:
    """Returns the check without the wrong outputs that rounding can explain. Audit failures and wrong shapes stay.

    A random graph can amplify rounding without bound, so the low quality of a quantized or float16 output is not a bug.
    It can also cancel all but the last digits of numbers near 1, so a tiny absolute error is not a bug either.
    """
    comparison, outputs = check.comparison, []
    for output in comparison.outputs:
        slot = output.signature, output.name
        is_tiny = output.largest_error is not None and output.largest_error < PERTURBATION
        is_rounding = output.verdict == "mismatch" and (comparison.criteria[slot].numerics.quantization or is_tiny)
        worst_sample = None if _has_data_dependent_shapes(check.model) else comparison.worst_samples.get(slot)
        if not is_rounding or (worst_sample and structure_difference(worst_sample.expected, worst_sample.actual)):
            outputs.append(output)
    return check.with_outputs(outputs)
