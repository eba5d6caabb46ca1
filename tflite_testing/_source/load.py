"""Loads a source model of any format. Importing this module does not import TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflite_testing._base import user_code
from tflite_testing._base.options import SourceOptions
from tflite_testing._process.child import Resident
from tflite_testing._source.formats import Format, identify

if TYPE_CHECKING:
    from tflite_testing._source.source import Source


class OpenSource:
    """A source as it is now, for a worker to load once. A wrong file is refused before TensorFlow is imported."""

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.format = identify(options.tensorflow_model)[0]
        self.loaded = Resident(load_source, (options,))
        self.calibrations: Resident[dict[bytes, bytes]] = Resident(dict)


def load_source(options: SourceOptions, forward_compatible: bool = False) -> Source:
    from tflite_testing._source.graph_def import load_graph_def
    from tflite_testing._source.saved_model import SavedModelSource
    from tflite_testing._tf.forward_compat import forward_compatibility

    kind, path = identify(options.tensorflow_model)
    user_code.import_py_srcs(options.py_srcs)  # After TensorFlow, which they might import with other settings.
    if kind is Format.GRAPH_DEF:
        return load_graph_def(path, options)
    if kind is Format.SAVED_MODEL:
        return SavedModelSource(path, options)
    from tflite_testing._source.keras_file import KerasSource

    with forward_compatibility(forward_compatible):
        return KerasSource(path, kind, options)
