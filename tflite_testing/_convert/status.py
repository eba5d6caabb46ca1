"""The file in which a private conversion records how it ended, for its tests to report."""

import json
from pathlib import Path

from tflite_testing._convert.facts import ConversionFacts
from tflite_testing._core.converter_log import scrub
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._core.files import write_text

VERSION = 3


def record_success(path: Path, facts: ConversionFacts) -> None:
    _write(path, outcome="converted", **vars(facts))


def record_failure(path: Path, error: ConversionFailed | RequestError) -> None:
    if isinstance(error, ConversionFailed):
        _write(path, outcome="failed", message=scrub(error.message), said=scrub(error.said), crashed=error.crashed)
    else:
        _write(path, outcome="refused", message=scrub(str(error)))


def read_status(path: Path) -> ConversionFacts:
    """Returns the facts of a conversion that succeeded, or raises the error of one that did not."""
    try:
        status = json.loads(path.read_bytes())
        if status["version"] != VERSION:
            raise ValueError(f"it has version {status['version']}, not {VERSION}")
        if status["outcome"] == "converted":
            return ConversionFacts(tuple(status["notes"]), status["calibrated_on"], status["may_ship_synthetic"])
        error: Exception = RequestError(status["message"])
        if status["outcome"] != "refused":
            error = ConversionFailed(status["message"], crashed=status["crashed"], said=status["said"])
    except (OSError, ValueError, KeyError, TypeError) as cause:
        raise RequestError(f"Cannot read the conversion's status {path}: {cause}. Convert again.") from None
    raise error


def _write(path: Path, **fields: object) -> None:
    write_text(path, json.dumps({"version": VERSION, **fields}, indent=2) + "\n")
