"""Computes a reference that rounds nothing, for the run in float, where the test's own reference will not do.

A source with FakeQuant nodes, a quantized file and recorded outputs all have errors that would hide the model's.
"""

from collections.abc import Iterable

from tflite_testing._audit.omissions import audit_timeout
from tflite_testing._core.binding import Binding, bind
from tflite_testing._core.calls import ALL_ZERO, Call, CallSequence
from tflite_testing._core.errors import RequestError
from tflite_testing._core.runner import Perturbation, Run, Runner
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._inputs.schedule import ChosenSequences, FirstSequences, FixedSchedule
from tflite_testing._reference.reference import Reference
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._reference.runners import ReferenceModelRunner
from tflite_testing._reference.sensitivity import rerun
from tflite_testing._run.session import Check
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

_PROFILED_SEQUENCES = 5  # An output's tolerance depends on its size over several samples.


class UnroundedReference(Reference):
    """The outputs of `runner` on the samples of a test. `source` is given if the runner is a source."""

    def __init__(self, runner: WorkerObject[Runner], source: OpenSource | None = None) -> None:
        super().__init__(Binding(), runner, source)
        self.stateless = False  # Every call is run, so repeated samples count.
        self._outputs: dict[Call, Tensors | None] = {}

    def expected(self, call: Call, only: str | None = None) -> Tensors | None:
        return self._outputs.get(call)

    def record(self, worker: Worker, check: Check, sequences: Iterable[CallSequence]) -> None:
        """Runs the call sequences of a check that have not been run yet. Raises Unauditable if none can be run."""
        schedule = check.reference.schedule
        wanted = [*FirstSequences(schedule, _PROFILED_SEQUENCES).sequences(), *sequences]
        for sequence in wanted:
            # The all-zero sample needs an allowance that only the test's own reference has.
            if sequence[0].kind != ALL_ZERO and not all(call in self._outputs for call in sequence):
                fixed = FixedSchedule({call: schedule.inputs(call) for call in sequence}, schedule.feedback)
                try:
                    timeout = audit_timeout(check.device, len(sequence))
                    self._outputs |= worker.call(_outputs_of, self._runner, fixed, timeout=timeout)
                except RequestError as error:
                    raise Unauditable(str(error).partition("\n")[0]) from None
        if not any(self._outputs.values()):
            raise Unauditable("the reference rejects every sample when it runs without rounding")
        self.binding = Binding({key: link.in_float() for key, link in check.reference.binding.links.items()})
        self.schedule = ChosenSequences(schedule, {sequence[0]: sequence for sequence in wanted}.values())


def _outputs_of(runner: Runner, schedule: FixedSchedule) -> dict[Call, Tensors | None]:
    return dict(rerun(runner, schedule))


class FloatModelRunner(Runner):
    """Runs the float model under the names of the reference's `signatures`."""

    def __init__(self, model: Flatbuffer, request: ReferenceRequest, signatures: dict[str, Signature]) -> None:
        self._runner, self._signatures = ReferenceModelRunner(model, request), signatures
        binding = bind(signatures, self._runner.signatures(), all_outputs=False, resize=True)
        if binding.differences:
            raise RequestError("The float model has different inputs or outputs.")
        self._links = binding.links

    def signatures(self) -> dict[str, Signature]:
        return self._signatures

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self._links[key].invoke(self._runner.run, inputs)

    def reset(self) -> None:
        self._runner.reset()

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        run = self._runner.with_perturbed_weights(perturb)
        return lambda key, inputs: self._links[key].invoke(run, inputs)
