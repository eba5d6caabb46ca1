import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._core.tensors import numpy_dtype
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


def test_large_arrays_of_any_layout_arrive_whole_and_writable():
    square = np.arange(2**20, dtype="float32").reshape(1024, 1024)
    arrays = [square, square.T, square[::2], np.broadcast_to(square[0], (999, 1024)), square > 9, square[:2, :2]]
    arrays += [square.astype(numpy_dtype("bfloat16")), np.frombuffer(square.tobytes(), "int32")]
    with Worker() as worker:
        for sent, received in zip(arrays, worker.call(list, arrays), strict=True):
            assert received.dtype == sent.dtype and np.array_equal(received, sent) and received.flags.writeable
