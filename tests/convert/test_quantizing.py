"""Each way to quantize, and calibration."""

import numpy as np
import pytest
from on_host import start

from tflite_testing._core.tensors import Quantization

KEY = "serving_default"


def operand_types(model, op_name, subgraph=0):
    """The types of the first two inputs of the op: its activations and its weights."""
    (op,) = (op for op in model.ops(subgraph) if op.code.name == op_name)
    return tuple(model.tensor(subgraph, index).dtype for index in op.inputs[:2])


def end_types(model, key=KEY):
    signature = model.signatures()[key]
    return {name: spec.dtype for name, spec in (signature.inputs | signature.outputs).items()}


@pytest.mark.parametrize(
    ("flags", "dense", "ends"),
    [
        ("", ("float32", "float32"), "float32"),
        ("--quantization=dynamic", ("float32", "int8"), "float32"),
        ("--quantization=int8", ("int8", "int8"), "float32"),
        ("--quantization=int8 --experimental_new_quantizer=false --inference_type=INT8", ("int8", "int8"), "int8"),
        ("--quantization=int8 --inference_type=quantized", ("int8", "int8"), "uint8"),
        ("--quantization=int16x8", ("int16", "int8"), "float32"),
        ("--quantization=int16x8 --inference_type=int16", ("int16", "int8"), "int16"),
        ("--conversion_mode=mlir-quant", ("int8", "int8"), "float32"),
        ("--conversion_mode=mlir-quant --quantize_weights=true", ("float32", "int8"), "float32"),
    ],
)
def test_kernels_and_ends(testdata, convert, flags, dense, ends):
    model = convert(testdata / "small_conv.pb", *flags.split())
    assert operand_types(model, "FULLY_CONNECTED") == dense
    assert end_types(model) == {"image": ends, "logits": ends}


def test_float16_halves_the_weights(testdata, convert):
    model = convert(testdata / "small_conv.pb", "--quantization=float16")
    assert {tensor.shape for tensor in model.tensors(0) if tensor.dtype == "float16"} >= {(10, 128), (8, 3, 3, 3)}


def test_stated_ranges_reach_each_input(testdata, convert):
    model = convert(
        testdata / "multi_add.pb",
        *("--inference_type=QUANTIZED_UINT8", "--input_arrays=d,c,b,a", "--mean_values=0,10,20,30"),
        *("--std_values=1,2,4,8", "--default_ranges_min=-6", "--default_ranges_max=6", "--conversion_mode=mlir-quant"),
    )
    inputs = model.signatures()[KEY].inputs
    assert (inputs["d"].quantization, inputs["a"].quantization) == (Quantization(1, 0), Quantization(0.125, 30))
    assert set(end_types(model).values()) == {"uint8"}
    assert "mlir-quant changed nothing" in model.printed


def test_stated_ranges_that_leave_the_model_in_float_get_a_note(testdata, convert):
    model = convert(testdata / "small_conv.pb", "--inference_type=uint8", "--mean_values=128", "--std_dev_values=64")
    assert end_types(model) == {"image": "uint8", "logits": "float32"}
    assert "stayed in float" in model.printed


def test_stated_ranges_keep_a_saved_models_signature(testdata, convert, refused):
    flags = ["--inference_type=uint8", "--mean_values=128", "--std_dev_values=64"]
    flags += ["--default_ranges_min=-4", "--default_ranges_max=4"]
    assert "Name one of decode, encode" in refused(testdata / "autoencoder", *flags)
    model = convert(testdata / "autoencoder", "--signatures=decode", *flags)
    assert end_types(model, "decode") == {"code": "uint8", "values": "uint8"}


def test_every_signature_is_calibrated_in_its_own_range(testdata, convert):
    flags = ["--quantization=int8", "--inference_input_type=INT8", "--input_ranges=encode/values=0:51"]
    signatures = convert(testdata / "autoencoder", *flags).signatures()
    assert signatures["encode"].inputs["values"].quantization.scale == pytest.approx(51 / 255, rel=0.02)
    assert signatures["decode"].inputs["code"].quantization.scale == pytest.approx(2 / 255, rel=0.02)


def test_recorded_samples_reach_the_input_of_their_name(testdata, tmp_path, convert):
    ramp = np.linspace(0, 255, 16).reshape(4, 1, 4)
    np.savez(tmp_path / "samples.npz", left=ramp, right=ramp / 100)
    flags = ["--quantization=int8", "--inference_type=int8", f"--calibration_data={tmp_path / 'samples.npz'}"]
    inputs = convert(testdata / "two_heads.keras", *flags).signatures()[KEY].inputs
    assert [inputs[name].quantization.scale for name in ("left", "right")] == pytest.approx([1, 0.01])


@pytest.mark.parametrize("entry", ["conv/Relu", "conv", "conv/*"])
def test_float_layers_stay_in_float(testdata, convert, entry):
    model = convert(testdata / "small_conv.pb", "--quantization=int8", f"--float_layers={entry}")
    assert operand_types(model, "CONV_2D") == ("float32", "float32")
    assert operand_types(model, "FULLY_CONNECTED") == ("int8", "int8")


def test_float_layers_takes_a_keras_layers_name_and_keeps_the_signature(testdata, convert):
    model = convert(testdata / "two_heads.keras", "--conversion_mode=mlir-quant", "--float_layers=hidden")
    dense = [model.tensor(0, op.inputs[1]) for op in model.ops(0) if op.code.name == "FULLY_CONNECTED"]
    assert {weights.shape: weights.dtype for weights in dense} == {(8, 4): "float32", (1, 8): "int8", (3, 8): "int8"}
    ones = np.ones((1, 4), np.float32)
    outputs = start(model.content).invoke(KEY, {"left": ones, "right": ones})
    assert outputs["output_1"].sum() == pytest.approx(1, abs=0.02)


def test_an_unknown_float_layer_gets_the_nearest(testdata, refused):
    assert "Did you mean conv/Relu" in refused(
        testdata / "small_conv.pb", "--quantization=int8", "--float_layers=conv/Rlu"
    )


def test_samples_that_tensorflow_rejects_are_the_requests_bug(write_graph, refused, convert):
    table = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2)
    path = write_graph(lambda v1: v1.tanh(v1.gather(table, v1.placeholder(v1.int32, [3], "ids")), "y"))
    message = refused(path, "--quantization=int8", "--input_ranges=ids=0:100")
    assert "ids" in message
    assert "input_ranges" in message
    assert "QUANTIZE" in "".join(convert(path, "--quantization=int8").op_names)


def test_flex_ops_cannot_be_calibrated(write_graph, try_convert):
    path = write_graph(lambda v1: v1.erf(v1.placeholder(v1.float32, [3], "x"), "y"))
    outcome = try_convert(path, "--conversion_mode=mlir-quant", "--target_ops=TFLITE_BUILTINS,SELECT_TF_OPS")
    assert outcome.status == 1
    assert "needs Flex ops (FlexErf), which the calibrator cannot run" in outcome.out


def test_a_crash_of_the_calibrator_is_a_finding(write_graph, try_convert, tmp_path):
    path = write_graph(lambda v1: v1.reverse(v1.placeholder(v1.float32, [2, 3], "x"), np.zeros(0, np.int32), "y"))
    outcome = try_convert(path, "--quantization=int8")
    assert outcome.status == 1
    assert "The calibrator was killed by SIG" in outcome.out
    assert not (tmp_path / "model.tflite").exists()


def test_a_quantization_that_changes_nothing_says_so(testdata, convert):
    assert "no tensor was quantized" in convert(testdata / "multi_add.pb", "--quantization=dynamic").printed
    assert "Note" not in convert(testdata / "small_conv.pb", "--quantization=dynamic").printed
