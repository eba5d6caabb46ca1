"""Checks one random graph as a model test would, but with TensorFlow's outputs and the float model in hand."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._compare.thresholds import PERTURBATION
from tflite_testing._compare.values import structure_difference
from tflite_testing._core.errors import ConversionFailed, Crash
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._devices.host.devices import DelegateLibrary
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import Prepared, RandomGraph
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import VerdictOptions
from tflite_testing._reference.binding import bind
from tflite_testing._reference.reference import ReferenceInHand
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._report.wording import describe
from tflite_testing._run.session import Check, Session
from tflite_testing._shrink.trial import FailingCandidate, calibration_of, of_conversion, source_of, symptom_of
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

NoFinding = Literal["sound", "flex", "rejected", "ill_conditioned", "refused", "unconfirmed"]
IN_FLOAT = ConversionOptions()
CONVERTING_SECONDS = 60  # For what takes a fraction of one.


def prepare(session: Session, graphs: Sequence[RandomGraph]) -> list[Prepared | None]:
    """A batch that does not convert is halved, until the graphs at fault stand alone."""
    try:
        return session.worker().call(_prepared, graphs, timeout=CONVERTING_SECONDS)
    except (ConversionFailed, Crash) as error:
        if half := len(graphs) // 2:
            return [*prepare(session, graphs[:half]), *prepare(session, graphs[half:])]
        failure = (
            error
            if isinstance(error, ConversionFailed)
            else ConversionFailed(f"The converter {error}.", crashed=True, said=error.said)
        )
    with contextlib.suppress(Crash):  # It is TensorFlow that crashes.
        return session.worker().call(_prepared, graphs, failure, timeout=CONVERTING_SECONDS)
    return [None]


def _prepared(*arguments: Any) -> Any:
    from tflite_testing._frameworks.tensorflow.random_graphs.batches import prepared

    return prepared(*arguments)


class GraphTrial:
    """Of one graph. It is converted once in each way, however many devices run it. `kernels` are the ops that ran."""

    def __init__(self, session: Session, folder: Path, graph: RandomGraph, prepared: Prepared | None) -> None:
        self._session, self._folder, self.graph, self._prepared = session, folder, graph, prepared
        self._forms: dict[ConversionOptions, _Form | ConversionFailed] = {}
        self._outcomes: dict[tuple[ConversionOptions, str], FailingCandidate | NoFinding] = {}
        self.kernels: set[str] = set()

    def on(self, conversion: ConversionOptions, device: Device) -> FailingCandidate | NoFinding:
        if (conversion, device.name) not in self._outcomes:
            self._outcomes[conversion, device.name] = self._outcome(conversion, device)
        return self._outcomes[conversion, device.name]

    def _outcome(self, conversion: ConversionOptions, device: Device) -> FailingCandidate | NoFinding:
        if self._prepared is None:
            return "rejected"
        if self._prepared.model is None:
            return "flex"
        if isinstance(form := self._form(conversion), ConversionFailed):
            return FailingCandidate(self.graph, of_conversion(form), conversion, self._prepared.graph_def)
        check = form.pipeline.check(form.model, form.reference, device)
        if _is_refused(check):
            return "refused"
        self.kernels.update(code.name for code in form.model.op_codes)
        if symptom := symptom_of(_without_coarse_outputs(check)):
            # Rounding changes how many values such an op gives, and a later one may then be right to refuse them.
            if is_rounded(form.model) and _shapes_follow_values(form.model) and "failed to prepare" in symptom.error:
                return "ill_conditioned"
            return FailingCandidate(self.graph, symptom, conversion, self._prepared.graph_def, form.model, check=check)
        is_noisy = any(one.excused_values or one.verdict == "mismatch" for one in check.comparison.outputs)
        return "ill_conditioned" if is_noisy else "sound"

    def _form(self, conversion: ConversionOptions) -> "_Form | ConversionFailed":
        if conversion not in self._forms:
            try:
                self._forms[conversion] = self._converted(conversion)
            except ConversionFailed as failure:
                self._forms[conversion] = failure
        return self._forms[conversion]

    def _converted(self, conversion: ConversionOptions) -> "_Form":
        prepared = self._prepared
        assert prepared is not None
        if isinstance(prepared.model, ConversionFailed):
            raise prepared.model
        source, model = source_of(self.graph, prepared.graph_def), Flatbuffer(prepared.model)
        in_float, rules = model, VerdictOptions(audit=bool(conversion.quantization))
        pipeline = Pipeline(self._session, ReferenceRequest(source.options), rules, lambda _: in_float, thins=False)
        if conversion.quantization:
            inputs = calibration_of(self.graph, conversion, self._folder)
            model = Flatbuffer.read(self._session.convert(source, conversion, inputs).model)
        answers = prepared.answers[self.graph.calls[0]]
        outputs = {name: TensorSpec(name, value.dtype.name, None) for name, value in answers.items()}
        signature = Signature(DEFAULT_SIGNATURE, self.graph.input_specs(), outputs)
        binding = bind({DEFAULT_SIGNATURE: signature}, model.signatures())
        if not binding.runnable:
            raise ConversionFailed(describe(binding.differences[0].fact))
        return _Form(model, ReferenceInHand(source, self.graph.schedule(), prepared.answers, binding), pipeline)


@dataclass(frozen=True)
class _Form:
    model: Flatbuffer
    reference: ReferenceInHand
    pipeline: Pipeline


def _is_refused(check: Check) -> bool:
    device_run = check.device_run
    may_be_idle = check.device.falls_back or isinstance(check.device, DelegateLibrary)
    return bool(device_run.refused) or (may_be_idle and not device_run.failure and not device_run.facts.delegated_ops)


def _shapes_follow_values(model: Flatbuffer) -> bool:
    return any(code.name in ("WHERE", "UNIQUE") for code in model.op_codes)


def _without_coarse_outputs(check: Check) -> Check:
    """A random graph may blow rounding up as far as it likes, so its quality is no finding. The audit's faults are.

    It may also leave nothing but the last digits of numbers near 1, and an error in those is none either.
    """
    comparison, outputs = check.comparison, []
    for output in comparison.outputs:
        slot = output.signature, output.name
        is_slight = output.largest_error is not None and output.largest_error < PERTURBATION
        is_coarse = output.verdict == "mismatch" and (comparison.criteria[slot].numerics.quantization or is_slight)
        worst_sample = None if _shapes_follow_values(check.model) else comparison.worst_samples.get(slot)
        if not is_coarse or (worst_sample and structure_difference(worst_sample.expected, worst_sample.actual)):
            outputs.append(output)
    return check.with_outputs(outputs)
