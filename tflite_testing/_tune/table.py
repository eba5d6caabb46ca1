"""What `tune` has tried, as a table that grows while it searches."""

from tflite_testing._core.prose import counted
from tflite_testing._tune.candidates import Candidate
from tflite_testing._tune.tuner import Stage

_ROW = "{:>13} {:>8} {:>12} {:>7} {:>9}  {:<7} {}"
_HEADINGS = ("Bytes", "Of float", "Integer MACs", "dB", "Accuracy", "Limits", "Conversion")


def title(candidate: Candidate) -> str:
    options = candidate.options
    kind = options.recipe.name if options.recipe else options.quantization or "float"
    return f"{kind} with {counted(len(options.float_layers), 'layer')} in float" if options.float_layers else kind


class Table:
    def __init__(self) -> None:
        self._float_size = 0

    def show(self, stage: Stage, candidate: Candidate) -> None:
        if stage == "float":
            self._float_size = candidate.size
            print(f"Searching on {_samples(candidate)}.\n\n{_ROW.format(*_HEADINGS)}")
        elif stage == "unseen":
            print(f"\nThe smallest that meets the limits, on {_samples(candidate)} that the search did not use:")
        if stage == "whole test":
            print(f"It fails the whole test. {candidate.problem}\n", flush=True)
        else:
            print(self._row(candidate) + "\n" * (stage == "unseen" and bool(candidate.problem)), flush=True)

    def _row(self, candidate: Candidate) -> str:
        share, db, accuracy = candidate.quantized_share, candidate.sqnr_db, candidate.accuracy
        row = _ROW.format(
            f"{candidate.size:,}" if candidate.model else "",
            f"{candidate.size / self._float_size:.0%}" if candidate.model else "",
            "" if share is None else f"{share:.0%}",
            "" if db is None else f"{db:.1f}",
            accuracy.show(accuracy.model) if accuracy else "",
            "missed" if candidate.problem else "met",
            title(candidate),
        )
        return f"{row}\n{'':>14}{candidate.problem}" if candidate.problem else row


def _samples(candidate: Candidate) -> str:
    counts = candidate.checks[0].reference.plan.count_samples() if candidate.checks else {}
    return counted(counts.get("recorded") or counts.get("random", 0), "sample")
