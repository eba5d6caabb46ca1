"""A device needs its class and a row of the table, and nothing else."""

import os
import signal
from pathlib import Path

import pytest
from toy_device import Toy, ToyModel

from tflite_testing._devices.table import DEVICES

ARCHIVE = Path(__file__).absolute().parents[1] / "optests/format_1.zip"


class SecretlyHalf(Toy):
    name, dtype = "secretly_half", "float16"


class Half(SecretlyHalf):
    name, precision = "half", "float16"


class Rigid(Toy):
    name, resizes = "rigid", False


class Negating(Toy):
    name = "negating"

    def load(self, model, keep_tensors=False):
        return NegatingModel(self, model)


class NegatingModel(ToyModel):
    def compute(self, key, inputs):
        return {name: -value for name, value in super().compute(key, inputs).items()}


class Crashing(Toy):
    name = "crashing"

    def load(self, model, keep_tensors=False):
        os.abort()


class OutOfMemory(Toy):
    name = "out_of_memory"

    def load(self, model, keep_tensors=False):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    for device in (Toy, Half, SecretlyHalf, Rigid, Negating, Crashing, OutOfMemory):
        monkeypatch.setitem(DEVICES, device.name, device)


@pytest.fixture
def source(lab):
    return lab.save(lambda a, b: {"y": (a - b) * a}, a=[None, 50], b=[None, 50])


def test_a_model_test_runs_on_it(lab, source):
    (run,) = lab.passes(source, "--delegate=toy").report["runs"]
    assert (run["delegate"], run["total_ops"], run["delegated_ops"]) == ("toy", 2, 2)
    assert run["runtime"].startswith("numpy ")


def test_its_wrong_answer_fails_and_named_on_it(lab, source):
    (run,) = lab.fails("mismatch", source, "--delegate=negating", diagnose=True).report["runs"]
    assert run["diagnosis"]["cause"] == "delegate"


def test_an_op_archive_runs_on_it(cli):
    sound, wrong = (cli("run", ARCHIVE, f"--delegate={name}") for name in ("toy", "negating"))
    assert (
        sound.status == 0 and "3 of 3 cases passed" in sound.out and "The toy: 3 of 3 ops were delegated" in sound.out
    )
    assert wrong.status == 1 and "0 of 3 cases passed" in wrong.out


def test_the_rule_follows_the_precision_that_it_declares(lab, cli, source, tmp_path):
    lab.passes(source, "--delegate=half")
    lab.fails("mismatch", source, "--delegate=secretly_half")
    (tmp_path / "products.py").write_text(
        "from tflite_testing.op_test import Input, op_test\n"
        "op_test('product', inputs=[Input([50]), Input([50])], kernels='MUL')(lambda p, x, y: x * y)\n"
    )
    only = ["--conversion_modes=default", "--delegates=none"]
    assert cli("generate", tmp_path, f"--op_test_files={tmp_path / 'products.py'}", *only).status == 0
    assert [cli("run", tmp_path, f"--delegate={name}").status for name in ("half", "secretly_half")] == [0, 1]


def test_what_it_cannot_do_is_a_finding(lab, tf, source):
    assert "cannot resize a" in lab.fails("run", source, "--delegate=rigid").out
    assert "has no TANH" in lab.fails("run", lab.save(lambda x: {"y": tf.tanh(x)}, x=[4]), "--delegate=toy").out
    flex = lab.save(lambda x: {"y": tf.math.erf(x)}, x=[4])
    assert "does not support Flex ops" in lab.fails("run", flex, "--delegate=toy", "--conversion_mode=with-flex").out


def test_its_crash_is_a_finding(lab, cli, source):
    assert "SIGABRT while loading" in lab.fails("run", source, "--delegate=crashing").out
    outcome = cli("run", ARCHIVE, "--delegate=crashing")
    assert outcome.status == 1 and "SIGABRT" in outcome.out


def test_a_kill_for_lack_of_memory_says_nothing_about_the_model(lab, cli, source):
    assert "lack of memory" in lab.refuses(source, "--delegate=out_of_memory")
    outcome = cli("run", ARCHIVE, "--delegate=out_of_memory")
    assert outcome.status == 2 and "lack of memory" in outcome.err
