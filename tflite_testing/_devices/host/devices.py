"""The devices that run on this machine's CPU: builtin kernels, XNNPACK and external delegate libraries.

With `runtime_python`, the worker runs in another environment, so each device uses that environment's runtime.
"""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tflite_testing._core.errors import ModelError, RequestError, Unrunnable
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.interpreter import (
    COPIED_DIRECTLY,
    LiveInterpreter,
    find_backend,
    missing_builtins_message,
    unresolved_custom_op_message,
    v1_control_flow,
    xnnpack_only_op_message,
)
from tflite_testing._devices.protocol import Device, LoadedModel, RunFacts, runtime_reason
from tflite_testing._frameworks.tensorflow.importing import has_tensorflow, import_tensorflow, require_tensorflow
from tflite_testing._options.conversion import BUILTIN, XNNPACK
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

if TYPE_CHECKING:
    from tflite_testing._devices.host.flex.delegate import FlexDelegate

_LOAD = "load the model"
_UNRESOLVED = re.compile(r"unresolved custom op: (.+?)\.\s*(?:See instructions|Node number|$)", re.MULTILINE)


class HostDevice(Device):
    """A device that uses the TFLite interpreter of the worker's own Python."""

    _resolver = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"

    def runtime(self) -> str:
        return find_backend().name

    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> LoadedModel:
        def settings() -> dict[str, Any]:
            return {
                "experimental_op_resolver_type": getattr(find_backend().module.OpResolverType, self._resolver),
                "experimental_delegates": self._delegates(),
                "experimental_preserve_all_tensors": keep_tensors,
                "num_threads": self.options.num_threads,
            }

        return HostModel(self, model, settings, observed=keep_tensors or self.name != BUILTIN)

    def _delegates(self) -> list[Any]:
        return []


class BuiltinKernels(HostDevice):
    """LiteRT's own kernels, without any delegate."""

    name, title = BUILTIN, "Builtin kernels"
    shows_tensors = True


class Xnnpack(HostDevice):
    """The XNNPACK delegate, which an app gets by default."""

    name, title = XNNPACK, "XNNPACK"
    _resolver = "BUILTIN"  # With this resolver, the runtime applies XNNPACK when it first allocates tensors.


class DelegateLibrary(HostDevice):
    """An external delegate in a shared library. XNNPACK is off, so the remaining ops run on builtin kernels."""

    def __init__(self, library: Path, options: DeviceOptions | None = None) -> None:
        super().__init__(options)
        self.name, self.title = str(library), f"The delegate {library.name}"

    def _delegates(self) -> list[Any]:
        try:
            return [find_backend().module.load_delegate(self.name, self.options.delegate_options)]
        except OSError as error:
            raise RequestError(
                f"Cannot load the delegate {self.name}: {error}. Give none, xnnpack or the path of a shared library."
            ) from None
        except AttributeError:
            raise RequestError(
                f"{self.name} is not an external delegate: it does not export tflite_plugin_create_delegate."
            ) from None
        except ValueError as error:
            reason = str(error).partition("\n")[2].strip() or "it gave no reason"
            raise RequestError(
                f"The delegate {self.name} failed to start: {reason}. Check --delegate_options."
            ) from None


class HostModel(LoadedModel):
    """A model in an interpreter in this process, which turns every error of the runtime into a ModelError.

    `settings` returns the keyword arguments for a new interpreter. `observed` attaches an `Observer`, which is needed
    to count delegated ops.
    """

    def __init__(self, device: Device, model: Flatbuffer, settings: Callable[[], dict], observed: bool) -> None:
        super().__init__(device, model)
        self._settings = settings
        self._backend = find_backend()
        sides = [side for signature in self.signatures.values() for side in (signature.inputs, signature.outputs)]
        dtypes = {spec.dtype for side in sides for spec in side.values()}
        if "bfloat16" in dtypes and not importlib.util.find_spec("ml_dtypes"):
            raise RequestError(
                f"The model has a bfloat16 input or output. Install ml_dtypes alongside {self._backend.name}."
            )
        self._observed = observed or bool(dtypes & COPIED_DIRECTLY)
        self._delegated_counts: set[int] = set()
        self._has_run = False

        custom_codes = {op.code.custom for op in model.all_ops() if op.code.custom}
        if message := v1_control_flow(custom_codes):
            raise Unrunnable("run", message)
        self._flex_ops = set(model.flex_ops())
        wanted = {name.lower() for name in device.options.host_custom_ops}
        self._custom_ops = {code for code in custom_codes - self._flex_ops if code.lower() in wanted}
        self._flex = self._flex_delegate(self._flex_ops | self._custom_ops)
        self.reset()

    def reset(self) -> None:
        """Creates a new interpreter, since resetting variables would leave resources such as tables unchanged."""
        with self._as_model_errors(_LOAD):
            self._interpreter = LiveInterpreter(self.model, self._settings(), self._flex, self._observed)

    def compute(self, key: str, inputs: Tensors) -> Tensors:
        entry = self.model.entries[key]
        with self._as_model_errors("prepare the model"):
            if self._interpreter.allocate(entry, inputs):
                self._delegated_counts.add(len(self._delegated_ops()))
        with self._as_model_errors("run the model"):
            self._interpreter.run(entry, inputs)
        self._has_run = True
        outputs = {}
        for name, spec in self.signatures[key].outputs.items():
            with self._as_model_errors(f"give the output {name}"):
                outputs[name] = self._interpreter.read(entry.subgraph, entry.outputs[name], spec.dtype)
        return outputs

    def tensor(self, subgraph: int, index: int) -> np.ndarray:
        with self._as_model_errors(f"give tensor {index} of subgraph {subgraph}"):
            return self._interpreter.read(subgraph, index, self.model.tensor(subgraph, index).dtype)

    def facts(self) -> RunFacts:
        on_tensorflow = self._flex.activity.ran if self._flex else set()
        # A native Flex delegate is applied before ours, and leaves ours no ops.
        on_native = self._flex_ops - self._flex.activity.delegated if self._flex and self._has_run else set()
        notes = [*self._delegate_notes(), *(self._flex.notes() if self._flex else ())]
        if (threads := self.device.options.num_threads) is not None:
            notes.append(f"It ran with num_threads={threads}.")
        if files := ", ".join(self.model.weight_files):
            notes.append(f"The weights came from {files}. An app needs LiteRT's CompiledModel to load such a model.")
        if keys := ", ".join(self.model.incomplete_signatures()):
            notes.append(
                f"The signature {keys} lacks its inputs or outputs, so the test used those of its subgraph. "
                "An app must address them by tensor index."
            )
        if random_ops := ", ".join(sorted(name for name in self._flex_ops if "Random" in name)):
            notes.append(
                f"The model draws random numbers ({random_ops}). If that is not intended, a layer such as dropout is "
                "left on: call it with training=False."
            )
        if on_native:
            notes.append(f"Flex ops ran on the native Flex delegate of {self._backend.name}.")
        return RunFacts(
            runtime=self._backend.name,
            total_ops=len(self.model.all_ops()),
            delegated_ops=max(self._delegated_counts, default=0),
            flex_ops=tuple(sorted(on_native | {name for name in on_tensorflow if name.startswith("Flex")})),
            host_custom_ops=tuple(sorted(name for name in on_tensorflow if not name.startswith("Flex"))),
            notes=tuple(notes),
        )

    def undelegated_ops(self) -> list[Op]:
        with self._as_model_errors("prepare the model"):
            for entry in self.model.entries.values():
                self._interpreter.allocate(entry, {})
        delegated = self._delegated_ops()
        return [op for op in self.model.all_ops() if op not in delegated]

    def _delegated_ops(self) -> set[Op]:
        return self._interpreter.observer.delegated_ops(self.model) if self._interpreter.observer else set()

    def _delegate_notes(self) -> list[str]:
        # The runtime silently falls back to builtin kernels, so only the counts reveal a fallback.
        counts = self._delegated_counts
        if self.device.name == BUILTIN or not counts:
            return []
        name = self.device.title
        if max(counts) == 0:
            return [f"{name} ran none of the model's ops, so this run does not test it."]
        if len(counts) > 1:
            return [f"{name} ran {max(counts)} ops for some inputs, and only {min(counts)} for others."]
        return []

    def _flex_delegate(self, names: set[str]) -> "FlexDelegate | None":
        """Returns a delegate that runs the named ops on TensorFlow, or None if there are no such ops."""
        if not names:
            return None
        # Another runtime represents the app, so a missing TensorFlow there fails the test. Here it is a usage error.
        if self.device.options.runtime_python and not has_tensorflow():
            raise Unrunnable(
                "run",
                f"{self._backend.name} cannot run {', '.join(sorted(names))}: it has no Flex delegate, and its Python "
                "environment has no TensorFlow to run them on. Add TensorFlow to that environment.",
            )
        require_tensorflow(f"Running {', '.join(sorted(names))}")
        import_tensorflow()
        from tflite_testing._devices.host.flex.delegate import FlexDelegate

        return FlexDelegate(self._custom_ops)

    @contextlib.contextmanager
    def _as_model_errors(self, action: str) -> Iterator[None]:
        """Turns the runtime's exceptions into a ModelError that says which `action` failed."""
        try:
            yield
        except (RuntimeError, ValueError, TypeError) as error:
            raise self._explain(action, str(error)) from None

    def _xnnpack_implements(self, custom_op: str) -> bool:
        """Returns whether XNNPACK takes every use of a custom op in this model."""
        try:
            left = Xnnpack(self.device.options).load(self.model).undelegated_ops()
        except (ModelError, RequestError):
            return False
        return all(op.code.custom != custom_op for op in left)

    def _explain(self, action: str, error: str) -> ModelError:
        if self._flex and (failure := self._flex.take_failure()):
            return failure
        if unresolved := _UNRESOLVED.search(error):
            if self.device.name != XNNPACK and self._xnnpack_implements(unresolved[1]):
                return Unrunnable("run", xnnpack_only_op_message(self._backend, unresolved[1]))
            return Unrunnable("run", unresolved_custom_op_message(self._backend, unresolved[1], self._custom_ops))
        if action == _LOAD and (missing := missing_builtins_message(self._backend, self.model)):
            return Unrunnable("run", missing)
        reason = runtime_reason(error)
        return ModelError("run", f"{self._backend.name} could not {action}: {reason}", reason, action.split()[0])
