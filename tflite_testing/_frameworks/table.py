"""Loads a source model of any format. Importing this module does not import TensorFlow."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tflite_testing._core import user_code
from tflite_testing._frameworks.tensorflow import keras_2
from tflite_testing._frameworks.tensorflow.formats import Format, identify
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.add_ons import KERAS_2, import_add_on
from tflite_testing._workers.child import Resident

if TYPE_CHECKING:
    from tflite_testing._frameworks.tensorflow.source import Source


@dataclass
class Stages:
    """The latest of what a source's conversions share, each by what it was made from."""

    calibrated: dict[bytes, bytes] = field(default_factory=dict)
    in_float: dict[Hashable, bytes] = field(default_factory=dict)


class OpenSource:
    """A source as it is now, for a worker to load once. A wrong file is refused before TensorFlow is imported."""

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.format, path = identify(options.tensorflow_model)
        keras_2.is_for_tf_keras(self.format, path)  # Here the user sees any download.
        self.loaded = Resident(load_source, (options,))
        self.stages = Resident(Stages)


def load_source(options: SourceOptions, forward_compatible: bool = False) -> Source:
    from tflite_testing._frameworks.tensorflow.graph_def import load_graph_def
    from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
    from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource

    kind, path = identify(options.tensorflow_model)
    if keras_2.is_for_tf_keras(kind, path):
        import_add_on(KERAS_2)  # The user's own layers build on it.
    user_code.import_py_srcs(options.py_srcs)  # After TensorFlow, which they might import with other settings.
    if kind is Format.GRAPH_DEF:
        return load_graph_def(path, options)
    if kind is Format.SAVED_MODEL:
        return SavedModelSource(path, options)
    from tflite_testing._frameworks.tensorflow.keras_file import KerasSource

    with forward_compatibility(forward_compatible):
        return KerasSource(path, kind, options)
