"""All that an app can depend on when it calls a model, as one line of text for each fact."""

import numpy as np

from tflite_testing._core.tensors import TensorSpec
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._tflite.flatbuffer import listed


def interface_facts(model: InspectedModel) -> dict[str, str]:
    """Such as {"serving_default input x": "int8[1,8] scale 0.5 zero point -128"}, in a fixed order."""
    facts = {}
    for key, signature in sorted(model.signatures().items()):
        entry = model.entries[key]
        graph = model.tables.subgraphs[entry.subgraph]
        facts[key] = "a signature" if model.has_signatures else "no signature; tensors go by their own names"
        for side, specs, indices, order in (
            ("input", signature.inputs, entry.inputs, listed(graph.inputs)),
            ("output", signature.outputs, entry.outputs, listed(graph.outputs)),
        ):
            facts |= {f"{key} {side} {name}": _type_text(spec) for name, spec in sorted(specs.items())}
            # Many apps bind tensors by position, and the converter does not keep positions.
            if len(indices) > 1:
                names = (name for index in dict.fromkeys(order) for name in sorted(indices) if indices[name] == index)
                facts[f"{key} {side}s by position"] = ", ".join(names)
    return facts


def _type_text(spec: TensorSpec) -> str:
    if spec.quantization is None:
        return spec.describe()
    scale = np.format_float_positional(np.float32(spec.quantization.scale), trim="-")
    return f"{spec.describe()} scale {scale} zero point {spec.quantization.zero_point}"
