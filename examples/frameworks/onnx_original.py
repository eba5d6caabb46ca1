"""An ONNX file as the reference. Its inputs and outputs have the TFLite model's names."""

import functools

import numpy as np
import onnxruntime


@functools.cache
def _session() -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession("model.onnx")


def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = [output.name for output in _session().get_outputs()]
    return dict(zip(names, _session().run(names, inputs), strict=True))
