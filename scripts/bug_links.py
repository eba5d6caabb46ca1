"""Links from the other generated pages to docs/generated/known_bugs.md."""

from collections.abc import Iterable

from scripts.markdown import anchor_of
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS

# An archive stores only a known failure's reason, which in the shipped sets is the cause of a known bug.
NAMES_BY_CAUSE = {bug.cause: name for name, bug in KNOWN_BUGS.items()}


def bug_links(causes: Iterable[str]) -> str:
    """Returns comma-separated Markdown links to the known bugs that have these causes."""
    names = sorted(NAMES_BY_CAUSE[cause] for cause in causes)
    return ", ".join(f"[{name}](known_bugs.md#{anchor_of(KNOWN_BUGS[name].title)})" for name in names)
