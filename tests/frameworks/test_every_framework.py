"""What a source of any framework gets. A new framework adds a function that saves `LAYERS` to `WRITERS`."""

import functools
import json

import numpy as np
import pytest
import toy_framework
from editing import edited, rescale, scale_weights, weights
from external_lab import ExternalLab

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


def write_torch(lab):
    lab.torch().run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.squash = nn.Linear(64, 64, False), nn.Tanh()
                self.second, self.last = nn.Linear(64, 32, False), nn.Tanh()

            def forward(self, x):
                return {"y": self.last(self.second(self.squash(self.first(x))))}

        net = Net()
        net.load_state_dict({f"{name}.weight": torch.tensor(w).T for name, w in np.load("weights.npz").items()})
        save(net, torch.rand(1, 64) * 2 - 1)
    """)
    return lab.folder / "model.pt2"


def write_onnx(lab):
    lab.onnx().run("""
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> net (float[1, 64] x) => (float[1, 32] y)'
            "{[first] a = Gemm(x, w_first) [squash] b = Tanh(a) [second] c = Gemm(b, w_second) [last] y = Tanh(c)}"
        )
        for name, w in np.load("weights.npz").items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(w, f"w_{name}"))
        onnx.save(model, "model.onnx")
    """)
    return lab.folder / "model.onnx"


def write_toy(lab):
    return toy_framework.save(lab.folder / "toy.model", LAYERS)


def write_tflite(lab):
    source = toy_framework.Toy().load(SourceOptions(write_toy(lab)))
    (path := lab.folder / "float.model").write_bytes(source.convert(ConversionOptions()))
    return path


WRITERS = {
    "TensorFlow": write_tensorflow,
    "PyTorch": write_torch,
    "Onnx": write_onnx,
    "FloatTflite": write_tflite,
    "Toy": write_toy,
}


@pytest.fixture
def warm(tmp_path):
    """Converts and tests in the one session that all tests share, where a framework is imported once."""
    return ExternalLab(None, tmp_path)


@pytest.fixture(autouse=True)
def toy_row(monkeypatch):
    monkeypatch.setattr(table, "FRAMEWORKS", [toy_framework.Toy(), *table.FRAMEWORKS])


@pytest.fixture(params=WRITERS)
def source(request, lab):
    np.savez(lab.folder / "weights.npz", first=LAYERS["first"], second=LAYERS["second"])
    lab.torch, lab.onnx = (functools.partial(request.getfixturevalue, name) for name in ("torch_lab", "onnx_lab"))
    path = WRITERS[request.param](lab)
    assert type(table.framework_of(path)).__name__ == request.param
    return path


def ends(model):
    """The specs of a converted model's only input and output, whose names depend on the converter."""
    (signature,) = Flatbuffer.read(model).signatures().values()
    return (*signature.inputs.values(), *signature.outputs.values())


def test_every_framework_runs_these_tests():
    assert {type(framework).__name__ for framework in table.FRAMEWORKS} == set(WRITERS)


def test_the_reference_computes_the_network(source):
    loaded, x = table.load_source(SourceOptions(source)), weights(1, 64, seed=2)
    ((key, signature),) = loaded.signatures().items()
    assert signature.inputs["x"].describe() == "float32[1,64]"
    expected = np.tanh(np.tanh(x @ LAYERS["first"]) @ LAYERS["second"])
    np.testing.assert_allclose(loaded.run(key, {"x": x})["y"], expected, atol=1e-5)


def test_the_float_conversion_passes(warm, source):
    report = warm.passes(source).report
    assert report["kernels"] == {"FULLY_CONNECTED": 2, "TANH": 2} and not report["quantized_kernels"]


def test_a_wrong_weight_is_traced_to_its_layer(warm, source):
    model, _ = edited(warm.convert(source), "FULLY_CONNECTED", 1, scale_weights(1.01))
    diagnosis = warm.fails("mismatch", source, tflite_model=model).diagnosis
    assert (diagnosis["cause"], diagnosis["op"]["index"], diagnosis["op"]["layer"]) == ("conversion", 2, "second")


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ({"quantization": "dynamic"}, "FULLY_CONNECTED (int8 weights)"),
        ({"quantization": "float16"}, "DEQUANTIZE (float16 weights)"),
        ({"quantization": "int8"}, "FULLY_CONNECTED (int8)"),
        ({"quantization": "int16x8"}, "FULLY_CONNECTED (int16)"),
        ({"quantization_recipe": "weight_only_wi8_afp32"}, "DEQUANTIZE (int8 weights)"),
    ],
)
def test_a_quantization_passes_its_audit(warm, source, flags, kernel):
    report = warm.passes(source, **flags).report
    assert report["quantized_kernels"][kernel] == 2 and not report.get("quantized_ends")
    assert all(run["audit"]["constants"] >= 2 and run["audit"]["wiring"] for run in report["runs"])


def test_the_audit_finds_a_wrong_scale(warm, source):
    model, op = edited(
        warm.convert(source, ConversionOptions(quantization="int8")), "FULLY_CONNECTED", 1, rescale(1.05)
    )
    warm.passes(source, tflite_model=model, audit=False)
    assert op in warm.fails("mismatch", source, tflite_model=model, diagnose=False).out


@pytest.mark.parametrize(
    ("quantization", "types"),
    [
        ("int8", ("int8", "int8")),
        ("int8", ("uint8", "float32")),
        ("int8", ("float32", "uint8")),
        ("int16x8", ("int16",) * 2),
    ],
)
def test_inputs_and_outputs_get_the_requested_types(warm, source, quantization, types):
    model = warm.convert(
        source, ConversionOptions(quantization=quantization, input_type=types[0], output_type=types[1])
    )
    assert tuple(spec.dtype for spec in ends(model)) == types
    warm.passes(source, tflite_model=model)


def test_float_layers_stay_in_float_behind_integer_outputs(warm, source):
    report = warm.passes(source, quantization="int8", inference_type="int8", float_layers=["first", "last"]).report
    assert report["quantized_kernels"] == {"FULLY_CONNECTED (int8)": 1, "TANH (int8)": 1}
    assert report["runs"][0]["outputs"][0]["type"] == "int8[1,32]"


def test_accuracy_and_a_baseline_on_a_device(warm, source):
    x = weights(40, 1, 64, seed=3)
    labels = np.tanh(np.tanh(x @ LAYERS["first"]) @ LAYERS["second"]).argmax(-1)
    test = {"input_data": {"x": x, "label": labels}, "labels": "label", "baseline": warm.folder / "baseline.json"}
    test |= {"calibration_data": x, "devices": ["micro"]}
    warm.passes(source, quantization="int16x8", min_accuracy=0.9, update_baseline=True, **test)
    assert "baseline" in warm.fails("mismatch", source, quantization="int8", diagnose=False, **test).out


def test_only_real_calibration_data_gives_a_file_to_ship(cli, source, tmp_path):
    output, samples = tmp_path / "shipped.tflite", np.ones((20, 1, 64), "float32")
    command = "convert", f"--model={source}", f"--output_file={output}", "--quantization=int8", "--inference_type=int8"
    assert cli(*command).status == 2 and not output.exists()
    samples[7] = 51
    np.save(tmp_path / "x.npy", samples)
    assert cli(*command, f"--calibration_data={tmp_path / 'x.npy'}").status == 0
    assert ends(output)[0].real_range() == pytest.approx((0, 51))


def test_tune_writes_a_smaller_model_that_meets_the_limit(lab, warm, cli, source):
    output, reports = lab.folder / "tuned.tflite", lab.folder / "reports"
    flags = f"--output_file={output}", f"--report_dir={reports}", "--num_runs=20", "--delegate=none"
    outcome = cli("tune", f"--model={source}", "--min_sqnr_db=35", *flags)
    assert outcome.status == 0 and f'model_file = "{source}"' in outcome.out, outcome.text
    assert json.loads((reports / "report.json").read_text())["runs"][0]["outputs"][0]["sqnr_db"] >= 35
    assert output.stat().st_size < warm.convert(source).stat().st_size / 2


def test_a_converters_error_is_a_finding(lab):
    source = toy_framework.save(lab.folder / "toy.model", LAYERS | {"last": "Sinh"})
    assert "no kernel for Sinh" in lab.fails("convert", source).out
