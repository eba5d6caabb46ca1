"""The part of a diagnosis that needs TensorFlow. It lives in TensorFlow's worker, and imports it only there."""

from typing import Any

import numpy as np

from tflite_testing._base.results import Diagnosis
from tflite_testing._base.tensors import Tensors
from tflite_testing._debug.diagnosis.case import CannotTell, FailingCase, FailingGraph


class Investigation:
    def __init__(self, source: Any, case: FailingCase) -> None:
        from tflite_testing._debug.diagnosis.graph import Graph
        from tflite_testing._debug.diagnosis.trace import Trace

        self._case = case
        key = case.link.reference.key
        traits = source.traits(key)
        if traits.random_ops or traits.file_ops:
            ops = ", ".join((*traits.random_ops, *traits.file_ops))
            raise CannotTell(f"a model that runs {ops} cannot be replayed")
        self._trace = Trace(Graph(source, key), case.inputs, case.budget.memory_bytes // 2)

    def fresh_reference(self) -> Tensors:
        return self._trace.outputs()

    def compare(self, activations: dict[int, np.ndarray], seconds: float) -> Diagnosis:
        from tflite_testing._debug.diagnosis.first_wrong_op import find_first_wrong_op
        from tflite_testing._debug.diagnosis.noise_ranking import rank_quantization_noise
        from tflite_testing._debug.diagnosis.pairing import Pairing

        pairing = Pairing(self._trace, FailingGraph(self._case), activations)
        if self._case.quantized:
            return rank_quantization_noise(pairing, self._case.min_sqnr_db, seconds)
        return find_first_wrong_op(pairing)
