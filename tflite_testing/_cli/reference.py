"""Computes a model test's reference outputs in a build action, before its tests run. Only the Bazel rules use it.

On any failure except a killed process or a full disk, it writes an empty file. Each test then computes the reference
itself, and reports the error.
"""

import contextlib
import tempfile
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import conversion_flags, option_flags
from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import write_bytes
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._reference.reference import compute
from tflite_testing._reference.request import ReferenceRequest
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.worker import Worker


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, ReferenceRequest)
    conversion_flags.define(flags)
    flag_tools.string(flags, "output_file", "Where to write the reference.")


def on_usage_error(error: RequestError, given: dict[str, str]) -> int:
    """Writes an empty reference after a flag error, so that the tests report the error and the build succeeds."""
    if "--output_file" not in given:
        raise error
    write_bytes(Path(given["--output_file"]), b"")
    return 0


def run(flags: FlagValues, arguments: list[str]) -> int:
    output = flag_tools.path(flags, "output_file")
    if output is None:
        raise RequestError("Give --output_file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as folder,
        Worker(echo_logs=flags.verbose) as worker,
        contextlib.suppress(RequestError, ModelError),
    ):
        request, path = option_flags.read(flags, ReferenceRequest), flag_tools.path(flags, "tflite_model")
        # A failed conversion leaves an empty model, and the other modes still need their reference.
        model = Flatbuffer.read(path) if path and path.stat().st_size else None
        partial = Path(folder, output.name)
        if request.is_source and compute(
            worker, OpenSource(request.source).loaded, partial, request, model, for_cache=True
        ):
            partial.replace(output)
            return 0
    write_bytes(output, b"")
    return 0
