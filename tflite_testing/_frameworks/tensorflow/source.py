"""A TensorFlow graph that runs in a session, as it was written. Every format is loaded as one.

Finds the random ops behind each output of a source.

A form of a graph in which some inner results can be moved, to measure what their rounding does to the outputs.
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
from tflite_testing._frameworks.tensorflow.graph_walk import called_functions, node_name
from tflite_testing._frameworks.tensorflow.preprocessing import may_have_front, read_front
from tflite_testing._frameworks.tensorflow.private.graphs import find_op_def, with_calls_inlined, with_variables_frozen
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._tflite.layer_names import layer_name

_SEED_ARGUMENTS = ("seed", "key", "counter")
_STATE_READERS = ("ReadVariableOp", "RngReadAndSkip", "VariableV2")


def random_nodes(source: Any, key: str) -> dict[str, list[str]]:
    """Describes, by output, the ops that draw new random numbers in each call."""
    traits = source.traits(key)
    if not traits.random_ops and not (traits.stateful and any(map(_seed_positions, source.op_types(key)))):
        return {}
    graph_def = source.flat.graph_def
    nodes = {node.name: node for node in graph_def.node}

    def draws(node: Any) -> bool:
        # Keras and tf.random.Generator feed a stateless op from a variable.
        seeds = (node.input[position] for position in _seed_positions(node.op))
        return node.op in traits.random_ops or any(other.op in _STATE_READERS for other in _ancestors(nodes, seeds))

    found = {}
    for name, tensor in source.endpoints[key].outputs.items():
        behind = _ancestors(nodes, [tensor])
        inner = (node for function in called_functions(graph_def, behind).values() for node in function.node_def)
        drawing = [*filter(draws, behind), *(node for node in inner if node.op in traits.random_ops)]
        found[name] = [f"{node.op} (layer {layer_name(node.name)})" for node in drawing]
    return found


def _seed_positions(op: str) -> list[int]:
    """Returns the inputs that seed a stateless random op. Any other op has none."""
    op_def = find_op_def(op) if op.startswith("Stateless") and not op.startswith("StatelessRandomGet") else None
    arguments = op_def.input_arg if op_def else ()
    return [position for position, argument in enumerate(arguments) if argument.name in _SEED_ARGUMENTS]


def _ancestors(nodes: dict[str, Any], tensors: Iterable[str]) -> list[Any]:
    """Returns the nodes whose values reach the tensors, in the graph's order. Control inputs carry no value."""
    seen, pending = set[str](), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in seen and not tensor.startswith("^"):
            seen.add(tensor)
            node = nodes[node_name(tensor)]
            pending += [node.input[int(tensor.partition(":")[2] or 0)]] if node.op == "IdentityN" else node.input
    names = set(map(node_name, seen))
    return [node for node in nodes.values() if node.name in names]


# These may round away a small change of their inputs, as x + 100 and tanh(10) do.
_SUMS = ("Add", "AddV2", "BiasAdd", "Sub")
_FLATTENING = (
    *("Cos", "Elu", "Erf", "Exp", "LogSoftmax", "Pow", "Rsqrt", "Selu"),
    *("Sigmoid", "Sin", "Softmax", "Softsign", "Sqrt", "Tanh"),
)
# Where one kernel gives 0, another gives one of the smallest floats.
_UNDERFLOWING = ("Exp", "Sigmoid", "Softmax")
# Below zero they are exp(x) - 1, so they err as a number near 1 does, however small they are.
_LESS_ONE = ("Elu", "Selu")
_LEAST, _WIDTH, _DUST = (f"rules_tflite/{name}" for name in ("least_factor", "width_of_factors", "dust"))


def with_moving_results(graph_def: Any, fed: Collection[str]) -> tuple[Any, list[str]]:
    """Also gives the seeds of those moves, which are pairs of int32. Feed them, and the tensors in `fed`."""
    changed, seeds = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions), list[str]()
    has_frames = any(node.op == "Enter" for node in graph_def.node)  # Nothing can be fed into a TensorFlow 1 loop.

    def add(name: str, op: str, *inputs: str, **types: Any) -> str:
        node = changed.node.add(name=name, op=op, input=inputs)
        for attribute, dtype in (types or {"T": tf.float32}).items():
            node.attr[attribute].type = dtype.as_datatype_enum
        return name

    for name, value in ((_LEAST, 1 - PERTURBATION), (_WIDTH, 2 * PERTURBATION), (_DUST, 2.0**-120)):
        add(name, "Const", dtype=tf.float32)
        changed.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.float32))
    for node in graph_def.node:
        if node.op == "Const" and f"{node.name}:0" in fed:  # That saves a copy of the weights.
            add(node.name, "Placeholder", dtype=tf.float32)
            continue
        changed.node.append(node)
        if node.op in (*_SUMS, *_FLATTENING) and node.attr["T"].type == tf.float32 and not has_frames:
            own = f"{node.name}/_"
            exact = changed.node[-1].name = f"{own}exact"
            seeds.append(add(f"{own}seed", "Placeholder", dtype=tf.int32) + ":0")
            shape = add(f"{own}shape", "Shape", exact, T=tf.float32, out_type=tf.int32)
            drawn = add(f"{own}drawn", "StatelessRandomUniform", shape, seeds[-1], T=tf.int32, Tseed=tf.int32)
            spread = add(f"{own}spread", "Mul", drawn, _WIDTH)
            is_last = node.op not in (*_SUMS, *_UNDERFLOWING, *_LESS_ONE)
            moved = add(node.name if is_last else f"{own}moved", "Mul", exact, add(f"{own}by", "AddV2", spread, _LEAST))
            if node.op in _LESS_ONE:
                below = add(
                    f"{own}below", "Relu", add(f"{own}sign", "Sign", add(f"{own}negated", "Neg", node.input[0]))
                )
                add(node.name, "Sub", moved, add(f"{own}dust", "Mul", below, spread))
            if node.op in _UNDERFLOWING:
                add(node.name, "AddV2", moved, add(f"{own}dust", "Mul", drawn, _DUST))
            if node.op in _SUMS:  # A whole number may be an index or a mask.
                is_whole = add(f"{own}is_whole", "Equal", exact, add(f"{own}whole", "Round", exact))
                add(node.name, "SelectV2", is_whole, exact, moved)
    return changed, seeds


@dataclass(frozen=True)
class Endpoint:
    """A signature, and the graph's tensor (`x:0`) behind each of its names."""

    signature: Signature
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """The nodes that restore variables and fill tables, in order, and the file names they need."""

    nodes: tuple[str, ...] = ()
    feeds: dict[str, bytes] = field(default_factory=dict)


class RunnableGraph(Runner):
    """A graph with its signatures. The subclasses know the formats."""

    title = "TensorFlow"
    is_saved_model = False

    def __init__(self, graph_def: Any, endpoints: dict[str, Endpoint], setup: Setup) -> None:
        self.graph_def = graph_def
        self.endpoints = endpoints
        self.setup = setup
        self._session: Any = None
        self._changed = False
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
        return random_nodes(self, key)

    def run(self, key: str, inputs: Tensors) -> Tensors:
        return self.fetch(key, inputs, self.endpoints[key].outputs)

    def fetch(self, key: str, inputs: Tensors, tensors: dict[str, str], fed: Tensors | None = None) -> Tensors:
        """The values of any `tensors` of the graph, for a sample of the signature `key`. `fed` replace others."""
        session = self.session()
        feeds = {tensor: inputs[name] for name, tensor in self.endpoints[key].inputs.items()} | (fed or {})
        self._changed |= self.traits(key).stateful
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
        for name in (name for name in inputs if may_have_front(self.graph_def, inputs[name])):
            with contextlib.suppress(InputsRejected):
                found[name] = read_front(self.flat, key, name, sample)
        return {name: bounds for name, bounds in found.items() if bounds}

    def with_perturbed_weights(self, perturb: Perturbation) -> Run:
        """Also perturbs the results of the ops that could round a small change away."""
        movable, seeds = self._movable
        movable.reset()
        fed = {name: perturb(np.asarray(value)) for name, value in self._weights.items()}
        # Any random bits make a seed.
        fed |= zip(seeds, perturb(np.full((len(seeds), 2), 0.3, np.float32)).view(np.int32), strict=True)
        return lambda key, inputs: movable.fetch(key, inputs, self.endpoints[key].outputs, fed)

    @functools.cached_property
    def _movable(self) -> tuple["RunnableGraph", list[str]]:
        graph_def, seeds = with_moving_results(self.flat.graph_def, self._weights)
        return RunnableGraph(graph_def, self.endpoints, self.setup) if seeds else self.flat, seeds

    @functools.cached_property
    def flat(self) -> "RunnableGraph":
        """Returns a cached copy of the model with its function calls inlined."""
        return self.flattened()

    @functools.cached_property
    def _weights(self) -> Tensors:
        """A variable that may be assigned is state, and no weight."""
        flat, stateful = self.flat, any(self.traits(key).stateful for key in self.endpoints)
        kinds = ("Const",) if stateful else ("Const", "ReadVariableOp", "VariableV2")
        inputs = {tensor for endpoint in self.endpoints.values() for tensor in endpoint.inputs.values()}
        names = {f"{node.name}:0" for key in self.endpoints for node in flat.nodes(key) if node.op in kinds} - inputs
        tensors = [flat.graph.get_tensor_by_name(name) for name in sorted(names)]
        floats = [one for one in tensors if one.dtype.base_dtype == tf.float32 and flat.graph.is_feedable(one)]
        # An inlined constant may wait for an input of its function, and then cannot be fetched without one.
        constants = {one.name: tf.make_ndarray(one.op.get_attr("value")) for one in floats if one.op.type == "Const"}
        variables = {one.name: one for one in floats if one.name not in constants}
        with contextlib.suppress(tf.errors.OpError):
            return constants | flat.session().run(variables)
        return constants

    def reset(self) -> None:
        """Returns to the state after loading. Random ops keep theirs in the session, too."""
        if self._changed:
            self._session.close()
            self._session, self._changed = None, False

    def nodes(self, key: str) -> list[Any]:
        """The NodeDefs that a signature runs, less those inside functions."""
        endpoint = self.endpoints[key]
        fed = set(endpoint.inputs.values())
        return graph_walk.needed_nodes(self.graph_def, endpoint.outputs.values(), fed)

    def op_types(self, key: str) -> set[str]:
        return graph_walk.op_types(self.graph_def, self.nodes(key))

    def unknown_ops(self) -> list[str]:
        """The ops of the signatures that this TensorFlow does not have."""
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
        """The same model in a session of its own, with its calls inlined, so that each tensor can be reached.

        A node from a function is named `<call>/<node>`. The result reads this source's files, which must outlive it.
        """
        kept = [*self.setup.nodes, *self.setup.feeds]
        for endpoint in self.endpoints.values():
            kept += [*endpoint.inputs.values(), *endpoint.outputs.values()]
        graph_def = self.graph_def
        if graph_def.library.function:
            graph_def = with_calls_inlined(graph_def, map(graph_walk.node_name, kept))
        return RunnableGraph(graph_def, self.endpoints, self.setup)

    def frozen(self, key: str) -> Any:
        """One signature as a GraphDef, with its variables' values as constants."""
        flat, endpoint = self.flattened(), self.endpoints[key]
        kept = [graph_walk.node_name(name) for name in [*endpoint.outputs.values(), *endpoint.inputs.values()]]
        return with_variables_frozen(flat.session(), flat.graph_def, kept)

    def graph_to_convert(self, key: str) -> Any:
        """Returns the GraphDef for the converter of graphs."""
        return self.frozen(key)

    def write_saved_model(self) -> tuple[Path, list[str]]:
        """Writes a SavedModel with the requested outputs and input shapes, and returns its folder and tags."""
        raise NotImplementedError  # Unless `is_saved_model`.

    def session(self) -> Any:
        """The session, with variables restored and tables filled."""
        if self._session is None:
            session = new_session(self.graph)
            try:
                for node in self.setup.nodes:
                    session.run(node, self.setup.feeds)
            except tf.errors.OpError as error:
                raise RequestError(
                    "TensorFlow cannot load the source model's variables and tables: "
                    f"{describe_error(error)}\nIs one of its files missing or cut short?"
                ) from None
            self._session = session
        return self._session


def config_without_rewrites() -> Any:
    """Grappler's rewrites have faults of their own, which would be blamed on the conversion."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    # An op without a CPU kernel matters only if a signature needs it.
    config.graph_options.place_pruned_graph = True
    return config


def new_session(graph: Any, one_thread: bool = False) -> Any:
    """On one thread, sums are the same on every machine."""
    config = config_without_rewrites()
    config.device_count["GPU"] = 0
    if one_thread:
        config.intra_op_parallelism_threads, config.inter_op_parallelism_threads = 1, -1
    return tf.compat.v1.Session(graph=graph, config=config)


def import_graph(graph_def: Any) -> Any:
    _run_calls_as_written(graph_def)
    graph = tf.Graph()
    try:
        with graph.as_default():
            tf.graph_util.import_graph_def(graph_def, name="")
    except (ValueError, tf.errors.OpError) as error:
        raise RequestError(f"TensorFlow rejects the source model's graph: {describe_error(error)}") from None
    return graph


def describe_error(error: BaseException) -> str:
    """TensorFlow's message in one line, without the stack trace that a session adds."""
    native = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    text = re.sub(r"\{\{function_node [^}]*\}\}", "", getattr(native, "message", str(native)))
    text = re.sub(r"\[\[\{\{node ([^}]*)\}\}\]\]", r"(at \1)", text, count=1)
    text = re.sub(r"\[\[.*?\]\]$", "", text, flags=re.MULTILINE)
    return " ".join(text.split())[:600]


def _is_about_the_model(error: Any) -> bool:
    """Whether other inputs would fail as well."""
    lacking = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)
    phrases = ("No OpKernel was registered", "You must feed a value")
    return isinstance(error, lacking) or any(phrase in error.message for phrase in phrases)


def _run_calls_as_written(graph_def: Any) -> None:
    """A function call carries the configuration it was traced under, which outranks the session's."""
    config = config_without_rewrites().SerializeToString()
    for nodes in [graph_def.node, *(function.node_def for function in graph_def.library.function)]:
        for node in nodes:
            if node.op in graph_walk.CALL_OPS:
                node.attr["config"].s = b""
                node.attr["config_proto"].s = config
