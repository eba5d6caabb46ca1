"""Looks up TensorFlow's private names, with a clear error if the user's release lacks one."""

import functools
import pkgutil
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow

tf = import_tensorflow()

WORKING_RELEASES = "2.19 to 2.22"


@functools.cache
def private(feature: str, name: str) -> Any:
    """Returns the object `tensorflow.<name>`, or raises RequestError if this release lacks it.

    `feature` tells the user what needs the name, as in "converting a model".
    """
    try:
        return pkgutil.resolve_name(f"tensorflow.{name}")
    except (ImportError, AttributeError):
        raise _lacking(feature, f"tensorflow.{name}") from None


def set_private(feature: str, owner: Any, **attributes: Any) -> None:
    """Sets private attributes of a TensorFlow object, and raises RequestError if one does not exist.

    A plain assignment would silently create an attribute that this release never reads.
    """
    for name, value in attributes.items():
        if not hasattr(owner, name):
            raise _lacking(feature, f"{type(owner).__name__}.{name}")
        setattr(owner, name, value)


def _lacking(feature: str, name: str) -> RequestError:
    return RequestError(
        f"TensorFlow {tf.__version__} lacks {name}, which rules_tflite needs for {feature}. "
        f"Use a release from {WORKING_RELEASES}."
    )
