"""The part of a diagnosis that looks inside the reference. It lives in a worker."""

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import CannotTell, FailingCase, FailingGraph, Lead
from tflite_testing._diagnose.first_wrong_op import Departure, find_departures, find_first_wrong_op
from tflite_testing._diagnose.noise_ranking import rank_quantization_noise
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._diagnose.trace import Trace
from tflite_testing._frameworks.graph import Graph, NoGraph
from tflite_testing._frameworks.protocol import Source
from tflite_testing._frameworks.tflite.graph import TfliteGraph
from tflite_testing._options.table import DeviceOptions
from tflite_testing._reference.binding import bind
from tflite_testing._tflite.flatbuffer import EntryPoint, Flatbuffer, Op

_Activations = dict[int, np.ndarray]


class Investigation:
    """`original` is a loaded source or a TFLite model."""

    def __init__(self, original: Source | Flatbuffer, case: FailingCase) -> None:
        try:
            if isinstance(original, Flatbuffer):
                graph = _graph_of_file(original, case)
            else:
                graph = original.graph_of(case.link.reference.key)
        except NoGraph as reason:
            raise CannotTell(str(reason)) from None
        if not graph.outputs.keys() >= set(case.wrong_outputs):
            raise CannotTell("the reference does not compute the wrong output from its inputs")
        self._case, self._trace = case, Trace(graph, case.inputs, case.budget.memory_bytes // 2)

    def fresh_reference(self) -> Tensors:
        return self._trace.outputs()

    def compare(self, activations: _Activations, seconds: float) -> Lead:
        pairing = Pairing(self._trace, FailingGraph(self._case), activations)
        if self._case.quantized:
            return rank_quantization_noise(pairing, self._case, seconds)
        return find_first_wrong_op(pairing)

    def departures(self, activations: _Activations, failing: Op) -> list[Departure]:
        return find_departures(
            Pairing(self._trace, FailingGraph(self._case), activations), failing, self._case.quantized
        )


def _graph_of_file(model: Flatbuffer, case: FailingCase) -> Graph:
    """Returns the failing signature in another TFLite model, with the reference's names for inputs and outputs."""
    signature = case.link.reference
    binding = bind({signature.key: signature}, model.signatures(), all_outputs=False, resize=True)
    if not binding.runnable:
        raise CannotTell("the float model has other inputs")
    link = binding.links[signature.key]
    entry = model.entries[link.model_key]
    inputs = {name: entry.inputs[spec.name] for name, spec in link.inputs.items()}
    outputs = {name: entry.outputs[spec.name] for name, spec in link.outputs.items()}
    device = BuiltinKernels(DeviceOptions(host_custom_ops=case.device.options.host_custom_ops))
    return TfliteGraph(model, EntryPoint(entry.subgraph, inputs, outputs), device)
