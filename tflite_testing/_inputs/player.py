"""Runs a plan's episodes on one side of the comparison."""

from collections.abc import Callable, Mapping

from tflite_testing._base.calls import Call
from tflite_testing._base.tensors import Tensors
from tflite_testing._inputs.plan import Plan


def fed_inputs(plan: Plan, call: Call, latest_outputs: Mapping[str, Tensors]) -> Tensors:
    """A call's inputs, given each signature's latest outputs in this episode."""
    fed = {
        name: latest_outputs[source_key][source_name]
        for (key, name), (source_key, source_name) in plan.feedback.items()
        if key == call.signature and source_name in latest_outputs.get(source_key, ()) and call.step is not None
    }
    return plan.inputs(call) | fed


class Player:
    """One episode on one side. In a rollout, each side is fed its own outputs."""

    def __init__(self, plan: Plan, run: Callable[[str, Tensors], Tensors]) -> None:
        self._plan = plan
        self._run = run
        self._outputs: dict[str, Tensors] = {}

    def inputs(self, call: Call) -> Tensors:
        return fed_inputs(self._plan, call, self._outputs)

    def run(self, call: Call, inputs: Tensors) -> Tensors:
        outputs = self._outputs[call.signature] = self._run(call.signature, inputs)
        return outputs
