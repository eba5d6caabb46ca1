"""What the audit leaves out, and why."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.prose import first_few
from tflite_testing._devices.protocol import Device
from tflite_testing._tflite.constants import Unauditable
from tflite_testing._workers.child import WorkerError


def describe_omissions(omissions: Iterable[tuple[str, str]]) -> list[str]:
    """From pairs of a thing and a reason, one phrase for each reason."""
    by_reason = defaultdict(list)
    for thing, reason in dict.fromkeys(omissions):
        by_reason[reason].append(thing)
    return [f"{first_few(things, 3)}, since {reason}" for reason, things in by_reason.items()]


@contextlib.contextmanager
def omitting(what: str, omissions: list[str]) -> Iterator[None]:
    """What keeps a part of the audit from running says nothing about the model, so it is told and not judged."""
    try:
        yield
    except (Unauditable, ModelError) as reason:
        omissions.append(f"{what}, since {re.sub('^The ', 'the ', str(reason)).rstrip('.')}")
    except WorkerError as error:
        omissions.append(f"{what}, since the audit failed ({str(error).strip().splitlines()[-1]})")
    except Crash as crash:
        omissions.append(f"{what}, since the runtime {crash} on the audit's model")


def time_for(device: Device, calls: int) -> float:
    """Seconds. Loading may have to import TensorFlow for Flex ops."""
    return min(device.patience * (calls + 1) + 120, 86_400)
