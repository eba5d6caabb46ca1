"""Presents a program in another Python as a Source."""

import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Collection, Iterable
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tflite_testing._core.binding import Link, bind
from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed, Crash, RequestError
from tflite_testing._core.names import find
from tflite_testing._core.runner import Perturbation, Run, SpecialValues, Traits
from tflite_testing._core.tensors import Signature, Tensors, TensorSpec, numpy_dtype
from tflite_testing._frameworks import selection
from tflite_testing._frameworks.external import program as remote
from tflite_testing._frameworks.external.graph import ExternalGraph
from tflite_testing._frameworks.external.layers import OpSources, trace_ops
from tflite_testing._frameworks.external.program import Description, Program, Shapes, Steps, Toolchain
from tflite_testing._frameworks.protocol import Graph, Node, NoGraph, Source
from tflite_testing._inputs.calibration import calibration_samples
from tflite_testing._inputs.learning import learned_guesses
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._tflite.dataflow import Dataflow
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

if TYPE_CHECKING:
    from tflite_testing._known_bugs.known_bug import ObservedFailure


class ExternalSource(Source):
    """A source whose program lives in a worker of its own, in the framework's Python."""

    def __init__(
        self, tools: Toolchain, python: Path, options: SourceOptions, program: WorkerObject[Program] | None = None
    ) -> None:
        self.title, self._tools, self._python, self._options = tools.title, tools, python, options
        self._worker = _worker_of(python, os.getpid())
        self.program = program or WorkerObject(remote.open_program, (tools.opener, options))
        self._require_modules(tools.modules[:-1])
        try:
            self._description: Description = self.call(methodcaller("describe"))
        except Crash as crash:
            raise RequestError(f"{self.title} {crash} while loading {options.name}. Export the model again.") from None
        self._signature = _tested_signature(self._description.signature, options)
        self._converted: dict[frozenset[str] | None, bytes] = {}
        self._op_sources: tuple[Flatbuffer, OpSources] | None = None
        self._needs_reset = False

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(program, *arguments)`, computed in the framework's Python."""
        try:
            return self._worker.call(function, self.program, *arguments)
        finally:
            sys.stderr.write(self._worker.log())  # The converter's log is that of the worker that this source is in.

    def signatures(self) -> dict[str, Signature]:
        return {self._signature.key: self._signature}

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self._run(self.program, inputs)

    def reset(self) -> None:
        if self._needs_reset:
            self.call(methodcaller("reset"))
        self._needs_reset = False

    def traits(self, key: str) -> Traits:
        return self._description.traits

    def versions(self) -> dict[str, str]:
        return self._description.versions

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        return {name: ops for name, ops in self._description.random_nodes.items() if name in self._signature.outputs}

    def example(self, key: str) -> Tensors | None:
        example = self._description.example
        return example and _with_types(example, self._signature.inputs)

    def valid_shapes(self, key: str) -> Iterable[Shapes]:
        return self._description.shapes

    def special_values(self, key: str) -> SpecialValues:
        return SpecialValues(self.call(remote.thresholds))

    def weights_with_rows(self, rows: int, row_shape: tuple[int, ...]) -> Iterable[np.ndarray]:
        return self.call(remote.weights_with_rows, rows, row_shape)

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        weights = {name: perturb(values) for name, values in self.call(remote.float_weights).items()}
        other = WorkerObject(remote.with_weights, (self.program, weights))
        return lambda key, inputs: self._run(other, inputs)

    def without_rounding(self) -> "ExternalSource | None":
        return self._unrounded if self._description.traits.rounds else self

    def convert(self, options: ConversionOptions) -> bytes:
        if options.for_audit and self._description.traits.rounds and self._unrounded:
            return self._unrounded.convert(options)
        stated = frozenset(spec.name for spec in _specs(self._signature) if spec.adaptation == "channels last")
        wanted = stated if options.channels_last is None else frozenset(options.channels_last)
        if not stated and not self._tools.keeps_layouts:  # The converter's own choice is the likeliest to be wanted.
            model = self._converted_with(None)
            link = self._link(Flatbuffer.read(model))
            if options.channels_last is None or link is None or link.channels_last == wanted:
                return model
        return self._converted_with(wanted)

    def _converted_with(self, channels_last: frozenset[str] | None) -> bytes:
        if channels_last not in self._converted:
            self._require_modules(self._tools.modules[-1:])
            self.reset()
            model = self.call(methodcaller("convert", self._signature, channels_last))
            link = self._link(Flatbuffer.read(model))
            if link and channels_last is not None and (moved := link.channels_last - channels_last):
                raise ConversionFailed(f"The converter moved the channels of {', '.join(sorted(moved))} unasked.")
            self._converted = {key: old for key, old in self._converted.items() if key is None} | {channels_last: model}
        return self._converted[channels_last]

    def graph_of(self, key: str) -> Graph:
        return ExternalGraph(self.title, self._steps, self._run_step, self._description.signature)

    def fused_layers(self, model: Flatbuffer) -> FusedLayers:
        return {op: _types_by_layer(nodes) for op, nodes in self._traced(model).items()}

    def origins(self, model: Flatbuffer) -> dict[Op, str]:
        return {op: nodes[0].origin for op, nodes in self._traced(model).items()}

    def known_bugs(
        self,
        failure: "ObservedFailure",
        model: Flatbuffer | None = None,
        ops: Collection[Op] = (),
        layers: Collection[str] = (),
    ) -> list[str]:
        from tflite_testing._frameworks.external.bug_patterns import known_bugs_near, program_nodes

        traced = self._traced(model) if model and ops else {}
        return known_bugs_near(program_nodes(self.call(methodcaller("saved_nodes"))), failure, ops, layers, traced)

    def extract(self, key: str, calls: tuple[Call, ...], samples: list[Tensors], outputs: Collection[str]) -> Any:
        from tflite_testing._frameworks.external.candidate import program_candidate

        self.reset()
        piece, own = self.call(methodcaller("piece")), self._description.signature
        return program_candidate(piece, self._tools, self._python, call_in, own, calls, samples, outputs)

    def _run(self, program: WorkerObject[Program], inputs: Tensors) -> Tensors:
        traits, own = self._description.traits, self._description.signature
        self._needs_reset |= traits.stateful or bool(traits.random_ops)
        outputs = self._worker.call(remote.run, program, _with_types(inputs, own.inputs))
        return _with_types(outputs, self._signature.outputs)

    @functools.cached_property
    def _unrounded(self) -> "ExternalSource | None":
        program = WorkerObject(remote.without_rounding, (self.program,))
        with contextlib.suppress(RequestError):
            return ExternalSource(self._tools, self._python, self._options, program)
        return None

    @functools.cached_property
    def _steps(self) -> Steps:
        try:
            return self.call(methodcaller("steps"))
        except RequestError as reason:
            raise NoGraph(str(reason)) from None

    def _run_step(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        return self._worker.call(remote.run_step, self.program, index, operands)

    def _link(self, model: Flatbuffer) -> Link | None:
        binding = bind(self.signatures(), model.signatures(), all_outputs=False)
        return binding.links[self._signature.key] if binding.runnable else None

    def _traced(self, model: Flatbuffer) -> OpSources:
        """Returns the nodes that each op of a converted model computes, as far as they can be found."""
        if self._op_sources is None or not model.has_bytes_of(self._op_sources[0].content):
            self._op_sources = model, self._trace(model)
        return self._op_sources[1]

    def _trace(self, model: Flatbuffer) -> OpSources:
        """Pairs values on a fresh conversion where there is one, since those of `model` may be rounded or wrong."""
        if (link := self._link(model)) is None:
            return {}
        if self._description.traits.rounds and self._unrounded:
            return self._unrounded._trace(model)  # noqa: SLF001
        try:
            fresh = Flatbuffer.read(self.convert(ConversionOptions(channels_last=tuple(link.channels_last))))
        except (ConversionFailed, RequestError, Crash):
            fresh = model
        fresh_link = self._link(fresh) or link
        names = {name: spec.name for name, spec in fresh_link.inputs.items()}
        learned = learned_guesses(Dataflow(fresh), fresh_link.model_key, names)
        sample = next(calibration_samples(fresh_link.reference, InputOptions(), runner=self, learned=learned))
        return trace_ops((model, link), (fresh, fresh_link), self.graph_of(link.reference.key), sample)

    def _require_modules(self, modules: tuple[str, ...]) -> None:
        require_modules(self._tools, self._python, self._worker, modules)


def require_modules(tools: Toolchain, python: Path, worker: Worker, modules: tuple[str, ...]) -> None:
    """Raises RequestError unless `python`, in which `worker` runs, has the modules."""
    try:
        missing = worker.call(remote.missing_modules, modules)
    except Crash:
        last_line = worker.log().strip().rpartition("\n")[2]
        raise RequestError(
            f"{python} cannot run a {tools.title} model: {last_line or 'it ended at once'}. "
            f"Give --framework_python a Python 3.10 or later that has {tools.requirements}."
        ) from None
    if missing:
        raise RequestError(
            f"The Python that runs {tools.title} lacks {', '.join(missing)}. "
            f"Run: {python} -m pip install {tools.requirements}"
        )


@functools.cache
def _worker_of(python: Path, process: int) -> Worker:
    """Returns the worker in a framework's Python. The sources of one process share it, as its imports take seconds."""
    worker = Worker(python=python)
    multiprocessing.util.Finalize(None, worker.close, exitpriority=0)
    return worker


def call_in(python: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in the worker that the sources of this process have in a framework's Python."""
    return _worker_of(python, os.getpid()).call(function, *arguments)


def _tested_signature(own: Signature, options: SourceOptions) -> Signature:
    """Returns a model's signature as the user narrowed it, with what the converter may change marked.

    No converter keeps float64, so that counts as float32, and gets its tolerance. The model's only signature takes the
    key that the user names, which picks it among those of a TFLite file.
    """
    if len(options.signatures) > 1:
        raise RequestError("signatures: this kind of source has one signature. Name one, and test each on its own.")
    own = dataclasses.replace(own, key=next(iter(options.signatures), own.key))
    signature = selection.narrow({own.key: own}, options)[own.key]
    channels_last = {spec.name for name in options.channels_last for spec in _named(name, signature)}
    orders = selection.ordered_inputs(own, options), list(signature.outputs)
    is_ordered = len(options.input_layer) == len(own.inputs), len(options.output_layer) == len(own.outputs)
    sides = []
    for specs, order, has_order in zip((signature.inputs, signature.outputs), orders, is_ordered, strict=True):
        sides.append(
            {
                name: dataclasses.replace(
                    spec,
                    dtype="float32" if spec.dtype == "float64" else spec.dtype,
                    adaptation="channels last" if name in channels_last else "allowed",
                    position=order.index(name) if has_order else None,
                )
                for name, spec in specs.items()
            }
        )
    return Signature(own.key, *sides)


def _named(name: str, signature: Signature) -> list[TensorSpec]:
    """Returns the inputs and outputs that an entry of channels_last names."""
    both = Signature(signature.key, {f"{index}": spec for index, spec in enumerate(_specs(signature))}, {})
    specs = [spec for _, spec in find(name, [both], "inputs", "channels_last: the model has no input or output")]
    if any(len(spec.shape or ()) < 3 for spec in specs):
        raise RequestError(f"channels_last: {name} is {specs[0].describe()}. Name tensors with at least three axes.")
    return specs


def _types_by_layer(nodes: list[Node]) -> dict[str, str]:
    """Returns the type of each layer's first node."""
    return {name: next(node.op for node in nodes if node.name == name) for name in (node.name for node in nodes)}


def _specs(signature: Signature) -> list[TensorSpec]:
    return [*signature.inputs.values(), *signature.outputs.values()]


def _with_types(tensors: Tensors, specs: dict[str, TensorSpec]) -> Tensors:
    return {name: tensors[name].astype(numpy_dtype(spec.dtype), copy=False) for name, spec in specs.items()}
