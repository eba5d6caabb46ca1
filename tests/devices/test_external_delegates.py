import re
from pathlib import Path

import pytest
from on_host import compile_library, start
from runtime_models import KEY, assert_same, convert, floats, spec, tf

import tflite_testing
from tflite_testing._core.errors import RequestError
from tflite_testing._devices.host.devices import DelegateLibrary
from tflite_testing._tflite.flatbuffer import Flatbuffer

# LiteRT's loader trips over its own half-made object when a library fails to load.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = Path(__file__).with_name("negating_delegate.c")
    return compile_library(source, tmp_path_factory.mktemp("délégué one") / "libNegate.so")


def negated(x):
    return {"y": -tf.math.erf(x * 2.0)}


@pytest.fixture(scope="module")
def model():
    return convert(negated, spec([None]))


def test_it_runs_beside_flex_with_its_options(library, model, monkeypatch):
    monkeypatch.chdir(library.parent)
    runtime = start(model, library.name, delegate_options={"gain": "3"})
    for size in (2, 5):
        x = floats(size)
        assert_same(runtime.invoke(KEY, {"x": x}), {"y": 3 * negated(x)["y"]})
        runtime.reset()
    assert (runtime.facts().delegated_ops, runtime.facts().flex_ops) == (1, ("FlexErf",))


def test_one_that_takes_nothing_says_so(library):
    runtime = start(convert(lambda x: {"y": x * 2.0}, spec([2])), str(library))
    runtime.invoke(KEY, {"x": floats(2)})
    assert runtime.facts().notes == (
        "The delegate libNegate.so ran none of the model's ops, so this run does not test it.",
    )


def test_a_refused_option_gives_the_delegates_reason(library, model):
    with pytest.raises(RequestError, match="failed to start: the only option is gain"):
        start(model, str(library), delegate_options={"speed": "9"})


def test_a_file_that_is_no_delegate_is_the_requests_bug(model, tmp_path):
    source = tmp_path / "other.c"
    source.write_text("int other;")
    for path, words in (
        (tmp_path / "absent.so", "Cannot load the delegate"),
        (source, "Cannot load the delegate"),
        (compile_library(source, tmp_path / "other.so"), "does not export tflite_plugin_create_delegate"),
    ):
        with pytest.raises(RequestError, match=words):
            DelegateLibrary(path).load(Flatbuffer.read(model))


def test_diff_judges_the_delegates_results(cli, library, tmp_path):
    source = tf.function(negated).get_concrete_function(spec([None]))
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=source)
    command = ["diff", f"--tensorflow_model={tmp_path}", "--conversion_mode=with-flex", "--num_runs_per_pass=3"]
    sound = cli(*command, f"--delegate={library}", "--delegate_options=gain=1")
    assert sound.status == 0, sound.text
    assert cli(*command, f"--delegate={library}", "--delegate_options=gain=1.01").status == 1


def test_run_judges_them_too(cli, library, tmp_path):
    assert cli("generate", tmp_path, "--test_sets=neg", "--conversion_modes=default", "--delegates=none").status == 0
    command = ["run", tmp_path, "--filter=neg_shape=", f"--delegate={library}"]
    sound = cli(*command, "--delegate_options=gain=1")
    assert sound.status == 0 and re.search("The delegate libNegate.so: [1-9]", sound.out), sound.text
    assert cli(*command, "--delegate_options=gain=1.01").status == 1
    assert "Keep one" in cli(*command, "--use_xnnpack").err


def test_from_python_a_rebuilt_library_is_loaded_again(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path), tf.function(lambda x: -x).get_concrete_function(spec([3])))
    sound, verdicts = Path(__file__).with_name("negating_delegate.c").read_text(), []
    for text in (sound, re.sub(r"= -(?=[*(a-z])", "= ", sound)):
        (tmp_path / "delegate.c").write_text(text)
        library = compile_library(tmp_path / "delegate.c", tmp_path / "rebuilt.so")
        verdicts.append(tflite_testing.diff(tensorflow_model=tmp_path, delegate=library, diagnose=False).passed)
    assert verdicts == [True, False]
