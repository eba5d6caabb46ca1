"""What a place to run a model offers. Model tests, op tests, contracts and diagnosis know nothing more of it."""

import abc
import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tflite_testing._core.errors import ModelError, Unsupported, nearest
from tflite_testing._core.results import UnsupportedOp
from tflite_testing._core.tensors import Tensors
from tflite_testing._options.parsing import parse_release
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

Self = TypeVar("Self", bound="Device")

_EXTERNAL_WEIGHTS = (2, 1, 4)  # The first ai-edge-litert whose CompiledModel reads them.


@dataclass(frozen=True)
class RunFacts:
    """What ran where. Counts are over all subgraphs, and `delegated_ops` are the device's own, never Flex ops.

    `flex_ops` and `host_custom_ops` hold the custom codes that ran. `notes` are whole sentences for the result.
    """

    runtime: str = ""
    total_ops: int = 0
    delegated_ops: int = 0
    flex_ops: tuple[str, ...] = ()
    host_custom_ops: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    arena_bytes: int | None = None


class Device(abc.ABC):
    """A description, which is sent to a worker. Only there may a method that takes a model, or `runtime`, be called."""

    name: str  # In flags and reports.
    title: str  # At the start of a sentence.
    precision: str | None = None  # "float16" if it computes floats in that. Outputs are then judged by its rule.
    shows_tensors = False
    resizes = True
    runs_flex = True
    on_host = True  # Else it has a Python of its own, and is named by --device.
    hardware = ""  # What `for_model` has found there.
    falls_back = False  # It leaves the ops that it refuses to the CPU, so a run in which it takes none shows nothing.
    minds_outputs = False  # An op may go wrong there only because its result was made an output of the model.
    prefers_one_batch = False  # Each shape costs it a compilation.
    macs_per_second: float | None = None  # Roughly, if it is so slow that it takes fewer samples.

    def __init__(self, options: DeviceOptions | None = None) -> None:
        self.options = options or DeviceOptions()

    @property
    def phrase(self) -> str:
        """Its title in the middle of a sentence."""
        return re.sub(r"^(The|Builtin)\b", lambda word: word[0].lower(), self.title)

    @property
    def timeout(self) -> float:
        """The seconds after which its worker counts as hung in a call."""
        return self.options.run_timeout

    def set_up(self) -> None:  # noqa: B027
        """Installs what it needs. In the main process, so that the user sees it."""

    def for_model(self, model: Flatbuffer) -> "Device":
        """The same device, with the hardware and the precision that this model gets. Both hold for its parts too."""
        return self

    def in_float32(self) -> "Device | None":
        """The same kernels at full precision, if they can be had."""
        return None if self.precision else self

    def refusals(self, model: Flatbuffer) -> list[UnsupportedOp]:
        """All the ops that it does not take. Raises ModelError if it fails for another reason."""
        return []

    def hosting(self, custom_ops: Iterable[str]) -> "Device":
        """The same device, with further custom ops left to TensorFlow's kernels."""
        return self.changed(options=replace(self.options, host_custom_ops=(*self.options.host_custom_ops, *custom_ops)))

    def changed(self: Self, **attributes: object) -> Self:
        """Returns a copy with other values for some attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @abc.abstractmethod
    def runtime(self) -> str:
        """The release that runs models, such as "ai-edge-litert 2.4.1"."""

    @abc.abstractmethod
    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "LoadedModel":
        """Raises ModelError if it cannot. Only a device that shows its tensors is asked to keep them."""


class LoadedModel(abc.ABC):
    """Takes an episode as `reset` and its calls, one by one, since a rollout feeds each call from the one before.

    Values have the model's own names and dtypes. A failure to run is a ModelError.
    """

    def __init__(self, device: Device, model: Flatbuffer) -> None:
        self.device, self.model = device, model
        self.signatures = model.signatures()
        if not device.runs_flex and model.flex_ops():
            raise Unsupported(
                "run", f"{device.title} runs no Flex op, and the model has {', '.join(model.flex_ops())}."
            )
        if model.weight_files and not _reads_external_weights(runtime := device.runtime()):
            raise Unsupported(
                "run",
                f"{runtime} cannot read weights from another file, and the model keeps them in "
                f"{', '.join(model.weight_files)}. Convert it with its weights inside.",
            )

    @abc.abstractmethod
    def reset(self) -> None:
        """Returns to the state after loading."""

    @abc.abstractmethod
    def compute(self, key: str, inputs: Tensors) -> Tensors:
        """One call, which `invoke` has checked."""

    def invoke(self, key: str, inputs: Tensors) -> Tensors:
        if key not in self.signatures:
            raise ModelError("run", f"The model has no signature {key!r}. {nearest(key, self.signatures)}")
        specs, inputs = self.signatures[key].inputs, {name: np.asarray(value) for name, value in inputs.items()}
        if inputs.keys() != specs.keys():
            raise ModelError("run", f"The signature {key} takes the inputs {sorted(specs)}, and got {sorted(inputs)}.")
        for name, spec in () if self.device.resizes else specs.items():
            if (shape := inputs[name].shape) != tuple(1 if size is None else size for size in spec.shape or ()):
                raise Unsupported(
                    "run",
                    f"{self.device.title} cannot resize {name}, {spec.describe()}, to {list(shape)}. "
                    "Convert the model at the shape that ships, with input_layer_shape.",
                )
        return self.compute(key, inputs)

    def facts(self) -> RunFacts:
        """Of all calls so far."""
        count = len(self.model.all_ops())
        return RunFacts(self.device.runtime(), count, count - len(self.undelegated_ops()))

    def quick_facts(self) -> RunFacts:
        """Returns `facts` without the arena, which takes many loads to measure."""
        return self.facts()

    def undelegated_ops(self) -> list[Op]:
        """Those that the device leaves to other kernels, at the stored shapes. Runs nothing."""
        return []

    def tensor(self, subgraph: int, index: int) -> np.ndarray:
        """A tensor after the last call, if they were kept."""
        raise NotImplementedError


def runtime_reason(error: str) -> str:
    """Puts a runtime's error on one line. The runtime joins its messages with nothing between them."""
    return re.sub(r"(?<=\S)(?=Node number \d)", " ", " ".join(error.split())) or "it gave no reason"


def _reads_external_weights(runtime: str) -> bool:
    """Says whether an app could load the user's files. The copy that we load holds its weights, and would not show."""
    package, _, version = runtime.partition(" ")
    return package == "ai-edge-litert" and (parse_release(version) or _EXTERNAL_WEIGHTS) >= _EXTERNAL_WEIGHTS
