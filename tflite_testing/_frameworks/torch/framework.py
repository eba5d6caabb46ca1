"""PyTorch's row of the table of frameworks."""

from pathlib import Path

from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.external.program import Toolchain
from tflite_testing._frameworks.torch import archive
from tflite_testing._options.table import SourceOptions


class PyTorch(ExternalFramework):
    """Loads .pt2 files. It also recognizes PyTorch's other formats, in order to say how to export them."""

    tools = Toolchain(
        title="PyTorch",
        runtime="torch",
        suffix=".pt2",
        modules=("torch", "litert_torch"),
        requirements="litert-torch",
        opener="tflite_testing._frameworks.torch.program",
        keeps_layouts=True,
    )

    def recognizes(self, model: Path | bytes) -> bool:
        return archive.format_of(model) is not None

    def check_file(self, path: Path, options: SourceOptions) -> None:
        archive.ProgramArchive(path, options.allow_unsafe_torch)
