"""The interface of every device. Model tests, op tests, contracts and diagnosis run models only through it."""

import abc
import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tflite_testing._core.errors import ModelError, Unsupported, nearest
from tflite_testing._core.results import UnsupportedOp
from tflite_testing._core.tensors import Tensors
from tflite_testing._options.parsing import parse_release
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op

Self = TypeVar("Self", bound="Device")

_FIRST_WITH_EXTERNAL_WEIGHTS = (2, 1, 4)  # From this ai-edge-litert on, CompiledModel reads external weights.


@dataclass(frozen=True)
class RunFacts:
    """Which runtime ran a model, and which of its ops ran where.

    Counts cover all subgraphs. `delegated_ops` counts the ops delegated to the device itself, and never Flex ops.
    `flex_ops` and `host_custom_ops` hold the custom codes that ran. `notes` are complete sentences for the result.
    `instructions` has the count of a warm call by signature key, on a device that `counts_instructions`.
    """

    runtime: str = ""
    total_ops: int = 0
    delegated_ops: int = 0
    flex_ops: tuple[str, ...] = ()
    host_custom_ops: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    arena_bytes: int | None = None
    instructions: dict[str, int] = field(default_factory=dict)


class Device(abc.ABC):
    """A description of a place to run models, which can be sent to a worker.

    Call `runtime`, and any method that takes a model, only in a worker.
    """

    name: str  # As in flags and reports.
    title: str  # As at the start of a sentence.
    precision: str | None = None  # "float16" if it computes in float16. Outputs then get float16's tolerance.
    shows_tensors = False  # Whether intermediate tensors can be read after a call.
    resizes = True  # Whether inputs can have other shapes than the stored ones.
    runs_flex = True  # If not, a model with Flex ops is reported as unsupported before it is loaded.
    on_host = True  # If not, the device has its own Python, and is selected with --device.
    hardware = ""  # A description of the hardware, which `for_model` fills in.
    falls_back = False  # Whether unsupported ops run on the CPU. A run that delegates no op then shows nothing.
    sensitive_to_extra_outputs = False  # Whether merely making a tensor an output can make its op compute wrongly.
    prefers_batch_size_one = False  # Whether to test only a batch of 1, since each shape is compiled separately.
    counts_instructions = False  # Whether it is an emulator that counts them. See `cost.py`.
    macs_per_second: float | None = None  # Its rough speed, if it is so slow that it gets fewer samples.

    def __init__(self, options: DeviceOptions | None = None) -> None:
        self.options = options or DeviceOptions()

    @property
    def phrase(self) -> str:
        """The device's title as it appears in the middle of a sentence."""
        return re.sub(r"^(The|Builtin)\b", lambda word: word[0].lower(), self.title)

    @property
    def timeout(self) -> float:
        """The number of seconds that one call may take before the worker counts as hung."""
        return self.options.run_timeout

    def set_up(self) -> None:  # noqa: B027
        """Installs the device's runtime if necessary. It runs in the main process, so the user sees its progress."""

    def for_model(self, model: Flatbuffer) -> "Device":
        """Returns this device with `hardware` and `precision` set to what the model will get.

        Both then also apply to every part that a diagnosis cuts out of the model.
        """
        return self

    def in_float32(self) -> "Device | None":
        """Returns a device that runs the same kernels in float32, or None if that is not possible."""
        return None if self.precision else self

    def list_unsupported_ops(self, model: Flatbuffer) -> list[UnsupportedOp]:
        """Returns all the model's ops that this device does not support.

        Raises ModelError if the model fails for another reason.
        """
        return []

    def with_host_custom_ops(self, custom_ops: Iterable[str]) -> "Device":
        """Returns a copy of this device that also runs the given custom ops on TensorFlow's kernels."""
        return self.changed(options=replace(self.options, host_custom_ops=(*self.options.host_custom_ops, *custom_ops)))

    def changed(self: Self, **attributes: object) -> Self:
        """Returns a copy of this device with the given attributes replaced."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @abc.abstractmethod
    def runtime(self) -> str:
        """Returns the name and version of the runtime that runs models, such as "ai-edge-litert 2.4.1"."""

    @abc.abstractmethod
    def load(self, model: Flatbuffer, keep_tensors: bool = False) -> "LoadedModel":
        """Loads a model on this device, or raises ModelError.

        `keep_tensors` preserves intermediate tensors, and is passed only if `shows_tensors` is set.
        """


class LoadedModel(abc.ABC):
    """A model that is loaded on a device.

    A call sequence is `reset` followed by one `invoke` at a time, since a rollout feeds each call from the one before.
    Tensors have the model's own names and dtypes. A failure to run raises ModelError.
    """

    def __init__(self, device: Device, model: Flatbuffer) -> None:
        self.device, self.model = device, model
        self.signatures = model.signatures()
        if not device.runs_flex and model.flex_ops():
            raise Unsupported(
                "run", f"{device.title} does not support Flex ops, and the model has {', '.join(model.flex_ops())}."
            )
        if model.weight_files and not _reads_external_weights(runtime := device.runtime()):
            raise Unsupported(
                "run",
                f"{runtime} cannot read weights from another file, and the model keeps them in "
                f"{', '.join(model.weight_files)}. Convert it with its weights inside.",
            )

    @abc.abstractmethod
    def reset(self) -> None:
        """Restores the state that the model had right after loading."""

    @abc.abstractmethod
    def compute(self, key: str, inputs: Tensors) -> Tensors:
        """Runs the signature `key` once and returns its outputs. `invoke` has already checked the inputs."""

    def invoke(self, key: str, inputs: Tensors) -> Tensors:
        """Checks that the inputs suit the signature `key` and the device, runs it once, and returns its outputs."""
        if key not in self.signatures:
            raise ModelError("run", f"The model has no signature {key!r}. {nearest(key, self.signatures)}")
        specs, inputs = self.signatures[key].inputs, {name: np.asarray(value) for name, value in inputs.items()}
        if inputs.keys() != specs.keys():
            raise ModelError("run", f"The signature {key} takes the inputs {sorted(specs)}, and got {sorted(inputs)}.")
        if not self.device.resizes:
            for name, spec in specs.items():
                if (shape := inputs[name].shape) != tuple(1 if size is None else size for size in spec.shape or ()):
                    raise Unsupported(
                        "run",
                        f"{self.device.title} cannot resize {name}, {spec.describe()}, to {list(shape)}. "
                        "Convert the model at the shape that you deploy, with input_layer_shape.",
                    )
        return self.compute(key, inputs)

    def facts(self) -> RunFacts:
        """Returns the runtime and the counts of delegated ops, over all calls so far."""
        count = len(self.model.all_ops())
        return RunFacts(self.device.runtime(), count, count - len(self.undelegated_ops()))

    def quick_facts(self) -> RunFacts:
        """Returns the same as `facts`, but without the arena size, which takes many loads to measure."""
        return self.facts()

    def undelegated_ops(self) -> list[Op]:
        """Returns the ops that the device leaves to other kernels at the stored shapes, without running the model."""
        return []

    def tensor(self, subgraph: int, index: int) -> np.ndarray:
        """Returns a tensor's value after the last call. The model must have been loaded with `keep_tensors`."""
        raise NotImplementedError


def runtime_reason(error: str) -> str:
    """Formats a runtime's error as one line, and adds the spaces that the runtime omits between its messages."""
    return re.sub(r"(?<=\S)(?=Node number \d)", " ", " ".join(error.split())) or "it gave no reason"


def _reads_external_weights(runtime: str) -> bool:
    """Checks whether a runtime can load a model whose weights are in separate files.

    This goes by the version: the test loads a copy with the weights inlined, which would hide the problem.
    """
    package, _, version = runtime.partition(" ")
    return (
        package == "ai-edge-litert"
        and (parse_release(version) or _FIRST_WITH_EXTERNAL_WEIGHTS) >= _FIRST_WITH_EXTERNAL_WEIGHTS
    )
