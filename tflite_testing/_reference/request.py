"""What a reference is asked for."""

import dataclasses
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._options.table import DeviceOptions, InputOptions, ModelOptions, RunOptions, SourceOptions


class UnrunnableReference(RequestError):
    """The runtime cannot run reference_tflite_model on any input. The one argument says why."""

    def __str__(self) -> str:
        return (
            f"The reference_tflite_model cannot be run: {self.args[0]}\n"
            "It is the reference that fails here, which runs on builtin kernels. If only a delegate has that op, "
            "record the right outputs elsewhere, and give them as expected_outputs."
        )


@dataclass(frozen=True)
class ReferenceRequest:
    """The reference is one that `models` gives, or else the source. `source` says which part to test."""

    source: SourceOptions
    inputs: InputOptions = field(default_factory=InputOptions)
    run: RunOptions = field(default_factory=RunOptions)
    models: ModelOptions = field(default_factory=ModelOptions)
    device: DeviceOptions = field(default_factory=DeviceOptions)

    def __post_init__(self) -> None:
        models, run = self.models, self.run
        if len(given := models.references()) > 1:
            raise RequestError(f"Both {given[0]} and {given[1]} are given. Keep one reference.")
        if models.expected_outputs and not run.input_data:
            raise RequestError("expected_outputs needs the samples that gave them. Give those as input_data.")
        if models.expected_outputs and (run.replay or run.input_kinds != ("random",)):
            raise RequestError("expected_outputs has answers for input_data alone. Leave out --replay and input_kinds.")
        if self.source.model is None and (self.is_source or models.tflite_model is None):
            raise RequestError("Give the source as --model, or the model to test as --tflite_model.")

    @property
    def is_source(self) -> bool:
        """Says whether the source itself is the reference."""
        return not self.models.references()

    def describe(self) -> str:
        if paths := self.models.expected_outputs:
            return f"{paths[0]}{f' and {len(paths) - 1} more files' if len(paths) > 1 else ''}"
        if self.is_source:
            return self.source.name
        return self.models.reference_function or model_name(self.models.reference_tflite_model)

    def identity(self) -> str:
        """Equal for requests with equal answers. Files count by content: an action and a test see other paths."""
        named = [self.source.model, *self.source.py_srcs, *self.run.input_data, self.run.replay]
        files = [path for path in named if isinstance(path, Path)]
        settings = (
            dataclasses.replace(self.source, model=None, py_srcs=()),
            dataclasses.replace(self.inputs, calibration_data=()),
            dataclasses.replace(self.run, input_data=(), labels=None, replay=None),
            self.run.labels,
        )
        return f"{zlib.crc32(repr(settings).encode(errors='replace')):08x}-{len(files)}-{_checksum(files):08x}"


def model_name(model: Path | bytes | None) -> str:
    return f"a TFLite model of {len(model):,} bytes in memory" if isinstance(model, bytes) else str(model)


def _checksum(paths: Iterable[Path], checksum: int = 0) -> int:
    for path in paths:
        if path.is_dir():
            checksum = _checksum((path / name for name in sorted(os.listdir(path))), checksum)
        elif path.is_file():  # Whoever reads a missing file has the better message.
            checksum = zlib.crc32(os.fsencode(path.name), checksum)
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    checksum = zlib.crc32(chunk, checksum)
    return checksum
