"""What a source model answers besides its outputs. Nothing here needs TensorFlow."""

from dataclasses import dataclass

from tflite_testing._base.errors import RequestError

# Temporary folders start with this, so that their random names can be taken out of a log.
SCRATCH_PREFIX = "tflite_source_"


@dataclass(frozen=True)
class Traits:
    """What a signature does besides computing outputs from inputs; ops are named by type."""

    stateful: bool = False
    random_ops: tuple[str, ...] = ()
    file_ops: tuple[str, ...] = ()
    lookup_ops: tuple[str, ...] = ()


class InputsRejected(RequestError):
    """TensorFlow refused the values or the shapes of a sample."""
