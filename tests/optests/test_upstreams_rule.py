"""Archives as TensorFlow's `lite/testing` writes them: no metadata, and nine decimals for every number."""

import numpy as np
import pytest
from archives import ONE_VARIANT, manifest, members, write_members
from on_host import start

from tflite_testing._optests.archive.cases import BuiltCase
from tflite_testing._optests.archive.zip_file import new_archive
from tflite_testing._tflite.flatbuffer import Flatbuffer

X = np.array([-0.9, -0.3, 0.2, 0.8], np.float32)


@pytest.fixture
def run_case(cli, tmp_path):
    """Gives the exit status for one call of a model."""

    def run(model, x, y):
        def block(kind, key, values):
            return f'{kind} {{ key: "{key}" value: "{",".join(f"{one:.9f}" for one in np.ravel(values))}" }}'

        text = f'load_model: "a.bin"\ninvoke {{ {block("input", "x", x)} {block("output", "y", y)} }}\n'
        contents = {"manifest.txt": "a\n", "a.bin": model.read_bytes(), "a_tests.txt": text}
        outcome = cli("run", write_members(tmp_path / "a.zip", contents), "--unzip_binary_path=/usr/bin/unzip")
        assert outcome.status < 2, outcome.text
        return outcome.status

    return run


def test_floats_may_be_one_percent_off(lab, run_case):
    model = lab.convert(lab.save(lambda x: {"y": lab.tf.tanh(x)}, x=[4]))
    assert [run_case(model, X, np.tanh(X) * factor) for factor in (1.009, 1.011)] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "dtype", "steps"), [("int8", "int8", 4), ("int16x8", "int16", 1020), ("int8", "uint8", 0)]
)
def test_signed_outputs_are_real_values_within_steps_and_uint8_gets_none(lab, run_case, kind, dtype, steps):
    source = lab.save(lambda x: {"y": x + x}, x=[4])
    model = lab.convert(source, f"--quantization={kind}", f"--inference_output_type={dtype}")
    grid = Flatbuffer.read(model).signatures()["serving_default"].outputs["y"].quantization
    if steps:
        assert [run_case(model, X, 2 * X + off * steps * grid.scale) for off in (0, 0.7, 1.3)] == [0, 0, 1]
    else:
        codes = start(model).invoke("serving_default", {"x": X})["y"]
        assert [run_case(model, X, codes + np.array([off, 0, 0, 0])) for off in (0, 1)] == [0, 1]


def test_the_last_bit_of_an_input_is_not_held_against_a_bitcast(lab, run_case):
    model = lab.convert(lab.save(lambda x: {"y": lab.tf.bitcast(x, "int32")}, x=[3]))
    x = np.array([1.2345678e-4, 0, 50], np.float32)
    assert np.float32(f"{x[0]:.9f}") != x[0]
    assert [run_case(model, x, x.view("int32") + np.array(off)) for off in ([0, 0, 0], [0, 1, 0], [0, 0, 1])] == [
        0,
        1,
        1,
    ]


def test_the_kinds_of_our_cases_that_the_manual_lists_fail_by_it(cli, tmp_path):
    assert cli("generate", tmp_path, "--test_sets=transpose_conv,random_uniform,roll,neg", *ONE_VARIANT).status == 0
    for path in tmp_path.glob("*.zip"):
        write_members(path, {name: one for name, one in members(path).items() if name != "tflite_testing.json"})
    failed = [line for line in cli("run", tmp_path, "--all_failures").out.splitlines() if line.startswith("  - ")]
    kinds = ("quantize='dynamic'", "quantize='float16'", "quantize='int8'", f"seeds=({2**40},", "- roll_")
    assert {next((kind for kind in kinds if kind in line), line) for line in failed} == set(kinds)


def test_a_long_label_has_the_slash_that_upstreams_runner_looks_for(tmp_path):
    with new_archive(tmp_path / "a.zip", "") as writer:
        writer.add("a", BuiltCase(key := "n=" + "1" * 300, 1, {}, model=b"model"))
    assert manifest(tmp_path / "a.zip") == [f"a_1 /a_{key}"]


def test_flags_that_upstreams_rules_pass_are_taken(cli, convert, testdata, tmp_path):
    flag = "--enable_tensorflow_metrics_export=false"
    assert cli("generate", tmp_path, "--test_sets=logical_not", *ONE_VARIANT, flag).status == 0
    assert cli("run", tmp_path, flag).status == 0
    convert(testdata / "multi_add.pb", flag)


def test_the_v1_converter_takes_serving_default_alone(lab):
    functions = {key: lab.trace(lambda x: {"y": x + 1}, x=[2]) for key in ("serving_default", "other")}
    source = lab.save_module(lab.tf.Module(), functions)
    assert sorted(Flatbuffer.read(lab.convert(source)).entries) == ["other", "serving_default"]
    assert list(Flatbuffer.read(lab.convert(source, "--enable_v1_converter")).entries) == ["serving_default"]
    lab.passes(source, "--enable_v1_converter")
