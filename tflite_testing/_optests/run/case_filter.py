"""Which cases a run takes: --filter, --forms, and Bazel's --test_filter and sharding."""

import os
import re
from dataclasses import dataclass

from tflite_testing._core.errors import RequestError
from tflite_testing._core.sharding import bazel_shard
from tflite_testing._options.parsing import parse_choice

FORMS = ("float", "int8", "int16x8", "dynamic", "float16", "other")


@dataclass(frozen=True)
class CaseFilter:
    filters: tuple[str, ...]
    shard: int = 0
    shard_count: int = 1
    forms: tuple[str, ...] = ()  # Empty for all.

    @classmethod
    def from_environment(cls, flag: str | None, forms: str | None = None) -> "CaseFilter":
        filters = tuple(filter(None, [flag, os.environ.get("TESTBRIDGE_TEST_ONLY")]))
        names = filter(None, (word.strip().lower() for word in (forms or "").split(",")))
        chosen = tuple(parse_choice(name, FORMS, "--forms: there is no form") for name in names)
        return cls(filters, *bazel_shard(), chosen)

    def takes(self, label: str) -> bool:
        return all(_finds(text, label) for text in self.filters)

    def in_shard(self, position: int) -> bool:
        return position % self.shard_count == self.shard

    def matches_nothing(self, some_label: str) -> RequestError:
        case = f"No case of the form {' or '.join(self.forms)}" if self.forms else "No case"
        if not self.filters:
            return RequestError(f"{case} is there to run. Widen --forms.")
        return RequestError(
            f"{case} matches the filter {' and '.join(map(repr, self.filters))}. "
            f"A filter is a part of a label, such as {some_label}."
        )


def _finds(text: str, label: str) -> bool:
    """A filter is a part of a label, in which `*` is any text; or else a regular expression.

    Labels are full of brackets, so a pasted one must not be read as a regular expression alone.
    """
    if re.search(re.escape(text.replace(" ", "")).replace(r"\*", ".*"), label):
        return True
    if re.search(r"=[\[(]", text):
        return False
    try:
        return re.search(text, label) is not None
    except re.error:
        return False
