"""Converts many random graphs at once, since much of a small conversion's cost is fixed. This runs in a worker.

The result is then cut into one model for each graph. That way no graph can stop another from being delegated, or have
another's crash attributed to it.
"""

from collections.abc import Sequence

import numpy as np

from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import DEFAULT_SIGNATURE
from tflite_testing._frameworks.random_candidate import PreparedGraph
from tflite_testing._frameworks.tensorflow.conversion import configure
from tflite_testing._frameworks.tensorflow.converter_errors import quote, summarize
from tflite_testing._frameworks.tensorflow.private.direct_converter import DirectGraphConverter
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.random_graphs.random_graph import RandomGraph
from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed
from tflite_testing._frameworks.tensorflow.shrinking.graphs import whole_graph
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, listed
from tflite_testing._tflite.writing import pack

_GraphWithOutputs = tuple[RandomGraph, list[list[np.ndarray]]]
"""A graph, and the value of each of its outputs in each sample."""

# With custom ops allowed, an op without a builtin kernel does not stop the other graphs from converting.
_OPTIONS = ConversionOptions(allow_custom_ops=True)


def prepared(graphs: Sequence[RandomGraph], failure: ConversionFailed | None = None) -> list[PreparedGraph | None]:
    """Runs and converts a batch of graphs, and returns a result for each, or None for one that TensorFlow rejects.

    Raises ConversionFailed if the batch does not convert. If the caller knows that already and passes the `failure`,
    nothing is converted, and each result holds the failure in place of a model.
    """
    valid: dict[int, _GraphWithOutputs] = {}
    for index, graph in enumerate(graphs):
        if values := replayed(graph):
            valid[index] = graph, [values[key] for key in graph.outputs]
    models = iter(_convert_together(list(valid.values())) if valid and not failure else ())
    results: list[PreparedGraph | None] = [None] * len(graphs)
    for index, (graph, outputs) in valid.items():
        graph_def = whole_graph(graph, (output[0] for output in outputs))
        expected = {
            call: {f"y{n}": output[row] for n, output in enumerate(outputs)} for row, call in enumerate(graph.calls)
        }
        results[index] = PreparedGraph(
            expected, failure or next(models), graph_def.SerializeToString(deterministic=True)
        )
    return results


def _convert_together(graphs: list[_GraphWithOutputs]) -> list[bytes | None]:
    """Converts the graphs as one model, and returns each graph's part of it, or None for a graph that needs Flex."""
    joined, inputs, outputs = tf.compat.v1.GraphDef(), [], []
    for number, (graph, expected) in enumerate(graphs):
        prefix = f"g{number}/" if len(graphs) > 1 else ""
        joined.MergeFrom(whole_graph(graph, (values[0] for values in expected), prefix))
        specs = graph.input_specs().values()
        inputs += [tf.TensorSpec(spec.shape, spec.dtype, prefix + spec.name) for spec in specs]
        outputs += [tf.TensorSpec(None, values[0].dtype, f"{prefix}y{n}") for n, values in enumerate(expected)]
    converter = DirectGraphConverter(joined, inputs, outputs)
    configure(converter, _OPTIONS)
    try:
        cutter = Cutter(Flatbuffer(converter.convert()), 0)
    except Exception as error:  # TensorFlow raises many types.
        raise ConversionFailed(summarize(str(error)), said=quote(str(error))) from None
    whole = cutter.tables.subgraphs[0]
    input_indices, output_indices = iter(listed(whole.inputs)), iter(listed(whole.outputs))
    models: list[bytes | None] = []
    for graph, _ in graphs:
        own_inputs = {f"x{n}": next(input_indices) for n in range(len(graph.inputs))}
        own_outputs = {f"y{n}": next(output_indices) for n in range(len(graph.outputs))}
        ops = cutter.between(own_inputs.values(), own_outputs.values())
        needs_flex = any(op.code.custom for op in ops)
        models.append(None if needs_flex else pack(cutter.part(ops, own_inputs, own_outputs, DEFAULT_SIGNATURE)))
    return models
