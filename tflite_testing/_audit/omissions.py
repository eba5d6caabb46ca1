"""Records what the audit had to leave out, and why."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._devices.protocol import Device
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._workers.child import WorkerError


def omission_facts(omissions: Iterable[tuple[str, str]]) -> list[Fact]:
    """Returns one "not audited" fact for each reason, given pairs of a thing and the reason why it was left out."""
    by_reason = defaultdict(list)
    for thing, reason in dict.fromkeys(omissions):
        by_reason[reason].append(thing)
    return [Fact("not_audited", things=things, reason=reason) for reason, things in by_reason.items()]


@contextlib.contextmanager
def omit_on_error(what: str, omissions: list[Fact]) -> Iterator[None]:
    """Catches an error that stops the audit of `what`, and appends the reason to `omissions`.

    Such an error says nothing about the model, so it is not a finding.
    """
    try:
        yield
    except (Unauditable, ModelError) as reason:
        omissions += omission_facts([(what, re.sub("^The ", "the ", str(reason)).rstrip("."))])
    except WorkerError as error:
        omissions += omission_facts([(what, f"the audit failed ({str(error).strip().splitlines()[-1]})")])
    except Crash as crash:
        omissions += omission_facts([(what, f"the runtime {crash} on the audit's model")])


def audit_timeout(device: Device, calls: int) -> float:
    """Returns the timeout in seconds for that many calls, with time to import TensorFlow for Flex ops."""
    return min(device.timeout * (calls + 1) + 120, 86_400)
