"""What a source of any framework gets. A new framework adds a function that saves `LAYERS` to `WRITERS`."""

import json

import numpy as np
import pytest
import toy_framework
from editing import edited, rescale, scale_weights, weights

from tflite_testing._frameworks import table
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer

LAYERS = {"first": weights(64, 64), "squash": "Tanh", "second": weights(64, 32, seed=1), "last": "Tanh"}


def write_tensorflow(lab):
    def model(x):
        for name, layer in LAYERS.items():
            x = lab.tf.tanh(x, name=name) if isinstance(layer, str) else lab.tf.matmul(x, layer, name=name)
        return {"y": x}

    return lab.save(model, x=[1, 64])


def write_toy(lab):
    return toy_framework.save(lab.folder / "toy.model", LAYERS)


def write_tflite(lab):
    source = toy_framework.Toy().load(SourceOptions(write_toy(lab)))
    (path := lab.folder / "float.model").write_bytes(source.convert(ConversionOptions()))
    return path


WRITERS = {"TensorFlow": write_tensorflow, "FloatTflite": write_tflite, "Toy": write_toy}


@pytest.fixture(autouse=True)
def toy_row(monkeypatch):
    monkeypatch.setattr(table, "FRAMEWORKS", [toy_framework.Toy(), *table.FRAMEWORKS])


@pytest.fixture(params=WRITERS)
def source(request, lab):
    path = WRITERS[request.param](lab)
    assert type(table.framework_of(path)).__name__ == request.param
    return path


def test_every_framework_runs_these_tests():
    assert {type(framework).__name__ for framework in table.FRAMEWORKS} == set(WRITERS)


def test_the_reference_computes_the_network(source):
    loaded, x = table.load_source(SourceOptions(source)), weights(1, 64, seed=2)
    ((key, signature),) = loaded.signatures().items()
    assert signature.inputs["x"].describe() == "float32[1,64]"
    expected = np.tanh(np.tanh(x @ LAYERS["first"]) @ LAYERS["second"])
    np.testing.assert_allclose(loaded.run(key, {"x": x})["y"], expected, atol=1e-5)


def test_the_float_conversion_passes(lab, source):
    report = lab.passes(None, f"--model={source}").report
    assert report["kernels"] == {"FULLY_CONNECTED": 2, "TANH": 2} and not report["quantized_kernels"]


def test_a_wrong_weight_is_traced_to_its_layer(lab, source):
    model, _ = edited(lab.convert(source), "FULLY_CONNECTED", 1, scale_weights(1.01))
    diagnosis = lab.fails("mismatch", source, model=model, diagnose=True).report["runs"][0]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["op"]["index"], diagnosis["op"]["layer"]) == ("conversion", 2, "second")


@pytest.mark.parametrize(
    ("flag", "kernel"),
    [
        ("--quantization=dynamic", "FULLY_CONNECTED (int8 weights)"),
        ("--quantization=float16", "DEQUANTIZE (float16 weights)"),
        ("--quantization=int8", "FULLY_CONNECTED (int8)"),
        ("--quantization=int16x8", "FULLY_CONNECTED (int16)"),
        ("--quantization_recipe=weight_only_wi8_afp32", "DEQUANTIZE (int8 weights)"),
    ],
)
def test_a_quantization_passes_its_audit(lab, source, flag, kernel):
    report = lab.passes(source, flag).report
    assert report["quantized_kernels"][kernel] == 2 and not report.get("quantized_ends")
    assert all(run["audit"]["constants"] >= 2 and run["audit"]["wiring"] for run in report["runs"])


def test_the_audit_finds_a_wrong_scale(lab, source):
    model, op = edited(lab.convert(source, "--quantization=int8"), "FULLY_CONNECTED", 1, rescale(1.05))
    lab.passes(source, "--noaudit", model=model)
    assert op in lab.fails("mismatch", source, model=model).out


@pytest.mark.parametrize(
    ("quantization", "types"),
    [
        ("int8", ("int8", "int8")),
        ("int8", ("uint8", "float32")),
        ("int8", ("float32", "uint8")),
        ("int16x8", ("int16",) * 2),
    ],
)
def test_inputs_and_outputs_get_the_requested_types(lab, source, quantization, types):
    flags = f"--inference_input_type={types[0]}", f"--inference_output_type={types[1]}"
    model = lab.convert(source, f"--quantization={quantization}", *flags)
    (signature,) = Flatbuffer.read(model).signatures().values()
    assert (signature.inputs["x"].dtype, signature.outputs["y"].dtype) == types
    lab.passes(source, model=model)


def test_float_layers_stay_in_float_behind_integer_outputs(lab, source):
    model = lab.convert(source, "--quantization=int8", "--inference_type=int8", "--float_layers=first,last")
    report = lab.passes(source, model=model).report
    assert report["quantized_kernels"] == {"FULLY_CONNECTED (int8)": 1, "TANH (int8)": 1}
    assert Flatbuffer.read(model).signatures()["serving_default"].outputs["y"].dtype == "int8"


def test_only_real_calibration_data_gives_a_file_to_ship(cli, source, tmp_path):
    output, samples = tmp_path / "shipped.tflite", np.ones((20, 1, 64), "float32")
    command = "convert", f"--model={source}", f"--output_file={output}", "--quantization=int8", "--inference_type=int8"
    assert cli(*command).status == 2 and not output.exists()
    samples[7] = 51
    np.save(tmp_path / "x.npy", samples)
    assert cli(*command, f"--calibration_data={tmp_path / 'x.npy'}").status == 0
    assert Flatbuffer.read(output).signatures()["serving_default"].inputs["x"].real_range() == pytest.approx((0, 51))


def test_tune_writes_a_smaller_model_that_meets_the_limit(lab, cli, source):
    output, reports = lab.folder / "tuned.tflite", lab.folder / "reports"
    flags = f"--output_file={output}", f"--report_dir={reports}", "--num_runs=20", "--delegate=none"
    outcome = cli("tune", f"--model={source}", "--min_sqnr_db=35", *flags)
    assert outcome.status == 0 and f'model_file = "{source}"' in outcome.out, outcome.text
    assert json.loads((reports / "report.json").read_text())["runs"][0]["outputs"][0]["sqnr_db"] >= 35
    assert output.stat().st_size < lab.convert(source).stat().st_size / 2


def test_a_converters_error_is_a_finding(lab):
    source = toy_framework.save(lab.folder / "toy.model", LAYERS | {"last": "Sinh"})
    assert "no kernel for Sinh" in lab.fails("convert", source).out
