"""A candidate that is a piece of a TFLite file, with the same piece of the reference if that is a second file.

Two files can be cut only at tensors that have a counterpart, so more ops stay if their graphs differ in structure.
"""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._core.binding import Link, bind
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Tensors
from tflite_testing._devices.protocol import Device
from tflite_testing._diagnose.distance import BEYOND_ROUNDING, ROUND_OFF, noise_ratio
from tflite_testing._frameworks.candidate import ShrinkCandidate, Windows, data_operands, has_trained_attributes
from tflite_testing._inputs.schedule import FixedSchedule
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

_MAX_ERROR_LSB = 3  # With synthetic values, a wrong quantized weight stays wrong by at most this many LSB.


@dataclass(frozen=True)
class FileCandidate(ShrinkCandidate):
    """A piece of a TFLite model, and optionally the same piece of a reference model.

    Both have one signature, with the inputs x0, x1, ... and the outputs y0, y1, ... A key is a tensor's name, which is
    unique across both models. `partners` maps tensors of the model to their counterparts in the reference. `device` is
    the builtin kernels, which compute intermediate values.
    """

    model: Flatbuffer
    reference: Flatbuffer | None
    partners: dict[str, str]
    device: Device

    @property
    def op_count(self) -> int:
        return len(_computing_ops(self._cutter))

    def with_only_ops(self, ops: Collection[int], worker: Worker) -> "FileCandidate | None":
        cutter, entry = self._cutter, self.model.entries[DEFAULT_SIGNATURE]
        kept = [op for index, op in enumerate(_computing_ops(cutter)) if index in ops]
        read_by_kept = {index for op in kept for index in op.inputs}
        read_by_any = {index for op in self.model.ops(0) for index in op.inputs}
        wanted = {*entry.outputs.values(), *(read_by_any - read_by_kept)}
        results = [index for op in kept for index in cutter.results(op) if index in wanted]
        if self.reference:
            results = [index for index in results if self.model.tensor(0, index).name in self.partners]
        inputs = [self.model.tensor(0, index).name for index in cutter.inputs(kept)]
        outputs = [self.model.tensor(0, index).name for index in results]
        is_smaller = len(cutter.supported(kept)) < len(self.model.ops(0))  # Ops that share state are added back.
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

    def with_agreeing_counterparts(self, wrong: list[str], worker: Worker) -> "FileCandidate":
        """Returns a copy in which an intermediate tensor keeps its counterpart only if the two agree in value.

        The `wrong` tensors keep theirs anyway. The copy can be cut only at tensors that have a counterpart.
        """
        assert self.reference is not None
        cutter, outputs = self._cutter, self.model.entries[DEFAULT_SIGNATURE].outputs.values()
        results = (self.model.tensor(0, index) for op in self.model.ops(0) for index in cutter.results(op))
        keys = [tensor.name for tensor in results if tensor.name in self.partners and tensor.index not in outputs]
        last = self.with_calls([len(self.calls) - 1])
        actual, expected = replace(last, reference=None).values_of(keys, worker), last.values_of(keys, worker)
        limit = BEYOND_ROUNDING if is_rounded(self.model) else 10 * ROUND_OFF

        def agrees(key: str) -> bool:
            if not actual or not expected or actual[key][0].shape != expected[key][0].shape:
                return False
            return noise_ratio(actual[key][0], expected[key][0]) <= limit

        differing = {key for key in keys if key not in wrong and not agrees(key)}
        return replace(self, partners={key: other for key, other in self.partners.items() if key not in differing})

    def up_to(self, keys: list[str], worker: Worker) -> "FileCandidate | None":
        """Returns a candidate of only the ops that the named tensors depend on, or None if no such cut is possible."""
        indices, entry = tensor_indices(self.model), self.model.entries[DEFAULT_SIGNATURE]
        ops = self._cutter.between(entry.inputs.values(), [indices[key] for key in keys if key in indices])
        return self.with_only_ops(
            [position for position, op in enumerate(_computing_ops(self._cutter)) if op in ops], worker
        )

    def constants(self) -> Tensors:
        return self._constants

    def with_constants(self, values: Tensors) -> "FileCandidate":
        """Returns a copy with new values for some constants in both models, which still differ where they did."""
        model_tables, reference_tables = editable(self.model), self.reference and editable(self.reference)
        for key, new in values.items():
            if key not in tensor_indices(self.model):
                assert self.reference is not None
                store_values(self.reference, reference_tables, key, new)
            elif self.reference and key in self.partners:
                new, new_in_reference = self._values_for_both(key, new)
                stored = store_values(self.model, model_tables, key, new)
                if new_in_reference.dtype.kind == "f":  # Rounding must not add to the difference.
                    new_in_reference = new_in_reference + (stored - new)
                store_values(self.reference, reference_tables, self.partners[key], new_in_reference)
            else:
                store_values(self.model, model_tables, key, new)
        return replace(
            self,
            model=Flatbuffer(pack(model_tables)),
            reference=reference_tables and Flatbuffer(pack(reference_tables)),
        )

    def _values_for_both(self, key: str, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns new values for a constant of the model and for its counterpart, which differ where the old ones did.

        The difference must not reveal a weight, so it becomes a few LSB, or a power of two near the relative error.
        """
        assert self.reference is not None
        tensor = self.model.tensor(0, tensor_indices(self.model)[key])
        old, other = self._constants[key], real_values(self.reference, self.partners[key])
        if old.dtype.kind != "f":
            return new, np.where(other == old, new, other)
        with np.errstate(all="ignore"):
            if tensor.is_quantized:
                step = read_constant(self.model, 0, tensor).step
                error_lsb = np.clip(np.rint((other - old) / step), -_MAX_ERROR_LSB, _MAX_ERROR_LSB)
                return new, np.asarray(new + step * error_lsb, np.float32)
            is_lost = (old == 0) & (other != 0)
            is_equal = (other == old) | (np.isnan(other) & np.isnan(old))
            # The exact ratio would reveal a weight to anyone who knows the other model's, so keep only its magnitude.
            error, size = largest(finite_magnitude(other - old)), largest(finite_magnitude(old))
            ratio = 1 + (2.0 ** np.ceil(np.log2(error / size)) if error and size else 1)
            different = np.where(np.isfinite(new), new * ratio, 1)
            return np.where(is_lost, 0, new), np.where(is_lost | is_equal, new, different)

    def sliced(self, windows: Windows) -> "FileCandidate":
        reference_windows = {self.partners.get(key, key): window for key, window in windows.items()}
        reference = self.reference and sliced_tensors(self.reference, reference_windows)
        return replace(
            self, inputs=self._sliced_inputs(windows), model=sliced_tensors(self.model, windows), reference=reference
        )

    def hidden_weights(self) -> str | None:
        known = {*self._constants, *(self.partners.get(key) for key in self._constants)}
        for model in filter(None, (self.model, self.reference)):
            if model.subgraph_count > 1 or any(code.custom for code in model.op_codes):
                return "its subgraphs or custom ops"
            if any(tensor.name not in known for tensor in model.constants(0).values()):
                return "constants that are packed, sparse or strings"
            if any(has_trained_attributes(code.name) for code in model.op_codes):
                return "its ops' options"
            if any(tensor.is_quantized for tensor in model.constants(0).values()):
                return "the scales of its quantized constants, which reveal the largest weight of each channel"
        return None

    def data_operands(self) -> set[str]:
        return data_operands(
            (op.code.name, [model.tensor(0, index).name if index >= 0 else "" for index in op.inputs])
            for model in filter(None, (self.model, self.reference))
            for op in model.ops(0)
        )

    def tidied(self, worker: Worker) -> "FileCandidate":
        """Returns a copy without unused buffers, and with up-to-date tensor shapes in each model that runs."""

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
        """The editable constants of the model, and those of the reference that are no constant's counterpart."""
        found: Tensors = {}
        for model in filter(None, (self.model, self.reference)):
            taken = {self.partners.get(key) for key in found}
            for tensor in model.constants(0).values():
                if is_editable(tensor) and tensor.name not in taken:
                    with contextlib.suppress(Unauditable):
                        found[tensor.name] = real_values(model, tensor.name)
        return found

    def _reference_between(self, inputs: list[str], outputs: list[str], kept: list[Op]) -> Flatbuffer | None:
        """Returns the piece of the reference that corresponds to the model's `kept` ops, or None if there is none."""
        assert self.reference is not None
        input_names = [self.partners.get(key, "") for key in inputs]
        output_names = [self.partners.get(key, "") for key in outputs]
        names, indices = [*input_names, *output_names], tensor_indices(self.reference)
        if not indices.keys() >= set(names) or len(set(names)) < len(names):
            return None
        # Ops that only write state are kept or dropped all together, in both models.
        kept_writes = _state_writes(self._cutter.supported(kept))
        if 0 < len(kept_writes) < len(_state_writes(self.model.ops(0))):
            return None
        writes = _state_writes(self.reference.ops(0)) if kept_writes else []
        cutter, input_indices = Cutter(self.reference, 0), [indices[name] for name in input_names]
        wanted = [*(indices[name] for name in output_names), *(index for op in writes for index in op.inputs)]
        ops = cutter.supported([*cutter.between(input_indices, wanted), *writes])
        if not set(input_indices) >= set(cutter.inputs(ops)):
            return None
        return piece_by_names(cutter, ops, input_names, output_names)

    def values_of(self, keys: list[str], worker: Worker) -> dict[str, list[np.ndarray]] | None:
        """Returns the named tensors' values in every sample, or None if computing them fails.

        They come from the reference if there is one, since the model's values may be wrong already.
        """
        if not keys:
            return {}
        model, wanted = (self.reference, [self.partners[key] for key in keys]) if self.reference else (self.model, keys)
        cutter, entry = Cutter(model, 0), model.entries[DEFAULT_SIGNATURE]
        ops = cutter.between(entry.inputs.values(), [tensor_indices(model)[key] for key in wanted])
        prefix = piece_by_names(cutter, ops, [model.tensor(0, index).name for index in entry.inputs.values()], wanted)
        try:
            rows = worker.call(
                run_samples, self.device, prefix, self.samples(), timeout=self.device.options.run_timeout + 120
            )
        except (ModelError, Crash):
            return None
        return {key: [row[f"y{number}"] for row in rows] for number, key in enumerate(keys)}


def _state_writes(ops: list[Op]) -> list[Op]:
    return [op for op in ops if op.inputs and not op.outputs]


def _computing_ops(cutter: Cutter) -> list[Op]:
    """Returns the model's ops, except those that only unpack weights."""
    return [op for op in cutter.model.ops(0) if not cutter.weights.intersection(op.outputs)]


def file_candidate(
    model: Flatbuffer, reference: Flatbuffer | None, link: Link, schedule: FixedSchedule, device: Device
) -> FileCandidate | None:
    """Returns a candidate of the signature and the outputs in `link`, with neutral names for all tensors.

    Returns None if `reference` does not have the same inputs and those outputs.
    """
    entry, key = model.entries[link.model_key], link.reference.key
    inputs = [entry.inputs[spec.name] for spec in link.inputs.values()]
    outputs = [entry.outputs[spec.name] for spec in link.outputs.values()]
    partners, renamed_reference = {}, None
    if reference:
        other = bind({key: link.reference}, reference.signatures(), all_outputs=False, resize=True).links.get(key)
        if not other or other.inputs.keys() != link.inputs.keys() or not other.outputs.keys() >= link.outputs.keys():
            return None
        other_entry = reference.entries[other.model_key]
        other_inputs = [other_entry.inputs[other.inputs[name].name] for name in link.inputs]
        other_outputs = [other_entry.outputs[other.outputs[name].name] for name in link.outputs]
        models, subgraphs = (model, reference), (entry.subgraph, other_entry.subgraph)
        pairs = counterparts(models, subgraphs, dict(zip(inputs, other_inputs, strict=True)))
        pairs |= constant_counterparts(models, subgraphs, pairs) | dict(zip(outputs, other_outputs, strict=True))
        partners = {f"t{index}": f"r{other_index}" for index, other_index in pairs.items()}
        renamed_reference = _renamed(reference, other_entry.subgraph, "r", other_inputs, other_outputs)
    samples = {
        f"t{index}": [link.to_model("inputs", schedule.inputs(call))[name] for call in schedule.sequence]
        for name, index in zip(link.inputs, inputs, strict=True)
    }
    return FileCandidate(
        tuple(schedule.sequence),
        samples,
        frozenset(),
        _renamed(model, entry.subgraph, "t", inputs, outputs),
        renamed_reference,
        partners,
        device,
        fed=frozenset(samples),
    )


def _renamed(model: Flatbuffer, subgraph: int, prefix: str, inputs: list[int], outputs: list[int]) -> Flatbuffer:
    """Returns a model of one subgraph, in which each tensor's name is `prefix` followed by its original index."""
    cutter = Cutter(model, subgraph)
    for graph in cutter.tables.subgraphs:
        graph.name = None
        for index, tensor in enumerate(graph.tensors or ()):
            tensor.name = f"{prefix}{index}"
    return piece(cutter, model.ops(subgraph), inputs, outputs)
