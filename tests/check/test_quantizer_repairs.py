"""Weights that are nearly zero: ai-edge-quantizer alone gets them wrong, and `convert` does not."""

import numpy as np
import pytest
from editing import weights

from tflite_testing._quantize.recipes import quantizer_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def quantized_by_the_quantizer_alone(path, recipe, samples=None):
    quantizer = quantizer_module("quantizer").Quantizer(
        path.read_bytes(), getattr(quantizer_module("recipe"), recipe)()
    )
    ranges = samples and quantizer.calibrate({"serving_default": samples})
    (result := path.with_name("theirs.tflite")).write_bytes(quantizer.quantize(ranges).quantized_model)
    return result


@pytest.fixture
def dense(lab, tf):
    def convert(kernel):
        return lab.convert(lab.save(lambda x: {"y": x @ kernel + np.ones(64, "float32")}, x=[1, 64]))

    return convert


def test_a_bias_that_would_saturate(lab, dense):
    kernel = weights(64, 64).copy()
    kernel[:, 3] *= 1e-8
    source = dense(kernel)
    samples = [{"x": np.random.default_rng(seed).uniform(-1, 1, (1, 64)).astype("float32")} for seed in range(50)]
    theirs = quantized_by_the_quantizer_alone(source, "static_wi8_ai8", samples)
    assert "quantizer-saturates-bias" in lab.fails("mismatch", source, model=theirs, diagnose=True).out
    lab.passes(source, "--quantization=int8")


def test_a_block_whose_scale_would_be_zero(lab, dense):
    kernel = weights(64, 64).copy()
    kernel[:32, 3] *= 1e-7
    source = dense(kernel)
    theirs = quantized_by_the_quantizer_alone(source, "dynamic_wi4b32_afp32")
    runs = lab.fails("mismatch, run", source, model=theirs, diagnose=True).report["runs"]
    assert [run["diagnosis"]["known_fault"] for run in runs] == ["quantizer-zero-block-scale"] * 2
    assert lab.passes(source, "--quantization_recipe=dynamic_wi4b32_afp32").report["runs"][1]["delegated_ops"] == 1
