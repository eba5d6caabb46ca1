"""Audits a quantized language model in a worker, one layer at a time: its constants, and its kernels.

The audit of the constants also writes the *float graph*: the model's own ops with the original weights. That rounds
nothing, so the caller holds it to the source as it does a float file, which proves the graph structure.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tflite_testing._audit.constants import ConstantAudit
from tflite_testing._audit.kernels import KernelAudit, make_op_models
from tflite_testing._audit.omissions import omission_facts
from tflite_testing._core.calls import Call
from tflite_testing._core.findings import Fact
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._llm.checks.graph import Graphs, Rollout
from tflite_testing._llm.checks.plan import TokenSequence
from tflite_testing._llm.checks.weights import CheckpointMatrices, Original
from tflite_testing._run.session import AuditFailure
from tflite_testing._tflite.constants import rounded_constants, storage_key
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, Tensor
from tflite_testing._tflite.float_model import in_float, readers
from tflite_testing._tflite.writing import pack_used


@dataclass
class AuditedConstants:
    """What the audit of the constants found. `unpaired` counts those without an original, which stay rounded."""

    float_graphs: list[Path] = field(default_factory=list)
    count: int = 0
    worst: float = 0.0
    unpaired: int = 0
    failures: list[AuditFailure] = field(default_factory=list)


def count_own_weights(graphs: Graphs, folder: Path) -> tuple[int, int]:
    """Returns how many of a model's matrices of weights are the checkpoint's, and how many could be compared."""
    originals = CheckpointMatrices(folder)
    found = [original for model in graphs.models if originals for original in originals.of_model(model).values()]
    return sum(bool(original and original.is_close) for original in found), len(found)


def audit_constants(
    graphs: Graphs, reference: Graphs | None, checkpoint: Path, folder: Path
) -> AuditedConstants | None:
    """Audits the constants against a float model's, or else the checkpoint's, and writes the float graphs to `folder`.

    Returns None if there is no float model, and the checkpoint has no original for some constant.
    """
    result, originals = AuditedConstants(), CheckpointMatrices(checkpoint)
    for number, model in enumerate(graphs.models):
        found = originals.of_model(model)
        if reference:
            audit = ConstantAudit(model, reference.models[min(number, len(reference.models) - 1)])
            float_graph = pack_used(in_float(model, audit.original))
        else:
            operands = _rounded_operands(model)
            if not all(found[storage_key(model, op.subgraph, tensor)] for op, _, tensor in operands):
                return None
            float_graph = _with_originals(model, found)
            audit = ConstantAudit(model, float_graph)
            for operand in operands:
                audit.original(*operand)
        result.float_graphs.append(Path(shutil.move(str(float_graph.path), folder / f"float_graph_{number}.tflite")))
        # Every signature has the same weights. The last one decodes, and its ops have the best names.
        failures = {storage_key(model, *place): failure for place, failure in audit.failures.items()}
        for key, failure in failures.items():
            original = found.get(key)
            result.failures.append(replace(failure, layer=", ".join(original.matrices)) if original else failure)
        result.count += len({tensor.buffer for _, _, tensor in _rounded_operands(model)})
        result.worst = max(result.worst, audit.figures()["worst_constant"])
        result.unpaired += len({tensor.buffer for _, tensor in audit.unpaired})
    return result


def _rounded_operands(model: Flatbuffer) -> list[tuple[Op, int, Tensor]]:
    """Returns each op that reads a rounded constant, with the operand's position and the constant."""
    operands = []
    for subgraph in range(model.subgraph_count):
        rounded = rounded_constants(model, subgraph)
        for op in readers(model, subgraph):
            operands += [(op, position, rounded[index]) for position, index in enumerate(op.inputs) if index in rounded]
    return operands


def _with_originals(model: Flatbuffer, found: dict[Any, Original | None]) -> Flatbuffer:
    weights = {key: original.in_float32() for key, original in found.items() if original}
    return pack_used(in_float(model, lambda op, _, tensor: weights[storage_key(model, op.subgraph, tensor)]))


def audit_kernels(graphs: Graphs, sequences: list[TokenSequence], pad_token: int) -> tuple[int, list[Fact], list[Fact]]:
    """Compares each quantized op with the float op on the same inputs, in the first call of each signature.

    Returns the number of audited ops, the failures and the omissions.
    """
    device, audits, failures = Xnnpack(), [], dict[tuple[int, Op], Fact]()
    for model in graphs.models:
        models = make_op_models(model)
        audits.append((models, KernelAudit(device, models)))
        audits[-1][1].call = Call(kind="recorded")
    rollout = Rollout(graphs, pad_token, *(audit.invoke for _, audit in audits))
    seen = set()
    for sequence in sequences:
        rollout.cache = {}
        for call in (call for call in sequence.calls if call.signature.key not in seen):
            seen.add(call.signature.key)
            rollout.run(call, sequence.tokens[call.start : call.start + call.count])
            for number, (_, audit) in enumerate(audits):
                for op, failure in audit.found.failures.items():
                    failures.setdefault((number, op), failure.statement().changed("kernel_example", sample=call.place))
    omitted = [
        (op.label, (models.omissions | audit.found.omissions).get(op, "no call runs it"))
        for models, audit in audits
        for op in (*models.omissions, *models.ops)
        if op not in audit.found.audited
    ]
    return sum(len(audit.found.audited) for _, audit in audits), list(failures.values()), omission_facts(omitted)
