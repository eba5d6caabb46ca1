"""From the reference's signatures and the converted model's to the plan of a test."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Quantization, Signature, TensorSpec
from tflite_testing._inputs.replay import load_replay
from tflite_testing._inputs.schedule import SampledSchedule, Schedule
from tflite_testing._options.table import InputOptions, RunOptions
from tflite_testing._reference.binding import Binding, bind
from tflite_testing._reference.request import ReferenceRequest


def bind_request(
    request: ReferenceRequest, reference: Mapping[str, Signature], model: Mapping[str, Signature] | None
) -> Binding:
    """A build action may have no `model`: it then guesses that the conversion narrows nothing."""
    gives_shapes = any(wanted.shape is not None for wanted in request.source.inputs())
    return bind(reference, model or reference, not request.source.output_layer, gives_shapes)


def sampling_identity(binding: Binding) -> int:
    """Equal for bindings that draw equal samples."""
    drawn = [
        (key, name, spec.dtype, spec.shape, (grid := link.grids.get(name)) and (grid.dtype, grid.quantization))
        for key, link in binding.links.items()
        for name, spec in link.reference.inputs.items()
    ]
    return zlib.crc32(ascii(drawn).encode())


def schedule_for(binding: Binding, inputs: InputOptions, run: RunOptions) -> Schedule:
    if run.replay is not None:
        return load_replay(run.replay, binding.signatures, run)
    return SampledSchedule(binding.signatures, {key: link.grids for key, link in binding.links.items()}, inputs, run)


def record_key(call: Call, stateless: bool) -> str:
    """Without state, a sample has one answer however often it is used."""
    return f"{call.signature}/{call.kind}/{call.sample}{'' if stateless or not call.again else f'/again{call.depth}'}"


def signatures_to_json(signatures: Mapping[str, Signature]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(signature) for signature in signatures.values()]


def signatures_from_json(items: list[dict[str, Any]]) -> dict[str, Signature]:
    def spec(fields: dict[str, Any]) -> TensorSpec:
        tuples: Any = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        quantization = fields["quantization"] and Quantization(**fields["quantization"])
        return TensorSpec(**fields | tuples | {"quantization": quantization})

    return {
        item["key"]: Signature(
            item["key"],
            *({name: spec(fields) for name, fields in item[side].items()} for side in ("inputs", "outputs")),
        )
        for item in items
    }
