"""A part of a TensorFlow graph as a shrink candidate. It is plain data, which `graphs.py` turns into a GraphDef."""

from dataclasses import dataclass

from tflite_testing._frameworks.candidate import SourceCandidate, TensorValues, data_operands, has_trained_attributes
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class GraphNode:
    """One op. `definition` is its serialized NodeDef without inputs, and `results` are the keys of its used outputs."""

    op: str
    definition: bytes
    inputs: tuple[str, ...]
    results: tuple[str, ...]

    def name_at(self, number: int) -> str:
        """Returns the name that the node gets as the `number`-th of a graph, such as `relu_3`."""
        return f"{self.op.lower().lstrip('_')}_{number}"


@dataclass(frozen=True)
class GraphCandidate(SourceCandidate[GraphNode]):
    """A shrink candidate made of TensorFlow ops. A tensor's key has the form `node:index`.

    `library` is a serialized GraphDef with no nodes, which holds the functions and the versions.
    """

    library: bytes

    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        return worker.call(_evaluate, self, keys)

    def hidden_weights(self) -> str | None:
        has_function = any(node.op.endswith(("While", "If", "Case", "Call", "CallModule")) for node in self.nodes)
        if has_function:
            return "the functions that its ops call"
        return "its ops' attributes" if any(has_trained_attributes(node.op) for node in self.nodes) else None

    def data_operands(self) -> set[str]:
        return data_operands((node.op, node.inputs) for node in self.nodes)


def _evaluate(candidate: GraphCandidate, keys: list[str]) -> TensorValues | None:
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import evaluate

    return evaluate(candidate, keys)
