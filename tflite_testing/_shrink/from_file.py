"""Makes a specimen of a whole signature of a TFLite file."""

from tflite_testing._devices.protocol import Device
from tflite_testing._inputs.plan import FixedPlan
from tflite_testing._reference.binding import Link, bind
from tflite_testing._shrink.file_specimen import FileSpecimen
from tflite_testing._shrink.file_tensors import piece
from tflite_testing._tflite.alignment import constant_counterparts, counterparts
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer


def file_specimen(
    model: Flatbuffer, reference: Flatbuffer | None, link: Link, plan: FixedPlan, device: Device
) -> FileSpecimen | None:
    """Of the signature and the outputs that `link` has. The tensors get neutral names."""
    entry, key = model.entries[link.model_key], link.reference.key
    inputs, outputs = (
        [side[spec.name] for spec in specs.values()]
        for side, specs in ((entry.inputs, link.inputs), (entry.outputs, link.outputs))
    )
    partners, renamed = {}, None
    if reference:
        other = bind({key: link.reference}, reference.signatures(), all_outputs=False, resize=True).links.get(key)
        if not other or other.inputs.keys() != link.inputs.keys() or not other.outputs.keys() >= link.outputs.keys():
            return None
        theirs = reference.entries[other.model_key]
        fed, given = (
            [theirs.inputs[other.inputs[name].name] for name in link.inputs],
            [theirs.outputs[other.outputs[name].name] for name in link.outputs],
        )
        models, subgraphs = (model, reference), (entry.subgraph, theirs.subgraph)
        found = counterparts(models, subgraphs, dict(zip(inputs, fed, strict=True)))
        found |= constant_counterparts(models, subgraphs, found) | dict(zip(outputs, given, strict=True))
        partners, renamed = (
            {f"t{one}": f"r{two}" for one, two in found.items()},
            _renamed(reference, theirs.subgraph, "r", fed, given),
        )
    samples = {
        f"t{index}": [plan.inputs(call)[name] for call in plan.episode]
        for name, index in zip(link.inputs, inputs, strict=True)
    }
    return FileSpecimen(
        tuple(plan.episode),
        samples,
        frozenset(),
        _renamed(model, entry.subgraph, "t", inputs, outputs),
        renamed,
        partners,
        device,
        fed=frozenset(samples),
    )


def _renamed(model: Flatbuffer, subgraph: int, prefix: str, inputs: list[int], outputs: list[int]) -> Flatbuffer:
    cutter = Cutter(model, subgraph)
    for graph in cutter.tables.subgraphs:
        graph.name = None
        for index, tensor in enumerate(graph.tensors or ()):
            tensor.name = f"{prefix}{index}"
    return piece(cutter, model.ops(subgraph), inputs, outputs)
