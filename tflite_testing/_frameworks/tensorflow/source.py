"""Runs a TensorFlow graph in a session, without graph optimizations. Every format is loaded as such a graph.

It also finds the random ops behind each output, and builds a perturbed copy of a graph that measures its sensitivity.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tflite_testing._compare.thresholds import PERTURBATION
from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.runner import ExpectedRange, Perturbation, Run, Runner, Traits
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.graph_walk import called_functions, node_name, output_index
from tflite_testing._frameworks.tensorflow.preprocessing import infer_input_range, may_have_preprocessing
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def, with_calls_inlined, with_variables_frozen
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.snapshot import Snapshot, take_snapshot
from tflite_testing._tflite.layer_names import layer_name

_SEED_ARGUMENTS = ("seed", "key", "counter")
_STATE_READERS = ("ReadVariableOp", "RngReadAndSkip", "VariableV2")

# These ops may round away a small change of their inputs, as x + 100 and tanh(10) do, so their outputs are perturbed.
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")
_SATURATING = (
    *("Cos", "Elu", "Erf", "Exp", "LogSoftmax", "Pow", "Rsqrt", "Selu"),
    *("Sigmoid", "Sin", "Softmax", "Softsign", "Sqrt", "Tanh"),
)
# Where one implementation of these gives 0, another gives one of the smallest floats.
_UNDERFLOWING = ("Exp", "Sigmoid", "Softmax")
# Below zero these compute exp(x) - 1, so their absolute error is that of a number near 1, however small the output is.
_EXP_MINUS_ONE = ("Elu", "Selu")
# The names of the constants that a perturbed graph gets.
_MIN_FACTOR, _FACTOR_RANGE, _TINY = (f"rules_tflite/{name}" for name in ("min_factor", "factor_range", "tiny"))


@dataclass(frozen=True)
class Endpoint:
    """A signature, with the graph tensor (such as `x:0`) that each of its input and output names stands for."""

    signature: Signature
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """The nodes to run, in order, to restore variables and fill tables, and the file names to feed them."""

    nodes: tuple[str, ...] = ()
    feeds: dict[str, bytes] = field(default_factory=dict)


class RunnableGraph(Runner):
    """A TensorFlow graph with its signatures, which runs in a session. A subclass loads each format."""

    title = "TensorFlow"
    is_saved_model = False

    def __init__(self, graph_def: Any, endpoints: dict[str, Endpoint], setup: Setup) -> None:
        self.graph_def = graph_def
        self.endpoints = endpoints
        self.setup = setup
        self._session: Any = None
        self._state_changed = False
        self._snapshot: Snapshot | None = None
        self._was_reset = False
        self._traits: dict[str, Traits] = {}

    def signatures(self) -> dict[str, Signature]:
        self.require_known_ops()
        return {key: endpoint.signature for key, endpoint in self.endpoints.items()}

    def traits(self, key: str) -> Traits:
        if key not in self._traits:
            self._traits[key] = graph_walk.traits_of(filter(None, map(find_op_def, self.op_types(key))))
        return self._traits[key]

    def versions(self) -> dict[str, str]:
        return {"tensorflow": tf.__version__}

    def random_nodes(self, key: str) -> dict[str, list[str]]:
        return _random_nodes(self, key)

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self.fetch(key, inputs, self.endpoints[key].outputs)

    def fetch(self, key: str, inputs: Tensors, tensors: dict[str, str], fed: Tensors | None = None) -> Tensors:
        """Runs a sample of the signature `key`, and returns the values of any `tensors` of the graph.

        `tensors` maps each name in the result to a tensor's name. `fed` overrides the values of other tensors. Raises
        InputsRejected if TensorFlow rejects this sample, and RequestError if it would reject every sample.
        """
        session = self.session()
        feeds = {tensor: inputs[name] for name, tensor in self.endpoints[key].inputs.items()} | (fed or {})
        self._state_changed |= self.traits(key).stateful
        try:
            values = session.run(tensors, feeds)
        except ValueError as error:
            raise InputsRejected(str(error)) from None
        except tf.errors.OpError as error:
            cause = describe_error(error)
            if _is_about_the_model(error):
                raise RequestError(f"TensorFlow cannot run the source model: {cause}") from None
            raise InputsRejected(cause) from None
        return {
            name: np.asarray(value, dtype=object if isinstance(value, bytes) else None)
            for name, value in values.items()
        }

    def expected_ranges(self, key: str, sample: Tensors) -> dict[str, ExpectedRange]:
        inputs = {name: tensor for name, tensor in self.endpoints[key].inputs.items() if sample[name].dtype.kind == "f"}
        found = {}
        for name in (name for name in inputs if may_have_preprocessing(self.graph_def, inputs[name])):
            with contextlib.suppress(InputsRejected):
                found[name] = infer_input_range(self.flat, key, name, sample)
        return {name: bounds for name, bounds in found.items() if bounds}

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        """Returns a function that runs the model with perturbed weights and perturbed intermediate results."""
        perturbable, seeds = self._perturbable
        perturbable.reset()
        fed = {name: perturb(np.asarray(value)) for name, value in self._weights.items()}
        # Any random bits make a seed.
        fed |= zip(seeds, perturb(np.full((len(seeds), 2), 0.3, np.float32)).view(np.int32), strict=True)
        return lambda key, inputs: perturbable.fetch(key, inputs, self.endpoints[key].outputs, fed)

    @functools.cached_property
    def _perturbable(self) -> tuple["RunnableGraph", list[str]]:
        """A copy of the graph that perturbs its intermediate results, and the names of the seeds to feed it."""
        graph_def, seeds = _with_perturbed_results(self.flat.graph_def, self._weights)
        return RunnableGraph(graph_def, self.endpoints, self.setup) if seeds else self.flat, seeds

    @functools.cached_property
    def flat(self) -> "RunnableGraph":
        """A cached copy of the model with its function calls inlined."""
        return self.flattened()

    @functools.cached_property
    def _weights(self) -> Tensors:
        """The float32 weights, by tensor name. In a stateful model, variables count as state and are left out."""
        flat, stateful = self.flat, any(self.traits(key).stateful for key in self.endpoints)
        kinds = ("Const",) if stateful else ("Const", "ReadVariableOp", "VariableV2")
        inputs = {tensor for endpoint in self.endpoints.values() for tensor in endpoint.inputs.values()}
        names = {f"{node.name}:0" for key in self.endpoints for node in flat.nodes(key) if node.op in kinds} - inputs
        tensors = [flat.graph.get_tensor_by_name(name) for name in sorted(names)]
        floats = [
            tensor for tensor in tensors if tensor.dtype.base_dtype == tf.float32 and flat.graph.is_feedable(tensor)
        ]
        # An inlined constant may have a control edge from an input, so read its value instead of fetching it.
        constants = {
            tensor.name: tf.make_ndarray(tensor.op.get_attr("value")) for tensor in floats if tensor.op.type == "Const"
        }
        variables = {tensor.name: tensor for tensor in floats if tensor.name not in constants}
        with contextlib.suppress(tf.errors.OpError):
            return constants | flat.session().run(variables)
        return constants

    def reset(self) -> None:
        """Restores the state after loading. Unless all of it is in small variables, that takes a new session."""
        if self._state_changed and self._snapshot:
            self._snapshot.restore(self._session)
        elif self._state_changed:
            self._session.close()
            self._session = None
            if not self._was_reset:
                nodes = {node.name: node for key in self.endpoints for node in self.nodes(key)}
                self._snapshot = take_snapshot(self.session(), self.graph_def, list(nodes.values()))
            self._was_reset = True
        self._state_changed = False

    def nodes(self, key: str) -> list[Any]:
        """Returns the NodeDefs that the signature `key` runs, not counting those inside functions."""
        endpoint = self.endpoints[key]
        fed = set(endpoint.inputs.values())
        return graph_walk.needed_nodes(self.graph_def, endpoint.outputs.values(), fed)

    def op_types(self, key: str) -> set[str]:
        """Returns the op types that the signature `key` runs, including those inside functions."""
        return graph_walk.op_types(self.graph_def, self.nodes(key))

    def unknown_ops(self) -> list[str]:
        """Returns the op types in the model's signatures that the installed TensorFlow does not have."""
        return sorted({op for key in self.endpoints for op in self.op_types(key) if not find_op_def(op)})

    def require_known_ops(self) -> None:
        if unknown := self.unknown_ops():
            raise RequestError(
                f"TensorFlow cannot run the source model, since it has no op {', '.join(unknown)}. "
                "Load the op's library in one of py_srcs, end the graph before it with "
                "output_layer, or compare with expected_outputs or reference_tflite_model."
            )

    @functools.cached_property
    def graph(self) -> Any:
        self.require_known_ops()
        return import_graph(self.graph_def)

    def flattened(self) -> "RunnableGraph":
        """Returns a copy of the model with its own session and its calls inlined, so that any tensor can be fetched.

        A node from a function is named `<call>/<node>`. The copy reads this source's files, so they must outlive it.
        """
        kept = [*self.setup.nodes, *self.setup.feeds]
        for endpoint in self.endpoints.values():
            kept += [*endpoint.inputs.values(), *endpoint.outputs.values()]
        graph_def = self.graph_def
        if graph_def.library.function:
            graph_def = with_calls_inlined(graph_def, map(graph_walk.node_name, kept))
        return RunnableGraph(graph_def, self.endpoints, self.setup)

    def frozen(self, key: str) -> Any:
        """Returns the signature `key` as a GraphDef in which the variables are replaced by constants."""
        flat, endpoint = self.flattened(), self.endpoints[key]
        kept = [graph_walk.node_name(name) for name in [*endpoint.outputs.values(), *endpoint.inputs.values()]]
        return with_variables_frozen(flat.session(), flat.graph_def, kept)

    def graph_to_convert(self, key: str) -> Any:
        """Returns the signature `key` as the frozen GraphDef to give to the GraphDef converter."""
        return self.frozen(key)

    def write_saved_model(self) -> tuple[Path, list[str]]:
        """Writes a SavedModel with the requested outputs and input shapes, and returns its folder and tags."""
        raise NotImplementedError  # Only a subclass with `is_saved_model` has this.

    def session(self) -> Any:
        """Returns the model's session. The first call creates it, restores the variables and fills the tables."""
        if self._session is None:
            session = new_session(self.graph)
            try:
                for node in self.setup.nodes:
                    session.run(node, self.setup.feeds)
            except tf.errors.OpError as error:
                raise RequestError(
                    "TensorFlow cannot load the source model's variables and tables: "
                    f"{describe_error(error)}\nIs one of its files missing or truncated?"
                ) from None
            self._session = session
        return self._session


def config_without_rewrites() -> Any:
    """Returns a session configuration with Grappler and the other graph optimizations turned off.

    Grappler has bugs of its own, which a test would wrongly attribute to the conversion.
    """
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    # An op without a CPU kernel matters only if a signature needs it.
    config.graph_options.place_pruned_graph = True
    return config


def new_session(graph: Any, one_thread: bool = False) -> Any:
    """Creates a CPU session for a graph, with graph optimizations turned off.

    With `one_thread`, sums are added in the same order on every machine.
    """
    config = config_without_rewrites()
    config.device_count["GPU"] = 0
    if one_thread:
        config.intra_op_parallelism_threads, config.inter_op_parallelism_threads = 1, -1
    return tf.compat.v1.Session(graph=graph, config=config)


def import_graph(graph_def: Any) -> Any:
    """Imports a GraphDef into a new tf.Graph, after turning off optimizations in the GraphDef's function calls."""
    _disable_rewrites_in_calls(graph_def)
    graph = tf.Graph()
    try:
        with graph.as_default():
            tf.graph_util.import_graph_def(graph_def, name="")
    except (ValueError, tf.errors.OpError) as error:
        raise RequestError(f"TensorFlow rejects the source model's graph: {describe_error(error)}") from None
    return graph


def describe_error(error: BaseException) -> str:
    """Returns a TensorFlow error's message on one line, without the stack trace that a session adds."""
    native = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    text = re.sub(r"\{\{function_node [^}]*\}\}", "", getattr(native, "message", str(native)))
    text = re.sub(r"\[\[\{\{node ([^}]*)\}\}\]\]", r"(at \1)", text, count=1)
    text = re.sub(r"\[\[.*?\]\]$", "", text, flags=re.MULTILINE)
    return " ".join(text.split())[:600]


def _is_about_the_model(error: Any) -> bool:
    """Says whether a TensorFlow error would occur for any inputs, rather than only for this sample."""
    lacking = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)
    phrases = ("No OpKernel was registered", "You must feed a value")
    return isinstance(error, lacking) or any(phrase in error.message for phrase in phrases)


def _disable_rewrites_in_calls(graph_def: Any) -> None:
    """Turns off graph optimizations in each function call, whose own configuration overrides the session's.

    That includes XLA, unless an op needs it. The converter ignores jit_compile, under which an invalid id is clamped.
    """
    config, nodes = config_without_rewrites().SerializeToString(), list(graph_walk.all_nodes(graph_def))
    if not any(node.op.startswith("Xla") for node in nodes):
        for owner in (*nodes, *graph_def.library.function):
            owner.attr.pop("_XlaMustCompile", None)
    for node in nodes:
        if node.op in graph_walk.CALL_OPS:
            node.attr["config"].s = b""
            node.attr["config_proto"].s = config


def _random_nodes(source: RunnableGraph, key: str) -> dict[str, list[str]]:
    """Returns, for each output of a signature, descriptions of the ops that give it new random numbers in each call."""
    traits = source.traits(key)
    if not traits.random_ops and not (traits.stateful and any(map(_seed_positions, source.op_types(key)))):
        return {}
    graph_def = source.flat.graph_def
    nodes = {node.name: node for node in graph_def.node}

    def is_random(node: Any) -> bool:
        # Keras and tf.random.Generator feed a stateless op from a variable.
        seeds = (node.input[position] for position in _seed_positions(node.op))
        return node.op in traits.random_ops or any(other.op in _STATE_READERS for other in _ancestors(nodes, seeds))

    found = {}
    for name, tensor in source.endpoints[key].outputs.items():
        ancestors = _ancestors(nodes, [tensor])
        inner = (node for function in called_functions(graph_def, ancestors).values() for node in function.node_def)
        random = [*filter(is_random, ancestors), *(node for node in inner if node.op in traits.random_ops)]
        found[name] = [f"{node.op} (layer {layer_name(node.name)})" for node in random]
    return found


def _seed_positions(op: str) -> list[int]:
    """Returns the positions of the inputs that seed a stateless random op, or an empty list for any other op."""
    op_def = find_op_def(op) if op.startswith("Stateless") and not op.startswith("StatelessRandomGet") else None
    arguments = op_def.input_arg if op_def else ()
    return [position for position, argument in enumerate(arguments) if argument.name in _SEED_ARGUMENTS]


def _ancestors(nodes: dict[str, Any], tensors: Iterable[str]) -> list[Any]:
    """Returns the nodes whose values the tensors depend on, in the graph's order. Control inputs do not count."""
    seen, pending = set[str](), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in seen and not tensor.startswith("^"):
            seen.add(tensor)
            node = nodes[node_name(tensor)]
            pending += [node.input[output_index(tensor)]] if node.op == "IdentityN" else node.input
    names = set(map(node_name, seen))
    return [node for node in nodes.values() if node.name in names]


def _with_perturbed_results(graph_def: Any, fed: Collection[str]) -> tuple[Any, list[str]]:
    """Returns a copy of a graph that perturbs the outputs of the ops that could round a small change away.

    Also returns the names of the copy's new seed inputs, each a pair of int32. The caller must feed those, and the
    constants in `fed`, which become placeholders.
    """
    changed, seeds = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions), list[str]()
    has_v1_loop = any(node.op == "Enter" for node in graph_def.node)  # Nothing can be fed into a TensorFlow 1 loop.

    def add(name: str, op: str, *inputs: str, **types: Any) -> str:
        node = changed.node.add(name=name, op=op, input=inputs)
        for attribute, dtype in (types or {"T": tf.float32}).items():
            node.attr[attribute].type = dtype.as_datatype_enum
        return name

    for name, value in ((_MIN_FACTOR, 1 - PERTURBATION), (_FACTOR_RANGE, 2 * PERTURBATION), (_TINY, 2.0**-120)):
        add(name, "Const", dtype=tf.float32)
        changed.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.float32))
    for node in graph_def.node:
        if node.op == "Const" and f"{node.name}:0" in fed:  # A placeholder saves copying the weights.
            add(node.name, "Placeholder", dtype=tf.float32)
            continue
        changed.node.append(node)
        if node.op in (*_SUMS, *_SATURATING) and node.attr["T"].type == tf.float32 and not has_v1_loop:
            # The op is renamed, and the last of the added nodes takes its name, so that its consumers read that.
            scope = f"{node.name}/_"
            exact = changed.node[-1].name = f"{scope}exact"
            seeds.append(add(f"{scope}seed", "Placeholder", dtype=tf.int32) + ":0")
            shape = add(f"{scope}shape", "Shape", exact, T=tf.float32, out_type=tf.int32)
            uniform = add(f"{scope}uniform", "StatelessRandomUniform", shape, seeds[-1], T=tf.int32, Tseed=tf.int32)
            spread = add(f"{scope}spread", "Mul", uniform, _FACTOR_RANGE)
            factor = add(f"{scope}factor", "AddV2", spread, _MIN_FACTOR)
            is_last = node.op not in (*_SUMS, *_UNDERFLOWING, *_EXP_MINUS_ONE)
            scaled = add(node.name if is_last else f"{scope}scaled", "Mul", exact, factor)
            if node.op in _EXP_MINUS_ONE:
                negated = add(f"{scope}negated", "Neg", node.input[0])
                is_negative = add(f"{scope}is_negative", "Relu", add(f"{scope}sign", "Sign", negated))
                add(node.name, "Sub", scaled, add(f"{scope}offset", "Mul", is_negative, spread))
            if node.op in _UNDERFLOWING:
                add(node.name, "AddV2", scaled, add(f"{scope}offset", "Mul", uniform, _TINY))
            if node.op in _SUMS:  # A whole number stays exact, since it may be an index or a mask.
                is_whole = add(f"{scope}is_whole", "Equal", exact, add(f"{scope}whole", "Round", exact))
                add(node.name, "SelectV2", is_whole, exact, scaled)
    return changed, seeds
