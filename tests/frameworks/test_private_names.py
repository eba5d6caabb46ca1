import subprocess
import sys

import pytest
from graph_text import one_op_graph

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.tensorflow.private.private import WORKING_RELEASES, private, set_private


@pytest.mark.parametrize("name", ["python.no_such_module:name", "python.compat.compat:no_such_name"])
def test_a_missing_name_names_the_feature_and_the_releases(name):
    with pytest.raises(RequestError, match=f"lacks tensorflow.{name}.* needs for juggling.*{WORKING_RELEASES}"):
        private("juggling", name)


def test_an_attribute_that_is_gone_is_not_set_in_all_zeros(tf):
    with pytest.raises(RequestError, match="needs for juggling"):
        set_private("juggling", tf.Module(), _gone=True)


def test_a_command_on_such_a_tensorflow_fails_only_where_it_needs_the_name(tmp_path):
    (tmp_path / "graph.pbtxt").write_text(one_op_graph("Tanh"))
    (tmp_path / "lacking.py").write_text(
        "from tensorflow.lite.python.optimize import calibrator\ndel calibrator.Calibrator\n"
    )
    command = [sys.executable, "-m", "tflite_testing", "diff", "--tensorflow_model=graph.pbtxt", "--py_srcs=lacking.py"]
    plain, quantized = (
        subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
        for flags in ([], ["--quantization=int8"])
    )
    assert plain.returncode == 0, plain.stderr
    assert quantized.returncode == 2 and WORKING_RELEASES in quantized.stderr and "Traceback" not in quantized.stderr
