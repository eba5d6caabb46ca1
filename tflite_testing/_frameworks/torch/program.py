"""Loads a .pt2 file, runs it, and converts it with litert-torch. This runs in the framework's Python."""

import contextlib
import copy
import functools
import importlib
import importlib.metadata
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from tflite_testing._core import user_code
from tflite_testing._core.converter_log import SCRATCH_PREFIX, first_errors
from tflite_testing._core.errors import ConversionFailed, InputsRejected, RequestError
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._frameworks.external.piece import Piece
from tflite_testing._frameworks.external.program import Description, Program, Steps
from tflite_testing._frameworks.external.saved_node import SavedNode
from tflite_testing._frameworks.torch import effects, unrounded
from tflite_testing._frameworks.torch.archive import EXPORT, PLAIN_TEXT, ProgramArchive
from tflite_testing._frameworks.torch.interface import Interface, to_array, to_tensor
from tflite_testing._frameworks.torch.pieces import whole_piece
from tflite_testing._frameworks.torch.saved_nodes import saved_nodes, thresholds
from tflite_testing._frameworks.torch.steps import REFERENCE_OPS, StepRunner, origin_of_trace
from tflite_testing._options.table import SourceOptions

_OWN_NAMESPACES = {"aten", "higher_order", "prims"}
# The modules that define the ops of other namespaces.
OP_MODULES = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao.quantization",
    "torchvision": "torchvision",
    "litert_torch": "litert_torch",
    "ai_edge_torch": "litert_torch",
}


def load(options: SourceOptions) -> "TorchProgram":
    """Loads the .pt2 file of the options. Raises RequestError if PyTorch cannot."""
    assert isinstance(options.model, Path)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # PyTorch's warnings have times and paths, and litert-torch's are false here.
    torch.set_num_threads(1)  # Sums then have the same order on every machine.
    archive = ProgramArchive(options.model, options.allow_unsafe_torch)
    if others := archive.op_namespaces() - _OWN_NAMESPACES:
        for module in filter(None, map(OP_MODULES.get, sorted(others))):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        if others - OP_MODULES.keys():
            user_code.import_py_srcs(options.py_srcs)
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "0" if options.allow_unsafe_torch else "1"
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as scratch:
        try:
            return TorchProgram(_load_copy(archive, Path(scratch, "model.pt2"), options.allow_unsafe_torch))
        except RequestError:
            raise
        except Exception as error:  # PyTorch raises many exception types.
            raise RequestError(_why_not_loaded(options.model, archive, error)) from None


def _load_copy(archive: ProgramArchive, path: Path, allows_code: bool) -> torch.export.ExportedProgram:
    """Loads the archive, without its example inputs if those are more than tensors in plain containers."""

    def is_plain(example: Any) -> bool:
        with contextlib.suppress(Exception):
            leaves, _ = pytree.tree_flatten_with_path(torch.load(example, weights_only=not allows_code))
            keys = (str(getattr(step, "key", "")) for path, _ in leaves for step in path)
            return all(map(PLAIN_TEXT.fullmatch, keys))  # PyTorch pastes them into its guards.
        return False

    archive.write_copy(path, keeps_example=is_plain)
    return torch.export.load(path)


def _why_not_loaded(path: Path, archive: ProgramArchive, error: Exception) -> str:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    own, said = torch.__version__.partition("+")[0], first_errors(str(error.__context__ or error))
    if release(archive.torch_version) > release(own) or "version" in said.lower():
        return (
            f"PyTorch {own} cannot load {path}, which PyTorch {archive.torch_version} saved: {said}\n"
            "Give the Python of that PyTorch as --framework_python (environment in a BUILD file), with litert-torch "
            f"installed. Or export the model again with PyTorch {own}:\n  {EXPORT}"
        )
    if unknown := sorted(archive.op_namespaces() - _OWN_NAMESPACES):
        return (
            f"PyTorch cannot load {path}, which has ops of {', '.join(unknown)}: {said}\n"
            "Give the file that defines them as py_srcs, or a Python that has their package as --framework_python."
        )
    if "set_grad_enabled" in said:
        return (
            f"PyTorch {own} cannot load {path}, which has a torch.no_grad() block that only updates a buffer: {said}\n"
            f"Export the whole model without gradients:\n  with torch.no_grad():\n      {EXPORT}"
        )
    return f"PyTorch {own} cannot load {path}: {said}\nExport it again, with the model on the CPU:\n  {EXPORT}"


class TorchProgram(Program):
    """An exported program, as a module that takes and returns only tensors."""

    def __init__(self, exported: torch.export.ExportedProgram, folds_weights: bool = False) -> None:
        self._folds_weights = folds_weights
        self.exported, self.interface = exported, Interface(exported)
        self._module = self.interface.flat_module(exported.module())
        for node in self._module.graph.nodes:
            node.target = REFERENCE_OPS.get(node.target, node.target)
        self._module.recompile()
        self._tensors = {**exported.state_dict, **exported.constants}
        effects.require_eval_mode(exported)
        self._first_state: dict[str, torch.Tensor] = {}
        updated = effects.updated_tensors(exported, lambda: self._step_runner.functional)
        self._first_state = {name: self._tensors[name].detach().clone() for name in updated}
        self.reset()

    def describe(self) -> Description:
        interface, outputs = self.interface, self.interface.output_nodes(self.exported)
        has_state = bool(self._first_state and self._step_runner.steps.state)
        traits = effects.traits(self.exported, outputs, has_state, self._step_runner.carried if has_state else ())
        random_nodes = effects.random_nodes(self.exported, outputs)
        versions = {"torch": str(torch.__version__)}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["litert-torch"] = importlib.metadata.version("litert-torch")
        return Description(interface.signature, versions, traits, interface.example(), interface.shapes(), random_nodes)

    def run(self, inputs: Tensors) -> Tensors:
        try:
            with torch.no_grad():
                outputs = self._module(*(to_tensor(inputs[name]) for name in self.interface.signature.inputs))
        except Exception as error:
            raise InputsRejected(first_errors(f"{type(error).__name__}: {error}")) from None
        return dict(zip(self.interface.signature.outputs, map(to_array, outputs.values()), strict=True))

    def reset(self) -> None:
        torch.manual_seed(0)
        with torch.no_grad():
            for name, first in self._first_state.items():
                self._tensors[name].copy_(first)

    def convert(self, wanted: Signature, channels_last: Collection[str] | None) -> bytes:
        assert channels_last is not None
        os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"
        import litert_torch

        module = self.interface.flat_module(self.exported.module(), wanted, channels_last)
        # litert-torch overwrites the infinities in the tensors that it is given, which are also the reference's.
        floats = (tensor for tensor in self._tensors.values() if torch.is_tensor(tensor) and tensor.is_floating_point())
        if copies := {id(tensor): copy.deepcopy(tensor) for tensor in floats if tensor.isinf().any()}:
            module = _with_tensors(module, copies).eval()
        if self._folds_weights:
            unrounded.fold_weights(module)
        arguments, dynamic = self.interface.arguments(wanted, channels_last)
        # Few ops convert with dynamic sizes. The file then gets the example's, which the result says.
        for sizes in [dynamic, None] if dynamic else [None]:
            try:
                return bytes(litert_torch.convert(module, (), arguments, dynamic_shapes=sizes).model_content())
            except Exception as error:
                failure = error
        raise _conversion_failure(failure)

    def without_rounding(self) -> Program:
        self.reset()
        if (exported := unrounded.with_exact_activations(self.exported)) is None:
            return super().without_rounding()
        return TorchProgram(exported, folds_weights=True)

    def steps(self) -> Steps:
        return self._step_runner.steps

    def run_step(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        return self._step_runner.run(index, operands)

    def saved_nodes(self) -> list[SavedNode]:
        return saved_nodes(self.exported)

    def thresholds(self) -> list[np.ndarray]:
        return list(thresholds(self.saved_nodes()))

    def piece(self) -> Piece:
        return whole_piece(self.exported, self.interface)

    def weights(self) -> Tensors:
        tensors = {name: self._first_state.get(name, tensor) for name, tensor in self._tensors.items()}
        return {name: to_array(tensor) for name, tensor in tensors.items() if type(tensor.data) is torch.Tensor}

    def with_weights(self, weights: Tensors) -> "TorchProgram":
        self.reset()
        other = copy.copy(self)
        replaced = {id(self._tensors[name]): to_tensor(values) for name, values in weights.items()}
        for name, first in self._first_state.items():
            replaced.setdefault(id(self._tensors[name]), first.clone())
        other._module = _with_tensors(self._module, replaced)
        return other

    @functools.cached_property
    def _step_runner(self) -> StepRunner:
        self.reset()
        return StepRunner(self.exported, self.interface)


def _with_tensors(module: fx.GraphModule, replaced: dict[int, torch.Tensor]) -> fx.GraphModule:
    """Returns a module with the same graph, which reads other tensors in place of those with the given ids."""
    attributes = {}
    for node in (node for node in module.graph.nodes if node.op in ("get_attr", "call_module")):
        value = functools.reduce(getattr, node.target.split("."), module)
        attributes[node.target] = replaced.get(id(value), value)
    return fx.GraphModule(attributes, copy.deepcopy(module.graph))


def _conversion_failure(error: Exception) -> ConversionFailed:
    """Shortens an error of litert-torch to its first lines, the op that it was at, and the user's line of code."""
    text = f"{type(error).__name__}: {error}"
    reason, _, place = text.partition("While executing ")
    said = first_errors(reason)
    op, origin = re.search(r"target=(?:torch\.ops\.)?([\w.]+)", place), origin_of_trace(place)
    where = f" at {op[1]}" if op else ""
    where += f" ({origin})" if origin else ""
    advice = "\nExport model.float() instead, with float32 inputs." if "BFloat16" in said else ""
    return ConversionFailed(f"litert-torch failed{where}: {said}{advice}", text, said=said)
