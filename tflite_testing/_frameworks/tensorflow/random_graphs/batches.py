"""Converts many graphs at once, since much of a small conversion's cost is fixed. This runs in a worker.

Each gets a model of its own, so that no graph can keep a delegate from another, or be blamed for another's crash.
"""

from collections.abc import Sequence

import numpy as np

from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._frameworks.tensorflow.conversion import configure
from tflite_testing._frameworks.tensorflow.converter_errors import quote, summarize
from tflite_testing._frameworks.tensorflow.private.direct_converter import DirectGraphConverter
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import Prepared, RandomGraph
from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed
from tflite_testing._frameworks.tensorflow.shrinking.graphs import whole_graph
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, listed
from tflite_testing._tflite.writing import pack

# An op without a builtin kernel then stops no other graph from converting.
_OPTIONS = ConversionOptions(allow_custom_ops=True)


def prepared(graphs: Sequence[RandomGraph], failure: ConversionFailed | None = None) -> list[Prepared | None]:
    """None for a graph that TensorFlow rejects. Raises ConversionFailed, unless that `failure` is known already."""
    tensors = list(map(replayed, graphs))
    valid = [
        (graph, [values[key] for key in graph.outputs]) for graph, values in zip(graphs, tensors, strict=True) if values
    ]
    models = iter(_models(valid) if valid and not failure else ())
    made = (
        Prepared(
            whole_graph(graph, (one[0] for one in outputs)).SerializeToString(deterministic=True),
            {call: {f"y{n}": one[row] for n, one in enumerate(outputs)} for row, call in enumerate(graph.calls)},
            failure or next(models),
        )
        for graph, outputs in valid
    )
    return [next(made) if values else None for values in tensors]


def _models(graphs: list[tuple[RandomGraph, list[list[np.ndarray]]]]) -> list[bytes | None]:
    joined, inputs, outputs = tf.compat.v1.GraphDef(), [], []
    for number, (graph, answers) in enumerate(graphs):
        prefix = f"g{number}/" * (len(graphs) > 1)
        joined.MergeFrom(whole_graph(graph, (one[0] for one in answers), prefix))
        specs = graph.input_specs().values()
        inputs += [tf.TensorSpec(one.shape, one.dtype, prefix + one.name) for one in specs]
        outputs += [tf.TensorSpec(None, one[0].dtype, f"{prefix}y{n}") for n, one in enumerate(answers)]
    converter = DirectGraphConverter(joined, inputs, outputs)
    configure(converter, _OPTIONS)
    try:
        cutter = Cutter(Flatbuffer(converter.convert()), 0)
    except Exception as error:  # TensorFlow raises many types.
        raise ConversionFailed(summarize(str(error)), said=quote(str(error))) from None
    whole = cutter.tables.subgraphs[0]
    places, models = (iter(listed(whole.inputs)), iter(listed(whole.outputs))), list[bytes | None]()
    for graph, _ in graphs:
        fed, given = (
            {f"{letter}{n}": next(side) for n in range(len(keys))}
            for letter, side, keys in zip("xy", places, (graph.inputs, graph.outputs), strict=True)
        )
        ops = cutter.between(fed.values(), given.values())
        needs_flex = any(op.code.custom for op in ops)
        models.append(None if needs_flex else pack(cutter.part(ops, fed, given, DEFAULT_SIGNATURE)))
    return models
