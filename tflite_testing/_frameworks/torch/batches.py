"""Converts many small functions at once, each to a model of its own. This runs in the framework's Python.

Most of a small conversion is the fixed cost of tracing it several times. So the functions are traced as one module, by
the ordinary `litert_torch.convert`, which is stopped before it lowers the graph. Each function's part of that graph is
then lowered and converted alone, so an error belongs to one function. The converter's C++ passes run in a forked
child, where a crash or a hang costs neither the other functions nor this process's imports.

This depends on private names of PyTorch, JAX and litert-torch. A test checks that the models equal those of single
conversions.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import pkgutil
import re
import signal
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import ConversionFailed, Crash, InputsRejected, RequestError, describe_exit
from tflite_testing._frameworks.torch import effects

_PASSES_SECONDS = 60  # They normally take milliseconds.
# Each conversion calls these again and again, for the same results.
_CACHED_FUNCTIONS = (
    "torch.export.exported_program._collect_all_valid_cia_ops",
    "torch.export.decomp_utils._collect_all_valid_cia_ops",
    "jax._src.interpreters.mlir.make_ir_context",
    "litert_torch.backend.jax_bridge._wrap._stablehlo_to_vhlo",
)

Converted = bytes | ConversionFailed | InputsRejected
"""A model, the converter's error, or the reason why `torch.export` rejects the function."""


@dataclass(frozen=True)
class Function:
    """A function of `inputs` that returns `output_count` tensors. Any other tensor that it reads is a constant."""

    call: Callable[..., Sequence[torch.Tensor]]
    inputs: tuple[torch.Tensor, ...]
    output_count: int


def as_module(functions: Sequence[Function]) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """Returns a module that calls each function on its share of the inputs, and an example of those inputs."""

    class Model(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            given = iter(inputs)
            return tuple(output for each in functions for output in each.call(*[next(given) for _ in each.inputs]))

    Model.__module__, Model.__qualname__ = "model", "Model"  # Tensors are named after the class.
    return Model().eval(), tuple(tensor.clone() for function in functions for tensor in function.inputs)


@functools.cache
def prepare_process() -> None:
    """Imports the converter and silences it, and keeps the garbage collector from scanning the imports again."""
    os.environ.update(LITERT_TORCH_SHOW_PROGRESS="n", TF_CPP_MIN_LOG_LEVEL="2")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    import litert_torch  # noqa: F401

    gc.freeze()
    gc.set_threshold(100_000)


def convert_each(functions: Sequence[Function]) -> list[Converted]:
    """Returns the outcome of converting each function. A model has the inputs args_0... and outputs output_0..."""
    prepare_process()
    with contextlib.ExitStack() as stack:
        for name, replacement in _shortcuts().items():
            stack.enter_context(mock.patch(name, replacement))
        lowered = [_lowered(part) if isinstance(part, ExportedProgram) else part for part in _traced(functions)]
    models = _finished([job for job in lowered if callable(job)])
    return [next(models) if callable(job) else job for job in lowered]


@functools.cache
def _shortcuts() -> dict[str, Any]:
    """Returns faster equivalents of things in the converter's packages, by name."""
    try:
        cached = {name: functools.lru_cache(4096)(pkgutil.resolve_name(name)) for name in _CACHED_FUNCTIONS}
    except (ImportError, AttributeError) as error:
        raise RequestError(
            f"Converting in batches needs other releases of PyTorch and litert-torch ({error}). Use the pinned ones."
        ) from None
    return cached | {
        "torch._ops.Callable": typing.Callable,  # It is subscripted for each op, and only this one caches that.
        "torch.fx._lazy_graph_module._use_lazy_graph_module_flag": True,
        "torch.fx.config.do_not_emit_stack_traces": True,
    }


class _Traced(BaseException):
    """Stops a conversion, and carries the program that it was about to lower."""


def _traced(functions: Sequence[Function]) -> list[Any]:
    """Returns each function as a program that is ready to be lowered, or as the error that prevents that."""
    import litert_torch

    def stop(program: ExportedProgram) -> None:
        raise _Traced(program)

    if not functions:
        return []
    try:
        with mock.patch("litert_torch.backend.inline_consts.inline_consts", stop):
            litert_torch.convert(*as_module(functions))
    except _Traced as traced:
        return list(_parts(traced.args[0], functions))
    except Exception as error:
        if len(functions) == 1:
            return [_export_error(functions[0]) or _failure(error)]
    else:
        raise AssertionError("litert-torch lowered the program without inlining its constants")
    return [_traced([function])[0] for function in functions]


def _export_error(function: Function) -> InputsRejected | None:
    try:
        torch.export.export(*as_module([function]))
    except Exception as error:
        return InputsRejected(_failure(error).said)
    return None


def _parts(whole: ExportedProgram, functions: Sequence[Function]) -> Iterator[ExportedProgram]:
    """Splits the program of all the functions into one for each."""
    nodes, signature = list(whole.graph.nodes), whole.graph_signature
    order = {node: index for index, node in enumerate(nodes)}
    specs = dict(zip(nodes, signature.input_specs, strict=False))
    fed = (node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT)
    results = zip(signature.output_specs, nodes[-1].args[0], strict=True)
    returned = (node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT)
    for function in functions:
        inputs, outputs = [next(fed) for _ in function.inputs], [next(returned) for _ in range(function.output_count)]
        reached = list(inputs)
        for node in reached:  # The list grows. An assertion, which no output needs, must be converted too.
            reached += [user for user in node.users if user.op != "output" and user not in reached]
        graph, copies, input_specs = fx.Graph(), dict[fx.Node, fx.Node](), []
        for number, node in enumerate(sorted(effects.ancestors([*reached, *outputs]), key=order.__getitem__)):
            arguments = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            name = f"node_{number}"  # The same in any batch.
            copies[node] = graph.create_node(node.op, name if node in specs else node.target, *arguments, name=name)
            copies[node].meta = dict(node.meta)
            if node in specs:
                input_specs.append(replace(specs[node], arg=TensorArgument(name)))
        graph.output(tuple(copies[node] for node in outputs))
        output_specs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(copies[node].name), None) for node in outputs]
        trees = pytree.tree_structure((function.inputs, {})), pytree.tree_structure(tuple(outputs))
        yield _Part(
            whole.graph_module,
            graph,
            ExportGraphSignature(input_specs, output_specs),
            whole.state_dict,
            {},
            [ModuleCallEntry("", ModuleCallSignature([], [], *trees))],
            (function.inputs, {}),
            whole.constants,
        )


class _Part(ExportedProgram):
    def validate(self) -> None:
        """Skips the checks, which the whole program has passed."""


def _lowered(program: ExportedProgram) -> Callable[[], bytes] | ConversionFailed:
    """Lowers a traced program to MLIR, and returns the function that finishes its conversion."""
    from litert_torch._convert import litert_converter, signature

    names = signature.Signature("serving_default", program.graph_module, program.example_inputs[0], {}, None)
    try:
        with (
            mock.patch("litert_torch.fx_infra.safe_run_decompositions", lambda program, *_, **__: program),
            mock.patch("litert_torch.fx_infra.decomp.pre_lower_decomp", dict),
            mock.patch("litert_torch.backend.export._convert_i64_to_i32", lambda _: None),
            mock.patch.object(litert_converter.converter_api_ext, "run_convert_to_tfl_passes", _Postponed()) as passes,
        ):
            exporter = litert_converter.exported_programs_to_flatbuffer([program], [names])
    except Exception as error:
        return _failure(error)
    context = passes.arguments[0].context
    context.enable_multithreading(False)  # A forked child would wait for threads that it does not have.

    def finish() -> bytes:
        with context:
            litert_converter.converter_api_ext.run_convert_to_tfl_passes(*passes.arguments)
        return bytes(exporter.to_bytes())

    return finish


class _Postponed:
    """Stands in for a function, and keeps the arguments of its call."""

    def __call__(self, *arguments: Any) -> None:
        self.arguments = arguments


def _finished(jobs: list[Callable[[], bytes]]) -> Iterator[bytes | ConversionFailed]:
    """Runs the jobs in a forked child, and in a new one after each crash or hang."""
    done = 0
    while done < len(jobs):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        if not (child := os.fork()):
            _run_jobs(jobs[done:], sender)
        sender.close()
        results, is_hang = [], False
        with receiver, contextlib.suppress(EOFError):
            while not (is_hang := not receiver.poll(_PASSES_SECONDS)):
                results.append(receiver.recv())
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if done + len(results) < len(jobs):
            crash = Crash(f"gave no answer in {_PASSES_SECONDS} seconds") if is_hang else describe_exit(status)
            if not isinstance(crash, Crash):  # It was killed from outside.
                raise crash
            results.append(ConversionFailed(f"The converter {crash}.", crashed=True, said=crash.said))
        done += len(results)
        yield from results


def _run_jobs(jobs: list[Callable[[], bytes]], sender: Connection) -> None:
    try:
        for job in jobs:
            try:
                sender.send(job())
            except Exception as error:
                sender.send(_failure(error))
    finally:
        os._exit(0)


def _failure(error: Exception) -> ConversionFailed:
    """Shortens an error to its first lines, without the names of nodes, which depend on the rest of the batch."""
    text = f"{type(error).__name__}: {error}".partition("While executing ")[0]
    said = first_errors(re.sub(r'(?<=error: )(loc|"model\.Model;")\(.*?\): ', "", text))
    return ConversionFailed(f"litert-torch failed: {said}", said=said)
