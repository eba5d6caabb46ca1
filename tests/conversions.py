"""Fixtures that write graphs and convert them."""

from pathlib import Path

import pytest

from tflite_testing._tflite.flatbuffer import Flatbuffer

TESTDATA = Path(__file__).absolute().parents[1] / "testdata"


@pytest.fixture(scope="session")
def testdata():
    return TESTDATA


@pytest.fixture
def write_graph(tf, tmp_path):
    """Writes the GraphDef that `build(tf.compat.v1)` builds, and gives its path."""

    def write(build, name="graph.pb"):
        with tf.Graph().as_default() as graph:
            build(tf.compat.v1)
        (tmp_path / name).write_bytes(graph.as_graph_def().SerializeToString())
        return tmp_path / name

    return write


@pytest.fixture
def try_convert(cli, tmp_path):
    """Runs `convert` into tmp_path/model.tflite, and gives the outcome."""

    def run(source, *flags):
        output = f"--output_file={tmp_path / 'model.tflite'}"
        return cli("convert", f"--tensorflow_model={source}", output, "--synthetic_calibration", *flags)

    return run


@pytest.fixture
def convert(try_convert, tmp_path):
    """Converts, which must succeed, and gives a Flatbuffer with `printed` and `op_names` added."""

    def run(source, *flags):
        outcome = try_convert(source, *flags)
        assert outcome.status == 0, outcome.text
        model = Flatbuffer.read((tmp_path / "model.tflite").read_bytes())
        model.printed = outcome.out
        model.op_names = [op.code.name for op in model.all_ops()]
        return model

    return run


@pytest.fixture
def refused(try_convert, tmp_path):
    """Converts, which must exit 2 with no traceback and no output, and gives the message."""

    def run(source, *flags):
        outcome = try_convert(source, *flags)
        assert outcome.status == 2, outcome.text
        assert "Traceback" not in outcome.text
        assert not (tmp_path / "model.tflite").exists()
        return outcome.err

    return run
