"""Prints the results of the `random` part. Each report returns whether its goals are met."""

from collections import Counter, defaultdict

from benchmarks.verdicts.trials import MIN_LOCATED, Trial

_MIN_CAUGHT, _MAX_MISLOCATED = 0.99, 0.01
_GRADES = ("right", "a range", "none", "wrong")
_REFERENCES = ("the source", "the float file")


def _row(label: str, trials: list[Trial]) -> str:
    planted = Counter(trial.outcome for trial in trials if trial.bug)
    correct = Counter(trial.outcome for trial in trials if not trial.bug)
    cells = [
        f"{planted['bug']} of {planted.total() - planted['no effect']}",
        planted["no effect"],
        f"{correct['bug']} of {correct.total() - correct['no conversion']}",
        correct["rounding"],
        correct["no conversion"],
    ]
    return f"| {label} | {' | '.join(map(str, cells))} |"


def report_detection(trials: list[Trial], verbose: bool) -> bool:
    missed = [trial for trial in trials if trial.bug and trial.outcome in ("pass", "rounding")]
    alarms = [trial for trial in trials if not trial.bug and trial.outcome == "bug"]
    for trial in (*missed, *alarms):
        what = f"Missed: {trial.bug} at " if trial.bug else "False alarm"
        summary = trial.detail.partition("\n")[0] if trial.bug else ""
        print(f"{trial.model}, {trial.quantization}. {what}{trial.detail if verbose else summary}")
    print("\n| | Bugs caught | Without effect | False alarms | Degraded by rounding | Not converted |")
    print("|---" * 6 + "|")
    for label in dict.fromkeys(trial.quantization for trial in trials):
        print(_row(label, [trial for trial in trials if trial.quantization == label]))
    print(_row("All", trials))
    caught = sum(trial.outcome == "bug" for trial in trials if trial.bug)
    converted = sum(trial.outcome != "no conversion" for trial in trials if not trial.bug)
    rate = caught / max(caught + len(missed), 1)
    print(f"\nCaught: {rate:.1%}. False alarms: {len(alarms) / max(converted, 1):.1%}.")
    return rate >= _MIN_CAUGHT and not alarms


def report_locations(trials: list[Trial], verbose: bool) -> bool:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for trial in trials:
        for reference, (grade, text) in zip(_REFERENCES, trial.locations, strict=False):
            counts[f"{'Float' if trial.quantization == 'float' else 'Quantized'}, against {reference}"][grade] += 1
            if grade in _GRADES[1:]:
                where = f"{trial.bug} at {trial.detail.splitlines()[0]}"
                print(f"{trial.model}, {trial.quantization}, against {reference}. Op named: {grade}, for {where}")
                if verbose:
                    print(text)
    print("\n| | Caught | The right op | A range of ops | No op | A wrong op |\n" + "|---" * 6 + "|")
    is_met = True
    for label, count in sorted(counts.items()):
        caught = sum(count[grade] for grade in _GRADES)
        cells = (f"{count[grade]} ({count[grade] / max(caught, 1):.1%})" for grade in _GRADES)
        print(f"| {label} | {caught} | {' | '.join(cells)} |")
        is_met &= count["right"] >= MIN_LOCATED * caught and count["wrong"] < _MAX_MISLOCATED * max(caught, 1)
    return is_met
