"""Builds, in one process, the models that a folder lacks. It exits 1 if the proof of a case fails.

python -m benchmarks.verdicts.build FOLDER PARTS GROUP [PART_OF_A_MODEL'S_NAME ...]
"""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.verdicts import elsewhere_models, held_out_rare_models, models, rare_models
from benchmarks.verdicts.building import FalseProof, build_quantized, build_rare
from benchmarks.verdicts.cases import MANIFEST, is_held_out_by_name, is_in_group, is_selected, mark_held_out

_HELD_OUT = {name: dataclasses.replace(model, held_out=True) for name, model in held_out_rare_models.MODELS.items()}

# For each part: its models, the function that builds a model, and the file that marks a model as built.
_PARTS: dict[str, tuple[Mapping[str, Any], Callable[[Any, Path], None], str]] = {
    "random": (models.MODELS, models.export, "saved_model.pb"),
    "rare": (rare_models.MODELS | _HELD_OUT, build_rare, MANIFEST),
    "elsewhere": (elsewhere_models.MODELS, build_quantized, MANIFEST),
}


def build(folder: Path, parts: Sequence[str], group: str, names: Sequence[str]) -> list[str]:
    """Returns a message for each case whose proof fails."""
    errors = []
    for part in parts:
        definitions, build_model, marker = _PARTS[part]
        for name, model in definitions.items():
            held_out = model.held_out if part == "rare" else is_held_out_by_name(part, name)
            if (folder / part / name / marker).exists():
                mark_held_out(folder / part / name, held_out)
            elif is_selected(name, names) and is_in_group(group, held_out):
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        build_model(model, folder / part / name)
                except FalseProof as error:
                    errors.append(f"The proof of {part}/{name} fails. {error}")
    return errors


if __name__ == "__main__":
    sys.exit("\n".join(build(Path(sys.argv[1]), sys.argv[2].split(","), sys.argv[3], sys.argv[4:])) or 0)
