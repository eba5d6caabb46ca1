"""Removes the user's real samples from a result, because reports get published."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_testing._core.files import files_below
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.results import OutputResult, Result

SAMPLE_FLAGS = ("input_data", "calibration_data", "expected_outputs")
HIDDEN = "(hidden)"
_HIDDEN_FLAGS = tuple(f"--{name}=" for name in (*SAMPLE_FLAGS, "input_values"))


def without_samples(result: Result, sample_paths: Iterable[Path]) -> Result:
    """Returns the result without the images, paths, labels and output values of real samples.

    Output values are removed because in many models, such as autoencoders and tokenizers, they reveal the input.
    """
    runs = [replace(run, replay=_without_flags(run.replay)) for run in result.runs]
    if "recorded" in result.samples.counts:
        runs = [
            replace(
                run,
                outputs=tuple(map(_without_details, run.outputs)),
                findings=tuple(map(_without_values, run.findings)),
            )
            for run in runs
        ]
    public = replace(result, runs=tuple(runs), shrink=_without_flags(result.shrink))
    texts: list[str] = []
    _map_texts(public, texts.append)
    hide = path_hider(sample_paths, "\n".join(set(texts)))
    return replace(_map_texts(public, hide), name=result.name, model=result.model)


def path_hider(sample_paths: Iterable[Path], whole_text: str) -> Callable[[str], str]:
    """Returns a function that hides the sample paths, and the files below them, in any piece of `whole_text`."""
    spellings = set()
    for root in sample_paths:
        for path in [root, *files_below(root)] if root.is_dir() else [root]:
            if path.name in whole_text:
                endings = (Path(*path.parts[start:]) for start in range(len(path.parts)))
                # A bare word, such as a folder named "images", may be an ordinary word of a message.
                spellings |= {str(ending) for ending in endings if ending.suffix or len(ending.parts) > 1}
                if path != root and not (path.name.isalpha() or path.name.isdigit()):
                    spellings.add(path.name)
    found = sorted((text for text in spellings if text in whole_text), key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, found))})(?![\w-])")
    return lambda text: pattern.sub(HIDDEN, text) if found else text


def _without_details(output: OutputResult) -> OutputResult:
    evidence = replace(
        output.evidence,
        worst_values=tuple(replace(value, expected=HIDDEN, actual=HIDDEN) for value in output.evidence.worst_values),
        worst_samples=tuple(replace(sample, place=None, picture=None) for sample in output.evidence.worst_samples),
    )
    return replace(output, evidence=evidence, accuracy=output.accuracy and replace(output.accuracy, flipped=()))


def _without_values(finding: Finding) -> Finding:
    if not isinstance(finding.fact, Fact):
        return finding
    return replace(finding, fact=finding.fact.changed("worst_value", expected=HIDDEN, actual=HIDDEN))


def _without_flags(command: str | None) -> str | None:
    """Hides the values of the flags that name or hold real samples in a shell command."""
    if command is None or not any(flag in command for flag in _HIDDEN_FLAGS):
        return command
    words = (
        f"{word.partition('=')[0]}={HIDDEN}" if word.startswith(_HIDDEN_FLAGS) else word
        for word in shlex.split(command)
    )
    return shlex.join(words)


def _map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """Returns a copy of a nested value in which `change` was applied to every string, except the keys of dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, tuple | list):
        return tuple(_map_texts(item, change) for item in value)
    if isinstance(value, Fact):
        return Fact(value.name, **_map_texts(value.figures, change))
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return replace(value, **{name: _map_texts(getattr(value, name), change) for name in names})
    return value
