"""A piece of a TFLite file as a specimen, with the same piece of its reference if that is another file."""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.distance import BEYOND_ROUNDING, ROUND_OFF, noise_ratio
from tflite_testing._frameworks.candidate import ShrinkCandidate, Windows, data_operands, has_trained_attributes
from tflite_testing._inputs.schedule import FixedSchedule
from tflite_testing._reference.binding import Link, bind
from tflite_testing._shrink.file_tensors import (
    is_editable,
    piece,
    piece_by_names,
    real_values,
    run_samples,
    sliced_tensors,
    store_values,
    tensor_indices,
    with_true_shapes,
)
from tflite_testing._tflite.alignment import constant_counterparts, counterparts
from tflite_testing._tflite.constants import Unauditable, read_constant
from tflite_testing._tflite.cutting import Cutter
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._tflite.writing import editable, pack
from tflite_testing._workers.worker import Worker

_MOST_STEPS = 3


@dataclass(frozen=True)
class FileCandidate(ShrinkCandidate):
    """Both models have one signature, from x0, x1 and so on to y0, y1. A key is a tensor's name, which is unique.

    `partners` gives the reference's tensor for one of the model's. `device` has builtin kernels.
    """

    model: Flatbuffer
    reference: Flatbuffer | None
    partners: dict[str, str]
    device: Device

    @property
    def op_count(self) -> int:
        return len(_computing_ops(self._cutter))

    def keeping(self, ops: Collection[int], worker: Worker) -> "FileCandidate | None":
        cutter, entry = self._cutter, self.model.entries[DEFAULT_SIGNATURE]
        kept = [op for index, op in enumerate(_computing_ops(cutter)) if index in ops]
        inside, anywhere = ({index for op in some for index in op.inputs} for some in (kept, self.model.ops(0)))
        wanted = {*entry.outputs.values(), *(anywhere - inside)}
        results = [index for op in kept for index in cutter.results(op) if index in wanted]
        if self.reference:
            results = [index for index in results if self.model.tensor(0, index).name in self.partners]
        inputs, outputs = (
            [self.model.tensor(0, index).name for index in side] for side in (cutter.inputs(kept), results)
        )
        is_smaller = len(cutter.supported(kept)) < len(self.model.ops(0))  # Ops that share state come back.
        if not inputs or not outputs or not is_smaller:
            return None
        reference = None
        if self.reference and (reference := self._reference_between(inputs, outputs, kept)) is None:
            return None
        values = self.values_of([key for key in inputs if key not in self.inputs], worker)
        if values is None:
            return None
        model = piece_by_names(cutter, cutter.supported(kept), inputs, outputs)
        return replace(
            self, model=model, reference=reference, inputs={key: (self.inputs | values)[key] for key in inputs}
        )

    def cut_only_where_alike(self, wrong: list[str], worker: Worker) -> "FileCandidate":
        """Inner tensors lose their partners unless they have their values, or are the `wrong` op's."""
        assert self.reference is not None
        cutter, outputs = self._cutter, self.model.entries[DEFAULT_SIGNATURE].outputs.values()
        results = (self.model.tensor(0, index) for op in self.model.ops(0) for index in cutter.results(op))
        keys = [one.name for one in results if one.name in self.partners and one.index not in outputs]
        last = self.with_calls([len(self.calls) - 1])
        ours, theirs = replace(last, reference=None).values_of(keys, worker), last.values_of(keys, worker)
        limit = BEYOND_ROUNDING if is_rounded(self.model) else 10 * ROUND_OFF

        def is_alike(key: str) -> bool:
            return bool(
                ours
                and theirs
                and ours[key][0].shape == theirs[key][0].shape
                and noise_ratio(ours[key][0], theirs[key][0]) <= limit
            )

        unlike = {key for key in keys if key not in wrong and not is_alike(key)}
        return replace(self, partners={key: other for key, other in self.partners.items() if key not in unlike})

    def up_to(self, keys: list[str], worker: Worker) -> "FileCandidate | None":
        """The ops that lead to those tensors."""
        indices, entry = tensor_indices(self.model), self.model.entries[DEFAULT_SIGNATURE]
        ops = self._cutter.between(entry.inputs.values(), [indices[key] for key in keys if key in indices])
        return self.keeping([place for place, op in enumerate(_computing_ops(self._cutter)) if op in ops], worker)

    def constants(self) -> Tensors:
        return self._constants

    def with_constants(self, values: Tensors) -> "FileCandidate":
        """Changes the reference's constant too, which still differs from the model's where it did."""
        ours, theirs = editable(self.model), self.reference and editable(self.reference)
        for key, new in values.items():
            if key not in tensor_indices(self.model):
                assert self.reference is not None
                store_values(self.reference, theirs, key, new)
            elif self.reference and key in self.partners:
                new, other = self._in_step(key, new)
                stored = store_values(self.model, ours, key, new)
                store_values(
                    self.reference,
                    theirs,
                    self.partners[key],
                    other + (stored - new) if other.dtype.kind == "f" else other,
                )
            else:
                store_values(self.model, ours, key, new)
        return replace(self, model=Flatbuffer(pack(ours)), reference=theirs and Flatbuffer(pack(theirs)))

    def _in_step(self, key: str, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New values for both sides. Their difference must not give a weight away."""
        assert self.reference is not None
        tensor = self.model.tensor(0, tensor_indices(self.model)[key])
        old, other = self._constants[key], real_values(self.reference, self.partners[key])
        if old.dtype.kind != "f":
            return new, np.where(other == old, new, other)
        with np.errstate(all="ignore"):
            if tensor.is_quantized:
                step = read_constant(self.model, 0, tensor).step
                return new, np.asarray(
                    new + step * np.clip(np.rint((other - old) / step), -_MOST_STEPS, _MOST_STEPS), np.float32
                )
            # The exact ratio is a weight wherever the other side is known, so only its order of magnitude is kept.
            is_lost, is_equal = (old == 0) & (other != 0), (other == old) | (np.isnan(other) & np.isnan(old))
            error, size = largest(finite_magnitude(other - old)), largest(finite_magnitude(old))
            ratio = 1 + (2.0 ** np.ceil(np.log2(error / size)) if error and size else 1)
            return np.where(is_lost, 0, new), np.where(
                is_lost | is_equal, new, np.where(np.isfinite(new), new * ratio, 1)
            )

    def sliced(self, windows: Windows) -> "FileCandidate":
        theirs = {self.partners.get(key, key): window for key, window in windows.items()}
        reference = self.reference and sliced_tensors(self.reference, theirs)
        return replace(
            self, inputs=self._sliced_inputs(windows), model=sliced_tensors(self.model, windows), reference=reference
        )

    def hidden_weights(self) -> str | None:
        known = {*self._constants, *(self.partners.get(key) for key in self._constants)}
        for model in filter(None, (self.model, self.reference)):
            if model.subgraph_count > 1 or any(code.custom for code in model.op_codes):
                return "its subgraphs or custom ops"
            if any(one.name not in known for one in model.constants(0).values()):
                return "constants that are packed, sparse or strings"
            if any(has_trained_attributes(code.name) for code in model.op_codes):
                return "its ops' options"
            if any(tensor.is_quantized for tensor in model.constants(0).values()):
                return "the scales of its quantized constants, which give the largest weight of each channel"
        return None

    def data_operands(self) -> set[str]:
        return data_operands(
            (op.code.name, [model.tensor(0, index).name if index >= 0 else "" for index in op.inputs])
            for model in filter(None, (self.model, self.reference))
            for op in model.ops(0)
        )

    def tidied(self, worker: Worker) -> "FileCandidate":
        """With the shapes that the tensors now have, where a model runs, and without buffers that nothing uses."""

        def tidy(model: Flatbuffer) -> Flatbuffer:
            with contextlib.suppress(ModelError, Crash):
                timeout = self.device.options.run_timeout
                model = worker.call(with_true_shapes, model, self.device, self.samples()[-1], timeout=timeout)
            entry = model.entries[DEFAULT_SIGNATURE]
            return Flatbuffer(pack(Cutter(model, 0).part(model.ops(0), entry.inputs, entry.outputs, DEFAULT_SIGNATURE)))

        return replace(self, model=tidy(self.model), reference=self.reference and tidy(self.reference))

    @functools.cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self.model, 0)

    @functools.cached_property
    def _constants(self) -> Tensors:
        """The model's, and those of the reference that have no partner."""
        found: Tensors = {}
        for model in filter(None, (self.model, self.reference)):
            taken = {self.partners.get(key) for key in found}
            for tensor in (one for one in model.constants(0).values() if is_editable(one) and one.name not in taken):
                with contextlib.suppress(Unauditable):
                    found[tensor.name] = real_values(model, tensor.name)
        return found

    def _reference_between(self, inputs: list[str], outputs: list[str], kept: list[Op]) -> Flatbuffer | None:
        assert self.reference is not None
        fed, given = ([self.partners.get(key, "") for key in side] for side in (inputs, outputs))
        if not tensor_indices(self.reference).keys() >= {*fed, *given} or len({*fed, *given}) < len(fed) + len(given):
            return None
        cutter, indices = Cutter(self.reference, 0), tensor_indices(self.reference)
        # Ops that only leave state behind go or stay all together, on both sides.
        ours, own, theirs = (
            _assignments(ops) for ops in (self._cutter.supported(kept), self.model.ops(0), self.reference.ops(0))
        )
        if 0 < len(ours) < len(own):
            return None
        theirs = theirs if ours else []
        wanted = [*(indices[key] for key in given), *(index for op in theirs for index in op.inputs)]
        ops = cutter.supported([*cutter.between([indices[key] for key in fed], wanted), *theirs])
        return (
            piece_by_names(cutter, ops, fed, given)
            if {indices[key] for key in fed} >= set(cutter.inputs(ops))
            else None
        )

    def values_of(self, keys: list[str], worker: Worker) -> dict[str, list[np.ndarray]] | None:
        """The reference's, since the model's may be spoilt already."""
        if not keys:
            return {}
        model, wanted = (self.reference, [self.partners[key] for key in keys]) if self.reference else (self.model, keys)
        cutter, entry = Cutter(model, 0), model.entries[DEFAULT_SIGNATURE]
        ops = cutter.between(entry.inputs.values(), [tensor_indices(model)[key] for key in wanted])
        head = piece_by_names(cutter, ops, [model.tensor(0, index).name for index in entry.inputs.values()], wanted)
        try:
            rows = worker.call(
                run_samples, self.device, head, self.samples(), timeout=self.device.options.run_timeout + 120
            )
        except (ModelError, Crash):
            return None
        return {key: [row[f"y{number}"] for row in rows] for number, key in enumerate(keys)}


def _assignments(ops: list[Op]) -> list[Op]:
    return [op for op in ops if op.inputs and not op.outputs]


def _computing_ops(cutter: Cutter) -> list[Op]:
    return [op for op in cutter.model.ops(0) if not cutter.weights.intersection(op.outputs)]


def file_candidate(
    model: Flatbuffer, reference: Flatbuffer | None, link: Link, schedule: FixedSchedule, device: Device
) -> FileCandidate | None:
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
        f"t{index}": [schedule.inputs(call)[name] for call in schedule.sequence]
        for name, index in zip(link.inputs, inputs, strict=True)
    }
    return FileCandidate(
        tuple(schedule.sequence),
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
