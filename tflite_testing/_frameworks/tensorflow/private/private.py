"""Looks up private names, which a TensorFlow of the user's choice may lack."""

import functools
import pkgutil
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()

WORKING_RELEASES = "2.19 to 2.22"


@functools.cache
def private(feature: str, name: str) -> Any:
    """What `tensorflow.<name>` is. `feature` is what needs it, as in "converting a model"."""
    try:
        return pkgutil.resolve_name(f"tensorflow.{name}")
    except (ImportError, AttributeError):
        raise _lacking(feature, f"tensorflow.{name}") from None


def set_private(feature: str, owner: Any, **attributes: Any) -> None:
    """Python would set an attribute that nothing reads any more, and say nothing."""
    for name, value in attributes.items():
        if not hasattr(owner, name):
            raise _lacking(feature, f"{type(owner).__name__}.{name}")
        setattr(owner, name, value)


def _lacking(feature: str, name: str) -> RequestError:
    return RequestError(
        f"TensorFlow {tf.__version__} lacks {name}, which rules_tflite needs for {feature}. "
        f"Use a release from {WORKING_RELEASES}."
    )
