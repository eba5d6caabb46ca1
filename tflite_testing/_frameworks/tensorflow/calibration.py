"""The shrinker's name for a source's calibration samples."""

from collections.abc import Iterator

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.protocol import Source
from tflite_testing._options.table import InputOptions


def samples_for(source: Source, inputs: InputOptions) -> Iterator[tuple[str, Tensors]]:
    return source.calibration_data(inputs).samples()
