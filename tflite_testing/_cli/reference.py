"""Computes a model test's reference ahead of its tests, as a build action. Private to the Bazel rules.

Whatever keeps it from doing so, short of a kill or a full disk, leaves an empty file: each test then computes the
reference itself, and reports what is wrong.
"""

import contextlib
import tempfile
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_bytes
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import reference_flags
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._process.worker import Worker
from tflite_testing._reference.reference import compute
from tflite_testing._source.load import OpenSource

_OUTPUT_FLAG = "--output_file="


def define_flags(flags: FlagValues) -> None:
    reference_flags.define(flags)
    flag_tools.string(flags, "output_file", "Where to write the reference.")


def on_wrong_flags(error: RequestError, argv: list[str]) -> int:
    outputs = [word.removeprefix(_OUTPUT_FLAG) for word in argv if word.startswith(_OUTPUT_FLAG)]
    if not outputs:
        raise error
    write_bytes(Path(outputs[-1]), b"")
    return 0


def run(flags: FlagValues, arguments: list[str]) -> int:
    output = flag_tools.path(flags, "output_file")
    if output is None:
        raise RequestError("Give --output_file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as folder,
        Worker(echo_logs=flags.verbose) as worker,
        contextlib.suppress(RequestError),
    ):
        request, model = reference_flags.read(flags), flag_tools.path(flags, "tflite_model")
        # A conversion that failed leaves an empty model, and the other modes still need their reference.
        signatures = Flatbuffer.read(model).signatures() if model and model.stat().st_size else None
        partial = Path(folder, output.name)
        if request.is_tensorflow and compute(
            worker, OpenSource(request.source).loaded, partial, request, signatures, for_cache=True
        ):
            partial.replace(output)
            return 0
    write_bytes(output, b"")
    return 0
