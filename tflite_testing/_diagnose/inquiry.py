"""What every diagnosis has at hand: workers, a deadline, and the forms of the reference that can be looked into."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tflite_testing._core.errors import Crash
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose import wording
from tflite_testing._diagnose.case import CannotTell, FailingCase
from tflite_testing._diagnose.investigation import Investigation
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import Resident

T = TypeVar("T")


@dataclass(frozen=True)
class Originals:
    """`float_form` gives a TFLite model that should agree with the reference, if there is one. It may convert."""

    source: OpenSource | None = None
    float_form: Callable[[], Flatbuffer | None] = lambda: None


class Inquiry:
    def __init__(self, case: FailingCase, session: Session, originals: Originals) -> None:
        self.case, self.session, self.originals = case, session, originals
        self.builtin = BuiltinKernels(case.device.options)
        self._deadline = time.monotonic() + case.budget.seconds

    @property
    def is_on_builtin(self) -> bool:
        return self.case.device.name == self.builtin.name

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def on(self, device: Device, function: Callable[..., T], *more: Any) -> T:
        return self.session.worker_for(device).call(function, self.case, device, *more, timeout=self.seconds_left())

    def investigations(self) -> Iterator[Resident[Investigation]]:
        """The float form first: it has a step for each of the model's ops, where a source may have one for them all."""
        form = self.originals.float_form()
        if form and not self.case.model.has_bytes_of(form.content):
            yield Resident(Investigation, (form, self.case))
        if self.originals.source:
            yield Resident(Investigation, (self.originals.source.loaded, self.case))

    def ask(self, question: Callable[..., T], investigation: Resident[Investigation], *more: Any) -> T:
        return self.session.worker().call(question, investigation, *more, timeout=self.seconds_left())

    def cannot_tell(self, error: Exception) -> Diagnosis:
        return Diagnosis("unknown", (wording.cannot_tell(self._reason(error)),))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, CannotTell):
            return str(error)
        if isinstance(error, Crash):
            limit = f"the search did not end within {self.case.budget.seconds:g} seconds"
            return limit if error.timed_out else f"the search {error}"
        last_line = str(error).strip().rpartition("\n")[2]
        return f"the search failed ({last_line.rstrip('.') or type(error).__name__})"
