"""What `tune` has tried, as a table that grows while it searches."""

from tflite_testing._base.prose import counted
from tflite_testing._debug.tuning.candidates import Trial
from tflite_testing._modeltests.tune import Stage

_ROW = "{:>13} {:>8} {:>12} {:>7} {:>9}  {:<7} {}"
_HEADINGS = ("Bytes", "Of float", "Integer MACs", "dB", "Accuracy", "Limits", "Conversion")


def title(trial: Trial) -> str:
    options = trial.options
    kind = options.recipe.name if options.recipe else options.quantization or "float"
    return f"{kind} with {counted(len(options.float_layers), 'layer')} in float" if options.float_layers else kind


class Table:
    def __init__(self) -> None:
        self._float_size = 0

    def show(self, stage: Stage, trial: Trial) -> None:
        if stage == "float":
            self._float_size = trial.size
            print(f"Searching on {_samples(trial)}.\n\n{_ROW.format(*_HEADINGS)}")
        elif stage == "unseen":
            print(f"\nThe smallest that meets the limits, on {_samples(trial)} that the search did not use:")
        if stage == "whole test":
            print(f"It fails the whole test. {trial.problem}\n", flush=True)
        else:
            print(self._row(trial) + "\n" * (stage == "unseen" and bool(trial.problem)), flush=True)

    def _row(self, trial: Trial) -> str:
        share, db, accuracy = trial.quantized_share, trial.sqnr_db, trial.accuracy
        row = _ROW.format(
            f"{trial.size:,}" if trial.model else "",
            f"{trial.size / self._float_size:.0%}" if trial.model else "",
            "" if share is None else f"{share:.0%}",
            "" if db is None else f"{db:.1f}",
            accuracy.show(accuracy.model) if accuracy else "",
            "missed" if trial.problem else "met",
            title(trial),
        )
        return f"{row}\n{'':>14}{trial.problem}" if trial.problem else row


def _samples(trial: Trial) -> str:
    counts = trial.checks[0].reference.plan.count_samples() if trial.checks else {}
    return counted(counts.get("recorded") or counts.get("random", 0), "sample")
