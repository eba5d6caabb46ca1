"""Finds or installs the Python in which an external framework runs, and loads a source there."""

import abc
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.external.program import Toolchain
from tflite_testing._frameworks.protocol import Framework, Source
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._workers.runtimes import install
from tflite_testing._workers.worker import Worker


class ExternalFramework(Framework):
    """A framework whose models are loaded as a `Program`, in a Python that has its packages."""

    tools: Toolchain

    def converter(self) -> str:
        return self.tools.converter

    @abc.abstractmethod
    def check_file(self, path: Path, options: SourceOptions) -> None:
        """Raises RequestError for an unusable file, without the framework, so that nothing is installed for it."""

    def check(self, options: SourceOptions) -> None:
        if not isinstance(options.model, Path):
            raise RequestError(
                f"Give the {self.tools.title} model as the path of a {self.tools.suffix} file, not as bytes."
            )
        self.check_file(options.model, options)
        self.set_up(options, f"{options.model} is a model from {self.tools.title}")

    def checked_python(self, options: SourceOptions) -> Path:
        """Returns a Python that has the framework and its converter, for a command that has no model file."""
        from tflite_testing._frameworks.external.source import require_modules

        self.set_up(options, f"This command needs {self.tools.title}")
        with Worker(python=self.python(options)) as worker:
            require_modules(self.tools, self.python(options), worker, self.tools.modules)
        return self.python(options)

    def set_up(self, options: SourceOptions, need: str) -> None:
        """Installs the pinned runtime, unless another Python is to be used. `need` says what needs it."""
        if options.framework_python is None and not self._is_importable(options):
            otherwise = f"Run `pip install {self.tools.requirements}`, here or in the Python of --framework_python."
            if not install.can_provide(self.tools.runtime, options.framework_runtimes):
                raise RequestError(
                    f"{need}, and this environment lacks "
                    f'{self.tools.requirements}. In a BUILD file, set framework = "{self.tools.title.lower()}", so '
                    "that the rules fetch a runtime. With `bazel run`, give --framework_python."
                )
            install.set_up_runtime(self.tools.runtime, options.framework_runtimes, otherwise)

    def load(self, options: SourceOptions, conversion: ConversionOptions | None = None) -> Source:
        from tflite_testing._frameworks.external.source import ExternalSource

        return ExternalSource(self.tools, self.python(options), options)

    def python(self, options: SourceOptions) -> Path:
        """Returns the Python that runs the framework: the user's choice, this one, or that of the pinned runtime."""
        if options.framework_python:
            return options.framework_python
        if self._is_importable(options):
            return Path(sys.executable)
        return Path(install.python_command(install.runtime_folder(self.tools.runtime, options.framework_runtimes))[0])

    def conversion_notes(self, options: SourceOptions, conversion: ConversionOptions) -> Iterator[str]:
        yield from super().conversion_notes(options, conversion)
        if conversion.allows_flex:
            yield f"SELECT_TF_OPS has no effect: a {self.tools.title} source gets no Flex ops."

    def _is_importable(self, options: SourceOptions) -> bool:
        """Says whether this Python has the framework. It may lack the converter only if no runtime is to be had."""
        has_runtime = install.is_supported() and install.can_provide(self.tools.runtime, options.framework_runtimes)
        return all(map(importlib.util.find_spec, self.tools.modules if has_runtime else self.tools.modules[:-1]))
