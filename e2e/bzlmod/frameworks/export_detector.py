"""Writes a small ONNX model, with its weights in FILE.data: export_detector.py FILE"""

import sys
from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
detector (float[1, 3, 8, 10] image) => (float[1, 4, 6, 8] scores) {
    logits = Conv(image, kernel)
    scores = Sigmoid(logits)
}
"""

path, model = Path(sys.argv[1]), onnx.parser.parse_model(GRAPH)
kernel = np.random.default_rng(0).normal(scale=0.3, size=(4, 3, 3, 3)).astype("float32")
model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0)
