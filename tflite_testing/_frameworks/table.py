"""Lists the supported frameworks, and opens a source model with the right one, without importing any of them."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._frameworks.onnx.framework import Onnx
from tflite_testing._frameworks.protocol import Framework, Source
from tflite_testing._frameworks.tensorflow.framework import TensorFlow
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._frameworks.torch.framework import PyTorch
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.child import WorkerObject

# The first row that recognizes a model loads it. A GraphDef has no magic number, so TensorFlow is last and accepts all.
FRAMEWORKS: list[Framework] = [
    FloatTflite(),
    PyTorch(),
    Onnx(),
    TensorFlow(),
]


@dataclass
class FloatModelCache:
    """Caches the float model that was last given to a quantizer, for later conversions of the same source."""

    calibrated: dict[bytes, bytes] = field(default_factory=dict)
    in_float: dict[ConversionOptions, bytes] = field(default_factory=dict)


class OpenSource:
    """A handle to a source model, which a worker loads once, on first use. A new handle reads the file again.

    The constructor raises RequestError for an unusable file, before any worker starts.
    """

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.framework = framework_of(options.model)
        self.framework.check(options)
        self.loaded = WorkerObject(_load, (self.framework, options))
        self.stages = WorkerObject(FloatModelCache)

    def loaded_for(self, conversion: ConversionOptions) -> WorkerObject[Source]:
        """Returns the source to use for a conversion, which is usually the one that also runs as the reference."""
        if self.framework.needs_reload_for(self.options, conversion):
            return WorkerObject(_load, (self.framework, self.options, conversion))
        return self.loaded

    def without_rounding(self) -> "OpenSource":
        """Returns a handle to a copy that rounds no activation. Using it raises RequestError if none exists."""
        other = copy.copy(self)
        other.loaded = WorkerObject(_without_rounding, (self.loaded,))
        return other


def framework_of(model: Path | bytes | None) -> Framework:
    """Returns the framework that a model belongs to. Raises RequestError if the model is missing or unreadable."""
    if model is None:
        raise RequestError("Name the model to convert, with --model.")
    if isinstance(model, Path) and not model.is_dir():
        check_model_file(model, "source model")
    return next(framework for framework in FRAMEWORKS if framework.recognizes(model))


def load_source(options: SourceOptions) -> Source:
    """Loads a source model in the current process, which cannot safely fork afterwards."""
    return framework_of(options.model).load(options)


def _without_rounding(source: Source) -> Source:
    if (unrounded := source.without_rounding()) is None:
        raise RequestError("The source cannot be run without rounding its activations.")
    return unrounded


def _load(framework: Framework, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
    """Loads a source model in a worker.

    A worker keeps one object for each factory function. All sources share this one, so a worker holds one at a time.
    """
    return framework.load(options, conversion)
