"""Implements the conversion mode forward-compat.

TensorFlow starts to emit a new op only when its forward compatibility horizon, a date, passes that op's date.
"""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator

from tflite_testing._frameworks.tensorflow.private.private import private, tf

DAYS_AHEAD = 30

_private = functools.partial(private, "the mode forward-compat, and generating op tests")
_HORIZON = "python.compat.compat._FORWARD_COMPATIBILITY_HORIZON"


def forward_compatibility(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Returns a context that moves TensorFlow's compatibility horizon DAYS_AHEAD days later, if `enabled`.

    The days count from the installed release's own horizon, so the result never depends on today's date.
    """
    if not enabled:
        return contextlib.nullcontext()
    future = _private(_HORIZON) + datetime.timedelta(days=DAYS_AHEAD)
    return tf.compat.forward_compatibility_horizon(future.year, future.month, future.day)


@contextlib.contextmanager
def watching_dates(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` whenever `tf.compat.forward_compatible` is asked about a date that the horizon has not passed.

    Callers import that function under many names, so this patches the helper through which it reads every date.
    """
    compat, to_number = _private("python.compat.compat"), _private("python.compat.compat._date_to_date_number")
    own_horizon = to_number(*_private(_HORIZON).timetuple()[:3])

    def watched(*date: int) -> int:
        if to_number(*date) >= own_horizon:
            notice()
        return to_number(*date)

    compat._date_to_date_number = watched
    try:
        yield
    finally:
        compat._date_to_date_number = to_number
