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
from tflite_testing._devices.remote.device import try_each
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._workers.pool import Workers

_LACKS_KERNEL = re.compile(r"(?i)support|didn't find op|unresolved custom op")
_FAILED_OP = re.compile(r"Node number \d+ \((\w+)\) failed")

_LARGER_SIZE = 64  # Of a dynamic dimension, where 1 is smaller than a filter.
_MOST_MIXED = 3  # Inputs. Each doubles the calls.


@dataclass(frozen=True)
class Trial:
    """`taken` is None if the model did not load. `uncalled` are the signatures that reject every synthetic input."""

    device: Device
    total: int
    taken: int | None = None
    refused: tuple[UnsupportedOp, ...] = ()
    failures: tuple[str, ...] = ()
    uncalled: tuple[str, ...] = ()

    @property
    def runs_all(self) -> bool:
        return self.taken == self.total > 0 and not (self.refused or self.failures or self.uncalled)

    @property
    def is_inconclusive(self) -> bool:
        """Whether nothing is against the model but that a signature could not be called."""
        return bool(self.uncalled) and replace(self, uncalled=()).runs_all

    @property
    def headline(self) -> str:
        device, ops = f"{self.device.title} ({self.device.hardware})", counted(self.total, "op")
        if not self.total:
            return f"{device} has nothing to run: the model has no op."
        if self.failures or self.taken is None or (self.refused and not self.device.falls_back):
            return f"{device} cannot run the model."
        if self.uncalled and not self.device.falls_back:
            return f"{device} loads the model."
        left = self.total - self.taken
        return f"{device} takes {self.taken:,} of {ops}{f', and leaves {left:,} to the CPU' * bool(left)}."

    @property
    def details(self) -> list[str]:
        lines = [*self.failures, *describe_unsupported(self.refused)]
        if self.taken is not None and (others := self.total - self.taken - len(self.refused)) > 0:
            why = ": it takes only the largest part that is in one piece" if self.refused else ""
            lines.append(f"It leaves {counted(others, 'op')} that it does not name{why}.")
        for key in self.uncalled:
            lines.append(
                f"No call of {key} succeeded: the model rejects inputs of ones and zeros, on this CPU too. "
                "Test it on the device with a model test that has your own input_data."
            )
        return lines


def ready(device: Device, model: Flatbuffer, workers: Workers) -> Device:
    """Installed, reached, and with its hardware found."""
    device.set_up()
    try:
        return workers.worker(device.name).call(type(device).for_model, device, model, timeout=device.timeout)
    except (ModelError, Crash) as error:  # So far it has seen only a model of ours.
        raise DeviceUnavailable(f"{device.title} does not run even a model of one op: {error}") from None


def try_on(device: Device, model: Flatbuffer, workers: Workers) -> Trial:
    device = ready(device, model, workers)
    if not model.all_ops():
        return Trial(device, 0)
    trial, failed_calls = workers.worker(device.name).call(_try, device, model, timeout=device.timeout)
    for key, failure in failed_calls.items():
        if not _rejects_values(model, key, device, workers):
            trial = replace(trial, failures=tuple(dict.fromkeys((*trial.failures, failure))))
        else:
            trial = replace(trial, uncalled=(*trial.uncalled, key))
    return trial


def describe_failure(device: Device, error: ModelError | Crash, action: str) -> str:
    return str(error) if isinstance(error, ModelError) else f"{device.title} {error} while it {action} the model."


def _try(device: Device, model: Flatbuffer) -> tuple[Trial, dict[str, str]]:
    """Also gives how each signature failed, for which the made-up values may be to blame."""
    trial = Trial(device, len(model.all_ops()))
    keys = [key for key, entry in model.entries.items() if not (isinstance(device, Micro) and entry.subgraph)]
    if others := [key for key in model.entries if key not in keys]:
        failure = f"It runs only a model's first signature, and never {', '.join(others)}. Convert a model for each."
        trial = replace(trial, failures=(failure,))
    try:
        loaded = device.load(model)
    except (ModelError, Crash) as error:
        failures = (*trial.failures, describe_failure(device, error, "loaded"))
        return replace(trial, refused=_refusals(device, model, has_loaded=False), failures=failures), {}
    failed_calls = {}
    for key in keys:
        try:
            call_somehow(loaded, key)
        except (ModelError, Crash) as error:
            failure = describe_failure(device, error, "ran")
            if _may_be_for_values(device, error):
                failed_calls[key] = failure
            else:
                trial = replace(trial, failures=(*trial.failures, failure))
    trial = replace(trial, taken=loaded.quick_facts().delegated_ops)
    if failed_calls or not trial.runs_all:
        trial = replace(trial, refused=_refusals(device, model, has_loaded=True))
    return trial, failed_calls


def _may_be_for_values(device: Device, error: ModelError | Crash) -> bool:
    if isinstance(error, Crash):  # Some kernels abort at a bad index.
        return not error.timed_out
    # TFLite Micro gives every failure as a refusal.
    return not _LACKS_KERNEL.search(error.said) and (isinstance(device, Micro) or not isinstance(error, Unrunnable))


def _refusals(device: Device, model: Flatbuffer, has_loaded: bool) -> tuple[UnsupportedOp, ...]:
    with contextlib.suppress(ModelError, Crash):
        if (refused := device.refusals(model)) or (has_loaded and device.falls_back) or isinstance(device, Micro):
            return tuple(refused)
    return tuple(try_each(model, model.all_ops(), functools.partial(_objection, device)))


def _objection(device: Device, part: Flatbuffer, op: Op) -> str | None:
    """To one op alone, since a runtime stops at the first that it lacks."""
    if op.code.is_flex and not device.runs_flex:
        return "it runs no Flex op"
    try:
        if device.falls_back:
            return next((one.reason for one in device.refusals(part) if one.kernel == op.code.name), None)
        loaded = device.load(part)
        for key in loaded.signatures:
            call_somehow(loaded, key)
    except ModelError as error:
        if op.code.name in error.message and _LACKS_KERNEL.search(error.message):
            return error.said or error.message
    except Crash:  # Cut from its model, an op may get shapes and values that it never would.
        pass
    return None


def _rejects_values(model: Flatbuffer, key: str, device: Device, workers: Workers) -> bool:
    """Whether the builtin kernels stop too, at an op that takes computed integers, such as indices or a shape."""
    host = BuiltinKernels(device.options)
    try:
        workers.worker(host.name).call(_load_and_call, host, model, key, timeout=host.timeout)
    except (Unrunnable, Crash):
        return False
    except ModelError as error:
        is_in_call = error.action == "run" and not _LACKS_KERNEL.search(error.said)
        failed = _FAILED_OP.search(error.said) if is_in_call else None
        return any(
            one.dtype in ("int32", "int64") and one.index not in model.constants(op.subgraph)
            for op in model.all_ops()
            if failed and op.code.builtin == failed[1]
            for one in model.tensors_of(op, op.inputs)
        )
    return False


def _load_and_call(device: Device, model: Flatbuffer, key: str) -> None:
    call_somehow(device.load(model), key)


def call_somehow(loaded: LoadedModel, key: str) -> None:
    """With one set of inputs after another, until a call succeeds. Raises the first failure if none does."""
    failures: list[Exception] = []
    for inputs in _made_up(loaded.signatures[key].inputs, loaded.device.resizes):
        try:
            if failures:
                loaded.reset()
            loaded.invoke(key, inputs)
            return
        except (ModelError, Crash) as failure:
            failures.append(failure)
            if isinstance(failure, Crash) and failure.timed_out:
                break
    raise failures[0]


def _made_up(specs: dict[str, TensorSpec], may_resize: bool) -> Iterator[Tensors]:
    """Ones are valid as sizes and divisors, and zeros as indices, so integer inputs get each mix of the two.

    A dynamic batch is always 1.
    """
    is_open = any(None in (spec.shape or ())[1:] or spec.shape == (None,) for spec in specs.values())
    integers = [name for name, spec in specs.items() if spec.dtype in ("int32", "int64")][:_MOST_MIXED]
    mixes = [mix for count in range(1, len(integers) + 1) for mix in itertools.combinations(integers, count)]
    for size in (1, _LARGER_SIZE) if may_resize and is_open else (1,):
        for zeros in dict.fromkeys(((), tuple(specs), *mixes)):
            yield {name: _filled(spec, size, int(name not in zeros)) for name, spec in specs.items()}


def _filled(spec: TensorSpec, size: int, value: int) -> np.ndarray:
    axes = spec.shape or ()
    shape = [(size if axis or len(axes) == 1 else 1) if one is None else one for axis, one in enumerate(axes)]
    if spec.dtype == "string":
        return np.full(shape, b"%d" % value, object)
    try:
        return np.full(shape, value, numpy_dtype(spec.dtype))
    except (TypeError, ValueError, AttributeError):
        raise ModelError("run", f"No value can be made for the input {spec.name}, {spec.describe()}.") from None
