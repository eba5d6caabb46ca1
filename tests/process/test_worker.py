import os
import sys
import time
from pathlib import Path

import pytest

from tflite_testing._base.errors import RequestError
from tflite_testing._base.parsing import parse_number
from tflite_testing._process.child import Resident, WorkerError
from tflite_testing._process.worker import Crash, Worker


@pytest.mark.parametrize("python", [None, Path(sys.executable)])
def test_a_worker_outlives_errors_crashes_and_hangs(python):
    with Worker(python=python) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(RequestError, match="not a finite number"):
            worker.call(parse_number, "x", "--flag")
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            worker.call(divmod, 1, 0)
        worker.call(os.write, 2, b"native noise")
        assert worker.log() == "native noise"
        assert worker.call(list.pop, Resident(list, ("ab",))) == "b"
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(Crash, match="SIGABRT"):
            worker.call(os.abort)
        assert worker.call(os.getpid) != first
        with pytest.raises(Crash, match="no answer"):
            worker.call(time.sleep, 60, timeout=0.2)
