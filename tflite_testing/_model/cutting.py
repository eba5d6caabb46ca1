"""Makes models of stretches of another's ops."""

import copy

from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.writing import editable, pack_used, signature_def

PART = "part"


class Cutter:
    def __init__(self, model: Flatbuffer, subgraph: int) -> None:
        self._whole = editable(model)
        self._subgraph = subgraph

    def cut(self, start: int, stop: int, inputs: list[int], outputs: list[int]) -> Flatbuffer:
        """Its one signature is PART, in which a tensor's name is its index."""
        part = copy.copy(self._whole)
        part.subgraphs = [copy.copy(subgraph) for subgraph in part.subgraphs]
        subgraph = part.subgraphs[self._subgraph]
        subgraph.operators, subgraph.inputs, subgraph.outputs = subgraph.operators[start:stop], inputs, outputs
        fed, given = ({str(tensor): tensor for tensor in side} for side in (inputs, outputs))
        part.signatureDefs = [signature_def(PART, fed, given, self._subgraph)]
        return pack_used(part)
