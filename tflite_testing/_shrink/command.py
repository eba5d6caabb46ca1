"""Shrinks what a model test finds, and shows how that goes."""

import functools
import tempfile
import time
from pathlib import Path

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import find_devices
from tflite_testing._diagnose.context import Originals
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._modeltest.checker import Checker
from tflite_testing._modeltest.model_test import obtain_model
from tflite_testing._modeltest.replay import sample_paths
from tflite_testing._reference.reference import open_reference
from tflite_testing._run.session import Session
from tflite_testing._shrink.readme import listed_names, op_names
from tflite_testing._shrink.reproducer import reproduces, write_reproducer
from tflite_testing._shrink.search import Shrinker
from tflite_testing._shrink.start import Failure, first_outcome
from tflite_testing._shrink.trial import FailingCandidate, symptom_of

_SECONDS_BETWEEN_LINES = 1.0


def shrink_test(request: ModelTestRequest, session: Session, folder: Path) -> bool:
    """Says whether there was a failure to shrink."""
    print(f"Testing {request.build.test_label or 'the model'}.", flush=True)
    if (failure := _first_failure(request, session)) is None:
        return False
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        bench, first = first_outcome(failure, session, Path(scratch))
        print(f"It fails: {bench.first.message.splitlines()[0]}")
        progress = _Progress(folder, bench.device)
        shrinker = Shrinker(bench, first, progress)
        try:
            progress(first)
            best = shrinker.run()
        except KeyboardInterrupt:
            write_reproducer(folder, shrinker.best, bench.device, is_final=False)
            print(f"Stopped at {_size(shrinker.best)}. The best so far is in {folder}.")
            _warn_of_leftovers(shrinker.best, request)
            raise
    write_reproducer(folder, best, bench.device, is_final=True)
    print(f"Shrunk to {_size(best)} in {shrinker.tries} tries: {listed_names(op_names(best))}.")
    _warn_of_leftovers(best, request)
    if not bench.device.options.runtime_python and not reproduces(folder):
        print("Note: reproduce.py does not show the fault here, as when the model needs a Flex delegate.")
    print(f"Wrote {folder}. See its README.md, and run its reproduce.py.")
    return True


def _warn_of_leftovers(outcome: FailingCandidate, request: ModelTestRequest) -> None:
    candidate = outcome.candidate
    if candidate.own_weights() or candidate.possible_weights():
        print("Some of your weights may remain in it. Its README says which.")
    if (sample_paths(request) or request.reference.run.replay) and candidate.inputs.keys() - candidate.synthetic:
        print("It holds your real data, or values computed from it. Check before you share it.")


def _first_failure(request: ModelTestRequest, session: Session) -> Failure | None:
    """What there is to shrink. A difference in the interface, and a vacuous test, are not."""
    asked = request.reference
    converts = request.converts and not request.conversion.recipe  # A reproducer has only TensorFlow and LiteRT.
    failure = functools.partial(
        Failure, conversion=request.conversion, inputs=asked.inputs, verdict=request.verdict, converts=converts
    )
    try:
        model, source, _ = obtain_model(request, session)
    except ConversionFailed as error:
        return failure(Originals(OpenSource(asked.source)), conversion_error=error)
    reference = open_reference(
        session.worker(), asked, model, source, request.verdict.ignore_outputs, request.build.reference_cache
    )
    checker = Checker(request, session, reference, source)
    check = next(filter(symptom_of, (checker.check(model, device) for device in find_devices(asked.device))), None)
    if check and not check.device.on_host and not check.device_run.failure:
        on_host = checker.check(model, BuiltinKernels(asked.device))
        check = on_host if symptom_of(on_host) else check  # Anyone can then reproduce it.
    return failure(checker.explainer(check).originals, check=check) if check else None


class _Progress:
    """Saves the best so far as it shows it, in case the process is killed."""

    def __init__(self, folder: Path, device: Device) -> None:
        self._folder, self._device, self._shown, self._when = folder, device, "", -_SECONDS_BETWEEN_LINES

    def __call__(self, outcome: FailingCandidate) -> None:
        if (size := _size(outcome)) != self._shown and time.monotonic() - self._when >= _SECONDS_BETWEEN_LINES:
            write_reproducer(self._folder, outcome, self._device, is_final=False)
            print(f"  {size}", flush=True)
            self._shown, self._when = size, time.monotonic()


def _size(outcome: FailingCandidate) -> str:
    ops, values = len(op_names(outcome)), outcome.candidate.value_count
    return f"{ops:,} op{'s' * (ops != 1)} and {values:,} value{'s' * (values != 1)}"
