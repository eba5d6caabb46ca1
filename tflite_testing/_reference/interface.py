"""Derives a test's binding and schedule from the signatures of the reference and of the converted model.

The worker that records a store and the process that reads it both use these functions, so they agree on the samples.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

from tflite_testing._core.binding import Binding, bind
from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Quantization, Signature, TensorSpec
from tflite_testing._inputs.replay import load_replay
from tflite_testing._inputs.schedule import SampledSchedule, Schedule
from tflite_testing._options.table import InputOptions, RunOptions
from tflite_testing._reference.request import ReferenceRequest


def bind_request(
    request: ReferenceRequest, reference: Mapping[str, Signature], model: Mapping[str, Signature] | None
) -> Binding:
    """Binds the reference's signatures to the model's, as strictly as the request calls for.

    A build action may have no `model`. The binding then assumes that the conversion keeps the reference's interface.
    """
    gives_shapes = any(wanted.shape is not None for wanted in request.source.inputs())
    return bind(reference, model or reference, not request.source.output_layer, gives_shapes)


def sampling_identity(binding: Binding) -> int:
    """Returns a checksum of the inputs' names, types and shapes. Bindings with equal ones generate equal samples."""
    inputs = [
        (key, name, spec.dtype, spec.shape, (grid := link.grids.get(name)) and (grid.dtype, grid.quantization))
        for key, link in binding.links.items()
        for name, spec in link.reference.inputs.items()
    ]
    return zlib.crc32(ascii(inputs).encode())


def schedule_for(binding: Binding, inputs: InputOptions, run: RunOptions) -> Schedule:
    """Returns the schedule of calls for a test: a replay of a failing sample if one is given, or else new samples."""
    if run.replay is not None:
        return load_replay(run.replay, binding.signatures, run)
    return SampledSchedule(binding.signatures, {key: link.grids for key, link in binding.links.items()}, inputs, run)


def record_key(call: Call, stateless: bool) -> str:
    """Returns the key of a call's outputs in a store. For a stateless model, all calls on one sample share a key."""
    key = f"{call.signature}/{call.kind}/{call.sample}"
    return f"{key}/again{call.depth}" if call.again and not stateless else key


def signatures_to_json(signatures: Mapping[str, Signature]) -> list[dict[str, Any]]:
    """Returns signatures as JSON data for a store's header."""
    return [dataclasses.asdict(signature) for signature in signatures.values()]


def signatures_from_json(items: list[dict[str, Any]]) -> dict[str, Signature]:
    """Rebuilds the signatures that `signatures_to_json` wrote."""

    def spec(fields: dict[str, Any]) -> TensorSpec:
        tuples: Any = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        quantization = fields["quantization"] and Quantization(**fields["quantization"])
        return TensorSpec(**fields | tuples | {"quantization": quantization})

    def specs(side: dict[str, Any]) -> dict[str, TensorSpec]:
        return {name: spec(fields) for name, fields in side.items()}

    return {item["key"]: Signature(item["key"], specs(item["inputs"]), specs(item["outputs"])) for item in items}
