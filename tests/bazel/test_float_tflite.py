"""The macros on a float .tflite, whose conversion tool must also hold the runtime."""

from workspaces import LOAD

from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded

BUILD = """
tflite_model_test(
    name = "t",
    model_file = make_tflite_files("float", "small_conv.pb"),
    inference_type = "int8",
    synthetic_calibration = True,
    conversion_modes = [""],
    delegates = [""],
)
"""


def test_a_float_tflite_is_quantized_audited_and_shipped(shared_workspace):
    workspace = shared_workspace.reset()
    workspace.use_rules()
    workspace.copy_testdata("small_conv.pb")
    workspace.write("BUILD", LOAD + BUILD)
    run = workspace.bazel("test", "//:t", "//:tflite_t_model").succeeded()
    assert "Audited: 3 constants" in run.tests["//:t_default"].log
    assert is_rounded(Flatbuffer.read(workspace.folder / "bazel-bin/tflite_t_model.fb"))
