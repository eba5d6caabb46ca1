"""A sample of PyTorch's op database, as the plain data that leaves the framework's Python."""

from dataclasses import dataclass

import numpy as np

from tflite_testing._core.errors import ConversionFailed

# The most samples of each type that an op is tested on. An op gets complex64 only if it takes none of the others.
SAMPLES_PER_TYPE = {"float32": 8, "int32": 2, "int64": 1, "int16": 1, "int8": 1, "uint8": 1, "bool": 1, "complex64": 4}


@dataclass(frozen=True)
class SampleValues:
    """The inputs of one call, and PyTorch's outputs for them."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class OpSample:
    """One call of an op. It has either a `model`, or the reason why it is `left_out`.

    Attributes:
      number: Its position among the database's samples for this op and type.
      call: The arguments, in a few words.
      rounded: For a float32 sample, the same call with each input rounded to 256 levels, as in int8.
      noise: For a single float output, how much of it is only rounding: an error that is no bug.
    """

    op: str
    dtype: str
    number: int
    call: str = ""
    left_out: str | None = None
    values: SampleValues | None = None
    rounded: SampleValues | None = None
    noise: float = 0.0
    model: bytes | ConversionFailed | None = None
