"""Reads the commands in the manual's pages, and the output shown below them."""

import itertools
import re
import textwrap


def blocks(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in found]


def commands(blocks):
    """Yields each command with its shown output: the text block that follows it, or an empty string."""
    for (language, text), (next_language, next_text) in itertools.pairwise([*blocks, ("", "")]):
        if language == "sh":
            *earlier, last = text.replace("\\\n", "").splitlines()
            yield from ((line, "") for line in earlier)
            yield last, next_text if next_language == "text" else ""


def assert_shows(output, shown):
    """Asserts that each shown line is in the output. `...` matches any text, and numbers may differ between CPUs."""

    def outline(text):
        return re.sub(r" +", " ", re.sub(r"-?\d[\d,.e+-]*", "0", text))

    for line in filter(None, map(str.strip, shown.splitlines())):
        pattern = ".*".join(re.escape(outline(part)) for part in line.split("..."))
        assert re.search(pattern, outline(output)), f"{line}\nis not in\n{output}"
