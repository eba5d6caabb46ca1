"""Links from the generated pages to docs/known_faults.md."""

from collections.abc import Iterable

from scripts.markdown import anchor_of
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS

# An archive holds a known failure's reason, which for the shipped sets is a fault's cause.
NAMES_BY_CAUSE = {fault.cause: name for name, fault in KNOWN_BUGS.items()}


def fault_links(causes: Iterable[str]) -> str:
    names = sorted(NAMES_BY_CAUSE[cause] for cause in causes)
    return ", ".join(f"[{name}](known_faults.md#{anchor_of(KNOWN_BUGS[name].title)})" for name in names)
