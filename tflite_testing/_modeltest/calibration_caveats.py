"""What the samples that a model was calibrated on mean for its verdict."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tflite_testing._convert.facts import ConversionFacts
from tflite_testing._core.files import files_below
from tflite_testing._core.results import RunResult
from tflite_testing._inputs.plan import Plan


def calibration_caveats(
    facts: ConversionFacts, calibration_data: tuple[Path, ...], plan: Plan, runs: tuple[RunResult, ...]
) -> Iterator[str]:
    if facts.synthetic_signatures:
        measured = {output.signature for run in runs for output in run.outputs if output.accuracy}
        which = f" in {', '.join(facts.synthetic_signatures)}" if "real" in facts.calibrated_on.values() else ""
        unknown = "" if measured >= set(facts.synthetic_signatures) else ", so its accuracy on real data is unknown"
        yield f"the model was calibrated on synthetic samples{which}{unknown}"
    if "real" in facts.calibrated_on.values() and (recorded := plan.recorded):
        tested = {file for key in plan.samples if recorded.names(key) for file, _ in recorded.files(key)}
        if shared := _files_in_both(tested, calibration_data):
            where = "" if shared == len(tested) else f" ({shared:,} of {len(tested):,} test files)"
            yield (
                f"the model was calibrated and tested on the same samples{where}, so it may do worse on new data: "
                "keep calibration_data apart from input_data"
            )


def _files_in_both(tested: set[Path], calibration_data: tuple[Path, ...]) -> int:
    """Counts the test files that are also calibration files, or copies of them."""
    by_size = defaultdict(list)
    for path in calibration_data:
        for file in files_below(path) if path.is_dir() else [path]:
            if file.is_file():
                by_size[file.stat().st_size].append(file)
    digests = functools.cache(lambda size: {_digest(file) for file in by_size[size]})
    return sum((size := file.stat().st_size) in by_size and _digest(file) in digests(size) for file in tested)


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.digest()
