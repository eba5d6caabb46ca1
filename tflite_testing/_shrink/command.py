"""The `shrink` command: finds a model test's failure, shrinks it, and prints the progress."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.prose import counted
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.table import find_devices
from tflite_testing._diagnose.context import Originals
from tflite_testing._frameworks.external.candidate import ProgramCandidate
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._modeltest.checker import Checker
from tflite_testing._modeltest.model_test import obtain_model
from tflite_testing._modeltest.replay import sample_paths
from tflite_testing._reference.reference import open_reference
from tflite_testing._run.session import Session
from tflite_testing._shrink.readme import NOT_A_BUG, listed_names, op_names, where_to_report
from tflite_testing._shrink.reproducer import reproduces, write_reproducer
from tflite_testing._shrink.search import Shrinker
from tflite_testing._shrink.start import FailedTest, initial_candidate
from tflite_testing._shrink.trial import FailingCandidate, failure_signature_of

_SECONDS_BETWEEN_LINES = 1.0
_NEEDS_FLEX = "the model needs the Flex delegate, which LiteRT's Python package lacks"
_OTHER_RELEASE = "the converter's Python has another release of LiteRT than the one in README.md"


def shrink_test(request: ModelTestRequest, session: Session, folder: Path) -> bool:
    """Shrinks the first failure of a model test, and writes a reproducer to `folder`. Returns False if nothing fails.

    If it is interrupted, it leaves the smallest failing model so far in `folder`.
    """
    print(f"Testing {request.build.test_label or 'the model'}.", flush=True)
    if (failed := _first_failure(request, session)) is None:
        return False
    with tempfile.TemporaryDirectory(prefix="tflite_testing_") as scratch:
        test, initial = initial_candidate(failed, session, Path(scratch))
        print(f"The test fails: {test.target.message.splitlines()[0]}")
        is_bug = test.builtin_must_pass or not (failed.check and failed.check.is_rounding_loss)
        write = functools.partial(write_reproducer, folder, device=test.device, is_bug=is_bug)
        progress = _Progress(write)
        shrinker = Shrinker(test, initial, progress)
        try:
            progress(initial)
            best = shrinker.run()
        except KeyboardInterrupt:
            write(shrinker.best, is_final=False)
            print(f"Stopped at {_size(shrinker.best)}. The best so far is in {folder}.")
            _warn_of_private_data(shrinker.best, request)
            raise
    write(best, is_final=True)
    print(f"Shrunk to {_size(best)} in {shrinker.tries} tries: {listed_names(op_names(best))}.")
    _warn_of_private_data(best, request)
    python = best.candidate.python if isinstance(best.candidate, ProgramCandidate) else None
    if not test.device.options.runtime_python and not reproduces(folder, python):
        example = _OTHER_RELEASE if python else _NEEDS_FLEX
        print(f"Note: reproduce.py does not show the bug on this machine. That happens, for example, if {example}.")
    print(f"Wrote {folder}. See its README.md, and run its reproduce.py{f' with {python}' if python else ''}.")
    print(where_to_report(best) if is_bug else NOT_A_BUG)
    return True


def _warn_of_private_data(outcome: FailingCandidate, request: ModelTestRequest) -> None:
    candidate = outcome.candidate
    if candidate.user_weights() or candidate.possible_weights():
        print("Some of your weights may remain in the reproducer. Its README.md says which.")
    if (sample_paths(request) or request.reference.run.replay) and candidate.inputs.keys() - candidate.synthetic:
        print("The reproducer contains your real data, or values computed from that data. Check before you share it.")


def _first_failure(request: ModelTestRequest, session: Session) -> FailedTest | None:
    """Runs the test, and returns its first failure that can be shrunk.

    A difference in the model's interface cannot be shrunk, and neither can a vacuous test.
    """
    asked = request.reference
    # A recipe needs ai-edge-quantizer, which a reproducer does not use.
    converts = request.converts and not request.conversion.recipe
    failed = functools.partial(
        FailedTest, conversion=request.conversion, inputs=asked.inputs, verdict=request.verdict, converts=converts
    )
    try:
        model, source, _ = obtain_model(request, session)
    except ConversionFailed as error:
        return failed(Originals(OpenSource(asked.source)), conversion_error=error)
    reference = open_reference(
        session.worker(), asked, model, source, request.verdict.ignore_outputs, request.build.reference_cache
    )
    checker = Checker(request, session, reference, source)
    checks = (checker.check(model, device) for device in find_devices(asked.device))
    if (check := next(filter(failure_signature_of, checks), None)) is None:
        return None
    if not check.device.on_host and not check.device_run.failure:
        on_host = checker.check(model, BuiltinKernels(asked.device))
        if failure_signature_of(on_host):  # Prefer a failure that anyone can reproduce without the device.
            check = on_host
    return failed(checker.diagnoser(check).originals, check=check)


class _Progress:
    """Prints the size of the best candidate so far, and saves it in case the process is killed."""

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._shown_size, self._shown_at = "", -_SECONDS_BETWEEN_LINES

    def __call__(self, outcome: FailingCandidate) -> None:
        if (size := _size(outcome)) != self._shown_size and time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._write(outcome, is_final=False)
            print(f"  {size}", flush=True)
            self._shown_size, self._shown_at = size, time.monotonic()


def _size(outcome: FailingCandidate) -> str:
    return f"{counted(len(op_names(outcome)), 'op')} and {counted(outcome.candidate.value_count, 'value')}"
