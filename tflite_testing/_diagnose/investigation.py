"""The part of a diagnosis that looks inside the reference. It lives in a worker, and imports TensorFlow only there."""

from typing import Any

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._diagnose.case import CannotTell, FailingCase, FailingGraph, Lead
from tflite_testing._diagnose.departures import Departure, find_departures
from tflite_testing._diagnose.first_wrong_op import find_first_wrong_op
from tflite_testing._diagnose.graph import Graph
from tflite_testing._diagnose.noise_ranking import rank_quantization_noise
from tflite_testing._diagnose.pairing import Pairing
from tflite_testing._diagnose.tflite_graph import TfliteGraph
from tflite_testing._diagnose.trace import Trace
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

_Activations = dict[int, np.ndarray]


class Investigation:
    """`original` is a loaded source or a TFLite model."""

    def __init__(self, original: Any, case: FailingCase) -> None:
        graph: Graph
        if isinstance(original, Flatbuffer):
            options = DeviceOptions(host_custom_ops=case.device.options.host_custom_ops)
            graph = TfliteGraph(original, case.link.reference, BuiltinKernels(options))
        else:
            from tflite_testing._frameworks.tensorflow.source_graph import SourceGraph

            graph = SourceGraph(original, case.link.reference.key)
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
