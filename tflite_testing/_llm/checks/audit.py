"""Audits a quantized file, since quality figures cannot tell a small bug from the noise of rounding.

The constants and the graph structure are audited against the first source of float weights that can decide. The
checkpoint's own weights need no conversion. But a converter may change weights, as by folding a norm into them. So if
the constants differ from the checkpoint's, and the graph does not work with those either, a new conversion decides.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tflite_testing._audit.omissions import omit_on_error
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._llm import conversion
from tflite_testing._llm.checks import layer_audit
from tflite_testing._llm.checks.float_rule import judge_float
from tflite_testing._llm.checks.graph import Graphs
from tflite_testing._llm.checks.subject import TestedFile
from tflite_testing._llm.options import ExportOptions
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._tflite.flatbuffer import Flatbuffer

_MIN_OWN_WEIGHTS = 0.1  # A converter may fold other constants into weights, but not into nearly all of them.


def has_own_weights(file: TestedFile) -> bool:
    """Returns False, and adds a finding, if hardly any of a file's weights are those of the checkpoint."""
    own = count = 0
    with contextlib.suppress(Unauditable):
        own, count = file.in_worker(layer_audit.count_own_weights, file.graphs, file.checkpoint.folder)
    if own >= _MIN_OWN_WEIGHTS * count:
        return True
    fact = Fact("other_checkpoint", own=own, count=count, checkpoint=str(file.checkpoint.folder))
    file.result.findings.append(Finding("mismatch", "audit", fact))
    return False


def audit(file: TestedFile, reference: Path | None) -> None:
    """Audits a file's constants, graph structure and kernels. `reference` is the user's float model, if any."""
    result, unverified, omissions = file.result, list[Fact](), list[Fact]()
    with omit_on_error("the graph", unverified):
        for float_model in [Graphs.read(reference)] if reference else _float_models(file):
            if _audit_graph(file, float_model):
                break
    for omission in unverified:
        fact = Fact("graph_not_verified", reason=omission["reason"].partition("\n")[0].rstrip("."))
        result.findings.append(Finding("vacuous", "audit", fact))
    with omit_on_error("the ops", omissions):
        covering = [sequence for sequence in file.sequences if not sequence.measures_quality]
        count, failures, left_out = file.in_worker(layer_audit.audit_kernels, file.graphs, covering, file.pad_token)
        omissions += left_out
        if failures:
            result.findings.append(_first_of(failures))
        else:
            result.checks.append(Fact("kernels_are_right", count=count))
    result.notes += [Fact("left_out_of_audit", omission=omission) for omission in omissions]


def _float_models(file: TestedFile) -> Iterator[Graphs | None]:
    """Yields None, which stands for the checkpoint's own weights, and then a new conversion with the file's sizes."""
    yield None
    decoder = file.decoders[0]
    options = ExportOptions(tuple(prefill.length for prefill in decoder.prefills), decoder.decode.cache_length)
    with tempfile.TemporaryDirectory() as folder:
        converted = Graphs.read(conversion.export(file.checkpoint, options, Path(folder)))
    yield converted


def _audit_graph(file: TestedFile, float_model: Graphs | None) -> bool:
    """Audits the constants and the graph structure, and returns whether these float weights could decide."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = file.graphs, float_model, file.checkpoint.folder, Path(folder)
        if (constants := file.in_worker(layer_audit.audit_constants, *arguments)) is None:
            return False
        if constants.unpaired:
            raise Unauditable(f"the float model has other ops, and lacks {constants.unpaired} of the file's constants")
        graphs = Graphs(*map(Flatbuffer.read, constants.float_graphs))
        if not constants.failures:
            file.result.checks.append(Fact("weights_are_right", count=constants.count, worst=constants.worst))
            judge_float(file, graphs, file.steps_of(graphs))
        elif float_model or all(step.is_within_tolerance for step in file.steps_of(graphs)):
            file.result.findings.append(_first_of([failure.statement() for failure in constants.failures]))
        else:
            return False
    return True


def _first_of(failures: list[Fact]) -> Finding:
    return Finding("mismatch", "audit", Fact("first_of", first=failures[0], count=len(failures)))
