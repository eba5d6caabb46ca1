"""Small pieces of text that the writers and the formats share."""

import re

from tflite_testing._core.calls import ALL_ZERO, SEARCHED

_SAMPLE_KINDS = {
    ALL_ZERO: "all-zero",
    "recorded": "from test data",
    SEARCHED: "found by search",
    "edge": "edge-case",
    "nonfinite": "non-finite",
}
_METRICS = {"top1": "top-1 accuracy", "top5": "top-5 accuracy", "mae": "mean absolute error"}
# In a finding, each sentence that says how to accept the failure begins with these words.
_ADVICE = re.compile(r"(?:(?<=\.) |\n)(To accept .*?)(?:\.(?=\s)|\.?$)", re.MULTILINE)


def sample_kind_name(kind: str) -> str:
    """Returns the words for a kind of sample, such as "all-zero" for "silence"."""
    return _SAMPLE_KINDS.get(kind, kind)


def metric_name(metric: str) -> str:
    """Returns the words for an accuracy metric, such as "top-1 accuracy" for "top1"."""
    return _METRICS.get(metric, f"score on {metric}")


def capitalized(text: str) -> str:
    """Returns the text with its first letter in upper case, and the other letters unchanged."""
    return text[:1].upper() + text[1:]


def about_output(output: str, summary: str) -> str:
    """Returns an output's name and its summary as whole sentences.

    A summary in lower case continues the name: "Output y has shape [4]". Any other follows a colon.
    """
    separator = " " if summary[:1].islower() else ": "
    return f"Output {output}{separator}{summary.removesuffix('.')}."


def split_advice(message: str) -> tuple[str, list[str]]:
    """Separates a finding's message from its advice, so that a format can show the cause between the two."""
    return _ADVICE.sub("", message), [f"{sentence}." for sentence in _ADVICE.findall(message)]
