"""Tells a wrong model from one whose channels are last in a tensor of a shape, such as [1,8,8,8], that hides it."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.errors import Crash, ModelError, RequestError
from tflite_testing._core.tensors import Tensors
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer

_MAX_TRIALS = 64
# A wrong layout gives outputs that are unrelated to the right ones. With the right layout, they are this much nearer.
_CLEARLY_NEARER = 0.25


def require_settled_layouts(session: Session, check: Check) -> None:
    """Raises RequestError if a failed model matches its reference once more of its tensors have their channels last.

    The test does not go on with that layout, since a converter's bug would look the same. Only the user can tell.
    """
    reference, device = check.reference, BuiltinKernels(check.device.options)
    call = next((call for call in reference.schedule.calls() if call.ordinary and call.fresh), None)
    if call is None or not (link := reference.binding.links[call.signature]).undecided_layouts:
        return
    sample, expected = reference.schedule.inputs(call), reference.expected(call) or {}
    with contextlib.suppress(ModelError, Crash):
        best = session.worker_for(device).call(_better_link, check.model, device, link, sample, expected)
        if best:
            names, new = sorted(best.channels_last), sorted(best.channels_last - link.channels_last)
            raise RequestError(
                f"The TFLite model matches the source only with the channels last (NHWC) in {' and '.join(new)}, "
                "which the shapes do not show. If it was converted that way, say so "
                f"with --channels_last={','.join(names)} (channels_last in a BUILD file). If not, the conversion has "
                "transposed it by mistake."
            )


def _better_link(
    model: Flatbuffer, device: BuiltinKernels, link: Link, sample: Tensors, expected: Tensors
) -> Link | None:
    def error(trial: Link) -> float:
        try:
            outputs = trial.invoke(device.load(model).invoke, sample)
        except ModelError:
            return np.inf
        return max(_noise_ratio(outputs[name], expected[name]) for name in outputs.keys() & expected.keys())

    undecided = link.undecided_layouts
    # A converter usually moves all of them, so the largest sets come first.
    subsets = (itertools.combinations(undecided, count) for count in range(len(undecided), 0, -1))
    trials = [
        replace(link, moved=link.moved.union(moved))
        for moved in itertools.islice(itertools.chain(*subsets), _MAX_TRIALS)
    ]
    errors = [error(trial) for trial in trials]
    is_better = min(errors) < _CLEARLY_NEARER * min(error(link), 1.0)
    return trials[errors.index(min(errors))] if is_better else None


def _noise_ratio(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (actual, expected))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))
