"""Names the fault behind a shrunk graph. Failures that get one name count as one fault."""

import re
import zlib

from tflite_testing._base.modes import BUILTIN
from tflite_testing._check.session import Session
from tflite_testing._debug.shrinking.graph_specimen import GraphSpecimen, node_name
from tflite_testing._debug.shrinking.trial import FailingSpecimen, source_of
from tflite_testing._devices.protocol import Device
from tflite_testing._devices.table import DEVICES
from tflite_testing._faults.catalogue import FAULTS, faults_in, faults_in_source
from tflite_testing._faults.fault import Sighting
from tflite_testing._faults.terms import FileTerms

_MOST_WORDS = 6
# They stand around a quantized op, whichever is at fault.
_WRAPPERS = ("QUANTIZE", "DEQUANTIZE")


def name_of(session: Session, failure: FailingSpecimen, device: Device) -> str:
    """A known fault's name, or else one that is made of where and how it fails, and of its error or its ops."""
    sighting, graph = Sighting(failure.symptom.kind, device.name, failure.symptom.message), failure.specimen
    assert isinstance(graph, GraphSpecimen)
    assert failure.graph is not None
    # Without its last op it passes, so a pattern that ends before that is not the cause.
    source, inner = source_of(graph, failure.graph), [node_name(n, node) for n, node in enumerate(graph.nodes)]
    known = session.worker().call(faults_in_source, source.loaded, sighting, source.options.output_layer, inner)
    if failure.model:
        known += faults_in(sighting, FileTerms(failure.model).last_results())
    if known:
        return min(known, key=list(FAULTS).index)
    where = (
        "" if device.name == BUILTIN else device.name if device.name in DEVICES or not device.on_host else "delegate"
    )
    quantization = failure.conversion and failure.conversion.quantization
    words = [where, quantization or "", sighting.symptom, *_particulars(failure, graph, sighting, bool(where))]
    return re.sub(r"[^\w]+", "-", " ".join(words).strip().lower())


def _particulars(failure: FailingSpecimen, graph: GraphSpecimen, sighting: Sighting, is_in_kernels: bool) -> list[str]:
    if sighting.symptom in ("convert", "run"):
        gist = re.sub(
            r"^.* could not \w+ the model:?|\((on|while) [^()]*\)\.$|\S+\.(cc|h):\d+",
            "",
            sighting.message.splitlines()[0],
        )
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
