"""Reads what the accelerator prints, which is the only proof that it ran: without it, LiteRT quietly uses the CPU."""

import re
from collections import defaultdict

ADAPTER = r"Selected adapter: (.*?), arch="
_REFUSALS = re.compile(
    r"not supported by GPU delegate:\n(.*?)^(?:No|\d+) operations will run on the GPU, and (?:all|the remaining) (\d+)",
    re.DOTALL | re.MULTILINE,
)
_COMPLAINT = re.compile(r"^(?:ERROR: |[EF]\d{4} [^\]]*\] )(?!Following operations)(.*)", re.MULTILINE)


def adapter(log: str) -> str | None:
    found = re.search(ADAPTER, log)
    return found[1] if found else None


def took_any_op(log: str) -> bool:
    return "Initializing WebGPU-based API from graph" in log


def count_left(log: str) -> int:
    """The ops that it leaves to the CPU: those that it refuses, and those that they cut off from its largest part."""
    return sum(int(count) for _, count in _REFUSALS.findall(log))


def reasons(log: str) -> dict[str, list[str]]:
    """By kind of op."""
    found = defaultdict(list)
    for lines, _ in _REFUSALS.findall(log):
        for kind, reason in re.findall(r"^(?:CUSTOM )?(\S+): (.*)", lines, re.MULTILINE):
            # After a type comes the name of a tensor, which would make each op's reason another.
            found[kind].append(re.sub(r"(?<=\) is not supported\.) .*", "", reason.strip()))
    return found


def complaints(log: str) -> list[str]:
    """Its errors, without their places in LiteRT's source."""
    said = (re.sub(r"ERROR:|\[\S+:\d+\]|\S+\.(?:cc|h):\d+", "", line).strip(" .") for line in _COMPLAINT.findall(log))
    return list(dict.fromkeys(filter(None, said)))


def dynamic_tensor(log: str) -> int | None:
    """It is -1 where the runtime knows only that there is one."""
    found = re.search(r"tensor#(-?\d+) is a dynamic-sized tensor", log)
    return int(found[1]) if found else None
