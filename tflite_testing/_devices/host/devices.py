"""The devices on this machine's CPU. With `runtime_python`, each is that of another environment's runtime."""

from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._devices.host.backend import find_backend
from tflite_testing._devices.host.model import HostModel
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._options.modes import BUILTIN, XNNPACK
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer


class HostDevice(Device):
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
    name, title = BUILTIN, "Builtin kernels"
    shows_tensors = True


class Xnnpack(HostDevice):
    name, title = XNNPACK, "XNNPACK"
    _resolver = "BUILTIN"  # XNNPACK is its default delegate, which the runtime applies when it first allocates.


class DelegateLibrary(HostDevice):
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
                f"The delegate {self.name} refused to start: {reason}. Check --delegate_options."
            ) from None
