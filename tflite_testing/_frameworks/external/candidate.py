"""A part of a PyTorch or ONNX model as a shrink candidate."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tflite_testing._core.calls import Call
from tflite_testing._core.tensors import Signature, Tensors, numpy_dtype
from tflite_testing._frameworks.candidate import ShrinkCandidate, SourceCandidate, TensorValues
from tflite_testing._frameworks.external.piece import Piece, PieceOp, Written, run_piece, write_piece
from tflite_testing._frameworks.external.program import Toolchain
from tflite_testing._workers.worker import Worker

_MAX_TYPES_IN_ERROR = 3
_NEIGHBOURHOODS = 2  # How many times the ops around a suspect are added.


@dataclass(frozen=True)
class ProgramCandidate(SourceCandidate[PieceOp]):
    """A shrink candidate made of a program's ops. `editor` and `header` are those of its Piece.

    In the source's worker, `call_in` calls a function in `python`, which has the framework imported already.
    """

    editor: str
    header: bytes
    tools: Toolchain
    python: Path
    call_in: Callable[..., Any]

    @property
    def has_state(self) -> bool:
        return any(not node.results for node in self.nodes)

    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        needed = replace(replace(self, outputs=tuple(keys)).pruned(), inputs=self.inputs)
        if (rows := worker.call(self.call_in, self.python, run_piece, needed.piece(), self.samples())) is None:
            return None
        return {key: ([row[f"y{n}"] for row in rows], self.open_axes.get(key, ())) for n, key in enumerate(keys)}

    def write(self, path: Path, worker: Worker) -> Written | None:
        """Saves the candidate as a model file, or returns None if the framework rejects it or one of its samples."""
        return worker.call(self.call_in, self.python, write_piece, self.piece(), self.samples(), path)

    def piece(self) -> Piece:
        inputs = {f"x{number}": key for number, key in enumerate(self.inputs)}
        outputs = {f"y{number}": key for number, key in enumerate(self.outputs)}
        open_axes = {key: self.open_axes[key] for key in self.inputs if self.open_axes.get(key)}
        return Piece(self.editor, self.nodes, self.values, inputs, outputs, open_axes, header=self.header)

    def resized(self, old: int, new: int) -> ShrinkCandidate | None:
        candidate = super().resized(old, new)
        if not any(old in node.sizes for node in self.nodes):
            return candidate
        nodes = (replace(node, sizes=tuple(new if size == old else size for size in node.sizes)) for node in self.nodes)
        return replace(self, nodes=tuple(nodes), values=(candidate or self).constants())

    def hidden_weights(self) -> str | None:
        return " and ".join(sorted({node.hidden for node in self.nodes} - {""})) or None

    def data_operands(self) -> set[str]:
        return {key for node in self.nodes for key in node.inputs if key not in node.settings}

    def likely_parts(self, layer: str, origin: str, error: str) -> Iterator[Sequence[int]]:
        """Yields the indices of small sets of ops that probably contain the bug, which saves converting all the rest.

        A diagnosis may name a `layer` and an `origin`, and `error` is what a converter or a runtime said. With no
        other lead, the suspect is a write to the state.
        """
        nodes = dict(enumerate(self.nodes))
        named = [
            index for index, node in nodes.items() if layer and node.layer == layer and origin in ("", node.origin)
        ]
        words = set(re.findall(r"[^\W_]+", error.lower()))
        mentioned = [index for index, node in nodes.items() if node.op.lower().partition("_")[0] in words]
        # A converter stops at the first op that it cannot convert, and the longer a name, the less it occurs by chance.
        first_of_type = {nodes[index].op: index for index in reversed(mentioned)}
        if not named:
            yield from ([first_of_type[op]] for op in sorted(first_of_type, key=len)[::-1][:_MAX_TYPES_IN_ERROR])
        if not named and not error and self.has_state:
            variable = next(node.inputs[0] for node in self.nodes if not node.results)
            named = [index for index, node in nodes.items() if variable in node.inputs]
        for _ in range(1 + _NEIGHBOURHOODS if named else 0):
            if len(named) < len(nodes):
                yield named
            touched = {key for index in named for key in (*nodes[index].inputs, *nodes[index].results)}
            named = [index for index, node in nodes.items() if touched.intersection(node.inputs + node.results)]


def program_candidate(
    whole: Piece,
    tools: Toolchain,
    python: Path,
    call_in: Callable[..., Any],
    own: Signature,
    calls: tuple[Call, ...],
    samples: list[Tensors],
    outputs: Collection[str],
) -> ProgramCandidate:
    """Returns the ops that compute `outputs`, from the piece of a whole program with the signature `own`."""
    inputs = {
        key: [sample[name].astype(numpy_dtype(own.inputs[name].dtype), copy=False) for sample in samples]
        for name, key in whole.inputs.items()
    }
    return ProgramCandidate(
        calls=calls,
        inputs=inputs,
        synthetic=frozenset(),
        fed=frozenset(inputs),
        nodes=whole.ops,
        values=whole.constants,
        outputs=tuple(dict.fromkeys(whole.outputs[name] for name in outputs)),
        open_axes=whole.open_axes,
        varying=whole.varying,
        editor=whole.editor,
        header=whole.header,
        tools=tools,
        python=python,
        call_in=call_in,
    ).pruned()
