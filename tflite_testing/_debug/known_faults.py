"""Names the known fault behind a red test, if the model holds its pattern where the blame lies."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tflite_testing._base.errors import Crash, Killed, ModelError, RequestError
from tflite_testing._base.modes import BUILTIN
from tflite_testing._base.results import Diagnosis
from tflite_testing._check.session import Check, Session
from tflite_testing._devices.table import side_of
from tflite_testing._faults.catalogue import FAULTS, faults_in, faults_in_source
from tflite_testing._faults.fault import Sighting
from tflite_testing._faults.terms import FileTerms
from tflite_testing._model.flatbuffer import Flatbuffer, Op
from tflite_testing._model.layer_names import layer_name
from tflite_testing._process.child import WorkerError
from tflite_testing._source.graph_walk import node_name
from tflite_testing._source.layers import source_layers
from tflite_testing._source.load import OpenSource


def with_known_fault(found: Diagnosis, check: Check, session: Session, source: OpenSource | None) -> Diagnosis:
    """If the conversion is to blame and no op is, the op may be one that it has dropped, anywhere in the source."""
    model, failure = check.model, check.recording.failure
    subgraph = found.op.subgraph if found.op else 0
    ops = [op for op in model.ops(subgraph) if op.index in ((found.op.index,) if found.op else found.suspects)]
    device = check.device.name if found.cause == side_of(check.device) else BUILTIN
    message = "\n".join(one.message for one in ([failure] if failure else check.judgement.findings()))
    sighting = Sighting("run" if failure else "mismatch", device, message)
    names = faults_in(sighting, FileTerms(model, subgraph).results(ops))
    if source and (found.cause == "conversion" or (failure and ops)):
        layers = [found.op.layer] if found.op else []
        names = _in_source(session, source, sighting, model, ops, layers) + names
    return replace(found, lines=(*found.lines, *_lines(names[0])), known_fault=names[0]) if names else found


def behind_conversion_error(message: str, session: Session, source: OpenSource) -> list[str]:
    """The lines that name the known fault, if there is one."""
    sighting = Sighting("convert", BUILTIN, message)
    is_worth_loading = any(fault.could_cause(sighting) for fault in FAULTS.values())
    names = _in_source(session, source, sighting) if is_worth_loading else []
    return _lines(names[0]) if names else []


def _lines(name: str) -> list[str]:
    fault = FAULTS[name]
    return [
        f"The model holds the pattern of a known fault, {name}: {fault.title}. {fault.cause}",
        f"Way around: {fault.way_around}",
    ]


def _in_source(session: Session, source: OpenSource, *arguments: Any) -> list[str]:
    with contextlib.suppress(Crash, Killed, WorkerError, ModelError, RequestError):  # The verdict stands.
        return session.worker().call(_near, source.loaded, *arguments)
    return []


def _near(
    source: Any,
    sighting: Sighting,
    model: Flatbuffer | None = None,
    ops: Collection[Op] = (),
    layers: Collection[str] = (),
) -> list[str]:
    """At the nodes that the ops compute, and at their neighbours, which the converter may have dropped."""
    nodes = [node for key in source.endpoints for node in source.flat.nodes(key)]
    if not model or not ops:
        return faults_in_source(source, sighting, [node.name for node in nodes])
    by_op = source_layers(source, model)
    layers = {*layers, *(name for op in ops for name in by_op.get(op, ()))}
    own = {node.name for node in nodes if layer_name(node.name) in layers}
    before = {node_name(edge) for node in nodes if node.name in own for edge in node.input}
    after = {node.name for node in nodes if own.intersection(map(node_name, node.input))}
    return faults_in_source(source, sighting, own) or faults_in_source(source, sighting, before | after)
