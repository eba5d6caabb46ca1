"""The Flex delegate, and the C callbacks that it creates for each interpreter. No exception escapes a callback."""

import copy
import ctypes
import inspect
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from tflite_testing._core.errors import ModelError, Unrunnable
from tflite_testing._devices.host import c_api
from tflite_testing._devices.host.c_api import Subgraph, require_known_abi
from tflite_testing._devices.host.flex.kernel import Kernel, custom_node_def, flex_node_def
from tflite_testing._devices.host.flex.state import Caller, Resources, SubgraphFunctions, Values
from tflite_testing._frameworks.tensorflow.private import eager
from tflite_testing._frameworks.tensorflow.private.native import outside_allow_list

_KERNEL_NAME = ctypes.create_string_buffer(b"HostFlexDelegate")
_TENSORFLOW_DECORATION = re.compile(r"\{\{function_node \S+\}\}|\[\[.*?\]\]|\[Op:.*?\]")


class FlexDelegate:
    """Runs on TensorFlow every Flex node still in the execution plan, and the custom ops that `custom_ops` names.

    One delegate may serve several interpreters. Each gets its own variables, tables and random generators.
    """

    def __init__(self, custom_ops: Iterable[str] = ()) -> None:
        self._custom_ops = frozenset(custom_ops)
        self.activity = Activity()

    def _get_native_delegate_pointer(self) -> int:
        """Returns the address of a new TfLiteDelegate. Each interpreter's constructor calls this once."""
        caller = Caller(inspect.currentframe())
        require_known_abi(caller.interpreter_class)
        callbacks = Callbacks(caller, self._custom_ops, self.activity)
        weakref.finalize(caller.interpreter, callbacks.close).atexit = False
        return callbacks.address

    def take_failure(self) -> ModelError | None:
        """Returns and clears the last failure, whose message the interpreter's own error may have truncated."""
        failure, self.activity.failure = self.activity.failure, None
        return failure

    def notes(self) -> list[str]:
        """Returns sentences on which ops ran on TensorFlow, and which a device's Flex library would lack."""
        host = f"the host's TensorFlow {tf.__version__}"
        notes = []
        if self.activity.ran - self._custom_ops:
            notes.append(f"Flex ops ran on {host}, and not on a device's Flex library.")
        if custom_ops := sorted(self.activity.ran & self._custom_ops):
            notes.append(
                f"{', '.join(custom_ops)} ran on {host}: this checks the conversion, and not a device's kernel."
            )
        # A branch that never ran here may run on a device.
        flex_ops = sorted(self.activity.delegated - self._custom_ops)
        outside = outside_allow_list(flex_ops)
        if outside is None:
            notes.append("The converter's allow-list of Flex ops cannot be read here, so it was not checked.")
        elif outside:
            notes.append(
                "Outside the converter's allow-list, and so missing from a device's standard Flex library: "
                f"{', '.join(outside)}."
            )
        return notes


@dataclass
class Activity:
    """The custom codes that were delegated and that ran, over all interpreters, and any failure not yet reported."""

    delegated: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    failure: ModelError | None = None


@dataclass
class _Node:
    """A delegated node. `code` is its custom code, and `inputs` and `outputs` are tensor indices."""

    subgraph: int
    index: int
    code: str
    options: bytes
    inputs: list[int]
    outputs: list[int]
    kernel: Kernel | None = None


class Callbacks:
    """The delegate's C callbacks and state for one interpreter. In its methods, `number` is a subgraph's index."""

    def __init__(self, caller: Caller, custom_ops: frozenset[str], activity: Activity) -> None:
        self._caller = caller
        self._custom_ops = custom_ops
        self._activity = activity
        self._subgraphs: list[Subgraph] = []
        self._numbers: dict[int, int] = {}  # A subgraph's number, by the address of its context.
        # Nodes outlive LiteRT's kernels, which LiteRT recreates when a resize makes it reapply its delegates.
        self._nodes: dict[tuple[int, int], _Node] = {}
        # A group is the nodes that LiteRT replaces with one kernel. Its number is that kernel's user_data.
        self._groups: dict[tuple[int, ...], int] = {}
        self._group_nodes: dict[int, list[_Node]] = {}
        self._values = Values(self._subgraphs)
        self._resources = Resources()
        self._functions = SubgraphFunctions(caller, self._subgraphs, self._values)
        self._delegate = c_api.new_delegate(self._guarded(self._delegate_nodes))
        # There is no `free` callback, since an interpreter may be destroyed after Python has shut down.
        self._registration = c_api.TfLiteRegistration(
            init=c_api.InitCallback(self._guarded(self._init_group, on_error=0)),
            prepare=c_api.Callback(self._guarded(self._prepare_group)),
            invoke=c_api.Callback(self._guarded(self._invoke_group)),
            builtin_code=c_api.DELEGATE_OP,
            custom_name=ctypes.addressof(_KERNEL_NAME),
            version=1,
        )

    @property
    def address(self) -> int:
        return ctypes.addressof(self._delegate)

    def close(self) -> None:
        """Frees what TensorFlow holds for an interpreter that has been deleted."""
        self._resources.destroy()
        vars(self).clear()  # The callbacks refer to this object, so it would otherwise wait for the cycle collector.

    def _guarded(self, callback: Callable[..., int], on_error: int = c_api.ERROR) -> Callable[..., int]:
        """Wraps a callback so that it gets a subgraph's index, and returns `on_error` instead of raising."""

        def guarded(context: int, *arguments: int) -> int:
            try:
                if context not in self._numbers:
                    self._numbers[context] = len(self._subgraphs)
                    self._subgraphs.append(Subgraph(context))
                return callback(self._numbers[context], *arguments)
            except BaseException as error:  # ctypes would print it, and hand LiteRT an undefined status.
                failure = (
                    error
                    if isinstance(error, ModelError)
                    else ModelError("run", f"The Flex delegate raised {error!r}.")
                )
                self._activity.failure = copy.copy(failure)  # Its traceback would keep the interpreter alive.
                Subgraph(context).report_error(f"{failure}\n")
                return on_error

        return guarded

    def _delegate_nodes(self, number: int, delegate: int) -> int:
        subgraph = self._subgraphs[number]
        delegated = []
        for index in subgraph.execution_plan():
            node, registration = subgraph.node(index)
            if registration.builtin_code != c_api.CUSTOM_OP or not registration.custom_name:
                continue
            code = ctypes.string_at(registration.custom_name).decode(errors="replace")
            if code.startswith("Flex") or code in self._custom_ops:
                size = node.custom_initial_data_size
                options = ctypes.string_at(node.custom_initial_data, size) if node.custom_initial_data else b""
                tensors = c_api.read_int_array(node.inputs), c_api.read_int_array(node.outputs)
                self._nodes.setdefault((number, index), _Node(number, index, code, options, *tensors))
                self._activity.delegated.add(code)
                delegated.append(index)
        if delegated:
            subgraph.replace(delegated, self._registration, delegate)
        return c_api.OK

    def _init_group(self, number: int, params: int, _: int) -> int:
        indices = c_api.read_int_array(c_api.TfLiteDelegateParams.from_address(params).nodes_to_replace)
        group = self._groups.setdefault((number, *indices), len(self._groups) + 1)
        self._group_nodes[group] = [self._nodes[number, index] for index in indices]
        return group

    def _nodes_of(self, group_node: int) -> list[_Node]:
        return self._group_nodes[c_api.TfLiteNode.from_address(group_node).user_data]

    def _prepare_group(self, number: int, group_node: int) -> int:
        for node in self._nodes_of(group_node):
            if node.kernel is None:
                self._run_step(node, self._make_kernel, Unrunnable)
            for index in node.outputs:
                self._subgraphs[number].make_dynamic(index)
        return c_api.OK

    def _invoke_group(self, number: int, group_node: int) -> int:
        for node in self._nodes_of(group_node):
            self._run_step(node, self._run_kernel, ModelError)
        self._values.sweep()
        return c_api.OK

    def _make_kernel(self, node: _Node) -> None:
        if node.code in self._custom_ops:
            inputs, outputs = (
                [self._caller.flatbuffer.tensor(node.subgraph, index) for index in indices]
                for indices in (node.inputs, node.outputs)
            )
            node_def = custom_node_def(node.code, node.options, inputs, outputs)
        else:
            node_def = flex_node_def(node.code, node.options)
        self._resources.isolate(node_def)
        self._functions.bind(node_def)
        node.kernel = Kernel(node_def, len(node.inputs), len(node.outputs))

    def _run_kernel(self, node: _Node) -> None:
        assert node.kernel is not None
        kernel, values = node.kernel, self._values
        inputs = [values.read(node.subgraph, *pair) for pair in zip(node.inputs, kernel.input_types, strict=True)]
        outputs = kernel(inputs)
        for index, value in zip(node.outputs, outputs, strict=True):
            values.write(node.subgraph, index, value)
        self._resources.own((node.subgraph, node.index), kernel.node_def, outputs)
        self._activity.ran.add(node.code)

    def _run_step(self, node: _Node, step: Callable[[_Node], None], error_class: type[ModelError]) -> None:
        """Calls `step(node)` eagerly on the CPU, and turns any exception into an `error_class` that names the node."""
        try:
            with eager.eager_mode(), tf.device("/CPU:0"):
                step(node)
        except Exception as error:
            reason = self._functions.take_failure() or _reason(error)
            message = f"Node {node.index} ({node.code}) of subgraph {node.subgraph} failed: {reason}"
            raise error_class("run", message, said=message) from None


def _reason(error: Exception) -> str:
    if isinstance(error, tf.errors.OpError):
        return " ".join(_TENSORFLOW_DECORATION.sub("", error.message).split())
    return str(error) or type(error).__name__
