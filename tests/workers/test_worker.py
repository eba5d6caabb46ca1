import os
import pickle
import sys
import time
from pathlib import Path

import pytest

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._options.parsing import parse_number
from tflite_testing._workers.child import WorkerError, WorkerObject
from tflite_testing._workers.worker import Worker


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
        assert worker.call(list.pop, WorkerObject(list, ("ab",))) == "b"
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(Crash, match="SIGABRT"):
            worker.call(os.abort)
        assert worker.call(os.getpid) != first
        with pytest.raises(Crash, match="no answer"):
            worker.call(time.sleep, 60, timeout=0.2)


def count_then_fail(count):
    yield from range(count)
    raise RequestError("no more")


def test_a_generator_answers_piece_by_piece_and_leaves_nothing_for_the_next_call():
    with Worker() as worker:
        worker.submit(count_then_fail, 2, answers=5)
        assert [worker.result(60), worker.result(60)] == [0, 1]
        with pytest.raises(RequestError, match="no more"):
            worker.result(60)
        assert worker.call(abs, -7) == 7
        worker.submit(count_then_fail, 2, answers=5)
        assert worker.result(60) == 0
        assert worker.call(abs, -7) == 7


def test_a_path_from_python_3_13_reaches_any_worker():
    with Worker() as worker:
        assert worker.call(pickle.loads, b"cpathlib._local\nPosixPath\n(Vmodel.tflite\ntR.") == Path("model.tflite")
