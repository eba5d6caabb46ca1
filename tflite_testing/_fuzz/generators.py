"""The part of `fuzz` that depends on the framework: drawing graphs, converting them in batches, and matching bugs."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed, Crash, RequestError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, Tensors, TensorSpec
from tflite_testing._frameworks.external.bug_patterns import program_nodes
from tflite_testing._frameworks.external.candidate import ProgramCandidate
from tflite_testing._frameworks.external.piece import Piece, write_piece
from tflite_testing._frameworks.external.program import call_by_name
from tflite_testing._frameworks.external.source import call_in
from tflite_testing._frameworks.protocol import Source
from tflite_testing._frameworks.random_candidate import PreparedGraph, RandomCandidate
from tflite_testing._frameworks.table import FloatModelCache, OpenSource
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._known_bugs.catalogue import bugs_in
from tflite_testing._known_bugs.known_bug import ObservedFailure
from tflite_testing._options.table import SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._shrink.trial import FailingCandidate, source_of
from tflite_testing._workers.child import WorkerObject


class Generator(abc.ABC):
    """The random graphs of one framework. Its methods do their work in the session's worker.

    Attributes:
      name: The framework, as --framework and findings.json spell it.
      timeout: The seconds after which the work on one batch counts as hung.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    converter: ClassVar[str]
    timeout: ClassVar[float]

    @abc.abstractmethod
    def draw(self, session: Session, seed: int, numbers: range) -> list[Any]:
        """Returns the RandomCandidate with each of these numbers, or None if the framework rejects it."""

    @abc.abstractmethod
    def source(self, graph: Any, prepared: PreparedGraph, folder: Path) -> OpenSource:
        """Returns a graph as a source, for quantization and for measuring its sensitivity."""

    @abc.abstractmethod
    def known_bugs(self, session: Session, outcome: FailingCandidate, failure: ObservedFailure) -> list[str]:
        """Returns the known bugs whose pattern a shrunk graph has. Raises RequestError if the graph is invalid."""

    @abc.abstractmethod
    def _prepared(self, session: Session, graphs: Sequence[Any], failure: ConversionFailed | None) -> list[Any]:
        """Does the work of `prepare`. With a `failure`, it converts nothing, and gives that in place of each model."""

    def prepare(self, session: Session, graphs: Sequence[RandomCandidate]) -> list[PreparedGraph | None]:
        """Computes the framework's outputs and a float model for each graph, with one conversion if possible.

        A batch that fails as a whole is halved until each failing graph is alone. A rejected graph gets None.
        """
        try:
            return self._prepared(session, graphs, None)
        except (ConversionFailed, Crash) as error:
            if half := len(graphs) // 2:
                return [*self.prepare(session, graphs[:half]), *self.prepare(session, graphs[half:])]
            if isinstance(error, ConversionFailed):
                failure = error
            else:
                failure = ConversionFailed(f"The converter {error}.", crashed=True, said=error.said)
        with contextlib.suppress(Crash):  # This call does not convert, so a crash is the framework's own.
            return self._prepared(session, graphs, failure)
        return [None]

    def signature(self, graph: RandomCandidate, answers: Tensors) -> Signature:
        """Returns the signature of a graph's source, given its outputs for one call."""
        outputs = {name: TensorSpec(name, value.dtype.name, None) for name, value in answers.items()}
        return Signature(DEFAULT_SIGNATURE, graph.input_specs(), outputs)


class TensorFlowGraphs(Generator):
    """Graphs of TensorFlow's raw ops."""

    name, title, converter, timeout = "tensorflow", "TensorFlow", "tensorflow", 60

    def draw(self, session: Session, seed: int, numbers: range) -> list[Any]:
        return session.worker().call(_draw_graphs, seed, numbers, timeout=self.timeout)

    def source(self, graph: Any, prepared: PreparedGraph, folder: Path) -> OpenSource:
        assert prepared.graph_def is not None
        return source_of(graph, prepared.graph_def)

    def known_bugs(self, session: Session, outcome: FailingCandidate, failure: ObservedFailure) -> list[str]:
        graph: Any = outcome.candidate
        assert outcome.graph is not None
        # The graph passes without its last op, so a pattern must end there. A converter's error may come from any op.
        source, all_nodes = source_of(graph, outcome.graph), [node.name_at(n) for n, node in enumerate(graph.nodes)]
        pattern_ends = all_nodes if failure.symptom == "convert" else source.options.output_layer
        return session.worker().call(_known_bugs_in_graph, source.loaded, failure, pattern_ends)

    def _prepared(self, session: Session, graphs: Sequence[Any], failure: ConversionFailed | None) -> list[Any]:
        return session.worker().call(_prepared_graphs, graphs, failure, timeout=self.timeout)


def _draw_graphs(seed: int, numbers: range) -> Any:
    from tflite_testing._frameworks.tensorflow.random_graphs.op_table import draw_graph

    return [draw_graph(seed, number) for number in numbers]


def _prepared_graphs(*arguments: Any) -> Any:
    from tflite_testing._frameworks.tensorflow.random_graphs.batches import prepared

    return prepared(*arguments)


def _known_bugs_in_graph(*arguments: Any) -> list[str]:
    from tflite_testing._frameworks.tensorflow.bug_patterns import bugs_in_source

    return bugs_in_source(*arguments)


@dataclass(frozen=True)
class RandomModule(RandomCandidate, ProgramCandidate):
    """A generated PyTorch module."""

    def listing(self) -> Iterator[str]:
        specs = self.input_specs()
        yield from (f"{name} = {spec.describe()}" for name, spec in specs.items())
        names = dict(zip(self.inputs, specs, strict=True))
        names |= {key: f"constant{list(value.shape)}" for key, value in self.values.items()}
        for number, node in enumerate(self.nodes):
            (key,) = node.results
            names[key] = f"y{self.outputs.index(key)}" if key in self.outputs else f"t{number}"
            yield f"{names[key]} = {node.definition[0].format(*map(names.get, node.inputs))}"


@dataclass(frozen=True)
class TorchModules(Generator):
    """Small PyTorch modules, which `python` runs and converts."""

    python: Path
    name, title, converter, timeout = "torch", "PyTorch", PyTorch.tools.converter, 600

    def draw(self, session: Session, seed: int, numbers: range) -> list[Any]:
        return [self._module(*drawn) for drawn in self._call(session, "draw", seed, numbers)]

    def source(self, graph: Any, prepared: PreparedGraph, folder: Path) -> OpenSource:
        return _UnsavedModule(graph, folder / "module.pt2")

    def signature(self, graph: RandomCandidate, answers: Tensors) -> Signature:
        own = super().signature(graph, answers)
        inputs = {
            name: replace(spec, aliases=(f"args_{number}",), adaptation="allowed")
            for number, (name, spec) in enumerate(own.inputs.items())
        }
        outputs = {name: replace(spec, shape=answers[name].shape) for name, spec in own.outputs.items()}
        return Signature(own.key, inputs, outputs)

    def known_bugs(self, session: Session, outcome: FailingCandidate, failure: ObservedFailure) -> list[str]:
        module: Any = outcome.candidate
        return bugs_in(failure, program_nodes(self._call(session, "nodes_of", module.piece(), module.samples())))

    def _prepared(self, session: Session, graphs: Sequence[Any], failure: ConversionFailed | None) -> list[Any]:
        if failure:
            return [PreparedGraph({}, failure) for _ in graphs]
        results = self._call(session, "prepared", [(graph.piece(), graph.samples()) for graph in graphs])
        return [
            result and PreparedGraph(dict(zip(graph.calls, map(_renamed, result[0]), strict=False)), result[1])
            for graph, result in zip(graphs, results, strict=True)
        ]

    def _module(self, piece: Piece, inputs: dict[str, Any]) -> RandomModule:
        samples = range(len(inputs[piece.inputs["x0"]]))
        return RandomModule(
            calls=tuple(Call(DEFAULT_SIGNATURE, sample=number) for number in samples),
            inputs=inputs,
            synthetic=frozenset([*inputs, *piece.constants]),
            nodes=piece.ops,
            values=piece.constants,
            outputs=tuple(piece.outputs.values()),
            open_axes={},
            varying=piece.varying,
            editor=piece.editor,
            header=piece.header,
            tools=PyTorch.tools,
            python=self.python,
            call_in=call_in,
        ).pruned()

    def _call(self, session: Session, function: str, *arguments: Any) -> Any:
        module = "tflite_testing._frameworks.torch.random_modules"
        return session.worker().call(
            call_in, self.python, call_by_name, module, function, *arguments, timeout=self.timeout
        )


def _renamed(outputs: Tensors) -> Tensors:
    """Gives a piece's outputs the names that they have in a .pt2 file."""
    return {f"output_{number}": value for number, value in enumerate(outputs.values())}


class _UnsavedModule(OpenSource):
    """A module as a source that is exported only if it is used. A float model that passes never needs its source."""

    def __init__(self, module: RandomModule, path: Path) -> None:
        self.options, self.framework = SourceOptions(path, framework_python=module.python), PyTorch()
        self.loaded, self.stages = (
            WorkerObject(_saved_and_loaded, (module, self.options)),
            WorkerObject(FloatModelCache),
        )


def _saved_and_loaded(module: RandomModule, options: SourceOptions) -> Source:
    if call_in(module.python, write_piece, module.piece(), module.samples(), options.model) is None:
        raise RequestError("PyTorch cannot save the module.")
    return PyTorch().load(options)
