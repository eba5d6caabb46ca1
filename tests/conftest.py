import importlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from tflite_testing._cli.main import main
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow, prepare_environment

pytest_plugins = ["conversions", "external_lab", "lab"]

ROOT = Path(__file__).absolute().parent.parent
# The fork server imports what this process has, which spares a thousand workers doing so.
IN_MOST_WORKERS = [
    "_audit.kernels",
    "_frameworks.tensorflow.conversion",
    "_modeltest.model_test",
    "_frameworks.tensorflow.graph_def",
    "_frameworks.tensorflow.saved_model",
]

prepare_environment()
# As run_program sets it, which most tests do not call. NumPy's idle threads would spin after every fork.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# LiteRT warns on Python 3.10 that it will drop it, and some tests expect a command to print no error.
os.environ.setdefault("PYTHONWARNINGS", "ignore:ai-edge-litert support for Python:FutureWarning")
# Fork servers and subprocesses find the library through the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


# A shell that starts the tests in the background ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


@pytest.fixture(scope="session")
def tf():
    tensorflow = import_tensorflow()
    for name in IN_MOST_WORKERS:
        importlib.import_module(f"tflite_testing.{name}")
    return tensorflow


@pytest.fixture
def cli(capfd, tf):
    """Runs `tflite-testing` in this process. With TensorFlow loaded here, workers share one more import of it."""

    def run(*argv):
        capfd.readouterr()
        status = main([str(word) for word in argv])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def shared_samples():
    samples = ROOT.parent / "shared" / "samples"
    if not samples.is_dir():
        pytest.skip("no shared samples beside this checkout")
    return samples
