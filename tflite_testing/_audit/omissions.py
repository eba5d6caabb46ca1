"""What the audit leaves out, and why."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.findings import Fact
from tflite_testing._devices.protocol import Device
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._workers.child import WorkerError


def omitted(omissions: Iterable[tuple[str, str]]) -> list[Fact]:
    """Returns one fact for each reason, from pairs of a thing and the reason why it was not audited."""
    by_reason = defaultdict(list)
    for thing, reason in dict.fromkeys(omissions):
        by_reason[reason].append(thing)
    return [Fact("not_audited", things=things, reason=reason) for reason, things in by_reason.items()]


@contextlib.contextmanager
def omitting(what: str, omissions: list[Fact]) -> Iterator[None]:
    """Records why a part of the audit could not run. That says nothing about the model, so it is no finding."""
    try:
        yield
    except (Unauditable, ModelError) as reason:
        omissions += omitted([(what, re.sub("^The ", "the ", str(reason)).rstrip("."))])
    except WorkerError as error:
        omissions += omitted([(what, f"the audit failed ({str(error).strip().splitlines()[-1]})")])
    except Crash as crash:
        omissions += omitted([(what, f"the runtime {crash} on the audit's model")])


def time_for(device: Device, calls: int) -> float:
    """Seconds. Loading may have to import TensorFlow for Flex ops."""
    return min(device.timeout * (calls + 1) + 120, 86_400)
