"""The session that calls of `tflite_testing.diff` share, and what keeps one call from leaving its mark on the next."""

import contextlib
import functools
import multiprocessing.forkserver
import multiprocessing.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator

from tflite_testing._run.session import Session


@contextlib.contextmanager
def warm_session(verbose: bool) -> Iterator[Session]:
    session, lock = _shared(verbose)
    with lock:
        yield session


@contextlib.contextmanager
def forgetting_imports(brings_code: bool, session: Session) -> Iterator[None]:
    """Users' code may be another by the next call. What it registers or loads goes only with its worker."""
    modules, path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        if brings_code:
            session.__exit__()
            sys.path[:] = path
            for name in set(sys.modules) - modules:
                file = vars(sys.modules[name]).get("__file__")
                is_installed = not file or file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
                if not is_installed and not name.startswith("tflite_testing"):
                    del sys.modules[name]


@functools.cache
def _shared(verbose: bool) -> tuple[Session, threading.Lock]:
    """The caller is never forked for a worker, as it may hold threads and any framework."""
    session = Session(share_tensorflow=True, echo_logs=verbose)
    multiprocessing.util.Finalize(None, session.__exit__, exitpriority=0)  # Unlike atexit, also in a pool's process.
    return session, threading.Lock()


def _start_afresh() -> None:
    """Forgets the parent's workers and fork server in a forked process, such as a pool's, which can use neither.

    multiprocessing has no public way to do so. `_fork_server` in `_workers/worker.py` gives what the server saves.
    """
    _shared.cache_clear()
    vars(multiprocessing.forkserver)["_forkserver"].__init__()


os.register_at_fork(after_in_child=_start_afresh)
