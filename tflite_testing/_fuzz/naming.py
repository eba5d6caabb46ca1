"""Names the fault behind a shrunk graph. Failures that get one name count as one fault."""

import re
import zlib
from typing import Any

from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import DEVICES
from tflite_testing._frameworks.tensorflow.shrinking.graph_specimen import GraphSpecimen
from tflite_testing._known_bugs.catalogue import FAULTS, faults_in, slight_faults_of
from tflite_testing._known_bugs.fault import Sighting
from tflite_testing._known_bugs.terms import FileTerm, FileTerms
from tflite_testing._options.modes import BUILTIN, XNNPACK
from tflite_testing._run.session import Session
from tflite_testing._shrink.trial import FailingSpecimen, source_of

_MOST_WORDS = 6
# They stand around a quantized op, whichever is at fault.
_WRAPPERS = ("QUANTIZE", "DEQUANTIZE")


def name_of(session: Session, failure: FailingSpecimen, device: Device) -> str:
    """A known fault's name, or else one that is made of where and how it fails, and of its error or its ops."""
    symptom, graph = failure.symptom, failure.specimen
    sighting = Sighting(symptom.kind, device.name, symptom.error, symptom.is_crash, symptom.findings)
    assert isinstance(graph, GraphSpecimen)
    assert failure.graph is not None
    # Without its last op it passes, so a pattern that ends before that is not the cause, unless an error names it.
    source, inner = source_of(graph, failure.graph), [node.name_at(n) for n, node in enumerate(graph.nodes)]
    last = inner if sighting.symptom == "convert" else source.options.output_layer
    known = session.worker().call(_faults_in_source, source.loaded, sighting, last)
    if failure.model:
        known += faults_in(sighting, _suspects(failure, FileTerms(failure.model), len(graph.nodes)))
    if not known and sighting.symptom == "mismatch" and device.name in (BUILTIN, XNNPACK):
        read = {key for node in graph.nodes for key in node.inputs}
        is_in_float = failure.symptom.kind == "wiring"  # Then the last op's own lost digits count too.
        known = slight_faults_of([node.op for node in graph.nodes if is_in_float or read.intersection(node.results)])
    if known:
        return min(known, key=list(FAULTS).index)
    where = (
        "" if device.name == BUILTIN else device.name if device.name in DEVICES or not device.on_host else "delegate"
    )
    quantization = failure.conversion and failure.conversion.quantization
    words = [where, quantization or "", sighting.symptom, *_particulars(failure, graph, sighting, bool(where))]
    return re.sub(r"[^\w]+", "-", " ".join(words).strip().lower())


def _faults_in_source(*arguments: Any) -> list[str]:
    from tflite_testing._frameworks.tensorflow.bug_patterns import faults_in_source

    return faults_in_source(*arguments)


def _suspects(failure: FailingSpecimen, terms: FileTerms, op_count: int) -> list[FileTerm]:
    """One op of the source may be several in the file."""
    if failure.check and (fault := failure.check.audit_fault) and fault.part == "kernel":
        return terms.results([fault.op])
    named = [op for op in terms.ops if op_count == 1 or f"({op.code.name}) failed" in failure.symptom.error]
    return terms.last_results() + terms.results(named)


def _particulars(failure: FailingSpecimen, graph: GraphSpecimen, sighting: Sighting, is_in_kernels: bool) -> list[str]:
    if sighting.symptom in ("convert", "run") and not sighting.is_crash:
        gist = re.sub(r"\S+\.(cc|h):\d+", "", sighting.error.partition("\n")[0])
        ops = re.findall(r"'tfl?\.(\w+)' op|\(([A-Z][A-Z_\d]+)\) failed", gist)
        words = [word for word in dict.fromkeys(re.findall(r"\w{3,}", gist)) if word in failure.symptom.marks]
        shown = [*dict.fromkeys(["".join(one) for one in ops[:1]] + words)][:_MOST_WORDS]
        if shown:
            return [*shown, f"{zlib.crc32(' '.join(words).encode()) % 2**16:04x}"]
    if failure.symptom.kind in ("kernel", "constant"):
        return sorted(failure.symptom.marks)
    if failure.model and (is_in_kernels or sighting.symptom == "crash"):
        kernels = {op.code.name for op in failure.model.ops(0)}
        return sorted(kernels.difference(_WRAPPERS) or kernels)
    return sorted({node.op for node in graph.nodes})
