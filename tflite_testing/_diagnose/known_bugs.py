"""Names the known fault behind a red test, if the model holds its pattern where the blame lies."""

import contextlib
from dataclasses import replace
from operator import methodcaller
from typing import Any

from tflite_testing._core.errors import ConversionFailed, Crash, Killed, ModelError, RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._core.results import Diagnosis
from tflite_testing._devices.table import side_of
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._known_bugs.catalogue import FAULTS, faults_in
from tflite_testing._known_bugs.fault import Sighting
from tflite_testing._known_bugs.terms import FileTerms
from tflite_testing._options.modes import BUILTIN
from tflite_testing._run.session import Check, Session
from tflite_testing._workers.child import WorkerError


def with_known_fault(found: Diagnosis, check: Check, session: Session, source: OpenSource | None) -> Diagnosis:
    """If the conversion is to blame and no op is, the op may be one that it has dropped, anywhere in the source."""
    model, failure = check.model, check.recording.failure
    subgraph = found.op.subgraph if found.op else 0
    ops = [op for op in model.ops(subgraph) if op.index in ((found.op.index,) if found.op else found.suspects)]
    device = check.device.name if found.cause == side_of(check.device) else BUILTIN
    sighting = Sighting("mismatch", device, findings=check.judgement.findings())
    if failure:
        sighting = Sighting("run", device, check.recording.said, check.recording.crashed)
    names = faults_in(sighting, FileTerms(model, subgraph).results(ops))
    if source and (found.cause == "conversion" or (failure and ops)):
        layers = [found.op.layer] if found.op else []
        names = _in_source(session, source, sighting, model, ops, layers) + names
    return replace(found.with_facts(*_facts(names[0])), known_fault=names[0]) if names else found


def behind_conversion_error(failure: ConversionFailed, session: Session, source: OpenSource) -> list[Fact]:
    """Returns the known bug behind a converter's error and its workaround, if there is one."""
    sighting = Sighting("convert", BUILTIN, failure.said, failure.crashed)
    is_worth_loading = any(fault.could_cause(sighting) for fault in FAULTS.values())
    names = _in_source(session, source, sighting) if is_worth_loading else []
    return _facts(names[0]) if names else []


def _facts(name: str) -> list[Fact]:
    bug = FAULTS[name]
    return [
        Fact("known_bug", name=name, title=bug.title, cause=bug.cause),
        Fact("known_workaround", workaround=bug.way_around),
    ]


def _in_source(session: Session, source: OpenSource, *arguments: Any) -> list[str]:
    with contextlib.suppress(Crash, Killed, WorkerError, ModelError, RequestError):  # The verdict stands.
        return session.worker().call(methodcaller("known_bugs", *arguments), source.loaded)
    return []
