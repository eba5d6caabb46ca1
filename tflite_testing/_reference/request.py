"""Describes which reference a test uses, and on which samples."""

import dataclasses
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._options.table import DeviceOptions, InputOptions, ModelOptions, RunOptions, SourceOptions


class UnrunnableReference(RequestError):
    """The runtime cannot run reference_tflite_model on any input. The exception's argument is the reason."""

    def __str__(self) -> str:
        return (
            f"The reference_tflite_model cannot be run: {self.args[0]}\n"
            "The failure is in the reference model, which runs on builtin kernels. If only a delegate supports that "
            "op, record the correct outputs elsewhere, and give them as expected_outputs."
        )


@dataclass(frozen=True)
class ReferenceRequest:
    """The options that determine a reference's outputs.

    The reference is the one that `models` names, or else the source. In both cases, `source` selects the signatures,
    inputs and outputs to test.
    """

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
            raise RequestError("expected_outputs needs the samples that produced them. Give those as input_data.")
        if models.expected_outputs and (run.replay or run.input_kinds != ("random",)):
            raise RequestError("expected_outputs covers only input_data. Leave out --replay and input_kinds.")
        if self.source.model is None and (self.is_source or models.tflite_model is None):
            raise RequestError("Give the source as --model, or the model to test as --tflite_model.")

    @property
    def is_source(self) -> bool:
        """Whether the source model itself is the reference."""
        return not self.models.references()

    def describe(self) -> str:
        """Returns the reference's name for messages: its file or its function."""
        if paths := self.models.expected_outputs:
            return f"{paths[0]} and {len(paths) - 1} more files" if len(paths) > 1 else str(paths[0])
        if self.is_source:
            return self.source.name
        return self.models.reference_function or model_name(self.models.reference_tflite_model)

    def identity(self) -> str:
        """Returns a checksum of the request, which tells whether a cached reference fits it.

        Files count by name and content, not by path, since a build action and a test see different paths.
        """
        named = [self.source.model, *self.source.py_srcs, *self.run.input_data, self.run.replay]
        files = [path for path in named if isinstance(path, Path)]
        settings = (
            dataclasses.replace(self.source, model=None, py_srcs=(), framework_python=None, framework_runtimes=()),
            dataclasses.replace(self.inputs, calibration_data=()),
            dataclasses.replace(self.run, input_data=(), labels=None, replay=None),
            self.run.labels,
        )
        return f"{zlib.crc32(repr(settings).encode(errors='replace')):08x}-{len(files)}-{_checksum(files):08x}"


def model_name(model: Path | bytes | None) -> str:
    """Returns how messages name a model: by its path, or by its size if it is in memory."""
    return f"a TFLite model of {len(model):,} bytes in memory" if isinstance(model, bytes) else str(model)


def _checksum(paths: Iterable[Path], checksum: int = 0) -> int:
    for path in paths:
        if path.is_dir():
            checksum = _checksum((path / name for name in sorted(os.listdir(path))), checksum)
        elif path.is_file():  # A missing file is reported later, by the code that reads it.
            checksum = zlib.crc32(os.fsencode(path.name), checksum)
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    checksum = zlib.crc32(chunk, checksum)
    return checksum
