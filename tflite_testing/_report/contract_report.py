"""Writes `contract.json`, a contract's result for the summary and the sign-off. docs/formats.md lists its fields."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.strict_json import dumps, plain

CONTRACT_JSON = "contract.json"
CONTRACT_FORMAT, CONTRACT_VERSION = "tflite-testing contract", 1
_BEGINNING = re.compile(rf'\{{\s*"format": ?"{CONTRACT_FORMAT}"'.encode())


def write_contract_report(
    folder: Path, name: str, checks: Sequence[dict[str, Any]] = (), size: int | None = None, sha256: str | None = None
) -> None:
    """Writes a contract's report. One without checks has not passed, and stands for a run that did not finish.

    Raises RequestError instead of overwriting a file that this package did not write.
    """
    path = folder / CONTRACT_JSON
    if path.is_file() and path.stat().st_size and not _BEGINNING.match(path.read_bytes()):
        raise RequestError(
            f"--report_dir is {folder}, where the report would overwrite {CONTRACT_JSON}, which tflite-testing did not "
            "write. Choose another folder."
        )
    report = {
        "format": CONTRACT_FORMAT,
        "version": CONTRACT_VERSION,
        "passed": bool(checks) and all(check["passed"] for check in checks),
        "name": name,
        "model_bytes": size,
        "model_sha256": sha256,
        "checks": checks,
    }
    write_text(path, dumps(plain(report)) + "\n")
