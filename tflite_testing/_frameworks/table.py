"""The table of frameworks, and the way to open a source of any of them. Nothing here imports a framework."""

from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._frameworks.protocol import Framework, Source
from tflite_testing._frameworks.tensorflow.framework import TensorFlow
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.child import WorkerObject

# The first row that recognizes a model gets it. A GraphDef has no magic number, so TensorFlow takes all the rest.
FRAMEWORKS: list[Framework] = [
    FloatTflite(),
    TensorFlow(),
]


@dataclass
class Stages:
    """The latest float models that went into a quantizer, which a source's later conversions reuse."""

    calibrated: dict[bytes, bytes] = field(default_factory=dict)
    in_float: dict[ConversionOptions, bytes] = field(default_factory=dict)


class OpenSource:
    """A source as it is now, for a worker to load once. A wrong file is refused here, before any worker starts."""

    def __init__(self, options: SourceOptions) -> None:
        self.options = options
        self.framework = framework_of(options.model)
        self.framework.check(options)
        self.loaded = WorkerObject(_load, (self.framework, options))
        self.stages = WorkerObject(Stages)

    def loaded_for(self, conversion: ConversionOptions) -> WorkerObject[Source]:
        """Returns the source to convert, which is usually the one that serves as the reference."""
        if self.framework.loads_anew_for(self.options, conversion):
            return WorkerObject(_load, (self.framework, self.options, conversion))
        return self.loaded


def framework_of(model: Path | bytes | None) -> Framework:
    if model is None:
        raise RequestError("Name the model to convert, with --model.")
    if isinstance(model, Path) and not model.is_dir():
        check_model_file(model, "source model")
    return next(framework for framework in FRAMEWORKS if framework.recognizes(model))


def load_source(options: SourceOptions) -> Source:
    """Loads a source in this process, which then cannot safely fork."""
    return framework_of(options.model).load(options)


def _load(framework: Framework, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
    """A worker keeps one object for each factory, so with this single one it holds one source at a time."""
    return framework.load(options, conversion)
