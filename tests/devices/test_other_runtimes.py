"""Models converted here and run by other releases. The slow tests install those releases."""

import subprocess
import sys
import venv
from operator import methodcaller
from pathlib import Path

import numpy as np
import pytest
from runtime_models import KEY, assert_same, convert, floats, spec, tf

from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._devices.host.devices import Xnnpack
from tflite_testing._devices.protocol import LoadedModel
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker


def environment(folder, *requirements):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    if requirements:
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirements], check=True, timeout=900)
    return python


def borrowing(folder, *packages):
    """An environment that holds only these packages of our own."""
    python = environment(folder)
    (site_packages,) = folder.glob("lib/*/site-packages")
    for package in packages:
        for path in Path(np.__file__).parent.parent.glob(f"{package}*"):
            (site_packages / path.name).symlink_to(path)
    return python


def builtin(x):
    return {"y": tf.cumsum(x * 3.0) + 1.0}


def with_flex(x):
    return {"y": tf.math.erf(x * 3.0)}


def check(worker, function, x, options=None):
    model = Flatbuffer.read(convert(function, spec([None] * x.ndim, tf.constant(x).dtype)))
    loaded = WorkerObject(Xnnpack.load, (Xnnpack(options), model))
    assert_same(worker.call(LoadedModel.invoke, loaded, KEY, {"x": x}), function(tf.constant(x)))
    return worker.call(methodcaller("facts"), loaded)


def test_litert_and_numpy_are_enough_but_for_flex_and_bfloat16(tmp_path):
    python = borrowing(tmp_path, "numpy", "ai_edge_litert")
    with Worker(python=python) as worker:
        assert check(worker, builtin, floats(3)).delegated_ops == 2
        with pytest.raises(ModelError, match=r"cannot run FlexErf.*Add TensorFlow"):
            check(worker, with_flex, floats(3), DeviceOptions(runtime_python=python))
        with pytest.raises(RequestError, match="Install ml_dtypes"):
            check(worker, lambda x: {"y": tf.cast(x, tf.bfloat16)}, floats(3))


def test_an_environment_without_a_runtime_is_the_requests_bug(tmp_path):
    with Worker(python=borrowing(tmp_path, "numpy")) as worker, pytest.raises(RequestError, match="no TFLite runtime"):
        check(worker, builtin, floats(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "requirements",
    [("tflite-runtime==2.14.0", "numpy<2"), ("ai-edge-litert==1.0.1", "numpy<2"), ("ai-edge-litert==1.4.0",)],
    ids=lambda requirements: requirements[0],
)
def test_an_older_runtime_runs_what_it_has_and_names_what_it_lacks(tmp_path, requirements):
    name = requirements[0].replace("==", " ")
    with Worker(python=environment(tmp_path, *requirements)) as worker:
        facts = check(worker, builtin, floats(3))
        assert (facts.runtime, facts.delegated_ops) == (name, 2)
        check(worker, lambda x: {"y": x}, np.array(b"scalar\0", object))
        with pytest.raises(ModelError, match=rf"{name} lacks PAD version 5 \(it has versions up to 4\)"):
            check(worker, lambda x: {"y": tf.pad(x, [[1, 1]])}, np.ones(2, bool))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "note"),
    [("tensorflow", "native Flex delegate of tensorflow 2.19.1"), ("tensorflow-cpu", "host's TensorFlow 2.19.1")],
)
def test_a_native_flex_delegate_is_used_where_there_is_one(tmp_path, package, note):
    with Worker(python=environment(tmp_path, f"{package}==2.19.1")) as worker:
        facts = check(worker, with_flex, floats(3))
    assert facts.flex_ops == ("FlexErf",)
    assert note in facts.notes[-1]
