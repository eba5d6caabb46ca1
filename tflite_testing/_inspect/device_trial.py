"""Finds out whether a device runs every op of a model, by calling each signature there with synthetic inputs."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._core.errors import Crash, DeviceUnavailable, ModelError, Unrunnable
from tflite_testing._core.prose import counted
from tflite_testing._core.results import UnsupportedOp, describe_unsupported
from tflite_testing._core.tensors import Tensors, TensorSpec, numpy_dtype
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.micro import Micro
from tflite_testing._devices.protocol import Device, LoadedModel
from tflite_testing._devices.remote.device import find_unsupported_ops
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._workers.pool import Workers

_LACKS_KERNEL = re.compile(r"(?i)support|didn't find op|unresolved custom op")
_FAILED_OP = re.compile(r"Node number \d+ \((\w+)\) failed")

_LARGER_SIZE = 64  # The second size to try for dynamic dimensions, since 1 can be smaller than a filter.
_MAX_MIXED_INPUTS = 3  # Each integer input that gets both ones and zeros doubles the number of calls.


@dataclass(frozen=True)
class Trial:
    """The result of running a model on one device.

    `total` and `delegated` count ops, and `delegated` is None if the model did not load. `uncalled` lists the
    signatures that reject every synthetic input.
    """

    device: Device
    total: int
    delegated: int | None = None
    unsupported: tuple[UnsupportedOp, ...] = ()
    failures: tuple[str, ...] = ()
    uncalled: tuple[str, ...] = ()

    @property
    def runs_all(self) -> bool:
        return self.delegated == self.total > 0 and not (self.unsupported or self.failures or self.uncalled)

    @property
    def is_inconclusive(self) -> bool:
        """Whether the only problem is that a signature could not be called."""
        return bool(self.uncalled) and replace(self, uncalled=()).runs_all

    @property
    def headline(self) -> str:
        device, ops = f"{self.device.title} ({self.device.hardware})", counted(self.total, "op")
        if not self.total:
            return f"{device} has nothing to run: the model has no op."
        if self.failures or self.delegated is None or (self.unsupported and not self.device.falls_back):
            return f"{device} cannot run the model."
        if self.uncalled and not self.device.falls_back:
            return f"{device} loads the model."
        headline = f"{device} runs {self.delegated:,} of {ops}"
        on_cpu = self.total - self.delegated
        return f"{headline}, and leaves {on_cpu:,} to the CPU." if on_cpu else f"{headline}."

    @property
    def details(self) -> list[str]:
        lines = [*self.failures, *describe_unsupported(self.unsupported)]
        if self.delegated is not None and (others := self.total - self.delegated - len(self.unsupported)) > 0:
            why = ", because only the largest contiguous part of the graph is delegated" if self.unsupported else ""
            lines.append(f"Not delegated, and not reported as unsupported: {counted(others, 'op')}{why}.")
        for key in self.uncalled:
            lines.append(
                f"No call of {key} succeeded: the model rejects inputs of ones and zeros, on this CPU too. "
                "To test it on the device, use a model test with your own input_data."
            )
        return lines


def prepare_device(device: Device, model: Flatbuffer, workers: Workers) -> Device:
    """Installs and connects to a device, and returns it with its hardware and precision determined for `model`."""
    device.set_up()
    try:
        return workers.worker(device.name).call(type(device).for_model, device, model, timeout=device.timeout)
    except (ModelError, Crash) as error:  # So far the device has run only our probe model, not the user's.
        raise DeviceUnavailable(f"{device.title} does not run even a model of one op: {error}") from None


def try_on(device: Device, model: Flatbuffer, workers: Workers) -> Trial:
    """Runs each signature of the model on a device, and returns which ops ran there and what failed."""
    device = prepare_device(device, model, workers)
    if not model.all_ops():
        return Trial(device, 0)
    trial, failed_calls = workers.worker(device.name).call(_load_and_call_all, device, model, timeout=device.timeout)
    for key, failure in failed_calls.items():
        if not _cpu_rejects_inputs(model, key, device, workers):
            trial = replace(trial, failures=tuple(dict.fromkeys((*trial.failures, failure))))
        else:
            trial = replace(trial, uncalled=(*trial.uncalled, key))
    return trial


def describe_failure(device: Device, error: ModelError | Crash, action: str) -> str:
    """Returns the message for an error or a crash on a device. `action` is "loaded" or "ran"."""
    return str(error) if isinstance(error, ModelError) else f"{device.title} {error} while it {action} the model."


def _load_and_call_all(device: Device, model: Flatbuffer) -> tuple[Trial, dict[str, str]]:
    """Loads the model on a device and calls each signature.

    Returns the trial and, by signature key, the errors that the synthetic inputs may have caused. Those errors are not
    yet part of the trial.
    """
    trial = Trial(device, len(model.all_ops()))
    keys = [key for key, entry in model.entries.items() if not (isinstance(device, Micro) and entry.subgraph)]
    if others := [key for key in model.entries if key not in keys]:
        failure = f"TFLite Micro runs only a model's first signature, not {', '.join(others)}. Convert each separately."
        trial = replace(trial, failures=(failure,))
    try:
        loaded = device.load(model)
    except (ModelError, Crash) as error:
        failures = (*trial.failures, describe_failure(device, error, "loaded"))
        return replace(trial, unsupported=_unsupported_ops(device, model, has_loaded=False), failures=failures), {}
    failed_calls = {}
    for key in keys:
        try:
            invoke_with_synthetic_inputs(loaded, key)
        except (ModelError, Crash) as error:
            failure = describe_failure(device, error, "ran")
            if _may_be_caused_by_inputs(device, error):
                failed_calls[key] = failure
            else:
                trial = replace(trial, failures=(*trial.failures, failure))
    trial = replace(trial, delegated=loaded.quick_facts().delegated_ops)
    if failed_calls or not trial.runs_all:
        trial = replace(trial, unsupported=_unsupported_ops(device, model, has_loaded=True))
    return trial, failed_calls


def _may_be_caused_by_inputs(device: Device, error: ModelError | Crash) -> bool:
    if isinstance(error, Crash):  # Some kernels abort at a bad index.
        return not error.timed_out
    # TFLite Micro reports every failure as Unrunnable.
    return not _LACKS_KERNEL.search(error.said) and (isinstance(device, Micro) or not isinstance(error, Unrunnable))


def _unsupported_ops(device: Device, model: Flatbuffer, has_loaded: bool) -> tuple[UnsupportedOp, ...]:
    """Returns the ops that a device does not support. If the device does not list them, tries each op separately."""
    with contextlib.suppress(ModelError, Crash):
        if (
            (unsupported := device.list_unsupported_ops(model))
            or (has_loaded and device.falls_back)
            or isinstance(device, Micro)
        ):
            return tuple(unsupported)
    return tuple(find_unsupported_ops(model, model.all_ops(), functools.partial(_unsupported_reason, device)))


def _unsupported_reason(device: Device, part: Flatbuffer, op: Op) -> str | None:
    """Returns why a device does not support `op`, or None if no reason is found. `part` is a model of that op alone.

    Ops are tried one at a time because a runtime stops at the first unsupported op.
    """
    if op.code.is_flex and not device.runs_flex:
        return "it runs no Flex op"
    try:
        if device.falls_back:
            return next(
                (rejected.reason for rejected in device.list_unsupported_ops(part) if rejected.kernel == op.code.name),
                None,
            )
        loaded = device.load(part)
        for key in loaded.signatures:
            invoke_with_synthetic_inputs(loaded, key)
    except ModelError as error:
        if op.code.name in error.message and _LACKS_KERNEL.search(error.message):
            return error.said or error.message
    except Crash:  # Cut from its model, an op may get shapes and values that it never would.
        pass
    return None


def _cpu_rejects_inputs(model: Flatbuffer, key: str, device: Device, workers: Workers) -> bool:
    """Returns whether the synthetic inputs also fail on the builtin kernels, at an op that reads computed integers.

    Such integers are usually indices or a shape, so the inputs are the likely cause and not the device.
    """
    host = BuiltinKernels(device.options)
    try:
        workers.worker(host.name).call(_load_and_call, host, model, key, timeout=host.timeout)
    except (Unrunnable, Crash):
        return False
    except ModelError as error:
        is_in_call = error.action == "run" and not _LACKS_KERNEL.search(error.said)
        failed = _FAILED_OP.search(error.said) if is_in_call else None
        return any(
            tensor.dtype in ("int32", "int64") and tensor.index not in model.constants(op.subgraph)
            for op in model.all_ops()
            if failed and op.code.builtin == failed[1]
            for tensor in model.tensors_of(op, op.inputs)
        )
    return False


def _load_and_call(device: Device, model: Flatbuffer, key: str) -> None:
    invoke_with_synthetic_inputs(device.load(model), key)


def invoke_with_synthetic_inputs(loaded: LoadedModel, key: str) -> Tensors:
    """Tries synthetic inputs on a signature, and returns the first that work. Raises the first error if none do."""
    failures: list[Exception] = []
    for inputs in _synthetic_inputs(loaded.signatures[key].inputs, loaded.device.resizes):
        try:
            if failures:
                loaded.reset()
            loaded.invoke(key, inputs)
            return inputs
        except (ModelError, Crash) as failure:
            failures.append(failure)
            if isinstance(failure, Crash) and failure.timed_out:
                break
    raise failures[0]


def _synthetic_inputs(specs: dict[str, TensorSpec], may_resize: bool) -> Iterator[Tensors]:
    """Yields sets of inputs that are filled with ones or zeros. A dynamic batch dimension is always 1.

    Ones are valid as sizes and divisors, and zeros as indices, so integer inputs get every combination of the two.
    """
    is_dynamic = any(None in (spec.shape or ())[1:] or spec.shape == (None,) for spec in specs.values())
    integers = [name for name, spec in specs.items() if spec.dtype in ("int32", "int64")][:_MAX_MIXED_INPUTS]
    mixes = [mix for count in range(1, len(integers) + 1) for mix in itertools.combinations(integers, count)]
    for size in (1, _LARGER_SIZE) if may_resize and is_dynamic else (1,):
        for zeros in dict.fromkeys(((), tuple(specs), *mixes)):
            yield {name: _filled(spec, size, int(name not in zeros)) for name, spec in specs.items()}


def _filled(spec: TensorSpec, size: int, value: int) -> np.ndarray:
    """Returns an array for `spec` filled with `value`. Dynamic dimensions get `size`, but a dynamic batch gets 1."""
    shape = [size if length is None else length for length in spec.shape or ()]
    if spec.shape and len(spec.shape) > 1 and spec.shape[0] is None:
        shape[0] = 1
    if spec.dtype == "string":
        return np.full(shape, b"%d" % value, object)
    try:
        return np.full(shape, value, numpy_dtype(spec.dtype))
    except (TypeError, ValueError, AttributeError):
        raise ModelError("run", f"Cannot generate a value for the input {spec.name}, {spec.describe()}.") from None
