"""A rule that the user sets excuses what it says, and nothing more."""

import os
import subprocess
import sys

import numpy as np
import pytest
from graph_text import one_op_graph

KERNEL = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


@pytest.fixture
def heads(lab):
    """A source with three outputs, and a maker of models in which some are wrong or missing."""

    def outputs(x, wrong=(), missing=()):
        return {
            name: x @ KERNEL * (n + 1.01 if name in wrong else n + 1)
            for n, name in enumerate("abc")
            if name not in missing
        }

    source = lab.save(lambda x: outputs(x), x=[1, 8])
    return source, lambda **faults: lab.convert(lab.save(lambda x: outputs(x, **faults), x=[1, 8]))


def test_named_outputs_are_the_only_ones_tolerated(lab, heads):
    source, model_with = heads
    model = model_with(wrong="ab")
    for entry in ("mismatch(a, b): why: so", "Mismatch ( serving_default/a,b:0 ) :why", "mismatch: why (so)"):
        assert "fails as expected" in lab.passes(source, f"--expected_failure={entry}", model=model).out
    outcome = lab.diff(source, "--expected_failure=mismatch(a): why", model=model)
    assert outcome.status == 1 and "expects only mismatch(a)" in outcome.out
    stale = lab.diff(source, "--expected_failure=mismatch(a, b, c): why", model=model)
    assert stale.status == 1 and "names outputs that pass: c." in stale.out
    assert "no output named 'd'" in lab.refuses(source, "--expected_failure=mismatch(d): why", model=model)
    assert "only a mismatch" in lab.refuses(source, "--expected_failure=run(a): why", model=model)


def test_a_missing_output_is_not_tolerated_with_another(lab, heads):
    source, model_with = heads
    model = model_with(wrong="a", missing="c")
    assert lab.diff(source, "--expected_failure=mismatch(a): why", model=model).status == 1
    lab.passes(source, "--expected_failure=mismatch(a, c): why", model=model)


def test_the_printed_entry_names_the_outputs_and_is_accepted(lab, heads):
    source, model_with = heads
    model = model_with(wrong="ac")
    outcome = lab.fails("mismatch", source, "--test_suffix=default", model=model)
    entry = eval(outcome.out.partition("expected_failures = ")[2].splitlines()[0])["default"]
    assert entry.startswith("mismatch(a, c): ") and f"{entry.partition(': ')[2]}. " in outcome.out
    lab.passes(source, f"--expected_failure={entry}", model=model)


def test_a_signature_that_is_asked_for_must_be_in_the_file(lab, tf):
    function = lab.trace(lambda x: {"y": x * 2}, x=[3])
    source, model = (
        lab.save_module(tf.Module(), {"encode": function}),
        lab.convert(lab.save_module(tf.Module(), {"other": function})),
    )
    assert "the signature encode was paired with other" in lab.passes(source, model=model).out
    assert "has no signature encode" in lab.fails("mismatch", source, "--signatures=encode", model=model).out


def test_compare_is_asked_only_about_the_right_shape_and_dtype(lab, tf, tmp_path):
    (tmp_path / "lenient.py").write_text("def same(expected, actual):\n    return True\n")
    flags = [f"--py_srcs={tmp_path / 'lenient.py'}", "--compare=lenient:same"]
    source = lab.save(lambda x: {"y": x * 2}, x=[4])
    for wrong, words in ((lambda x: x[:3], "has shape [3]"), (lambda x: tf.cast(x, "int32"), "has dtype int32")):
        model = lab.convert(lab.save(lambda x, wrong=wrong: {"y": wrong(x)}, x=[4]))
        assert words in lab.fails("mismatch", source, *flags, model=model).out


def test_top_k_leaves_the_audit_standing_and_gives_the_sqnr(lab):
    source = lab.save(lambda x: {"y": x @ KERNEL}, x=[1, 8])
    assert " dB" in lab.passes(source, "--quantization=float16", "--top_k=1").out
    tripled = lab.convert(lab.save(lambda x: {"y": x @ (3 * KERNEL)}, x=[1, 8]), "--quantization=float16")
    assert "wrong constant" in lab.fails("mismatch", source, "--top_k=1", model=tripled).out
    assert "below the minimum of 35 dB" in lab.passes(source, "--top_k=1", "--noaudit", model=tripled).out


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("import sys\ndef same(*_): return True\nsys.exit(0)\n", ["--compare=leaving:same"]),
        ("import sys\ndef same(*_): sys.exit()\n", ["--compare=leaving:same"]),
        ("raise SystemExit(0)\n", []),  # Imported only by the worker.
    ],
)
def test_sys_exit_is_never_a_pass(tmp_path, text, flags):
    (tmp_path / "leaving.py").write_text(text)
    done = command(tmp_path, "--py_srcs=leaving.py", *flags)
    assert done.returncode == 2 and "leaving.py, line" in done.stderr
    assert not (tmp_path / "unfinished").exists()


def test_a_process_that_is_ended_outright_leaves_bazel_a_sign(tmp_path):
    (tmp_path / "leaving.py").write_text("import os\nos._exit(0)\n")
    assert command(tmp_path, "--py_srcs=leaving.py", "--compare=leaving:same").returncode == 0
    assert (tmp_path / "unfinished").exists()


def command(folder, *flags):
    (folder / "graph.pbtxt").write_text(one_op_graph("Tanh"))
    words = [sys.executable, "-m", "tflite_testing", "diff", "--tensorflow_model=graph.pbtxt", *flags]
    environment = os.environ | {"TEST_PREMATURE_EXIT_FILE": str(folder / "unfinished")}
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
